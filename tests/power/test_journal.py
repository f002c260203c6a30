"""The board is left as it was found."""

import json
import random
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.hardware.clocks import Limits
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction, has_journal
from tests.support.jetson import eventually


def abandon(mode=None):
    """As a killed governor leaves it."""
    jetson = open_jetson()
    with closing(BoardTransaction(jetson)) as transaction:
        if mode:
            transaction.switch(jetson.nvpmodel.named(mode))
        transaction.set_limits(Limits(510, 510))


def test_restore_puts_back_the_mode_and_the_user_s_own_limits(board, command):
    board.set_limits(1020, 1224)
    abandon("50W")
    assert board.state == ("MODE_50W", (510, 510)) and "power restore" in command("power", "status").stdout
    assert command("power", "restore").stdout == "Restored the mode MAXN and GPU limits of 1020 to 1224 MHz.\n"
    assert board.state == ("MAXN", (1020, 1224))
    assert json.loads(command("power", "restore", "--json").stdout) == {"restored": None}


def test_after_a_reboot_only_the_mode_is_put_back(board, command):
    board.set_limits(1020, 1224)
    abandon("50W")
    board.boot(3)
    command("power", "restore")
    assert board.state == ("MAXN", (306, 1300.5))


def test_a_mode_that_someone_set_since_is_kept(board, command):
    abandon()
    board.set_mode(3)
    assert "someone has set MODE_50W" in command("power", "restore").stdout
    assert board.state == ("MODE_50W", (306, 816))


def test_a_failed_restore_keeps_the_journal(board, command):
    abandon("50W")
    (board.root / "reboot").touch()
    assert command("power", "restore").exit_code == 1 and has_journal(open_jetson())
    (board.root / "reboot").unlink()
    command("power", "restore")
    assert board.state == ("MAXN", (306, 1300.5))


def test_nothing_is_written_if_the_journal_cannot_be(board):
    with closing(BoardTransaction(open_jetson())) as transaction:
        (board.root / "var/lib/dsa-edge/journal.json/in the way").mkdir(parents=True)
        with pytest.raises(OSError, match="directory"):
            transaction.set_limits(Limits(510, 510))
    assert board.limits == (306, 1300.5)


def test_a_damaged_journal_is_named(board, command):
    abandon()
    (board.root / "var/lib/dsa-edge/journal.json").write_text("{")
    assert "journal.json is damaged" in command("power", "restore").stderr


def test_one_holder_at_a_time(board, command):
    with closing(BoardTransaction(open_jetson())) as transaction:
        transaction.set_limits(Limits(510, 510))
        with pytest.raises(DsaEdgeError, match="Another governor is running"):
            BoardTransaction(open_jetson())
        assert command("power", "restore").exit_code == command("power", "mode", "50W").exit_code == 1
    assert board.state == ("MAXN", (510, 510))


@pytest.mark.slow
def test_a_governor_killed_100_times_is_always_undone(board, command):
    """By `power restore`, or by the next governor, which may itself be killed as it restores."""
    board.set_limits(408, 1224)
    found, draw, left_changed = board.state, random.Random(0), 0
    words = [sys.executable, "-m", "tests.support.doomed_governor"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as killer:
        for _ in range(100):
            for _ in range(draw.choice([1, 1, 2])):
                print(draw.randint(0, 4), draw.uniform(0, 0.04), file=killer.stdin)
                assert killer.stdout.readline() == f"{-signal.SIGKILL}\n"
            left_changed += board.state != found
            assert command("power", "restore").exit_code == 0
            assert board.state == found and not has_journal(open_jetson())
    assert left_changed > 50


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_restores_the_board(board, bundle, kind):
    words = [
        sys.executable,
        "-m",
        "dsa_edge",
        "chat",
        bundle.path,
        "--max-tokens",
        "8",
        "--power",
        "cap:nvpmodel=50W,idle_s=600",
        "--allow-mode-switch",
    ]
    with subprocess.Popen(words, stdin=subprocess.PIPE, preexec_fn=lambda: signal.signal(kind, signal.SIG_DFL)) as chat:
        chat.stdin.write(b"Hi\n")
        chat.stdin.flush()
        eventually(lambda: board.mode == "MODE_50W")
        time.sleep(0.1)
        chat.send_signal(kind)
        assert chat.wait(60)
    assert board.state == ("MAXN", (306, 1300.5)) and not has_journal(open_jetson())
