import json

import pytest

from benchmarks import fit_board_model
from benchmarks.fit_board_model import BOARDS, POINTS, errors
from dsa_edge.power.model import BYTES_PER_GPU_CYCLE, ChipCoefficients, RuntimeCoefficients
from dsa_edge.power.simulation import modelled_boards


@pytest.fixture(scope="module")
def constants():
    return fit_board_model.fit()


def test_the_model_is_within_a_tenth_of_every_measured_point(constants):
    assert sum(bool(point["held_out"]) for point in POINTS) >= 10
    for point in POINTS:
        assert max(map(abs, errors(constants, point).values())) <= 0.1, point


def test_the_shipped_constants_are_the_fit_s(constants):
    assert ChipCoefficients() == pytest.approx(constants.silicon, rel=0.01)
    assert RuntimeCoefficients() == pytest.approx(constants.programs["llama.cpp"], rel=0.01)
    assert {name: BOARDS[name].draw.gain for name in constants.gains} == pytest.approx(constants.gains, rel=0.01)
    for name in ("orin-nano-8", "orin-nx-16"):
        assert BOARDS[name].draw.top_memory_watts == pytest.approx(constants.top_memory_watts, rel=0.01)
    sm_cycles = 128 * BYTES_PER_GPU_CYCLE * constants.programs["matvec"].cycles_per_byte
    assert sm_cycles == pytest.approx(BOARDS["orin-nano-8"].sms, rel=0.01)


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
        (["agx-orin-25w", "--device", "orin-nano-8"], "only the total of orin-nano-8"),
        (["cap:nvpmodel=banana", "--device", "orin-nano-8"], "Choose one of 15W, 25W, MAXN_SUPER, 7W"),
        (["activation:low_nvpmodel=25W"], "agx-orin-64 has no power mode '25W'"),
        (["--seconds", "nan"], "not a number"),
        (["--plot", "a.txt"], "no picture's ending"),
    ],
)
def test_simulate_refuses_what_it_cannot_model(command, words, cause):
    result = command("power", "simulate", *words)
    assert result.exit_code and cause in result.stderr


def simulated(command, *words):
    return json.loads(command("power", "simulate", *words, "--seconds", 15, "--json").stdout)


@pytest.mark.parametrize(
    ("policy", "device", "mode", "mhz", "memory_mhz", "sms"),
    [
        ("cap:watts=15,nvpmodel=15W", "orin-nano-8", "15W", 612, 2133, 8),
        ("cap:watts=40,nvpmodel=30w", "agx-orin-64", "MODE_30W", 612, 3199, 8),
        ("activation:low_rate=0.8,low_nvpmodel=15W,high_nvpmodel=25W", "orin-nano-8", "15W", 612, 2133, 8),
        ("activation:low_nvpmodel=15W,high_nvpmodel=25W", "orin-nano-8", "25W", 918, 3199, 8),
    ],
)
def test_simulate_runs_in_the_mode_that_the_policy_names(command, policy, device, mode, mhz, memory_mhz, sms):
    found = simulated(command, policy, "--device", device)
    assert (found["nvpmodel"], found["memory_mhz"], found["sms"]) == (mode, memory_mhz, sms)
    assert max(run["mean_mhz"] for run in found["runs"]) == pytest.approx(mhz)


def test_a_simulated_mode_gives_what_was_measured_in_it(command):
    [point] = [p for p in POINTS if (p["board"], p["gpu_mhz"], p["watts"]) == ("orin-nano-8", "612", "11.5")]
    words = "shared:nvpmodel=15W", "--device", "orin-nano-8", "--mode", "dense", "--mb-per-token", 980
    run = simulated(command, *words)["runs"][0]
    measured = float(point["ms"]), float(point["watts"])
    assert (1e3 / run["tokens_per_s"], run["mean_watts"]) == pytest.approx(measured, rel=0.07)


@pytest.mark.parametrize("device", modelled_boards())
def test_simulate_has_a_default_that_binds_on_every_modelled_board(command, device):
    ours, *_, top, _ = simulated(command, "--device", device)["runs"]
    assert ours["worst_watts"] <= (25 if device.startswith("agx") else 15) < top["mean_watts"]


def test_help_lists_the_valid_names(command):
    text = command("power", "simulate", "--help").stdout
    assert "activation, activation-fixed, agx-orin-25w, cap, efficient, shared" in text
    assert "agx-orin-32, agx-orin-64, orin-nano-8, orin-nx-16" in text
