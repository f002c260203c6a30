"""The mode that `eval --tasks` recommends, and its estimates for a board."""

import json
from math import comb

import pytest

from dsa_edge.evaluate.mode_choice import PairedDifference, recommend, tango_interval, wilson_interval
from dsa_edge.evaluate.planning import BoardSetup, MeanAnswer, forecast, forecast_answer
from dsa_edge.evaluate.shapes import SHAPES
from dsa_edge.export.preview import preview
from dsa_edge.export.recipe import load_recipe
from dsa_edge.ops.step import Sparsity
from tests.support.scripted import scripted_model

COSTS = {"dense": 10, "conservative": 7, "adaptive": 6, "aggressive": 5}


def paired(won, lost, total=400, dense_misses=100):
    dense = set(range(dense_misses))
    return PairedDifference.of_misses(set(range(won, dense_misses + lost)), dense, total)


def advice(*differences, costs=COSTS):
    return recommend(dict(zip(list(COSTS)[1:], differences, strict=True)), costs)


def test_the_intervals_have_their_known_values():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert tango_interval(1, 7, 21) == pytest.approx((-0.517, -0.026), abs=1e-3)
    assert tango_interval(0, 0, 73) == pytest.approx((-0.05, 0.05), abs=1e-4)
    assert tango_interval(0, 5, 5).low == -1 and tango_interval(5, 0, 5).high == 1


@pytest.mark.parametrize("total", [20, 75, 150])
@pytest.mark.parametrize("wins", [0, 0.02, 0.1])
def test_a_mode_that_loses_the_margin_seldom_passes(total, wins):
    losses = wins + 0.05
    passes = 0
    for won in range(total // 3):
        for lost in range(total // 3):
            same = total - won - lost
            chance = comb(total, won) * comb(total - won, lost) * wins**won * losses**lost * (1 - wins - losses) ** same
            passes += chance * (chance > 1e-9 and paired(won, lost, total, total // 3).verdict == "no worse")
    assert passes < 0.03


def test_the_cheapest_mode_that_holds_up_is_named():
    found = advice(paired(3, 3), paired(4, 8), paired(5, 40))
    assert found.mode == "adaptive" and "aggressive is measurably worse" in found.reason
    assert advice(paired(3, 3), paired(4, 8), paired(9, 8)).mode == "aggressive"
    assert advice(paired(3, 3), paired(4, 8), paired(9, 8), costs=COSTS | {"aggressive": 8}).mode == "adaptive"
    assert advice(paired(0, 30), paired(4, 8), paired(9, 8)).mode == "dense"


def test_few_tasks_name_no_mode():
    same = paired(0, 0, 50, 10)
    found = advice(same, same, same)
    assert found.mode is None and "too few" in found.reason
    found = advice(paired(3, 3), paired(30, 42), paired(3, 3))
    assert found.mode == "conservative" and "too few to tell whether adaptive" in found.reason


def test_tasks_that_dense_cannot_answer_clear_no_mode():
    assert paired(0, 0, 400, 400).verdict == paired(0, 2, 400, 390).verdict == "unknown"


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("watts", [None, 12])
def test_an_answer_costs_what_plan_gives_for_its_prompt_and_tokens(tuned, watts):
    outline = preview(SHAPES["smollm2-1.7b"], load_recipe(), tuned).with_drafts()
    setup = BoardSetup(BoardSetup.named("orin-nano-8").board, watts=watts)
    planned = forecast(outline, setup, 500)
    mode = planned.modes["adaptive"]
    answer = MeanAnswer(500, 500, 20, 20 / mode.tokens_per_step, 20e6 * mode.mb_per_token)
    found = forecast_answer(outline, setup, Sparsity(rate=mode.rate), answer)
    prefill = forecast_answer(outline, setup, Sparsity(), MeanAnswer(500, 500, 0, 0, 0))
    assert prefill.seconds == pytest.approx(planned.first_token_s)
    assert found.seconds - prefill.seconds == pytest.approx(20 / mode.tokens_per_s, rel=0.01)
    assert found.joules - prefill.joules == pytest.approx(20 * mode.joules_per_token, rel=0.01)


@pytest.fixture
def evaluate(bundle, command, tmp_path, monkeypatch):
    """Runs `eval` on 80 tasks, with a model that says `wants` in every mode."""
    backend = scripted_model(bundle).backend
    monkeypatch.setattr("dsa_edge.runtime.model.open_with_slots", lambda *_: backend)

    def run(wants, *words, count=80, **task):
        backend.wants = wants
        lines = [{"prompt": f"Task {index}", "expected": "go"} | task for index in range(count)]
        (tmp_path / "tasks").write_text("\n".join(map(json.dumps, lines)))
        return command("eval", bundle.path, "--tasks", tmp_path / "tasks", *words)

    return run


def test_the_report_ends_with_the_mode_to_ship(evaluate):
    report = json.loads(evaluate("go", "--device", "orin-nano-8", "--json").stdout)
    dense, adaptive = report["modes"]["dense"], report["modes"]["adaptive"]
    assert dense["interval"] == pytest.approx([0.9542, 1], abs=1e-4) and dense["against_dense"] is None
    assert adaptive["against_dense"]["difference"] == 0 and adaptive["against_dense"]["verdict"] == "no worse"
    assert adaptive["bytes_per_token"] < dense["bytes_per_token"]
    assert 0 < adaptive["estimate"]["joules"] < dense["estimate"]["joules"]
    assert report["recommendation"]["mode"] == "aggressive"
    printed = evaluate("go", "--device", "orin-nano-8", count=3).stdout
    assert "Board, J" in printed and printed.splitlines()[-1].startswith("The tasks are too few")


def test_a_tasks_schema_binds_its_answer(evaluate):
    schema = {"type": "object", "properties": {"to": {"const": "dock"}}, "required": ["to"]}
    task = {"schema": schema | {"additionalProperties": False}, "expected": {"to": "Dock"}}
    report = json.loads(evaluate("I would rather not.", "--mode", "dense", "--json", count=1, **task).stdout)
    assert report["modes"]["dense"]["correct"] == 1 and report["recommendation"] is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--watts", 15], "Add --device"),
        (["--device", "orin-pico"], "orin-nano-8"),
        (["--device", "orin-nano-8", "--reserve-memory", "8G"], "does not fit"),
        (["--speculate", "draft"], "no draft layer"),
    ],
)
def test_a_report_that_cannot_be_made_is_refused(evaluate, words, message):
    result = evaluate("go", *words, count=1)
    assert result.exit_code and message in result.stderr
