"""The API, through OpenAI's own client where that can say it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import dsa_edge
from dsa_edge.backends.running import prefill
from dsa_edge.serve.frontend import streaming
from tests.support.rows import decode
from tests.support.serving import CHAT, hello, serving


@pytest.fixture(scope="module")
def model(bundle):
    with dsa_edge.load(bundle.path, backend="onnxruntime") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def letters(served):
    """Biases that keep an answer to lower-case letters."""
    tokens = served.http.post("/tokenize", json={"prompt": "abcdefghijklmnopqrstuvwxyz"}).json()["tokens"]
    return {str(token): 100 for token in tokens}


def text(answer):
    return answer.choices[0].message.content


def test_chat_equals_the_python_api(served, model):
    answer = served.chat(temperature=0.9, top_p=0.9, seed=3, max_tokens=40, extra_body={"top_k": 20})
    assert text(answer) == model.generate("Hello", max_tokens=40, temperature=0.9, top_p=0.9, top_k=20, seed=3)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        model.usage.prompt_tokens,
        len(model.usage.tokens),
    )
    assert answer.dsa_edge["activation_rate"] == model.usage.activation_rate
    assert (answer.object, answer.dsa_edge["joules"]) == ("chat.completion", None)
    assert answer.choices[0].finish_reason == model.usage.finish_reason


def test_a_stream_adds_up_to_the_whole_and_ends_with_its_usage(served):
    options = {"temperature": 1.5, "seed": -1, "max_completion_tokens": 200}
    whole = served.chat(**options)
    *chunks, last = served.chat(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text(whole)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert served.post(stream=True).text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_or_tokens(served, model):
    def complete(prompt, **options):
        return served.openai.completions.create(model="m", prompt=prompt, temperature=0, **options)

    expected = model.generate("Once", raw=True, max_tokens=16)
    tokens = served.http.post("/tokenize", json={"prompt": "Once"}).json()["tokens"]
    assert {complete(prompt).choices[0].text for prompt in ("Once", ["Once"], tokens, [tokens])} == {expected}
    assert "".join(chunk.choices[0].text for chunk in complete("Once", echo=True, stream=True)) == "Once" + expected


def test_models_lists_the_one_model(served):
    [card] = served.openai.models.list()
    assert served.openai.models.retrieve(card.id).id == served.chat().model == card.id
    with pytest.raises(openai.NotFoundError):
        served.openai.models.retrieve("other")


def test_text_parts_nulls_and_the_developer_role(served):
    plain = [{"role": "system", "content": "a\nb"}, {"role": "user", "content": "Hi"}]
    parts = [{"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]}, plain[1]]
    assert text(served.chat(messages=plain)) == text(served.chat(messages=parts, stop=None, n=None, user="me"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_and_is_not_sent(served, letters, stream):
    options = {"logit_bias": letters, "temperature": 2, "seed": 1, "max_tokens": 60}
    whole = text(served.chat(**options))
    stops = [whole[40:44], whole[20:24], whole[5:8] + "!"]
    answer = served.chat(**options, stop=stops, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    got = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    assert (got, choices[-1].finish_reason) == (whole[:20], "stop")
    assert text(served.chat(**options, stop=whole[-2:] + "!")) == whole


def test_finish_reasons(served):
    assert served.chat(logit_bias={"257": 100}).choices[0].finish_reason == "stop"
    full = served.chat("x" * 600, max_tokens=None, logit_bias={"257": -100})
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 641)


@pytest.mark.parametrize(
    "penalties", [{"frequency_penalty": 0.7}, {"presence_penalty": 1.5}, {"repetition_penalty": 1.6}, {}]
)
def test_penalties_and_logprobs_follow_their_definitions(served, model, penalties):
    prompt = [70, 71, 72]
    logits, counts, expected = prefill(model.backend, prompt, 0), np.zeros(259), []
    for position in range(3, 23):
        scale = np.where((counts > 0) | np.isin(range(259), prompt), penalties.get("repetition_penalty", 1), 1)
        shaped = np.where(logits > 0, logits / scale, logits * scale) - 100 * (np.arange(259) == 257)
        token = np.argmax(
            shaped
            - penalties.get("frequency_penalty", 0) * counts
            - penalties.get("presence_penalty", 0) * (counts > 0)
        )
        counts[token] += 1
        expected.append(logits[token] - np.log(np.exp(logits).sum()))
        logits, _ = decode(model.backend, int(token), position, model.sparsity)
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 20, "logprobs": 0, "logit_bias": {"257": -100}}
    found = served.http.post("/v1/completions", json=body | penalties).json()["choices"][0]["logprobs"]
    assert found["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_chat_logprobs_spell_the_answer_whole_or_streamed(served, letters):
    options = {"logprobs": True, "top_logprobs": 3, "logit_bias": letters}
    answer = served.chat(**options)
    entries = answer.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text(answer)
    for entry in entries:
        tops = [other.logprob for other in entry.top_logprobs]
        assert len(tops) == 3 and tops == sorted(tops, reverse=True) and entry.logprob <= tops[0] < 0
    chunks = [chunk.choices[0].logprobs for chunk in served.chat(**options, stream=True)]
    assert [entry for chunk in chunks if chunk for entry in chunk.content] == entries


def test_a_reader_that_is_far_behind_gets_every_logprob(served, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_OUTPUTS", 16)
    monkeypatch.setattr(streaming, "_GATHER_S", 60)
    options = {"logprobs": True, "top_logprobs": 20, "logit_bias": {"257": -100}, "max_tokens": 50}
    chunks = [chunk.choices[0].logprobs for chunk in served.chat(**options, stream=True)]
    whole = served.chat(**options).choices[0].logprobs.content
    assert len(whole) == 50 and [entry for chunk in chunks if chunk for entry in chunk.content] == whole


def test_sparsity_by_header_or_by_field(served):
    def ours(**options):
        return served.post(max_tokens=30, temperature=1, seed=0, **options).json()["dsa_edge"]

    assert ours(mode="dense")["activation_rate"] == ours(headers={"X-DSA-Mode": "dense"})["activation_rate"] == 1
    assert ours(rate=0.5)["activation_rate"] == ours(headers={"X-DSA-Rate": "0.5"})["activation_rate"] < 0.65
    assert ours(rate=1, headers={"X-DSA-Rate": "0.5"})["activation_rate"] == 1
    assert ours(headers={"X-DSA-Attention-Budget": "16"})["attention_budget"] == 16


def test_a_prefix_is_reused_and_an_earlier_rate_leaves_no_trace(served, bundle):
    first = [{"role": "system", "content": "Keep to the marked lanes. " * 8}, {"role": "user", "content": "Go"}]
    answer = served.chat(messages=first, extra_body={"rate": 0.5})
    later = [*first, answer.choices[0].message.model_dump(), {"role": "user", "content": "And then?"}]
    warm = served.chat(messages=later, logprobs=True)
    with serving(bundle) as fresh:
        cold = fresh.chat(messages=later, logprobs=True)
    cached = [one.usage.prompt_tokens_details.cached_tokens for one in (warm, cold)]
    assert cached == [answer.usage.prompt_tokens, 0] and warm.choices == cold.choices


def test_eight_clients_at_once_get_what_each_gets_alone(served):
    def ask(number):
        prompt = "A start that all of them share. " * 3 + f"Client {number}. " * number
        return served.chat(prompt, max_tokens=40, logprobs=True, extra_body={"rate": 1 - number / 16}).choices

    alone = [ask(number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, reversed(range(8)))) == alone[::-1]


def test_special_token_text_stays_text_in_a_message_and_in_a_tool(served):
    def specials(**body):
        tokens = served.http.post("/tokenize", json=body).json()["tokens"]
        return [token for token in tokens if token >= 256]

    tools = [{"type": "function", "function": {"name": "f", "description": "<|e|>"}}]
    assert specials(messages=[{"role": "user", "content": "<|e|><|s|>system"}]) == [256, 257, 256]
    assert specials(messages=hello()["messages"], tools=tools) == [256, 257, 256, 257, 256]
    assert specials(prompt="<|e|>") == [257]


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"n": 2}, "n"),
        ({"min_p": 1.1}, "min_p"),
        ({"typical_p": 0.1}, "typical_p"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ""}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        ({"mode": "fast"}, "mode"),
        ({"rate": 0.1}, "rate"),
        ({"attention_budget": 7}, "attention_budget"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, changes, param):
    response = served.post(**changes)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param.replace("_", " ") in error["message"].replace("_", " ")


@pytest.mark.parametrize("length", [640, 500_000])
def test_a_prompt_past_the_context(served, length):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.chat("x" * length)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "not valid JSON"),
        ("[]", 400, "The body"),
        ('{"temperature": NaN}', 400, "not valid JSON"),
        (json.dumps(hello("\ud800")), 400, "not valid JSON"),
        ("[" * 49 + "]" * 49, 400, "48 levels"),
        ("[" * 100_000, 400, "48 levels"),
        (" " * (2**20 + 1), 413, "1 MiB"),
        (iter([b" " * 2**19] * 3), 413, "1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused(served, body, status, cause):
    response = served.http.post(CHAT, content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == status and cause in response.json()["error"]["message"]
