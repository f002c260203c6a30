"""The ways in which checkpoints store their experts. They are all read as transformers holds them."""

import re
from collections.abc import Collection

import torch
from torch import Tensor

from dsa_edge.export.families.llama import Take

_FUSED = re.compile(r"(?P<module>.*\.experts)\.(?P<matrix>gate_up|down)_proj")
_GRANITE = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


def held_name(stored: str) -> str:
    """Returns the name by which transformers holds a tensor."""
    layer, module, rest = stored.partition(".block_sparse_moe.")
    return layer + module + _GRANITE.get(rest, rest)


def is_fused(name: str) -> bool:
    """Whether it names a stack of matrices, as [experts, outputs, inputs]. Qwen3-VL stores those transposed."""
    return bool(_FUSED.fullmatch(name))


def fuse(take: Take, stored: Collection[str], name: str, shape: tuple[int, ...]) -> Tensor | None:
    """Returns such a stack if the checkpoint has a module for each expert in its place."""
    match = _FUSED.fullmatch(name)
    if not match or name in stored:
        return None
    parts = match["matrix"].split("_")
    whole = torch.empty(shape)
    for expert, matrix in enumerate(whole):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            rows.copy_(take(f"{match['module']}.{expert}.{part}_proj.weight", tuple(rows.shape)))
    return whole
