"""Responses that go on from an earlier one, over HTTP and over a WebSocket."""

import json
from unittest import mock

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from dsa_edge.bundle.store import open_bundle
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.serve.protocol.responses import MAX_STORED_BYTES, ResponseStore, StoredResponse
from tests.support.jetson import eventually
from tests.support.released import BUNDLE_1
from tests.support.scripted import FORMS, rewritten, scripted_daemon
from tests.support.serving import serving

EVENT = TypeAdapter(ResponseStreamEvent)
CALL = '<think>Hm</think><tool_call>\n{"name": "halt", "arguments": {}}\n</tool_call>'
TOOLS = [{"type": "function", "name": "halt"}]
ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


@pytest.fixture(scope="module")
def daemon():
    with scripted_daemon(rewritten(open_bundle(BUNDLE_1), FORMS["tagged"])) as served:
        yield served


def opened(served, path="/v1/responses", **options):
    return connect(served.url.replace("http", "ws") + path, proxy=None, **options)


def create(socket, **body):
    socket.send(json.dumps({"type": "response.create", **body}))


def events(socket):
    found = [json.loads(socket.recv(60))]
    while found[-1]["type"] not in ENDS:
        found.append(json.loads(socket.recv(60)))
    return found


def test_going_on_from_a_response_gives_the_prompt_that_its_whole_history_does(daemon):
    def respond(wants, **body):
        daemon.backend.wants = wants
        return daemon.http.post("/v1/responses", json={"tools": TOOLS, **body}).raise_for_status().json()

    first = respond(CALL, input="Stop", instructions="Not kept.")
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Halted"}
    second = respond("Done.", input=[result], previous_response_id=first["id"])
    third = respond("Yes.", input="Sure?", previous_response_id=second["id"])
    continued = daemon.backend.prompt
    questions = [{"role": "user", "content": text} for text in ("Stop", "Sure?")]
    respond("Yes.", input=[questions[0], *first["output"], result, *second["output"], questions[1]])
    assert continued == daemon.backend.prompt and "Halted" in continued and "Not kept" not in continued
    assert (third["previous_response_id"], third["store"]) == (second["id"], True)


def test_a_response_that_was_not_to_be_stored_is_not_found(daemon):
    unstored = daemon.http.post("/v1/responses", json={"input": "Hi", "store": False}).json()
    reply = daemon.http.post("/v1/responses", json={"input": "Hi", "previous_response_id": unstored["id"]})
    assert (unstored["store"], reply.status_code) == (False, 400)
    assert reply.json()["error"]["code"] == "previous_response_not_found"


def test_the_store_forgets_the_least_recently_used_and_never_gives_half_a_history():
    store, third = ResponseStore(), b"x" * (MAX_STORED_BYTES // 3)
    store.put("a", StoredResponse(None, b"1", b"2"))
    store.put("b", StoredResponse("a", b"3", b"4"))
    store.put("stranger", StoredResponse(None, third))
    store.put("c", StoredResponse("stranger", b"5"))
    assert store.history("b") == [b"1", b"2", b"3", b"4"]
    store.put("large", StoredResponse(None, third, third))
    assert (store.history("b"), store.history("c")) == ([b"1", b"2", b"3", b"4"], None)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1?model=m"])
def test_a_socket_answers_its_messages_in_order_and_outlives_a_refusal_and_a_failure(daemon, path):
    daemon.backend.wants = "Hi"
    with opened(daemon, path) as socket:
        create(socket, input="One")
        create(socket, input="Two", top_k="many")
        first, [refusal] = events(socket), events(socket)
        with mock.patch.object(OutputProcessor, "read", side_effect=KeyError):
            create(socket, input="Three")
            failed = events(socket)
        create(socket, input="Four", previous_response_id=first[-1]["response"]["id"])
        last = events(socket)
    assert EVENT.validate_python(first[-1]).response.output_text == "Hi"
    assert (refusal["status"], refusal["error"]["param"]) == (400, "top_k")
    assert (failed[-1]["type"], last[0]["type"]) == ("response.failed", "response.created")
    assert [word for word in ("One", "Two", "Three", "Four") if word in daemon.backend.prompt] == ["One", "Four"]


def test_openais_client_warms_up_and_goes_on_without_storing_until_its_socket_closes(daemon):
    def respond(**body):
        connection.response.create(store=False, **body)
        return next(event for event in connection if event.type in ENDS).response

    daemon.backend.wants = "Hi"
    with daemon.openai.responses.connect(websocket_connection_options={"proxy": None}) as connection:
        warm = respond(input="One", generate=False)
        first = respond(input=[], previous_response_id=warm.id)
        second = respond(input="Two", previous_response_id=first.id)
    assert (warm.status, warm.output, first.output_text) == ("completed", [], "Hi")
    assert first.usage.input_tokens_details.cached_tokens >= warm.usage.input_tokens - 1
    assert all(word in daemon.backend.prompt for word in ("One", "Hi", "Two"))
    body = {"input": "Three", "previous_response_id": second.id, "store": False}
    eventually(lambda: daemon.http.post("/v1/responses", json=body).status_code == 400)


def test_prewarming_writes_nothing_and_an_empty_request_is_refused(daemon):
    warm = daemon.openai.responses.create(input="One", prompt_cache_options={"prewarm": True})
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    assert daemon.http.post("/v1/responses", json={"input": []}).json()["error"]["param"] == "input"


def test_a_socket_meets_the_guard_and_frees_the_model_when_it_closes():
    key = {"additional_headers": {"Authorization": "Bearer k"}}
    with serving(open_bundle(BUNDLE_1), api_key="k") as served:
        for status, options in [(401, {}), (403, {"origin": "http://a.test", **key}), (404, {"path": "/", **key})]:
            with pytest.raises(InvalidStatus, match=str(status)):
                opened(served, **options)
        with served.stepping("decode") as (_, calls), opened(served, **key) as socket:
            create(socket, input="Hi", ignore_eos=True)
            eventually(lambda: calls)
            [job] = served.manager.requests
            socket.close()
            eventually(lambda: job.cancelled)
        with opened(served, **key) as socket:
            create(socket, input="a" * (1 << 20))
            assert events(socket)[0]["status"] == 413


def test_a_drain_lets_a_sockets_answer_finish_and_then_closes_it():
    with serving(open_bundle(BUNDLE_1), drain_s=60) as served, opened(served) as busy, opened(served) as idle:
        with served.stepping("decode") as (_, calls):
            create(busy, input="Hi", ignore_eos=True, max_output_tokens=4)
            eventually(lambda: calls)
            served.daemon.drain()
            with pytest.raises(ConnectionClosed, match="1012"):
                idle.recv(60)
        assert events(busy)[-1]["response"]["usage"]["output_tokens"] == 4
        with pytest.raises(ConnectionClosed, match="1012"):
            busy.recv(60)
