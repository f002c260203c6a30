"""`tune` and `export --tune`, on tiny models."""

import json
import shlex
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from dsa_edge import DsaEdgeError
from dsa_edge.backends.check import check_outputs
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import score
from dsa_edge.bundle.adapters import open_adapters
from dsa_edge.bundle.manifest import Comparison
from dsa_edge.bundle.profiles import read_profile, read_profiles
from dsa_edge.bundle.store import open_bundle
from dsa_edge.evaluate.profiling import add_profile
from dsa_edge.evaluate.quality import measure_quality, text_windows
from dsa_edge.export import pipeline
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Layer, Network
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.tuning import stages, trainer
from dsa_edge.export.tuning.stages import Verdict, refuse_harm
from dsa_edge.export.tuning.trainer import Trainer
from dsa_edge.ops.step import Sparsity
from tests.support.adapters import save_adapter
from tests.support.released import save_plain_profile
from tests.support.tiny import TEXT, Listening, edit_json, save_checkpoint

pytestmark = pytest.mark.usefixtures("one_draft_pass")

TOKENS = 40 * 64
RELEASED = Path(__file__).parent.parent / "bundle/released"


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "a.csv"
    path.write_text(",".join(map(str, np.random.default_rng(0).integers(1000, size=400))))
    return path


@pytest.fixture(scope="module")
def profiled(tmp_path_factory, bundle, numbers):
    folder = shutil.copytree(bundle.path, tmp_path_factory.mktemp("profiled") / "bundle")
    add_profile(open_bundle(folder), "csv", numbers)
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, profiled):
    folder = tmp_path_factory.mktemp("tuned")
    pipeline.tune(profiled, folder, TEXT, TOKENS)
    return open_bundle(folder)


def test_a_tuned_bundle_is_closer_at_its_new_rates_and_keeps_its_codes(tuned, bundle):
    manifest, windows = tuned.manifest, text_windows(bundle, TEXT, 64, 24)
    assert [(m.rate, m.attention_budget) for m in manifest.modes.values()] == [
        (1, None),
        (0.72, 4096),
        (0.62, 2048),
        (0.486, 1024),
    ]
    assert [rung.rate for rung in manifest.ladder] == [1, 0.85, 0.72, 0.62, 0.486, 0.4]
    assert (manifest.tuning.tokens, manifest.tuning.text) == (TOKENS, "calibration.txt")
    after = measure_quality(tuned, windows, manifest.sparsity("adaptive"), "onnxruntime")
    rates = [[getattr(r, key) for r in bundle.manifest.ladder[::-1]] for key in ("counted_rate", "rate")]
    same_rate = bundle.manifest.sparsity(rate=float(np.interp(after.activation_rate, *rates)))
    assert after.kl < measure_quality(bundle, windows, same_rate, "onnxruntime").kl
    rung = manifest.ladder[3]
    assert (rung.counted_rate, rung.head_rate) == pytest.approx((0.62, 0.585), abs=0.05)
    assert 0 < rung.check_threshold <= rung.threshold and rung.check_rate > rung.counted_rate
    for name, array in bundle.graph.weights.items():
        frozen = name.startswith(("head.", "embedding.", "rope.")) or name.endswith(("codes", ".order"))
        assert np.array_equal(tuned.graph.weights[name], array) == frozen or name.endswith(".scales"), name


def test_its_expected_outputs_are_its_own_and_it_takes_a_profile(tuned, tmp_path):
    agreement = check_outputs(OrtBackend(tuned.graph, 64, exact=True), tuned.expected())
    assert agreement.kl < 1e-5 and agreement.rate_error < 0.002
    copy = open_bundle(shutil.copytree(tuned.path, tmp_path / "copy"))
    (tmp_path / "text").write_text(TEXT.read_text()[:1100])
    add_profile(copy, "mine", tmp_path / "text")
    assert sorted(read_profile(copy, "mine")[1].thresholds) == [0.4, 0.486, 0.62, 0.72, 0.85, 1]


@pytest.mark.parametrize(("gain", "rate"), [(0.0, 0.74), (0.07, 0.7), (0.1, 0.65)])
def test_adaptive_is_never_worse_on_held_out_chats_than_it_was(gain, rate):
    """A recipe may ask tuning for a lower rate. Here a KL is its threshold, less what training has gained."""
    trainer = SimpleNamespace(threshold_for=lambda rate: 1 - rate, kl=lambda _, threshold: threshold)
    trainer.optimizers = defaultdict(lambda: SimpleNamespace(values=torch.zeros(1)))
    verdict = Verdict(trainer, {"chats": None}, 0.65, 0.74, 0.65, Listening())
    trainer.kl = lambda _, threshold: threshold - gain
    assert verdict.default_rate({each: 1 - each for each in (1, 0.74, 0.7, 0.65, 0.5)}) == rate


