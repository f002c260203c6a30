"""The `onnxruntime` back end's pool of adapters, which holds their matrices whole and in FP32."""

from collections.abc import Callable, Collection

import numpy as np

from dsa_edge.backends.adapter_pool import AdapterPool, PoolShape
from dsa_edge.backends.memory import available_host_bytes
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.ops.adapter import Adapter, Factors
from dsa_edge.ops.builder import Subgraph
from dsa_edge.ops.low_rank import adapter_targets, tensor_of


class OrtAdapters(AdapterPool):
    """`restart` makes a session in which the given nodes take adapters."""

    def __init__(self, decoder: Subgraph, reserve: int, restart: Callable[[Collection[str]], None]) -> None:
        super().__init__(reserve)
        self._targets = adapter_targets(decoder)
        self._restart = restart
        self._zeros: Tensors = {}
        self._places: dict[int, Tensors] = {}

    def inputs(self, adapter: Adapter | None) -> Tensors:
        """Returns the session's inputs for a run with this adapter. A node that it leaves alone gets zeros."""
        return self._zeros | self._places[self.place_of(adapter)] if adapter else self._zeros

    def close(self) -> None:
        self._places.clear()

    def _resize(self, shape: PoolShape) -> None:
        each = sum(4 * rank * sum(self._targets[name]) for name, rank in shape.ranks.items())
        self._check_fit(len(shape.names) * each, available_host_bytes())
        if shape.ranks.keys() != self.shape.ranks.keys():
            self._restart(shape.ranks)
        self._places.clear()
        for name in shape.ranks:
            inputs, outputs = self._targets[name]
            self._zeros |= _as_inputs(name, Factors(np.zeros((1, inputs)), np.zeros((outputs, 1))))

    def _fill(self, place: int, adapter: Adapter, tiles: Array) -> None:
        self._places[place] = {}
        for name, part in adapter.parts.items():
            self._places[place] |= _as_inputs(name, part.unpack(tiles))


def _as_inputs(target: str, factors: Factors) -> Tensors:
    matrices = factors._asdict().items()
    return {tensor_of(target, key): np.ascontiguousarray(matrix.T, np.float32) for key, matrix in matrices}
