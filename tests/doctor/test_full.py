"""`doctor --full`. tests/backends/tensorrt/test_doctor_parts.py has the parts that need the kernels' values."""

import json
import socket
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from dsa_edge.backends import select
from dsa_edge.bundle.store import open_bundle
from dsa_edge.doctor import full, isolation, machine, parts
from dsa_edge.doctor.finding import Figure, Finding, beside_plan
from dsa_edge.doctor.isolation import Part, run_apart
from dsa_edge.doctor.report import Redactor
from dsa_edge.evaluate.policies import PolicyTrial
from dsa_edge.power.hardware.clocks import Limits
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.journal import BoardTransaction
from tests.support.doomed_part import meet
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.released import BUNDLE_1, copy_bundle


@pytest.fixture
def doctor(command, tmp_path, monkeypatch):
    """Runs the parts in this process, where they see the test's patches. Returns the exit status and the report."""
    monkeypatch.setattr(full, "run_apart", lambda part: list(isolation.run_here(part)))
    monkeypatch.setattr(machine, "_NUMPY_USERS", ())
    monkeypatch.setattr(parts, "USUAL_PROMPT", 2)
    monkeypatch.setattr(parts, "STEPS", 2)
    monkeypatch.setattr(parts, "REPEATS", 1)
    every = full.all_parts

    def running(bundle, *names):
        monkeypatch.setattr(full, "all_parts", lambda *given: [p for p in every(*given) if p.name in names])
        status = command("doctor", bundle, "--full", "-o", tmp_path / "report.json").exit_code
        report = json.loads((tmp_path / "report.json").read_text())
        return status, report | {finding["check"]: finding for finding in report["findings"]}

    return running


@pytest.fixture
def idle_gpus(monkeypatch):
    """They launch nothing, and their memory is zeros. That is enough for the parts that only time and compare."""
    pinned = EmulatedGpu.pinned

    def zeroed(gpu, size):
        (memory := pinned(gpu, size))[:] = 0
        return memory

    monkeypatch.setattr(EmulatedGpu, "launch", lambda *_: None)
    monkeypatch.setattr(EmulatedGpu, "pinned", zeroed)
    monkeypatch.setattr(select, "why_no_cuda", lambda: None)
    monkeypatch.setattr(select, "open_gpu", lambda sms=None: EmulatedGpu(1))


@pytest.mark.parametrize(
    ("trouble", "timeout_s", "cause"), [("segfault", 60, "Segmentation fault"), ("hang", 0.5, "not ended after 0.5 s")]
)
def test_a_crash_or_a_hang_is_a_finding_with_its_stack_after_those_before_it(trouble, timeout_s, cause):
    *before, last = run_apart(Part("doomed", partial(meet, trouble), timeout_s))
    assert (last.check, last.status) == ("doomed", "fault") and cause in last.detail
    if trouble == "segfault":  # a busy machine may not have started the other in time
        assert before == [Finding("before", "ok", trouble)] and "in meet" in last.figures["traceback"]


def test_a_fault_stops_no_other_part_and_the_report_is_whole_throughout(doctor, board, tmp_path, monkeypatch):
    seen = []

    def fail():
        seen.append(json.loads((tmp_path / "report.json").read_text()))
        raise ZeroDivisionError

    monkeypatch.setattr(parts, "read_board", fail)
    status, report = doctor(BUNDLE_1, "machine", "clocks", "bundle", "mode dense")
    assert (seen[0]["unfinished"], seen[0]["ok"], seen[0]["findings"][1]["check"]) == ("clocks", False, "board")
    assert (status, report["ok"], report["unfinished"]) == (1, False, None)
    assert "ZeroDivisionError" in report["clocks"]["figures"]["traceback"]
    on_the_cpu = report["mode dense"]["figures"]["tokens_per_s"]
    assert on_the_cpu["measured"] > 0 and on_the_cpu["planned"] is None


def test_a_bundle_that_does_not_open_ends_it(doctor, tmp_path):
    status, report = doctor(tmp_path / "absent", "bundle", "mode dense")
    assert status == 1 and [finding["detail"][:24] for finding in report["findings"]] == ["<bundle> is not a bundle"]


@pytest.mark.parametrize("board", ["nano"], indirect=True)
def test_each_figure_stands_beside_plan_s_for_the_board_as_it_is(doctor, board, idle_gpus, command):
    _, report = doctor(BUNDLE_1, "clocks", "memory use", "read ceiling", "mode adaptive", "memory cap")
    words = "plan", BUNDLE_1, "--device", "orin-nano-8", "--nvpmodel", "15W", "--prompt-tokens", 2, "--json"
    plan, figures = json.loads(command(*words).stdout), report["mode adaptive"]["figures"]
    for key in ("tokens_per_s", "first_token_s", "joules_per_token"):
        assert figures[key]["planned"] == plan[key] and figures[key]["measured"] > 0
    assert report["read ceiling"]["figures"]["gb_per_s"]["planned"] == plan["read_ceiling_gb_per_s"]
    assert report["memory use"]["figures"]["mb"]["planned"] == pytest.approx(plan["memory_mb"] + 600)
    assert "qkv" in figures["breakdown_s"] and report["clocks"]["figures"]["mode"] == "15W"
    slowed = report["read ceiling, memory at 665.6 MHz"]["figures"]
    assert slowed["memory_cap_mhz"] == 665.6 and slowed["gb_per_s"]["planned"] == pytest.approx(18.9, abs=0.1)
    assert report["memory cap"]["status"] == "ok" and board.memory_cap == 2133