def test_a_tuned_bundle_defaults_to_conservative_only_if_it_has_no_planes(tuned, command):
    older = open_bundle(RELEASED / "bundle-3-tuned")
    assert older.manifest.sparsity() == older.manifest.sparsity("conservative") != older.manifest.sparsity("adaptive")
    assert older.manifest.model_copy(update={"format_version": 2}).default_mode == "adaptive"
    assert "default_mode" not in (tuned.path / "manifest.json").read_text()  # so it holds for any release's tuning
    for each, mode in ((older, "conservative"), (tuned, "adaptive")):
        assert json.loads(command("inspect", each.path, "--json").stdout)["default_mode"] == mode
    words = "--text", TEXT, "--window", 32, "--windows", 1, "--backend", "onnxruntime", "--json"
    assert json.loads(command("eval", tuned.path, *words).stdout)["mode"] == "adaptive"


def test_plan_and_tasks_count_its_drafts(tuned, command, tmp_path):
    tuning = tuned.manifest.tuning
    assert 1 + tuning.draft_acceptance < tuning.tokens_per_step < 2  # a tree also holds the less likely first tokens
    planned = json.loads(command("plan", tuned.path, "--device", "orin-nano-8", "--json").stdout)
    assert f"{tuning.tokens_per_step:.2f} tokens a step, as measured in tuning" in planned["basis"]
    task = {"prompt": "Hi", "schema": {"const": "a long and wholly forced answer"}, "expected": "forced"}
    (tmp_path / "tasks").write_text(json.dumps(task))
    words = "eval", tuned.path, "--tasks", tmp_path / "tasks", "--mode", "adaptive", "--json"
    scores = [json.loads(command(*words, *more).stdout)["modes"]["adaptive"] for more in ([], ["--speculate", "off"])]
    assert scores[0]["tokens_per_step"] > 2 and scores[1]["tokens_per_step"] == 1
    assert scores[0]["bytes_per_token"] < scores[1]["bytes_per_token"]


def test_its_draft_layer_has_learnt_and_is_used_by_default(tuned, command):
    choices = tuned.graph.weights["draft.head.choices"]
    assert len(set(choices)) == 256 and tuned.manifest.tuning.draft_acceptance > 10 / 256
    onnx.checker.check_model(tuned.path / "model.onnx")
    words = "run", tuned.path, "Hello", "--backend", "onnxruntime", "--json", "--mode", "dense", "--max-tokens", 2
    usual, plain = (json.loads(command(*words, *more).stdout) for more in ([], ["--speculate", "off"]))
    assert usual["text"] == plain["text"] and usual["bytes_per_token"] > plain["bytes_per_token"]
    assert "Draft layer predicts among 256 tokens" in " ".join(command("inspect", tuned.path).stdout.split())


def test_a_recipe_can_leave_the_draft_layer_out_even_of_a_bundle_that_had_one(tuned, tmp_path, monkeypatch):
    real = pipeline.Recipe.model_validate
    monkeypatch.setattr(pipeline.Recipe, "model_validate", lambda r: real(r | {"tuning": r["tuning"] | without}))
    monkeypatch.setattr(Verdict, "compare", lambda *_: [])
    without = {"draft_vocabulary": 0}
    assert pipeline.tune(tuned.path, tmp_path / "out", tokens=64).architecture.draft is None
    assert not [name for name in open_bundle(tmp_path / "out").graph.weights if name.startswith("draft.")]


def test_inspect_says_whether_it_is_tuned(command, tuned, bundle):
    shown = [" ".join(command("inspect", each.path).stdout.split()) for each in (tuned, bundle)]
    assert "Tuned yes, on 2,560 tokens of its own text and calibration.txt" in shown[0] and "Tuned no" in shown[1]
    assert json.loads(command("inspect", tuned.path, "--json").stdout)["tuning"]["tokens"] == TOKENS


