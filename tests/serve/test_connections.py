"""Connections that are held and not used, and the log."""

import errno
import json
import logging
import os
import re
import resource
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from dsa_edge.serve.frontend import connections, middleware, streaming
from dsa_edge.serve.monitoring import log
from tests.support.jetson import eventually
from tests.support.serving import CHAT, daemon_process, hello, serving

POST = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
GET = b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n"


def connect(address, data=b""):
    client = socket.create_connection(address, timeout=30)
    client.sendall(data)
    return client


def read_to_the_end(client):
    data = b""
    with client, suppress(ConnectionResetError):
        while part := client.recv(1 << 16):
            data += part
    return data


def lines(caplog, count):
    """A line is written just after its reply."""
    eventually(lambda: sum(record.name == log.__name__ for record in caplog.records) >= count)
    return [record.getMessage() for record in caplog.records if record.name == log.__name__]


@pytest.mark.parametrize(
    ("sent", "got"),
    [
        (b"", b""),
        (POST, b""),
        (GET + b"GET /", b"HTTP/1.1 200"),
        (POST + b"Content-Length: 9999999\r\n\r\n{", b"HTTP/1.1 413"),
        (POST + b"X: " + b"x" * 50_000, b"HTTP/1.1 400"),
    ],
    ids=["nothing", "half a header", "half a second header", "a refused body", "an endless header"],
)
def test_a_connection_that_brings_no_request_is_closed(served, monkeypatch, sent, got):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 0.2)
    assert read_to_the_end(connect(served.address, sent))[:12] == got


def test_an_answer_may_take_longer_than_the_headers_may(served, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 0.2)
    with served.stepping("prefill") as (_, calls):
        client = served.send(hello())
        eventually(lambda: calls)
        read_to_the_end(connect(served.address))
    assert client.getresponse().status == 200
    client.close()


def test_a_connection_that_reads_no_reply_is_closed(served, monkeypatch, caplog):
    monkeypatch.setattr(streaming, "SEND_TIMEOUT_S", 0.2)
    with connect(served.address, GET * 900):
        assert eventually(lambda: "did not read its reply" in caplog.text)


def test_connections_have_keepalive(served):
    with connect(served.address, GET) as client:
        client.recv(1)
        [ours] = [c for c in psutil.Process().net_connections() if c.raddr == client.getsockname()]
        with socket.socket(fileno=os.dup(ours.fd)) as accepted:
            assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 15


def test_at_the_cap_the_idle_give_way_and_the_busy_do_not(bundle, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 600)
    with serving(bundle, queue=1) as served:
        with served.stepping("prefill") as (_, calls):
            busy = served.send(hello())
            eventually(lambda: calls)
            idle = [connect(served.address, sent) for sent in [b"", POST, POST + b"Content-Length: 9\r\n\r\n{"] * 3]
            assert served.http.get("/health").status_code == 200
            assert [read_to_the_end(client) for client in idle[:6]] == [b""] * 6
        assert busy.getresponse().status == 200
        for client in [busy, *idle]:
            client.close()


def test_it_serves_on_when_its_descriptors_run_out(bundle):
    """The limit falls after the start, so the cap cannot have allowed for it."""
    with daemon_process(bundle) as (process, client), ExitStack() as held:
        assert client.post(CHAT, json=hello(), headers={"Connection": "close"}).status_code == 200
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (40, 40))
        for _ in range(300):
            held.enter_context(connect(("127.0.0.1", client.base_url.port)))
        assert client.post(CHAT, json=hello()).status_code == 200
        process.terminate()
        logged = process.stderr.read()
    assert os.strerror(errno.EMFILE) in logged and "left out" in logged and len(logged) < 30_000


def test_large_bodies_that_arrive_together_are_bounded(served, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_HELD_BYTES", 100_000)
    with connect(served.address, POST + b"Content-Length: 999999\r\n\r\n" + b" " * 90_000):
        assert served.post().status_code == 200  # by which time that body is held, and cannot be the one refused
        assert eventually(lambda: served.post(user="x" * 90_000).status_code == 429)
        assert served.post().status_code == 200
    assert eventually(lambda: served.post(user="x" * 90_000).status_code == 200)


def test_each_request_has_one_line_with_its_figures(bundle, tmp_path, caplog):
    (tmp_path / "r.yaml").write_text("rules:\n- name: every one\n")
    with caplog.at_level(logging.INFO), serving(bundle, policy=str(tmp_path / "r.yaml")) as served:
        served.http.get("/health")
        with served.stepping("prefill") as (_, calls):
            left = served.send(hello())
            eventually(lambda: calls)
            waiting = served.send(hello(logit_bias={"257": -100}))
            eventually(lambda: served.manager.waiting)
            left.close()
            lines(caplog, 1)
        answer = json.load(waiting.getresponse())
        waiting.close()
        first, second = lines(caplog, 2)
    usage, ours = answer["usage"], answer["dsa_edge"]
    assert "status=499" in first and first.endswith("error=client_left") and ours["queue_s"] > 0
    assert re.fullmatch(
        rf"\d{{4}}-\d\d-\d\dT\S+ POST {CHAT} client=127.0.0.1 status=200 time_s=\S+ "
        rf"prompt_tokens={usage['prompt_tokens']} cached_tokens=\d+ completion_tokens=12 "
        rf'queue_s={ours["queue_s"]:.3f} first_token_s={ours["first_token_s"]:.3f} rule="every one" '
        rf"rate=0.620 activation_rate={ours['activation_rate']:.3f} bits_per_weight={ours['bits_per_weight']:.3f}",
        second,
    )


def test_every_error_is_logged_and_nothing_that_a_client_wrote(served, caplog):
    schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": "secret"}}}
    cases = [
        (lambda: served.post(n="secret"), "status=400 .* error=bad_request param=n$"),
        (lambda: served.post(secret=1), "status=400 .* error=unsupported_parameter$"),
        (lambda: served.post(profile="secret"), "status=400 .* param=profile$"),
        (lambda: served.post(response_format=schema), "error=invalid_schema param=response_format$"),
        (lambda: served.post(headers={"Origin": "secret", "X-Forwarded-For": "secret"}), "error=forbidden$"),
        (lambda: served.http.request("SECRET", "/secret%0A?secret"), " other other .*status=404"),
        (lambda: read_to_the_end(connect(served.address, b"secret\r\n\r\n")), "not HTTP"),
    ]
    for count, (ask, expected) in enumerate(cases, 1):
        ask()
        assert re.search(expected, line := lines(caplog, count)[-1]) and "secret" not in line.lower()


def test_a_flood_of_one_kind_is_counted_and_hides_no_other(caplog):
    limited = log.RequestLog()
    for _ in range(5000):
        limited.write("status 404", "absent")
    limited.write("status 500", "broken")
    limited.summarize(at_once=True)
    *flood, other, summary = caplog.messages
    assert 100 <= len(flood) < 110 and other.endswith("broken") and f"{5000 - len(flood)} of status 404" in summary
