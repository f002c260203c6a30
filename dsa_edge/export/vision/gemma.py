"""Reading Gemma 4's vision encoder from a checkpoint, into the padded layout that a bundle has."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.tensors import prefixed
from dsa_edge.description.vision import LAYER_INPUTS, POSITION_TABLE, DenseSpec, Vision
from dsa_edge.export.families.gemma4 import Gemma4Config
from dsa_edge.export.families.llama import Take
from dsa_edge.export.source.assembly import read_layer_table

_TOWER = "model.vision_tower"
_PRODUCTS = {  # each one's module, with the norm before it and the norm after it
    "queries": ("self_attn.q_proj", "input_layernorm", None),
    "keys": ("self_attn.k_proj", "input_layernorm", None),
    "values": ("self_attn.v_proj", "input_layernorm", None),
    "out": ("self_attn.o_proj", None, "post_attention_layernorm"),
    "gate": ("mlp.gate_proj", "pre_feedforward_layernorm", None),
    "up": ("mlp.up_proj", "pre_feedforward_layernorm", None),
    "down": ("mlp.down_proj", None, "post_feedforward_layernorm"),
}
_LARGEST = torch.finfo(torch.float32).max


class GemmaSource:
    def __init__(self, config: Gemma4Config, vision: Vision, take: Take) -> None:
        self._config = config
        self._sizes = config.vision_config
        self._vision = vision
        self._take = take

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the encoder's tensors by our names, but for its RoPE table."""
        vision = self._vision
        hidden = vision.hidden
        shape = 2, self._sizes.position_embedding_size, hidden
        by_column, by_row = self._take(f"{_TOWER}.patch_embedder.position_embedding_table", shape)
        places = torch.arange(vision.table_side).clamp_max(len(by_row) - 1)
        yield POSITION_TABLE, torch.stack([by_row[places], by_column[places]])
        patches = self._take(f"{_TOWER}.patch_embedder.input_proj.weight", (hidden, 3 * vision.patch**2))
        yield from _padded(vision.patch_projection, patches)
        for index in range(vision.layers):
            yield f"layers.{index}.attention.head_norms", self._head_norms(index)
            for spec in vision.layer(index):
                yield from self._product(f"{_TOWER}.encoder.layers.{index}", spec)
        yield from self._connector()

    def _product(self, layer: str, spec: DenseSpec) -> Iterator[tuple[str, Tensor]]:
        sizes = self._sizes
        hidden = sizes.hidden_size
        kind = spec.name.rpartition(".")[2]
        module, *norms = _PRODUCTS[kind]
        inner = sizes.num_attention_heads * sizes.head_dim if "attn" in module else sizes.intermediate_size
        weight = self._take(f"{layer}.{module}.linear.weight", (hidden, inner) if spec.post_norm else (inner, hidden))
        if "attn" in module:
            weight = self._in_heads(weight) if spec.post_norm else self._in_heads(weight.T).T
        ranges = torch.tensor([-_LARGEST, _LARGEST] * 2)
        if sizes.use_clipped_linears:
            ends = ("input_min", "input_max", "output_min", "output_max")
            ranges = torch.stack([self._take(f"{layer}.{module}.{end}", ()) for end in ends]).nan_to_num()
        yield from _padded(spec, weight)
        yield f"{spec.name}.ranges", ranges
        for ours, theirs in zip(("norm", "post_norm"), norms, strict=True):
            if theirs:
                yield f"{spec.name}.{ours}", self._take(f"{layer}.{theirs}.weight", (hidden,))

    def _head_norms(self, index: int) -> Tensor:
        """The queries' weights undo attention's usual scale, and all make up for the zeros that pad a head."""
        size = self._sizes.head_dim
        padded = self._vision.head_size
        queries, keys = (
            self._take(f"{_TOWER}.encoder.layers.{index}.self_attn.{x}_norm.weight", (size,)) for x in "qk"
        )
        norms = torch.stack([queries * math.sqrt(padded), keys, torch.ones(size)])
        return self._in_heads(norms) * math.sqrt(size / padded)

    def _in_heads(self, x: Tensor) -> Tensor:
        """Reorders and pads the heads along the last axis, so that RoPE pairs their halves, and the row comes first.

        A checkpoint's head has two halves that turn by the column, and then two that turn by the row.
        """
        size = self._sizes.head_dim
        halves = x.unflatten(-1, (-1, 2, 2, size // 4)).flip(-3).transpose(-3, -2).flatten(-2)
        return functional.pad(halves, (0, (self._vision.head_size - size) // 2)).flatten(-3)

    def _connector(self) -> Iterator[tuple[str, Tensor]]:
        """The mean of a token's patches is a product too, whose levels are exact."""
        vision = self._vision
        hidden = vision.hidden
        [(_, (pool, out))] = vision.connectors(self._config.hidden_size)
        shift = torch.zeros(hidden)
        scale = torch.ones(hidden)
        if self._sizes.standardize:
            shift, scale = (self._take(f"{_TOWER}.std_{name}", (hidden,)) for name in ("bias", "scale"))
        yield f"{pool.name}.weight", (scale * hidden**0.5 / pool.joins).diag().repeat(1, pool.joins)
        yield f"{pool.name}.bias", -shift * scale
        yield f"{out.name}.norm", torch.ones(hidden)
        yield from _padded(out, self._take(f"{self._config.encoder_names[out.name]}.weight", (out.outputs, hidden)))
        if spec := vision.layer_projection(self._config.hidden_size):
            table = read_layer_table(self._config, self._take)
            assert table
            yield from _padded(spec, table.matrix)
            padding = table.rows[table.padding][None].to(table.norm) * table.scale
            yield from prefixed(LAYER_INPUTS, {"post_norm": table.norm, "padding": padding}).items()


def _padded(spec: DenseSpec, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield (
        f"{spec.name}.weight",
        functional.pad(weight, (0, spec.inputs - weight.shape[1], 0, spec.outputs - len(weight))),
    )
    yield f"{spec.name}.bias", torch.zeros(spec.outputs)
