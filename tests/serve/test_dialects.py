"""The parameters that clients of OpenAI, llama.cpp and vLLM send, and the types that they expect back."""

import json
from unittest import mock

import numpy as np
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from dsa_edge.bundle.store import open_bundle
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import SamplingOptions
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.serve.protocol.requests import ChatRequest
from tests.support.released import BUNDLE_1
from tests.support.scripted import FORMS, rewritten, scripted_daemon, tokenizer_of

EVENT = TypeAdapter(ResponseStreamEvent)
CALL = '<tool_call>\n{"name": "halt", "arguments": {}}\n</tool_call>'
CHOSEN = {"type": "function", "name": "halt"}
HALT = CHOSEN | {"parameters": None, "strict": None, "defer_loading": False}
ANSWER = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}


@pytest.fixture(scope="module")
def daemon():
    with scripted_daemon(rewritten(open_bundle(BUNDLE_1), FORMS["tagged"])) as served:
        yield served


def said(daemon, text, otherwise="", **options):
    """The text of the answer, its count of tokens, and why it ended. A token is a byte."""
    daemon.backend.wants, daemon.backend.otherwise = text, otherwise
    reply = daemon.post(**{"max_tokens": None} | options).json()
    [choice] = reply["choices"]
    return choice["message"]["content"], reply["usage"]["completion_tokens"], choice["finish_reason"]


def token(text):
    return tokenizer_of().token_to_id(text)


def test_the_limits_on_length_are_llama_cpps(daemon):
    text = "abcdefghij" * 2
    assert said(daemon, text, max_tokens=-1) == said(daemon, text, n_predict=-1, max_tokens=2) == (text, 20, "stop")
    assert said(daemon, text, n_predict=3, max_tokens=9) == ("abc", 3, "length")
    assert said(daemon, text, n_predict=0) == ("", 0, "length")
    daemon.backend.wants = text
    replies = [daemon.http.post("/v1/completions", json={"prompt": "a", "max_tokens": n}) for n in (None, -1)]
    assert [reply.json()["choices"][0]["text"] for reply in replies] == [text[:16], text]


def test_cache_prompt_says_whether_a_cached_prompt_is_reused(daemon):
    usages = [daemon.post(cache_prompt=reuse).json()["usage"] for reuse in (True, True, False)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:]] == [
        usages[0]["prompt_tokens"] - 1,
        0,
    ]


@pytest.mark.parametrize(
    "form",
    [
        {"json_schema": ANSWER},
        {"response_format": {"type": "json_object", "schema": ANSWER}},
        {"guided_json": ANSWER},
        {"structured_outputs": {"json": ANSWER}},
    ],
)
@pytest.mark.parametrize("length", [{}, {"ignore_eos": True}, {"min_tokens": 500}])
def test_another_servers_schema_is_enforced_and_its_end_is_the_answers(daemon, form, length):
    text, _, reason = said(daemon, "No", **form, **length)
    assert (json.loads(text), reason) == ({"ok": 1}, "stop")


def test_repeat_penalty_looks_at_the_latest_64_tokens_and_repetition_penalty_at_all():
    def chosen(distance, **options):
        request = ChatRequest.model_validate({"messages": [{"role": "user"}], **options})
        return LogitsProcessor(request, [0] + [2] * (distance - 1), 3, None)(np.array([3, 2, 0], np.float32))

    assert [chosen(distance, repeat_penalty=2) for distance in (64, 65)] == [1, 0]
    assert [chosen(65, repeat_penalty=2, repeat_last_n=count) for count in (-1, 0, 65)] == [1, 0, 1]
    assert chosen(65, repetition_penalty=2) == 1


def test_the_ends_of_an_answer_are_vllms(daemon):
    assert said(daemon, "ab;cd", stop_token_ids=[token(";")]) == ("ab", 2, "stop")
    assert said(daemon, "ab<|e|>cd", ignore_eos=True, max_tokens=7) == ("abcd", 7, "length")
    assert said(daemon, "ab<|e|>c;d", ignore_eos=True, stop_token_ids=[token(";")]) == ("abc", 4, "stop")
    assert said(daemon, "ab", min_tokens=6)[1:] == (6, "stop")
    assert said(daemon, "a;b;c", min_tokens=2, stop=";") == ("a;b", 4, "stop")


@pytest.mark.parametrize("stop", [{"stop": ["<|e|>", "<|s|>"]}, {"stop_token_ids": [token("<|e|>"), token("<|s|>")]}])
def test_a_special_token_may_be_a_stop_beside_a_schema_and_never_cuts_it(daemon, stop):
    text = '{"a": "<|\0s|>"}'
    answer = said(daemon, f"<think>Hm<|s|></think>{text}", json_schema={"type": "object"}, **stop)
    assert answer[::2] == (text.replace("\0", ""), "stop")


def test_a_stop_token_does_not_cut_a_call(daemon):
    tools = [{"type": "function", "function": {"name": "halt"}}]
    assert said(daemon, CALL, tools=tools, stop_token_ids=[token("}")])[2] == "tool_calls"


@pytest.mark.parametrize(("arguments", "shown"), [({"to": "é"}, '"arguments": {"to": "'), (None, '"arguments": {}')])
def test_an_earlier_call_may_have_parsed_arguments_or_none(daemon, arguments, shown):
    function = {"name": "halt", "arguments": arguments}
    daemon.post(messages=[{"role": "assistant", "tool_calls": [{"function": function}]}]).raise_for_status()
    in_chat = daemon.backend.prompt
    daemon.http.post("/v1/responses", json={"input": [{"type": "function_call", **function}]}).raise_for_status()
    assert shown in in_chat and in_chat == daemon.backend.prompt


