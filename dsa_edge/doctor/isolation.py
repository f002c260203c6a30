"""Running one part of `doctor --full` in a process of its own, so that a crash or a hang is only a finding."""

import faulthandler
import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from dsa_edge.backends.tensorrt.process import run_child
from dsa_edge.doctor.finding import Finding
from dsa_edge.errors import DsaEdgeError

SEND_IT = "Attach the report to a bug report."
_FINDINGS = "findings.jsonl"
_STACKS = "stacks.txt"
_LAST_LOOK = 0.9  # of the time allowed, after which a part's stacks are noted in case it hangs


class Part(NamedTuple):
    name: str
    run: Callable[[], Iterable[Finding]]  # a module's function, or a partial of one
    timeout_s: float


def run_apart(part: Part) -> list[Finding]:
    """Run a part in a child. Returns what it found before it ended, and then how it ended, if that was badly."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ending = []
        for file in (_FINDINGS, _STACKS):
            (scratch / file).touch()
        try:
            run_child("Its process", child, [name], pickle.dumps(part), timeout_s=part.timeout_s)
        except DsaEdgeError as error:
            stacks = (scratch / _STACKS).read_text(errors="replace")
            ending.append(Finding(part.name, "fault", str(error), SEND_IT, {"traceback": stacks}))
        *whole, _ = (scratch / _FINDINGS).read_text().split("\n")  # a kill may have cut the last line
        return [*(Finding(**json.loads(line)) for line in whole), *ending]


def child() -> None:
    """Run the part that comes on stdin. The process's argument is a folder for what it finds."""
    scratch = Path(sys.argv[1])
    stacks = (scratch / _STACKS).open("w")  # it stays open, since a library may also crash as the process exits
    faulthandler.enable(stacks)
    part = pickle.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(_LAST_LOOK * part.timeout_s, file=stacks)
    with (scratch / _FINDINGS).open("w") as file:
        for finding in run_here(part):
            print(json.dumps(asdict(finding)), file=file, flush=True)


def run_here(part: Part) -> Iterable[Finding]:
    try:
        yield from part.run()
    except Exception as error:  # whatever went wrong belongs in the report
        yield Finding.of_error(part.name, error, SEND_IT)
