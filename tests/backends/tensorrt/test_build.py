import errno
import json
import shutil
import sys

import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends import select
from dsa_edge.backends.tensorrt import builder, library, store
from dsa_edge.backends.tensorrt.builder import build_engine, engine_graph
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.doctor.report import examine
from dsa_edge.ops.graph import Graph, onnx_model
from tests.support.released import BUNDLE_1
from tests.support.tensorrt import tensorrt_or_skip
from tests.support.tiny import edit_json

trt = tensorrt_or_skip()


def no_gpu():
    raise DsaEdgeError("There is no usable GPU.")


def test_the_real_builder_makes_an_engine_of_our_plugins_without_the_weights(command, bundle_copy, monkeypatch):
    monkeypatch.setattr(select, "open_gpu", no_gpu)
    report = json.loads(command("build", bundle_copy, "--json").stdout)
    assert report["layers"] == {"Embed": 1, "SparseLinear": 8, "SparseAttention": 2, "Head": 1}
    engine, weights = (bundle_copy / "model.engine").read_bytes(), open_bundle(bundle_copy).graph.weights
    assert all(name.encode() in engine for name in report["layers"])
    assert weights["layers.0.down.codes"][0].tobytes() not in engine
    record = json.loads((bundle_copy / "engine.json").read_text())
    assert record["status"] == report["status"] == "unverified" and "no usable GPU" in record["detail"]
    assert (record["built_for"]["tensorrt"], record["built_for"]["gpu"]) == (f"{trt.__name__} {trt.__version__}", None)
    BUNDLE.check_replaceable(bundle_copy)


def test_the_real_builder_takes_bypass_gates(bypassing):
    engine, layers = build_engine(bypassing.graph)
    assert layers["Bypass"] == 2 and b"cutoffs" in engine


def test_the_real_builder_leaves_the_draft_layer_out_and_keeps_its_taps(bundle):
    engine, layers = build_engine(Graph(bundle.manifest.architecture.with_draft(64), {}))
    assert layers == {"Embed": 1, "SparseLinear": 8, "SparseAttention": 2, "Head": 1}
    assert b"draft." not in engine and b"layers.0.output" in engine


def test_the_parsers_complaint_reaches_the_user(bundle, monkeypatch):
    model = engine_graph(bundle.graph)
    monkeypatch.setattr("dsa_edge.backends.tensorrt.builder.engine_graph", lambda _: model)
    model.graph.node[0].op_type = "Unheard"
    with pytest.raises(DsaEdgeError, match=r"could not parse the graph.*Unheard"):
        build_engine(bundle.graph)


@pytest.mark.parametrize(("version", "usable"), [("8.6.2", False), ("10.3.0", True), ("10.16.2.10", True)])
def test_jetpacks_tensorrt_comes_first_unless_too_old(tmp_path, monkeypatch, version, usable):
    (tmp_path / "tensorrt.py").write_text(f"__version__ = {version!r}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    try:
        if usable:
            assert library.version() == f"tensorrt {version}"
        else:
            with pytest.raises(DsaEdgeError, match=r"older than 10\.3"):
                library.load()
    finally:
        del sys.modules["tensorrt"]


def test_auto_prefers_an_engine_once_it_is_verified_and_doctor_runs_all_three(machine, caplog):
    assert machine.start("auto") == "cuda" and "no engine was built" in caplog.text
    assert machine.build().record.verified
    assert machine.start("auto") == "tensorrt" and "was verified on this GPU" in caplog.text
    findings = {finding.check: finding for finding in examine(machine.bundle.path)}
    for name in ("tensorrt", "cuda", "onnxruntime"):
        assert findings[f"{name} back end"].status == "ok"
        assert findings[f"{name} back end"].figures["kl"] < 1e-3
    assert machine.builds == 1


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("tensorrt", "built for older, and this is tensorrt"),
        ("gpu", "built for older, and here there is emulated GPU"),
        ("kernels", "kernels have changed"),
        ("graph", "another graph"),
    ],
)
def test_a_stale_engine_is_named_and_rebuilt(trusting, caplog, key, message):
    record = trusting.build().record
    edit_json(trusting.bundle.path / "engine.json", built_for=record.built_for.model_dump() | {key: "older"})
    assert trusting.start("tensorrt") == trusting.start("auto") == "tensorrt"
    assert trusting.builds == 2 and message in caplog.text


@pytest.mark.parametrize("name", ["model.engine", "engine.json"])
def test_a_cut_file_is_rebuilt(trusting, name):
    trusting.build()
    path = trusting.bundle.path / name
    whole = path.read_bytes()
    path.write_bytes(whole[:20])
    assert trusting.start("auto") == "tensorrt"
    assert (trusting.builds, path.read_bytes()) == (2, whole)


def test_an_edited_kernel_makes_an_engine_stale(bundle, tmp_path, monkeypatch):
    before = store.BuiltFor.here(bundle, None)
    monkeypatch.setattr(store, "KERNEL_SOURCES", shutil.copytree(store.KERNEL_SOURCES, tmp_path / "plugins"))
    assert store.BuiltFor.here(bundle, None) == before
    with (tmp_path / "plugins/common.cuh").open("a") as header:
        header.write("\n")
    assert store.BuiltFor.here(bundle, None).kernels != before.kernels


def test_a_read_only_bundle_keeps_its_engine_in_the_cache(trusting, tmp_path, monkeypatch):
    (trusting.bundle.path / "model.engine").write_bytes(b"from another machine")
    write = store.write_file

    def write_outside_the_bundle(path, data):  # root would write through any permission bits
        if path.parent == trusting.bundle.path:
            raise OSError(errno.EROFS, "Read-only file system")
        write(path, data)

    monkeypatch.setattr(store, "write_file", write_outside_the_bundle)
    assert trusting.build().path.is_relative_to(tmp_path / "cache")
    assert (trusting.start("auto"), trusting.builds) == ("tensorrt", 1)


def test_a_missing_dla_library_names_its_package(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    with pytest.raises(DsaEdgeError, match=r"apt install nvidia-l4t-dla-compiler.* cuda works without"):
        library.load()


def test_the_builder_s_memory_is_checked_first_and_a_rebuild_falls_back_to_cuda(trusting, monkeypatch, caplog):
    trusting.build()
    (trusting.bundle.path / "model.engine").write_bytes(b"cut")
    monkeypatch.setattr(builder, "available_host_bytes", lambda: 1800 * 10**6)
    with pytest.raises(DsaEdgeError, match=r"about 1,400 MB .* 1,800 MB is free, of which 500 MB is reserved"):
        trusting.start("tensorrt")
    assert (trusting.start("auto"), trusting.builds) == ("cuda", 1) and "about 1,400 MB" in caplog.text
    monkeypatch.setattr(builder, "available_host_bytes", lambda: 1300 * 10**6)
    with pytest.raises(DsaEdgeError, match=r"1,300 MB is free\."):
        build_engine(trusting.bundle.graph)


def test_a_folder_that_took_the_bundle_s_place_gets_no_engine_of_the_old_one(trusting, tmp_path):
    before = store.BuiltFor.here(trusting.bundle, None)
    assert before.graph == store.digest(onnx_model(trusting.bundle.graph.decoder).SerializeToString())
    trusting.bundle.path.rename(tmp_path / "old")
    shutil.copytree(BUNDLE_1, trusting.bundle.path)
    assert store.BuiltFor.here(trusting.bundle, None) == before
    assert trusting.build().path.is_relative_to(tmp_path / "cache") and trusting.start("auto") == "tensorrt"
    assert not (trusting.bundle.path / "model.engine").exists()
