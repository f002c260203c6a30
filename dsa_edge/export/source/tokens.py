"""A checkpoint's tokenizer with the tokens that transformers gives it, and the tokens that end an answer."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import transformers

from dsa_edge.bundle.store import TOKENIZER_FILE, TextAssets
from dsa_edge.checkpoint_weights import AGAIN
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.reference import quietly
from dsa_edge.export.source.chat_settings import names_a_token
from dsa_edge.files import read_text
from dsa_edge.hub import ModelFiles, read_json
from dsa_edge.runtime.template import ChatTemplate, TemplateRefusedError

_TOKEN_FILES = (TOKENIZER_FILE, "special_tokens_map.json", "added_tokens.json")
_SETTINGS_FILE = "tokenizer_config.json"
_TOKEN_LISTS = (
    "added_tokens_decoder",
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QUESTION = "7305118264"  # digits, which no template's filter changes
_ANSWER = "9152847730"


def read_tokenizer(files: ModelFiles, rows: int, needed: str, optional: Collection[str]) -> tuple[str, dict[str, int]]:
    """Returns the text of tokenizer.json, with the tokens that the files beside it add, and its vocabulary.

    The embedding has `rows`. A token beyond them is spelled out as text if it is `optional`, or if only those other
    files list it and the text `needed` does not hold it. Any other is an error.
    """
    path = files.newest(TOKENIZER_FILE)
    if not path.is_file():
        raise DsaEdgeError(f"{path.parent} has no {TOKENIZER_FILE}. Save the tokenizer there with save_pretrained().")
    definition = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise DsaEdgeError(f"{path} is not a tokenizer ({error}). {AGAIN}") from error

    def is_spare(number: int, content: str) -> bool:
        is_unused = tokenizer.token_to_id(content) is None and content not in needed
        return number >= rows and (content in optional or is_unused)

    own = _as_json(tokenizer.get_added_tokens_decoder())
    added = _as_json({n: token for n, token in _added_tokens(files).items() if not is_spare(n, token.content)})
    if added != own:
        definition = json.dumps(json.loads(definition) | {"added_tokens": added}, ensure_ascii=False)
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    vocabulary = tokenizer.get_vocab()
    if max(vocabulary.values()) >= rows:
        raise DsaEdgeError(
            f"The tokenizer has {len(vocabulary):,} tokens, and the model {rows:,}. "
            "Use the tokenizer that belongs to this model."
        )
    return definition, vocabulary


def turn_ends(text: TextAssets, template_tokens: dict[str, str]) -> set[int]:
    """The tokens with which the chat templates end an answer: the first added token after one."""
    listed = json.loads(text.tokenizer).get("added_tokens") or []
    added = {token["content"]: token["id"] for token in listed if token["content"].strip()}
    pattern = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")
    templates = [ChatTemplate(source, template_tokens) for source in (text.template, text.tool_template) if source]
    hits = [pattern.search(ending) for template in templates for ending in _after_answers(template)]
    return {added[hit[0]] for hit in hits if hit}


def _after_answers(template: ChatTemplate) -> Iterator[str]:
    """What the template writes after an answer that ends a chat, and between an answer and the next question.

    Some templates refuse a chat with no system message or no list of tools, and others one with them.
    """
    question = {"role": "user", "content": _QUESTION}
    answer = {"role": "assistant", "content": _ANSWER}
    system = {"role": "system", "content": "Be brief."}
    for opening, following, tools in product([[], [system]], [[], [question]], [None, list[object]()]):
        with suppress(TemplateRefusedError):
            chat = template.render([*opening, question, answer, *following], bool(following), {"tools": tools})
            yield chat.partition(_ANSWER)[2].partition(_QUESTION)[0]


def _token_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a tokenizer's settings that adds tokens. The rest could only keep transformers from loading it."""
    lists = {key: settings[key] for key in _TOKEN_LISTS if key in settings}
    named = {key: value for key, value in settings.items() if names_a_token(key)}
    spelled = {key: value for key, value in named.items() if value and isinstance(value, str)}
    typed = {key: value | {"__type": "AddedToken"} for key, value in named.items() if isinstance(value, dict)}
    return lists | spelled | {key: value for key, value in typed.items() if value.get("content")}


def _added_tokens(files: ModelFiles) -> dict[int, tokenizers.AddedToken]:
    """transformers' added tokens, by id. It is shown each file of the adapter's, or else of the base's."""
    with TemporaryDirectory() as folder, quietly():
        for path in filter(Path.is_file, map(files.newest, _TOKEN_FILES)):
            Path(folder, path.name).write_text(read_text(path), encoding="utf-8")
        Path(folder, _SETTINGS_FILE).write_text(json.dumps(_token_settings(read_json(files.newest(_SETTINGS_FILE)))))
        try:
            return dict(transformers.PreTrainedTokenizerFast.from_pretrained(folder).added_tokens_decoder)
        except Exception as error:  # transformers raises many kinds for a bad file
            raise DsaEdgeError(
                f"transformers cannot load the tokenizer of {files.source.model} ({error}). "
                "Correct its tokenizer_config.json."
            ) from error


def _as_json(tokens: dict[int, tokenizers.AddedToken]) -> list[dict[str, object]]:
    return [
        {"id": number, "content": tokens[number].content, **{flag: getattr(tokens[number], flag) for flag in _FLAGS}}
        for number in sorted(tokens)
    ]
