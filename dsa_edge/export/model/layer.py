"""A layer in torch. It walks the stages that the description lists, and states none of their order itself."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.layers import ActivationType, AttentionSpec, BypassSpec, LayerSpec, ProjectionSpec, Stage
from dsa_edge.export.model.attention import KVCache, attend
from dsa_edge.export.model.gate import BypassGate, Gate
from dsa_edge.export.model.linear import Linear, PackedLinear

# Sees a projection's name and its centred inputs, and returns the inputs to use in their place.
Tap: TypeAlias = Callable[[str, Tensor], Tensor]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight


def turned(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE, which pairs the two halves of the last axis."""
    cos, sin = angles.cos(), angles.sin()
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    return functional.silu(gate_up[..., 0::2]) * gate_up[..., 1::2]


def geglu(gate_up: Tensor) -> Tensor:
    return functional.gelu(gate_up[..., 0::2], approximate="tanh") * gate_up[..., 1::2]


ACTIVATIONS: dict[ActivationType, Callable[[Tensor], Tensor]] = {"none": lambda y: y, "swiglu": swiglu, "geglu": geglu}


def attention_block(spec: LayerSpec) -> tuple[ProjectionSpec, ProjectionSpec]:
    """The projections on either side of attention."""
    at = spec.stages.index(spec.attention)
    return spec.projections[spec.stages[at - 1].name], spec.projections[spec.stages[at + 1].name]


def ffn_block(spec: LayerSpec) -> tuple[ProjectionSpec, ProjectionSpec]:
    """The projections on either side of the neurons."""
    return next(pair for pair in pairwise(spec.projections.values()) if pair[0].activation != "none")


class _Projections(nn.ModuleDict):
    def __getitem__(self, name: str) -> Linear:
        return cast(Linear, super().__getitem__(name))


@dataclass(init=False, repr=False, eq=False)  # so that dataclasses.replace works
class Layer(nn.Module):
    """Layer `index` of `shape`. Its projections are a checkpoint's or packed ones; only those can be gated."""

    shape: Architecture
    frequencies: Tensor
    norms: nn.ParameterDict  # by the projection that they feed
    projections: _Projections
    head_norms: Tensor | None  # [2, head_size]: RMSNorm's weights for each query and each key
    index: int
    bypass: BypassGate | None
    post_norms: nn.ParameterDict  # by the projection that they follow

    def __init__(
        self,
        shape: Architecture,
        frequencies: Tensor,
        norms: Mapping[str, Tensor],
        projections: Mapping[str, Linear],
        head_norms: Tensor | None = None,
        index: int = 0,
        bypass: BypassGate | None = None,
        post_norms: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.bypass = shape, bypass
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("head_norms", head_norms)
        self.norms, self.post_norms = _parameters(norms), _parameters(post_norms or {})
        self.projections = _Projections(list(projections.items()))  # type: ignore[arg-type]
        self.follow(shape.layer(index))

    def with_projections(self, changed: Mapping[str, Linear]) -> "Layer":
        projections = {name: self.projections[name] for name in self.projections} | dict(changed)
        return replace(self, projections=cast(_Projections, projections))

    def follow(self, spec: LayerSpec) -> None:
        self.spec, self.index = spec, spec.index
        self._leading, self._stages = dict(_leading_stages(spec)), spec.projections

    def forward(
        self, hidden: Tensor, tap: Tap | None = None, cache: KVCache | None = None, gate: Gate | None = None
    ) -> Tensor:
        """[batch, rows, hidden] to the same. Position 0, the attention sink, is neither gated nor counted."""
        first, y, running = 0 if cache and cache.length else 1, hidden, None
        for stage in self.spec.stages:
            if isinstance(stage, BypassSpec) and self.bypass and gate and gate.cutoffs:
                running = gate.running_rows(self.index, self.bypass(self._normed(stage.norm_of, hidden[:, first:])))
            elif isinstance(stage, ProjectionSpec):
                linear = self.projections[stage.name]
                x = linear.centre(self.feed(stage.name, hidden, y, cache))
                x = tap(stage.name, x) if tap else x
                if gate and isinstance(linear, PackedLinear) and linear.saliency:
                    name, rows = f"{self.spec.name}.{stage.name}", running if stage.bypassable else None
                    x = gate.apply(name, x, linear.saliency(), stage.outputs, first, rows)
                y = linear.product(x)
                hidden = self.join(stage.name, hidden, y)
        return hidden

    def feed(self, name: str, hidden: Tensor, previous: Tensor, cache: KVCache | None = None) -> Tensor:
        """A projection's inputs, from the residual stream or from the previous projection's product."""
        x = hidden
        for stage in self._leading[name]:
            if isinstance(stage, ProjectionSpec) and not stage.residual:
                x = ACTIVATIONS[stage.activation](previous)
            elif isinstance(stage, AttentionSpec):
                x = self._attend(stage, x, cache)
        return self._normed(name, x)

    def join(self, name: str, hidden: Tensor, y: Tensor) -> Tensor:
        """The residual stream after a projection whose product is `y`."""
        if self._stages[name].post_norm:
            y = rms_norm(y.to(hidden.dtype), self.post_norms[name], self.shape.norm_epsilon)
        return hidden + y if self._stages[name].residual else hidden

    def attention_inputs(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """`split_heads` for the layer's input."""
        name = attention_block(self.spec)[0].name
        return self.split_heads(self.projections[name](self.feed(name, hidden, hidden)))

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values before RoPE, each [batch, heads, rows, head_size]."""
        query_heads, layout = self.spec.attention.heads, self.spec.attention.cache
        heads = qkv.unflatten(-1, (-1, layout.head_size)).transpose(1, 2)
        queries, keys, values = heads.split([query_heads, layout.kv_heads, layout.kv_heads], dim=1)
        if self.head_norms is not None:
            queries = rms_norm(queries, self.head_norms[0], self.shape.norm_epsilon)
            keys = rms_norm(keys, self.head_norms[1], self.shape.norm_epsilon)
        return queries, keys, values

    def rotate(self, x: Tensor, positions: Tensor, context: int = 0) -> Tensor:
        """The length of the `context` chooses between LongRoPE's two tables."""
        long = self.shape.frequencies_for(context).get(self.spec.attention.frequencies)
        return turned(x, positions[:, None] * (self.frequencies.new_tensor(long) if long else self.frequencies))

    def _normed(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self.norms[name], self.shape.norm_epsilon) if self._stages[name].norm else x

    def _attend(self, stage: AttentionSpec, qkv: Tensor, cache: KVCache | None) -> Tensor:
        queries, keys, values = self.split_heads(qkv)
        start = cache.length if cache else 0
        positions = torch.arange(start, start + qkv.shape[1], device=qkv.device)
        context = cache.keys.shape[2] if cache else qkv.shape[1]
        queries, keys = self.rotate(queries, positions, context), self.rotate(keys, positions, context)
        mixed = attend(queries, keys, values, stage.cache, cache)
        return mixed.transpose(1, 2).flatten(2)


def _parameters(weights: Mapping[str, Tensor]) -> nn.ParameterDict:
    return nn.ParameterDict({name: nn.Parameter(weight, weight.requires_grad) for name, weight in weights.items()})


def _leading_stages(spec: LayerSpec) -> Iterator[tuple[str, list[Stage]]]:
    """For each projection: the projection before it, if there is one, and the stages between the two."""
    leading: list[Stage] = []
    for stage in spec.stages:
        if isinstance(stage, ProjectionSpec):
            yield stage.name, leading
            leading = []
        leading.append(stage)
