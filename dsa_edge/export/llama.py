"""The Llama family: which configs are supported, and where a checkpoint keeps each weight."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor

from dsa_edge.bundle.layout import GROUP
from dsa_edge.bundle.manifest import Architecture
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.network import Layer, Linear, Network

Take: TypeAlias = Callable[[str, tuple[int, ...]], Tensor]  # a tensor of the checkpoint by name and shape

# Settings that would change the arithmetic, each with the values that the operators implement.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "sliding_window": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "quantization_config": (),
    "auto_map": (),
}


class _Rope(BaseModel):
    rope_type: str | None = None
    type: str = "default"  # the older name of rope_type
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float = 1.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt | None = None


class LlamaConfig(BaseModel, extra="allow"):
    """config.json, with the defaults that transformers applies."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None  # transformers 5 writes this in place of the two above

    def architecture(self) -> Architecture:
        """The model's sizes, or an error that names what is not supported."""
        for key, allowed in _FIXED.items():
            if (value := (self.model_extra or {}).get(key)) not in (None, *allowed):
                raise _unsupported(f"{key} = {value!r}")
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        head_size = self.head_dim or self.hidden_size // heads
        for what, size, unit in (
            ("hidden_size", self.hidden_size, GROUP),
            ("intermediate_size", self.intermediate_size, GROUP),
            ("head_dim", head_size, 16),
            ("num_attention_heads x head_dim", heads * head_size, GROUP),
            ("num_attention_heads", heads, kv_heads),
        ):
            if size % unit or not size:
                raise _unsupported(f"{what} = {size} (it must be a multiple of {unit})")
        self._frequencies(head_size)
        return Architecture(
            hidden=self.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            ffn=[self.intermediate_size] * self.num_hidden_layers,
            vocabulary=self.vocab_size,
            max_context=self.max_position_embeddings,
            norm_epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
        )

    def network(self, take: Take) -> Network:
        shape = self.architecture()
        frequencies = self._frequencies(shape.head_size)
        table = (shape.vocabulary, shape.hidden)
        embedding = take("model.embed_tokens.weight", table)
        return Network(
            shape,
            embedding,
            [_layer(take, shape, index, frequencies) for index in range(shape.layers)],
            take("model.norm.weight", (shape.hidden,)),
            embedding if shape.tied else take("lm_head.weight", table),
        )

    def _frequencies(self, head_size: int) -> Tensor:
        """RoPE's radians per position, for each pair of channels."""
        rope = self.rope_scaling or self.rope_parameters or _Rope()
        if rope.partial_rotary_factor != 1:
            raise _unsupported(f"partial_rotary_factor = {rope.partial_rotary_factor}")
        theta = rope.rope_theta or self.rope_theta
        plain: Tensor = 1 / theta ** (torch.arange(0, head_size, 2).float() / head_size)
        kind = rope.rope_type or rope.type
        if kind == "default":
            return plain
        if kind == "linear":
            return plain / rope.factor
        if kind == "llama3":  # slow pairs are slowed further, fast ones kept, and the rest blended
            turns = plain * (rope.original_max_position_embeddings or self.max_position_embeddings) / math.tau
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
            return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))
        raise _unsupported(f"rope_scaling of type {kind!r}")


def _layer(take: Take, shape: Architecture, index: int, frequencies: Tensor) -> Layer:
    def weight(name: str, *size: int) -> Tensor:
        return take(f"model.layers.{index}.{name}.weight", size)

    hidden, ffn = shape.hidden, shape.ffn[index]
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    qkv = [weight(f"self_attn.{n}_proj", rows, hidden) for n, rows in (("q", queries), ("k", keys), ("v", keys))]
    gate_up = [weight(f"mlp.{name}_proj", ffn, hidden) for name in ("gate", "up")]
    matrices = {
        "qkv": torch.cat(qkv),
        "out": weight("self_attn.o_proj", hidden, queries),
        "gate_up": torch.stack(gate_up, dim=1).flatten(0, 1),  # a neuron's two rows are neighbours
        "down": weight("mlp.down_proj", hidden, ffn),
    }
    norms = {"qkv": weight("input_layernorm", hidden), "gate_up": weight("post_attention_layernorm", hidden)}
    return Layer(shape, frequencies, norms, {name: Linear(matrix) for name, matrix in matrices.items()})


def _unsupported(feature: str) -> DsaEdgeError:
    return DsaEdgeError(
        f"The checkpoint's config.json has {feature}, which dsa-edge does not support. "
        "Use a plain, unquantized Llama checkpoint; docs/export.md lists what is supported."
    )
