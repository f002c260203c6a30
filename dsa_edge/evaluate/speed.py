"""`bench`: decode speed, timed through the generation loop that `run` uses, sampling included."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean, median

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.adapter import Adapter
from dsa_edge.ops.step import Span, Sparsity
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.sampling import Sampler
from dsa_edge.runtime.steering import Steering

_FIT_ROUNDS = 12
_FIT_STEPS = 8
_FIT_TOLERANCE = 0.003
_PREFILLS = 5  # the prompt is timed this often
_PREFILL_S = 2.0  # or until this much time has gone into it


@dataclass(frozen=True)
class Speed:
    context: int
    tokens_per_s: float  # the median of `runs`
    runs: list[float]
    activation_rate: float
    bits_per_weight: float
    first_token_s: float
    prefill_tokens_per_s: float
    joules_per_token: float | None = None


@dataclass(frozen=True)
class GpuUse:
    """What a decode step asks of the GPU and of the host."""

    bytes_per_token: int
    gb_per_s: float
    ceiling_gb_per_s: float
    ceiling_share: float
    host_s: float  # of a token's time, what the GPU does not work for
    breakdown_s: dict[str, float] | None
    head_rate: float  # the share of the head's scan that is read


def gpu_use(backend: CudaBackend, speed: Speed, steps: int, sparsity: Sparsity, breakdown: bool) -> GpuUse:
    """Measures the step that `measure` has just ended with, by running it again."""
    architecture = backend.architecture
    positions = range(speed.context, speed.context + steps)
    state = mean(architecture.state_bytes_read(position, sparsity.budget_at(position)) for position in positions)
    host_s = 1 / speed.tokens_per_s - backend.step_seconds()
    parts = backend.step_breakdown() if breakdown else None
    few = min(steps, _FIT_STEPS)
    can_go_back = backend.resume_point(0, speed.context) == speed.context
    scanned = head_rate(backend, positions[0 if can_go_back else -few], few, sparsity)
    read = round(architecture.weight_bytes_read(speed.activation_rate, scanned) + state)
    gb_per_s = read * speed.tokens_per_s / 1e9
    ceiling = backend.read_ceiling() / 1e9
    return GpuUse(read, gb_per_s, ceiling, gb_per_s / ceiling, host_s, parts, scanned)


def head_rate(backend: Backend, position: int, steps: int, sparsity: Sparsity) -> float:
    """Counts the share of the head's scan that a few rows from `position` read, on tokens from all the vocabulary."""
    if not sparsity.head_threshold:
        return 1.0
    tokens = [backend.architecture.vocabulary * at // steps for at in range(steps)]
    return mean(backend.step([Span(tokens, position, sparsity, logits=range(steps))]).head_rates)


def prompt_length(context: int, steps: int, limit: int) -> int:
    """Returns where decode starts: at `context`, or as near as leaves room for the steps within the model's limit."""
    if not 1 <= context <= limit:
        raise DsaEdgeError(f"--context {context} is out of range. Choose from 1 to the model's limit, {limit:,}.")
    if steps >= limit:
        raise DsaEdgeError(f"--tokens {steps} is out of range. Choose fewer than the model's limit, {limit:,}.")
    return min(context, limit - steps)


def _search(rate: float, count: Callable[[float], float]) -> float:
    """Finds the threshold at which `count` gives `rate`."""
    low = 0.0
    high = float("inf")
    threshold = 1.25 * (1 - rate)
    for _ in range(_FIT_ROUNDS if rate < 1 else 0):
        counted = count(threshold)
        if abs(counted - rate) < _FIT_TOLERANCE:
            break
        if counted > rate:
            low = threshold
        else:
            high = threshold
        scaled = threshold * (1 - rate) / max(1 - counted, 1e-3)
        threshold = scaled if low < scaled < high else (low + high) / 2
    return threshold


class Benchmark:
    """Times a back end on a prompt of random tokens."""

    def __init__(
        self,
        backend: Backend,
        vocabulary: int,
        length: int,
        sampler: Sampler | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self._generator = Generator(backend)
        self._sampler = sampler or Sampler()
        self._prompt = np.random.default_rng(0).integers(vocabulary, size=length).tolist()
        self._vocabulary = vocabulary
        self._adapter = adapter
        prefills: list[float] = []
        while len(prefills) < _PREFILLS and sum(prefills) < _PREFILL_S:
            prefills.append(self._run(Sparsity(), 0, reuse=False).first_token_s)
        self._first_token_s = median(prefills)

    def fit_threshold(self, rate: float, steps: int) -> float:
        """Finds the threshold at which the back end counts `rate`, for weights that come with no ladder."""
        return _search(rate, lambda threshold: mean(self._run(Sparsity(threshold), min(steps, _FIT_STEPS)).rates))

    def fit_sparsity(self, rate: float, steps: int, scanned: float = 1.0) -> Sparsity:
        """Finds the threshold for `rate`, and the one at which a gated head reads the share `scanned`."""
        layers = Sparsity(self.fit_threshold(rate, steps), rate=rate)
        count = partial(head_rate, self._generator.backend, len(self._prompt), min(steps, _FIT_STEPS))
        head = _search(scanned, lambda threshold: count(replace(layers, head_threshold=threshold)))
        return replace(layers, head_threshold=head)

    def measure(
        self,
        sparsity: Sparsity,
        steps: int,
        repeats: int,
        progress: Progress = SILENT,
        steering: Steering | None = None,
    ) -> Speed:
        length = len(self._prompt)
        self._run(sparsity, min(steps, _FIT_STEPS), steering=steering)
        rounds = progress.track(range(repeats), f"Context {length:,}")
        usages = [self._run(sparsity, steps, steering=steering) for _ in rounds]
        runs = [steps / usage.decode_s for usage in usages]
        rate = float(np.mean([usage.rates for usage in usages]))
        joules = [usage.joules_per_token for usage in usages if usage.joules_per_token is not None]
        first_s = self._first_token_s
        bits = rate * usages[0].stored_bits
        return Speed(
            length, median(runs), runs, rate, bits, first_s, length / first_s, mean(joules) if joules else None
        )

    def _run(self, sparsity: Sparsity, steps: int, reuse: bool = True, steering: Steering | None = None) -> Usage:
        """Generates once. The prompt's last token differs from run to run, and so then does the answer."""
        usage = Usage()
        self._prompt[-1] = (self._prompt[-1] + 1) % self._vocabulary
        for _ in self._generator.run(
            self._prompt, steps + 1, self._sampler, sparsity, usage, reuse, steering, self._adapter
        ):
            pass
        return usage
