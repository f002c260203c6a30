"""A conversation's tokens. They are transformers' own, unless the template would refuse the history or drop a part."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, groupby
from typing import Any, NamedTuple

from pydantic_core import from_json

from dsa_edge.runtime.chat.call_format import PROBE_ID, ToolCallFormat
from dsa_edge.runtime.chat.literal_arguments import escape_python_arguments, write_python_arguments
from dsa_edge.runtime.chat.tool_support import ToolSupport, find_support
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import check_schema_size
from dsa_edge.runtime.options import ChatOptions, Function, Json, without_nulls
from dsa_edge.runtime.template import CONTINUE, Messages, TemplateRefusedError
from dsa_edge.runtime.tokenizer import Markup, Spliced, Tokenizer

_RESERVED = {"messages", "tools", "add_generation_prompt", CONTINUE, "raise_exception", "strftime_now"}
_INSTRUCTIONS = "You can call the functions below.\n<tools>{tools}</tools>\nTo call one, answer with "


class History(NamedTuple):
    """What a template is given. The content of a message that was joined from several is a Spliced."""

    messages: list[Json]
    tools: list[Json] | None


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.support = find_support(tokenizer)

    def encode(self, messages: Messages, options: ChatOptions, limit: int | None = None) -> list[int]:
        """Encodes a conversation. If the template refuses it, it gets the fewest repairs that make it acceptable."""
        if taken := (_RESERVED | self.tokenizer.template_tokens.keys()) & options.chat_template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs may not set {min(taken)}.", "chat_template_kwargs")
        check_schema_size([tool.function.parameters for tool in options.tools], "tools")
        effort = options.reasoning_effort
        tools = [] if options.tool_choice == "none" else options.tools
        variables = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
        variables |= options.chat_template_kwargs
        if options.continue_final_message:
            if options.add_generation_prompt:
                raise RequestError(f"{CONTINUE} and add_generation_prompt cannot both be true. Drop one.", CONTINUE)
            if messages[-1].get("tool_calls"):
                raise RequestError("The last message ends in a tool call, so it cannot be continued.", CONTINUE)
            variables[CONTINUE] = True
        answer_follows = options.add_generation_prompt is not False
        history = _history(messages, [tool.as_sent for tool in tools], self.support)
        if not history.tools and self.tokenizer.has_tool_template and any("tool_calls" in m for m in history.messages):
            history = history._replace(tools=[])  # which chooses the template that can write them

        def encoded(history: History) -> list[int]:
            given = variables | {"tools": history.tools}
            return self.tokenizer.encode_chat(history.messages, answer_follows, given, limit)

        try:
            return encoded(history)
        except TemplateRefusedError:
            for repaired in _repaired(history):
                with suppress(TemplateRefusedError):
                    return encoded(repaired)
            raise


def _history(messages: Messages, tools: Sequence[Json], support: ToolSupport) -> History:
    if tools and support.form is None:
        raise _unknown_form("tools", "Leave the tools out")
    turns = [_turn(dict(message), index, support) for index, message in enumerate(messages)]
    if not support.tool_role:
        turns = list(_results_as_user(turns))
    if not tools or support.tools_variable or support.form is None:
        return History(turns, list(tools) or None)
    system = turns.pop(0) if turns[0]["role"] == "system" else {"role": "system", "content": ""}
    functions = [Function.model_validate(tool["function"]).model_dump(exclude_none=True) for tool in tools]
    listed = json.dumps(functions, ensure_ascii=False)
    if support.system_tools:
        return History([system | {"tools": listed}, *turns], None)
    example = {"name": "NAME", "arguments": support.form.example}
    told = Spliced([_INSTRUCTIONS.format(tools=listed), *_written([example], support.form), "."])
    return History([system | {"content": _joined([system["content"], told])}, *turns], None)


def _turn(message: Json, index: int, support: ToolSupport) -> Json:
    turn = without_nulls(message)
    turn.setdefault("content", "")
    roles = {"developer": "system", "tool": support.tool_role or "tool"}
    turn["role"] = roles.get(turn["role"], turn["role"])
    if reasoning := turn.get("reasoning_content") or turn.pop("reasoning", None):
        turn |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read it by either name
    param = f"messages[{index}].tool_calls"
    calls = [_call(call, param, support) for call in turn.pop("tool_calls", ())]
    if not calls:
        return turn
    if support.call_input:
        return turn | {"tool_calls": calls} | ({"content": None} if support.call_input.null_content else {})
    if support.form is None:
        raise _unknown_form(param, "Send the call as the message's text")
    return turn | {"content": Spliced([turn["content"], *_written([call["function"] for call in calls], support.form)])}


def _unknown_form(param: str, fix: str) -> RequestError:
    reason = "this model's chat template has a form of tool call that cannot be read"
    return RequestError(f"{param} is not supported: {reason}. {fix}.", param, "unsupported_parameter")


def _call(call: Json, param: str, support: ToolSupport) -> Json:
    """Converts a call to what the template takes. Arguments that are not a JSON object stay text."""
    try:
        name = call["function"]["name"]
        given = call["function"].get("arguments") or {}
    except (KeyError, TypeError) as error:
        raise RequestError(f"A call in {param} has no function with a name. Send it as it came.", param) from error
    arguments = given
    if isinstance(given, str):
        with suppress(ValueError, TypeError):
            parsed = from_json(given)
            arguments = {} if parsed is None else parsed
    if not isinstance(arguments, Mapping):
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        arguments = text if support.text_arguments else {"arguments": text}
    elif support.form and support.form.pythonic:
        if support.call_input:
            arguments = escape_python_arguments(arguments, support.call_input.escaped_quote)
        else:
            arguments = write_python_arguments(arguments)
    elif support.call_input is None or support.call_input.json_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {"name": name, "arguments": arguments}}


def _written(functions: Sequence[Json], form: ToolCallFormat) -> list[str]:
    """Writes calls whose arguments are text, in pieces."""
    pieces: list[str] = []
    for function in functions:
        opening = form.joint if pieces else form.opening
        pieces += Markup(opening), function["name"], Markup(form.middle), function["arguments"]
    return [*pieces, Markup(form.closing)]


def _results_as_user(turns: Sequence[Json]) -> Iterator[Json]:
    for role, run in groupby(turns, lambda turn: turn["role"]):
        if role == "tool":
            results = [Spliced(["The function returned: ", turn["content"]]) for turn in run]
            yield {"role": "user", "content": _joined(results, "\n")}
        else:
            yield from run


def _joined(contents: Sequence[Any], between: str = "\n\n") -> Spliced:
    return Spliced([piece for content in contents if content for piece in (between, content)][1:])


def _repaired(history: History) -> Iterator[History]:
    useful = [repair for repair in _REPAIRS if repair(history) != history]
    for count in range(1, len(useful) + 1):
        for chosen in combinations(useful, count):
            repaired = history
            for repair in chosen:
                repaired = repair(repaired)
            yield repaired


def _short_ids(history: History) -> History:
    """Shortens ids to nine letters and digits, as Mistral's templates require."""

    def short(given: str | None) -> str:
        fits = given and len(given) == len(PROBE_ID) and given.isascii() and given.isalnum()
        return given if given and fits else hashlib.sha256(repr(given).encode()).hexdigest()[: len(PROBE_ID)]

    def repaired(turn: Json) -> Json:
        if "tool_calls" in turn:
            return turn | {"tool_calls": [call | {"id": short(call.get("id"))} for call in turn["tool_calls"]]}
        return turn | {"tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn

    return history._replace(messages=list(map(repaired, history.messages)))


def _named_results(history: History) -> History:
    """Gives each result its function's name, which FunctionGemma's template wants and OpenAI's API omits."""
    names: dict[str | None, str] = {}
    turns = []
    for turn in history.messages:
        names |= {call.get("id"): call["function"]["name"] for call in turn.get("tool_calls", ())}
        name = names.get(turn.get("tool_call_id")) if turn["role"] == "tool" else None
        turns.append({"name": name} | turn if name else turn)
    return history._replace(messages=turns)


def _whole_tools(history: History) -> History:
    """Gives each tool a description and parameters, which some templates read and OpenAI's API does not require."""

    def whole(function: Json) -> Json:
        parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
        return function | {"description": function.get("description", ""), "parameters": parameters}

    return history._replace(tools=history.tools and [t | {"function": whole(t["function"])} for t in history.tools])


def _one_call_a_turn(history: History) -> History:
    """Gives each call a turn of its own, followed by its result."""
    turns: list[Json] = []
    later: list[Json] = []  # the turns of calls that wait for their results
    for turn in history.messages:
        if turn["role"] == "tool" and later:
            ids = [waiting["tool_calls"][0].get("id") for waiting in later]
            turns.append(later.pop(ids.index(turn["tool_call_id"]) if turn.get("tool_call_id", 0) in ids else 0))
        elif turn["role"] != "tool":
            turns += later
            later = []
        calls = turn.get("tool_calls", ())
        if len(calls) > 1:
            later = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls]
            later[0] = turn | {"tool_calls": calls[:1]}
        else:
            turns.append(turn)
    return history._replace(messages=turns + later)


