"""The gated feed-forward block in torch, with the learned gate that lets a row bypass it."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from dsa_edge.description.blocks import mlp
from dsa_edge.description.weights import GluType, Projection
from dsa_edge.export.model.block import BlockModule, State
from dsa_edge.export.model.gate import Gate


class Mlp(BlockModule):
    block: mlp.Mlp

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        return glu(y, self.block.activation)

    def join(self, projection: Projection, hidden: Tensor, y: Tensor) -> Tensor:
        if self.block.beside_experts and projection.name == self.projections[-1].name:
            return hidden.slice_scatter(y.to(hidden.dtype), -1, hidden.shape[-1] - self.block.hidden)
        return super().join(projection, hidden, y)

    def running_rows(self, hidden: Tensor, gate: Gate) -> Tensor | None:
        if not (self.block.bypass and gate.cutoffs):
            return None
        normed = self.inputs(self.projections[0], hidden, hidden)
        return gate.running_rows(self.block.layer, bypass_cost(self.weights, normed))


def glu(y: Tensor, activation: GluType) -> Tensor:
    gates = y[..., 0::2].contiguous()  # a CPU has vector instructions only for neighbours
    activated = functional.gelu(gates, approximate="tanh") if activation == "geglu" else functional.silu(gates)
    return activated * y[..., 1::2]


def bypass_cost(weights: Mapping[str, Tensor], normed: Tensor) -> Tensor:
    """Predicts from a block's normed inputs the logarithm of what skipping it would cost, as the operator does."""
    first = weights["bypass.first"].to(normed.dtype)
    second = weights["bypass.second"]
    return functional.relu(functional.linear(normed, first, weights["bypass.first_bias"])) @ second[:-1] + second[-1]
