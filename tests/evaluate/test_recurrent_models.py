"""The commands that measure a model, on exports of Qwen3.5, of LFM2, and of an LFM2 with no attention."""

import json
import shutil

import pytest

from dsa_edge.backends import select
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.doctor.parts import check_repeats
from dsa_edge.evaluate.shapes import random_graph
from dsa_edge.evaluate.speed import Benchmark, gpu_use
from dsa_edge.export.pipeline import export
from dsa_edge.runtime.model import load
from tests.support.families import FAMILIES, LFM2
from tests.support.states import MODELS
from tests.support.tiny import TEXT, save_checkpoint

RECIPE = """\
calibration: {window: 64, windows: 8, held_out: 1, gradient_windows: 1}
ladder: [0.62]
modes: {conservative: {rate: 0.62}, adaptive: {rate: 0.62}}
cache: fp16
router: {length: 32, steps: 1}
"""


SOURCES = {"hybrid": LFM2, "convolution": LFM2 | {"layer_types": ["conv"] * 3}, "delta": FAMILIES["qwen3.5"]}


@pytest.fixture(scope="module", params=SOURCES)
def recurrent(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    save_checkpoint(folder / "model", **SOURCES[request.param] | {"initializer_range": 0.1})
    (folder / "recipe.yaml").write_text(RECIPE)
    export(str(folder / "model"), folder / "bundle", str(folder / "recipe.yaml"), max_kl=1)
    return open_bundle(folder / "bundle")


@pytest.fixture
def attends(recurrent):
    return bool(recurrent.manifest.architecture.blocks_of(Attention))


@pytest.fixture
def report(command):
    return lambda *words: json.loads(command(*words, "--json").stdout)


def test_plan_inspect_and_simulate_agree_and_int8_shrinks_only_a_kv_cache(recurrent, attends, report, command):
    board = "--device", "orin-nano-8"
    planned = report("plan", recurrent.path, *board)
    inspected = report("inspect", recurrent.path, *board)["fit"]["needed"]
    assert (
        planned["memory_mb"] == sum(inspected.values()) / 1e6 == MemoryPlan(recurrent.graph, 640).footprint.total / 1e6
    )
    assert (report("plan", recurrent.path, *board, "--cache", "int8")["cache_mb"] < planned["cache_mb"]) == attends
    runs = report("power", "simulate", "cap:watts=13", "--model", recurrent.path, *board, "--seconds", 15)["runs"]
    top_clock = next(run for run in runs if run["name"].startswith("top clock"))
    assert top_clock["tokens_per_s"] == pytest.approx(planned["tokens_per_s"])
    table = command("inspect", recurrent.path).stdout
    assert [word in table for word in ("\nAttention ", "\nRouter ", "float16 cache")] == [attends] * 3


def test_eval_scores_a_text_and_its_recall(recurrent, attends, report):
    words = "eval", recurrent.path, "--text", TEXT, "--windows", 1
    dense = report(*words, "--mode", "dense")
    routed = report(*words, "--recall", "--attention-budget", 64, "--cache", "int8")
    assert dense["kl"] < 0.03 and dense["kl"] < routed["kl"] < 0.2
    assert routed["activation_rate"] == pytest.approx(0.62, abs=0.04) and routed["facts"] == 5
    assert 0.1 < routed["attention_mass"] < 0.6 if attends else routed["attention_mass"] == 1


def test_tasks_that_share_a_start_get_the_answers_that_they_get_alone(recurrent, report, tmp_path):
    prompts = ["The belt stopped at noon. " * 6 + question for question in ("Why?", "When?", "How long?")]
    lines = [json.dumps({"prompt": prompt, "expected": "Rome", "max_tokens": 6}) for prompt in prompts]
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    score = report("eval", recurrent.path, "--tasks", tmp_path / "tasks.jsonl", "--mode", "dense")["modes"]["dense"]
    with load(recurrent.path, mode="dense") as model:
        alone = [str(model.generate(prompt, max_tokens=6)) for prompt in prompts]
    assert [miss["answer"] for miss in score["misses"]] == alone and all(alone)


def test_bench_counts_a_profiles_rate(recurrent, report, tmp_path):
    path = shutil.copytree(recurrent.path, tmp_path / "bundle")
    (tmp_path / "text").write_text(TEXT.read_text()[:1100])
    assert report("profile", "add", path, "mine", "--text", tmp_path / "text")["profiles"][0]["tokens"] == 1024
    results = report("bench", path, "--profile", "mine", "--context", "70,130", "--tokens", 20)["results"]
    assert [result["activation_rate"] for result in results] == pytest.approx([0.62] * 2, abs=0.05)


def test_the_doctor_finds_nothing_wrong(recurrent, report):
    findings = {finding["check"]: finding["status"] for finding in report("doctor", recurrent.path)["findings"]}
    assert findings["onnxruntime back end"] == "ok"


def test_the_doctor_can_run_its_last_row_again_on_the_kernels(recurrent, gpu, monkeypatch):
    monkeypatch.setattr(select, "why_no_cuda", lambda: None)
    monkeypatch.setattr(select, "open_gpu", lambda: gpu)
    assert [finding.status for finding in check_repeats(recurrent.path, 0)] == ["ok"]


@pytest.mark.parametrize("name", ["hybrid", "convolution"])
def test_bench_fits_and_counts_the_heads_rate_after_more_steps_than_the_margin(gpu, monkeypatch, name):
    architecture = MODELS[name].with_options(gated_head=True)
    backend = CudaBackend(random_graph(architecture), 32, gpu)
    for timer in ("step_seconds", "read_ceiling"):
        monkeypatch.setattr(backend, timer, lambda: 1.0)
    benchmark = Benchmark(backend, architecture.vocabulary, 6)
    sparsity = benchmark.fit_sparsity(1, 12, 0.5)
    use = gpu_use(backend, benchmark.measure(sparsity, 12, 1), 12, sparsity, False)
    assert use.head_rate == pytest.approx(0.5, abs=0.02)
