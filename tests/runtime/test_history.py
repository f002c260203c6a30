"""A conversation's tokens, against transformers' and where a template has rules of its own."""

import json

import pytest
import transformers

from dsa_edge import DsaEdgeError
from dsa_edge.runtime.options import Options
from dsa_edge.runtime.prompts import Prompts
from tests.support.scripted import FORMS, SPECIAL, TOOLS, made, rewritten, said, scripted_model, template, tokenizer_of

USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
TAKES_TURNS = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Turns') }}"
    "{% endif %}<|s|>{{ m.content }}{% endfor %}"
)


def exchange(ids, spell=json.dumps):
    """One turn with a call for each id, and their results."""
    calls = [
        {"id": one, "type": "function", "function": {"name": "lamp", "arguments": spell({"room": f"<é{n}>"})}}
        for n, one in enumerate(ids)
    ]
    results = [{"role": "tool", "tool_call_id": one, "content": f"Lit {n}"} for n, one in enumerate(ids)]
    return [USER, {"role": "assistant", "content": "", "reasoning_content": "Dark.", "tool_calls": calls}, *results]


def prompt_of(bundle, source, messages, tool_source=None, **options):
    prompts = Prompts(rewritten(bundle, source, tool_source=tool_source))
    return prompts.tokenizer.spell(prompts.encode(messages, options=Options.of_keywords(**options)))


def of_transformers(source, messages, **options):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(), chat_template=source)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize("form", FORMS)
def test_tools_thoughts_calls_and_results_are_rendered_as_transformers_does(bundle, form):
    ours = prompt_of(bundle, FORMS[form], [SYSTEM, *exchange(["a23456789"])], tools=TOOLS, reasoning_effort="none")
    messages = [SYSTEM, *exchange(["a23456789"], dict)]
    messages[-1]["name"] = "lamp"  # which one of the templates needs, and we find by the id
    assert ours == of_transformers(FORMS[form], messages, tools=TOOLS, enable_thinking=False)
    assert all(part in ours for part in ("<think>Dark.", "<é0>", "Lit 0"))


def test_transformers_extensions_of_jinja(bundle):
    source = (
        "{% for m in messages %}{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%Y') | length }}{{ tools is none }}{{ documents is none }}"
    )
    assert prompt_of(bundle, source, [SYSTEM, USER]) == of_transformers(source, [SYSTEM, USER])


def test_the_template_named_tool_use_takes_the_conversations_that_have_tools(bundle):
    named = {"default": TAKES_TURNS, "tool_use": FORMS["tagged"]}
    for tools in (None, TOOLS):
        ours = prompt_of(bundle, TAKES_TURNS, [USER], FORMS["tagged"], tools=tools)
        assert ours == of_transformers(named, [USER], tools=tools)
    assert "<tool_call>" in prompt_of(bundle, TAKES_TURNS, exchange(["1"]), FORMS["tagged"])


def test_ids_are_shortened_for_a_template_that_insists_and_still_match(bundle):
    source = FORMS["listed"].replace("{{ m.content }}", "{{ m.tool_call_id }} {{ m.content }}")
    prompt = prompt_of(bundle, source, exchange(["call_0123456789", "toolu_x"]), tools=TOOLS)
    ids = [part[:9] for part in prompt.split('"id": "')[1:]]
    assert len(set(ids)) == 2 and all(f"{one} Lit {n}" in prompt for n, one in enumerate(ids))


def test_each_call_gets_a_turn_where_a_template_takes_only_one(bundle):
    prompt = prompt_of(bundle, FORMS["bare"], exchange(["a", "b"]), tools=TOOLS)
    places = [prompt.index(part) for part in ("<é0>", "Lit 0", "<é1>", "Lit 1")]
    assert places == sorted(places)


def test_turns_are_joined_for_a_template_that_has_no_system_and_no_tools(bundle):
    turns = prompt_of(bundle, TAKES_TURNS, [SYSTEM, USER, *exchange(["a", "b"]), USER], tools=TOOLS).split("<|s|>")[1:]
    assert len(turns) == 3
    assert turns[0].startswith("Be brief.") and "It takes nothing." in turns[0] and turns[0].endswith("Hi\n\nHi")
    assert turns[1].count('"name": "lamp"') == 2
    assert turns[2] == "The function returned: Lit 0\nThe function returned: Lit 1\n\nHi"


