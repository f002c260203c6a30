"""Translates llama.cpp's and vLLM's own request parameters into ours, so that their clients work unchanged."""

from typing import Any

from dsa_edge.runtime.options import Json, schema_format
from dsa_edge.serve.protocol.errors import ApiError

_REPEAT_LAST_N = 64  # llama.cpp's default
# Parameters that we lack, each with the value at which it does nothing. Any other value is refused by name.
_NO_EFFECT: Json = {
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "grammar": "",
    "id_slot": -1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "mirostat": 0,
    "n_keep": 0,
    "n_probs": 0,
    "skip_special_tokens": True,
    "tfs_z": 1,
    "timings_per_token": False,
    "top_n_sigma": -1,
    "typical_p": 1,
    "use_beam_search": False,
    "xtc_probability": 0,
}


def translated(body: Json) -> Json:
    """Returns a body without nulls in our own terms."""
    body = {key: value for key, value in body.items() if _NO_EFFECT.get(key) != value}
    if "repeat_penalty" in body:
        body.setdefault("repeat_last_n", _REPEAT_LAST_N)
        _replace(body, "repeat_penalty", "repetition_penalty", body["repeat_penalty"])
    if "json_schema" in body:
        _replace(body, "json_schema", "response_format", schema_format(body["json_schema"]))
    return body


def _replace(body: Json, theirs: str, ours: str, value: Any) -> None:
    del body[theirs]
    if body.setdefault(ours, value) != value:
        raise ApiError(f"{theirs} and {ours} set the same thing differently. Give one of them.", theirs)
