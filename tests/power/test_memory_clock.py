"""The cap on the memory's clock: on a simulated board's files, in the board model, and in the log."""

import csv
import json
import logging
import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import dsa_edge
from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.governor import Governor, PowerSettings
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import find_board
from dsa_edge.power.hardware.clocks import MemoryClock
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction, has_journal
from dsa_edge.power.hardware.sysfs import in_root
from dsa_edge.power.logs.reader import read_log
from dsa_edge.power.logs.recorder import MEMORY_CAP, LogFile, columns
from dsa_edge.power.model import BoardModel, steady_decode
from dsa_edge.power.simulation import modelled_boards, set_up
from tests.support.doomed_governor import MODES
from tests.support.jetson import eventually, write
from tests.support.jetson_kinds import MEMORY_FILES
from tests.support.released import BUNDLE_1

NANO = pytest.mark.parametrize("board", ["nano"], indirect=True)
FASTEST = 2  # the Nano's MAXN_SUPER


def work(governor):
    """Begins a request, and returns once the board has been set for it."""
    governor.prefilling(8, 0.74)
    eventually(lambda: governor.decision.stage == "work")
    first = governor.decision
    eventually(lambda: governor.decision is not first)


@pytest.fixture
def writes(monkeypatch):
    seen, set_cap = [], MemoryClock.set_cap
    monkeypatch.setattr(MemoryClock, "set_cap", lambda self, mhz: seen.append(mhz) or set_cap(self, mhz))
    return seen


@pytest.mark.parametrize(
    ("board", "mode", "asked", "held", "file"),
    [
        ("nano", FASTEST, 2133, 2133, "nvpmodel_clk_cap/emc"),
        ("nano-7.2", FASTEST, 3000, 2133, "bwmgr/max_freq"),
        ("agx", 0, 100, 204, "nvpmodel_clk_cap/emc"),
        ("thor", 0, 3000, 665.6, "nvpmodel_clk_cap/emc"),
    ],
    indirect=["board"],
)
def test_it_is_capped_once_at_a_step_and_put_back(board, start, writes, mode, asked, held, file):
    board.set_mode(mode)
    found = board.memory_cap
    with start(f"cap:memory_mhz={asked}") as governor:
        work(governor)
        assert board.memory_cap == held and open_jetson().memory.cap_file.match(file)
        assert writes == [held]
    assert board.memory_cap == found and not has_journal(open_jetson())


@pytest.mark.parametrize("board", ["nano-7.2"], indirect=True)
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("MAX_FREQ {bwmgr}", "bwmgr"),
        ("MAX_FREQ\t{bwmgr}  # the cap\r\n#MAX_FREQ_KNEXT {nvpmodel_clk_cap}", "bwmgr"),
        ("MAX_FREQ {bwmgr}\nMAX_FREQ_KNEXT /sys/absent", "bwmgr"),
        ("MAX_FREQ {bwmgr}\nMAX_FREQ_KNEXT {nvpmodel_clk_cap}", "nvpmodel_clk_cap"),
        ("MAX_FREQ {nvpmodel_clk_cap}\n< PARAM TYPE=CLOCK NAME=GPU >\nMAX_FREQ {bwmgr}", "nvpmodel_clk_cap"),
        ("", "nvpmodel_clk_cap"),
    ],
)
def test_of_two_files_it_is_the_one_that_nvpmodel_writes(board, lines, expected):
    write(board.root, {"etc/nvpmodel.conf": "< PARAM TYPE=CLOCK NAME=EMC >\n" + lines.format(**MEMORY_FILES)})
    assert open_jetson().memory.name == MEMORY_FILES[expected]


@pytest.mark.parametrize("board", ["nano-7.2"], indirect=True)
def test_a_journal_that_names_no_file_restores_the_one_that_its_release_capped(board, command):
    other = in_root(board.root, MEMORY_FILES["nvpmodel_clk_cap"])
    with closing(BoardTransaction(open_jetson())) as transaction:
        transaction.cap_memory(2133)  # which is this mode's own
    path = board.root / "var/lib/dsa-edge/journal.json"
    journal = json.loads(path.read_text())
    assert journal.pop("memory_file") == MEMORY_FILES["bwmgr"]
    path.write_text(json.dumps(journal | {"memory_mhz": 3199}))
    other.write_text("665600000\n")
    command("power", "restore")
    assert (other.read_text(), board.memory_cap) == ("3199000000\n", 2133)


