"""A bundle's prompts as tokens, checked against the context. No back end is needed for that."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

from dsa_edge.backends.memory import MIN_CONTEXT
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.answer_plan import RELAXED_GRAMMARS, AnswerPlan, GrammarSource
from dsa_edge.runtime.chat.history import ChatEncoder
from dsa_edge.runtime.grammar import GrammarMatcher, Vocabulary
from dsa_edge.runtime.images.parts import question_of, take_images
from dsa_edge.runtime.images.prompt import ImagePrompt
from dsa_edge.runtime.images.reader import NO_IMAGES, ImageReader, Shown
from dsa_edge.runtime.options import ChatOptions, Options
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.template import Messages
from dsa_edge.runtime.tokenizer import IMAGE, Spliced, Tokenizer

DEFAULT_CONTEXT = 4096
_CHAT_ONLY = ("tools", "reasoning_effort", "chat_template_kwargs", "continue_final_message", "add_generation_prompt")

Prompt: TypeAlias = str | Messages


class PreparedPrompt(NamedTuple):
    tokens: list[int]
    plan: AnswerPlan  # what its answer is held to
    matcher: GrammarMatcher | None
    images: ImagePrompt | None


def check_context(context: int | None, limit: int) -> int:
    """The context asked for, or the default one."""
    if context is None:
        return min(DEFAULT_CONTEXT, limit)
    if not MIN_CONTEXT <= context <= limit:
        raise DsaEdgeError(
            f"--context {context} is out of range. Choose from {MIN_CONTEXT} to the model's limit, {limit:,}."
        )
    return context


class Prompts:
    def __init__(self, bundle: Bundle, context: int | None = None) -> None:
        self._limit = limit = bundle.manifest.architecture.max_context
        self.context = check_context(context, limit)
        self.tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
        self._vocabulary = Vocabulary(bundle)
        self._relaxed = Recent[GrammarSource](RELAXED_GRAMMARS)
        self.images = ImageReader(bundle, self.tokenizer, self.context) if bundle.manifest.architecture.vision else None
        self.max_characters = self.context * self.tokenizer.longest_token  # more cannot fit, so is not tokenized

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def prepare(self, prompt: Prompt, options: Options) -> PreparedPrompt:
        """A program trusts its own schemas and images, so no worker is used."""
        raw = options.raw
        if raw and (chat_only := [name for name, value in options if name in _CHAT_ONLY and value]):
            raise DsaEdgeError(f"{chat_only[0]} goes through the chat template, which a raw prompt skips. Drop one.")
        (tokens, images), plan = self._encode(prompt, raw, options), AnswerPlan.of_text(options)
        plan = plan.stopping_at(options.stops, self.tokenizer)
        if not raw:
            plan = plan.in_chat(options, self._encoder, tokens, min(options.max_tokens, self.context - len(tokens)))
        if (grammar := plan.grammar(self._vocabulary)) is None:
            return PreparedPrompt(tokens, plan, None, images)
        relax = partial(AnswerPlan.relaxed_grammar, vocabulary=self._vocabulary)
        matcher = plan.compiled(grammar, partial(GrammarMatcher, self._vocabulary), relax, self._relaxed)
        return PreparedPrompt(tokens, plan, matcher, images)

    def encode(self, prompt: Prompt, raw: bool = False, options: ChatOptions | None = None) -> list[int]:
        """A string is one message from the user or, with `raw`, the text to continue."""
        return self._encode(prompt, raw, Options.model_construct(**dict(options or ())))[0]

    def _encode(self, prompt: Prompt, raw: bool, options: Options) -> tuple[list[int], ImagePrompt | None]:
        if raw and not isinstance(prompt, str):
            raise DsaEdgeError("A raw prompt is a string. Drop raw=True, or --raw, to send messages or images.")
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, images = take_images(given, options.image_detail, options.image_bits, options.image_channels)
        if images and not self.images:
            raise DsaEdgeError(NO_IMAGES)
        if not all(map(_is_message, messages)):
            raise DsaEdgeError("A message is malformed. Give each a 'role' and a 'content', both strings.")
        characters = sum(_characters(message.get("content") or "") for message in messages)
        if characters == 0:
            raise DsaEdgeError("The prompt is empty. Give some text.")
        if characters > self.max_characters:
            raise DsaEdgeError(f"The prompt is far longer than the context of {self.context:,} tokens. Shorten it.")
        tokens = self.tokenizer.encode_raw(messages[0]["content"]) if raw else self._encoder.encode(messages, options)
        if not tokens:
            raise DsaEdgeError("The prompt has no tokens. Give some text.")
        if len(tokens) > self.context:
            fix = f", or use --context {len(tokens)} or more" if len(tokens) <= self._limit else ""
            raise DsaEdgeError(
                f"The prompt has {len(tokens):,} tokens, and the context holds {self.context:,}. "
                f"Shorten it{fix} (the model's limit is {self._limit:,})."
            )
        if not (images and self.images):
            return tokens, None
        shown = Shown(images, question_of(messages))
        image_prompt = self.images.prompt(tokens, shown, options.image_rate or 1, options.image_tolerance)
        return image_prompt.longest, image_prompt


def _characters(content: str | Spliced) -> int:
    return len(content) if isinstance(content, str) else sum(1 if piece is IMAGE else len(piece) for piece in content)


def _is_message(message: Any) -> bool:
    """A turn of tool calls needs no text."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | Spliced) or (
        message.get("content") is None and "tool_calls" in message
    )
