"""Qwen3.5's gated delta rule: linear attention, whose state is a matrix for each head."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt, model_validator

from dsa_edge.description.block import Block, Builder
from dsa_edge.description.blocks.short_conv import MAX_TAPS
from dsa_edge.description.state import FEW_ROWS, Entry, StateLayout
from dsa_edge.description.tensors import Tensors, TensorSpecs, floats, round_up
from dsa_edge.description.weights import Projection

CHUNK = 16  # positions that are folded into a matrix together. Chunks begin at multiples of it
RECENT = FEW_ROWS + CHUNK  # positions whose inputs are kept. A matrix takes in a chunk only to make room among those
MAX_HEAD_SIZE = 128  # for which a thread of the kernel has registers
_SNAPSHOTS = 4  # fewer than usual, since one takes 37 to 90 MB in the published models of up to 9B


@dataclass(frozen=True)
class DeltaLayout(StateLayout):
    """A matrix for each head as it was at the position `base`, and the rule's inputs from there on, all in FP32.

    A matrix cannot be cut back. So it lags behind by more than the margin, and each step replays the `recent` inputs.
    `inputs` is the ring of the convolution before the rule.
    """

    heads: int  # of values
    key_size: int
    value_size: int
    channels: int  # of the convolution
    taps: int
    margin: int = FEW_ROWS

    @property
    def snapshots(self) -> int:
        return _SNAPSHOTS

    def capacity(self, context: Any) -> int:
        return self.taps + self.margin

    def entries(self) -> dict[str, Entry]:
        """A recent entry has a key, a value, the logarithm of the decay, and the share of the correction."""
        return {
            "inputs": Entry(1, self.channels, capacity=self.taps + self.margin),
            "recent": Entry(self.heads, self.key_size + self.value_size + 2, capacity=RECENT),
            "matrices": Entry(self.heads, self.value_size * self.key_size, capacity=1),
            "base": Entry(self.heads, 1, capacity=1),
        }

    def tensors(self, slots: Any, context: Any) -> TensorSpecs:
        copies = 1 + self.snapshots
        return {
            name: floats(slots, copies, one.capacity, one.heads * one.width) for name, one in self.entries().items()
        }

    def as_entries(self, stored: Tensors) -> Tensors:
        return {name: stored[name][0].reshape(-1, one.heads, one.width) for name, one in self.entries().items()}

    def bytes_read(self, position: int, budget: int | None) -> int:
        base = max(round_up(position - RECENT, CHUNK), 0)
        matrix = self.key_size * self.value_size if base else 0
        recent = (position - base) * (self.key_size + self.value_size + 2)
        return 4 * (self.heads * (matrix + recent) + self.channels * min(position, self.taps - 1))


class GatedDelta(Block):
    """Projects the stream to queries, keys, values and an output gate, and adds the projection of the rule's result.

    The first three pass through a short convolution. Each head's decay and share come from a small matrix in FP32.
    """

    part: ClassVar[str] = "linear attention"

    kind: Literal["gated_delta"] = "gated_delta"
    key_heads: PositiveInt
    value_heads: PositiveInt  # several neighbours may share one head of queries and keys
    key_size: PositiveInt
    value_size: PositiveInt
    taps: int = Field(ge=1, le=MAX_TAPS)

    @model_validator(mode="after")
    def _check_heads(self) -> "GatedDelta":
        if self.value_heads % self.key_heads:
            raise ValueError("value_heads must be a multiple of key_heads")
        return self

    @property
    def values(self) -> int:
        """The channels of all heads' values."""
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Those of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.values

    def matrices(self) -> tuple[Projection, Projection]:
        delta_in = Projection("delta_in", self.hidden, self.channels + self.values, self.format, norm=True)
        return delta_in, self._output("delta_out", self.values)

    def output_parts(self, projection: Projection) -> list[int]:
        return [projection.outputs] if projection.residual else [self.channels, self.values]

    @property
    def state(self) -> DeltaLayout:
        return DeltaLayout(self.value_heads, self.key_size, self.value_size, self.channels, self.taps)

    def add_nodes(self, builder: Builder) -> None:
        delta_in, delta_out = self.projections
        name = builder.local(self.kind)
        projected = builder.project(delta_in, builder.stream)
        wiring = {"x": projected, "state": f"{name}.inputs", "weights": f"{name}.taps"}
        qkv = builder.add("ShortConv", builder.local("delta_conv"), wiring, {"gated": 0})["y"]
        wiring = {"qkv": qkv, "projected": projected, "x": builder.stream, "norm": builder.local("delta_in.norm")}
        attributes = {"key_heads": self.key_heads, "key_size": self.key_size, "residual": 0, "epsilon": builder.epsilon}
        builder.project(delta_out, builder.add("DeltaRule", name, wiring, attributes)["y"])

    def own_tensors(self) -> TensorSpecs:
        return {
            "gated_delta.taps": floats(self.taps, self.channels),
            "gated_delta.gates": floats(2 * self.value_heads, self.hidden),
            "gated_delta.decays": floats(2, self.value_heads),
            "gated_delta.head_norm": floats(self.value_size, role="norm"),
        }

    def prefill_products(self, prompt: int) -> float:
        """Counts the rule's three products with each matrix twice, since they run in TF32."""
        return super().prefill_products(prompt) + 6 * self.values * self.key_size

    def why_no_kernels(self) -> str | None:
        return why_no_kernel(self.key_size, self.value_size)


def why_no_kernel(key_size: int, value_size: int) -> str | None:
    if max(key_size, value_size) <= MAX_HEAD_SIZE and key_size % 16 == value_size % 16 == 0:
        return None
    return (
        f"The GPU kernels take linear attention's heads in multiples of 16, up to {MAX_HEAD_SIZE}; "
        f"this model's keys have {key_size} channels, and its values {value_size}."
    )
