import errno
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dsa_edge
from dsa_edge import DsaEdgeError
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill, score
from dsa_edge.bundle.manifest import Rung
from dsa_edge.bundle.store import open_bundle
from dsa_edge.evaluate.quality import measure_quality
from dsa_edge.export import pipeline
from dsa_edge.export.compression import compress
from dsa_edge.export.recipe import load_recipe, pick_modes
from dsa_edge.export.source.calibration import CalibrationSet, read_calibration
from dsa_edge.ops.graph import Graph, make_graph
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.operators import assert_close
from tests.support.tiny import TEXT, Listening, save_checkpoint

# `python -m dsa_edge` for each output, so that torch is imported once. A background job would ignore SIGINT.
EXPORTING = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
_, checkpoint, recipe, *outputs = sys.argv
for output in outputs:
    sys.argv[1:] = "export", checkpoint, "-o", output, "--recipe", recipe
    try:
        runpy.run_module("dsa_edge", run_name="__main__")
    except SystemExit as stop:
        print("Failed" if stop.code else "Succeeded", file=sys.stderr)
"""


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, checkpoint, recipe):
    folder = tmp_path_factory.mktemp("quantized")
    pipeline.quantize(str(checkpoint), folder, recipe)
    return folder


@pytest.fixture(scope="module")
def pruned(tmp_path_factory, checkpoint, recipe):
    folder = tmp_path_factory.mktemp("pruned")
    pipeline.export(str(checkpoint), folder, recipe, keep=0.75)
    return open_bundle(folder)


def test_two_steps_give_the_same_bundle_as_one_and_need_no_checkpoint(quantized, bundle, tmp_path, monkeypatch):
    monkeypatch.delattr(pipeline, "open_checkpoint")
    pipeline.export(str(quantized), tmp_path / "out", calibration=TEXT, keep=1)
    assert (tmp_path / "out/manifest.json").read_text() == (bundle.path / "manifest.json").read_text()


def test_an_option_that_comes_too_late_is_refused(quantized, tmp_path):
    with pytest.raises(DsaEdgeError, match=r"already quantized with keep 1\.0"):
        pipeline.export(str(quantized), tmp_path / "out", keep=0.5)
    with pytest.raises(DsaEdgeError, match=r"already quantized with bits 5\."):
        pipeline.export(str(quantized), tmp_path / "out", bits=4)
    with pytest.raises(DsaEdgeError, match="already quantized with the calibration text built-in"):
        pipeline.export(str(quantized), tmp_path / "out", calibration=Path(__file__))
    assert not list(tmp_path.iterdir())


def test_the_second_step_may_change_the_router(quantized, bundle, recipe, tmp_path):
    (tmp_path / "r.yaml").write_text(Path(recipe).read_text().replace("steps: 30", "steps: 1, kind: pooled"))
    manifest = pipeline.export(str(quantized), tmp_path / "out", str(tmp_path / "r.yaml"))
    assert open_bundle(tmp_path / "out").graph.weights["layers.0.router.query"].ndim == 2
    assert manifest.router.parameters < bundle.manifest.router.parameters and manifest.ladder == bundle.manifest.ladder


def test_pruning_removes_a_quarter_of_the_ffn(pruned, bundle):
    assert sum(pruned.manifest.architecture.neurons) == 384
    for part, share in (("ffn", 0.75), ("attention", 1)):
        kept, whole = (
            sum(
                p.inputs * p.outputs for b in each.manifest.architecture.blocks if b.part == part for p in b.projections
            )
            for each in (pruned, bundle)
        )
        assert kept / whole == share
        assert pruned.weight_bytes()[part] / bundle.weight_bytes()[part] == pytest.approx(share, abs=0.05)


def test_a_pruned_bundle_runs_alike_on_both_back_ends(pruned, gpu):
    bundle = open_bundle(pruned.path, "fp16")  # INT8 would round some keys apart
    graph = make_graph(bundle.manifest.architecture.with_int8_prefill([]), bundle.graph.weights)  # as the lowering
    got, expected = CudaBackend(graph, 8, gpu), OrtBackend(graph, 8, exact=True)
    assert_close(prefill(got, [5, 6, 7]), prefill(expected, [5, 6, 7]), 3e-3)


def held_out(bundle, recipe, text):
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    settings = load_recipe(recipe).calibration
    model = bundle.manifest.architecture
    return CalibrationSet(read_calibration(text, tokenizer, settings, 640), tokenizer, settings, model).held_out


def test_the_manifest_reports_what_the_bundle_really_scores(bundle, recipe):
    rung = bundle.manifest.ladder[3]
    quality = measure_quality(bundle, held_out(bundle, recipe, None).numpy(), bundle.manifest.sparsity(), "onnxruntime")
    assert quality.kl == pytest.approx(rung.kl, rel=0.15)
    assert quality.activation_rate == pytest.approx(rung.counted_rate, abs=0.003)


def test_a_small_text_is_topped_up_by_the_model(checkpoint, recipe, tmp_path):
    (tmp_path / "small.txt").write_text(TEXT.read_text()[:400])
    manifest = pipeline.export(str(checkpoint), tmp_path / "out", recipe, tmp_path / "small.txt")
    assert (manifest.calibration.tokens, manifest.calibration.sampled_tokens) == (24 * 64, 20 * 48)
    assert manifest.ladder[0].kl < 0.1


def test_a_full_disk_harms_nothing(quantized, bundle_copy, monkeypatch):
    def fill(_, folder):
        (folder / "weights.bin").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = dsa_edge.load(bundle_copy).generate("Hi", max_tokens=8)
    monkeypatch.setattr(Graph, "save", fill)
    with pytest.raises(DsaEdgeError, match=r"was not written.*No space left"):
        pipeline.export(str(quantized), bundle_copy)
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]
    assert dsa_edge.load(bundle_copy).generate("Hi", max_tokens=8) == before


def test_a_disk_too_small_is_refused_before_the_slow_stages(checkpoint, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(DsaEdgeError, match=r"needs 0\.3 MB"):
        pipeline.export(str(checkpoint), tmp_path / "out")


def test_an_interrupted_export_harms_nothing(checkpoint, bundle, recipe, tmp_path):
    stops = signal.SIGINT, signal.SIGTERM
    outputs = [shutil.copytree(bundle.path, tmp_path / stop.name / "bundle") for stop in stops]
    (tmp_path / "slow.yaml").write_text(Path(recipe).read_text().replace("steps: 30", "steps: 10000"))
    words = [sys.executable, "-c", EXPORTING, checkpoint, tmp_path / "slow.yaml", *outputs]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        for stop in stops:
            next(line for line in process.stderr if line.startswith("Calibrating"))
            process.send_signal(stop)
            assert next(line for line in process.stderr if re.search("Traceback|Failed|Succeeded", line)) == "Failed\n"
    for output in outputs:
        assert list(output.parent.iterdir()) == [output]
        assert open_bundle(output).manifest == bundle.manifest


def test_a_folder_with_other_files_is_not_replaced(checkpoint, bundle_copy):
    (bundle_copy / "notes.txt").write_text("mine")
    for target, name in ((bundle_copy, "notes.txt"), (checkpoint, "config.json")):
        with pytest.raises(DsaEdgeError, match=f"holds {name}"):
            pipeline.export(str(checkpoint), target)
    assert (bundle_copy / "notes.txt").read_text() == "mine"


def test_an_interrupted_export_resumes_to_the_same_bundle(checkpoint, recipe, bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(KeyboardInterrupt):
        pipeline.export(str(checkpoint), tmp_path / "out", recipe, progress=Listening("Quantizing the layers"))
    rounded, real = [], compress.gptq
    monkeypatch.setattr(compress, "gptq", lambda *arguments: rounded.append(1) or real(*arguments))
    monkeypatch.delattr(pipeline, "measure_sensitivity")
    pipeline.export(str(checkpoint), tmp_path / "out", recipe)
    assert len(rounded) == 4 + 1
    assert (tmp_path / "out/manifest.json").read_text() == (bundle.path / "manifest.json").read_text()
    assert not list((tmp_path / "cache/exports").iterdir())


def test_other_settings_do_not_resume(checkpoint, recipe, pruned, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        pipeline.export(str(checkpoint), tmp_path / "out", recipe, progress=Listening("Quantizing the layers"))
    assert pipeline.export(str(checkpoint), tmp_path / "out", recipe, keep=0.75) == pruned.manifest


def test_the_journal_of_another_release_is_discarded(checkpoint, quick_recipe, tmp_path, monkeypatch):
    """A journal's folder is named after the code that wrote it."""
    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path / "cache"))
    real = Path.read_bytes
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "read_bytes", lambda path: real(path) + b"#" * (path.name == "gptq.py"))
        pipeline.export(str(checkpoint), tmp_path / "out", quick_recipe, progress=Listening("Quantizing the layers"))
    (stale,) = (tmp_path / "cache/exports").glob("*/*/calibration")
    with pytest.raises(KeyboardInterrupt):
        pipeline.export(str(checkpoint), tmp_path / "out", quick_recipe, progress=Listening("Calibrating"))
    assert not stale.exists()


