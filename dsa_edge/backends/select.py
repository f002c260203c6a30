"""Choosing a back end and starting it."""

import logging
from contextlib import ExitStack
from importlib.util import find_spec

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.cuda import CudaBackend, StarvedBackend
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.tensorrt import library
from dsa_edge.backends.tensorrt.build import current_engine
from dsa_edge.backends.tensorrt.builder import build_engine
from dsa_edge.backends.tensorrt.store import has_engine
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.ops.graph import Graph

BACKENDS = ("auto", "tensorrt", "cuda", "onnxruntime")

logger = logging.getLogger(__name__)


def why_no_cuda() -> str | None:
    if not all(map(find_spec, ("cuda", "cuda.bindings"))):
        return "the CUDA bindings are absent; install the 'jetson', 'cuda12' or 'cuda13' extra"
    from dsa_edge.backends.driver import why_unusable

    return why_unusable()


def open_gpu(sms: int | None = None) -> Gpu:
    if obstacle := why_no_cuda():
        raise DsaEdgeError(f"There is no usable GPU: {obstacle}.")
    from dsa_edge.backends.driver import DriverGpu

    return DriverGpu(sms)


def check_backend(name: str, sms: int | None = None) -> None:
    """Refuses a back end that cannot run here, before any slow work is done for it."""
    if name not in BACKENDS:
        raise DsaEdgeError(f"There is no back end {name!r}. Choose one of {', '.join(BACKENDS)}.")
    if name == "onnxruntime" and sms:
        raise DsaEdgeError("--sms confines work on a GPU. Drop it, or use --backend cuda.")
    obstacle = None if name == "onnxruntime" else why_no_cuda()
    if obstacle and (sms or name != "auto"):
        raise DsaEdgeError(
            f"{'--sms' if sms else f'The {name} back end'} needs a GPU, but {obstacle}. "
            f"To run on the CPU, {'drop --sms' if sms else 'use --backend onnxruntime'}."
        )
    if name == "tensorrt":
        library.load()
    if name == "onnxruntime" or obstacle:
        cause = f"The kernels cannot run ({obstacle}), and the" if obstacle else "The"
        require("cpu", f"{cause} onnxruntime back end", "onnxruntime")


def open_backend(
    name: str,
    graph: Graph,
    context: int,
    *,
    bundle: Bundle | None = None,
    sms: int | None = None,
    reserve: int = DEFAULT_RESERVE,
    slots: int = 1,
    starved: bool = False,
) -> Backend:
    """Starts a back end. `auto` says what it chose and why.

    `bundle`, if the graph has one, is where its engine is kept. `starved` is for timing the cuda back end.
    """
    check_backend(name, sms)
    obstacle = why_no_cuda() if name == "auto" else None
    if name == "onnxruntime" or obstacle:
        from dsa_edge.backends.ort import OrtBackend

        backend = OrtBackend(graph, context, reserve=reserve, slots=slots)
        if obstacle:
            logger.warning("Using the onnxruntime back end on the %s, since %s.", backend.device, obstacle)
        return backend

    engine = _verified_engine(bundle, reserve) if name == "auto" else None
    if name == "tensorrt":
        engine = _any_engine(bundle, reserve) if bundle else build_engine(graph)[0]
    with ExitStack() as on_failure:
        gpu = open_gpu(sms)
        on_failure.callback(gpu.close)
        if engine is None:
            running = (StarvedBackend if starved else CudaBackend)(graph, context, gpu, reserve, slots)
        else:
            from dsa_edge.backends.tensorrt.backend import TensorrtBackend

            running = TensorrtBackend(engine, graph, context, gpu, reserve, slots)
        on_failure.pop_all()
    return running


def open_on_bundle(name: str, bundle: Bundle, context: int, reserve: int = DEFAULT_RESERVE, slots: int = 1) -> Backend:
    return open_backend(name, bundle.graph, context, bundle=bundle, reserve=reserve, slots=slots)


def _any_engine(bundle: Bundle, reserve: int) -> bytes:
    engine = current_engine(bundle, open_gpu, reserve)
    if not engine.record.verified:
        logger.warning("%s is unverified. %s", engine.path, engine.record.detail)
    return engine.data


def _verified_engine(bundle: Bundle | None, reserve: int) -> bytes | None:
    if bundle is None or not has_engine(bundle):
        logger.info("Using the cuda back end, since there is a GPU and no engine was built.")
        return None
    try:
        engine = current_engine(bundle, open_gpu, reserve)
    except DsaEdgeError as error:
        logger.warning("Using the cuda back end, since the engine cannot be used. %s", error)
        return None
    if not engine.record.verified:
        logger.warning("Using the cuda back end, since %s is unverified. %s", engine.path, engine.record.detail)
        return None
    logger.info("Using the tensorrt back end, since %s was verified on this GPU.", engine.path)
    return engine.data
