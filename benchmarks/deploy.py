"""Checks the unit and `dsa-edge deploy` under a real systemd.

Run it as root from the source folder, with PYTHONPATH=. for the tests' bundles and simulated board. ROOTFS is a
Debian or Ubuntu tree with systemd, whose /usr/bin/python3 is the kit's Python. KIT is made for this machine's
processor. Everything happens in a container with a disk of its own, which is deleted afterwards.
"""

import json
import random
import select
import shutil
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import click
import psutil
from container import wait_until
from deploy_board import HOME, PAUSING, PROFILE, RULES, Board, board_with

from dsa_edge.cli.console import note, print_table
from dsa_edge.cli.options import PATH
from dsa_edge.deploy.bundles import identify

SHARES = {"model": 42, "rollback": 42, "bad model": 11, "kit": 5}
CAP = "cap:watts=2"  # which the board passes even at rest
ODD_POLICY = """/etc/dsa-edge/the robot's "100%" $cap.yaml"""


def check(holds: object, what: str) -> None:
    print(f"{'ok    ' if holds else 'FAILED'} {what}", flush=True)
    if not holds:
        raise SystemExit(1)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("rootfs", type=PATH)
@click.argument("kit", type=PATH)
def service(rootfs: Path, kit: Path) -> None:
    """Check an install, a reload, the watchdog, a stop, a boot, and good and bad updates."""
    with board_with(rootfs, kit) as board:
        machine = board.machine
        top = board.clock_limit()
        click.echo(machine.must("systemctl", "--version").splitlines()[0])
        click.echo(machine.must("bash", "/mnt/kit/install.sh", "--service", "--dry-run"))
        check(machine.run("id", "dsa-edge").returncode and not machine.path(HOME).exists(), "a dry run changes nothing")
        click.echo(machine.must("sh", "-c", "umask 077 && bash /mnt/kit/install.sh --service"))
        click.echo(machine.must("dsa-edge", "deploy", "status"))
        first = board.answering()
        pid = board.unit("MainPID")
        check(machine.must("stat", "-c", "%U", f"/proc/{pid}") == "dsa-edge", f"start: {first} answers, as dsa-edge")
        check(
            machine.run("setpriv", "--reuid=65534", "dsa-edge", "deploy", "status").returncode == 0, "status, no root"
        )

        board.add_own_files()
        machine.must("systemctl", "reload", "dsa-edge")
        wait_until(lambda: "Reloaded" in board.log(), "the reload")
        check(board.answering(profile="site") and board.unit("MainPID") == pid, "reload: a new profile, same process")

        machine.must("systemctl", "kill", "--kill-who=main", "--signal=STOP", "dsa-edge")
        began = time.monotonic()
        wait_until(lambda: board.unit("NRestarts") == "1" and board.unit("ActiveState") == "active", "the watchdog")
        seconds = time.monotonic() - began
        check(
            "Watchdog timeout" in board.log() and board.answering(), f"watchdog: answers {seconds:.0f} s after a freeze"
        )

        check(board.clock_limit() == top, "with no policy, the clock is as it was found")
        machine.must("dsa-edge", "deploy", "install", "--power", CAP)
        wait_until(lambda: board.clock_limit() < top, "the governor to lower the clock")
        machine.must("systemctl", "stop", "dsa-edge")
        check((board.unit("Result"), board.clock_limit()) == ("success", top), "stop: exit 0, and the clock restored")
        check(machine.run("dsa-edge", "deploy", "status").returncode == 3, "status exits 3 while it is stopped")
        machine.cut_power()
        machine.boot()
        check(board.answering() == first, "it is ready after a boot")

        for name in ("damaged", "not-finite", "bad-template"):
            pid = board.unit("MainPID")
            result = machine.run("dsa-edge", "deploy", "update", f"/mnt/{name}")
            click.echo(result.stdout)
            same = ", never stopped" if board.unit("MainPID") == pid else ""
            check(
                (result.returncode, board.answering(wait=False)) == (1, first), f"{name}: exit 1, the old serves{same}"
            )
        for words in (["update", "/mnt/other"], ["update", "/mnt/next-kit"], ["rollback"]):
            began = time.monotonic()
            click.echo(machine.must("dsa-edge", "deploy", *words))
            seconds = time.monotonic() - began
            serving = board.answering(wait=False)
            check(serving == board.deployed(), f"{' '.join(words)}: {serving} in {seconds:.0f} s")
        check(board.has_own_files(), "the profile and the policy are still there")