def test_an_interrupted_tuning_harms_nothing_and_resumes_to_the_same_bundle(tuned, bundle_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        pipeline.tune(bundle_copy, bundle_copy, TEXT, TOKENS, progress=Listening("Tuning"))
    assert open_bundle(bundle_copy).manifest.tuning is None
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_S", 1e9)
    steps, real = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: steps.append(1) or real(self))
    pipeline.tune(bundle_copy, bundle_copy, TEXT, TOKENS, progress=(progress := Listening()))
    assert len(steps) == 39 and "Writing text" not in progress.events
    assert (bundle_copy / "manifest.json").read_text() == (tuned.path / "manifest.json").read_text()
    assert not list((tmp_path / "cache/exports").iterdir())


def test_the_current_folder_is_tuned_in_place_with_its_profiles_and_adapters(
    bundle_copy, checkpoint, tmp_path, command, monkeypatch
):
    monkeypatch.setattr(Verdict, "compare", lambda *_: [])
    save_plain_profile(open_bundle(bundle_copy), "mine")
    (bundle_copy / "profiles/damaged.npz").write_bytes(b"half")
    save_adapter(checkpoint, tmp_path / "lora")
    assert command("adapter", "add", bundle_copy, "own", tmp_path / "lora").exit_code == 0
    digest = open_adapters(open_bundle(bundle_copy))["own"].digest
    shutil.copytree(bundle_copy, tmp_path / "untuned")
    monkeypatch.chdir(bundle_copy)
    result = command("tune", ".", "-o", ".", "--tokens", 64)
    assert result.exit_code == 0 and "`cd .`" in result.stderr
    assert open_bundle(".").manifest.tuning and read_profile(open_bundle("."), "mine")[0].text == "a.txt"
    assert (bundle_copy / "profiles/damaged.npz").read_bytes() == b"half"
    assert open_adapters(open_bundle("."))["own"].digest == digest

    again = partial(pipeline.tune, tmp_path / "untuned", bundle_copy, tokens=128, progress=Listening("Tuning"))
    with pytest.raises(KeyboardInterrupt):  # so it got past the folder's check, since those profiles would return
        again()
    shutil.copy(bundle_copy / "adapters/own.npz", bundle_copy / "adapters/later.npz")
    with pytest.raises(DsaEdgeError, match="holds adapters, which replacing the folder would lose"):
        again()
    (bundle_copy / "adapters/later.npz").unlink()
    save_plain_profile(open_bundle("."), "later")
    with pytest.raises(DsaEdgeError, match="holds profiles, which replacing the folder would lose"):
        again()


def test_a_carried_profile_keeps_dense_and_its_rates_and_still_helps(tuned, numbers):
    profile = read_profile(tuned, "csv")[1]
    window = text_windows(tuned, numbers, 512, 1)[0].tolist()
    backend = OrtBackend(open_bundle(tuned.path, "fp16").graph, 512, exact=True)  # INT8 would round some keys apart
    dense = score(backend, window, 1, Sparsity())[0]
    np.testing.assert_allclose(score(backend, window, 1, Sparsity(profile=profile))[0], dense, atol=1e-3)
    for rate in (0.74, 0.65, 0.5):
        states, rates = score(backend, window, 1, tuned.manifest.sparsity(rate=rate, profile=profile))
        without = score(backend, window, 1, tuned.manifest.sparsity(rate=rate))[0]
        assert rates[1:].mean() == pytest.approx(rate, abs=0.02)
        assert np.abs(states - dense).mean() < np.abs(without - dense).mean()


@pytest.mark.parametrize(("rate", "name"), [(1, "dense"), (0.62, "the rate 0.62")])
def test_a_tuning_that_harms_dense_or_the_default_mode_needs_leave(bundle, tmp_path, monkeypatch, rate, name):
    harm = Comparison(text="code", rate=rate, before=0.1, after=0.11)
    monkeypatch.setattr(Verdict, "compare", lambda *_: [harm])
    with pytest.raises(DsaEdgeError, match=f"Nothing was written, since tuning made {name} worse.*code.*--max-kl"):
        pipeline.tune(bundle.path, tmp_path / "out", tokens=64)
    assert not list(tmp_path.iterdir())
    with pytest.raises(DsaEdgeError, match="worse"):
        refuse_harm([harm], [rate], 0.105)
    with pytest.raises(KeyboardInterrupt):
        pipeline.tune(bundle.path, tmp_path / "out", tokens=64, max_kl=0.2, progress=Listening("Running the rungs"))


