"""A real GPU, through the CUDA driver API."""

import copy
import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver

from dsa_edge.backends import nvrtc
from dsa_edge.backends.gpu import PackedArguments
from dsa_edge.backends.memory import OutOfGpuMemoryError, available_host_bytes
from dsa_edge.description.tensors import Array, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import Kernel, Launch, Launcher

_PIECE_BYTES = 32 << 20
_IGNORE_SM_COSCHEDULING = 1  # a flag of cuDevSmResourceSplitByCount


class CudaError(DsaEdgeError):
    """A call into the driver failed."""


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Checks a driver call's status, and returns its other results."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfGpuMemoryError("The GPU is out of memory. Lower --context, or stop other programs that use it.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}. Check the NVIDIA driver, and start again.")
    return results[0] if len(results) == 1 else results


def _attribute(device: Any, name: str) -> int:
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, which, device))


def why_unusable() -> str | None:
    """Says what keeps the kernels from running here, if anything does."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        return "no NVIDIA driver was found"
    if status != driver.CUresult.CUDA_SUCCESS:
        return f"the NVIDIA driver reports {status.name}"
    if (major := _attribute(call(driver.cuDeviceGet, 0), "COMPUTE_CAPABILITY_MAJOR")) < 8:
        return f"the GPU has compute capability {major}.x, and the kernels need 8.0"
    try:
        nvrtc.version()
    except DsaEdgeError as error:
        return str(error)
    return None


def cuda_version() -> tuple[int, int]:
    """Returns the newest CUDA that the driver supports."""
    major, rest = divmod(call(driver.cuDriverGetVersion), 1000)
    return major, rest // 10


def _check_compiler() -> None:
    """Refuses an NVRTC whose cubins the driver cannot load."""
    compiler = nvrtc.version()[0]
    supported = cuda_version()[0]
    if compiler > supported:
        raise DsaEdgeError(
            f"The CUDA bindings and NVRTC are of CUDA {compiler}, and the driver is of CUDA {supported}. "
            f"Install the 'cuda{supported}' extra. Another package, such as torch, may have replaced them."
        )


class DriverGpu:
    """The first visible GPU or, with `sms`, that many of its SMs as a green context.

    CUDA waits for a GPU by spinning a core. With `blocking`, the thread sleeps instead. That is the default on an
    integrated GPU, whose cores share its power budget. On an H100, waking costs about 0.4 ms a token.
    """

    def __init__(self, sms: int | None = None, blocking: bool | None = None) -> None:
        call(driver.cuInit, 0)
        _check_compiler()
        self._device = device = call(driver.cuDeviceGet, 0)
        self.name: str = call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self.sms = _attribute(device, "MULTIPROCESSOR_COUNT")
        self.max_shared_bytes = _attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.arch = "sm_{}{}".format(*(_attribute(device, f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR")))
        self.integrated = bool(_attribute(device, "INTEGRATED"))
        self._functions: dict[Kernel, Any] = {}
        self._allocated: dict[int, ExitStack] = {}
        with ExitStack() as self._owned:
            # Runs last. A destroyed context left current would break the thread's next use of CUDA.
            self._owned.callback(driver.cuCtxSetCurrent, driver.CUcontext(0))
            self._context = call(driver.cuDevicePrimaryCtxRetain, device)
            self._owned.callback(driver.cuDevicePrimaryCtxRelease, device)
            self._enter()
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            if sms in (None, self.sms):
                self._stream = call(driver.cuStreamCreate, flags)
            else:
                self._stream = call(driver.cuGreenCtxStreamCreate, self._confine(device, sms), flags, 0)
            self._owned.callback(driver.cuStreamDestroy, self._stream)
            self._sleep_on = None
            if self.integrated if blocking is None else blocking:
                kinds = driver.CUevent_flags
                self._sleep_on = call(
                    driver.cuEventCreate, kinds.CU_EVENT_BLOCKING_SYNC | kinds.CU_EVENT_DISABLE_TIMING
                )
                self._owned.callback(driver.cuEventDestroy, self._sleep_on)
            self._owned = self._owned.pop_all()
        self.saturating_sms = self.sms if self.integrated else None

    @property
    def stream(self) -> int:
        return int(self._stream)

    def on_stream(self, stream: int) -> Launcher:
        borrowed = copy.copy(self)
        borrowed._stream = driver.CUstream(stream)
        return borrowed

    def free_bytes(self) -> int:
        if self.integrated:  # the driver's figure leaves out the page cache, which can be given up
            return available_host_bytes()
        self._enter()
        return int(call(driver.cuMemGetInfo)[0])

    def allocate(self, size: int) -> int:
        self._enter()
        try:
            address = call(driver.cuMemAlloc, max(size, 1))
        except OutOfGpuMemoryError:
            if not (self.integrated and _attribute(self._device, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")):
                raise
            return self._allocate_in_pieces(max(size, 1))
        self._owner_of(int(address)).callback(driver.cuMemFree, address)
        return int(address)

    def free(self, address: int) -> None:
        self._enter()
        self._allocated.pop(address).close()

    def pinned(self, size: int) -> Array:
        self._enter()
        address = call(driver.cuMemAllocHost, size)
        self._owned.callback(driver.cuMemFreeHost, address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def upload(self, address: int, array: Array) -> None:
        self._enter()
        call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self._stream)

    def download(self, array: Array, address: int) -> None:
        self._enter()
        call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self._stream)

    def launch(self, launch: Launch) -> None:
        self._enter()
        arguments = PackedArguments(launch)
        shape = (*launch.grid, 1, launch.threads, 1, 1, launch.shared_bytes)
        call(driver.cuLaunchKernel, self._function(launch.kernel), *shape, self._stream, arguments.address, 0)

    def load(self, kernel: Kernel) -> None:
        self._enter()
        self._function(kernel)

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        self._enter()
        call(driver.cuStreamBeginCapture, self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            queue()
        finally:
            graph = call(driver.cuStreamEndCapture, self._stream)
            self._owned.callback(driver.cuGraphDestroy, graph)
        runnable = call(driver.cuGraphInstantiate, graph, 0)
        self._owned.callback(driver.cuGraphExecDestroy, runnable)

        def replay() -> None:
            self._enter()
            call(driver.cuGraphLaunch, runnable, self._stream)

        return replay

    def synchronize(self) -> None:
        self._enter()
        if self._sleep_on is None:
            call(driver.cuStreamSynchronize, self._stream)
        else:
            call(driver.cuEventRecord, self._sleep_on, self._stream)
            call(driver.cuEventSynchronize, self._sleep_on)

    def close(self) -> None:
        if self._context is not None:
            self._enter()
            driver.cuStreamSynchronize(self._stream)
            self._owned.close()
            self._context = None

    def _enter(self) -> None:
        """Makes its context the thread's current one, since another model may have set its own."""
        call(driver.cuCtxSetCurrent, self._context)

    def _owner_of(self, address: int) -> ExitStack:
        self._allocated[address] = self._owned.enter_context(ExitStack())
        return self._allocated[address]

    def _allocate_in_pieces(self, size: int) -> int:
        """Maps small allocations side by side into one range of addresses.

        From Jetson Linux 36.4.7, cuMemAlloc may refuse a large block although the memory is available.
        """
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = int(self._device)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = int(call(driver.cuMemGetAllocationGranularity, properties, minimum))
        total = round_up(size, granularity)
        step = round_up(_PIECE_BYTES, granularity)
        with ExitStack() as held:
            base = int(call(driver.cuMemAddressReserve, total, 0, 0, 0))
            held.callback(driver.cuMemAddressFree, base, total)
            for offset in range(0, total, step):
                length = min(step, total - offset)
                handle = call(driver.cuMemCreate, length, properties, 0)
                held.callback(driver.cuMemRelease, handle)
                call(driver.cuMemMap, base + offset, length, 0, handle, 0)
                held.callback(driver.cuMemUnmap, base + offset, length)
            call(driver.cuMemSetAccess, base, total, [access], 1)
            self._owner_of(base).push(held.pop_all())
        return base

    def _confine(self, device: Any, sms: int | None) -> Any:
        if sms is None or not 0 < sms <= self.sms:
            raise DsaEdgeError(f"--sms {sms} is out of range. {self.name} has {self.sms} SMs.")
        whole = call(driver.cuDeviceGetDevResource, device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        parts, _, _ = call(driver.cuDevSmResourceSplitByCount, 1, whole, 0, sms)
        if parts[0].sm.smCount != sms:  # an H100 keeps groups of 8 together for clusters, which no kernel uses
            parts, _, _ = call(driver.cuDevSmResourceSplitByCount, 1, whole, _IGNORE_SM_COSCHEDULING, sms)
        if (granted := parts[0].sm.smCount) != sms:
            raise DsaEdgeError(f"{self.name} cannot set aside exactly {sms} SMs. The nearest is --sms {granted}.")
        description = call(driver.cuDevResourceGenerateDesc, parts[:1], 1)
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        green = call(driver.cuGreenCtxCreate, description, device, flags)
        self._owned.callback(driver.cuGreenCtxDestroy, green)
        self._context = call(driver.cuCtxFromGreenCtx, green)
        self.sms = sms
        return green

    def _function(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            module = call(driver.cuModuleLoadData, nvrtc.cached_cubin(kernel, self.arch))
            self._owned.callback(driver.cuModuleUnload, module)
            function = call(driver.cuModuleGetFunction, module, kernel.name.encode())
            names = driver.CUfunction_attribute
            fixed = call(driver.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            most = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, function, most, self.max_shared_bytes - fixed)
            self._functions[kernel] = function
        return self._functions[kernel]