def test_a_figure_far_from_plan_s_is_a_warning():
    found = [beside_plan("a", [Figure("k", "W", watts, 10)], "here") for watts in (12, 13)]
    assert [finding.status for finding in found] == ["ok", "warning"] and found[1].detail == "13 W (plan: 10) here"


def test_a_missed_policy_is_a_fault_and_a_dead_part_s_clocks_are_put_back(doctor, board, idle_gpus, monkeypatch):
    def trials(*_):
        yield PolicyTrial("cap:watts=20", "adaptive", Limits(510, 510), 510, 22.0, 50.0, "just under 20 W", ok=False)
        with closing(BoardTransaction(open_jetson())) as transaction:
            transaction.set_limits(Limits(510, 510))
        raise RuntimeError("the GPU fell off the bus")

    monkeypatch.setattr(parts, "check_policies", trials)
    monkeypatch.setattr(parts, "_DYING_S", 0)  # other tests leave helpers of their own
    status, report = doctor(BUNDLE_1, "power check")
    missed = report["policy cap:watts=20, adaptive"]
    assert (status, missed["status"]) == (1, "fault") and missed["figures"]["watts"]["planned"] > 11.2
    assert "GPU limits" in report["restore"]["detail"] and board.state == ("MAXN", (306, 1300.5))


def test_a_running_governor_keeps_its_clocks(doctor, board, idle_gpus, monkeypatch):
    monkeypatch.setattr(parts, "_DYING_S", 0)
    with closing(BoardTransaction(open_jetson())) as transaction:
        transaction.set_limits(Limits(510, 510))
        status, report = doctor(BUNDLE_1, "clocks", "power check", "memory cap")
    assert [finding["status"] for finding in report["findings"]] == ["warning"] * 3
    assert "another governor" in report["memory cap"]["detail"] and (status, board.limits) == (0, (510, 510))


def test_a_race_and_a_wrong_sample_are_faults(doctor, idle_gpus, monkeypatch):
    monkeypatch.setattr("dsa_edge.backends.cuda.read_results", lambda *_: ([7], [1.0]))
    routed, noise = parts.routed_states, count()
    monkeypatch.setattr(parts, "routed_states", lambda *given: routed(*given) + next(noise))
    detail = doctor(BUNDLE_1, "router and sampler")[1]["router and sampler"]["detail"]
    assert "two runs" in detail and "greedy sampling" in detail


def test_the_report_names_no_host_and_no_home(doctor, board, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "Ada Lovelace"))
    monkeypatch.setenv("DSA_EDGE_CACHE", str(Path.home() / "cache"))
    bundle = copy_bundle(Path.home() / "secret project/model").path
    doctor(bundle, "machine", "clocks", "bundle")
    text = (tmp_path / "report.json").read_text()
    assert "<cache>" in text and "agx-orin-64" in text
    assert not [word for word in ("Lovelace", "secret", open_bundle(bundle).manifest.source.model) if word in text]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("cannot open /home/ada/plans/a.txt: gone", "cannot open <private path>: gone"),
        ("File '/root/x.py', and /media/ada/USB/b", "File '<private path>', and <private path>"),
        ("/host/home/ada/b", "/host<private path>"),
        ("/srv/my model/weights.bin is cut; /srv/my model2", "<bundle>/weights.bin is cut; /srv/my model2"),
        ("orin: ada@orin.lab.example failed on orin.", "<host>: ada@<host> failed on <host>."),
        ("agx-orin-64 at /sys/devices/root, /usr/lib/home", "agx-orin-64 at /sys/devices/root, /usr/lib/home"),
    ],
)
def test_redaction(monkeypatch, text, redacted):
    monkeypatch.setattr(socket, "gethostname", lambda: "orin.lab.example")
    assert Redactor({"bundle": "/srv/my model"})({"key": [text, 1]}) == {"key": [redacted, 1]}


def test_mistakes_are_named_before_any_part_runs(command, tmp_path):
    assert "Give a BUNDLE" in command("doctor", "--full").stderr
    assert "are for --full" in command("doctor", BUNDLE_1, "--seconds", 5).stderr
    assert "Cannot write the report" in command("doctor", BUNDLE_1, "--full", "-o", tmp_path).stderr
