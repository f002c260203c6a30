"""`build`: make a bundle's engine, prove it on this GPU where that is possible, and record which."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import TypeAlias

import numpy as np

from dsa_edge.backends.check import check_outputs, routed_states
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.tensorrt.builder import build_engine
from dsa_edge.backends.tensorrt.store import (
    BuiltFor,
    Engine,
    EngineRecord,
    UnusableEngineError,
    digest,
    find_engine,
    save_engine,
)
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError

OpenGpu: TypeAlias = Callable[[], Gpu]  # raises DsaEdgeError where there is none

logger = logging.getLogger(__name__)


def built_for(bundle: Bundle, open_gpu: OpenGpu) -> BuiltFor:
    try:
        gpu = open_gpu()
    except DsaEdgeError:
        return BuiltFor.here(bundle, None)
    with closing(gpu):
        return BuiltFor.here(bundle, gpu)


def current_engine(bundle: Bundle, open_gpu: OpenGpu, reserve: int) -> Engine:
    """The bundle's engine, built again first if it is absent, stale or damaged."""
    try:
        if engine := find_engine(bundle, built_for(bundle, open_gpu)):
            return engine
        logger.info("%s has no engine yet. Building one.", bundle.path)
    except UnusableEngineError as fault:
        logger.warning("%s. Building it again.", fault)
    return build(bundle, open_gpu, reserve)


def build(bundle: Bundle, open_gpu: OpenGpu, reserve: int) -> Engine:
    """An engine that runs and gives wrong outputs is an error, and is not saved."""
    target = built_for(bundle, open_gpu)
    data, layers = build_engine(bundle.graph.model, target.max_context)
    status, detail = _verify(bundle, data, open_gpu, reserve)
    record = EngineRecord(built_for=target, sha256=digest(data), layers=layers, status=status, detail=detail)
    return save_engine(bundle, data, record)


def _verify(bundle: Bundle, engine: bytes, open_gpu: OpenGpu, reserve: int) -> tuple[str, str]:
    from dsa_edge.backends.tensorrt.backend import TensorrtBackend

    expected = bundle.expected()
    model = bundle.graph, bundle.manifest.architecture, len(expected.tokens)
    try:
        with closing(open_gpu()) as gpu, closing(TensorrtBackend(engine, *model, gpu, reserve)) as running:
            agreement, routed = check_outputs(running, expected), routed_states(running, expected)
        with closing(open_gpu()) as gpu:
            same = np.array_equal(routed, routed_states(CudaBackend(*model, gpu, reserve), expected))
    except DsaEdgeError as error:
        return "unverified", f"It did not run here. {error}"
    detail = f"{agreement}; with the router at work it {'equals' if same else 'differs from'} the cuda back end."
    if not (agreement.ok and same):
        raise DsaEdgeError(
            f"The engine gave wrong outputs and was not saved: {detail} "
            "Use --backend cuda, and report this with the output of `dsa-edge doctor --json`."
        )
    return "verified", detail
