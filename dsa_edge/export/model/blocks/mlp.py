"""The gated feed-forward block in torch, with the learned gate that lets a row bypass it."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from dsa_edge.description.blocks import mlp
from dsa_edge.export.model.block import BlockModule, State
from dsa_edge.export.model.gate import Gate


class Mlp(BlockModule):
    block: mlp.Mlp

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        if self.block.activation == "geglu":
            return functional.gelu(y[..., 0::2], approximate="tanh") * y[..., 1::2]
        return functional.silu(y[..., 0::2]) * y[..., 1::2]

    def running_rows(self, hidden: Tensor, gate: Gate) -> Tensor | None:
        if not (self.block.bypass and gate.cutoffs):
            return None
        normed = self.inputs(self.projections[0], hidden, hidden)
        return gate.running_rows(self.block.layer, bypass_cost(self.weights, normed))


def bypass_cost(weights: Mapping[str, Tensor], normed: Tensor) -> Tensor:
    """Predicts from a block's normed inputs the logarithm of what skipping it would cost, as the operator does."""
    first = weights["bypass.first"].to(normed.dtype)
    second = weights["bypass.second"]
    return functional.relu(functional.linear(normed, first, weights["bypass.first_bias"])) @ second[:-1] + second[-1]
