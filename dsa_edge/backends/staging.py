"""Getting a run's inputs to the GPU: its rows by way of pinned memory, and the profile that they use."""

from collections.abc import Sequence

import numpy as np

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import STEP_INPUTS, MemoryPlan
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.ops.builder import CUTOFFS, HEAD_THRESHOLD, ROPE_OFFSETS
from dsa_edge.ops.sample import DRAW, Draw
from dsa_edge.ops.step import CONTROL_WIDTH, NEVER, NO_TOKEN, Profile, Row, StepInputs, cutoffs_of, embeddings_of


class InputStaging:
    """The pinned memory mirrors the start of the plan's block, so a captured graph can copy it at each replay."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, shape: Architecture, weights: Tensors) -> None:
        self._gpu, self._base, self._plan, self._shape, self._weights = gpu, base, plan, shape, weights
        self._pinned = gpu.pinned(self._bytes(plan.rows))
        views = (self._pinned[plan.offsets[name] :].view(np.int32) for name in STEP_INPUTS)
        self._logit_rows, self._tokens, threshold, self._control = views
        self._threshold, self._draws = threshold.view(np.float32), self._pinned[plan.draw :].data
        self._head_threshold = None
        if HEAD_THRESHOLD in plan.offsets:
            self._head_threshold = self._pinned[plan.offsets[HEAD_THRESHOLD] :].view(np.float32)
        self._cutoffs = None
        if CUTOFFS in plan.offsets:
            self._cutoffs = gpu.pinned(4 * plan.rows * shape.layers).view(np.float32).reshape(plan.rows, -1)
        self._rope_offsets = gpu.pinned(8 * plan.rows).view(np.float32).reshape(-1, 2) if shape.rope_axes else None
        self._load_profile(None)

    def write(self, rows: Sequence[Row], logit_rows: list[int], profiled: bool, draws: Sequence[Draw] = ()) -> None:
        """With `profiled`, the run will read the profile's place, which then gets the rows' means and biases."""
        inputs = StepInputs.of(rows)
        self._write_rows(inputs)
        self.write_head(logit_rows, [rows[at].sparsity.head_threshold for at in logit_rows])
        self._draws[: DRAW.size * len(draws)] = b"".join(map(Draw.packed, draws))
        if self._cutoffs is not None:
            self._cutoffs[: len(rows)] = cutoffs_of(rows, self._shape.layers)
        if self._rope_offsets is not None:
            self._rope_offsets[: len(rows)] = [row.rope_offsets for row in rows]
        if NO_TOKEN in inputs.tokens:
            embeddings = embeddings_of(rows, self._shape.embedding_width)
            self._gpu.upload(self._base + self._plan.offsets["embeddings"], embeddings)
            self._gpu.synchronize()
        if profiled and rows[0].sparsity.profile is not self._profile:
            self._load_profile(rows[0].sparsity.profile)

    def write_prompt(self, tokens: Sequence[int], positions: Array, slot: int) -> None:
        self._write_rows(StepInputs.of_prompt(tokens, positions, slot))
        self.write_head([len(positions) - 1], [0.0])
        if self._cutoffs is not None:
            self._cutoffs[:] = NEVER
        if self._rope_offsets is not None:
            self._rope_offsets[:] = 0

    def write_head(self, logit_rows: Sequence[int], thresholds: Sequence[float]) -> None:
        self._logit_rows[: len(logit_rows)] = logit_rows
        if self._head_threshold is not None:
            self._head_threshold[: len(thresholds)] = thresholds

    def queue_upload(self, rows: int) -> None:
        self._gpu.upload(self._base, self._pinned[: self._bytes(rows)])
        if self._cutoffs is not None:
            self._gpu.upload(self._base + self._plan.offsets[CUTOFFS], self._cutoffs[:rows])
        if self._rope_offsets is not None:
            self._gpu.upload(self._base + self._plan.offsets[ROPE_OFFSETS], self._rope_offsets[:rows])

    def _write_rows(self, inputs: StepInputs) -> None:
        tokens, control, threshold = inputs
        self._tokens[: len(tokens)], self._threshold[: len(tokens)] = tokens, threshold
        self._control[: len(control)] = control

    def _bytes(self, rows: int) -> int:
        return self._plan.offsets["control"] + 4 * CONTROL_WIDTH * rows

    def _load_profile(self, profile: Profile | None) -> None:
        replaced = profile.tensors if profile else {}
        for name, offset in self._plan.profile_offsets.items():
            self._gpu.upload(self._base + offset, replaced[name] if name in replaced else self._weights[name])
        self._gpu.synchronize()
        self._profile = profile
