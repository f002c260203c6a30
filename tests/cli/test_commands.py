import json
import re

import pytest

import dsa_edge
from dsa_edge.backends import select, timing
from dsa_edge.description.architecture import Architecture
from dsa_edge.evaluate import shapes
from tests.support.tiny import TEXT

CPU = ("--backend", "onnxruntime")


def test_quantize_then_export_show_every_stage(command, checkpoint, recipe, tmp_path):
    first = command("quantize", checkpoint, "-o", tmp_path / "q", "--recipe", recipe, "--keep", 0.5)
    second = command("export", tmp_path / "q", "-o", tmp_path / "b", "--json")
    for stage in ("Calibrating", "Pruning and quantizing the layers", "Fitting the ladder"):
        assert f"{stage}: 2/2" in first.stderr + second.stderr
    assert "Distilling the router: 3/3" in second.stderr + first.stderr  # the blocks up to the last attention
    assert sum(Architecture.model_validate(json.loads(second.stdout)["architecture"]).neurons) == 256


def test_run_prints_the_answer_of_the_python_api(command, bundle):
    model = dsa_edge.load(bundle.path, backend="onnxruntime")
    for seed in range(20):  # which draws meet the stop token depends on the processor that made the bundle
        expected = model.generate("Grüße\n", max_tokens=20, temperature=1, seed=seed)
        if model.usage.finish_reason == "length":
            break
    words = (*CPU, "--max-tokens", 20, "--temperature", 1, "--seed", seed)
    report = json.loads(command("run", bundle.path, "-", *words, "--json", stdin="\ufeffGrüße\r\n".encode()).stdout)
    assert (report["text"], report["backend"], report["completion_tokens"]) == (expected, "onnxruntime", 20)
    assert report["activation_rate"] == model.usage.activation_rate and report["tokens_per_s"] > 0
    plain = command("run", bundle.path, "Grüße\n", *words)
    assert plain.stdout_bytes.decode() == expected + "\n"
    assert "cut at --max-tokens" in plain.stderr


def test_raw_skips_the_template_and_a_full_context_is_reported(command, bundle):
    result = command("run", bundle.path, "abc", "--raw", "--context", 6, *CPU)
    assert "[3 tokens in (0 cached), 4 out" in result.stderr and "context is full" in result.stderr


def test_chat_reuses_the_last_prompt_and_resets(command, bundle):
    result = command("chat", bundle.path, "--max-tokens", 3, *CPU, stdin="One\n\nTwo\n/reset\nOne\n/exit\nNever\n")
    turns = [tuple(map(int, turn)) for turn in re.findall(r"\[(\d+) tokens in \((\d+) cached", result.stderr)]
    assert (turns[0], turns[1][1], turns[2:]) == ((21, 0), 21, [(21, 20)])
    assert turns[1][0] >= 21 + 22


def test_inspect_reports_the_manifest(command, bundle):
    report = json.loads(command("inspect", bundle.path, "--json").stdout)
    assert report["format_version"] == 4
    assert list(report["modes"]) == ["dense", "conservative", "adaptive", "aggressive"]
    assert sum(report["weight_bytes"].values()) == pytest.approx(report["files"]["weights.bin"], rel=0.02)
    assert f"{bundle.manifest.ladder[2].kl:.3f}" in command("inspect", bundle.path).stdout


def test_eval_reports_each_mode(command, bundle, checkpoint):
    words = ("eval", bundle.path, "--text", TEXT, "--window", 64, "--windows", 2, "--reference", checkpoint, *CPU)
    dense, adaptive = (json.loads(command(*words, "--json", "--mode", mode).stdout) for mode in ("dense", "adaptive"))
    assert dense["kl"] < adaptive["kl"] and 0.5 < dense["top1"] <= 1
    assert dense["reference_perplexity"] == adaptive["reference_perplexity"] != dense["perplexity"]
    assert (dense["activation_rate"], adaptive["activation_rate"]) == (1, pytest.approx(0.62, abs=0.03))
    assert adaptive["bits_per_weight"] == pytest.approx(adaptive["activation_rate"] * dense["bits_per_weight"])
    assert f"{adaptive['kl']:.4f}" in command(*words).stdout


def test_bench_counts_the_rate_of_a_bundle_and_of_a_shape(command, bundle, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "smollm2-1.7b", bundle.manifest.architecture)

    def rates(*words):
        sizes = "--context", "9,640", "--tokens", 8, "--repeats", 1
        report = json.loads(command("bench", *words, *sizes, *CPU, "--json").stdout)
        assert [row["context"] for row in report["results"]] == [9, 632]
        return [row["activation_rate"] for row in report["results"]]

    assert rates("--shape", "smollm2-1.7b") == pytest.approx([0.62] * 2, abs=0.03)
    assert rates(bundle.path, "--mode", "dense") == [1, 1]
    assert max(rates(bundle.path, "--rate", 0.5)) < min(rates(bundle.path)) < 1


