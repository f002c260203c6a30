"""Prepares a request, for Python and the daemon alike. No back end is needed for that.

`Preprocessor.preprocess` renders and tokenizes a prompt, and plans its answer. `Prompts.make_request` then reads its
images and compiles its grammar. Python does both in process, and the daemon has workers do what a client can make slow.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from dsa_edge.backends.memory import MIN_CONTEXT
from dsa_edge.bundle.store import Bundle, TextAssets
from dsa_edge.description.architecture import Architecture
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.answer_plan import AnswerPlan
from dsa_edge.runtime.chat import overflow
from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.engine.request_state import Request, SparsitySelection, Usage
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.grammar import Grammar, GrammarMatcher, Matcher, Vocabulary
from dsa_edge.runtime.images.parts import ImageInput, question_of, take_images
from dsa_edge.runtime.images.reader import NO_IMAGES, ImageReader, Run, Shown
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import Json, Options
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.template import Messages
from dsa_edge.runtime.tokenizer import Tokenizer, TooManyTokensError

DEFAULT_CONTEXT = 4096
_RELAXED_GRAMMARS = 16  # that are remembered
_CHAT_ONLY = ("tools", "reasoning_effort", "chat_template_kwargs", "continue_final_message", "add_generation_prompt")
_EMPTY = "The prompt is empty. Give some text."
_DENSE = SparsitySelection(Sparsity())

Prompt: TypeAlias = str | Messages
Result = TypeVar("Result")


def check_context(context: int | None, limit: int) -> int:
    """Returns the context that was asked for, or the default one."""
    if context is None:
        return min(DEFAULT_CONTEXT, limit)
    if not MIN_CONTEXT <= context <= limit:
        raise DsaEdgeError(
            f"--context {context} is out of range. Choose from {MIN_CONTEXT} to the model's limit, {limit:,}."
        )
    return context


class Preprocessed(NamedTuple):
    tokens: list[int]  # with one for each image
    shown: Shown | None
    plan: AnswerPlan
    dropped: Collection[int] = ()  # the indices of the messages that were left out


class Preprocessor:
    """The part of the preparation that needs no weights, so that a worker process can hold it."""

    def __init__(
        self,
        text: TextAssets,
        template_tokens: Mapping[str, str],
        architecture: Architecture,
        vocabulary: Vocabulary,
        context: int,
    ) -> None:
        self.tokenizer = Tokenizer(text, template_tokens)
        self.architecture = architecture
        self.vocabulary = vocabulary
        self.context = context
        self.max_characters = context * self.tokenizer.longest_token  # more cannot fit, so is not tokenized

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def preprocess(
        self, prompt: Any, options: Options, limit: int | None = None, image_tokens: Mapping[int, int] | None = None
    ) -> Preprocessed:
        """Tokenizes a prompt, drops what its options allow, checks its length, and plans its answer.

        `image_tokens` is from `Prompts.count_image_tokens`. The other arguments are those of `tokenize`.
        """
        options.check_length()
        shown = None
        dropped: Collection[int] = ()
        can_drop = False
        if options.raw:
            tokens = self.tokenize(prompt, options, limit)
        else:
            messages, images = self._take_images(prompt, options)
            if options.on_overflow == "drop-oldest":
                encode = partial(self._encode_chat, options=options, limit=self.context)
                room = overflow.prompt_room(options, self.context)
                dropped, tokens = overflow.drop_oldest(messages, encode, room, image_tokens)
            else:
                can_drop = bool(overflow.find_cuts(messages))
                tokens = self._encode_chat(messages, options, limit)
            kept = [image for image in images if image.message not in dropped]
            shown = Shown(kept, question_of(messages), can_drop) if kept else None
        if tokens is None or len(tokens) > self.context:
            raise self._too_long(options, len(tokens or ()), can_drop)
        if not tokens:
            raise RequestError(_EMPTY, _param(options))
        plan = AnswerPlan.of_text(options)
        if not options.raw:
            plan = plan.in_chat(options, self.encoder, tokens)
        plan.check_stops(options, self.tokenizer)
        return Preprocessed(tokens, shown, plan, dropped)

    def tokenize(self, prompt: Any, options: Options, limit: int | None = None) -> list[int] | None:
        """Returns the tokens of messages, or of a raw prompt's text or tokens.

        It returns None for a prompt with far more tokens than `limit`, before they are all counted.
        """
        if not options.raw:
            return self._encode_chat(self._take_images(prompt, options)[0], options, limit)
        if not isinstance(prompt, str):
            if not all(0 <= token < self.vocabulary.size for token in prompt):
                raise RequestError(f"The prompt has a token outside 0 to {self.vocabulary.size - 1}.", "prompt")
            return list(prompt)
        if len(prompt) > self.max_characters:
            return None
        try:
            return self.tokenizer.encode_raw(prompt, limit)
        except TooManyTokensError:
            return None

    def grammar(self, plan: AnswerPlan) -> Grammar:
        return plan.grammar(self.vocabulary)

    def relaxed_grammar(self, plan: AnswerPlan) -> Grammar:
        return plan.relaxed_grammar(self.vocabulary)

    def _take_images(self, given: Messages, options: Options) -> tuple[list[Json], list[ImageInput]]:
        try:
            messages, images = take_images(given, options.image_detail, options.image_bits, options.image_channels)
        except DsaEdgeError as error:
            raise RequestError(str(error), "messages", "invalid_image") from error
        if images and not self.architecture.vision:
            raise RequestError(NO_IMAGES, "messages", "unsupported_parameter")
        return messages, images

    def _encode_chat(self, messages: Messages, options: Options, limit: int | None) -> list[int] | None:
        try:
            return self.encoder.encode(messages, options, limit)
        except TooManyTokensError:
            return None
        except RequestError:
            raise
        except (DsaEdgeError, RecursionError) as error:
            raise RequestError(str(error), "messages", "template_error") from error

    def _too_long(self, options: Options, count: int = 0, can_drop: bool = False) -> RequestError:
        """Makes the error of a prompt that the context cannot hold. With no `count`, it is far too long."""
        message = f"The prompt is far longer than the context of {self.context:,} tokens. Shorten it."
        if count:
            limit = self.architecture.max_context
            fix = f", or use --context {count} or more" if count <= limit else ""
            message = (
                f"The prompt has {count:,} tokens, and the context holds {self.context:,}. "
                f"Shorten it{fix} (the model's limit is {limit:,})."
            )
        return overflow.context_exceeded(message, _param(options), can_drop)


class Executor(Protocol):
    """Runs the work whose cost a prompt's author controls."""

    @property
    def decode_image(self) -> Run | None: ...

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a function with a `Preprocessor`, and then those arguments."""

    def compile(self, grammar: Grammar) -> Matcher: ...


class _InProcess(NamedTuple):
    """The executor of a program, which trusts its own schemas and images."""

    preprocessor: Preprocessor
    decode_image: None = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(self.preprocessor, *arguments)

    def compile(self, grammar: Grammar) -> Matcher:
        return GrammarMatcher(self.preprocessor.vocabulary, grammar)


class Prompts(Preprocessor):
    """Makes the engine's requests of a bundle's prompts."""

    def __init__(self, bundle: Bundle, context: int | None = None) -> None:
        architecture = bundle.manifest.architecture
        context = check_context(context, architecture.max_context)
        super().__init__(bundle.text, bundle.manifest.template_tokens, architecture, Vocabulary(bundle), context)
        self.images = ImageReader(bundle, self.tokenizer, context) if architecture.vision else None
        self._relaxed = Recent[Grammar](_RELAXED_GRAMMARS)

    def prepare(self, prompt: Prompt, options: Options, selection: SparsitySelection = _DENSE) -> Request:
        """Prepares a program's request in process. A string is a user's message or, with `raw`, text to continue."""
        prompt = self._checked(prompt, options)
        executor = _InProcess(self)
        preprocessed = self.preprocess(prompt, options)
        if image_tokens := self.count_image_tokens(preprocessed, options, executor):
            preprocessed = self.preprocess(prompt, options, image_tokens=image_tokens)
        return self.make_request(preprocessed, options, selection, executor)

    def encode(self, prompt: Prompt, raw: bool = False, options: Options | None = None) -> list[int]:
        """Returns a prompt's tokens, with one for each image."""
        options = (options or Options()).model_copy(update={"raw": raw})
        return self.preprocess(self._checked(prompt, options), options).tokens

    def count_image_tokens(self, preprocessed: Preprocessed, options: Options, executor: Executor) -> dict[int, int]:
        """Counts the tokens that images add to each message, if they may decide what is dropped."""
        if not (preprocessed.shown and self.images and options.on_overflow == "drop-oldest"):
            return {}
        added = self.images.added_tokens(preprocessed.shown, options.image_rate or 1, executor.decode_image)
        total = len(preprocessed.tokens) + sum(added.values())
        return added if preprocessed.dropped or total > overflow.prompt_room(options, self.context) else {}

    def make_request(
        self, preprocessed: Preprocessed, options: Options, selection: SparsitySelection, executor: Executor
    ) -> Request:
        """Reads a prompt's images, compiles its grammar, and builds its processors."""
        tokens, shown, plan, dropped = preprocessed
        images = None
        if shown and self.images:
            rate = options.image_rate or 1
            images = self.images.prompt(tokens, shown, rate, options.image_tolerance, executor.decode_image)
            tokens = images.longest
        logits_processor = LogitsProcessor(
            options, tokens, self.vocabulary.size, options.logprobs, self.vocabulary.stop_tokens
        )
        matcher = None
        if plan.has_grammar:
            grammar = executor.call(Preprocessor.grammar, plan)
            relax = partial(executor.call, Preprocessor.relaxed_grammar, plan)
            matcher = plan.compiled(grammar, executor.compile, relax, self._relaxed)
        continues = options.raw or options.continue_final_message  # the first token's spacing then depends on them
        decode = self.tokenizer.decoder(tokens if continues else ())
        room = min(options.max_tokens, self.context - len(tokens))
        stops = plan.stop_strings(options, self.tokenizer)
        return Request(
            tokens,
            options.max_tokens,
            logits_processor,
            plan.output_processor(decode, logits_processor, stops, matcher, room),
            selection,
            priority=options.priority or 0,
            reuse=options.reuse_cache,
            images=images,
            matcher=matcher,
            usage=Usage(dropped_messages=len(dropped)),
        )

    def _checked(self, prompt: Prompt, options: Options) -> Prompt:
        """Checks a program's prompt, which no body's schema has. Returns it as messages, or as text if it is raw."""
        for name in _CHAT_ONLY:
            if options.raw and getattr(options, name):
                raise DsaEdgeError(f"{name} goes through the chat template, which a raw prompt skips. Drop one.")
        if options.raw and not isinstance(prompt, str):
            raise DsaEdgeError("A raw prompt is a string. Drop raw=True, or --raw, to send messages or images.")
        messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if not all(map(_is_message, messages)):
            raise DsaEdgeError("A message is malformed. Give each a 'role' and a 'content', both strings.")
        characters = _characters([message.get("content") or "" for message in messages])
        if characters == 0:
            raise DsaEdgeError(_EMPTY)
        if characters > self.max_characters and options.on_overflow == "error":
            raise self._too_long(options, can_drop=bool(overflow.find_cuts(messages)))
        return prompt if options.raw else messages


def _param(options: Options) -> str:
    return "prompt" if options.raw else "messages"


def _characters(content: Any) -> int:
    """Counts the characters of a text, a part or a list of those. An image counts as one."""
    if isinstance(content, list):
        return sum(map(_characters, content))
    text = content.get("text") if isinstance(content, Mapping) else content
    return len(text) if isinstance(text, str) else 1


def _is_message(message: Any) -> bool:
    """Whether it has a role and text. A turn of tool calls needs no text."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and "tool_calls" in message)
