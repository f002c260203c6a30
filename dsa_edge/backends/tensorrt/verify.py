"""Running a new engine against the bundle's stored outputs and the `cuda` back end."""

import json
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dsa_edge.backends.check import check_outputs, routed_states
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.tensorrt import library
from dsa_edge.backends.tensorrt.process import run_child
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.errors import DsaEdgeError

OpenGpu: TypeAlias = Callable[[], Gpu]  # raises DsaEdgeError where there is none

TIMEOUT_S = 900  # which leaves a slow board time to compile every kernel first
_REPORT = "Use --backend cuda, and report this with the output of `dsa-edge doctor --json`."


def verify_engine(bundle: Bundle, engine: bytes, open_gpu: OpenGpu, reserve: int) -> tuple[str, str]:
    """Returns the record's status and detail. Any fault raises. Only a GPU that this TensorRT lacks is "unverified".

    The run is in a child process: TensorRT 10.3's bindings segfault when a profile is refused, and a kernel's
    fault spoils the CUDA context of its whole process.
    """
    if not _is_importable(open_gpu):
        return _run(bundle, engine, open_gpu, reserve)
    with tempfile.TemporaryDirectory() as scratch:
        cache = bundle.manifest.architecture.cache_type
        result = Path(scratch, "result")
        task = pickle.dumps((bundle.path, cache, engine, open_gpu, reserve))
        try:
            run_child("Its check", child, [str(result)], task, timeout_s=TIMEOUT_S)
        except DsaEdgeError as error:
            raise DsaEdgeError(f"The engine was not saved. {error} {_REPORT}") from error
        bundle.check_in_place()  # the child opened it by its path
        status, detail = json.loads(result.read_text())
    if status == "failed":
        raise DsaEdgeError(detail)
    return status, detail


def child() -> None:
    """Runs the parent's task from stdin, and writes the result to the file that its argument names."""
    path, cache, engine, open_gpu, reserve = pickle.load(sys.stdin.buffer)
    try:
        outcome = _run(open_bundle(path, cache), engine, open_gpu, reserve)
    except DsaEdgeError as error:
        outcome = "failed", str(error)
    Path(sys.argv[1]).write_text(json.dumps(outcome))


def _is_importable(open_gpu: OpenGpu) -> bool:
    """Whether another process can call it. A program may pass a closure, or a function of its own script."""
    try:
        return b"__main__" not in pickle.dumps(open_gpu)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _run(bundle: Bundle, engine: bytes, open_gpu: OpenGpu, reserve: int) -> tuple[str, str]:
    from dsa_edge.backends.tensorrt.backend import TensorrtBackend

    expected = bundle.expected()
    model = bundle.graph, len(expected.tokens)
    try:  # first, so that a lack of memory or a broken driver is not blamed on the engine
        with closing(open_gpu()) as gpu:
            reference = routed_states(CudaBackend(*model, gpu, reserve), expected)
    except DsaEdgeError as error:
        raise DsaEdgeError(f"The engine was not saved, since the model cannot run here to check it. {error}") from error
    try:
        with closing(open_gpu()) as gpu, closing(TensorrtBackend(engine, *model, gpu, reserve)) as running:
            agreement = check_outputs(running, expected)
            routed = routed_states(running, expected)
    except DsaEdgeError as error:
        never_loaded = isinstance(error, library.RefusedError) and error.action == "load the engine"
        if never_loaded and not library.supports(gpu.arch):
            return "unverified", f"It did not run here, since {library.version()} lacks {gpu.arch}. {error}"
        raise DsaEdgeError(f"The engine failed in its check and was not saved. {error} {_REPORT}") from error
    same = np.array_equal(routed, reference)
    detail = f"{agreement}; with the router at work it {'equals' if same else 'differs from'} the cuda back end."
    if not (agreement.ok and same):
        raise DsaEdgeError(f"The engine gave wrong outputs and was not saved: {detail} {_REPORT}")
    return "verified", detail
