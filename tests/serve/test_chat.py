"""Thoughts and calls through the daemon, on both of OpenAI's chat routes."""

import json
import random

import openai
import pydantic
import pytest

from dsa_edge.runtime.prompts import Preprocessor
from tests.runtime.test_calls import random_answer
from tests.support.scripted import FORMS, SPECIAL, TOOLS, made, rewritten, scripted_daemon, scripted_model, tokenizer_of
from tests.support.serving import hello

CALL = '<tool_call>{"name": "lamp", "arguments": {"on": true, "room": "hall"}}</tool_call>'
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


class Count(pydantic.BaseModel):
    n: int


@pytest.fixture(scope="module")
def answers(bundle):
    rng, model = random.Random(1), scripted_model(rewritten(bundle, FORMS["tagged"]))
    return [random_answer(rng, "tagged", model) for _ in range(25)]


@pytest.fixture(scope="module")
def daemon(bundle, answers):
    with scripted_daemon(rewritten(bundle, FORMS["tagged"], tokenizer_of(text for text, *_ in answers))) as running:
        yield running


def test_a_chats_stream_equals_its_whole_reply(daemon, answers):
    for daemon.backend.wants, thought, words, calls in answers:
        request = hello(tools=TOOLS, max_tokens=2000)
        whole = daemon.openai.chat.completions.create(**request)
        with daemon.openai.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        for [choice] in (whole.choices, streamed.choices):
            message = choice.message.model_dump()
            found = message.get("reasoning_content", ""), message["content"] or "", made(message["tool_calls"])
            assert (*found, choice.finish_reason) == (thought, words, calls, "tool_calls" if calls else "stop")
        assert bool(whole.usage.completion_tokens_details.reasoning_tokens) == bool(thought)


def test_a_responses_stream_equals_its_whole_reply(daemon, answers):
    for daemon.backend.wants, thought, words, calls in answers:
        request = {"model": "m", "input": "Hello", "tools": FLAT_TOOLS, "temperature": 0}
        with daemon.openai.responses.stream(**request) as stream:
            events, streamed = list(stream), stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == words
        for response in (daemon.openai.responses.create(**request), streamed):
            thoughts = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
            found = [(item.name, json.loads(item.arguments)) for item in response.output if hasattr(item, "call_id")]
            assert (thoughts, response.output_text, found, response.status) == (thought, words, calls, "completed")


def test_a_responses_output_returns_as_the_history_that_a_chat_would_have(daemon):
    daemon.backend.wants, asked = f"<think>Dark.</think>Yes.{CALL}", [{"role": "user", "content": "Light!"}]
    options = {"model": "m", "tools": FLAT_TOOLS, "instructions": "Obey."}
    output = daemon.openai.responses.create(input=asked, **options).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Lit"}
    daemon.openai.responses.create(input=[*asked, *output, result], **options)
    prompt = daemon.backend.prompt
    asked = [{"role": "developer", "content": "Obey."}, *asked]
    message = daemon.chat(messages=asked, tools=TOOLS, max_tokens=200).choices[0].message
    daemon.chat(messages=[*asked, message, {"role": "tool", "tool_call_id": "1", "content": "Lit"}], tools=TOOLS)
    assert prompt.partition("<|s|>")[2] == daemon.backend.prompt.partition("<|s|>")[2]
    assert all(part in prompt for part in ("system\nObey.", "<think>Dark.</think>Yes.<tool_call>", "tool\nLit"))


def test_a_response_follows_its_schema_and_says_when_it_is_cut(daemon):
    daemon.backend.wants = '<think>So.</think>{"n": 4}'
    assert daemon.openai.responses.parse(model="m", input="Hi", text_format=Count).output_parsed == Count(n=4)
    cut = daemon.openai.responses.create(model="m", input="Hi", max_output_tokens=1, reasoning={"effort": "none"})
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        1,
    )
    assert daemon.backend.prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
    ],
)
def test_what_a_response_cannot_honour_is_refused_by_name(daemon, changes, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        daemon.openai.responses.create(**{"model": "m", "input": "Hi"} | changes)
    assert refusal.value.param == param


def test_a_refusal_in_the_history_is_its_turns_text(daemon):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]}
    daemon.chat(messages=[*hello()["messages"], refused, *hello()["messages"]])
    assert "assistant\nI will not.<|e|>" in daemon.backend.prompt


