"""A step's inputs on their way to the GPU."""

from collections.abc import Sequence

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.description.tensors import Array
from dsa_edge.ops.builder import HEAD_THRESHOLD
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.sample import SAMPLING, Sampling
from dsa_edge.ops.step import PADDING, PROMPT, ROPE_POSITION, ROW_INPUTS, Profile, Span, row_values


class InputStaging:
    """Mirrors the first bytes of the plan in pinned memory, so that one copy sets a run's inputs."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, graph: Graph) -> None:
        self._gpu = gpu
        self._base = base
        self._plan = plan
        self._graph = graph
        inputs = graph.decoder.inputs
        staged = [name for name, row_input in ROW_INPUTS.items() if name in inputs and not row_input.only_images]
        self._of_images = [name for name in ROW_INPUTS if name in inputs and name not in staged]
        self._last = plan.offsets[staged[-1]], plan.spec(staged[-1]).nbytes // plan.rows  # and the bytes of its row
        self._pinned = gpu.pinned(self._bytes(plan.rows))
        self._views = [(self._view(name), ROW_INPUTS[name].values) for name in staged]
        self._logit_rows = self._view("logit_rows")
        self._head_thresholds = self._view(HEAD_THRESHOLD) if HEAD_THRESHOLD in inputs else None
        self._sampling = self._pinned[plan.sampling :].data
        self._load_profile(None)

    def write(self, run: Sequence[Span], profiled: bool) -> None:
        """Writes the row inputs. With `profiled`, the run will read the profile's place, which gets the rows' own."""
        for view, values_of in self._views:
            end = 0
            for span in run:
                values = values_of(span, self._graph)
                start = end
                end += len(values)
                view[start:end] = values
        for span in run:
            if span.images and not span.images.embeddings.keys().isdisjoint(span.positions):
                self._upload_images(run)
                break
        if profiled and run[0].sparsity.profile is not self._profile:
            self._load_profile(run[0].sparsity.profile)

    def write_padded(self, span: Span, rows: int) -> None:
        """Writes a span of a prompt, and after it as much padding as makes `rows`."""
        real = len(span.tokens)
        self.write([span, Span([0] * (rows - real), 1)] if rows > real else [span], profiled=False)
        mark_padding(self._view("control").reshape(self._plan.rows, -1)[:rows], real)
        if not (span.sparsity.threshold or span.sparsity.cutoffs):
            self._view("threshold")[:rows] = PROMPT

    def write_head(self, rows: Sequence[int], thresholds: Sequence[float], sampling: Sequence[Sampling] = ()) -> None:
        """Writes which rows the head takes, and what it and the sampler do with each."""
        self._logit_rows[: len(rows)] = rows
        if self._head_thresholds is not None:
            self._head_thresholds[: len(thresholds)] = thresholds
        self._sampling[: SAMPLING.size * len(sampling)] = b"".join(map(Sampling.packed, sampling))

    def queue_upload(self, rows: int) -> None:
        self._gpu.upload(self._base, self._pinned[: self._bytes(rows)])

    def _view(self, name: str) -> Array:
        spec = self._plan.spec(name)
        return self._pinned[self._plan.offsets[name] :][: spec.nbytes].view(spec.dtype)

    def _bytes(self, rows: int) -> int:
        offset, row_bytes = self._last
        return offset + rows * row_bytes

    def _upload_images(self, run: Sequence[Span]) -> None:
        for name in self._of_images:
            values = row_values(name, run, self._graph)
            self._gpu.upload(self._base + self._plan.offsets[name], values)
            self._gpu.synchronize()

    def _load_profile(self, profile: Profile | None) -> None:
        tensors = self._graph.weights | (profile.tensors if profile else {})
        for name, offset in self._plan.profile_offsets.items():
            self._gpu.upload(self._base + offset, tensors[name])
        self._gpu.synchronize()
        self._profile = profile


def mark_padding(control: Array, real: int) -> None:
    """Makes padding of the rows of `control` after the first `real`."""
    control[real:] = control[real - 1]
    control[real:, ROPE_POSITION] = PADDING