@main.command()
@click.argument("rootfs", type=PATH)
@click.argument("kit", type=PATH)
@click.argument("released", type=PATH)
def release(rootfs: Path, kit: Path, released: Path) -> None:
    """Upgrade a board that RELEASED, a kit of release 0.1.0, installed. Then give it policies, and roll it back.

    The upgrade brings KIT's own bundle, so give it one of today's format. The service has the unit's own OPTIONS.
    """
    with board_with(rootfs, kit) as board:
        machine = board.machine
        top = board.clock_limit()
        shutil.copytree(released, board.shared / "released")
        shutil.copytree(kit, board.shared / "new")
        board.drop_options()
        machine.must("bash", "/mnt/released/install.sh", "--service")
        old = board.answering()
        wait_until(lambda: board.clock_limit() < top, "release 0.1.0 to lower the clock unasked")
        board.add_own_files()
        machine.must("sh", "-c", f"cd {HOME}/bundle && install -m 600 /dev/null secret && ln -s . latest")

        def has_private_files() -> bool:
            folder = machine.path(f"{HOME}/bundle")
            return (folder / "secret").stat().st_mode & 0o777 == 0o600 and (folder / "latest").readlink() == Path()

        refused = machine.run("bash", "/mnt/new/install.sh", "--service", "--expect", "what it never says")
        click.echo(refused.stdout)
        check(refused.returncode == 1 and board.answering() == old, "an upgrade that fails leaves 0.1.0 serving")
        check(board.policy() == "efficient:target_share=0.8", "with its own policy")

        click.echo(machine.must("bash", "/mnt/new/install.sh", "--service"))
        new = board.answering()
        check(new == board.deployed() != old, f"upgrade: {new} answers")
        check((board.policy(), board.clock_limit()) == (None, top), "it has no policy, and the clock is restored")
        check(board.has_own_files() and has_private_files(), "the profile, the policy, a mode and a link are kept")

        click.echo(machine.must("dsa-edge", "deploy", "rollback"))
        machine.cut_power()
        machine.boot()
        check(board.answering(profile="site") == old, "after a rollback and a boot, 0.1.0 answers with its profile")
        check((board.policy(), board.clock_limit()) == (None, top), "it has no policy either")
        check(has_private_files(), "the mode and the link are kept")

        click.echo(machine.must("bash", "/mnt/new/install.sh", "--service", "--power", CAP))
        check((board.answering(), board.policy()) == (new, CAP), "upgraded again, with a policy")
        wait_until(lambda: board.clock_limit() < top, "the governor to lower the clock")
        pid = board.unit("MainPID")
        machine.must("dsa-edge", "deploy", "install", "--power", CAP)
        check(board.unit("MainPID") == pid, "the same policy again restarts nothing")

        machine.path("/etc/dsa-edge").mkdir()
        shutil.copyfile(Path(__file__).parents[1] / "power/cap.yaml", machine.path(ODD_POLICY))
        machine.must("dsa-edge", "deploy", "install", "--power", f"{ODD_POLICY}:watts=2")
        check(board.policy() == f"{ODD_POLICY}:watts=2", "a policy's file with quotes, % and $ in its name")
        machine.must("chmod", "600", ODD_POLICY)
        machine.must("dsa-edge", "deploy", "install", "--power", "none")
        check((board.policy(), board.clock_limit()) == (None, top), "--power none restores the clock")
        machine.must("dsa-edge", "deploy", "install", "--power", CAP)
        refused = machine.run("dsa-edge", "deploy", "install", "--power", f"{ODD_POLICY}:watts=2")
        click.echo(refused.stdout)
        check((refused.returncode, board.policy()) == (1, CAP), "a file that the service cannot read leaves the cap")

        click.echo(machine.must("dsa-edge", "deploy", "rollback"))
        machine.cut_power()
        machine.boot()
        check((board.answering(), board.policy()) == (old, CAP), "a rollback to 0.1.0 keeps the cap")
        click.echo(machine.must("dsa-edge", "deploy", "rollback"))
        check((board.answering(), board.policy()) == (new, CAP), "and so does that release's own rollback")
        click.echo(machine.must("dsa-edge", "deploy", "status"))


