import logging
import shutil
from types import SimpleNamespace

import pytest

from dsa_edge.backends import select
from dsa_edge.backends.tensorrt import build
from dsa_edge.bundle.store import open_bundle
from tests.support.emulated_gpu import EmulatedGpu, why_no_emulator
from tests.support.tiny import export_tiny


@pytest.fixture(scope="session")
def smallest(tmp_path_factory):
    """As small as can be, since the emulator runs it many times."""
    folder = tmp_path_factory.mktemp("smallest") / "bundle"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    export_tiny(folder, **sizes, head_dim=16, num_hidden_layers=1, max_position_embeddings=40)
    return folder


@pytest.fixture
def machine(smallest, tmp_path, monkeypatch, caplog):
    """A machine with an emulated GPU, the stand-in runtime, and a builder that counts its calls."""
    from tests.support.stand_in_engine import stand_in  # which needs TensorRT, so that the tests skip first

    if reason := why_no_emulator():
        pytest.skip(reason)
    state = SimpleNamespace(bundle=open_bundle(shutil.copytree(smallest, tmp_path / "bundle")), gpus=[], builds=0)

    def open_gpu(sms=None):
        state.gpus.append(EmulatedGpu(1))
        return state.gpus[-1]

    def counted(graph):
        state.builds += 1
        return b"an engine" * 9, {}

    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(select, "why_no_cuda", lambda: None)
    monkeypatch.setattr(select, "open_gpu", open_gpu)
    monkeypatch.setattr(build, "build_engine", counted)
    stand_in(monkeypatch, state.bundle.graph, lambda: state.gpus[-1])
    caplog.set_level(logging.INFO)
    state.build = lambda: build.build(state.bundle, open_gpu, 0)
    state.start = lambda name: select.open_on_bundle(name, state.bundle, 8).name
    return state


@pytest.fixture
def trusting(machine, monkeypatch):
    monkeypatch.setattr(build, "_verify", lambda *_: ("verified", ""))
    return machine
