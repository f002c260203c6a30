"""`build`: make a bundle's engine, prove it on this GPU where that is possible, and record which."""

import logging
from contextlib import closing

from dsa_edge.backends.tensorrt.builder import build_engine, check_builder_memory
from dsa_edge.backends.tensorrt.store import (
    BuiltFor,
    Engine,
    EngineRecord,
    UnusableEngineError,
    digest,
    find_engine,
    save_engine,
)
from dsa_edge.backends.tensorrt.verify import OpenGpu, verify_engine
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError

logger = logging.getLogger(__name__)


def built_for(bundle: Bundle, open_gpu: OpenGpu) -> BuiltFor:
    try:
        gpu = open_gpu()
    except DsaEdgeError:
        return BuiltFor.here(bundle, None)
    with closing(gpu):
        return BuiltFor.here(bundle, gpu)


def current_engine(bundle: Bundle, open_gpu: OpenGpu, reserve: int) -> Engine:
    """Returns the bundle's engine, built again first if it is absent, stale or damaged."""
    try:
        if engine := find_engine(bundle, built_for(bundle, open_gpu)):
            return engine
        logger.info("%s has no engine yet. Building one.", bundle.path)
    except UnusableEngineError as fault:
        logger.warning("%s. Building it again.", fault)
    return build(bundle, open_gpu, reserve)


def build(bundle: Bundle, open_gpu: OpenGpu, reserve: int) -> Engine:
    """Builds, checks and saves an engine. One that faults or gives wrong outputs is an error, and is not saved."""
    target = built_for(bundle, open_gpu)
    check_builder_memory(reserve)
    data, layers = build_engine(bundle.graph)
    status, detail = _verify(bundle, data, open_gpu, reserve)
    record = EngineRecord(built_for=target, sha256=digest(data), layers=layers, status=status, detail=detail)
    return save_engine(bundle, data, record)


def _verify(bundle: Bundle, engine: bytes, open_gpu: OpenGpu, reserve: int) -> tuple[str, str]:
    try:
        open_gpu().close()
    except DsaEdgeError as error:
        return "unverified", f"It did not run here. {error}"
    return verify_engine(bundle, engine, open_gpu, reserve)