@main.command()
@click.argument("rootfs", type=PATH)
@click.argument("kit", type=PATH)
@click.option("--kills", "wanted", default=200)
@click.option("--seed", default=0)
def kills(rootfs: Path, kit: Path, wanted: int, seed: int) -> None:
    """Kill `update` and `rollback`. Half are power cuts, and half kill the command alone.

    Half of each come at a random time. The others come before a random one of the command's writes and subprocesses,
    since the moments that matter are short. SIGTERM ends the run early, with the figures so far.
    """
    chance = random.Random(seed)
    counts = Counter[tuple[str, str, str]]()
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    with board_with(rootfs, kit) as board:
        began = time.monotonic()
        board.machine.must("bash", "/mnt/kit/install.sh", "--service")
        install_s = time.monotonic() - began
        board.add_own_files()
        # These first guesses are too long on purpose. A command that ends before its kill corrects its own, with a
        # margin, since the next may have more to delete.
        steps, seconds = interrupt(board, plan(board, "model")[0], False, 0, 900)[1:]
        lengths = dict.fromkeys(SHARES, (steps * 3 // 2, seconds * 1.5)) | {"kit": (steps * 2, install_s)}
        while counts.total() < wanted and not stop.is_set():
            done = counts.total()
            [kind] = chance.choices(list(SHARES), list(SHARES.values()))
            cut = done % 2 == 0
            timed = done % 4 < 2
            words, target = plan(board, kind)
            before = board.deployed()
            steps, seconds = lengths[kind]
            moment = (0, chance.uniform(0, seconds)) if timed else (chance.randint(1, steps), 900)
            killed, steps, seconds = interrupt(board, words, cut, *moment)
            if not killed:
                lengths[kind] = steps + 3, seconds
                continue
            serving = board.answering()
            whole = serving == board.deployed() and serving in (before, target) and board.software_is_whole()
            if not (whole and board.has_own_files()):
                check(False, f"kill {done + 1}, of {words} at {moment}: {serving}, from {before} to {target}")
            counts[kind, "power cut" if cut else "SIGKILL", "old" if serving == before else "new"] += 1
            note(f"{done + 1}: {kind}, {'cut' if cut else 'killed'} at {moment}, {before} -> {serving}")
        board.machine.must("dsa-edge", "deploy", "update", "/mnt/other")
        left = {kind: len(list(board.machine.path(f"{HOME}/{kind}").iterdir())) for kind in ("bundles", "software")}
    print_table([(*key, str(count)) for key, count in sorted(counts.items())], ("Command", "By", "Serves", "Kills"))
    click.echo(f"All {counts.total()} left one whole version that answered, with {PROFILE} and {RULES} kept.")
    check(max(left.values()) <= 2, f"one more update leaves {json.dumps(left)}")


def plan(board: Board, kind: str) -> tuple[list[str], str]:
    """Returns a command that changes the version, and the fingerprint that may answer after it in place of today's."""
    now = board.deployed()
    software, _, bundle_id = now.rpartition("-")
    if kind == "rollback":
        return ["rollback"], board.deployed(previous=True)
    if kind == "bad model":
        return ["update", "/mnt/not-finite"], now
    if kind == "model":
        name = next(name for name in ("other", "kit/bundle") if identify(board.shared / name) != bundle_id)
        return ["update", f"/mnt/{name}"], f"{software}-{identify(board.shared / name)}"
    name, version = next(pair for pair in board.kits.items() if f"dsa-edge-{pair[1]}" != software)
    return ["update", f"/mnt/{name}", "--reinstall"], f"dsa-edge-{version}-{identify(board.shared / name / 'bundle')}"


def interrupt(board: Board, words: list[str], cut: bool, step: int, seconds: float) -> tuple[bool, int, float]:
    """Kill the command before that step or after that time. Returns whether it did, or else its steps and its time."""
    process = board.machine.start(f"{HOME}/venv/bin/python", "-I", "-c", PAUSING, str(step), "deploy", *words)
    assert process.stdout
    began = time.monotonic()
    readable, _, _ = select.select([process.stdout], [], [], seconds)
    said = process.stdout.readline() if readable else None
    if said not in (None, "paused\n"):
        process.wait()
        steps, status = map(int, said.split())
        expected_status = 1 if "/mnt/not-finite" in words else 0
        if status != expected_status:
            check(False, f"{words} exited {status}: {board.machine.path('/run/deploy.log').read_text()}")
        return False, steps, time.monotonic() - began
    if cut:
        board.machine.cut_power()
        process.wait()
        board.machine.boot()
    else:
        wait_until(psutil.Process(process.pid).children, "the command")
        psutil.Process(process.pid).children()[0].kill()
        process.wait()
    return True, step, seconds


if __name__ == "__main__":
    main()
