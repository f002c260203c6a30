"""Causal attention in torch: over all keys or a window of them, held exactly or in INT8."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.block import Block
from dsa_edge.description.blocks import attention
from dsa_edge.description.weights import INT8_LIMIT, Projection
from dsa_edge.export.model.block import BlockModule, State, carried, rms_norm
from dsa_edge.export.model.linear import Linear

HEAD_NORMS = "attention.head_norms"
_LARGEST = 1024  # of a query, key or value on a sample. That leaves FP16 a factor of 64 for other text


@dataclass
class KVCache(State):
    """Keys and values, each [batch, kv_heads, capacity, head_size]."""

    keys: Tensor
    values: Tensor
    # From the rotated queries and all the keys, it marks the [KV heads, rows, keys] to read. None is all of them.
    route: Callable[[Tensor, Tensor], Tensor] | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores rows after those that it has seen, and returns all that it holds."""
        start = self.length
        end = start + keys.shape[2]
        if keys.requires_grad or values.requires_grad:  # an earlier step's gradient needs the tensors as they were
            self.keys = self.keys.slice_scatter(keys, 2, start, end)
            self.values = self.values.slice_scatter(values, 2, start, end)
        else:
            self.keys[:, :, start:end] = keys
            self.values[:, :, start:end] = values
        return self.keys[:, :, :end], self.values[:, :, :end]


