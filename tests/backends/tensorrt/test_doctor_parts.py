"""The parts of `doctor --full` that need real values. They are here because this folder's kernels are compiled."""

from dsa_edge.backends.tensorrt import builder
from dsa_edge.doctor import parts


def test_the_router_and_the_sampler_pass(machine):
    assert [finding.status for finding in parts.check_repeats(machine.bundle.path, 0)] == ["ok"]


def test_an_engine_is_checked_and_timed_and_not_saved(machine, monkeypatch):
    monkeypatch.setattr(builder, "build_engine", lambda *_: (b"an engine", {"Head": 1}))
    verified = []  # test_verify.py runs the real check, which takes the emulator some seconds
    monkeypatch.setattr(parts, "verify_engine", lambda _, engine, *__: verified.append(engine) or ("verified", ""))
    for name in ("USUAL_PROMPT", "STEPS", "REPEATS"):
        monkeypatch.setattr(parts, name, 1)
    files = sorted(machine.bundle.path.iterdir())
    built, checked, timed = parts.check_engine(machine.bundle.path, 0)
    assert built.figures["plugins"] == {"Head": 1} and (checked.status, verified) == ("ok", [b"an engine"])
    assert timed.figures["tokens_per_s"]["measured"] > 0 and sorted(machine.bundle.path.iterdir()) == files
