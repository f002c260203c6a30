"""The gated delta rule in torch, a chunk of rows at a time and always in FP32."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.block import Block
from dsa_edge.description.blocks import gated_delta
from dsa_edge.description.weights import Projection
from dsa_edge.export.model.block import BlockModule, State
from dsa_edge.export.model.blocks.short_conv import LastRows, convolve
from dsa_edge.ops.operators.delta_rule import L2_EPSILON

_CHUNK = 64  # rows


@dataclass
class Matrices(LastRows):
    matrices: Tensor  # [batch, heads, value size, key size]


class GatedDelta(BlockModule):
    block: gated_delta.GatedDelta

    @staticmethod
    def new_state(block: Block, batch: int, capacity: int, like: Tensor) -> Matrices:
        assert isinstance(block, gated_delta.GatedDelta)
        rows = like.new_zeros(batch, block.taps - 1, block.channels, dtype=torch.float32)
        return Matrices(rows, rows.new_zeros(batch, block.value_heads, block.value_size, block.key_size))

    def inputs(self, projection: Projection, hidden: Tensor, previous: Tensor, state: State | None = None) -> Tensor:
        """Gives `mix` the small matrix's outputs too, after those of the first projection."""
        if projection.residual:
            with torch.autocast(hidden.device.type, enabled=False):
                gates = functional.linear(
                    self.normed("delta_in.norm", hidden.float()), self.weights["gated_delta.gates"]
                )
                previous = torch.cat([previous.float(), gates], dim=-1)
        return super().inputs(projection, hidden, previous, state)

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        block = self.block
        state = state or self.new_state(block, len(y), y.shape[1], y)
        assert isinstance(state, Matrices)
        inputs, gate, a, b = y.split([block.channels, block.values, block.value_heads, block.value_heads], dim=-1)
        qkv = functional.silu(convolve(inputs, self.weights["gated_delta.taps"], state))
        queries, keys, values = qkv.tensor_split([block.key_heads * block.key_size, -block.values], dim=-1)
        speeds, offsets = self.weights["gated_delta.decays"]
        by_head = (
            self._unit_heads(queries) * block.key_size**-0.5,
            self._unit_heads(keys),
            values.unflatten(-1, (block.value_heads, -1)),
            (-speeds.exp() * functional.softplus(a + offsets))[..., None],
            b.sigmoid()[..., None],
        )
        results = []
        with torch.autocast(y.device.type, enabled=False):
            for chunk in zip(*(x.float().transpose(1, 2).split(_CHUNK, dim=2) for x in by_head), strict=True):
                result, state.matrices = delta_rule(state.matrices, *chunk)
                results.append(result.transpose(1, 2))
        return self.normed("gated_delta.head_norm", torch.cat(results, dim=1)).flatten(2) * functional.silu(gate)

    def _unit_heads(self, x: Tensor) -> Tensor:
        """Scales each head to a length of 1, and repeats it for the heads of values that it serves."""
        block = self.block
        x = x.unflatten(-1, (block.key_heads, 1, -1))
        unit = x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + L2_EPSILON)
        return unit.expand(-1, -1, -1, block.value_heads // block.key_heads, -1).flatten(2, 3)


def delta_rule(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a chunk's results and the matrices after it. The others are [batch, heads, rows, width].

    The sums of decays are products with a triangle of ones, since on a GPU cumsum does not repeat exactly.
    """
    rows = keys.shape[2]
    so_far = keys.new_ones(rows, rows).tril()
    between = (so_far @ (decays * so_far.tril(-1))).exp() * so_far
    from_start = (so_far @ decays).exp()
    misses = shares * (values - from_start * (keys @ matrices.mT))
    overlaps = shares * (keys @ keys.mT) * between
    corrections = torch.linalg.solve_triangular(overlaps, misses, upper=False, unitriangular=True)
    results = from_start * (queries @ matrices.mT) + (queries @ keys.mT * between) @ corrections
    return results, from_start[:, :, -1:] * matrices + (corrections.mT * between[:, :, -1:]) @ keys