@pytest.mark.parametrize("shown", [-1, 2**63 - 1])
def test_a_file_that_shows_no_cap_gives_the_top_step(board, shown):
    board.memory_file.write_text(f"{shown}\n")
    assert open_jetson().memory_cap_mhz() == 3199


@NANO
@pytest.mark.parametrize("policy", ["cap:watts=8", "cap:memory_mhz=3199", "cap:watts=25,memory_mhz=auto"])
def test_it_is_opt_in_and_never_over_the_mode_s_cap(board, start, writes, policy):
    with start(policy) as governor:
        work(governor)
        assert (board.mode, board.memory_cap) == ("15W", 2133)
    assert writes == []


@NANO
def test_the_mode_s_cap_holds_where_the_file_shows_more(board, start):
    board.set_memory_cap(3199)
    with start("cap:memory_mhz=3199") as governor:
        work(governor)
        assert board.memory_cap == 2133


@NANO
@pytest.mark.parametrize(("watts", "mhz"), [(8, 2133), (12, 2133), (20, 3199)])
def test_auto_takes_the_fastest_step_under_the_cap_and_says_so(board, start, caplog, watts, mhz):
    board.set_mode(FASTEST)
    with caplog.at_level(logging.INFO), start(f"cap:watts={watts},memory_mhz=auto", rate=0.74) as governor:
        work(governor)
        assert board.memory_cap == mhz
    assert f"is capped at {mhz:g} MHz, the step that the board model chooses" in caplog.text


@pytest.mark.parametrize("name", modelled_boards())
@pytest.mark.parametrize("gb", [0.1, 1, 4])
def test_auto_never_takes_a_step_that_costs_more_joules(name, gb):
    board = find_board(name)
    for watts in range(5, 40, 2):
        rates = Rates([1], MODES, 0.74)
        plan, world, _ = set_up(load_policy(f"cap:watts={watts},memory_mhz=auto"), board, rates, gb)
        faster = [mhz for mhz in board.fastest_clocks.memory_steps_mhz if mhz >= world.model.memory_mhz]
        for rate in MODES.values():
            states = [steady_decode(replace(world.model, memory_mhz=mhz), plan.steps, rate, watts) for mhz in faster]
            joules = [state.watts / state.tokens_per_s for state in states]
            assert joules[0] == min(joules)


@NANO
def test_auto_goes_by_the_bundle_s_own_bytes(board, start):
    """The tiny model reads next to nothing, and gains nothing from the slower memory that a large one gains from."""
    board.set_mode(FASTEST)
    policy = "cap:watts=12,memory_mhz=auto"
    with start(policy) as governor:
        work(governor)
        large = board.memory_cap
    with dsa_edge.load(BUNDLE_1, backend="onnxruntime", power=policy) as model:
        work(model.steering.governor)
        assert (large, board.memory_cap) == (2133, 3199)


@NANO
def test_after_a_kill_it_is_restored_but_not_after_a_reboot(board, command):
    board.set_mode(FASTEST)
    for rebooted, said in ((False, "and a memory cap of 2133 MHz."), (True, "since the board has rebooted.")):
        board.set_memory_cap(2133)  # the user's own
        with closing(BoardTransaction(open_jetson())) as transaction:
            transaction.cap_memory(665.6)
        if rebooted:
            board.boot(FASTEST)
        assert said in command("power", "restore").stdout and board.memory_cap == (3199 if rebooted else 2133)


def test_it_is_not_written_before_the_journal_is(board):
    with closing(BoardTransaction(open_jetson())) as transaction:
        (board.root / "var/lib/dsa-edge/journal.json/in the way").mkdir(parents=True)
        with pytest.raises(OSError, match="directory"):
            transaction.cap_memory(2133)
    assert board.memory_cap == 3199


def test_it_outlasts_the_policy_s_own_switch_of_mode(board, start):
    with start("activation:memory_mhz=2133", switch=True, rate=0.62) as governor:
        governor.prefilling(1, 0.62)
        eventually(lambda: (board.mode, board.memory_cap) == ("MODE_50W", 2133))
    assert (board.mode, board.memory_cap) == ("MAXN", 3199)


