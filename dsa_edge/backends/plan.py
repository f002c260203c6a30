"""Where each of a graph's tensors lives in one block of device memory, and the launches over them."""

import math
from dataclasses import dataclass, field

from onnx import helper

from dsa_edge.bundle.graph import Graph
from dsa_edge.ops.chain import CAPACITY, ROWS
from dsa_edge.ops.launching import Buffer, Launch, Launcher, Workspace
from dsa_edge.ops.registry import calls

STEP_INPUTS = ("control", "threshold", "tokens")  # laid side by side, so that one copy sets a step


@dataclass
class Recorder:
    """A launcher that only keeps the launches."""

    sms: int
    max_shared_bytes: int
    launches: list[Launch] = field(default_factory=list)

    def launch(self, launch: Launch) -> None:
        self.launches.append(launch)


class Plan:
    """Offsets for up to `rows` rows at a time. An activation's memory is reused after its last reader."""

    def __init__(self, graph: Graph, context: int, rows: int, gpu: Launcher) -> None:
        self._calls, self._weights, self._context, self._gpu = calls(graph.model), graph.weights, context, gpu
        declared = graph.model.graph
        self._types = {v.name: v.type.tensor_type for v in (*declared.input, *declared.output, *declared.value_info)}
        block = Workspace()
        self.offsets = {name: block.take(self.size(name, rows)).address for name in STEP_INPUTS}
        for name in (*graph.weights, *(value.name for value in declared.input)):
            if name not in self.offsets:
                self.offsets[name] = block.take(self.size(name, rows)).address
        self._place_activations(block, rows, kept={value.name for value in declared.output})
        self._workspace = block.used
        self.bytes = block.used + max(self._record(0, count)[1] for count in (1, rows))

    def shape(self, name: str, rows: int) -> tuple[int, ...]:
        if name in self._weights:
            return self._weights[name].shape
        sizes = {ROWS: rows, CAPACITY: self._context}
        return tuple(sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in self._types[name].shape.dim)

    def size(self, name: str, rows: int) -> int:
        if name in self._weights:
            return self._weights[name].nbytes
        return math.prod(self.shape(name, rows)) * int(
            helper.tensor_dtype_to_np_dtype(self._types[name].elem_type).itemsize
        )

    def launches(self, base: int, rows: int, head_only: bool = False) -> list[Launch]:
        """One run of the graph, in the block at address `base`."""
        return self._record(base, rows, -1 if head_only else 0)[0]

    def _record(self, base: int, rows: int, first: int = 0) -> tuple[list[Launch], int]:
        """The launches from one call on, and the most workspace that a call took."""
        recorder, needed = Recorder(self._gpu.sms, self._gpu.max_shared_bytes), 0
        for call in self._calls[first:]:
            buffers = {key: Buffer(base + self.offsets[n], self.shape(n, rows)) for key, n in call.tensors.items()}
            workspace = Workspace(base + self._workspace)
            call.operator.launch(recorder, buffers, call.attributes, workspace)
            needed = max(needed, workspace.used)
        return recorder.launches, needed

    def _place_activations(self, block: Workspace, rows: int, kept: set[str]) -> None:
        last_use = {name: call for call in self._calls for name in call.tensors.values()}
        transient = {call.tensors[key] for call in self._calls for key in call.operator.outputs} - kept
        slot_bytes = max((self.size(name, rows) for name in transient), default=0)
        free: list[int] = []
        for call in self._calls:
            for key in call.operator.outputs:
                name = call.tensors[key]
                if key in call.operator.in_place:
                    self.offsets[name] = self.offsets[call.tensors[call.operator.in_place[key]]]
                elif name in kept:
                    self.offsets[name] = block.take(self.size(name, rows)).address
                else:
                    self.offsets[name] = free.pop() if free else block.take(slot_bytes).address
            free += [self.offsets[n] for n in call.tensors.values() if n in transient and last_use[n] is call]
