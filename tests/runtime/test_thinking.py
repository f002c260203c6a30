"""A thought is kept apart from the answer, and nothing acts inside it."""

import pytest

from tests.support.scripted import FORMS, SPECIAL, TOOLS, made, rewritten, said, scripted_model, template, tokenizer_of

CALL = '<tool_call>{"name": "lamp_test", "arguments": {}}</tool_call>'
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


@pytest.fixture(scope="module", params=["as text", "as special tokens"])
def model(request, bundle):
    special = SPECIAL + ["<think>", "</think>"] * (request.param != "as text")
    return scripted_model(rewritten(bundle, FORMS["tagged"], tokenizer_of(special=special)))


def test_no_call_or_stop_acts_inside_a_thought(model):
    answer = said(model, f"<think>\nNot {CALL}, END.\n</think>\n\nNo. END here", tools=TOOLS, stop="END")
    assert (answer.reasoning, answer, answer.tool_calls) == (f"Not {CALL}, END.", "No. ", [])


def test_a_schema_or_a_required_call_begins_after_the_thought(model):
    answer = said(model, '<think>Two and two.</think>\n\n{"n": 4}', schema=NUMBER)
    assert (answer.reasoning, answer.parsed) == ("Two and two.", {"n": 4})
    answer = said(model, f"<think>A test.</think>{CALL}", tools=TOOLS, tool_choice="required")
    assert (answer.reasoning, made(answer.tool_calls)) == ("A test.", [("lamp_test", {})])


def test_a_model_that_would_stop_inside_its_thought_still_follows_the_schema(model):
    answer = said(model, "<think>Enough.", schema={"const": 4})
    assert (answer.reasoning, answer.parsed) == ("Enough.", 4)


def test_only_the_start_of_an_answer_is_a_thought(model):
    answer = said(model, "Write <th\0ink>a</th\0ink>.")
    assert (answer.reasoning, answer) == ("", "Write <think>a</think>.")


def test_a_thought_that_is_cut_short_is_still_a_thought(model):
    answer = said(model, "<think>" + "a" * 99, max_tokens=20)
    assert (set(answer.reasoning), answer, answer.usage.finish_reason) == ({"a"}, "", "length")


@pytest.mark.parametrize(
    ("effort", "max_tokens", "length"), [("minimal", 900, 64), ("low", 900, 256), ("high", 80, 40)]
)
def test_effort_bounds_a_thought_and_leaves_room_for_the_answer(model, effort, max_tokens, length):
    answer = said(model, "<think>" + "a" * 800, reasoning_effort=effort, max_tokens=max_tokens)
    assert (answer.reasoning, answer.usage.finish_reason) == ("a" * length, "stop")


def test_no_effort_switches_the_template_and_closes_a_thought_that_begins_anyway(model):
    assert said(model, "<think>aaaa", reasoning_effort="none").reasoning == ""
    assert model.backend.prompt.endswith("assistant\n<think></think>")


def test_a_prompt_may_open_the_thought_and_the_thought_returns_as_history(bundle):
    model = scripted_model(rewritten(bundle, template(opening="<think>\n")))
    answer = said(model, "Hm.</think>Yes.")
    assert answer.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    model.generate([{"role": "user", "content": "a"}, answer.message, {"role": "user", "content": "b"}])
    assert "assistant\n<think>Hm.</think>Yes.<|e|>" in model.backend.prompt


@pytest.mark.parametrize("special", [False, True], ids=["as text", "as special tokens"])
@pytest.mark.parametrize(
    ("tags", "text", "words"),
    [
        ("<|channel> thought <channel|>", "<|channel>thought\nHm.\n<channel|>Yes.", "Yes."),
        ("<start_working_out> <end_working_out>", "<start_working_out>Hm.<end_working_out>Yes.", "Yes."),
        ("<think> </think> <response> </response>", "<think>Hm.</think>\n<response> a < b</response>", "a < b"),
        ("<think> </think> <response> </response>", "<think>Hm.</think><b>Yes.", "<b>Yes."),
    ],
)
def test_the_tags_that_a_template_names_are_those_of_a_thought(bundle, special, tags, text, words):
    tokenizer = tokenizer_of(special=SPECIAL + [tag for tag in tags.split() if special and "<" in tag])
    source = "{# " + tags.replace(" ", "") + " #}" + FORMS["tagged"].replace("think>", "")
    model = scripted_model(rewritten(bundle, source, tokenizer))
    answer = said(model, text, tools=TOOLS)
    assert (answer.reasoning, answer) == ("Hm.", words)


def test_a_stray_tag_after_the_thought_leaves_valid_text(model):
    assert said(model, "<think>Hm.</think>Yes.</think> No.", tools=TOOLS).replace("</think>", "") == "Yes. No."


def test_a_thought_and_a_call_each_run_in_a_mode_of_their_own(model):
    modes = {"mode": "adaptive", "thought_mode": "aggressive", "call_mode": "dense"}
    said(model, f"<think>TTTT</think>AAAA{CALL}", tools=TOOLS, **modes)
    rate_after = {token: sparsity.rate for token, sparsity in model.backend.steps}
    rates = [model.manifest.modes[mode].rate for mode in ("aggressive", "adaptive", "dense")]
    assert [rate_after[token] for token in "TA{"] == rates and len(set(rates)) == 3
