import os
from functools import partial
from types import SimpleNamespace

import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.tensorrt import build, library, store, verify
from dsa_edge.ops.graph import Graph
from tests.support.child_gpu import gpu_in_a_child
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.tensorrt import tensorrt_or_skip

trt = tensorrt_or_skip()

from tests.support.stand_in_engine import Execution  # noqa: E402


def test_an_engine_that_gives_wrong_outputs_is_not_saved(machine):
    weights = machine.bundle.graph.weights
    wrong = Graph(machine.bundle.graph.architecture, weights | {"head.norm": -weights["head.norm"]})
    object.__setattr__(machine.bundle, "graph", wrong)
    with pytest.raises(DsaEdgeError, match="wrong outputs and was not saved"):
        machine.build()
    assert not store.has_engine(machine.bundle)


def test_an_engine_on_a_gpu_that_tensorrt_lacks_is_unverified_and_auto_passes_it_by(machine, monkeypatch, caplog):
    def refuse(self, data):
        library.log().log(trt.ILogger.Severity.ERROR, "this GPU is not supported")

    monkeypatch.setattr(trt.Runtime, "deserialize_cuda_engine", refuse)
    with monkeypatch.context() as patch, pytest.raises(DsaEdgeError, match=r"not saved.* could not load the engine"):
        patch.setattr(EmulatedGpu, "arch", "sm_86")  # which it has, so the fault is the engine's
        machine.build()
    assert not store.has_engine(machine.bundle)
    monkeypatch.setattr(trt, "__name__", "tensorrt_rtx")
    monkeypatch.setattr(trt, "ComputeCapability", SimpleNamespace(__members__={"SM86": 86}), raising=False)
    monkeypatch.setattr(EmulatedGpu, "arch", "sm_90")
    record = machine.build().record
    assert record.status == "unverified" and "this GPU is not supported" in record.detail
    assert machine.start("auto") == "cuda" and "is unverified" in caplog.text
    with pytest.raises(DsaEdgeError, match="could not load the engine"):
        machine.start("tensorrt")


@pytest.mark.parametrize("call", ["execute_async_v3", "set_optimization_profile_async"])
def test_an_engine_that_faults_in_its_check_fails_the_command(machine, monkeypatch, command, call):
    monkeypatch.setattr(Execution, call, lambda *_: False)
    result = command("build", machine.bundle.path)
    assert result.exit_code == 1 and "failed in its check and was not saved. TensorRT could not" in result.stderr
    assert not store.has_engine(machine.bundle)


def test_a_check_that_lacks_memory_does_not_blame_the_engine(machine, monkeypatch):
    monkeypatch.setattr(EmulatedGpu, "free_bytes", lambda _: 1000)
    with pytest.raises(DsaEdgeError, match=r"not saved, since the model cannot run here.* is free"):
        machine.build()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("segfault", r"not saved\. Its check crashed \(Segmentation fault\)"),
        ("kill", r"not saved\. Its check was killed.* memory"),
        ("hang", r"not saved\. Its check was stopped"),
        ("error", r"not saved, since .* CUDA_ERROR_UNKNOWN"),
    ],
)
def test_the_check_runs_in_a_child_whose_end_is_only_an_error(machine, monkeypatch, trouble, message):
    monkeypatch.setattr(verify, "TIMEOUT_S", 0.2 if trouble == "hang" else 120)
    with pytest.raises(DsaEdgeError, match=message):
        build.build(machine.bundle, partial(gpu_in_a_child, os.getpid(), trouble), 0)
    assert not store.has_engine(machine.bundle)


def test_a_child_s_verdict_reaches_the_record(machine):
    record = build.build(machine.bundle, partial(gpu_in_a_child, os.getpid(), machine.bundle.path), 0).record
    assert record.verified and "equals the cuda back end" in record.detail
