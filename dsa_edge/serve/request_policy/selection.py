"""How much compute a request gets: the server's setting, a rule's, the client's wish, and a step up for drift."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from dsa_edge.bundle.adapters import open_adapters
from dsa_edge.bundle.manifest import DENSE, Mode
from dsa_edge.bundle.profiles import read_profiles
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.adapter import Adapter
from dsa_edge.ops.step import Profile, Routing, Sparsity
from dsa_edge.runtime.drift import Drift, DriftLimits
from dsa_edge.runtime.engine.request_state import SparsitySelection
from dsa_edge.runtime.tokenizer import Tokenizer
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.requests import SparsityParams
from dsa_edge.serve.request_policy.policy import RequestFeatures, RequestPolicy, RuleMatch
from dsa_edge.serve.request_policy.rules import Rule

_NO_RULE = Rule.model_validate({"name": "none"})

logger = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    profiles: dict[str, Profile]
    policy: RequestPolicy | None
    drifts: dict[str, Drift]  # by profile; the bundle's own calibration is ""
    adapters: dict[str, Adapter]


class SparsitySelector:
    def __init__(
        self,
        bundle: Bundle,
        tokenizer: Tokenizer,
        usual: SparsityParams,
        policy: str | None,
        step_on_drift: bool = False,
        model_name: str = "",
    ) -> None:
        self._model_name = model_name
        self._bundle = bundle
        self._tokenizer = tokenizer
        self._usual = usual
        self._spec = policy
        self._step_on_drift = step_on_drift
        self._loaded = self._load()

    @property
    def drifts(self) -> dict[str, Drift]:
        return self._loaded.drifts

    @property
    def adapters(self) -> dict[str, Adapter]:
        return self._loaded.adapters

    @property
    def policy(self) -> RequestPolicy | None:
        return self._loaded.policy

    @property
    def rules(self) -> Sequence[Rule]:
        return self.policy.settings.rules if self.policy else ()

    @property
    def sets_priorities(self) -> bool:
        return any(rule.priority is not None for rule in self.rules)

    @property
    def usual(self) -> Sparsity:
        return self._wished(self._loaded.profiles, _NO_RULE, SparsityParams())[0]

    def reload(self) -> bool:
        """Reads the policy's file and the bundle's profiles and adapters again. On any fault, all stays as it was."""
        try:
            self._loaded = self._load()
        except (DsaEdgeError, OSError) as error:
            logger.error("Not reloaded: %s", error)
            return False
        except BaseException as error:  # a thread does this, so nothing else would show it
            logger.error("Not reloaded: %s: %s", type(error).__name__, error)
            return False
        logger.info("Reloaded the policy, the profiles and the adapters.")
        return True

    def select(
        self, wish: SparsityParams, features: RequestFeatures, worker_call: Callable[..., RuleMatch] | None = None
    ) -> tuple[SparsitySelection, RuleMatch]:
        """Returns a request's sparsity, and the rule that it met. With `worker_call`, a worker matches the rules."""
        profiles, policy, drifts, adapters = self._loaded
        manifest = self._bundle.manifest
        match = RuleMatch()
        if policy and worker_call:
            match = policy.match_in(worker_call, features, self.usual.rate)
        elif policy:
            match = policy.match(features, self.usual.rate)
        rule = match.rule or _NO_RULE
        wished, profile = self._wished(profiles, rule, wish)
        adapter = _first_named(adapters, wish.adapter, match.adapter, self._usual.adapter)
        drift = drifts[profile.name if profile else ""]
        floor = policy.floor(rule) if policy else 0
        least_routings = [DENSE] if floor == 1 else []
        if match.least_budget:
            least_routings.append(Mode(rate=1, attention_budget=match.least_budget))
        if isinstance(rule.rate_floor, str) and not rule.attention_budget:
            least_routings.append(manifest.modes[rule.rate_floor])
        rate = max(wished.rate, floor)
        named = wish.mode is not None or wish.rate is not None
        stepped_up = drift.drifting and self._step_on_drift and rate < 1 and not (named or adapter)
        if stepped_up:
            floor = min(rung.rate for rung in manifest.ladder if rung.rate > rate)
        forces_blocks = rule.keep_blocks or rule.skip_blocks

        def forced(sparsity: Sparsity) -> Sparsity:
            if not (manifest.bypass and forces_blocks and sparsity.rate < 1):
                return sparsity
            return sparsity.forcing(rule.keep_blocks, rule.skip_blocks, manifest.architecture.layers)

        def floored(rate: float, routing: Routing) -> Sparsity:
            sparsity = forced(manifest.sparsity(rate=max(rate, floor), profile=profile))
            return reduce(Sparsity.routed_also_as, least_routings, sparsity.routed_as(routing))

        # As with a rule's own mode, a client's choice replaces a segment's, unless that is dense.
        modes = {name: manifest.modes[mode] for name, mode in (policy.segment_modes(rule) if policy else {}).items()}
        segments = {name: floored(mode.rate, mode) for name, mode in modes.items() if mode.rate == 1 or not named}
        usual = floored(rate, wished)
        if "call" not in modes:
            segments["call"] = manifest.for_calls(usual)
        selection = SparsitySelection(
            usual,
            rungs=[] if named else list(map(forced, manifest.ladder_under(floor, profile))),
            drift=None if forces_blocks or adapter else drift,  # which is not calibrated for those
            segments=segments,
            rule=match.rule.name if match.rule else None,
            cooldown=match.turns_ago > 0,
            stepped_up=stepped_up,
            adapter=adapter,
        )
        return selection, match

    def _wished(
        self, profiles: dict[str, Profile], rule: Rule, wish: SparsityParams
    ) -> tuple[Sparsity, Profile | None]:
        """Lays the rule's setting over the server's, and the client's over that. A mode replaces rate and budget."""
        manifest = self._bundle.manifest
        mode = manifest.default_mode
        rate = budget = name = None
        of_rule = SparsityParams(mode=rule.mode, attention_budget=rule.attention_budget, profile=rule.profile)
        for layer in (self._usual, of_rule, wish):
            if layer.mode is not None:
                mode = layer.mode
                rate = budget = None
            rate = rate if layer.rate is None else layer.rate
            budget = budget if layer.attention_budget is None else layer.attention_budget
            name = name if layer.profile is None else layer.profile
        if name and name not in profiles:
            known = ", ".join(profiles) or "none"
            raise ApiError(f"There is no profile {name!r:.80}. The bundle has: {known}.", "profile")
        for param, given in (("mode", (mode,)), ("rate", (mode, rate)), ("attention_budget", (mode, rate, budget))):
            try:
                manifest.sparsity(*given)
            except DsaEdgeError as error:
                raise ApiError(str(error), param) from error
        profile = profiles.get(name or "")
        sparsity = manifest.sparsity(mode, rate, budget, profile)
        if budget and budget == rule.attention_budget:  # it is a floor, so a long context still gets the mode's keys
            sparsity = replace(sparsity.routed_as(manifest.modes[mode]), attention_budget=budget)
        return sparsity, profile

    def _load(self) -> _Loaded:
        bundle = self._bundle
        profiles = read_profiles(bundle)
        self._wished(profiles, _NO_RULE, SparsityParams())
        adapters = open_adapters(bundle)
        _first_named(adapters, self._usual.adapter)
        if self._model_name in adapters:
            raise DsaEdgeError(f"The model and an adapter are both named {self._model_name}. Give --name another.")
        policy = None if self._spec is None else RequestPolicy(self._spec, bundle, self._tokenizer, profiles, adapters)
        limits = policy.settings.drift if policy else DriftLimits()
        drifts = {name: Drift(bundle, profiles.get(name), limits) for name in ("", *profiles)}
        return _Loaded(profiles, policy, drifts, adapters)


def _first_named(adapters: dict[str, Adapter], *names: str | None) -> Adapter | None:
    """Returns the adapter by the first name that is given. An empty one means none."""
    name = next((name for name in names if name is not None), "")
    if name and name not in adapters:
        raise ApiError(f"There is no adapter {name!r:.80}. The bundle has: {', '.join(adapters) or 'none'}.", "adapter")
    return adapters.get(name)
