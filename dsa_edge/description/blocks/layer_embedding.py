"""Gemma 4's per-layer embedding: a vector that depends only on the row's token, and joins the stream by a gate."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt

from dsa_edge.description.block import Block, Builder
from dsa_edge.description.weights import GROUP, Projection

LAYER_TABLE = "layer_table"  # the prefix of the tensors that hold all such vectors


class LayerEmbedding(Block):
    part: ClassVar[str] = "ffn"

    kind: Literal["layer_embedding"] = "layer_embedding"
    width: int = Field(gt=0, multiple_of=GROUP)  # of the vector
    index: NonNegativeInt  # of the vector, among those of a row

    def matrices(self) -> tuple[Projection, Projection]:
        return Projection("embedding_gate", self.hidden, self.width, self.format), self._output(
            "embedding_out", self.width
        )

    def add_nodes(self, builder: Builder) -> None:
        gate, out = self.projections
        wiring = {"x": builder.project(gate, builder.stream)}
        builder.project(out, builder.add("LayerEmbedding", builder.local(self.kind), wiring, {"part": self.index})["y"])
