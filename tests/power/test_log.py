import csv
import errno
import os

import pytest

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.logs.reader import read_log
from dsa_edge.power.logs.recorder import LogFile, columns

NAMES = columns(["VDD_IN"])


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def sample(time):
    return {"time_s": time, "VDD_IN_w": 10, "total_w": 10}


def test_power_log_writes_every_column_and_appends(board, command, tmp_path):
    path = tmp_path / "p.csv"
    for _ in range(2):
        assert command("power", "log", "-o", path, "--duration", 0.1, "--interval", 0.05).exit_code == 0
    rows = rows_of(path)
    expected = {"VDD_GPU_SOC_w": "5.5", "total_w": "11.2", "gpu_mhz": "1300.5", "mode": "MAXN", "temperature_c": "45.0"}
    assert expected.items() <= rows[-1].items() and rows[-1]["source"] == "sysfs"
    assert [row["decision"] for row in rows].count("start") == 2 and read_log(path).summary().gaps >= 1
    assert [float(row["time_s"]) for row in rows] == sorted(float(row["time_s"]) for row in rows)


def test_the_size_is_capped_and_the_newest_rows_are_kept(tmp_path):
    log = LogFile(tmp_path / "p.csv", NAMES, 2000)
    for time in range(1000):
        log.write(sample(time))
    log.close()
    times = [int(row["time_s"]) for name in ("p.csv.1", "p.csv") for row in rows_of(tmp_path / name)]
    assert times == list(range(times[0], 1000)) and len(times) > 40
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2000


def test_a_cap_outlasts_any_number_of_turns_and_a_link_finds_both_parts(tmp_path):
    (tmp_path / "link.csv").symlink_to("p.csv")
    log = LogFile(tmp_path / "link.csv", NAMES, 2000)
    log.write({"time_s": 0, "decision": "cap", "reason": "8 W on VDD_IN"})
    for time in range(1000):
        log.write(sample(time))
    log.close()
    found = read_log(tmp_path / "link.csv").summary()
    assert len(found.files) == 2 and found.gaps == 0
    assert [(cap.watts, cap.seconds, cap.passed) for cap in found.caps] == [(8, found.seconds, True)]


def test_a_full_disk_costs_only_the_rows_that_did_not_fit(tmp_path, monkeypatch, caplog):
    log, real_write = LogFile(tmp_path / "p.csv", NAMES), os.write

    def nearly_full(descriptor, data):
        real_write(descriptor, data[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    for time in range(8):
        with monkeypatch.context() as patch:
            if time in (3, 4):
                patch.setattr(os, "write", nearly_full)
            log.write(sample(time))
    log.close()
    found = read_log(tmp_path / "p.csv").summary()
    assert (found.samples, found.gaps, found.joules, found.warnings) == (
        6,
        1,
        40,
        ["2 rows were lost, since they could not be written."],
    )
    assert caplog.text.count("losing rows") == 1 and "2 rows were lost" in (tmp_path / "p.csv").read_text()


def test_a_line_that_a_power_cut_left_does_not_spoil_the_next(tmp_path):
    (tmp_path / "p.csv").write_text(",".join(NAMES) + "\n1,,10,1")
    log = LogFile(tmp_path / "p.csv", NAMES)
    log.write(sample(2))
    log.close()
    assert [point.watts for point in read_log(tmp_path / "p.csv").points] == [10]


def test_text_stays_text(tmp_path):
    log = LogFile(tmp_path / "p.csv", NAMES)
    log.write({"time_s": 1, "mode": "=1+1", "reason": 'a, "b"\nc'})
    log.close()
    assert [(row["mode"], row["reason"]) for row in rows_of(tmp_path / "p.csv")] == [("'=1+1", 'a, "b" c')]


def test_another_file_and_another_writer_s_log_are_left_alone(tmp_path):
    (tmp_path / "notes.csv").write_text("mine\n")
    with pytest.raises(DsaEdgeError, match="not a power log"):
        LogFile(tmp_path / "notes.csv", NAMES)
    assert (tmp_path / "notes.csv").read_text() == "mine\n"
    first = LogFile(tmp_path / "p.csv", NAMES)
    with pytest.raises(DsaEdgeError, match="Another process"):
        LogFile(tmp_path / "p.csv", NAMES)
    first.close()
