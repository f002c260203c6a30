"""A checkpoint's weight files: which holds each tensor, and the digest that tells one model from another."""

import hashlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from dsa_edge.bundle.manifest import Source
from dsa_edge.errors import DsaEdgeError
from dsa_edge.hub import ModelFiles, read_json, text_name, weights_folder
from dsa_edge.lora.merge import EMBEDDING, HEAD, Adapter

AGAIN = "Download or copy the checkpoint again."
UNUSED_SUFFIX = "rotary_emb.inv_freq"  # some checkpoints store this table, which follows from their config
_PIECE = 1 << 22  # weights that are held in FP32 at once


def tensor_holders(folder: Path) -> dict[str, Path]:
    """Returns the file that holds each tensor. As in transformers, a single file is preferred to shards."""
    single = folder / "model.safetensors"
    index = {} if single.is_file() else read_json(folder / "model.safetensors.index.json")
    holders: dict[str, Path] = {}
    for path in [folder / name for name in sorted(set(index.get("weight_map", {}).values()))] or [single]:
        if not path.is_file():
            raise DsaEdgeError(f"{path} is missing. dsa-edge reads safetensors only: save the model as such.")
        try:
            with safe_open(path, "pt") as file:
                held = dict.fromkeys(file.keys(), path)
        except SafetensorError as error:
            raise DsaEdgeError(f"{path} is cut or damaged ({error}). {AGAIN}") from error
        if twice := min(held.keys() & holders.keys(), default=None):
            raise DsaEdgeError(f"{twice} is in both {holders[twice].name} and {path.name}. Save the model again.")
        holders |= held
    return holders


def weights_digest(files: ModelFiles) -> str:
    """Returns the SHA-256 of a model's weights, and of its adapter's with the settings that merge them.

    It covers values and not files, so a copy that was sharded again, or widened to FP32, has the same digest.
    Manifests store it, so its definition must never change.
    """
    parts = {}
    for stored, path in tensor_holders(weights_folder(files.source.base or files.source)).items():
        if (name := text_name(stored)) and not name.endswith(UNUSED_SUFFIX):
            parts[name] = _tensor_digest(path, stored)
    if parts.get(f"{HEAD}.weight") == parts.get(f"{EMBEDDING}.weight"):  # a tied head is stored by some tools only
        parts.pop(f"{HEAD}.weight", None)
    if files.adapter:
        adapter = Adapter(files.adapter, base_is_tied=False)
        for key, settings in adapter.merge_settings().items():
            parts[key] = f"{_tensor_digest(adapter.path, key)} {settings}"
    return hashlib.sha256("".join(f"{name} {parts[name]}\n" for name in sorted(parts)).encode()).hexdigest()


def check_weights(recorded: Source, files: ModelFiles) -> str:
    """Refuses files that are not those of a bundle's source, as far as its manifest tells. Returns their digest."""
    found = files.source.model
    if recorded.base and not files.adapter:
        raise DsaEdgeError(
            f"{found} is not this bundle's source: the bundle is of an adapter. Give --reference the adapter."
        )
    digest = weights_digest(files)
    if recorded.sha256 not in (None, digest):
        raise other_weights(found)
    return digest


def other_weights(model: str) -> DsaEdgeError:
    return DsaEdgeError(
        f"{model} is not this bundle's source: its weights differ from those that were exported. "
        "Name the right one with --reference, or export the new weights."
    )


def _tensor_digest(path: Path, name: str) -> str:
    with torch.device("cpu"), safe_open(path, "pt", backend="pread") as file:
        tensor = file.get_tensor(name)
    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    for piece in tensor.flatten().split(_PIECE):
        digest.update(piece.float().numpy().data)
    return digest.hexdigest()