def _taking_turns(history: History) -> History:
    """Puts one system message first, and then makes the user and the assistant alternate."""
    system = [turn for turn in history.messages if turn["role"] == "system"]
    turns: list[Json] = []
    for turn in system + [turn for turn in history.messages if turn["role"] != "system"]:
        role = turn["role"]
        previous = turns[-1]["role"] if turns else "system"
        if turns and role == previous != "tool" and "tool_calls" not in turns[-1]:
            turns[-1] = turns[-1] | turn | {"content": _joined([turns[-1]["content"], turn["content"]])}
            continue
        if missing := {("system", "assistant"): "user", ("tool", "user"): "assistant"}.get((previous, role)):
            turns.append({"role": missing, "content": "."})  # some templates refuse an empty turn
        turns.append(turn)
    return history._replace(messages=turns)


def _without_system(history: History) -> History:
    """Moves the system's text before the user's first."""
    system = [turn["content"] for turn in history.messages if turn["role"] == "system"]
    if not system:
        return history
    turns = [turn for turn in history.messages if turn["role"] != "system"]
    first = turns.pop(0) if turns and turns[0]["role"] == "user" else {"role": "user", "content": ""}
    return history._replace(messages=[first | {"content": _joined([*system, first["content"]])}, *turns])


_REPAIRS: list[Callable[[History], History]] = [
    _short_ids,
    _named_results,
    _whole_tools,
    _one_call_a_turn,
    _taking_turns,
    _without_system,
]
