"""`power check`: each kind of policy on the real board, against what it promises."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import harmonic_mean, mode

from dsa_edge.backends.backend import Backend
from dsa_edge.bundle.manifest import Manifest
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.dvfs.policy import Activation, load_policy
from dsa_edge.power.hardware.clocks import Limits, snap_down
from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.journal import BoardTransaction
from dsa_edge.power.logs.series import SENSOR_SLACK
from dsa_edge.runtime.steering import Steering

_PROMPT = 32
_STEPS = 32
CONTEXT = _PROMPT + _STEPS
_SETTLING = 0.3  # of a trial, left out of its figures
_LOWERED = 0.8  # of the ungoverned watts and speed: the cap, and the target


@dataclass(frozen=True)
class PolicyTrial:
    policy: str
    mode: str
    limits: Limits  # that the board had most often
    mhz: float | None
    watts: float | None
    tokens_per_s: float
    expected: str = ""
    ok: bool = True


def check_policies(jetson: Jetson, manifest: Manifest, backend: Backend, seconds: float) -> Iterator[PolicyTrial]:
    """Yields a trial of each policy. It changes the board's clocks, but never its mode."""
    with closing(BoardTransaction(jetson)) as transaction:
        transaction.restore()
    benchmark = Benchmark(backend, manifest.architecture.vocabulary, _PROMPT)
    found = jetson.clock.limits()

    def trial(policy: str | None, mode_name: str = manifest.default_mode) -> PolicyTrial:
        sparsity = manifest.sparsity(mode_name)
        settings = PowerSettings(load_policy(policy) if policy else None)
        with closing(Steering.of_bundle(settings, manifest, sparsity)) as steering:
            for share in (_SETTLING, 1 - _SETTLING):
                start = steering.governor.energy()
                until = time.monotonic() + share * seconds
                seen = list[tuple[float, Limits, float | None]]()
                while not seen or time.monotonic() < until:
                    speed = benchmark.measure(sparsity, _STEPS, 1, steering=steering).tokens_per_s
                    seen.append((speed, jetson.clock.limits(), jetson.clock.mhz()))
            end = steering.governor.energy()
        speeds, limits, clocks = zip(*seen, strict=True)
        joules = end.since(start)
        watts = None if joules is None else joules / (end.time - start.time)
        return PolicyTrial(policy or "none", mode_name, mode(limits), mode(clocks), watts, harmonic_mean(speeds))

    free = trial(None)
    yield free
    activation = load_policy("activation")
    assert isinstance(activation, Activation)
    for mode_name, asked in (("aggressive", activation.low_mhz), ("dense", activation.high_mhz)):
        mhz = snap_down(min(asked, found.high), jetson.clock.steps)
        ran = trial("activation", mode_name)
        yield replace(ran, expected=f"{mhz:g} MHz", ok=ran.mhz == mhz)
    if free.watts:
        cap = round(_LOWERED * free.watts, 1)
        ran = trial(f"cap:watts={cap},rate_floor=dense")
        held = ran.watts is not None and 0.85 * cap <= ran.watts <= SENSOR_SLACK * cap
        yield replace(ran, expected=f"just under {cap} W", ok=held)
    else:
        yield replace(free, policy="cap", expected="a power sensor", ok=False)
    target = round(_LOWERED * free.tokens_per_s, 1)
    ran = trial(f"efficient:target_tokens_per_s={target}")
    yield replace(ran, expected=f"{target} tokens/s", ok=ran.tokens_per_s >= 0.95 * target)
    ran = trial("shared")
    yield replace(ran, expected="the limits as they were found", ok=ran.limits == jetson.clock.limits() == found)
