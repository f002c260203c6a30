"""From a request to a job: its tokens, its sampling and its grammar. One thread does this, beside the engine's."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.allowance import Allowances
from dsa_edge.serve.choosing import Chooser
from dsa_edge.serve.errors import ApiError, unsupported
from dsa_edge.serve.grammar import Constraint, Vocabulary, check_size, json_rule
from dsa_edge.serve.job import Job
from dsa_edge.serve.policy import Asked, turns_of
from dsa_edge.serve.reading import Reader
from dsa_edge.serve.schema import ChatRequest, CompletionRequest, Conversation, Generation, NamedTool
from dsa_edge.serve.tools import Calls, find_format, template_inputs

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_TEMPLATE_S_OWN = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}


class Intake:
    def __init__(self, bundle: Bundle, prompts: Prompts, allowances: Allowances) -> None:
        self.prompts, self._bundle, self.allowances = prompts, bundle, allowances
        self.worker = ThreadPoolExecutor(1, "intake")  # a tokenizer is not for two threads at once
        self._tokenizer, self._format = prompts.tokenizer, find_format(prompts.tokenizer)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Made when first needed, since it takes a second and tens of megabytes."""
        return Vocabulary(self._bundle)

    def chat_tokens(self, request: Conversation) -> list[int]:
        if not self._tokenizer.has_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        if taken := {*_TEMPLATE_S_OWN, *self._bundle.manifest.template_tokens} & set(request.chat_template_kwargs):
            raise ApiError(f"chat_template_kwargs may not set {min(taken)}.", "chat_template_kwargs")
        check_size([tool.function.parameters for tool in request.tools], "tools")
        messages, tools = template_inputs(request, self._format)
        variables = {**request.chat_template_kwargs, "tools": tools}
        try:
            self._check_characters(len(json.dumps([messages, variables], ensure_ascii=False)) // 2, "messages")
            return self._tokenizer.encode_chat(messages, variables=variables)
        except ApiError:
            raise
        except (DsaEdgeError, RecursionError) as error:
            raise ApiError(str(error), "messages") from error

    def text_tokens(self, prompt: str) -> list[int]:
        self._check_characters(len(prompt), "prompt")
        return self._tokenizer.encode_raw(prompt)

    def chat(self, request: ChatRequest) -> Job:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        tokens, calls = self._fitting(self.chat_tokens(request), "messages"), self._calls(request)
        chooser = self._chooser(request, tokens, request.top_logprobs if request.logprobs else None)
        answer, stops, after_trigger = self._answer_rule(request), _stops(request), None
        if calls and request.tool_choice != "auto":
            chooser.constraint, stops = self._constraint("calls", calls.rules(self.vocabulary, False), "tools"), []
        elif calls and answer:
            if self._format.tag is None:
                raise unsupported("response_format", "this model's calls are bare JSON too, so set tool_choice")
            rules = f"{answer}\n{calls.rules(self.vocabulary, False)}"
            chooser.constraint = self._constraint("calls | answer", rules, "tools or response_format")
        elif calls:
            after_trigger = self._constraint("calls", calls.rules(self.vocabulary, True), "tools")
        elif answer:
            chooser.constraint = self._constraint("answer", answer, "response_format")
        reader = Reader(self._tokenizer.decoder(), chooser, stops, calls, after_trigger)
        most = request.max_completion_tokens or request.max_tokens or self.prompts.context
        asked = Asked(turns_of([(m.role, m.text) for m in request.messages]), len(tokens), request.temperature)
        return Job(tokens, most, chooser, reader, self.allowances.allow(request, asked))

    def completion(self, request: CompletionRequest) -> Job:
        prompt, size = request.prompt, self._bundle.manifest.architecture.vocabulary
        if request.echo and (request.logprobs is not None or not isinstance(prompt, str)):
            raise unsupported("echo", "it works with a prompt of text, and without logprobs")
        tokens = self._fitting(self.text_tokens(prompt) if isinstance(prompt, str) else prompt, "prompt")
        if not 0 <= min(tokens) <= max(tokens) < size:
            raise ApiError(f"The prompt has a token outside 0 to {size - 1}.", "prompt")
        chooser = self._chooser(request, tokens, request.logprobs)
        if answer := self._answer_rule(request):
            chooser.constraint = self._constraint("answer", answer, "response_format")
        reader = Reader(self._tokenizer.decoder(self._whole_end(tokens)), chooser, _stops(request))
        text = prompt if isinstance(prompt, str) else "".join(self._tokenizer.decode_stream(tokens))
        allowance = self.allowances.allow(request, Asked([[text]], len(tokens), request.temperature))
        return Job(tokens, request.max_tokens or _COMPLETION_TOKENS, chooser, reader, allowance)

    def _whole_end(self, tokens: list[int]) -> list[int]:
        """The prompt, for the answer's spacing, unless it ends inside a character."""
        decode = self._tokenizer.decoder()
        return tokens[-8:] if [decode(token) for token in tokens[-8:]][-1] else []

    def _chooser(self, request: Generation, tokens: list[int], top_logprobs: int | None) -> Chooser:
        """Logprobs spell tokens out, so the vocabulary is made now, and not on the event loop."""
        size = self._bundle.manifest.architecture.vocabulary if top_logprobs is None else self.vocabulary.size
        return Chooser(request, tokens, size, top_logprobs)

    def _calls(self, request: ChatRequest) -> Calls | None:
        choice, functions = request.tool_choice, [tool.function for tool in request.tools]
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        if choice not in ("none", "auto") and not functions:
            raise ApiError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
        if choice == "none" or not functions:
            return None
        if any(function.parameters.get("type", "object") != "object" for function in functions):
            raise ApiError('A tool\'s parameters must have the type "object".', "tools")
        several = request.parallel_tool_calls and not isinstance(choice, NamedTool)
        return Calls(self._format, functions, several, self._tokenizer)

    def _answer_rule(self, request: Generation) -> str | None:
        if (form := request.response_format) is None or form.type == "text":
            return None
        if request.stop:
            raise unsupported("stop", "it would cut the JSON that response_format asks for")
        schema = form.json_schema.schema_ if form.json_schema else {"type": "object"}
        check_size([schema], "response_format")
        return f"answer: {json_rule(schema)}"

    def _constraint(self, start: str, rules: str, param: str) -> Constraint:
        return Constraint(self.vocabulary, f"start: {start}\n{rules}", param)

    def _check_characters(self, count: int, param: str) -> None:
        if count > self.prompts.max_characters:
            raise self._too_long("far more", param)

    def _fitting(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError("The prompt is empty. Give some text.", param)
        if len(tokens) > self.prompts.context:
            raise self._too_long(f"{len(tokens):,}", param)
        return tokens

    def _too_long(self, count: str, param: str) -> ApiError:
        message = f"The context holds {self.prompts.context:,} tokens, and the prompt has {count}. Shorten it."
        return ApiError(message, param, "context_length_exceeded")


def _stops(request: Generation) -> list[str]:
    return [request.stop] if isinstance(request.stop, str) else request.stop
