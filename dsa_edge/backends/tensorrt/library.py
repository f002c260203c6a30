"""Finding TensorRT: JetPack's `tensorrt`, or else `tensorrt_rtx`."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dsa_edge.backends.interrupts import signals_deferred
from dsa_edge.errors import DsaEdgeError

_OLDEST = {"tensorrt": (10, 3), "tensorrt_rtx": (1, 7)}  # with the Python plugins that are needed
_DLA_FIX = (
    "JetPack 6's TensorRT needs that library even on a board without a DLA. Run "
    "`sudo apt install nvidia-l4t-dla-compiler`, on the host if this is a container."
)

logger = logging.getLogger(__name__)


class AbsentError(DsaEdgeError):
    """Neither module is there."""


class RefusedError(DsaEdgeError):
    """A call into TensorRT failed."""

    def __init__(self, action: str, reason: str) -> None:
        super().__init__(f"TensorRT could not {action} ({reason}). --backend cuda needs no engine.")
        self.action = action


def load() -> Any:
    """Imports the module, which the other files here call `trt`."""
    name = next(filter(find_spec, _OLDEST), None)
    if name is None:
        raise AbsentError(
            "TensorRT's Python bindings are absent. On a Jetson, `dsa-edge doctor` says why; "
            "elsewhere, install the 'tensorrt' extra."
        )
    try:
        with signals_deferred():
            trt = import_module(name)
    except (ImportError, OSError) as error:
        fix = _DLA_FIX if "libnvdla_compiler" in str(error) else "Reinstall it."
        raise DsaEdgeError(
            f"{name} is installed but does not load ({error}). {fix} --backend cuda works without TensorRT."
        ) from error
    if tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        raise DsaEdgeError(f"{name} {trt.__version__} is older than {oldest}. Upgrade it, or use --backend cuda.")
    return trt


def supports(arch: str) -> bool:
    """Whether engines can run on a GPU such as sm_90. tensorrt_rtx builds one anywhere, but runs on few GPUs."""
    trt = load()
    return bool(trt.__name__ != "tensorrt_rtx" or arch.replace("sm_", "SM") in trt.ComputeCapability.__members__)


def version() -> str:
    trt = load()
    return f"{trt.__name__} {trt.__version__}"


@cache
def log() -> Any:
    """TensorRT's one logger. Its calls report failure by None or False, and say why only here."""
    trt = load()

    class Log(trt.ILogger):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            logger.debug("TensorRT: %s", message)
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split()))

    return Log()


def checked(result: Any, action: str) -> Any:
    """Passes a call's result on, or raises with what TensorRT logged."""
    errors = log().errors
    log().errors = []
    if result is None or result is False:
        raise RefusedError(action, "; ".join(errors[-2:]) or "it gave no reason")
    return result
