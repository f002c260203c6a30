"""What a checkpoint says about text: its tokenizer, its chat templates, the tokens that end an answer, and sampling."""

import json
import re
from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import transformers

from dsa_edge.bundle.manifest import SamplingDefaults
from dsa_edge.bundle.store import TEMPLATE_FILE, TOKENIZER_FILE, TextAssets
from dsa_edge.checkpoint_weights import AGAIN
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.reference import quietly
from dsa_edge.files import read_text
from dsa_edge.hub import ModelFiles, read_json
from dsa_edge.lora.config import validated
from dsa_edge.runtime.template import ChatTemplate, TemplateRefusedError

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# transformers has saved the key to a user's account beside the tokens, as use_auth_token.
_TOKEN_NAME = re.compile(r"(?!(.*_)?(auth|access|api|hf)_token$).+_token")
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


def read_templates(files: ModelFiles) -> tuple[str | None, str | None]:
    """Returns the default template and the one for tools. Each is the adapter's if it has one, and else the base's."""
    named = ChainMap(*map(_templates_in, files.folders))
    return named.get("default", named.get("tool_use")), named.get("tool_use")


def _templates_in(folder: Path) -> dict[str, str]:
    """Reads a folder's templates by name. As in transformers, files replace those of tokenizer_config.json."""
    options = read_json(folder / "tokenizer_config.json")
    files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_TEMPLATE}
    named = {name: read_text(path) for name, path in files.items() if path.is_file()}
    if named:
        return named
    given = read_json(folder / "chat_template.json").get("chat_template") or options.get("chat_template") or {}
    if not isinstance(given, list):
        return given if isinstance(given, dict) else {"default": given}
    try:
        return {entry["name"]: entry["template"] for entry in given}
    except (KeyError, TypeError) as error:
        raise DsaEdgeError(f"A chat_template in {folder} lacks its name or its template. Correct it.") from error


def template_tokens(files: ModelFiles) -> dict[str, str]:
    """Reads bos_token and the like. tokenizer_config.json outranks the other file, and an adapter its base."""
    names = "special_tokens_map.json", "tokenizer_config.json"
    paths = [folder / name for folder in reversed(files.folders) for name in names]
    options = {key: value for path in paths for key, value in read_json(path).items()}
    extra = options.get("extra_special_tokens")
    given = {**options, **(extra if isinstance(extra, dict) else {})}
    spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in given.items()}
    return {key: value for key, value in spelled.items() if names_a_token(key) and value and isinstance(value, str)}


def names_a_token(key: str) -> bool:
    return bool(_TOKEN_NAME.fullmatch(key))


def sampling_defaults(settings: dict[str, Any], path: Path) -> SamplingDefaults | None:
    """Reads the sampling options among the `settings` of generation_config.json."""
    values = {key: settings[key] for key in SamplingDefaults.model_fields if settings.get(key) is not None}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    elif settings.get("do_sample"):
        values.setdefault("temperature", 1)  # as transformers does
    if values.get("top_k") == -1:  # which is how vLLM writes no limit
        values["top_k"] = 0
    return validated(SamplingDefaults, values, path) if values else None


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
    """Returns the tokens with which the chat templates end an answer: the first added token after one."""
    listed = json.loads(text.tokenizer).get("added_tokens") or []
    added = {token["content"]: token["id"] for token in listed if token["content"].strip()}
    pattern = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")
    templates = [ChatTemplate(source, template_tokens) for source in (text.template, text.tool_template) if source]
    hits = [pattern.search(ending) for template in templates for ending in _after_answers(template)]
    return {added[hit[0]] for hit in hits if hit}


def _after_answers(template: ChatTemplate) -> Iterator[str]:
    """Yields what the template writes after a chat's last answer, and between an answer and the next question.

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
    """Keeps the settings that add tokens. The rest could only keep transformers from loading the tokenizer."""
    lists = {key: settings[key] for key in _TOKEN_LISTS if key in settings}
    named = {key: value for key, value in settings.items() if names_a_token(key)}
    spelled = {key: value for key, value in named.items() if value and isinstance(value, str)}
    typed = {key: value | {"__type": "AddedToken"} for key, value in named.items() if isinstance(value, dict)}
    return lists | spelled | {key: value for key, value in typed.items() if value.get("content")}


def _added_tokens(files: ModelFiles) -> dict[int, tokenizers.AddedToken]:
    """Returns transformers' added tokens by id, from each file of the adapter's, or else of the base's."""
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