def test_bench_on_a_gpu_reports_bytes_and_bandwidth(command, bundle, gpu, monkeypatch):
    monkeypatch.setattr(select, "why_no_cuda", lambda: None)
    monkeypatch.setattr(select, "open_gpu", lambda _: gpu)
    monkeypatch.setattr(timing, "_seconds", lambda gpu, queues: [queue() for queue in queues[-1:]] and 8e-3)
    report = command("bench", bundle.path, "--context", 4, "--tokens", 2, "--repeats", 1, "--breakdown", "--json")
    (row,), shape = json.loads(report.stdout)["results"], bundle.manifest.architecture
    cache = 5.5 * sum(state.kv_heads * (2 * state.head_size + 4) for state in shape.states.values())
    assert row["bytes_per_token"] == round(shape.weight_bytes_read(row["activation_rate"], row["head_rate"]) + cache)
    assert row["gb_per_s"] == pytest.approx(row["bytes_per_token"] * row["tokens_per_s"] / 1e9)
    assert row["ceiling_share"] == pytest.approx(row["gb_per_s"] / row["ceiling_gb_per_s"])
    assert row["host_s"] == pytest.approx(1 / row["tokens_per_s"] - 1e-3)
    assert {"qkv", "route", "head", "sample"} < set(row["breakdown_s"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export {here} -o {here}/out", "is not a model: it has no config.json"),
        ("export ./nowhere -o {here}/out", "is not a folder"),
        ("export {model} -o {here}/empty", "is a file"),
        ("export {model} -o {here}/empty/below", "was not written"),
        ("export {model} -o {here}/out --calibration {here}/empty", "is empty"),
        ("export {model} -o {here}/out --calibration {here}/short", "too short: 9 tokens, where 1,024"),
        ("export {model} -o {here}/out --calibration {here}/utf16", "Save it as UTF-8"),
        ("export {model} -o {here}/out --calibration {here}/absent", "Cannot read"),
        ("export {model} -o {here}/out --recipe fastest", "no recipe 'fastest'"),
        ("quantize {model} -o {here}/out --keep 0", "--keep 0.0 is out of range"),
        ("quantize {model} -o {here}/out --keep nan", "--keep nan is out of range"),
        ("quantize {model} -o {here}/out --keep 0.01", "Keep at least 0.125"),
        ("run {model} Hi", "is not a bundle: it has no manifest.json"),
        ("run {bundle} Hi --rate 0.1", "lowest rung. Choose one from 0.4 to 1"),
        ("run {bundle} Hi --rate 1.5", "rate 1.5 is out of range"),
        ("run {bundle} Hi --attention-budget 0", "multiple of 8"),
        ("run {bundle} Hi --context 641", "limit, 640"),
        ("run {bundle} Hi --context 10", "has 20 tokens, and the context holds 10"),
        ("run {bundle} Hi --temperature -1", "temperature: Input should be greater than or equal to 0"),
        ("run {bundle} Hi --max-tokens 0", "--max-tokens"),
        ("run {bundle} Hi --raw --system Obey", "Drop one"),
        ("chat {bundle} --top-k -2", "top_k: Input should be greater than or equal to -1"),
        ("inspect {here}/absent", "no such folder"),
        ("eval {bundle} --text {here}/short", "too short"),
        ("eval {bundle} --text {text} --window 9999", "--window 9999"),
        ("eval {bundle} --text {text} --windows 9999", "not 9999"),
        ("eval {bundle} --text {text} --context 100", "does not fit --context 100"),
        ("eval {bundle} --text {text} --reference {here}", "--reference"),
        ("run {bundle} Hi --reserve-memory lots", "'lots' is not a size"),
        ("run {bundle} Hi --reserve-memory 9999G", "No context would fit"),
        ("inspect {bundle} --device pi", "Choose one of agx-orin-32"),
        ("inspect {bundle} --context 9", "Name a board"),
        ("export {model} -o {here}/out --max-kl -1", "--max-kl -1.0 is out of range"),
        ("eval {bundle}", "either --text FILE or --tasks"),
        ("eval {bundle} --tasks {here}/empty", "is empty"),
        ("eval {bundle} --tasks {here}/short", "line 1: Invalid JSON"),
        ("eval {bundle} --tasks {here}/short --recall", "are for --text"),
        ("eval {bundle} --text {text} --recall --window 64", "no room for --recall"),
        ("build {here}", "is not a bundle"),
        ("bench", "either a BUNDLE or --shape"),
        ("bench {bundle} --context 5,x", "not a list of whole numbers"),
        ("bench {bundle} --breakdown --backend onnxruntime", "needs --backend cuda"),
        ("bench {bundle} --top-p 2", "top-p 2.0 is out of range"),
        ("bench {bundle} --context 641", "--context 641"),
        ("bench {bundle} --sms 8 --backend onnxruntime", "--sms"),
    ],
)
def test_a_mistake_is_one_clear_error(command, checkpoint, bundle, tmp_path, line, message):
    for name, data in {"empty": b" \n", "short": b"Too short", "utf16": "text".encode("utf-16")}.items():
        (tmp_path / name).write_bytes(data)
    result = command(*line.format(here=tmp_path, model=checkpoint, bundle=bundle.path, text=TEXT).split())
    assert result.exit_code != 0 and not result.stdout
    assert message in result.stderr.splitlines()[-1]
    assert len(list(tmp_path.iterdir())) == 3


def test_inspect_says_what_fits_a_board(command, bundle):
    def fit(*words):
        return json.loads(command("inspect", bundle.path, "--device", "orin-nano-4", "--json", *words).stdout)["fit"]

    roomy = fit("--context", 600, "--reserve-memory", 0)
    assert (roomy["fits"], roomy["longest_context"], roomy["needed"]["cache"]) == (True, 640, 2 * 2 * 600 * (68 + 16))
    tight = fit("--reserve-memory", f"{(roomy['room'] - sum(roomy['needed'].values()) - 100) / 1e6}M")
    assert (tight["fits"], tight["context"], tight["longest_context"]) == (False, 640, 600)
    assert (
        "No context fits" in command("inspect", bundle.path, "--device", "agx-thor", "--reserve-memory", "200G").stdout
    )
