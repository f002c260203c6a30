import random
import re

import pytest

import dsa_edge
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.options import Options
from dsa_edge.runtime.prefix import shared_length
from dsa_edge.runtime.prompts import Prompts
from tests.support.scripted import FORMS, TOOLS, rewritten, scripted_daemon
from tests.support.seeing import data_url, picture, saved
from tests.support.serving import CHAT, serving

SYSTEM = {"role": "system", "content": "You drive a forklift."}
DROP = {"on_overflow": "drop-oldest", "max_tokens": 64}


@pytest.fixture(scope="module")
def calling(bundle):
    return rewritten(bundle, FORMS["tagged"])


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(number):
    function = {"name": "lamp", "arguments": f'{{"room": "C{number}."}}'}
    return {"role": "assistant", "tool_calls": [{"id": f"id{number}", "type": "function", "function": function}]}


def result(number):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": f"R{number}."}


def numbers(letter, text):
    return [int(number) for number in re.findall(letter + r"(\d+)\.", text)]


def prepared(prompts, messages, **keywords):
    request = prompts.prepare(messages, Options.of_keywords(**DROP | keywords))
    return request, prompts.tokenizer.spell(request.prompt)


@pytest.mark.parametrize("system", [SYSTEM["content"], "Rules. " * 90])
def test_200_turns_keep_the_latest_and_most_of_each_prompt_continues_the_last(calling, system):
    prompts, rng = Prompts(calling, 1024), random.Random(0)
    messages, before, cached, total, dropped = [SYSTEM | {"content": system}], [], 0, 0, 0
    for turn in range(200):
        messages.append(user(f"Q{turn}." + "x" * rng.randrange(20)))
        request, text = prepared(prompts, messages)
        assert request.usage.dropped_messages >= dropped
        dropped = request.usage.dropped_messages
        assert request.prompt == prompts.encode([messages[0], *messages[1 + dropped :]])
        assert numbers("Q", text) == list(range(dropped // 2, turn + 1))
        assert len(request.prompt) <= 1024 - 64
        assert not dropped or len(numbers("Q", text)) >= 2
        cached += shared_length(before, request.prompt)
        total += len(request.prompt)
        before = request.prompt
        messages.append(assistant("y" * rng.randrange(30)))
    assert cached / total >= 0.75


@pytest.mark.parametrize("seed", range(4))
def test_the_tools_and_the_system_text_stay_and_no_call_is_parted_from_its_result(calling, seed):
    prompts, rng = Prompts(calling, 1400), random.Random(seed)
    messages, calls, most_dropped = [SYSTEM], 0, 0
    for turn in range(12):
        messages.append(user(f"Q{turn}."))
        for _ in range(rng.choice([0, 1, 2, 14])):
            calls += 1
            interruption = [user("Wait.")] * (rng.random() < 0.2)
            messages += [call(calls), *interruption, result(calls)]
            request, text = prepared(prompts, messages, tools=TOOLS)
            assert SYSTEM["content"] in text
            assert "lamp_test" in text
            assert numbers("C", text) == numbers("R", text) == list(range(numbers("C", text)[0], calls + 1))
            assert re.findall(r"<\|s\|>(\w+)", text)[:2] == ["system", "user"]
            assert text.count("<|e|>") == len(messages) - request.usage.dropped_messages
            most_dropped = max(most_dropped, request.usage.dropped_messages)
        messages.append(assistant("Done."))
    assert most_dropped


def test_text_that_the_template_leaves_out_costs_no_message(calling):
    earlier = [user("a"), assistant("b") | {"unread": "x" * 900}] * 3
    assert prepared(Prompts(calling, 200), [*earlier, user("c")])[0].usage.dropped_messages == 0


def test_a_long_run_of_calls_keeps_the_order_that_began_it(calling):
    rounds = [message for number in range(40) for message in (call(number), result(number))]
    _, text = prepared(Prompts(calling, 1024), [user("Q0."), assistant("Yes."), user("Q1."), *rounds])
    assert numbers("Q", text) == [1]
    assert 0 < numbers("C", text)[0] < numbers("C", text)[-1] == 39


@pytest.mark.parametrize(("max_tokens", "room"), [(10, 390), (150, 250), (399, 200), (400, 300)])
def test_nothing_is_dropped_while_the_answer_has_its_room(calling, max_tokens, room):
    prompts = Prompts(calling, 400)

    def dropped(length):
        earlier = [user("a"), assistant("b")]
        padding = "x" * (length - len(prompts.encode([*earlier, user("c")])))
        return prepared(prompts, [*earlier, user("c" + padding)], max_tokens=max_tokens)[0].usage.dropped_messages

    assert [dropped(room), dropped(room + 1)] == [0, 2]


@pytest.mark.parametrize("length", [300, 300_000])
def test_only_a_refusal_that_dropping_could_mend_names_the_option(calling, length):
    prompts, long = Prompts(calling, 200), user("x" * length)
    with pytest.raises(DsaEdgeError, match="--on-overflow drop-oldest"):
        prompts.encode([long, assistant("b"), user("c")])
    assert prepared(prompts, [long, assistant("b"), user("c")])[1] == "<|s|>user\nc<|e|><|s|>assistant\n"
    for messages in ([long], [user("a"), assistant("b"), long], [long | {"role": "system"}, user("a"), user("b")]):
        with pytest.raises(DsaEdgeError, match=r"Shorten it(?!.*on-overflow)"):
            prepared(prompts, messages)


def test_python_and_chat_answer_as_if_the_dropped_messages_had_not_been_sent(bundle, command):
    messages = [SYSTEM, *[user("x" * 30), assistant("y" * 30)] * 9, user("Now?")]
    with dsa_edge.load(bundle.path, backend="onnxruntime", context=400, on_overflow="drop-oldest") as model:
        answer = model.generate(messages, max_tokens=5)
        kept = [SYSTEM, *messages[1 + answer.usage.dropped_messages :]]
        assert answer.usage.tokens == model.generate(kept, max_tokens=5, on_overflow="error").usage.tokens
        with pytest.raises(DsaEdgeError, match="context holds 400"):
            model.generate(messages, on_overflow="error")
    words = (
        "chat",
        bundle.path,
        "--backend",
        "onnxruntime",
        "--context",
        128,
        "--max-tokens",
        3,
        "--system",
        "Be brief.",
    )
    lines = "Go to the dock.\n" * 8
    assert "--on-overflow drop-oldest" in command(*words, stdin=lines).stderr
    result = command(*words, "--on-overflow", "drop-oldest", stdin=lines)
    assert (result.exit_code, result.stderr.count("tokens in")) == (0, 8)
    assert "messages were dropped" in result.stderr


@pytest.mark.parametrize("usual", ["error", "drop-oldest"])
def test_a_request_comes_before_the_servers_choice(calling, usual):
    messages = [user("x" * 150), assistant("y" * 50), user("Now?")]
    with scripted_daemon(calling, context=200, on_overflow=usual) as served:
        for asked, truncation in ((None, None), ("error", "disabled"), ("drop-oldest", "auto")):
            chat = served.http.post(CHAT, json={"messages": messages, "on_overflow": asked}).json()
            response = served.http.post("/v1/responses", json={"input": messages, "truncation": truncation}).json()
            if (asked or usual) == "error":
                assert chat["error"]["code"] == response["error"]["code"] == "context_length_exceeded"
                continue
            assert chat["dsa_edge"]["dropped_messages"] == response["dsa_edge"]["dropped_messages"] == 2
            assert response["truncation"] == "auto"
        assert served.http.post("/tokenize", json={"messages": messages}).json()["count"] > 200


def test_a_chain_of_responses_is_stored_without_what_it_dropped(calling):
    with scripted_daemon(calling, context=400) as served:
        served.backend.wants = "<think>Hm</think>Yes"
        first = served.openai.responses.create(input=[SYSTEM, user("Q0.")])
        latest, dropped = first, 0
        for turn in range(1, 30):
            latest = served.openai.responses.create(
                input=f"Q{turn}.", previous_response_id=latest.id, truncation="auto", instructions="Be brief."
            )
            dropped += latest.dsa_edge["dropped_messages"]
            assert numbers("Q", served.backend.prompt) == list(range(dropped // 2, turn + 1))
            assert served.backend.prompt.count("<think>Hm</think>Yes") == turn - dropped // 2
            assert served.backend.prompt.count(SYSTEM["content"]) == served.backend.prompt.count("Be brief.") == 1
        assert dropped > 40
        served.openai.responses.create(input="Q99.", previous_response_id=first.id)
        assert numbers("Q", served.backend.prompt) == [0, 99]


@pytest.mark.parametrize("image_rate", [1, 0.3])
def test_images_count_by_their_tokens_in_python_and_in_the_daemon(seeing, image_rate):
    prompts, messages, counts = Prompts(seeing), [], []
    for turn in range(14):
        url = data_url(saved(picture(150, 100, turn)))
        messages.append(user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": f"Q{turn}."}]))
        request, _ = prepared(prompts, messages, image_rate=image_rate)
        counts.append(request.usage.dropped_messages)
        alone, _ = prepared(prompts, messages[counts[-1] :], image_rate=image_rate, on_overflow="error")
        assert request.prompt == alone.prompt
        assert len(request.prompt) <= prompts.context - 64
        messages.append(assistant("A box."))
    assert counts == sorted(counts)
    assert 0 < counts[-1] < 26
    with serving(seeing) as served:
        body = {"messages": messages[:-1], "image_rate": image_rate, "max_tokens": 64, "temperature": 0}
        assert "--on-overflow" in served.http.post(CHAT, json=body).json()["error"]["message"]
        reply = served.http.post(CHAT, json=body | DROP).json()
        same = served.http.post(CHAT, json=body | {"messages": messages[counts[-1] : -1]}).json()
    assert (reply["dsa_edge"]["dropped_messages"], reply["choices"]) == (counts[-1], same["choices"])
