"""From a request's options to what chooses and reads its answer's tokens. Python and the daemon share all of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.chat.thinking import Thinking
from dsa_edge.runtime.chat.tool_parser import ToolParser
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import GrammarMatcher, Vocabulary, check_schema_size, json_rule
from dsa_edge.runtime.logits_processors import LogitsProcessor, TokenConstraint
from dsa_edge.runtime.options import THOUGHT_BUDGETS, AllowedTools, ChatOptions, Json, NamedTool, SamplingOptions
from dsa_edge.runtime.output_processor import OutputProcessor

Matcher = TypeVar("Matcher", bound=TokenConstraint)


class GrammarSource(NamedTuple):
    lark: str
    param: str  # the part of the request that it came from


@dataclass(frozen=True)
class AnswerPlan:
    schema: Json | None = None  # that the answer's text must follow
    calls: ToolParser | None = None
    required: bool = False  # the answer must be a call
    thinking: Thinking | None = None

    @classmethod
    def of_text(cls, options: SamplingOptions) -> "AnswerPlan":
        if (form := options.response_format) is None or form.type == "text":
            return cls()
        if options.stop or options.stop_token_ids:
            param = "stop" if options.stop else "stop_token_ids"
            message = f"{param} is not supported: it would cut the JSON that response_format asks for."
            raise RequestError(message, param, "unsupported_parameter")
        schema = form.json_schema.schema_ if form.json_schema else {"type": "object"}
        check_schema_size([schema], "response_format")
        return cls(schema)

    def in_chat(self, options: ChatOptions, encoder: ChatEncoder, prompt: Sequence[int], room: int) -> "AnswerPlan":
        """`room` is the most tokens that the answer may have. A bounded thought leaves half of them."""
        effort, tokenizer = options.reasoning_effort, encoder.tokenizer
        thinking = Thinking.of(tokenizer, prompt, min(THOUGHT_BUDGETS[effort], room // 2) if effort else None)
        choice, functions = options.tool_choice, {tool.function.name: tool.function for tool in options.tools}
        if isinstance(choice, AllowedTools):
            mode, names = str(choice.allowed_tools.mode), [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode, names = ("named", [choice.function.name]) if isinstance(choice, NamedTool) else (choice, [*functions])
        required, forbidden = mode in ("required", "named"), mode == "none" or not names
        if functions.keys() < {*functions, *names} or (required and not names):
            raise RequestError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        if not functions and mode != "none":
            return replace(self, thinking=thinking)
        chosen = [functions[name] for name in (functions if forbidden else names)]
        for function in () if forbidden else chosen:
            if function.parameters.get("type", "object") != "object":
                raise RequestError(f'The parameters of the tool {function.name} must have the type "object".', "tools")
        several = options.parallel_tool_calls and mode != "named"
        calls = ToolParser(encoder.support.form, chosen, several, tokenizer, forbidden)
        if forbidden and self.schema is not None:  # the schema leaves no room for a call
            return replace(self, thinking=thinking)
        return AnswerPlan(None if required else self.schema, calls, required, thinking)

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
            rules["calls"], params = self.calls.rules(vocabulary), ["tools"]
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
        for function in calls.functions.values():
            try:
                GrammarMatcher(vocabulary, f"start: calls\n{calls.keeping([function]).rules(vocabulary)}", "tools")
            except RequestError as error:
                raise RequestError(f"The tool {function.name} is refused. {error}", "tools", error.code) from None
        return replace(self, calls=calls).grammar(vocabulary)

    def compiled(
        self, grammar: GrammarSource, compile_: Callable[[str, str], Matcher], relax: Callable[["AnswerPlan"], Any]
    ) -> Matcher:
        """Most tools can be enforced whole, so their keywords are looked into only after a refusal."""
        try:
            return compile_(*grammar)
        except RequestError as error:
            if error.code != "invalid_schema" or not self.may_call:
                raise
        return compile_(*relax(self))

    def reader(
        self,
        decode: Callable[[int], str],
        chooser: LogitsProcessor,
        stops: Sequence[str],
        matcher: TokenConstraint | None,
        stop_tokens: Collection[int],
    ) -> OutputProcessor:
        chooser.constraint, later = (matcher, None) if self.guided else (None, matcher)
        thinking = None if self.guided and self.thinking and not self.thinking.expected else self.thinking
        return OutputProcessor(decode, chooser, stops, self.calls, later, thinking, stop_tokens)
