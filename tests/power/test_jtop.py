"""The real jtop client against the real service."""

import csv
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from dsa_edge.power.hardware.boards import is_jetson
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.logs import recorder as recorder_module
from dsa_edge.power.logs.recorder import PowerRecorder
from tests.support.jetson import eventually, write

pytestmark = pytest.mark.skipif(is_jetson(Path("/")), reason="the service would find the real fan and nvpmodel")


@contextmanager
def service(board):
    words = [sys.executable, "-m", "tests.support.jtop_service", board.root]
    with subprocess.Popen(words, start_new_session=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def rows(path):
    return list(csv.DictReader(path.read_text().split("\n")[:-1]))


def comes(path, source, watts):
    seen = len(rows(path))
    return eventually(lambda: any((row["source"], row["total_w"]) == (source, watts) for row in rows(path)[seen:]))


def clients():
    return [child.pid for child in psutil.Process().children() if "jtop_feed.py" in " ".join(child.cmdline())]


def test_the_log_survives_a_restart_of_the_service(board, tmp_path, monkeypatch):
    """github.com/rbonghi/jetson_stats/issues/414: an interval under 0.5 s, and a log that ended silently."""
    monkeypatch.setattr(recorder_module, "_RETRY_S", (0.1, 0.2))
    path = tmp_path / "p.csv"
    with closing(PowerRecorder(open_jetson(), path, 0.1)):
        with service(board):
            assert comes(path, "jtop", "11.2")
        assert comes(path, "sysfs", "11.2")
        board.set_watts("VDD_GPU_SOC", 15.5)
        with service(board):
            assert comes(path, "jtop", "21.2")
            events = [row["decision"] for row in rows(path) if row["decision"]]
    assert events[:4] == ["start", "reading jtop", "reading sysfs", "reading jtop"] and not clients()


@pytest.mark.parametrize("board", ["nano"], indirect=True)
def test_one_client_serves_and_a_hung_service_holds_up_nothing(board, tmp_path):
    """github.com/rbonghi/jetson_stats/issues/158"""
    path = tmp_path / "p.csv"
    with closing(PowerRecorder(open_jetson(), path, 0.1)), service(board) as process:
        comes(path, "jtop", "4.55")
        [client] = clients()
        board.set_watts("VDD_IN", 9)
        assert comes(path, "jtop", "9.0") and clients() == [client]
        os.killpg(process.pid, signal.SIGSTOP)
        assert comes(path, "sysfs", "9.0")


def test_a_user_outside_the_group_jtop_is_told_once(board, monkeypatch, caplog):
    write(board.root, {"run/jtop.sock": ""})
    monkeypatch.setattr(os, "access", lambda *_: False)
    with closing(recorder_module.Jtop(board.root, 0.5)) as jtop:
        assert (jtop.poll(0), jtop.poll(100), clients()) == (None, None, [])
    assert caplog.text.count("not in the group jtop") == 1
