"""The governor's thread on a simulated board, and its tie to generation."""

import csv
import json
import logging
import threading
from contextlib import closing

import pytest

import dsa_edge
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.policies import check_policies
from dsa_edge.power.dvfs import estimators
from dsa_edge.power.dvfs.estimators import Energy
from dsa_edge.power.dvfs.governor import Governor, PowerSettings
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import has_journal
from dsa_edge.power.hardware.sensors import Sensors
from dsa_edge.power.logs.reader import read_log
from dsa_edge.power.signals import Decision
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.sampling import Sampler
from tests.support.doomed_governor import MODES
from tests.support.jetson import eventually

AS_FOUND = "MAXN", (306, 1300.5)
pytestmark = pytest.mark.usefixtures("start")  # for its short ticks


def work_until(model, condition):
    return eventually(lambda: model.generate("Hi", max_tokens=40) is not None and condition())


@pytest.mark.parametrize(
    ("board", "mode", "switch", "expected"),
    [
        ("agx", "aggressive", False, ("MAXN", (816, 816))),
        ("agx", "dense", False, ("MAXN", (1300.5, 1300.5))),
        ("agx", "aggressive", True, ("MODE_50W", (816, 816))),
        ("nano", "aggressive", True, ("25W", (816, 816))),
        ("thor", "aggressive", False, ("MAXN", (810, 810))),
        ("thor", "dense", True, ("120W", (1296, 1296))),
    ],
    indirect=["board"],
)
def test_the_clock_follows_the_counted_rate(board, bundle, mode, switch, expected):
    found = board.state
    with dsa_edge.load(bundle.path, mode=mode, power="activation", allow_mode_switch=switch) as model:
        assert work_until(model, lambda: board.state == expected)
    assert board.state == found and not has_journal(open_jetson())


def test_a_cap_lowers_the_clock_and_then_the_rate(board, bundle):
    with dsa_edge.load(bundle.path, rate=0.62) as model:
        model.generate("Hi", max_tokens=40)
        at_the_floor = model.usage.rates
    policy = "cap:target_tokens_per_s=1e9,rate_floor=0.6"
    with board.drawing(), dsa_edge.load(bundle.path, power=policy) as model:
        work_until(model, lambda: model.usage.rates == at_the_floor and 306 < board.limits[1] < 816)
        assert model.usage.activation_rate < 0.8 and model.usage.joules > 0


def test_a_change_of_rate_takes_effect_at_the_next_token(board, bundle):
    with dsa_edge.load(bundle.path, mode="conservative", power_log=board.root / "log.csv") as model:
        usage, prompt = Usage(), model.prompts.encode("Hi", raw=False)
        # Not `stream`, which joins the tokens of one character and so may step over the third.
        for _ in model.generator.run(prompt, 12, Sampler(), model.sparsity, usage, False, model.steering):
            if len(usage.rates) == 3:
                model.steering.governor.decision = Decision(rate=0.5)
    assert min(usage.rates[:3]) > 0.62 > max(usage.rates[3:]) and usage.rate == round((3 * 0.72 + 8 * 0.5) / 11, 6)
    with (board.root / "log.csv").open() as file:
        logged = [row for row in csv.DictReader(file) if row["activation_rate"]]
    bits = [float(row["bits_per_weight"]) / float(row["activation_rate"]) for row in logged]
    assert logged and bits == pytest.approx([bundle.manifest.architecture.bits] * len(logged), rel=0.003)


def test_no_token_waits_for_a_governor_that_hangs(board, bundle, monkeypatch):
    with dsa_edge.load(bundle.path, power="cap") as model:
        stuck, release = threading.Event(), threading.Event()
        monkeypatch.setattr(Sensors, "watts", lambda *_: stuck.set() or (release.wait() and {}))
        try:
            stuck.wait()
            model.generate("Hi", max_tokens=8)
        finally:
            release.set()
    assert len(model.usage.tokens) == 8


def test_run_logs_its_tokens_and_decisions_and_reports_joules(board, bundle, command, tmp_path):
    log = tmp_path / "power.csv"
    governed = "--power", "cap", "--power-log", log  # briefly, since watts that never move soon count as a stuck sensor
    answer = json.loads(command("run", bundle.path, "Hi", "--max-tokens", 32, *governed, "--json").stdout)
    rows = list(csv.DictReader(log.read_text().splitlines()))
    assert sum(int(row["tokens"] or 0) for row in rows) == answer["completion_tokens"] - 1
    assert any(row["decision"].endswith("MHz") and "W of 25" in row["reason"] for row in rows)
    assert answer["joules_per_token"] == pytest.approx(answer["joules"] / answer["completion_tokens"])
    report = json.loads(command("power", "report", log, "--json").stdout)
    assert report["mean_watts"] == pytest.approx(11.2) and report["cap_watts"] == 25
    assert report["caps"][0]["rails"] == report["total_of"] and not report["caps"][0]["passed"]
    assert board.state == AS_FOUND


def test_the_log_gives_the_rate_that_ran_and_the_controller_the_one_that_reads_as_much(board, tmp_path):
    settings = PowerSettings.of("activation", tmp_path / "p.csv", False)
    with closing(Governor(settings, Rates([1, 0.62], MODES, 1))) as running:
        running.prefilling(1, 1)
        eventually(lambda: running.decoding() or running.count(1, 0.01, 0.3) or running.decision.level == "low")
    assert {point.rate for point in read_log(tmp_path / "p.csv").points} == {None, 1}


