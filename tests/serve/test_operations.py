"""The queue, clients that leave, faults, signals, and who may ask."""

import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.dvfs.policy import POLICIES
from dsa_edge.serve import daemon, model_manager
from dsa_edge.serve.frontend import middleware
from tests.support.hostile import shaped
from tests.support.jetson import eventually
from tests.support.serving import CHAT, daemon_process, hello, serving

ENDLESS = {"max_tokens": 600, "logit_bias": {"257": -100}}  # the bias takes it through `decode`


def metrics(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return {(s.name.removeprefix("dsa_edge_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_it_is_alive_before_it_is_ready(bundle, monkeypatch):
    loaded, real = threading.Event(), daemon.start
    monkeypatch.setattr(daemon, "start", lambda *given, **named: loaded.wait() and real(*given, **named))
    with serving(bundle, ready=False) as served:
        early = served.http.get("/health"), served.http.get("/health/live"), served.post()
        loaded.set()
        assert [response.status_code for response in early] == [503, 200, 503]
        assert early[0].json() == {"alive": True, "ready": False}
        assert eventually(lambda: served.http.get("/health").status_code == 200)


def test_a_full_queue_answers_429_while_health_answers(bundle):
    with serving(bundle, queue=2) as served, ThreadPoolExecutor(3) as pool:
        with served.stepping("prefill") as (_, calls):
            admitted = [pool.submit(served.post) for _ in range(3)]
            eventually(lambda: calls and served.manager.waiting == 2)
            refused = served.post()
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
            assert int(refused.headers["Retry-After"]) >= 1 and served.http.get("/health").status_code == 200
            assert metrics(served)["queue_requests",] == 2
        assert [future.result().status_code for future in admitted] == [200] * 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_a_client_that_leaves_frees_the_model_within_one_step(served, method, stream):
    with served.stepping(method) as (steps, calls):
        client = served.send(hello(f"{method} {stream} " * 20, stream=stream, **ENDLESS))
        eventually(lambda: calls)
        waiting = served.send(hello())
        eventually(lambda: served.manager.waiting)
        waiting.close()
        client.close()
        eventually(lambda: served.manager.current.cancelled and not served.manager.waiting)
        steps.release()
        eventually(lambda: served.manager.current is None)
        assert len(calls) == 1


def test_a_client_that_stops_reading_cannot_hold_the_model(served):
    idle = served.send(hello(stream=True, logprobs=True, top_logprobs=20, **ENDLESS))
    idle.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    eventually(lambda: served.manager.current)
    assert served.post().status_code == 200
    idle.close()


def test_a_body_that_never_comes_is_given_up(served, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_TIMEOUT_S", 0.05)
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as client:
        client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n")
        client.sendall(b"Content-Length: 9\r\n\r\n{")
        assert client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"response_format": {"type": "json_object"}}])
def test_logits_that_are_not_finite_fail_the_request_and_end_the_server(bundle, options):
    with serving(bundle) as served:
        served.manager.model.backend._run_head = lambda *_: (np.where(np.arange(259) == 5, np.nan, 0)[None], [1])
        response = served.post(**options)
        assert response.status_code == (200 if "stream" in options else 500) and '"server_error"' in response.text
        assert eventually(lambda: not served.manager.thread.is_alive())
    assert "not finite" in str(served.manager.fault)


def test_a_fault_exits_non_zero(bundle, command, monkeypatch):
    def broken(*_, **__):
        raise DsaEdgeError("cuLaunchKernel failed.")

    monkeypatch.setattr(daemon, "start", broken)
    monkeypatch.setattr(daemon.Daemon, "take_signals", lambda _: None)
    result = command("serve", bundle.path, "--port", 0)
    assert result.exit_code == 1 and "cuLaunchKernel failed" in result.stderr


def test_the_watchdog_is_fed_by_progress_alone(bundle, systemd, monkeypatch):
    monkeypatch.setattr(model_manager, "_IDLE_BEAT_S", 0.15)
    with serving(bundle) as served, served.stepping("decode") as (steps, calls):
        eventually(lambda: "READY=1" in systemd())
        eventually(lambda: "WATCHDOG=1" in systemd())
        client = served.send(hello(**ENDLESS))
        eventually(lambda: calls)
        threading.Event().wait(0.4)  # more than a beat of rest
        assert len(systemd()) <= 3
        threading.Event().wait(0.4)
        assert systemd() == []
        steps.release()
        assert eventually(systemd) == ["WATCHDOG=1"]
        client.close()


def test_sigterm_drains_and_restores_the_board_and_no_prompt_is_logged(bundle, board, systemd, tmp_path):
    """systemd signals every process of the service, and the answer's grammar is in a worker."""
    options, long = ["--power", "activation", "--power-log", tmp_path / "p.csv"], {"type": "string", "minLength": 999}
    with daemon_process(bundle, *options, start_new_session=True) as (process, client):
        assert client.post(CHAT, json=hello("my secret", n="my secret")).status_code == 400
        with client.stream("POST", CHAT, json=hello("my secret", stream=True, **ENDLESS, **shaped(long))) as response:
            os.killpg(process.pid, signal.SIGTERM)
            assert '"finish_reason":"length"' in response.read().decode()
        assert process.wait(60) == 0
        log = process.stderr.read()
    assert "status=200" in log and "secret" not in log + (tmp_path / "p.csv").read_text()
    assert board.state == ("MAXN", (306, 1300.5)) and "MHz" in (tmp_path / "p.csv").read_text()


def test_what_outlasts_the_drain_gets_503(bundle):
    with serving(bundle) as served, ThreadPoolExecutor(2) as pool:
        with served.stepping("decode"):
            late = [pool.submit(served.post, **ENDLESS) for _ in range(2)]
            eventually(lambda: served.manager.current and served.manager.waiting)
            served.daemon.drain()
            eventually(lambda: not served.manager.ready)
        assert [future.result().status_code for future in late] == [503, 503]


def test_under_a_cap_the_clock_and_the_rate_move_and_at_rest_the_limits_are_as_found(bundle, board):
    power = PowerSettings.of("cap:target_tokens_per_s=1e9,rate_floor=0.5,idle_s=0.3", None, False)
    with serving(bundle, power=power) as served, board.drawing(lambda: bool(served.manager.current)):

        def ours():
            return served.post(temperature=1, seed=0, **ENDLESS).json()["dsa_edge"]

        assert board.limits == (306, 1300.5)
        eventually(lambda: ours()["activation_rate"] < 0.65 and 306 < board.limits[1] < 816)
        eventually(lambda: board.limits == (306, 1300.5))
        found = metrics(served)
    assert (
        found["gpu_clock_mhz",] == 1300.5
        and 11 < found["power_watts",] < 27
        and 44 < found["temperature_celsius",] < 46
    )
    assert found["joules_per_token",] > 0 and found["activation_rate",] < 0.65


def test_metrics_count_what_was_served(bundle, board):
    with serving(bundle) as served:
        assert math.isnan(metrics(served)["tokens_per_second",])
        answer, _ = served.post(logit_bias={"257": -100}).json(), served.post(n=2)
        found = metrics(served)
    assert found["requests_total", "200"] == found["requests_total", "400"] == 1
    assert (found["tokens_total", "completion"], found["time_to_first_token_seconds_count",]) == (12, 1)
    assert found["tokens_per_second",] == answer["dsa_edge"]["tokens_per_s"]
    assert found["joules_total",] == answer["dsa_edge"]["joules"] > 0


def test_another_address_needs_a_key(bundle, command):
    assert "Give --api-key, or --no-api-key" in command("serve", bundle.path, "--host", "0.0.0.0").stderr
    assert "key is empty" in command("serve", bundle.path, "--api-key", " ").stderr


def test_a_port_in_use_is_named(served, bundle, command):
    assert (
        "Choose another --host or --port" in command("serve", bundle.path, "--port", httpx.URL(served.url).port).stderr
    )


def test_a_key_guards_all_but_health_and_the_page(bundle):
    with serving(bundle, api_key="sesame") as served:
        keys = [None, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer sesame"}]
        assert [served.post(headers=key).status_code for key in keys] == [401, 401, 200]
        paths = "/metrics", "/status", "/v1/models", "/health", "/"
        assert [served.http.get(path).status_code for path in paths] == [401, 401, 401, 200, 200]


def test_a_page_of_another_origin_cannot_drive_it(served):
    cases = [
        ({"Origin": served.url}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://other.example", "Host": "other.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]
    assert [(headers, served.post(headers=headers).status_code) for headers, _ in cases] == cases


def test_the_unit_waits_for_nvpmodel_and_restores_the_clocks(tmp_path):
    """github.com/anduril/jetpack-nixos/pull/202"""
    unit = ConfigParser(strict=False, interpolation=None)
    unit.read(POLICIES / "dsa-edge.service")
    assert "nvpmodel.service" in unit["Unit"]["After"].split() and unit["Service"]["ExecStopPost"].endswith("restore")
    assert int(unit["Service"]["TimeoutStopSec"]) > daemon.ServerSettings().drain_s
    if shutil.which("systemd-analyze"):
        text = (POLICIES / "dsa-edge.service").read_text().replace("/opt/dsa-edge/venv", sys.prefix)
        (tmp_path / "dsa-edge.service").write_text(text)
        words = ["systemd-analyze", "verify", os.fspath(tmp_path / "dsa-edge.service")]
        assert "dsa-edge.service" not in subprocess.run(words, capture_output=True, text=True).stderr
