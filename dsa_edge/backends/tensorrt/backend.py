"""The `tensorrt` back end: the `cuda` one, with an engine in place of its list of launches.

No engine has run on a GPU. The calls to TensorRT's runtime here have met only the tests' stand-in, which enforces their
documented rules. Each was checked against NvInferRuntime.h and the Python bindings of TensorRT 10.3.0.
"""

from typing import Any

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.backends.tensorrt import library
from dsa_edge.backends.tensorrt.builder import DECODE, PREFILL
from dsa_edge.backends.tensorrt.library import checked
from dsa_edge.backends.tensorrt.plugins import launching, trt
from dsa_edge.description.state import FEW_ROWS
from dsa_edge.ops.graph import Graph


class TensorrtBackend(CudaBackend):
    """Runs the decoder as an engine.

    An execution context must not change once a CUDA graph has captured it. So each size of a step of a few rows has
    its own, and larger steps share one more. They never run at once, so they share their scratch.
    """

    name = "tensorrt"
    _runs_some_layers = False  # an engine runs all its nodes
    _captures_prompts = False  # they share an execution context

    def __init__(
        self,
        engine: bytes,
        graph: Graph,
        context: int,
        gpu: Gpu,
        reserve: int = DEFAULT_RESERVE,
        slots: int = 1,
    ) -> None:
        gpu.synchronize()  # TensorRT works in the CUDA context that this makes current
        self._runtime = trt.Runtime(library.log())
        self._engine = checked(self._runtime.deserialize_cuda_engine(engine), "load the engine")
        self._executions: dict[int, Any] = {}
        self._configured: dict[int, tuple[int, int, bool]] = {}  # what each execution context was last set up for
        super().__init__(graph, context, gpu, reserve, slots)

    def close(self) -> None:
        if self._engine is not None:
            self._gpu.synchronize()
            self._executions.clear()
            self._engine = None
        super().close()

    def _make_plan(self, context: int) -> MemoryPlan:
        return MemoryPlan(self._graph, context, self._engine.device_memory_size_v2, self.slots)

    def _load_prompt_kernels(self, plan: MemoryPlan) -> None:
        """Lists the plugins' launches by a plan without an engine, which has places for the activations too."""
        super()._load_prompt_kernels(MemoryPlan(self._graph, self.context, slots=self.slots))

    def _queue_decoder(self, rows: int, logit_rows: int, profiled: bool) -> None:
        size = min(rows, FEW_ROWS + 1)
        if size not in self._executions:
            self._executions[size] = self._start(DECODE if rows == 1 else PREFILL)
        execution = self._executions[size]
        if self._configured.get(size) != (rows, logit_rows, profiled):
            self._configure(execution, rows, logit_rows, profiled)
            self._configured[size] = rows, logit_rows, profiled
        with launching(self._gpu.on_stream):
            checked(execution.execute_async_v3(self._gpu.stream), "run the engine")

    def _start(self, profile: int) -> Any:
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        execution = checked(self._engine.create_execution_context(strategy), "start the engine")
        checked(execution.set_optimization_profile_async(profile, self._gpu.stream), "select a profile")
        execution.set_device_memory(self._base + self._plan.scratch, self._engine.device_memory_size_v2)
        decoder = self._graph.decoder
        for name in decoder.weights | decoder.inputs | decoder.outputs:  # a cache's output has the address of its input
            checked(execution.set_tensor_address(name, self._address(name)), f"bind {name}")
        return execution

    def _configure(self, execution: Any, rows: int, logit_rows: int, profiled: bool) -> None:
        for name in self._graph.decoder.inputs:
            shape = self._plan.shape(name, rows, logit_rows)
            checked(execution.set_input_shape(name, shape), f"give {name} the shape {list(shape)}")
        for name in self._plan.profile_offsets:
            checked(execution.set_tensor_address(name, self._base + self._plan.offset(name, profiled)), f"bind {name}")
