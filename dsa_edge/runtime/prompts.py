"""A bundle's prompts as tokens, checked against the context. No back end is needed for that."""

from collections.abc import Mapping
from typing import TypeAlias

from dsa_edge.backends.memory import MIN_CONTEXT
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.template import Messages
from dsa_edge.runtime.tokenizer import Tokenizer

DEFAULT_CONTEXT = 4096

Prompt: TypeAlias = str | Messages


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
        self.max_characters = self.context * self.tokenizer.longest_token  # more cannot fit, so is not tokenized

    def encode(self, prompt: Prompt, raw: bool = False) -> list[int]:
        """A string is one message from the user or, with `raw`, the text to continue."""
        if raw and not isinstance(prompt, str):
            raise DsaEdgeError("A raw prompt is a string. Drop raw=True to send messages.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(k), str) for k in ("role", "content")
            ):
                raise DsaEdgeError("A message is malformed. Give each a 'role' and a 'content', both strings.")
        characters = sum(len(message["content"]) for message in messages)
        if characters == 0:
            raise DsaEdgeError("The prompt is empty. Give some text.")
        if characters > self.max_characters:
            raise DsaEdgeError(f"The prompt is far longer than the context of {self.context:,} tokens. Shorten it.")
        tokens = self.tokenizer.encode_raw(messages[0]["content"]) if raw else self.tokenizer.encode_chat(messages)
        if not tokens:
            raise DsaEdgeError("The prompt has no tokens. Give some text.")
        if len(tokens) > self.context:
            fix = f", or use --context {len(tokens)} or more" if len(tokens) <= self._limit else ""
            raise DsaEdgeError(
                f"The prompt has {len(tokens):,} tokens, and the context holds {self.context:,}. "
                f"Shorten it{fix} (the model's limit is {self._limit:,})."
            )
        return tokens