class Attention(BlockModule):
    block: attention.Attention

    @staticmethod
    def new_state(block: Block, batch: int, capacity: int, like: Tensor) -> KVCache:
        assert isinstance(block, attention.Attention)
        keys, values = like.new_empty(2, batch, block.kv_heads, capacity, block.head_size)
        return KVCache(keys, values)

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        assert state is None or isinstance(state, KVCache)
        queries, keys, values = self.split_heads(y)
        rows = y.shape[1]
        start = state.length if state else 0
        positions = torch.arange(start, start + rows, device=y.device)
        context = state.keys.shape[2] if state else rows
        queries = self.rotate(queries, positions, context)
        keys = self.rotate(keys, positions, context)
        if self.block.cache_type == "int8":
            keys = round_to_int8(keys)
            values = round_to_int8(values)
        if state:
            keys, values = state.extend(keys, values)
        chosen = state.route(queries, keys) if state and state.route else None
        mixed = _attend(queries, keys, values, self.block.window, chosen).transpose(1, 2).flatten(2)
        return mixed * y[..., -mixed.shape[-1] :].sigmoid() if self.block.output_gate else mixed

    def inputs(self, projection: Projection, hidden: Tensor, previous: Tensor, state: State | None = None) -> Tensor:
        return super().inputs(
            projection, hidden, self._with_shared(hidden, previous) if projection.residual else previous, state
        )

    def join(self, projection: Projection, hidden: Tensor, y: Tensor) -> Tensor:
        """Leaves a shared cache's keys and values in `hidden`, after their norms and before RoPE."""
        block = self.block
        if projection.residual or block.shared_cache is None or not block.writes_cache:
            return super().join(projection, hidden, y)
        both = torch.cat(self.split_heads(y)[1:], dim=1).transpose(1, 2).flatten(2)
        place = carried(self.architecture)[0][block.shared_cache]
        return hidden.slice_scatter(both.to(hidden.dtype), -1, place.start, place.stop)

    def heads_of(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `split_heads` for the block's input."""
        qkv = self.projections[0]
        return self.split_heads(self._with_shared(hidden, self.linears[qkv.name](self.inputs(qkv, hidden, hidden))))

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values before RoPE, each [batch, heads, rows, head_size]."""
        block = self.block
        sizes = [heads * block.head_size for heads in (block.heads, block.kv_heads, block.kv_heads)]
        parts = qkv[..., : sum(sizes)].split(sizes, dim=-1)
        queries, keys, values = (part.unflatten(-1, (-1, block.head_size)).transpose(1, 2) for part in parts)
        epsilon = self.architecture.norm_epsilon
        if block.head_norms:
            queries = rms_norm(queries, self.weights[HEAD_NORMS][0], epsilon)
        if block.head_norms and block.writes_cache:
            keys = rms_norm(keys, self.weights[HEAD_NORMS][1], epsilon)
        if block.value_norm and block.writes_cache:
            values = functional.rms_norm(values, [block.head_size], eps=epsilon)
        return queries, keys, values

    def rotate(self, x: Tensor, positions: Tensor, context: int = 0) -> Tensor:
        """Applies RoPE. The length of the `context` chooses between LongRoPE's two tables."""
        frequencies = self.weights[self.block.frequencies]
        if long := self.architecture.frequencies_for(context).get(self.block.frequencies):
            frequencies = frequencies.new_tensor(long)
        return rope(x, positions[:, None] * frequencies)

    def fp16_factors(self, hidden: Tensor) -> list[float]:
        """Returns a factor for the keys, which divides the queries, and one for the values, which divides `out`.

        Where all three have norms, they need none.
        """
        if self.block.value_norm:
            return [1, 1]
        queries, keys, values = map(_below_largest, self.heads_of(hidden))
        return [keys / queries, values]

    def rescaled(self, factors: list[float]) -> BlockModule:
        keys, values = factors
        if keys == values == 1:
            return self
        gains = torch.tensor([1 / keys, keys, values, 1])
        weights = {}
        if self.block.head_norms:
            weights[HEAD_NORMS] = self.weights[HEAD_NORMS] * gains[:2, None]
            gains[:2] = 1
        qkv = self.linears["qkv"]
        out = self.linears["out"]
        rows = gains.repeat_interleave(torch.tensor(self.rescaled_outputs()["qkv"]))
        linears = {
            "qkv": Linear(qkv.weight * rows[:, None], bias=None if qkv.bias is None else qkv.bias * rows),
            "out": Linear(out.weight / values, bias=out.bias),
        }
        return self.replace(linears=linears, weights=weights)

    def rescaled_outputs(self) -> dict[str, list[int]]:
        return {"qkv": self.block.qkv_sizes}

    def _with_shared(self, hidden: Tensor, qkv: Tensor) -> Tensor:
        """Adds the keys and values that `hidden` carries to the queries of a block that has none of its own."""
        block = self.block
        if block.shared_cache is None or block.writes_cache:
            return qkv
        return torch.cat([qkv, hidden[..., carried(self.architecture)[0][block.shared_cache]].to(qkv.dtype)], dim=-1)


def rope(x: Tensor, angles: Tensor) -> Tensor:
    """Rotates pairs of channels, one from each half of the last axis."""
    cos = angles.cos()
    sin = angles.sin()
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def round_to_int8(vectors: Tensor) -> Tensor:
    """Rounds each vector as an INT8 cache does, with an FP16 scale of its own. The gradient passes straight through."""
    exact = vectors.detach()
    scales = (exact.abs().amax(dim=-1, keepdim=True) / INT8_LIMIT).half().to(exact.dtype)
    levels = (exact / scales.masked_fill(scales == 0, 1)).round().clamp(-INT8_LIMIT, INT8_LIMIT)
    return levels * scales + (vectors - exact)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None, chosen: Tensor | None) -> Tensor:
    """Attends from the last rows of a text to all of it. Each tensor is [batch, heads, rows, head_size]."""
    rows = queries.shape[2]
    length = keys.shape[2]
    window = window or length
    mask = None
    if window < length or 1 < rows < length or chosen is not None:  # torch's own causal mask fits none of these
        positions = torch.arange(length, device=keys.device)
        behind = positions[-rows:, None] - positions
        mask = (behind >= 0) & (behind < window)
        if chosen is not None:
            mask = (mask & chosen).repeat_interleave(queries.shape[1] // len(chosen), dim=0)[None]
    causal = mask is None and rows == length
    return functional.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal, enable_gqa=True)


def _below_largest(x: Tensor) -> float:
    return 2.0 ** -math.ceil(math.log2(max(float(x.abs().max()), _LARGEST) / _LARGEST))
