"""What a checkpoint says about chatting: its templates, the tokens that they name, and how to sample."""

import re
from collections import ChainMap
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dsa_edge.bundle.manifest import SamplingDefaults
from dsa_edge.bundle.store import TEMPLATE_FILE
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import read_text
from dsa_edge.hub import ModelFiles, read_json

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# transformers has saved the key to a user's account beside the tokens, as use_auth_token.
_TOKEN_NAME = re.compile(r"(?!(.*_)?(auth|access|api|hf)_token$).+_token")


def read_templates(files: ModelFiles) -> tuple[str | None, str | None]:
    """The default template and the one for tools. Each is the adapter's if it has one, and else the base's."""
    named = ChainMap(*map(_templates_in, files.folders))
    return named.get("default", named.get("tool_use")), named.get("tool_use")


def _templates_in(folder: Path) -> dict[str, str]:
    """By name. As in transformers, files replace those of tokenizer_config.json."""
    options = read_json(folder / "tokenizer_config.json")
    files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_TEMPLATE}
    named = {name: read_text(path) for name, path in files.items() if path.is_file()}
    if not named and (
        given := read_json(folder / "chat_template.json").get("chat_template") or options.get("chat_template")
    ):
        try:
            listed = {entry["name"]: entry["template"] for entry in given} if isinstance(given, list) else given
        except (KeyError, TypeError) as error:
            raise DsaEdgeError(f"A chat_template in {folder} lacks its name or its template. Correct it.") from error
        named = listed if isinstance(listed, dict) else {"default": listed}
    return named


def template_tokens(files: ModelFiles) -> dict[str, str]:
    """bos_token and the like. tokenizer_config.json outranks the other file, and an adapter's outrank the base's."""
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
    """`settings` are those of generation_config.json."""
    values = {key: settings[key] for key in SamplingDefaults.model_fields if settings.get(key) is not None}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    elif settings.get("do_sample"):
        values.setdefault("temperature", 1)  # as transformers does
    if values.get("top_k") == -1:  # which is how vLLM writes no limit
        values["top_k"] = 0
    try:
        return SamplingDefaults.model_validate(values) if values else None
    except ValidationError as error:
        raise DsaEdgeError(f"{path} is invalid: {explain(error)}. Correct it.") from error
