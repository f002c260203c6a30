"""A per-layer embedding's block in torch."""

from torch import Tensor
from torch.nn import functional

from dsa_edge.description.blocks import layer_embedding
from dsa_edge.description.weights import Projection
from dsa_edge.export.model.block import BlockModule, State


class LayerEmbedding(BlockModule):
    block: layer_embedding.LayerEmbedding

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        return functional.gelu(y, approximate="tanh")

    def inputs(self, projection: Projection, hidden: Tensor, previous: Tensor, state: State | None = None) -> Tensor:
        x = super().inputs(projection, hidden, previous, state)
        if not projection.residual:
            return x
        return x * hidden.narrow(-1, self.block.hidden + self.block.index * self.block.width, self.block.width)
