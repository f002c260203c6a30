"""From a request's options to what chooses and reads its answer's tokens. Python and the daemon share all of it."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.chat.pruning import answer_schema, tool_schemas
from dsa_edge.runtime.chat.reasoning import ReasoningFormat
from dsa_edge.runtime.chat.tool_parser import ToolParser
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import GrammarMatcher, Matcher, Vocabulary, check_schema_size, json_rule
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import THOUGHT_BUDGETS, AllowedTools, ChatOptions, Json, NamedTool, SamplingOptions
from dsa_edge.runtime.output_processor import OutputProcessor
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.stop_strings import StopStrings
from dsa_edge.runtime.tokenizer import Tokenizer

RELAXED_GRAMMARS = 16  # that are remembered
_CONTINUED_TOKENS = 8

Compiled = TypeVar("Compiled", bound=Matcher)


class GrammarSource(NamedTuple):
    lark: str
    param: str  # the part of the request that it came from


@dataclass(frozen=True)
class AnswerPlan:
    schema: Json | None = None  # that the answer's text must follow
    calls: ToolParser | None = None
    required: bool = False  # the answer must be a call
    thinking: ReasoningFormat | None = None
    call_schemas: Mapping[str, str] = field(default_factory=dict)  # by tool, the whole schema of its calls, as JSON
    special_stops: Mapping[str, int] = field(default_factory=dict)  # the special tokens that the stop strings spell
    stop_token_ids: Sequence[int] = ()  # that were given beside the schema
    continued: Sequence[int] = ()  # the end of a message that the answer continues

    @classmethod
    def of_text(cls, options: SamplingOptions) -> "AnswerPlan":
        if (form := options.response_format) is None or form.type == "text":
            return cls()
        schema = form.json_schema.schema_ if form.json_schema else {"type": "object"}
        check_schema_size([schema], "response_format")
        return cls(answer_schema(schema), stop_token_ids=options.stop_token_ids)

    def in_chat(self, options: ChatOptions, encoder: ChatEncoder, prompt: Sequence[int], room: int) -> "AnswerPlan":
        """`room` is the most tokens that the answer may have. A bounded thought leaves half of them."""
        effort, tokenizer = options.reasoning_effort, encoder.tokenizer
        budget = min(THOUGHT_BUDGETS[effort], room // 2) if effort else None
        thinking = ReasoningFormat.of(tokenizer, prompt, budget, options.continue_final_message)
        plan = replace(
            self, thinking=thinking, continued=prompt[-_CONTINUED_TOKENS:] if options.continue_final_message else ()
        )
        choice, functions = options.tool_choice, {tool.function.name: tool.function for tool in options.tools}
        if isinstance(choice, AllowedTools):
            mode, names = str(choice.allowed_tools.mode), [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode, names = ("named", [choice.function.name]) if isinstance(choice, NamedTool) else (choice, [*functions])
        required, forbidden = mode in ("required", "named"), mode == "none" or not names
        if functions.keys() < {*functions, *names} or (required and not names):
            raise RequestError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        if (form := encoder.support.form) is None or (not functions and mode != "none"):
            return plan
        schemas = {}
        for name in () if forbidden else dict.fromkeys(names):
            functions[name], schemas[name] = tool_schemas(functions[name])
        chosen = [functions[name] for name in (functions if forbidden else names)]
        several = options.parallel_tool_calls and mode != "named"
        calls = ToolParser(form, chosen, several, tokenizer, forbidden)
        if forbidden and self.schema is not None:  # the schema leaves no room for a call
            return plan
        return replace(
            plan, schema=None if required else self.schema, calls=calls, required=required, call_schemas=schemas
        )

    def stopping_at(self, stops: Sequence[str], tokenizer: Tokenizer) -> "AnswerPlan":
        """Beside a schema only special tokens may be stops. JSON has none, so they stop nothing."""
        if self.schema is None:
            return replace(self, special_stops=tokenizer.special_in("\0".join(stops)))
        spelled_ids = [tokenizer.spell([token]) for token in self.stop_token_ids]
        for param, texts in (("stop", stops), ("stop_token_ids", spelled_ids)):
            if any(text not in tokenizer.special_in(text) for text in texts):
                message = f"{param} is not supported: it would cut the JSON that response_format asks for."
                raise RequestError(message, param, "unsupported_parameter")
        return self

    @property
    def guided(self) -> bool:
        """Whether a grammar holds from the answer's start."""
        return self.required or self.schema is not None

    @property
    def may_call(self) -> bool:
        return bool(self.calls and self.calls.most)

    def grammar(self, vocabulary: Vocabulary) -> GrammarSource | None:
        rules, params = dict[str, str](), list[str]()
        if self.calls and self.may_call:
            rules["calls"], params = self.calls.rules(vocabulary, self.guided), ["tools"]
        if self.schema is not None:
            rules["answer"], params = f"answer: {json_rule(self.schema)}", [*params, "response_format"]
        if not rules:
            return None
        start = f"({' | '.join(rules)})"
        if self.guided and self.thinking and self.thinking.expected:  # the grammar skips from this tag to the answer
            start = rf"({vocabulary.literal(self.thinking.opening)} /\s{{1,4}}/?)? {start}"
        return GrammarSource("\n".join([f"start: {start}", *rules.values()]), " or ".join(params))

    def relaxed_grammar(self, vocabulary: Vocabulary) -> GrammarSource | None:
        """For when `grammar` is refused. What a strict tool or a limit does not allow raises, with the tool's name."""
        assert self.calls
        calls = self.calls.relaxed()
        if self._refusal(vocabulary, calls):
            for function in calls.functions.values():
                if error := self._refusal(vocabulary, calls.keeping([function])):
                    raise RequestError(f"The tool {function.name} is refused. {error}", "tools", error.code)
        return replace(self, calls=calls).grammar(vocabulary)

    @staticmethod
    def _refusal(vocabulary: Vocabulary, calls: ToolParser) -> RequestError | None:
        try:
            GrammarMatcher(vocabulary, f"start: calls\n{calls.rules(vocabulary)}", "tools")
        except RequestError as error:
            return error
        return None

    def compiled(
        self,
        grammar: GrammarSource,
        compile_: Callable[[str, str], Compiled],
        relax: Callable[["AnswerPlan"], Any],
        relaxed: Recent[GrammarSource],
    ) -> Compiled:
        """Most tools can be enforced whole, so their keywords are looked into only after a refusal.

        `relaxed` remembers what came of that, since a conversation sends the same tools with every turn.
        """
        if not (self.calls and self.may_call):
            return compile_(*grammar)
        strict = [function.strict for function in self.calls.functions.values()]
        key = hashlib.sha256(repr((grammar, strict)).encode()).digest()
        if (known := relaxed.get(key)) is None:
            try:
                return compile_(*grammar)
            except RequestError as error:
                if error.code != "invalid_schema":
                    raise
            relaxed.put(key, known := relax(self))
        return compile_(*known)

    def output_processor(
        self,
        decode: Callable[[int], str],
        logits_processor: LogitsProcessor,
        stops: Sequence[str],
        matcher: Matcher | None,
        stop_tokens: Collection[int],
    ) -> OutputProcessor:
        for token in self.continued:  # the spacing of the answer's first token depends on them
            decode(token)
        logits_processor.constraint = matcher if self.guided else None
        thinking = None if self.guided and self.thinking and not self.thinking.expected else self.thinking
        return OutputProcessor(
            decode,
            logits_processor,
            StopStrings(stops if self.schema is None else (), self.special_stops),
            self.calls,
            matcher,
            thinking,
            stop_tokens,
            self.call_schemas,
        )
