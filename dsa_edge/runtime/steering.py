"""The tie between generation and the power governor, which speaks of rates and knows no thresholds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dsa_edge.bundle.manifest import Manifest, Mode, Sparsity
from dsa_edge.power.governor import Governor, PowerSettings
from dsa_edge.power.plan import Rates


class Steering:
    """Starts a governor. Nothing that a token calls here waits for it."""

    def __init__(
        self, settings: PowerSettings, ladder: Mapping[float, float], modes: Mapping[str, Mode], usual: Sparsity
    ) -> None:
        """`ladder` has the threshold of each rung's rate."""
        self._ladder, self._asked = dict(sorted(ladder.items(), reverse=True)), usual
        rates = Rates(list(ladder), {name: mode.rate for name, mode in modes.items()}, self._rate_of(usual))
        self.governor = Governor(settings, rates)
        self._mark = self.governor.energy()

    @classmethod
    def of_bundle(cls, settings: PowerSettings, manifest: Manifest, usual: Sparsity) -> "Steering":
        return cls(settings, {rung.rate: rung.threshold for rung in manifest.ladder}, manifest.modes, usual)

    def begin(self, prompt_tokens: int, sparsity: Sparsity) -> None:
        self._asked, self._mark = sparsity, self.governor.energy()
        self.governor.prefilling(prompt_tokens, self._rate_of(sparsity))

    def sparsity(self) -> Sparsity:
        """For the next token: what was asked for, or the rung that the governor has lowered it to."""
        rate = self.governor.decoding()
        threshold = 0.0 if rate is None else self._ladder[rate]
        return replace(self._asked, threshold=threshold) if threshold > self._asked.threshold else self._asked

    def count(self, rate: float, seconds: float) -> None:
        self.governor.count(rate, seconds)

    def end(self) -> float | None:
        """The joules since `begin`, if the sensor saw them all."""
        self.governor.resting()
        return self.governor.energy().since(self._mark)

    def close(self) -> None:
        self.governor.close()

    def _rate_of(self, sparsity: Sparsity) -> float:
        return round(float(np.interp(sparsity.threshold, list(self._ladder.values()), list(self._ladder))), 6)
