import json

import pytest

from benchmarks import fit_board_model
from benchmarks.fit_board_model import BOARDS, POINTS, errors
from dsa_edge.power.model import Program, Silicon


@pytest.fixture(scope="module")
def constants():
    return fit_board_model.fit()


def test_the_model_is_within_a_tenth_of_every_measured_point(constants):
    assert sum(bool(point["held_out"]) for point in POINTS) >= 10
    for point in POINTS:
        assert max(map(abs, errors(constants, point).values())) <= 0.1, point


def test_the_shipped_constants_are_the_fit_s(constants):
    assert Silicon() == pytest.approx(constants.silicon, rel=0.01)
    assert Program() == pytest.approx(constants.programs["llama.cpp"], rel=0.01)
    assert {name: BOARDS[name].draw.gain for name in constants.gains} == pytest.approx(constants.gains, rel=0.01)


def test_simulate_says_that_it_is_simulated_and_plots(command, tmp_path):
    result = command("power", "simulate", "cap:watts=12", "--device", "orin-nano-8", "--plot", tmp_path / "a.svg")
    assert "Simulated" in result.stdout and "assumed" in result.stdout and "best fixed" in result.stdout
    assert "Simulated" in (tmp_path / "a.svg").read_text()
    ours, _, top, best = json.loads(command("power", "simulate", "--json").stdout)["runs"]
    assert best["mean_watts"] < ours["mean_watts"] <= 25 < top["mean_watts"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--device", "agx-thor"], "No model was fitted"),
        (["--device", "orin-nano-8"], "only the total of orin-nano-8"),
        (["--seconds", "nan"], "not a number"),
        (["--plot", "a.txt"], "no picture's ending"),
    ],
)
def test_simulate_refuses_what_it_cannot_model(command, words, cause):
    result = command("power", "simulate", *words)
    assert result.exit_code and cause in result.stderr
