"""What an answer must follow, and how it is parsed: its schema, its tools and its reasoning."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.chat.pruning import answer_schema, tool_schemas
from dsa_edge.runtime.chat.reasoning import ReasoningFormat
from dsa_edge.runtime.chat.tool_parser import ToolParser
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import Grammar, GrammarMatcher, Matcher, Vocabulary, check_schema_size, json_rule
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import REASONING_BUDGETS, AllowedTools, Json, NamedTool, Options
from dsa_edge.runtime.output_processor import OutputProcessor, StopStrings
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.tokenizer import Tokenizer


@dataclass(frozen=True)
class AnswerPlan:
    schema: Json | None = None  # that the answer's text must follow
    calls: ToolParser | None = None
    required: bool = False  # the answer must be a call
    reasoning: ReasoningFormat | None = None
    call_schemas: Mapping[str, str] = field(default_factory=dict)  # by tool, the whole schema of its calls, as JSON
    choices: Sequence[str] = ()  # of which the answer's text must be one

    @classmethod
    def of_text(cls, options: Options) -> "AnswerPlan":
        form = options.response_format
        if form is None or form.type == "text":
            return cls(choices=options.guided_choice)
        if options.guided_choice:
            raise RequestError("guided_choice and response_format both bind the answer. Give one.", "guided_choice")
        schema = form.json_schema.schema_ if form.json_schema else {"type": "object"}
        check_schema_size([schema], "response_format")
        return cls(answer_schema(schema))

    def in_chat(self, options: Options, encoder: ChatEncoder, prompt: Sequence[int]) -> "AnswerPlan":
        """Returns this plan with a chat's reasoning and tools."""
        budget = REASONING_BUDGETS[options.reasoning_effort] if options.reasoning_effort else None
        plan = replace(
            self, reasoning=ReasoningFormat.of(encoder.tokenizer, prompt, budget, options.continue_final_message)
        )
        functions = {tool.function.name: tool.function for tool in options.tools}
        mode, names = _tool_choice(options)
        required = mode in ("required", "named")
        forbidden = mode == "none" or not names
        if not functions.keys() >= set(names) or (required and not names):
            raise RequestError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        form = encoder.support.form
        if form is None or (not functions and mode != "none"):
            return plan
        schemas = {}
        if not forbidden:
            for name in dict.fromkeys(names):
                functions[name], schemas[name] = tool_schemas(functions[name])
        chosen = [functions[name] for name in (functions if forbidden else names)]
        several = options.parallel_tool_calls and mode != "named"
        calls = ToolParser(form, chosen, several, encoder.tokenizer, forbidden)
        if forbidden and self.binds_text:  # which leaves no room for a call
            return plan
        plan = replace(plan, schema=None, choices=()) if required else plan
        return replace(plan, calls=calls, required=required, call_schemas=schemas)

    def check_stops(self, options: Options, tokenizer: Tokenizer) -> None:
        """Refuses a stop that could cut a schema's JSON or a choice. A special token may stop, so is in no choice."""
        if not self.binds_text:
            return
        if special := tokenizer.special_in("\0".join(self.choices)):
            raise RequestError(f"A choice spells the special token {min(special)}. Reword it.", "guided_choice")
        spelled_ids = [tokenizer.spell([token]) for token in options.stop_token_ids]
        for param, texts in (("stop", options.stops), ("stop_token_ids", spelled_ids)):
            if any(text not in tokenizer.special_in(text) for text in texts):
                message = f"{param} is not supported: it would cut the JSON or the choice that was asked for."
                raise RequestError(message, param, "unsupported_parameter")

    @property
    def binds_text(self) -> bool:
        return self.schema is not None or bool(self.choices)

    @property
    def guided(self) -> bool:
        """Whether a grammar holds from the answer's start."""
        return self.required or self.binds_text

    @property
    def may_call(self) -> bool:
        return bool(self.calls and self.calls.most)

    @property
    def has_grammar(self) -> bool:
        return self.may_call or self.binds_text

    def grammar(self, vocabulary: Vocabulary) -> Grammar:
        rules = {}
        params = []
        if self.calls and self.may_call:
            rules["calls"] = self.calls.rules(vocabulary, self.guided)
            params.append("tools")
        if self.schema is not None:
            rules["answer"] = f"answer: {json_rule(self.schema)}"
            params.append("response_format")
        if self.choices:
            rules["answer"] = "answer: " + " | ".join(map(_lark_string, self.choices))
            params.append("guided_choice")
        start = f"({' | '.join(rules)})"
        if self.guided and self.reasoning and self.reasoning.expected:  # the grammar skips from this tag to the answer
            start = rf"({vocabulary.literal(self.reasoning.opening)} /\s{{1,4}}/?)? {start}"
        return Grammar("\n".join([f"start: {start}", *rules.values()]), " or ".join(params))

    def relaxed_grammar(self, vocabulary: Vocabulary) -> Grammar:
        """Returns the grammar without the keywords that cannot be enforced. It raises if a tool is still refused."""
        assert self.calls
        calls = self.calls.relaxed()
        if _refusal(vocabulary, calls):
            for function in calls.functions.values():
                if error := _refusal(vocabulary, calls.keeping([function])):
                    raise RequestError(f"The tool {function.name} is refused. {error}", "tools", error.code)
        return replace(self, calls=calls).grammar(vocabulary)

    def compiled(
        self,
        grammar: Grammar,
        compile_: Callable[[Grammar], Matcher],
        relax: Callable[[], Grammar],
        relaxed: Recent[Grammar],
    ) -> Matcher:
        """Compiles the grammar, or the relaxed one if its tools are refused. Most can be enforced whole.

        `relaxed` remembers the relaxed ones, since a conversation sends the same tools with every turn.
        """
        if not (self.calls and self.may_call):
            return compile_(grammar)
        strict = [function.strict for function in self.calls.functions.values()]
        key = hashlib.sha256(repr((grammar, strict)).encode()).digest()
        if known := relaxed.get(key):
            return compile_(known)
        try:
            return compile_(grammar)
        except RequestError as error:
            if error.code != "invalid_schema":
                raise
        return compile_(relaxed.put(key, relax()))

    def stop_strings(self, options: Options, tokenizer: Tokenizer) -> StopStrings:
        stops = [] if self.binds_text else options.stops
        return StopStrings(stops, tokenizer.special_in("\0".join(stops)))

    def output_processor(
        self,
        decode: Callable[[int], str],
        logits_processor: LogitsProcessor,
        stops: StopStrings,
        matcher: Matcher | None,
        room: int,
    ) -> OutputProcessor:
        """Builds the answer's parser. It may have `room` tokens, and bounded reasoning leaves half of them."""
        logits_processor.constraint = matcher if self.guided else None
        reasoning = self.reasoning
        if reasoning and self.guided and not reasoning.expected:
            reasoning = None
        if reasoning and reasoning.budget:
            reasoning = replace(reasoning, budget=min(reasoning.budget, room // 2))
        return OutputProcessor(decode, logits_processor, stops, self.calls, matcher, reasoning, self.call_schemas)


def _lark_string(text: str) -> str:
    """Quotes a text as JSON does. Lark takes neither a pair of surrogates nor a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _tool_choice(options: Options) -> tuple[str, list[str]]:
    """Returns the mode of `tool_choice`, and the names of the tools that it allows."""
    choice = options.tool_choice
    if isinstance(choice, AllowedTools):
        return choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    if isinstance(choice, NamedTool):
        return "named", [choice.function.name]
    return choice, [tool.function.name for tool in options.tools]


def _refusal(vocabulary: Vocabulary, calls: ToolParser) -> RequestError | None:
    try:
        GrammarMatcher(vocabulary, Grammar(f"start: calls\n{calls.rules(vocabulary)}", "tools"))
    except RequestError as error:
        return error
    return None
