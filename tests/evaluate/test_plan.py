"""`plan`, and `power simulate` with a model."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from benchmarks import fit_kernel_model
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.bundle.store import open_bundle
from dsa_edge.description.weights import WeightFormat
from dsa_edge.evaluate.shapes import transformer
from dsa_edge.export.pipeline import export
from dsa_edge.power.hardware.boards import board_names
from dsa_edge.power.hardware.clocks import Limits
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction
from dsa_edge.runtime.costs import FITTED
from tests.support.jetson import write
from tests.support.released import BUNDLE_1

# Two wide layers, so that it weighs 0.4 GB and is planned in a moment.
CONFIG = {
    **{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 28672, "num_hidden_layers": 2},
    **{"num_attention_heads": 32, "vocab_size": 2048, "max_position_embeddings": 32768},
}
INT8 = WeightFormat(scale_type="int8")
SPEEDS = ("tokens_per_s", "first_token_s", "joules_per_token")


@pytest.fixture
def model(tmp_path):
    return lambda **changes: write(tmp_path / "model", {"config.json": json.dumps(CONFIG | changes)})


@pytest.fixture
def plan(command):
    return lambda model, *words, device="orin-nano-8": json.loads(
        command("plan", model, "--device", device, *words, "--json").stdout
    )


def test_a_config_gives_the_memory_and_the_speeds_of_its_bundle(plan, checkpoint, recipe, bundle, tmp_path):
    folder = write(tmp_path / "model", {"config.json": (checkpoint / "config.json").read_text()})
    cache = {"float16": "fp16"}.get(bundle.manifest.architecture.cache_type, "int8")
    before, after = plan(folder, "--recipe", recipe, "--cache", cache), plan(bundle.path)
    assert before["memory_mb"] == after["memory_mb"] == MemoryPlan(bundle.graph, 640).footprint.total / 1e6
    assert (before["fits"], before["max_context"], before["estimated"]) == (True, 640, True)
    planned, real = (found["modes"]["dense"] for found in (before, after))
    assert planned.pop("attention_budget") is real.pop("attention_budget") is None
    assert planned == pytest.approx(real, rel=1e-3)  # export moves the third planes among the projections
    assert "config" in before["basis"] and "counted rates" in after["basis"]


def test_a_pruned_export_is_planned_too(plan, checkpoint, tmp_path):
    text = "keep: 0.6\nbits: 4\nscales: float16\nhead: {rate: 1}\nrouter: {kind: pooled, length: 32, steps: 1}\n"
    text += "calibration: {window: 32, windows: 4, held_out: 1, gradient_windows: 1}\n"
    own = write(tmp_path, {"own.yaml": text}) / "own.yaml"
    export(str(checkpoint), tmp_path / "pruned", str(own))
    real, planned = MemoryPlan(open_bundle(tmp_path / "pruned").graph, 640).footprint, plan(checkpoint, "--recipe", own)
    assert (planned["weights_mb"], planned["cache_mb"]) == (real.weights / 1e6, real.cache / 1e6)
    assert planned["memory_mb"] == pytest.approx(real.total / 1e6, rel=0.05)


def test_the_shipped_constants_are_the_fit_s_and_hold_on_every_point():
    assert fit_kernel_model.fit() == pytest.approx(FITTED, rel=0.01)
    for point in fit_kernel_model.POINTS:
        assert abs(fit_kernel_model.error(FITTED, point)) <= 0.15, point


def test_the_longest_context_is_the_last_that_fits(plan, model):
    longest = plan(model(), device="orin-nano-4")["max_context"]
    fits = [plan(model(), "--context", n, device="orin-nano-4")["fits"] for n in (longest, longest + 1)]
    assert fits == [True, False]


def test_conversations_are_counted_as_serve_would_keep_them(plan, command, bundle):
    def needs(slots):
        return MemoryPlan(bundle.graph, 640, slots=slots).footprint.total

    def counted(room, *words):
        words = "--reserve-memory", f"{(4900 + 500) - room / 1e6:.6f}M", *words
        planned = plan(bundle.path, *words)
        fit = json.loads(command("inspect", bundle.path, "--device", "orin-nano-8", "--json", *words).stdout)["fit"]
        found = [planned[key] for key in ("fits", "conversations", "max_conversations")]
        assert found == [fit[key] for key in ("fits", "conversations", "max_conversations")]
        assert planned["served_memory_mb"] * 1e6 == pytest.approx(needs(found[1]))
        assert sum(fit["served"].values()) == needs(found[1])
        return found

    assert counted(needs(5) + 10) == [True, 2, 5]
    assert counted(needs(2) - 10) == [True, 1, 1]
    assert counted(needs(1) - 10) == [False, 1, 0]
    assert counted(needs(5) + 10, "--conversations", 5) == [True, 5, 5]
    assert counted(needs(5) - 10, "--conversations", 5) == [False, 5, 4]
    text = command("inspect", bundle.path, "--device", "orin-nano-8", "--conversations", 3).stdout
    assert "for each of 3 conversations" in text and "64 would fit" in text and "would keep 3" in text
    assert "is for --device" in command("inspect", bundle.path, "--conversations", 3).stderr


def test_what_does_not_fit_gets_no_speeds_and_each_suggestion_fits(plan, model, command):
    words = "--context", 9000, "--conversations", 2, "--cache", "fp16"
    found = plan(model(), *words, device="orin-nano-4")
    assert not found["fits"] and [found[key] for key in (*SPEEDS, "modes")] == [None] * 4
    changes = [change["options"].split() for change in found["would_fit"]]
    wanted = ["--context", "--conversations", "--cache", "--reserve-memory", "--keep", "--device"]
    assert [option for option, _ in changes] == wanted
    for change in changes:
        assert plan(model(), *words, *change, device="orin-nano-4")["fits"], change
    text = command("plan", model(), "--device", "orin-nano-4", *words).stdout
    assert "does not fit" in text and "--cache int8" in text and "Tokens/s" not in text


def test_plan_prints_a_rate_as_it_can_be_given_again(command, model):
    table = command("plan", model(), "--device", "agx-orin-64", "--bits", 4.5).stdout
    assert ["aggressive", "0.556"] in [line.split()[:2] for line in table.splitlines()]


def test_plan_counts_the_bits_and_names_the_most_that_fit(plan, model):
    found = [plan(model(), "--bits", bits) for bits in (4, 4.5, 5, 6)]
    weights = [each["weights_mb"] for each in found]
    assert np.diff(weights) == pytest.approx(np.diff(weights)[0] * np.array([1, 1, 2]), rel=0.02)
    assert [each["modes"]["dense"]["bits_per_weight"] for each in found] == pytest.approx([4, 4.5, 5, 6], abs=0.01)
    assert [each["modes"]["adaptive"]["bits_per_weight"] for each in found] == pytest.approx([3.1] * 4, abs=0.03)
    reserve = 500 + int(found[1]["room_mb"] - found[1]["memory_mb"]) - 1
    tight = plan(model(), "--reserve-memory", f"{reserve}M")
    assert not tight["fits"] and "--bits 4.5" in [change["options"] for change in tight["would_fit"]]


def test_a_model_too_large_for_any_context_is_told_a_size(plan, model):
    found = plan(model(vocab_size=262_144), device="orin-nano-4")
    assert found["max_context"] is None and "billion parameters" in found["would_fit"][-1]["detail"]
    billions = float(found["would_fit"][-1]["detail"].split()[-3])
    assert 0.5 < billions * 1e3 / found["room_mb"] < 1  # its tables, which are most of it, take over a byte for each


def test_simulate_gives_no_speeds_for_what_does_not_fit(command, model):
    words = "--model", model(num_hidden_layers=9), "--device", "orin-nano-8", "--context", 32768, "--cache", "fp16"
    result = command("power", "simulate", *words)
    assert (
        result.exit_code and not result.stdout and "does not fit" in result.stderr and "Try --context" in result.stderr
    )


def test_a_tuned_model_is_planned_with_its_drafts(plan, model):
    drafted, lone = (plan(model(num_hidden_layers=6), "--tune", *words) for words in ([], ["--no-drafts"]))
    dense = [found["modes"]["dense"] for found in (drafted, lone)]
    assert [mode["tokens_per_step"] for mode in dense] == [2.9, 1]
    architecture = transformer(4096, (32, 32, 128), [28672] * 6, 2048, **dict.fromkeys(("format", "head_format"), INT8))
    architecture = architecture.with_bits(5).with_draft(2048)
    a_pass = 1.05 * architecture.draft_bytes_read(1, 0) / architecture.weight_bytes_read(1)
    a_round = 1.27 + a_pass * (1 + 3 * 1.1)  # 16 rows, then one pass of a few rows and three of 4
    assert dense[0]["mb_per_token"] == pytest.approx(dense[1]["mb_per_token"] * a_round / 2.9, rel=0.01)
    assert drafted["tokens_per_s"] > lone["tokens_per_s"] and drafted["first_token_s"] == lone["first_token_s"]
    assert "2.90 tokens a step, which is typical" in drafted["basis"] and "drafts" not in lone["basis"]


def test_fewer_bytes_are_faster_and_a_slower_board_is_slower(plan, model):
    found = plan(model())
    speeds, joules = ([mode[key] for mode in found["modes"].values()] for key in ("tokens_per_s", "joules_per_token"))
    assert speeds == sorted(speeds) and joules == sorted(joules, reverse=True) and found["tokens_per_s"] == speeds[2]
    dense = found["modes"]["dense"]
    assert 0.5 < dense["mb_per_token"] * dense["tokens_per_s"] / 102_400 < 0.8  # of the board's bandwidth
    tuned = plan(model(), "--tune", "--no-drafts")
    assert tuned["modes"]["adaptive"]["tokens_per_s"] == found["tokens_per_s"]
    assert tuned["modes"]["aggressive"]["tokens_per_s"] > speeds[3] and found["mode"] == tuned["mode"] == "adaptive"
    for words in (["--nvpmodel", "15w"], ["--no-super"], ["--watts", 12], ["--context", 8192]):
        slower = plan(model(), *words)
        assert slower["tokens_per_s"] < found["tokens_per_s"] and slower["first_token_s"] > found["first_token_s"]


def test_a_cap_is_held_or_said_not_to_be(plan, model):
    held, missed = plan(model(), "--watts", 12), plan(model(), "--watts", 8)
    assert held["holds_cap"] and held["joules_per_token"] * held["tokens_per_s"] == pytest.approx(12)
    assert not missed["holds_cap"] and missed["modes"]["dense"]["gpu_mhz"] == 306
    assert held["nearest"] is None and plan(model(), "--watts", 8.5, "--memory-mhz", "auto")["holds_cap"]


def test_for_a_cap_out_of_reach_the_nearest_mode_is_named_and_auto_costs_no_joules(plan, model, command):
    eight_billion = model(num_hidden_layers=4, intermediate_size=139_264, num_key_value_heads=8, vocab_size=128256)
    free, auto = (
        plan(eight_billion, "--watts", 15, *words, device="agx-orin-64") for words in ([], ["--memory-mhz", "auto"])
    )
    assert auto == free and not free["holds_cap"]
    nearest = free["nearest"]
    assert (nearest["nvpmodel"], nearest["memory_auto"], nearest["holds_cap"]) == ("MODE_15W", False, True)
    followed = plan(eight_billion, "--watts", 15, "--nvpmodel", "MODE_15W", device="agx-orin-64")
    assert followed["holds_cap"] and followed["tokens_per_s"] == nearest["tokens_per_s"]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--watts", 15], "--nvpmodel MODE_15W holds it"),
        (["--watts", 5], "--nvpmodel MODE_15W comes nearest"),
        (["--watts", 5, "--nvpmodel", "15W"], "No other nvpmodel mode draws less"),
    ],
)
def test_the_advice_for_a_cap_out_of_reach(model, command, words, advice):
    text = command("plan", model(), "--device", "agx-orin-64", *words).stdout
    assert advice in text and "--memory-mhz" not in text


def test_dense_under_a_cap_is_slower_and_stays_dense_in_plan_and_simulate(plan, model, command):
    words = "--model", model(), "--device", "orin-nano-8", "--mode", "dense", "--seconds", 30, "--json"
    capped = json.loads(command("power", "simulate", "cap:watts=12", *words).stdout)["runs"][0]
    planned = plan(model(), "--watts", 12, "--mode", "dense")
    assert capped["activation_rate"] == pytest.approx(1) and capped["worst_watts"] <= 12
    assert capped["tokens_per_s"] == pytest.approx(planned["tokens_per_s"], rel=0.05)


def test_every_board_has_speeds_and_only_a_measured_one_has_joules(plan):
    found = {name: plan(BUNDLE_1, device=name) for name in board_names()}
    assert all(each["tokens_per_s"] > 0 for each in found.values())
    measured = {name for name, each in found.items() if each["joules_per_token"]}
    assert measured == {"agx-orin-32", "agx-orin-64", "orin-nano-8", "orin-nx-16"}


@pytest.mark.parametrize("board", ["nano"], indirect=True)
def test_auto_is_the_board_as_it_is_set(board, plan, model):
    expected = plan(model(), "--nvpmodel", "15W")
    assert plan(model(), device="auto") == expected
    with closing(BoardTransaction(open_jetson())) as transaction:
        transaction.set_limits(Limits(306, 306))  # as a working governor may
        assert plan(model(), device="auto") == expected


def test_simulate_settles_at_plan_s_figures(plan, model, command):
    words = "--model", model(), "--device", "orin-nano-8", "--seconds", 30, "--json"
    capped, top, _ = json.loads(command("power", "simulate", "cap:watts=13,rate_floor=dense", *words).stdout)["runs"]
    assert top["tokens_per_s"] == pytest.approx(plan(model())["tokens_per_s"])
    assert capped["tokens_per_s"] == pytest.approx(plan(model(), "--watts", 13)["tokens_per_s"], rel=0.05)
    assert capped["worst_watts"] <= 13


@pytest.mark.parametrize(
    ("changes", "words", "cause"),
    [
        ({"model_type": "gpt2"}, [], "architecture 'gpt2'"),
        ({"hidden_size": "wide"}, [], "hidden_size"),
        ({"num_attention_heads": 4}, [], "size 1024. It could run on a CPU"),
        ({"num_experts": 8}, [], "num_experts = 8"),
        ({"rope_scaling": {"type": "banana"}}, [], "'banana'"),
        ({}, ["--context", 40000], "the model's limit, 32,768"),
        ({}, ["--context", 100, "--prompt-tokens", 101], "more than --context"),
        ({}, ["--conversations", 0], "choose from 1 to 64"),
        ({}, ["--nvpmodel", "50W"], "Choose one of 15W, 25W"),
        ({}, ["--memory-mhz", "auto"], "Add --watts"),
        ({}, ["--watts", "nan"], "not a number"),
        ({}, ["--watts", 60, "--device", "agx-thor"], "never measured"),
        ({}, ["--keep", 0.0001], "less than 32 neurons"),
    ],
)
def test_a_mistake_is_named(command, model, changes, words, cause):
    result = command("plan", model(**changes), "--device", "orin-nano-8", *words)
    assert result.exit_code and cause in result.stderr


def test_what_is_no_model_is_named(command, tmp_path):
    for words, cause in (
        (["plan", tmp_path], "has no config.json"),
        (["plan", tmp_path / "absent"], "There is no"),
        (["plan", BUNDLE_1, "--keep", 0.5], "is a bundle"),
        (["power", "simulate", BUNDLE_1], "as --model"),
        (["power", "simulate", "--keep", 0.5], "need --model"),
    ):
        assert cause in command(*words, "--device", "orin-nano-8").stderr


def test_it_needs_nothing_of_the_export_extra(model):
    code = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'safetensors', 'huggingface_hub']))"
    words = "-c", f"{code}; from dsa_edge.cli.main import main; main()", "plan", model(), "--device", "orin-nano-8"
    text = subprocess.check_output([sys.executable, *words], text=True)
    assert "fits a Jetson Orin Nano" in text and "These are estimates, from the model's config" in text


def test_an_images_forecast_counts_its_frames_and_the_encoders_own_arithmetic(seeing, bundle, command):
    def planned(*more):
        return command("plan", seeing.path, "--device", "orin-nano-8", "--json", *more)

    tiled, low = (
        json.loads(planned("--image", "144x96", "--image-detail", d).stdout)["image"] for d in ("auto", "low")
    )
    assert (tiled["frames"], low["frames"]) == (7, 1)
    assert tiled["encode_s"] == pytest.approx(7 * low["encode_s"])
    assert tiled["first_token_s"] - tiled["encode_s"] > low["first_token_s"] - low["encode_s"] > 0
    # 64 patches of 128 padded values, two layers with heads padded to 32 and 96 neurons, and a connector for 16 tokens.
    layer = 64 * (96 * 384 + 128 * 96 + 2 * 96 * 96) + 2 * 128 * 64**2
    assert seeing.manifest.architecture.vision.multiply_adds(16, 96) == 64 * 128 * 96 + 2 * layer + 16 * 384 * 96
    assert "Raise --context" in planned("--image", "144x96", "--context", 100).stderr
    assert "as in 640x480" in planned("--image", "640").stderr
    assert "text only" in command("plan", bundle.path, "--device", "orin-nano-8", "--image", "9x9").stderr
