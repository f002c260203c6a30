"""A request's faults stay with that request."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from dsa_edge.bundle.store import TextAssets
from dsa_edge.runtime.drift import Drift
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve import intake, model_manager
from dsa_edge.serve.frontend.replies import ChatReply
from dsa_edge.serve.monitoring import health
from dsa_edge.serve.monitoring.metrics import Metrics
from dsa_edge.serve.request_policy import selection
from dsa_edge.serve.workers.pool import WorkerPool
from tests.support import hostile
from tests.support.hostile import as_tool, shaped
from tests.support.jetson import eventually
from tests.support.serving import CHAT, daemon_process, hello, serving
from tests.support.tiny import TEMPLATE

LOOPS = "{% for _ in range(n or 0) %}{% for _ in range(n) %}{% endfor %}{% endfor %}{{ 'x' * (width or 0) }}"
ESCAPE = "{{ messages.__class__.__mro__[1].__subclasses__() if escape }}"


class Panic(BaseException):
    """As a Rust library raises."""


def failing(*_):
    raise Panic("my secret")


@pytest.fixture(scope="module")
def looping(bundle):
    return replace(bundle, text=TextAssets(bundle.text.tokenizer, LOOPS + ESCAPE + TEMPLATE))


@pytest.fixture(scope="module")
def impatient(looping):
    with serving(looping, prepare_s=1) as running:
        yield running


@pytest.fixture(scope="module")
def mute(bundle, tmp_path_factory):
    """Its template shows no text, so the context bounds neither the tools nor what the policy reads."""
    path = tmp_path_factory.mktemp("policy") / "r.yaml"
    path.write_text("rules:\n- name: a\n  when: {patterns: a}\n")
    longer = bundle.manifest.architecture.with_options(max_context=32_768)
    manifest = bundle.manifest.model_copy(update={"architecture": longer})
    bundle = replace(bundle, manifest=manifest, text=TextAssets(bundle.text.tokenizer, "Hello"))
    with serving(bundle, policy=str(path), context=32_768, prepare_s=1) as running:
        yield running


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def busy_workers(served):
    """Those that have computed for longer than any honest request here does."""
    leased = list(served.daemon._intake.pool._leased)
    return [psutil.Process(worker.pid) for worker in leased if worker._running_s() > 0.05]


@pytest.mark.parametrize("name", hostile.SCHEMAS)
def test_a_hostile_schema_is_refused_before_it_reaches_the_model(impatient, name):
    error = refusal(impatient.post(stream=True, **shaped(hostile.SCHEMAS[name])))
    assert error["param"] == "response_format" and "NoExtension" not in error["message"]
    assert impatient.post(**shaped({"type": "boolean"})).status_code == 200


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_so_is_a_hostile_tool(mute, choice):
    error = refusal(mute.post(**as_tool(hostile.chain(50, 38), choice)))
    assert (error["param"], error["code"]) == ("tools", "crash")


@pytest.mark.parametrize(("name", "param"), list(zip(hostile.BODIES, ["logit_bias", "0", "messages"], strict=True)))
def test_a_huge_body_is_refused_by_its_cause(impatient, name, param):
    body = json.dumps(hello() | hostile.BODIES[name], separators=(",", ":"))
    response = impatient.http.post(CHAT, content=body, headers={"Content-Type": "application/json"})
    assert refusal(response)["param"] == param


def test_a_grammar_that_fails_some_tokens_in_fails_its_answer_alone(impatient):
    *_, last, done, _ = impatient.post(stream=True, **shaped(hostile.LATE)).text.split("\n\n")
    assert "cannot be enforced" in last and done == "data: [DONE]"
    assert impatient.post().status_code == 200


@pytest.mark.parametrize(("variables", "code"), [({"n": 99_999}, "time_limit"), ({"width": 10**9}, "memory_limit")])
def test_a_template_that_its_variables_drive_is_bounded(impatient, variables, code):
    assert refusal(impatient.post(chat_template_kwargs=variables))["code"] == code


def test_a_template_cannot_leave_its_sandbox(impatient):
    assert "unsafe" in refusal(impatient.post(chat_template_kwargs={"escape": True}))["message"]


def test_a_bystander_passes_hostile_requests_whose_work_ends_when_their_clients_leave(looping):
    with serving(looping, prepare_s=600) as served:
        clients = [served.send(hello(chat_template_kwargs={"n": 99_999})) for _ in range(4)]
        workers = eventually(lambda: len(found := busy_workers(served)) == 4 and found)
        assert served.post().status_code == served.http.get("/health").status_code == 200
        assert eventually(lambda: all(worker.nice() == min(os.nice(0) + 5, 19) for worker in workers))
        for client in clients:
            client.close()
        assert eventually(lambda: not any(worker.is_running() for worker in workers))


def test_the_policys_matching_is_bounded(mute):
    """To normalize these combining marks takes quadratic time."""
    assert refusal(mute.post("\u0301" * 80_000 + "\u0316" * 80_000))["code"] == "time_limit"
    assert mute.post("a").json()["dsa_edge"]["rule"] == "a"


@pytest.mark.parametrize(
    ("owner", "method", "stream"),
    [
        (OutputProcessor, "read", False),
        (OutputProcessor, "finish", True),
        (LogitsProcessor, "_shaped", False),
        (Drift, "observe", False),
        (selection.SparsitySelector, "select", False),
        (ChatReply, "whole", False),
    ],
)
def test_a_defect_in_one_requests_code_is_a_500_and_the_daemon_goes_on(
    served, monkeypatch, caplog, owner, method, stream
):
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, failing)
        response = served.post(stream=stream, logit_bias={"257": -100})
        eventually(lambda: "status=500" in caplog.text)
    assert response.status_code == (200 if stream else 500) and '"internal_error"' in response.text
    assert "Panic" in caplog.text and "secret" not in caplog.text + response.text
    assert served.post().status_code == 200


def test_a_defect_in_the_metrics_loses_no_answer(bundle, monkeypatch, caplog):
    monkeypatch.setattr(Metrics, "observe", lambda *_: 1 / 0)
    with serving(bundle) as served:
        assert [served.post().status_code for _ in range(2)] == [200, 200]
    assert "ZeroDivisionError" in caplog.text


def test_a_reload_that_fails_in_any_way_is_logged(served, monkeypatch, caplog):
    monkeypatch.setattr(selection, "read_profiles", failing)
    assert served.daemon.reload().result(60) is False and "Not reloaded: Panic" in caplog.text
    assert served.post().status_code == 200


@pytest.mark.parametrize("thread", ["engine", "intake"])
def test_a_stuck_thread_fails_health_and_starves_the_watchdog(bundle, systemd, monkeypatch, caplog, thread):
    monkeypatch.setattr(health, f"{thread.upper()}_STALL_S", 0.3 if thread == "engine" else 0)
    monkeypatch.setattr(model_manager, "_IDLE_BEAT_S", 0.02)
    stuck = threading.Event()
    free, (owner, method) = (
        threading.Event(),
        (OutputProcessor, "read") if thread == "engine" else (Prompts, "make_request"),
    )
    real = getattr(owner, method)
    monkeypatch.setattr(
        owner, method, lambda *arguments, **more: (stuck.set(), free.wait(), real(*arguments, **more))[-1]
    )
    with serving(bundle, prepare_s=0.7) as served, ThreadPoolExecutor(1) as pool:
        try:
            answer = pool.submit(served.post)
            eventually(lambda: stuck.is_set() and served.daemon._stalled == [thread])
            eventually(lambda: f"Stuck: the {thread}" in caplog.text and served.http.get("/health").is_error)
            found, _ = served.http.get("/health"), systemd()
            free.wait(0.3)  # several beats of rest, and ticks of the supervisor
            assert (found.status_code, found.json()["stalled"], systemd()) == (503, [thread], [])
        finally:
            free.set()
        assert answer.result().status_code == 200 and eventually(systemd)
        assert eventually(lambda: served.http.get("/health").status_code == 200)


def test_without_workers_it_is_not_healthy_and_says_why(bundle, monkeypatch, caplog):
    monkeypatch.setattr(health, "INTAKE_STALL_S", 0)
    monkeypatch.setattr(intake, "_PROBE_S", 0)
    with serving(bundle) as served, caplog.at_level(logging.ERROR):
        broken = WorkerPool(dict)
        broken.close()
        with monkeypatch.context() as patch:
            patch.setattr(served.daemon._intake, "pool", broken)
            assert eventually(lambda: served.http.get("/health").status_code == 503)
            assert served.post().status_code == 503 and "No worker process" in caplog.text
        assert eventually(lambda: served.http.get("/health").status_code == 200)


def test_sigterm_ends_it_and_its_workers_amid_hostile_work_with_its_log_unread(bundle):
    with daemon_process(bundle, "--drain", "0", "--prepare-timeout", "20", pipesize=4096) as (process, client):
        assert {client.get("/absent").status_code for _ in range(100)} == {404}  # which fills the pipe
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(client.post, CHAT, json=hello(**shaped(hostile.multiples(*hostile.PRIMES))))
            daemon = psutil.Process(process.pid)
            eventually(lambda: any(w.cpu_times().user > 0.1 for w in daemon.children()[0].children()))
            children = daemon.children(recursive=True)
            os.kill(process.pid, signal.SIGTERM)
            assert answer.result().status_code == 503 and process.wait(60) == 0
    assert eventually(lambda: not any(one.is_running() and one.status() != "zombie" for one in children))


def test_if_the_drain_never_ends_an_alarm_ends_the_process(bundle):
    program = """if True:
        import signal, sys, time
        from dsa_edge.bundle.store import open_bundle
        from dsa_edge.serve import daemon
        daemon._LAST_RESORT_S = 1
        daemon.Daemon(open_bundle(sys.argv[1]), daemon.ServerSettings(port=0, drain_s=0)).take_signals()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)"""
    assert subprocess.run([sys.executable, "-c", program, bundle.path]).returncode == -signal.SIGALRM
