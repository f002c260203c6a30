"""LFM2's gated short convolution in torch: C * (conv(B * x) + bias)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_edge.description.block import Block
from dsa_edge.description.blocks import short_conv
from dsa_edge.export.model.block import BlockModule, State


@dataclass
class LastRows(State):
    rows: Tensor  # [batch, taps - 1, channels]: the convolution's latest inputs, which are zeros before a text


class ShortConv(BlockModule):
    block: short_conv.ShortConv

    @staticmethod
    def new_state(block: Block, batch: int, capacity: int, like: Tensor) -> LastRows:
        assert isinstance(block, short_conv.ShortConv)
        return LastRows(like.new_zeros(batch, block.taps - 1, block.hidden))

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        batch, rows, _ = y.shape
        state = state or self.new_state(self.block, batch, rows, y)
        assert isinstance(state, LastRows)
        b, c, x = y.chunk(3, dim=-1)
        return c * (convolve(b * x, self.weights["short_conv.weights"], state) + self.weights["short_conv.bias"])


def convolve(x: Tensor, taps: Tensor, state: LastRows) -> Tensor:
    """Returns the causal, depthwise convolution of rows that follow those of `state`. The oldest tap comes first."""
    rows = x.shape[1]
    inputs = torch.cat([state.rows, x], dim=1)
    state.rows = inputs[:, rows:].clone()  # a view would keep a whole prompt's rows alive
    convolved = taps[0] * inputs[:, :rows]
    for tap in range(1, len(taps)):
        convolved = convolved + taps[tap] * inputs[:, tap : tap + rows]
    return convolved