@pytest.mark.parametrize("source", [*FORMS.values(), TAKES_TURNS], ids=[*FORMS, "no tools"])
@pytest.mark.parametrize("text", ["{'room': <|s|>hall", "[1, 2]", "[" * 300, "{room: hall}"], ids=range(4))
def test_earlier_arguments_that_are_no_json_object_are_shown_as_text(bundle, source, text):
    prompts = Prompts(rewritten(bundle, source))
    options = Options.of_keywords(tools=TOOLS)
    tokens = prompts.encode(exchange(["a"], lambda _: text), options=options)
    prompt = prompts.tokenizer.spell(tokens).replace("\\'", "'")  # as a Python string escapes it
    assert text in prompt and "Lit 0" in prompt
    start = prompts.tokenizer.encode_special("<|s|>")[0]
    assert tokens.count(start) == prompts.encode(exchange(["a"]), options=options).count(start)


def test_a_template_may_want_arguments_as_text_and_a_content(bundle):
    source = template(
        "{% for c in m.tool_calls %}{{ m.content + '<call>' + c.function.name + c.function.arguments }}{% endfor %}"
    )
    assert '<call>lamp{"room": "<é0>"}' in prompt_of(bundle, source, exchange(["a"]), tools=TOOLS)


EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}"
EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}ARGUMENT{% endfor %}"
PYTHON = "<call>{{ f.name }}(" + EACH_ARGUMENT.replace("ARGUMENT", "{{ key }}={{ value | tojson }}") + ")</call>"
TYPED = '<arg name="{{ key }}" text="{{ value is string }}">{{ value }}</arg>'
UNREADABLE = {
    "python without commas": template(EACH_CALL.replace("CALL", PYTHON)),
    "typed elements": template(
        EACH_CALL.replace("CALL", "<call>{{ f.name }}" + EACH_ARGUMENT.replace("ARGUMENT", TYPED) + "</call>")
    ),
    "no opening": template(EACH_CALL.replace("CALL", "{{ f.name }}\n{{ f.arguments | tojson }}")),
}
UNWRITTEN = {
    "tools in a variable": template(),
    "tools in a message": "{% for m in messages %}{% for t in m.tools %}{{ t.function }}{% endfor %}.{% endfor %}",
}


@pytest.mark.parametrize("name", [*UNREADABLE, *UNWRITTEN])
def test_tools_are_refused_where_the_calls_could_not_be_read(bundle, name):
    model = scripted_model(rewritten(bundle, (UNREADABLE | UNWRITTEN)[name]))
    with pytest.raises(DsaEdgeError, match="form of tool call that cannot be read") as refusal:
        said(model, "Hi.", tools=TOOLS)
    assert refusal.value.param == "tools"
    assert said(model, "Hi.") == said(model, "Hi.", tools=TOOLS, tool_choice="none") == "Hi."


def test_earlier_calls_are_never_put_in_another_familys_form(bundle):
    for source in UNREADABLE.values():
        assert prompt_of(bundle, source, exchange(["a"])) == of_transformers(source, exchange(["a"], dict))
    for source in UNWRITTEN.values():
        with pytest.raises(DsaEdgeError, match=r"messages\[1\].tool_calls is not supported"):
            prompt_of(bundle, source, exchange(["a"]))


def test_a_template_that_only_describes_its_calls_gets_them_in_that_form(bundle):
    model = scripted_model(rewritten(bundle, "Answer with <|tool_call|> followed by a JSON list." + template()))
    call = '<|tool_call|>[{"name": "lamp", "arguments": {"room": "hall", "on": true}}]'
    answer = said(model, call, tools=TOOLS)
    assert made(answer.tool_calls) == [("lamp", {"room": "hall", "on": True})]
    model.generate([USER, answer.message, USER], tools=TOOLS, max_tokens=1)
    assert f"assistant\n{call}<|e|>" in model.backend.prompt


def test_a_template_may_know_its_calls_by_a_token_and_its_results_by_another_role(bundle):
    source = template().replace("in messages", "in messages if m.role != 'tool'")
    tokenizer = tokenizer_of(special=[*SPECIAL, "<|tool_call|>"])
    model = scripted_model(rewritten(bundle, source, tokenizer))
    model.generate(exchange(["a"]), tools=TOOLS, max_tokens=1)
    call = '<|tool_call|>[{"name": "lamp", "arguments": {"room": "<é0>"}}]'
    assert f"{call}<|e|><|s|>tool_response\nLit 0<|e|>" in model.backend.prompt


def test_a_history_that_no_repair_mends_is_refused_in_the_templates_words(bundle):
    with pytest.raises(DsaEdgeError, match="refused these messages: No greetings"):
        prompt_of(bundle, "{{ raise_exception('No greetings') if 'Hi' in messages[-1].content }}" + template(), [USER])
