"""The tie between generation and the power governor, which speaks of rates and knows no thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from dsa_edge.bundle.manifest import Manifest, Mode
from dsa_edge.ops.step import Sparsity
from dsa_edge.power.dvfs.estimators import Energy
from dsa_edge.power.dvfs.governor import Governor, PowerSettings
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.model import ModelCost
from dsa_edge.runtime.costs import counted_reads, model_cost


class Steering:
    """Starts a governor. Nothing that a token calls here waits for it.

    `rungs` are those that the governor may lower a rate to, unless a request has fewer.
    """

    def __init__(
        self,
        settings: PowerSettings,
        rungs: Sequence[Sparsity],
        modes: Mapping[str, Mode],
        usual: Sparsity,
        cost: ModelCost | None = None,
        bits: float = 4.0,
    ) -> None:
        self.rungs = rungs
        rates = Rates([rung.rate for rung in rungs], {name: mode.rate for name, mode in modes.items()}, usual.rate)
        self.governor = Governor(settings, replace(rates, cost=cost, bits=bits))
        self._mark = self.governor.energy()

    @classmethod
    def of_bundle(cls, settings: PowerSettings, manifest: Manifest, usual: Sparsity, floor: float = 0) -> "Steering":
        cost = model_cost(manifest.architecture, counted_reads(manifest), usual.attention_budget)
        return cls(
            settings,
            manifest.ladder_under(floor, usual.profile),
            manifest.modes,
            usual,
            cost,
            manifest.architecture.bits,
        )

    def begin(self, prompt_tokens: int, sparsity: Sparsity, rungs: Sequence[Sparsity] | None = None) -> None:
        self._mark = self.governor.energy()
        floor = min((rung.rate for rung in self._rungs_under(sparsity, rungs)), default=sparsity.rate)
        self.governor.prefilling(prompt_tokens, sparsity.rate, floor)

    def sparsity(self, asked: Sparsity, rungs: Sequence[Sparsity] | None = None) -> Sparsity:
        """Returns the next token's sparsity: what was asked for, or the rung that the governor has lowered it to."""
        wanted = self.governor.decoding() or 1
        allowed = [rung for rung in self._rungs_under(asked, rungs) if rung.rate >= wanted]
        return min(allowed, key=lambda rung: rung.rate).routed_as(asked) if allowed else asked

    def _rungs_under(self, asked: Sparsity, rungs: Sequence[Sparsity] | None) -> list[Sparsity]:
        """Returns the rungs that may take the place of `asked`. Dense is never lowered, whoever asked for it."""
        if asked.rate == 1:
            return []
        return [rung for rung in (self.rungs if rungs is None else rungs) if rung.rate < asked.rate]

    def count(self, rate: float, seconds: float, equivalent_rate: float | None = None) -> None:
        self.governor.count(rate, seconds, equivalent_rate)

    def end(self) -> float | None:
        """Returns the joules since `begin`, if the sensor saw them all."""
        self.governor.resting()
        return self.governor.energy().since(self._mark)

    def close(self) -> None:
        self.governor.close()


class _Charged(Protocol):
    joules: float | None


class EnergyShares:
    """Shares the board's joules out equally among the requests that the model was serving."""

    def __init__(self) -> None:
        self._mark: Energy | None = None
        self._served: Sequence[_Charged] = ()

    def charge(self, steering: Steering, following: Sequence[_Charged], fresh: Sequence[_Charged] = ()) -> None:
        """Settles up to now. `following` are served from here on, and `fresh` are those served for the first time.

        A request whose joules the sensor once missed has none.
        """
        now = steering.governor.energy()
        joules = now.since(self._mark) if self._mark else None
        for usage in self._served:
            usage.joules = None if joules is None or usage.joules is None else usage.joules + joules / len(self._served)
        for usage in fresh:
            usage.joules = 0.0
        self._mark = now
        self._served = following