def test_a_cliff_is_never_gated_and_the_rates_still_hold(checkpoint, recipe, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "find_cliffs", lambda *_: ["layers.1.qkv"])
    manifest = pipeline.export(str(checkpoint), tmp_path / "out", recipe)
    assert manifest.ungated == ["layers.1.qkv"]
    assert manifest.ladder[2].counted_rate == pytest.approx(bundle.manifest.ladder[2].counted_rate, abs=0.015)
    architecture = manifest.architecture
    _, rates = score(OrtBackend(open_bundle(tmp_path / "out").graph, 2), [5, 6], 1, Sparsity(1e3))
    assert rates[1] == pytest.approx(architecture.projections["layers.1.qkv"].code_bytes / architecture.code_bytes)


def test_modes_come_from_the_measured_curve_and_a_large_loss_needs_leave():
    def pick(*kls, max_kl=None, recipe="balanced", default="adaptive"):
        rates = [1, 0.72, 0.62, 0.5, 0.4]
        ladder = [
            Rung(rate=r, threshold=1 - r, counted_rate=r, kl=kl, top1=0.8) for r, kl in zip(rates, kls, strict=True)
        ]
        return [mode.rate for mode in pick_modes(load_recipe(recipe), ladder, max_kl, Listening(), default).values()]

    assert pick(0.07, 0.08, 0.11, 0.22, 0.3) == [1, 0.72, 0.62, 0.5]
    assert pick(0.07, 0.12, 0.25, 0.6, 0.9) == [1, 1, 0.72, 0.62]
    lossy = 0.28, 0.29, 0.31, 0.5, 0.9
    for allowed in ({"max_kl": 0.32}, {"recipe": "keep40"}, {"default": "conservative"}):
        assert pick(*lossy, **allowed) == [1, 0.72, 0.62, 0.5]
    with pytest.raises(DsaEdgeError, match=r"Nothing was written.*--max-kl 0\.3: the adaptive mode has a KL of 0\.310"):
        pick(*lossy)
    with pytest.raises(DsaEdgeError, match=r"--max-kl 0\.1: the adaptive mode has a KL of 0\.110"):
        pick(0.07, 0.08, 0.11, 0.22, 0.3, max_kl=0.1, recipe="keep40")


def test_a_large_loss_writes_nothing_until_it_is_allowed_and_then_resumes(command, quick_recipe, tmp_path):
    save_checkpoint(tmp_path / "model", initializer_range=0.3)
    words = tmp_path / "model", "-o", tmp_path / "out", "--recipe", quick_recipe, "--bits", 4
    for name in ("quantize", "export"):
        result = command(name, *words)
        assert result.exit_code == 1 and "--max-kl 0.3" in result.stderr and not (tmp_path / "out").exists()
    result = command("export", *words, "--max-kl", 9)
    assert "Resuming" in result.stderr and result.stderr.endswith("--max-kl 9.0\n")
    assert open_bundle(tmp_path / "out").manifest.ladder[0].kl > 0.3


def test_max_kl_writes_nothing(quantized, tmp_path):
    with pytest.raises(DsaEdgeError, match="--max-kl"):
        pipeline.export(str(quantized), tmp_path / "out", max_kl=1e-6)
    assert not list(tmp_path.iterdir())
