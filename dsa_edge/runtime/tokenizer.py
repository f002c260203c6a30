"""Text to tokens, and tokens to text that never ends inside a character."""

import codecs
import json
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import tokenizers

from dsa_edge.bundle.store import TextAssets
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.template import ChatTemplate, Messages, in_parts

_SLICE = 16_384  # characters


class TooManyTokensError(DsaEdgeError):
    """The text is so far past a limit that it was not tokenized to its end."""


def _too_many_tokens(limit: int) -> TooManyTokensError:
    return TooManyTokensError(f"The text has far more than {limit:,} tokens. Shorten it.")


class Markup(str):
    """Text of ours inside a message. Special tokens count as such in it."""


class _ImageMark:
    """Where a message has an image."""


IMAGE = _ImageMark()


class Spliced(list[Any]):
    """A message's text in pieces, of which some may be Markup or IMAGE."""


class Tokenizer:
    def __init__(self, assets: TextAssets, template_tokens: Mapping[str, str]) -> None:
        self._inner = tokenizers.Tokenizer.from_str(assets.tokenizer)
        self._inner.no_truncation()
        self._inner.no_padding()
        self._template = ChatTemplate(assets.template, template_tokens) if assets.template else None
        self._tool_template = ChatTemplate(assets.tool_template, template_tokens) if assets.tool_template else None
        self._sources = f"{assets.template}{assets.tool_template}"
        self.template_tokens = template_tokens
        added = self._inner.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        self._special_ids = frozenset(self._special.values())
        self._lock = threading.Lock()
        spellings = sorted(map(re.escape, self._special), key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(spellings) or '(?!)'})")
        self.longest_token = max(map(len, self._inner.get_vocab()))  # in characters
        probe = self._inner.encode("a")
        self.opening: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]  # BOS, if it has one
        self.has_template = self._template is not None
        self.has_tool_template = self._tool_template is not None

    def template_mentions(self, text: str) -> bool:
        return text in self._sources

    def has_token(self, spelling: str) -> bool:
        return self._inner.token_to_id(spelling) is not None

    def special_in(self, text: str) -> dict[str, int]:
        """Finds the special tokens that a text spells."""
        return {spelling: self._special[spelling] for spelling in self._special_pattern.findall(text)}

    def spell(self, tokens: Sequence[int]) -> str:
        """Decodes tokens, the special ones included."""
        text: str = self._inner.decode(tokens, skip_special_tokens=False)
        return text

    def encode_markup(self, text: str) -> list[int]:
        """Encodes a tag that follows other text, so with no space of the tokenizer's before it."""
        tokens = self._encode(f"\n{text}", special=True)
        return next(tokens[at:] for at in range(len(tokens) - 1, -1, -1) if at == 0 or text in self.spell(tokens[at:]))

    def encode_special(self, text: str) -> list[int]:
        """Encodes text of ours, in which special tokens count as such."""
        return self._encode(text, special=True)

    def encode_plain(self, text: str) -> list[int]:
        """Encodes text in which nothing is special."""
        return self._encode(text, special=False)

    def encode_raw(self, text: str, limit: int | None = None) -> list[int]:
        """Encodes a prompt that the user formatted, in which special tokens count as such.

        Text with far more tokens than `limit` may raise TooManyTokensError.
        """
        self._check_length(text, limit)
        tokens = self._encode(text, special=True)
        return tokens if tokens[: len(self.opening)] == self.opening else self.opening + tokens

    def render_chat(self, messages: Messages, answer_follows: bool, variables: Mapping[str, Any] | None = None) -> str:
        if self._template is None:
            raise DsaEdgeError("This model has no chat template. Use `run --raw`, or raw=True in Python.")
        with_tools = variables is not None and variables.get("tools") is not None
        template = self._tool_template if self._tool_template and with_tools else self._template
        return template.render(messages, answer_follows, variables)

    def encode_chat(
        self,
        messages: Messages,
        answer_follows: bool = True,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """Encodes a conversation. A special token spelled out in a message or a variable stays text."""
        marker = secrets.token_hex(8)  # inside each such spelling, it tells it apart from the template's own
        image = secrets.token_hex(8)

        def marked(value: Any) -> Any:
            if value is IMAGE:
                return image
            if isinstance(value, Markup):
                return str(value)
            if isinstance(value, Spliced):
                return "".join(map(marked, value))
            if isinstance(value, str):
                return self._special_pattern.sub(lambda hit: marker.join(hit[0]), value)
            if isinstance(value, Mapping):
                return {marked(key): marked(item) for key, item in value.items()}
            return list(map(marked, value)) if isinstance(value, Sequence) else value

        characters = len(json.dumps([messages, variables], ensure_ascii=False, default=str)) // 2
        if limit is not None and characters > limit * self.longest_token:
            raise _too_many_tokens(limit)
        turns = [in_parts(turn, image) if image in str(turn.get("content")) else turn for turn in marked(messages)]
        text = self.render_chat(turns, answer_follows, marked(variables))
        self._check_length(text.replace(marker, ""), limit)
        if marker not in text:
            return self._encode(text, special=True)
        tokens = []
        for piece in self._special_pattern.split(text):
            special = piece in self._special
            tokens += [self._special[piece]] if special else self.encode_plain(piece.replace(marker, ""))
        return tokens

    def without_special(self, text: str) -> str:
        return self._special_pattern.sub("", text)

    def decoder(self, after: Sequence[int] = ()) -> Callable[[int], str]:
        """Makes a Detokenizer. `after` is the tokens that it continues, for their spacing."""
        return Detokenizer(self._inner, self._special_ids, after)

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields text as soon as it is whole."""
        yield from filter(None, map(self.decoder(after), tokens))

    def _check_length(self, text: str, limit: int | None) -> None:
        """Refuses a text far past `limit`, counting by slices to be cheap. A cut adds tokens, hence the margin."""
        if limit is not None and len(text) > max(8 * limit, _SLICE):
            count = 0
            for start in range(0, len(text), _SLICE):
                count += len(self._encode(text[start : start + _SLICE], special=True))
                if count > 2 * limit + self.longest_token:
                    raise _too_many_tokens(limit)

    def _encode(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DsaEdgeError(f"The text is not UTF-8, at character {error.start}. Convert it.") from error
        with self._lock:
            self._inner.encode_special_tokens = not special  # the library's name for "as plain text"
            tokens: list[int] = self._inner.encode(text, add_special_tokens=False).ids
        return tokens


_CONTEXT_TOKENS = 8  # of a prompt: enough for the answer's spacing, and for a character that the prompt left open
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Detokenizer:
    """Gives each token's text, or nothing until a character is whole. Bytes that are not UTF-8 become U+FFFD.

    The library's own stream cannot do this. With byte fallback, one bad byte spoils its whole run of byte tokens,
    text that was already sent included, and the stream then raises. So the library only sees whole characters.
    """

    def __init__(self, inner: tokenizers.Tokenizer, special: Collection[int], after: Sequence[int] = ()) -> None:
        self._inner = inner
        self._special = special
        self._join = inner.decoder.decode if inner.decoder else " ".join
        self._byte_level = self._join(["Ã©"]) == "é"
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: list[str] = []  # the latest pieces, on which the spacing of the next depends
        latest = islice((token for token in reversed(after) if token not in special), _CONTEXT_TOKENS)
        for token in reversed(list(latest)):
            self(token)

    @property
    def pending(self) -> bool:
        """Whether a character has begun, and is not yet whole."""
        return bool(self._utf8.getstate()[0])

    def __call__(self, token: int) -> str:
        piece = None if token in self._special else self._inner.id_to_token(token)
        if piece is None:
            return ""
        if self._byte_level:
            spelled = all(character in _BYTE_OF for character in piece)  # an added token may be plain text
            return self._utf8.decode(bytes(map(_BYTE_OF.__getitem__, piece)) if spelled else piece.encode())
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return self._text(_as_byte_tokens(self._utf8.decode(bytes.fromhex(byte[1]))))
        return self._text([*_as_byte_tokens(self._utf8.decode(b"", final=True)), piece])

    def _text(self, pieces: list[str]) -> str:
        if not pieces:
            return ""
        previous = self._previous
        self._previous = pieces
        text: str = self._join(previous + pieces)
        return text[len(self._join(previous)) :] if previous else text


def _as_byte_tokens(text: str) -> list[str]:
    return [f"<0x{byte:02X}>" for byte in text.encode()]