def test_a_worse_result_is_not_kept(bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(trainer.LEARNING_RATES, "scales", 5.0)
    with pytest.raises(DsaEdgeError, match="Nothing was written, since tuning did not help"):
        pipeline.tune(bundle.path, tmp_path / "out", tokens=200, progress=(progress := Listening()))
    assert "To protect dense, 50% of the change to the weights is kept." in progress.notes
    assert not list(tmp_path.iterdir())


def test_export_tunes_a_pruned_base_model_in_the_formats_of_the_first_release(command, quick_recipe, tmp_path):
    save_checkpoint(tmp_path / "model", family="qwen3", tie_word_embeddings=False)
    edit_json(tmp_path / "model/tokenizer_config.json", chat_template=None)
    older = "scales: float16\ncache: fp16\nhead: {buckets: 1024, rate: 1.0}\n"
    (tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text() + older)
    words = ["-o", tmp_path / "out", "--recipe", tmp_path / "r.yaml", "--keep", 0.7, "--tune", "--tokens", 12800]
    result = command("export", tmp_path / "model", *words)
    manifest = open_bundle(tmp_path / "out").manifest
    assert "dsa-edge tune" not in result.stderr and "KL before tuning" in result.stdout
    assert {found.text for found in manifest.tuning.comparisons} == {"prose", "code"}
    assert sum(manifest.architecture.neurons) == 352 and {rung.head_rate for rung in manifest.ladder} == {1}


def test_plain_export_ends_with_the_command_that_tunes(command, checkpoint_copy, quick_recipe, tmp_path):
    result = command("export", checkpoint_copy, "-o", tmp_path / "a b", "--recipe", quick_recipe, "--calibration", TEXT)
    assert result.stderr.endswith(f"dsa-edge tune '{tmp_path}/a b' -o '{tmp_path}/a b-tuned' --text {TEXT}\n")
    shutil.rmtree(checkpoint_copy)
    assert (
        "has moved, name it with `tune --reference`" in command(*shlex.split(result.stderr.splitlines()[-1])[1:]).stderr
    )


def test_what_cannot_be_tuned_is_refused_with_the_cause(command, bundle, bypassing, checkpoint, tmp_path):
    save_checkpoint(tmp_path / "other", initializer_range=0.05)
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "r.yaml").write_text("bypass: {use: winning}")
    for words, cause in (
        (["tune", bypassing.path], "bypass gates cannot be tuned"),
        (["export", checkpoint, "--tune", "--recipe", tmp_path / "r.yaml"], "bypass gates cannot be tuned"),
        (["tune", bundle.path, "--reference", tmp_path / "other"], "is not this bundle's source"),
        (["tune", RELEASED / "bundle-1", "--reference", checkpoint], "is not this bundle's source"),
        (["tune", bundle.path, "--text", tmp_path / "short.txt"], "10 tokens, where 128 are needed"),
        (["tune", bundle.path, "--tokens", 0], "not in the range"),
        (["export", checkpoint, "--tokens", 5], "--tokens is for --tune"),
    ):
        result = command(*words, "-o", tmp_path / "out")
        assert result.exit_code and cause in result.stderr, words
    assert not (tmp_path / "out").exists()


def test_a_bundle_of_format_1_is_tuned_and_its_profiles_are_carried_over(tmp_path, monkeypatch):
    """Its source is not kept with the tests, so its own matrices, a little changed, stand in."""
    old, random = open_bundle(RELEASED / "bundle-1-untied"), torch.Generator().manual_seed(0)

    def noisy(linear):
        noise = 1 + 0.05 * torch.randn(linear.weight.shape, generator=random)
        return Linear(linear.weight * noise, linear.mean, linear.bias)

    def changed(layer):
        return Layer(m.replace(linears={name: noisy(one) for name, one in m.linears.items()}) for m in layer.blocks)

    packed = PackedNetwork(old.graph.weights, old.manifest.architecture)
    source = Network(packed.architecture, packed.embedding, list(map(changed, packed.layers)), packed.norm, packed.head)
    monkeypatch.setattr(stages, "open_source", lambda *_: (old.manifest.source, source))
    pipeline.tune(old.path, tmp_path / "out", tokens=1500, progress=(progress := Listening()))
    new = open_bundle(tmp_path / "out")
    assert new.manifest.architecture == old.manifest.architecture.with_draft(8192) != old.manifest.architecture
    assert "carried over to the tuned weights: prose." in progress.notes[-1] and list(read_profiles(new)) == ["prose"]
    assert check_outputs(OrtBackend(new.graph, 64, exact=True), new.expected()).ok
