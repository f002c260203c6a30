"""Some of a graph's calls, lowered to stock operators and loaded into ONNX Runtime."""

from collections.abc import Collection, Sequence

from onnx import TensorProto, ValueInfoProto, helper

from dsa_edge.backends.interrupts import signals_deferred
from dsa_edge.description.tensors import Tensors
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import Call

with signals_deferred():
    import onnxruntime

ATTENTION_READS = "attention_reads"
_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"

onnxruntime.disable_telemetry_events()  # a program may have imported it before dsa_edge could set the variable


def has_cuda_provider() -> bool:
    """Whether this is onnxruntime-gpu, even if its libraries will not load."""
    return _CUDA in onnxruntime.get_available_providers()


def _providers(exact: bool) -> list[str]:
    """Returns the providers to try. The reference stays on the CPU, where no product is rounded to TF32."""
    if exact or not has_cuda_provider():
        return [_CPU]
    onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
    return [_CUDA, _CPU]


def _whole_numbers(calls: Sequence[Call]) -> set[str]:
    """Returns the tensors that are INT32 in the lowering too. All others are FP32 there, as every state is."""
    names = set()
    for call in calls:
        types = call.operator.inputs_with(call.attributes) | call.operator.outputs_with(call.attributes)
        names |= {call.tensors[key] for key, kind in types.items() if kind == "int32"}
    return names - {name for call in calls for pair in call.in_place.items() for name in pair}


class Session:
    """Some calls, lowered and ready to run.

    A run may be given other values for the `replaceable` weights. An output named after a mean is the input that it was
    taken from, centred. ATTENTION_READS is left out where no call has a router.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        weights: Tensors,
        inputs: Collection[str],
        outputs: Collection[str],
        exact: bool,
        replaceable: Sequence[str] = (),
    ) -> None:
        lowering = Lowering(weights, exact, ATTENTION_READS in outputs)
        for call in calls:
            call.operator.lower(lowering, call.tensors, call.attributes)
        if lowering.attention_reads:
            lowering.define(ATTENTION_READS, lowering("Mean", *lowering.attention_reads))
        self._outputs = [name for name in dict.fromkeys(outputs) if name != ATTENTION_READS or lowering.attention_reads]
        self._names = [lowering.centred.get(name, name) for name in self._outputs]
        whole = _whole_numbers(calls)

        def declare(name: str, shape: Sequence[int] | None = None) -> ValueInfoProto:
            return helper.make_tensor_value_info(name, TensorProto.INT32 if name in whole else TensorProto.FLOAT, shape)

        given = [*map(declare, inputs), *(declare(name, weights[name].shape) for name in replaceable)]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # the cache's shape is new at every step
        # Two sessions take turns, and the idle one's threads must not spin on the other's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        constants = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in lowering.constants.values()]
        options.add_external_initializers(list(lowering.constants), constants)  # the session copies them
        model = lowering.model(given, list(map(declare, self._names))).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options, providers=_providers(exact))
        self.on_gpu = self._session.get_providers()[0] == _CUDA

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(self._names, inputs), strict=True))

    def close(self) -> None:
        self._session = None
