"""The `onnxruntime` back end: every operator lowered to stock ones. With `exact`, it is the reference."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from dsa_edge.backends.protocol import control_inputs
from dsa_edge.bundle.graph import Graph
from dsa_edge.bundle.layout import RANK, Array, Tensors
from dsa_edge.bundle.manifest import Architecture, Sparsity
from dsa_edge.ops.chain import HIDDEN, LOGITS, READS
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import Call
from dsa_edge.ops.registry import calls

_ROWS = 256  # in one run of the layers, which bounds attention's scores
_HEAD_ROWS = 32


class Session:
    """Some calls, lowered. `inputs` and `outputs` give each tensor's ONNX element type."""

    def __init__(
        self, some: Sequence[Call], weights: Tensors, inputs: dict[str, int], outputs: dict[str, int], exact: bool
    ) -> None:
        lowering = Lowering(weights, exact)
        for call in some:
            call.operator.lower(lowering, call.tensors, call.attributes)
        declared = [
            [helper.make_tensor_value_info(name, kind, None) for name, kind in tensors.items()]
            for tensors in (inputs, outputs)
        ]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # the cache's shape is new at every step
        # Two sessions take turns, and the idle one's threads must not spin on the other's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._constants = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in lowering.constants.values()]
        options.add_external_initializers(list(lowering.constants), self._constants)
        model = lowering.model(*declared).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._outputs = list(outputs)

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


class OrtBackend:
    name = "onnxruntime"
    device = "CPU"

    def __init__(self, graph: Graph, shape: Architecture, context: int, exact: bool = False) -> None:
        self.context = context
        self._layer_weights = shape.layer_weights
        *layers, head = calls(graph.model)
        self._caches: Tensors = {}
        self._new_rows: dict[str, str] = {}  # the cache that each output extends
        for call in layers:
            for output, cache in call.operator.in_place.items():
                width = RANK if cache == "sketches" else shape.head_size
                self._caches[call.tensors[cache]] = np.empty((context, shape.kv_heads, width), np.float32)
                self._new_rows[call.tensors[output]] = call.tensors[cache]
        real, whole = TensorProto.FLOAT, TensorProto.INT32
        self._layers = Session(
            layers,
            graph.weights,
            {"tokens": whole, "control": whole, "threshold": real, **dict.fromkeys(self._caches, real)},
            {HIDDEN: real, READS: real, **dict.fromkeys(self._new_rows, real)},
            exact,
        )
        self._head = Session([head], graph.weights, {HIDDEN: real}, {LOGITS: real}, exact)

    def prefill(self, tokens: Sequence[int], start: int) -> Array:
        hidden, _ = self._run(tokens[start:], start, len(tokens), Sparsity())
        logits: Array = self.logits(hidden[-1:])[0]
        return logits

    def decode(self, token: int, position: int, sparsity: Sparsity) -> tuple[Array, float]:
        hidden, rates = self._run([token], position, position, sparsity)
        return self.logits(hidden)[0], float(rates[0])

    def score(self, tokens: Sequence[int], sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
        return self._run(tokens, 0, sparse_from, sparsity)

    def logits(self, hidden: Array) -> Array:
        starts = range(0, len(hidden), _HEAD_ROWS)
        return np.concatenate([self._head.run({HIDDEN: hidden[at : at + _HEAD_ROWS]})[LOGITS] for at in starts])

    def close(self) -> None:
        self._caches.clear()

    def _run(self, tokens: Sequence[int], start: int, sparse_from: int, sparsity: Sparsity) -> tuple[Array, Array]:
        hidden, reads = [], []
        for done in range(0, len(tokens), _ROWS):
            rows, position = np.array(tokens[done : done + _ROWS], np.int32), start + done
            control, threshold = control_inputs(position, sparse_from, sparsity)
            past = {name: cache[:position] for name, cache in self._caches.items()}
            outputs = self._layers.run({"tokens": rows, "control": control, "threshold": threshold, **past})
            for output, name in self._new_rows.items():
                self._caches[name][position : position + len(rows)] = outputs[output]
            hidden.append(outputs[HIDDEN])
            reads.append(outputs[READS][:, 0])
        return np.concatenate(hidden), np.concatenate(reads) / self._layer_weights
