"""Translates llama.cpp's and vLLM's own request parameters into ours, so that their clients work unchanged."""

from typing import Any

from dsa_edge.runtime.options import Json, schema_format
from dsa_edge.serve.protocol.errors import ApiError

_REPEAT_LAST_N = 64  # llama.cpp's default
# Parameters that we lack, each with the value at which it does nothing. Any other value is refused by name.
_NO_EFFECT: Json = {
    "bad_words": [],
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
    "spaces_between_special_tokens": True,
    "tfs_z": 1,
    "timings_per_token": False,
    "top_n_sigma": -1,
    "typ_p": 1,
    "typical_p": 1,
    "use_beam_search": False,
    "xtc_probability": 0,
}
# Each of these tunes a sampler above, and so does nothing while that is off.
_TUNING = {
    "dry_allowed_length",
    "dry_base",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "mirostat_eta",
    "mirostat_tau",
    "xtc_threshold",
}


def translated(body: Json) -> Json:
    """Returns a body without nulls in our own terms."""
    body = {key: value for key, value in body.items() if key not in _TUNING and _NO_EFFECT.get(key) != value}
    if "repeat_penalty" in body:
        body.setdefault("repeat_last_n", _REPEAT_LAST_N)
        _replace(body, "repeat_penalty", "repetition_penalty", body["repeat_penalty"])
    for name in ("json_schema", "guided_json"):
        if name in body:
            _replace(body, name, "response_format", schema_format(body[name]))
    if isinstance(wanted := body.get("structured_outputs"), dict) and wanted.keys() == {"json"}:
        _replace(body, "structured_outputs", "response_format", schema_format(wanted["json"]))
    return body


def _replace(body: Json, theirs: str, ours: str, value: Any) -> None:
    del body[theirs]
    if body.setdefault(ours, value) != value:
        raise ApiError(f"{theirs} and {ours} set the same thing differently. Give one of them.", theirs)