def test_a_tool_that_is_not_strict_does_not_block_the_chat_and_a_strict_one_is_named(daemon):
    function = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    daemon.backend.wants = '<tool_call>{"name": "tag", "arguments": {"tags": [1]}}</tool_call>'
    for strict in (False, True):
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        reply = daemon.post(tools=tools, max_tokens=99).json()
        if strict:
            assert "tool tag, the keyword uniqueItems" in reply["error"]["message"]
        else:
            assert made(reply["choices"][0]["message"]["tool_calls"]) == [("tag", {"tags": [1]})]


@pytest.mark.parametrize("policy", ["robot", "careful", "own"])
def test_a_policy_runs_a_thought_and_a_call_in_modes_of_their_own(bundle, tmp_path, policy):
    rule = {"name": "all", "mode": "adaptive", "thought_mode": "aggressive", "call_mode": "dense"}
    (tmp_path / "own.yaml").write_text(json.dumps({"rules": [rule]}))
    spec = str(tmp_path / "own.yaml") if policy == "own" else policy
    tokenizer = tokenizer_of(special=SPECIAL[:2])  # intents read the bundle's embeddings, so each token needs one
    with scripted_daemon(rewritten(bundle, FORMS["tagged"], tokenizer), policy=spec) as served:
        served.backend.wants = f"<think>TTTT</think>AAAA{CALL}"
        served.chat("Tell me a joke.", tools=TOOLS, max_tokens=200)
    after, modes = {token: sparsity.rate for token, sparsity in served.backend.steps}, bundle.manifest.modes
    assert after["A"] < after["{"] == (1 if policy == "own" else modes["conservative"].rate)
    assert after["T"] == (modes["aggressive"].rate if policy == "own" else after["A"])


def tools_of(part, count=1):
    parameters = {"type": "object", "properties": {"it": part}}
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(count)]


def test_a_malformed_keyword_is_a_400_that_names_it(daemon):
    refusal = daemon.post(tools=tools_of({"type": "integer", "maximum": "5"}))
    assert refusal.status_code == 400 and "properties.it.maximum" in refusal.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_breaks_its_schema_reaches_no_client(daemon, stream):
    daemon.backend.wants = '<tool_call>{"name": "f0", "arguments": {"it": [1, 1]}}</tool_call>'
    tools = tools_of({"type": "array", "uniqueItems": True})
    chat = daemon.post(tools=tools, stream=stream, max_tokens=99)
    flat = [{"type": "function", **tool["function"]} for tool in tools]
    response = daemon.http.post("/v1/responses", json={"input": "Hi", "tools": flat, "stream": stream})
    for reply in (chat, response):
        assert reply.status_code == (200 if stream else 400) and "was withheld" in reply.text
        assert '"arguments"' not in reply.text
    assert "invalid_tool_call" in chat.text


def test_the_most_tools_are_served_and_pruned_only_once(bundle, monkeypatch):
    tools = tools_of({"uniqueItems": True, "items": {"format": "path"}}, 64)
    with scripted_daemon(
        rewritten(bundle, FORMS["tagged"].replace("tools | tojson", "tools[0]")), prepare_s=30
    ) as served:
        served.backend.wants = '<tool_call>{"name": "f63", "arguments": {"it": [1, 2]}}</tool_call>'
        for _ in range(2):
            [choice] = served.post(tools=tools, max_tokens=99).json()["choices"]
            assert made(choice["message"]["tool_calls"]) == [("f63", {"it": [1, 2]})]
            monkeypatch.setattr(Preprocessor, "relaxed_grammar", None)


def test_a_special_token_stops_a_chat_and_a_completion(daemon):
    daemon.backend.wants = "One.<|s|>Two."
    assert daemon.post(stop="<|s|>", max_tokens=99).json()["choices"][0]["message"]["content"] == "One."
    assert (
        daemon.http.post("/v1/completions", json={"prompt": "Hi", "stop": "<|s|>"}).json()["choices"][0]["text"]
        == "One."
    )


def test_a_final_message_is_continued(daemon):
    daemon.backend.wants = " blue."
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "It is"}]
    reply = daemon.post(messages=messages, continue_final_message=True, add_generation_prompt=False, max_tokens=99)
    assert reply.json()["choices"][0]["message"]["content"] == " blue."
    assert daemon.backend.prompt.endswith("<|s|>assistant\nIt is")


def test_a_chat_goes_on_after_a_call_whose_arguments_are_not_json(daemon):
    call = {"id": "a", "type": "function", "function": {"name": "lamp", "arguments": "{room: hall"}}
    messages = [*hello()["messages"], {"role": "assistant", "tool_calls": [call]}, *hello()["messages"]]
    assert daemon.post(messages=messages, tools=TOOLS).status_code == 200
    assert "{room: hall" in daemon.backend.prompt