def test_min_tokens_holds_back_every_stop_token_until_it_is_reached():
    processor = LogitsProcessor(SamplingOptions(min_tokens=2, stop_token_ids=[1]), [2], 3, None, [0])
    assert [processor(np.array([3, 2, 1], np.float32)) for _ in range(3)] == [2, 2, 0]
    assert not processor.needs_logits


def test_a_parameter_that_we_lack_is_taken_where_it_does_nothing(daemon):
    idle = {"typical_p": 1.0, "mirostat": 0, "id_slot": -1, "skip_special_tokens": True, "verbosity": "low"}
    idle |= {"mirostat_tau": 5, "dry_base": 1.75, "bad_words": []}
    assert said(daemon, "ab", **idle) == ("ab", 2, "stop")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"stop_token_ids": [1], "json_schema": ANSWER}, "stop_token_ids"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"json_schema": ANSWER, "response_format": {"type": "text"}}, "json_schema"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(daemon, options, param):
    reply = daemon.post(**options)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def validated(daemon, body):
    """The stream's events. Each of them, and the whole reply, must have exactly the types of the `openai` package."""
    whole = daemon.http.post("/v1/responses", json=body)
    if whole.is_success:
        Response.model_validate_json(whole.text, strict=True)
    lines = daemon.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    return [EVENT.validate_json(line[6:], strict=True) for line in lines if line.startswith("data: ")]


@pytest.mark.parametrize(
    ("text", "options", "last"),
    [
        ("Hi", {"text": {"verbosity": "low"}, "max_tool_calls": 1, "truncation": "disabled"}, "completed"),
        ("<think>Hm</think>Hi", {"reasoning": {"effort": "low", "summary": "auto", "context": "auto"}}, "completed"),
        (f"Ok. {CALL}", {"tools": [HALT]}, "completed"),
        (CALL, {"tools": [HALT], "tool_choice": CHOSEN}, "completed"),
        (CALL, {"tools": [HALT], "tool_choice": {"type": "allowed_tools", "tools": [CHOSEN]}}, "completed"),
        ('{"ok": 1}', {"text": {"format": {"type": "json_schema", "schema": ANSWER}}}, "completed"),
        ("Hello", {"max_output_tokens": 2, "top_logprobs": 2, "instructions": "Be brief."}, "incomplete"),
    ],
)
def test_every_response_and_event_has_the_types_of_openais_package(daemon, text, options, last):
    daemon.backend.wants = text
    event = validated(daemon, {"input": "Hello", **options})[-1]
    usage = event.response.usage
    assert event.type == f"response.{last}"
    assert (
        usage.input_tokens_details.cache_write_tokens == usage.input_tokens - usage.input_tokens_details.cached_tokens
    )


@pytest.mark.parametrize(
    ("error", "codes"),
    [
        (KeyError(), ["server_error", "internal_error"]),
        (RequestError("No.", code="crash"), ["invalid_prompt", "crash"]),
    ],
)
def test_a_failed_response_has_one_of_openais_codes(daemon, error, codes):
    daemon.backend.wants = "Hi"
    with mock.patch.object(OutputProcessor, "read", side_effect=error):
        *_, failed, said_why = validated(daemon, {"input": "Hello"})
    assert [failed.response.error.code, said_why.code] == codes


@pytest.mark.parametrize("choice", ["left", '"a" | /b/\n', "\\ é 箱 🤖", "\x7f\x01"])
def test_an_answer_is_exactly_one_of_vllms_choices(daemon, choice):
    assert said(daemon, "right", guided_choice=[choice, "right", "righter"])[::2] == ("right", "stop")
    assert said(daemon, "Hm", structured_outputs={"choice": [choice]})[::2] == (choice, "stop")


@pytest.mark.parametrize(
    "other", [{"stop": "e"}, {"response_format": {"type": "json_object"}}, {"guided_choice": ["<|e|>"]}]
)
def test_choices_refuse_what_would_cut_or_contradict_them(daemon, other):
    assert daemon.post(**{"guided_choice": ["left"]} | other).status_code == 400


@pytest.mark.parametrize(("context", "kept"), [("all_turns", ["Old", "New"]), ("current_turn", ["New"])])
def test_reasoning_context_says_which_thoughts_the_model_sees_again(daemon, context, kept):
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    question, answer = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
    call = {"type": "function_call", "call_id": "a", "name": "halt", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "Done"}
    items = [question, thought("Old"), answer, question, thought("New"), call, result]
    daemon.http.post("/v1/responses", json={"input": items, "reasoning": {"context": context}}).raise_for_status()
    assert [text for text in ("Old", "New") if text in daemon.backend.prompt] == kept


def test_a_refusal_names_its_true_cause(daemon):
    many = daemon.http.post("/tokenize", json={"messages": [{"role": "user", "content": "a"}] * 2001}).json()["error"]
    assert many["param"] == "messages" and "at most 1024" in many["message"]
    posts = [daemon.http.post(path, data={"a": "b"}) for path in ("/v1/audio/transcriptions", "/health", "/tokenize")]
    assert [reply.status_code for reply in posts] == [404, 405, 415]
