"""An `open_gpu` that a child process can import, since it inherits none of a test's patches."""

import os
import resource
import signal
import time
from types import SimpleNamespace

from dsa_edge.backends.check import Agreement
from dsa_edge.backends.tensorrt import verify
from dsa_edge.bundle.store import open_bundle
from dsa_edge.errors import DsaEdgeError
from tests.support.emulated_gpu import EmulatedGpu


def gpu_in_a_child(parent, trouble_or_bundle):
    """Outside the process `parent` it meets that trouble, or else loads any engine as that bundle's graph."""
    gpu = EmulatedGpu(1)
    if os.getpid() == parent:
        return gpu
    match trouble_or_bundle:
        case "segfault" | "kill":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGKILL if trouble_or_bundle == "kill" else signal.SIGSEGV)
        case "hang":
            time.sleep(60)
        case "error":
            raise DsaEdgeError("cuInit failed with CUDA_ERROR_UNKNOWN.")
    from tests.support.stand_in_engine import stand_in

    # Compiling the kernels again would take ten seconds. The tests that stay in one process compare the values.
    gpu.launch = lambda _: None
    verify.check_outputs, verify.routed_states = lambda *_: Agreement(0, 0), lambda *_: 0
    bundle = open_bundle(trouble_or_bundle)
    stand_in(SimpleNamespace(setattr=setattr), bundle.graph, lambda: gpu)
    return gpu