def test_someone_else_s_mode_replaces_it_for_good(board, start):
    with start("cap:memory_mhz=665.6") as governor:
        work(governor)
        board.set_mode(1)
        eventually(
            lambda: "MODE_15W" in "".join(path.read_text() for path in board.root.glob("var/lib/dsa-edge/*.json"))
        )
    assert (board.mode, board.memory_cap) == ("MODE_15W", 2133)


@pytest.mark.parametrize(
    ("board", "policy", "trouble", "cause"),
    [
        ("agx", "cap:memory_mhz=2133", "absent", "no file that caps it"),
        ("agx", "cap:memory_mhz=2133", "read-only", "this user may not cap it"),
        ("agx", "cap:memory_mhz=2133", "ignored", "the driver holds 3199 MHz in place of 2133"),
        ("agx", "cap:memory_mhz=auto,rails=VDD_GPU_SOC", None, "knows only the board's total"),
        ("thor", "cap:memory_mhz=auto", None, "power was never measured"),
    ],
    indirect=["board"],
)
def test_where_it_cannot_be_capped_the_governor_says_why_and_goes_on(
    board, start, monkeypatch, caplog, policy, trouble, cause
):
    if trouble == "absent":
        board.memory_file.unlink()
    elif trouble == "read-only":
        monkeypatch.setattr(os, "access", lambda path, _: Path(path) != board.memory_file)
    elif trouble == "ignored":
        monkeypatch.setattr(MemoryClock, "set_cap", lambda *_: None)
    with start(policy) as governor:
        work(governor)
        assert governor.decision.mhz
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("efficient:memory_mhz=auto", "auto chooses by the watts of a cap"),
        *((f"cap:memory_mhz={value}", "give a clock in MHz") for value in ("2133000000", "2.1", "fast", "nan")),
    ],
)
def test_a_bad_setting_is_named(policy, cause):
    with pytest.raises(DsaEdgeError, match=f"memory_mhz.*{cause}"):
        load_policy(policy)


def test_the_steady_state_is_where_the_simulated_controller_settles(command):
    words = "power", "simulate", "cap:watts=12,rate_floor=dense,memory_mhz=auto", "--device", "orin-nano-8", "--json"
    found, board = json.loads(command(*words, "--seconds", 40).stdout), find_board("orin-nano-8")
    capped, free, *_ = found["runs"]
    assert found["memory_mhz"] == 2133 and "memory left at 3199" in free["name"]
    for run, memory_mhz in ((capped, 2133), (free, 3199)):
        model = replace(BoardModel.of(board), memory_mhz=memory_mhz)
        expected = steady_decode(model, board.fastest_clocks.gpu_steps_mhz, 0.74, 12)
        assert (run["tokens_per_s"], run["mean_watts"]) == pytest.approx(expected[1:], rel=0.04)
    assert capped["tokens_per_s"] > 1.1 * free["tokens_per_s"]


def test_the_log_the_report_and_the_status_show_it(board, command, tmp_path):
    settings = PowerSettings.of("cap:memory_mhz=2133", tmp_path / "p.csv", False)
    with closing(Governor(settings, Rates([1], MODES, 1))) as governor:
        work(governor)
        assert "up to 2133 MHz" in command("power", "status").stdout
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert "memory 2133 MHz" in [row["decision"] for row in rows]
    assert read_log(tmp_path / "p.csv").points[0].memory_mhz in (2133, 3199) and rows[-1][MEMORY_CAP]
    line = "RAM 2000/7620MB EMC_FREQ 41%@2133 GR3D_FREQ 99%@[611] VDD_IN 11500mW/11400mW\n"
    assert "up to 2133 MHz" in command("power", "report", write(tmp_path, {"t.log": line * 2}) / "t.log").stdout


def test_an_older_log_keeps_its_columns_until_it_turns(tmp_path):
    path = Path(shutil.copy(Path(__file__).parent / "released/power.csv", tmp_path))
    rails = read_log(path).points[0].rails
    with closing(LogFile(path, columns(rails), 2 * path.stat().st_size + 100)) as log:
        for time in range(4):
            log.write({"time_s": 1e6 + time, "total_w": 10, MEMORY_CAP: 2133, "temperature_c": 40})
    old, new = (read_log(Path(name)).points[-1] for name in (f"{path}.1", path))
    assert len(read_log(path).points) == len(read_log(Path(__file__).parent / "released/power.csv").points) + 4
    assert (old.temperature_c, old.memory_mhz, new.temperature_c, new.memory_mhz) == (40, None, 40, 2133)
