"""Choosing a back end and starting it."""

import logging
from importlib.util import find_spec

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.protocol import Backend
from dsa_edge.bundle.graph import Graph
from dsa_edge.bundle.manifest import Architecture
from dsa_edge.errors import DsaEdgeError, require

BACKENDS = ("auto", "cuda", "onnxruntime")

logger = logging.getLogger(__name__)


def why_no_cuda() -> str | None:
    if not all(map(find_spec, ("cuda", "cuda.bindings", "cuda.core"))):
        return "the CUDA bindings are absent; install the 'cuda12' or 'cuda13' extra, to match the driver"
    from dsa_edge.backends.driver import why_unusable

    return why_unusable()


def choose_backend(name: str, sms: int | None = None) -> str:
    """Resolve `auto`, and refuse a back end that cannot run here. A fall to the CPU is a warning."""
    if name not in BACKENDS:
        raise DsaEdgeError(f"There is no back end {name!r}. Choose one of {', '.join(BACKENDS)}.")
    if name == "onnxruntime" and sms:
        raise DsaEdgeError("--sms confines work on a GPU. Drop it, or use --backend cuda.")
    if name != "onnxruntime":
        obstacle = why_no_cuda()
        if obstacle is None:
            if name == "auto":
                logger.info("Using the cuda back end, since a supported GPU is present.")
            return "cuda"
        if name == "cuda" or sms:
            raise DsaEdgeError(
                f"{'--sms' if sms else 'The cuda back end'} needs a GPU, but {obstacle}. "
                f"To run on the CPU, {'drop --sms' if sms else 'use --backend onnxruntime'}."
            )
        logger.warning("Using the onnxruntime back end on the CPU, since %s.", obstacle)
    require("cpu", "The onnxruntime back end", "onnxruntime")
    return "onnxruntime"


def open_backend(name: str, graph: Graph, shape: Architecture, context: int, sms: int | None = None) -> Backend:
    if choose_backend(name, sms) == "onnxruntime":
        from dsa_edge.backends.ort import OrtBackend

        return OrtBackend(graph, shape, context)
    from dsa_edge.backends.driver import DriverGpu

    gpu = DriverGpu(sms)
    try:
        return CudaBackend(graph, shape, context, gpu)
    except BaseException:
        gpu.close()
        raise