@pytest.mark.parametrize("named", [("--mode", "dense"), ("--rate", 0.7)])
def test_a_named_rate_is_not_said_to_fall_and_brings_no_warning(board, bundle, command, caplog, named):
    with caplog.at_level(logging.INFO):
        result = command("run", bundle.path, "Hi", "--max-tokens", 2, "--power", "cap:watts=20", *named)
    said = caplog.text + result.stderr
    assert "to 20 W" in said and "may fall" not in said and "rung" not in said


def test_chat_and_bench_report_joules(board, bundle, command):
    assert "J a token" in command("chat", bundle.path, "--power", "efficient", "--max-tokens", 4, stdin="Hi\n").stderr
    result = command("bench", bundle.path, "--power", "shared", "--context", 16, "--tokens", 4, "--json")
    assert json.loads(result.stdout)["results"][0]["joules_per_token"] > 0


def test_a_short_burst_s_joules_include_what_the_sensor_has_yet_to_show():
    energy = first = Energy(0, 10)
    for tick in range(1, 6):
        energy = energy.after(0.1 * tick, 30 - 20 * 0.7**tick)  # 0.7 a tick is a lag of 0.28 s
    assert energy.since(first) == pytest.approx(15, rel=0.01)
    assert energy.after(1, None).after(2, 30).since(first) is None


def test_a_dead_sensor_gives_the_safe_clock_and_a_warning(board, caplog, start, monkeypatch):
    monkeypatch.setattr(estimators, "_DEAD_S", 0.1)
    with start("cap") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits[1] in (408, 510, 612, 714))
        board.set_watts("VDD_CPU_CV", None)
        eventually(lambda: board.limits == (306, 306) and "the power sensor does not answer" in caplog.text)


def test_a_cap_names_its_rails(board, caplog, start):
    with caplog.at_level(logging.INFO), start("cap:watts=9,rails=VDD_GPU_SOC"):
        assert "holds VDD_GPU_SOC to 9 W. The supply draws more" in caplog.text
    with pytest.raises(DsaEdgeError, match="names VDD_IN, which this board lacks"):
        start("cap:rails=VDD_IN")


def test_a_mode_s_cap_is_never_passed(board, caplog, start):
    board.set_mode(2)
    with start("activation", switch=True) as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (612, 612))
    assert "caps the GPU at 612 MHz" in caplog.text and board.state == ("MODE_30W", (306, 612))


@pytest.mark.parametrize(
    ("policy", "switch", "note"),
    [("cap:nvpmodel=50W", False, "needs --allow-mode-switch"), ("cap:nvpmodel=30W", True, "without a reboot")],
)
def test_a_mode_is_switched_only_with_leave_and_without_a_reboot(board, caplog, start, policy, switch, note):
    with start(policy, switch):
        assert note in caplog.text and not (board.root / "calls").exists()


def test_after_a_failed_switch_the_live_limits_count(board, caplog, start):
    (board.root / "fail").touch()
    with start("activation:high_nvpmodel=null,low_nvpmodel=null,nvpmodel=50W", switch=True) as running:
        running.prefilling(1, 1)
        eventually(lambda: board.state == ("MAXN", (816, 816)))
        (board.root / "fail").unlink()
    assert "NVPM ERROR" in caplog.text and board.state == AS_FOUND


def test_a_mode_that_the_user_sets_meanwhile_is_obeyed_and_kept(board, start):
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (1300.5, 1300.5))
        (board.root / "var/lib/nvpmodel/status").write_text("pmode:0003")
        eventually(lambda: board.limits == (816, 816))
    assert board.state == ("MODE_50W", (306, 816))


def test_without_permission_it_says_so_and_writes_nothing(board, caplog, start, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)
    with start("activation") as running:
        running.prefilling(1, 1)
        eventually(lambda: running.decision.level)
        assert "may not change the clock" in caplog.text and board.state == AS_FOUND


def test_shared_sets_only_its_floor(board, start):
    with start("shared:floor_mhz=600") as running:
        running.prefilling(1, 1)
        eventually(lambda: board.limits == (612, 1300.5))
    assert board.state == AS_FOUND


def test_a_machine_without_a_board_is_refused(bundle, command):
    for words in (["run", bundle.path, "Hi"], ["bench", "--shape", "llama-3.2-1b"]):
        assert "no Jetson GPU" in command(*words, "--power", "cap").stderr


def test_check_passes_the_clocks_and_catches_a_board_that_ignores_its_cap(board, bundle, command, monkeypatch):
    """These sensors show 11.2 W whatever the clock. The trials are shortened, as the governor's ticks are."""
    monkeypatch.setattr("dsa_edge.cli.power.check_policies", lambda *given: check_policies(*given[:-1], given[-1] / 3))
    result = command("power", "check", bundle.path, "--seconds", 1, "--json")
    trials = {
        (trial["policy"].partition(":")[0], trial["mode"]): trial for trial in json.loads(result.stdout)["trials"]
    }
    assert trials["activation", "dense"]["mhz"] == 1300.5 and trials["shared", "adaptive"]["ok"]
    assert result.exit_code == 1 and not trials["cap", "adaptive"]["ok"]
    assert board.state == AS_FOUND
