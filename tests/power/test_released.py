"""What earlier releases stored opens whole. Each expected.json is what the release beside it read there.

75da6e0 wrote released/, and bc95f04 released/bc95f04/.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from dsa_edge.power.dvfs.policy import load_policy, policy_names
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import has_journal
from dsa_edge.power.logs.reader import read_log
from tests.support.jetson import write

RELEASED = Path(__file__).parent / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
ROTATED = json.loads((RELEASED / "bc95f04/expected.json").read_text())


def as_released(points):
    return [{key: value for key, value in point._asdict().items() if key != "capped"} for point in points]


@pytest.mark.parametrize("name", EXPECTED["policies"])
def test_a_policy_has_its_settings_and_governs_as_it_did(command, name):
    path, expected = RELEASED / f"policies/{name}.yaml", EXPECTED["policies"][name]
    assert expected["settings"].items() <= load_policy(str(path)).model_dump().items()
    assert name in policy_names()
    mode = "aggressive" if name.startswith("activation") else "adaptive"
    run = json.loads(command("power", "simulate", path, "--seconds", 15, "--mode", mode, "--json").stdout)["runs"][0]
    assert {key: run[key] for key in expected["simulated"]} == pytest.approx(expected["simulated"], rel=1e-3)


def test_a_power_log_gives_its_points_and_sums():
    series, expected = read_log(RELEASED / "power.csv"), dict(EXPECTED["summary"])
    assert as_released(series.points) == [{**point, "memory_mhz": None} for point in EXPECTED["points"]]
    found = asdict(series.summary())
    assert found.pop("memory_mhz") is None
    # That release averaged a rail over the samples, and the total over time. Now the rails add up to the total.
    rails = found.pop("rail_watts")
    assert list(rails) == list(expected.pop("rail_watts"))
    assert sum(rails[name] for name in found["total_of"]) == pytest.approx(expected["mean_watts"])
    assert {key: found[key] for key in expected} == {key: pytest.approx(value) for key, value in expected.items()}
    assert found["cap_watts"] == 25


@pytest.mark.parametrize("name", ROTATED)
def test_each_part_of_a_rotated_log_gives_its_points_and_sums(name, tmp_path):
    series = read_log(Path(shutil.copy(RELEASED / "bc95f04" / name, tmp_path / "alone.csv")))
    found = asdict(series.summary())
    expected = dict(ROTATED[name]["summary"])
    del expected["warnings"]  # that release dropped those that the log holds
    assert as_released(series.points) == ROTATED[name]["points"]
    assert {key: found[key] for key in expected} == {key: pytest.approx(value) for key, value in expected.items()}


def test_a_rotated_log_is_reported_whole_with_its_cap_and_warnings(command):
    older, newer = (ROTATED[name] for name in ("power.csv.1", "power.csv"))
    last, first = older["points"][-1], newer["points"][0]
    between = (first["time"] - last["time"]) * (first["watts"] + last["watts"]) / 2
    result = command("power", "report", RELEASED / "bc95f04/power.csv", "--json")
    found = json.loads(result.stdout)
    assert (found["samples"], found["gaps"], found["tokens"]) == (30, 0, 179 + 232 + first["tokens"])
    assert found["joules"] == pytest.approx(older["summary"]["joules"] + between + newer["summary"]["joules"])
    assert found["cap_watts"] == 15 and found["caps"][0]["passed"]
    assert found["warnings"] == [
        "Policy cap: even 306 MHz may draw 19 W, which is over the cap.",
        "Policy cap: the lowest clock allowed draws more than the cap.",
        "The cap of 15 W was passed: the mean was 18.6 W, and 18.8 W at worst.",
    ]
    assert all(warning in result.stderr for warning in found["warnings"])
    assert "15 W on the logged total" in command("power", "report", RELEASED / "bc95f04/power.csv").stdout


@pytest.mark.parametrize(("folder", "samples"), [(RELEASED, 12), (RELEASED / "bc95f04", 30)])
def test_a_power_log_is_appended_to(board, command, tmp_path, folder, samples):
    for part in folder.glob("power.csv*"):
        shutil.copy(part, tmp_path)
    path = tmp_path / "power.csv"
    assert command("power", "log", "-o", path, "--duration", 0).exit_code == 0
    assert path.read_bytes().startswith((folder / "power.csv").read_bytes())
    assert [(point.watts, point.capped) for point in read_log(path).points[samples:]][:2] == [(11.2, None)] * 2


@pytest.mark.parametrize(("rebooted", "limits"), [(False, (408, 1224)), (True, (306, 1300.5))])
def test_a_journal_restores_the_board(board, command, rebooted, limits):
    journal = (RELEASED / "journal.json").read_text()
    board.set_mode(3)
    write(board.root, {"var/lib/dsa-edge/journal.json": journal})
    if not rebooted:
        write(board.root, {"proc/sys/kernel/random/boot_id": json.loads(journal)["boot_id"]})
        board.set_limits(510, 510)
    found = json.loads(command("power", "restore", "--json").stdout)
    assert found == ({"restored": "the mode MAXN"} if rebooted else EXPECTED["restore"])
    assert board.state == ("MAXN", limits) and not has_journal(open_jetson())
