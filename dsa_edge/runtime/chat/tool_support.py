"""How a chat template tells of tools and writes a call, learned by rendering some."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.chat.call_format import PROBE_ID, TAG, ToolCallFormat, XmlTags
from dsa_edge.runtime.chat.markup import marked
from dsa_edge.runtime.chat.tool_parser import CallScanner, ToolParser
from dsa_edge.runtime.options import Function, Json
from dsa_edge.runtime.prefix import shared_length
from dsa_edge.runtime.tokenizer import Tokenizer

_NAME = "probe_function"
_RESULT = "probe_result"
_ARGUMENTS = {"probe_key": "probe_value"}
_MORE_ARGUMENTS = {"probe_count": 7, "probe_key": "other value"}
_PROPERTIES = {
    "probe_key": {"type": "string", "description": "A key."},
    "probe_count": {"type": "integer", "description": "A count."},
}
_FUNCTION = {"name": _NAME, "description": "A probe.", "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOL = {"type": "function", "function": _FUNCTION}
_QUESTION = {"role": "user", "content": "Hello"}

_AS_JSON = r'\{\s*"probe_key"\s*:\s*"probe_value"\s*\}'
_AS_QUOTED = rf"\{{probe_key:(?P<quote>{TAG})probe_value(?P=quote)\}}"
_AS_XML = r"(?P<start><[^<>]*>?)probe_key(?P<between>\S.{0,80}?)probe_value\s*(?P<end></[^<>]+>)\s*"
_AS_PYTHON = r"""(?<=\()probe_key=(?P<python>["'])probe_value(?P=python)(?=\))"""
_ANY_ARGUMENTS = re.compile(f"{_AS_JSON}|{_AS_QUOTED}|{_AS_XML}|{_AS_PYTHON}", re.DOTALL)


def _listed(opening: str, closing: str = "") -> ToolCallFormat:
    return ToolCallFormat(opening + '[{"name": "', '", "arguments": ', '}, {"name": "', "}]" + closing)


# For templates that write no calls. SmolLM2 was trained on the first, and a model that knows no tools is told of it.
_LISTED = _listed("<tool_call>", "</tool_call>")
_PHI = _listed("<|tool_call|>", "<|/tool_call|>")
_TAGGED = ToolCallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
_GRANITE = replace(_listed("<|tool_call|>"), other_tag="<tool_call>")  # as 3.1 writes it, whatever it is told
_LFM2 = ToolCallFormat("<|tool_call_start|>[", "(", "), ", ")]<|tool_call_end|>", 'PARAMETER="VALUE"', pythonic=True)
_BY_INSTRUCTION = {
    r"<tool_call>\s*\{": _TAGGED,
    r"<tool_call>\s*\[": _LISTED,
    r"<\|tool_call\|> followed by a JSON list": _GRANITE,
}
_BY_TOKEN = {"<|tool_call_start|>": _LFM2, "<|tool_call|>": _GRANITE}


class CallInput(NamedTuple):
    """How a template wants a turn of calls."""

    json_text: bool  # the arguments as text, and not as a mapping
    null_content: bool
    escaped_quote: str = ""  # the quote that it puts around a Python string, if it does not escape that string


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools. Whatever it does not do is put into the messages' text."""

    form: ToolCallFormat | None  # None if the model has a form of its own, which cannot be read
    call_input: CallInput | None  # None if it writes no calls
    text_arguments: bool  # it shows arguments that are any text
    tools_variable: bool  # it tells of the tools that are in the variable `tools`
    system_tools: bool  # or of those in the system message's `tools`, as JSON text
    tool_role: str | None  # the role of the messages in which it shows results


def find_support(tokenizer: Tokenizer) -> ToolSupport:
    told = _render(tokenizer, [_QUESTION])
    in_variable = _NAME in told
    in_system = not in_variable and _tells_in_system(tokenizer, json.dumps([_TOOL]))
    if call_input := _call_input(tokenizer):
        form = _written_format(tokenizer, call_input)
        turn = _turn_of_calls([_ARGUMENTS], call_input)
        if (
            form
            and form.pythonic
            and "probe\\value" in _written(tokenizer, [{"probe_key": "probe\\value"}], call_input)
        ):
            call_input = call_input._replace(escaped_quote=form.example[-1])
    else:
        form = _unwritten_format(tokenizer, told, in_system)
        turn = {"role": "assistant", "content": "A call."}
    text_arguments = call_input is None or "probe_value" in _written(tokenizer, ["probe_value"], call_input)
    result = {"tool_call_id": PROBE_ID, "name": _NAME, "content": _RESULT}
    # A template that knows nothing of tools may print any role, but its model has never seen this one.
    knows_tools = call_input is not None or in_variable or in_system
    roles = ("tool", "tool_response") if knows_tools else ()  # the second is Granite 3.0's
    shown = (role for role in roles if _RESULT in _render(tokenizer, [_QUESTION, turn, {"role": role, **result}]))
    tool_role = next(shown, None)
    return ToolSupport(form, call_input, text_arguments, in_variable, in_system, tool_role)


def _call_input(tokenizer: Tokenizer) -> CallInput | None:
    """Finds how a template wants calls. One that wants JSON text fails on a mapping, or prints it as Python does."""
    inputs = [CallInput(json_text, null) for null in (False, True) for json_text in (False, True)]
    texts = {one: _written(tokenizer, [_ARGUMENTS], one) for one in inputs}
    written = {one: text for one, text in texts.items() if _NAME in text}
    whole = [one for one, text in written.items() if "probe_value" in text and str(_ARGUMENTS) not in text]
    return next(iter(whole or written), None)


def _tells_in_system(tokenizer: Tokenizer, tools: Any) -> bool:
    return _NAME in _render(tokenizer, [{"role": "system", "content": "", "tools": tools}, _QUESTION])


def _unwritten_format(tokenizer: Tokenizer, told: str, in_system: bool) -> ToolCallFormat | None:
    """Finds the form of a template that writes no calls, by its instructions or tokens. Without tools it gets ours."""
    if _NAME in told:
        forms = [form for pattern, form in _BY_INSTRUCTION.items() if re.search(pattern, told)]
        forms += [form for token, form in _BY_TOKEN.items() if tokenizer.has_token(token)]
        return forms[0] if forms else None
    if in_system:
        return _PHI if tokenizer.has_token("<|tool_call|>") else None
    if _tells_in_system(tokenizer, [_TOOL]):  # as GLM-4's does
        return None
    turn = _turn_of_calls([_ARGUMENTS], CallInput(False, False)) | {"content": "A call."}
    fails_on_calls = tokenizer.template_mentions("tool_calls") and not _render(tokenizer, [_QUESTION, turn])
    return None if fails_on_calls else _LISTED


def _written_format(tokenizer: Tokenizer, call_input: CallInput) -> ToolCallFormat | None:
    """Learns the form of a template's calls, and checks that it reads back others that the template writes."""
    for count in (2, 1):  # Llama's template refuses two calls
        text = _written(tokenizer, [_ARGUMENTS] * count, call_input)
        parts = _ANY_ARGUMENTS.sub(_NAME, text).split(_NAME)
        found = _ANY_ARGUMENTS.search(text)
        if not (found and len(parts) == 2 * count + 1 and parts[0].strip("[ \n")):
            continue
        example = found[0].replace("probe_key", "PARAMETER").replace("probe_value", "VALUE")
        xml = None
        if found["start"]:
            xml = XmlTags(found["start"], found["between"], found["end"], tokenizer.template_mentions("<![CDATA["))
        joint = parts[2] if count == 2 else None
        pythonic = bool(found["python"])
        form = ToolCallFormat(parts[0].lstrip(), parts[1], joint, parts[-1], example, xml, found["quote"], pythonic)
        others = [_MORE_ARGUMENTS, _ARGUMENTS][:count]
        return form if _read_back(form, tokenizer, _written(tokenizer, others, call_input)) == others else None
    return None


class _NoGrammar:
    def hold(self, head: str, text: str) -> bool:
        return True

    def let_go(self) -> None:
        pass


def _read_back(form: ToolCallFormat, tokenizer: Tokenizer, text: str) -> list[Any]:
    """Lists the arguments of each call in a text, and any words between them."""
    parser = ToolParser(form, [Function.model_validate(_FUNCTION)], True, tokenizer)
    found = CallScanner(parser, _NoGrammar(), False).read(marked(text, parser.syntax.special), last=True)
    return [one if isinstance(one, str) else json.loads(one["function"]["arguments"]) for one in found]


def _written(tokenizer: Tokenizer, arguments: Sequence[Any], call_input: CallInput) -> str:
    """Renders a turn with these calls, and cuts off what it shares with a turn of plain text."""
    plain = _pieces(_render(tokenizer, [_QUESTION, {"role": "assistant", "content": "\1"}]))
    called = _pieces(_render(tokenizer, [_QUESTION, _turn_of_calls(arguments, call_input)]))
    return "".join(called[shared_length(plain, called) : len(called) - shared_length(plain[::-1], called[::-1])])


def _turn_of_calls(arguments: Sequence[Any], call_input: CallInput) -> Json:
    functions = [{"name": _NAME, "arguments": json.dumps(one) if call_input.json_text else one} for one in arguments]
    calls = [{"id": PROBE_ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": None if call_input.null_content else "", "tool_calls": calls}


def _render(tokenizer: Tokenizer, messages: list[Any]) -> str:
    """Renders messages, or nothing if the template refuses them."""
    with suppress(DsaEdgeError):
        return tokenizer.render_chat(messages, False, {"tools": [_TOOL]})
    return ""


def _pieces(text: str) -> list[str]:
    """Splits a text into tags and single characters, so that a comparison never ends inside a tag."""
    return re.findall(f"{TAG}|.", text, re.DOTALL)
