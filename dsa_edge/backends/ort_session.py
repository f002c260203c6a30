"""Some of a graph's calls, lowered to stock operators and loaded into ONNX Runtime."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto, helper

from dsa_edge.backends.interrupts import signals_deferred
from dsa_edge.description.tensors import Tensors
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import Call

with signals_deferred():
    import onnxruntime

COVERAGE = "coverage"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

onnxruntime.disable_telemetry_events()  # a program may have imported it before dsa_edge could set the variable


def has_cuda_provider() -> bool:
    """True of onnxruntime-gpu, whether or not its libraries will load."""
    return _CUDA in onnxruntime.get_available_providers()


def _providers(exact: bool) -> list[str]:
    """The reference stays on the CPU, where no product is rounded to TF32."""
    if exact or not has_cuda_provider():
        return [_CPU]
    onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
    return [_CUDA, _CPU]


class Session:
    """Some calls, lowered. `inputs` and `outputs` give each tensor's ONNX element type.

    A run may be given other values for the `replaceable` weights. An output named after a mean is the
    input that it was taken from, centred.
    """

    def __init__(
        self,
        some: Sequence[Call],
        weights: Tensors,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        exact: bool,
        replaceable: Sequence[str] = (),
    ) -> None:
        lowering = Lowering(weights, exact, COVERAGE in outputs)
        for call in some:
            call.operator.lower(lowering, call.tensors, call.attributes)
        if lowering.coverage:
            lowering.define(COVERAGE, lowering("Mean", *lowering.coverage))
        self._names = [lowering.centred.get(name, name) for name in outputs]
        declare = helper.make_tensor_value_info
        declared = [
            [declare(name, kind, None) for name, kind in tensors]
            for tensors in (inputs.items(), zip(self._names, outputs.values(), strict=True))
        ]
        declared[0] += [declare(name, TensorProto.FLOAT, weights[name].shape) for name in replaceable]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # the cache's shape is new at every step
        # Two sessions take turns, and the idle one's threads must not spin on the other's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        constants = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in lowering.constants.values()]
        options.add_external_initializers(list(lowering.constants), constants)  # the session copies them
        model = lowering.model(*declared).SerializeToString()
        self._session = onnxruntime.InferenceSession(model, options, providers=_providers(exact))
        self.on_gpu = self._session.get_providers()[0] == _CUDA
        self._outputs = list(outputs)

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(self._names, inputs), strict=True))

    def close(self) -> None:
        self._session = None
