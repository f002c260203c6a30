"""A checkpoint's tokenizer with the tokens that transformers gives it, and the tokens that end an answer."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
import transformers

from dsa_edge.bundle.store import TOKENIZER_FILE, TextAssets
from dsa_edge.checkpoint_weights import AGAIN
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.reference import quietly
from dsa_edge.files import read_text
from dsa_edge.hub import ModelFiles
from dsa_edge.runtime.template import ChatTemplate, TemplateRefusedError

_TOKEN_FILES = (TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QUESTION = "CONTENTOFAQUESTION"
_ANSWER = "CONTENTOFANANSWER"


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
    """The tokens with which the chat templates end an answer: for each, the first added token after one."""
    listed = json.loads(text.tokenizer).get("added_tokens") or []
    added = {token["content"]: token["id"] for token in listed if token["content"].strip()}
    pattern = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")
    templates = [ChatTemplate(source, template_tokens) for source in (text.template, text.tool_template) if source]
    hits = [pattern.search(_after_an_answer(template)) for template in templates]
    return {added[hit[0]] for hit in hits if hit}


def _after_an_answer(template: ChatTemplate) -> str:
    """What the template writes after the last answer of a chat, and then what it writes before a next question."""
    question = {"role": "user", "content": _QUESTION}
    answer = {"role": "assistant", "content": _ANSWER}
    try:
        chats = [template.render(turns, False) for turns in ([question, answer], [question, answer, question])]
    except TemplateRefusedError:
        return ""
    return "".join(chat.partition(_ANSWER)[2].partition(_QUESTION)[0] for chat in chats)


def _added_tokens(files: ModelFiles) -> dict[int, tokenizers.AddedToken]:
    """transformers' added tokens, by id. It is shown each file of the adapter's, or else of the base's."""
    with TemporaryDirectory() as folder, quietly():
        for path in filter(Path.is_file, map(files.newest, _TOKEN_FILES)):
            Path(folder, path.name).write_text(read_text(path), encoding="utf-8")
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
