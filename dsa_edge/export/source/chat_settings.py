"""What a checkpoint says about chatting: its templates, the tokens that they name, and how to sample."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dsa_edge.bundle.manifest import SamplingDefaults
from dsa_edge.bundle.store import TEMPLATE_FILE
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.files import read_text
from dsa_edge.hub import read_json

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def read_templates(folder: Path, options: dict[str, Any]) -> tuple[str | None, str | None]:
    """The default one and the one for tools. As in transformers, files replace those of tokenizer_config.json."""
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
    return named.get("default", named.get("tool_use")), named.get("tool_use")


def template_tokens(options: dict[str, Any]) -> dict[str, str]:
    """bos_token and the like."""
    extra = options.get("extra_special_tokens")
    given = {**options, **(extra if isinstance(extra, dict) else {})}
    spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in given.items()}
    return {key: value for key, value in spelled.items() if key.endswith("_token") and value and isinstance(value, str)}


def sampling_defaults(settings: dict[str, Any], path: Path) -> SamplingDefaults | None:
    """`settings` are those of generation_config.json."""
    values = {key: settings[key] for key in SamplingDefaults.model_fields if settings.get(key) is not None}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    if values.get("top_k") == -1:  # which is how vLLM writes no limit
        values["top_k"] = 0
    try:
        return SamplingDefaults.model_validate(values) if values else None
    except ValidationError as error:
        raise DsaEdgeError(f"{path} is invalid: {explain(error)}. Correct it.") from error
