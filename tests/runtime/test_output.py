"""Where an answer begins and ends: a message that is continued, and stop strings that hold special tokens."""

import pytest
import tokenizers
import transformers

from dsa_edge import DsaEdgeError
from dsa_edge.runtime.options import Options
from dsa_edge.runtime.prompts import Prompts
from tests.support.scripted import FORMS, TOOLS, made, rewritten, said, scripted_model, template, tokenizer_of

CALL = '<tool_call>{"name": "lamp_test", "arguments": {}}'
USER = {"role": "user", "content": "Why <think>?"}


@pytest.fixture(scope="module")
def model(bundle):
    return scripted_model(rewritten(bundle, FORMS["tagged"]))


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize(
    ("text", "stop", "words"),
    [
        ("One.<|s|>Two.", "<|s|>", "One."),
        ("One.<|\0s|>Two.", "<|s|>", "One."),
        ("One.<|s|>a Two.\n<|s|>user Three.", "\n<|s|>user", "One.a Two."),
        ("One.<|s|>Two.", ["<|s|>user", "s|>", "<"], "One.Two."),
        ("One. <|s|>", "<|s|>user", "One. "),
        ("One. E<|s|>ND", ["END", "<|s|>"], "One. E"),
        ("One.[ARGS]Two.", "<|s|>", "One.Two."),
    ],
)
def test_a_stop_string_may_hold_a_special_token(model, tools, text, stop, words):
    answer = said(model, text, stop=stop, tools=tools)
    assert (answer, answer.usage.finish_reason) == (words, "stop")


def test_a_special_token_stops_a_thought_a_raw_prompt_and_what_follows_a_call(model):
    answer = said(model, "<think>One.<|s|>Two.</think>Three.", stop="<|s|>")
    assert (answer.reasoning, answer) == ("One.", "")
    assert said(model, "One.<|s|>Two.", stop="<|s|>", raw=True) == "One."
    answer = said(model, f"{CALL}<|s|>{CALL}", stop="<|s|>", tools=TOOLS)
    assert (answer, made(answer.tool_calls)) == ("", [("lamp_test", {})])


def test_no_special_token_stops_an_answer_under_min_tokens(model):
    assert said(model, "a<|s|>bcd<|s|>e", stop="<|s|>", min_tokens=3) == "abcd"


def begun(text):
    return [USER, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("source", [template(), template().replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("text", ["It is", "It is \n", "Why", ""])
@pytest.mark.parametrize("option", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_a_final_message_is_continued_as_in_transformers(bundle, source, text, option):
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(), chat_template=source)
    ours = Prompts(rewritten(bundle, source)).encode(begun(text), options=Options.of_keywords(**option))
    assert ours == theirs.apply_chat_template(begun(text), return_dict=False, **option)


@pytest.mark.parametrize(
    ("start", "rest", "thought", "words"),
    [
        ("It is", " blue.", "", " blue."),
        ("<think>It is", " so.</think>Yes.", " so.", "Yes."),
        ("<think>a</think>", "b", "", "b"),
    ],
)
def test_the_answer_is_only_what_continues_a_text_or_a_thought(model, start, rest, thought, words):
    model.backend.wants = rest
    answer = model.generate(begun(start), continue_final_message=True)
    assert (answer.reasoning, answer) == (thought, words)


def test_a_continuation_keeps_its_first_space_where_the_tokenizer_would_strip_it(bundle):
    spaced = tokenizer_of()
    spaced.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("Ġ", "▁"), tokenizers.decoders.Metaspace()]
    )
    prompts = Prompts(rewritten(bundle, template(), spaced))
    options = Options.of_keywords(continue_final_message=True)
    output_processor = prompts.prepare(begun("It is"), options).output_processor
    assert "".join(map(output_processor.read, prompts.tokenizer.encode_plain(" so"))) == " so"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (template(), {"add_generation_prompt": True}, "cannot both be true"),
        ("{{ messages[0].content }}", {}, "drops the last message"),
    ],
)
def test_what_cannot_be_continued_is_refused(bundle, source, options, message):
    with pytest.raises(DsaEdgeError, match=message):
        scripted_model(rewritten(bundle, source)).generate(begun("It"), continue_final_message=True, **options)
