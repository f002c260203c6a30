"""LFM2's gated short convolution, whose state is its last few inputs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field

from dsa_edge.description.block import Block, Builder
from dsa_edge.description.state import FEW_ROWS, SNAPSHOTS, Entry, StateLayout
from dsa_edge.description.tensors import Tensors, TensorSpecs, floats
from dsa_edge.description.weights import Projection

MAX_TAPS = 16  # a thread of the kernel finds each tap's row by itself


@dataclass(frozen=True)
class ConvLayout(StateLayout):
    """The convolution's inputs in FP32, as a ring that has room for the taps and for a draft that may be rejected."""

    channels: int
    taps: int
    margin: int = FEW_ROWS

    @property
    def snapshots(self) -> int:
        return SNAPSHOTS

    def capacity(self, context: Any) -> int:
        return self.taps + self.margin

    def tensors(self, slots: Any, context: Any) -> TensorSpecs:
        return {"state": floats(slots, 1 + self.snapshots, self.capacity(context), self.channels)}

    def entries(self) -> dict[str, Entry]:
        return {"state": Entry(1, self.channels)}

    def as_entries(self, stored: Tensors) -> Tensors:
        return {"state": stored["state"][0, :, None]}

    def bytes_read(self, position: int, budget: int | None) -> int:
        return 4 * self.channels * min(position, self.taps - 1)


class ShortConv(Block):
    """Projects the stream to B, C and x, and adds the projection of C * conv(B * x). The convolution is depthwise."""

    part: ClassVar[str] = "convolution"

    kind: Literal["short_conv"] = "short_conv"
    taps: int = Field(ge=1, le=MAX_TAPS)

    def matrices(self) -> tuple[Projection, Projection]:
        conv_in = Projection("conv_in", self.hidden, 3 * self.hidden, self.format, norm=True)
        return conv_in, self._output("conv_out", self.hidden)

    @property
    def state(self) -> ConvLayout:
        return ConvLayout(self.hidden, self.taps)

    def add_nodes(self, builder: Builder) -> None:
        conv_in, conv_out = self.projections
        gates = builder.project(conv_in, builder.stream)
        mixed = builder.add("ShortConv", builder.local(self.kind), {"x": gates}, {"gated": 1})
        builder.project(conv_out, mixed["y"])

    def own_tensors(self) -> TensorSpecs:
        return {"short_conv.weights": floats(self.taps, self.hidden), "short_conv.bias": floats(self.hidden)}
