"""The base of every kind of block. A block reads the residual stream, and adds its result to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from pydantic import NonNegativeInt, PositiveInt, model_validator

from dsa_edge.description.state import StateLayout
from dsa_edge.description.tensors import TensorSpecs, prefixed
from dsa_edge.description.weights import GROUP, Projection, WeightFormat
from dsa_edge.records import Record


class Builder(Protocol):
    """Adds a block's nodes to a graph."""

    stream: str  # the residual stream so far
    reads: str  # the running count of the bytes of codes that each row has chosen
    epsilon: float  # of RMSNorm

    def local(self, name: str) -> str:
        """Returns the graph's name for a tensor of the layer that is being built."""

    def of_layer(self, layer: int, name: str) -> str:
        """Returns the graph's name for a tensor of an earlier layer."""

    def shared(self, name: str) -> str:
        """Returns the graph's name for a tensor that layers share."""

    def add(self, op: str, name: str, wiring: Mapping[str, str], attributes: Mapping[str, Any]) -> Mapping[str, str]:
        """Adds a node, and returns the names of its tensors.

        A tensor that `wiring` leaves out is the row input of that name, or else is named after the node.
        """

    def project(self, projection: Projection, x: str, threshold: str | None = None) -> str:
        """Adds a projection of `x`, and returns its output. A `threshold` replaces the row's, and may drop all of x."""


class Block(Record, ABC):
    """A block owns its matrices and their format, its state, its nodes and its costs.

    A kind of block is one module of `dsa_edge.description.blocks`, and its namesake in `dsa_edge.export.model.blocks`.
    """

    part: ClassVar[str]  # under which its weights are reported

    kind: str
    layer: NonNegativeInt
    hidden: PositiveInt
    format: WeightFormat = WeightFormat()
    post_norm: bool = False  # its result passes through RMSNorm before it joins the stream
    gain: bool = False  # with that norm, it then multiplies the whole stream by a learnt number
    fine: tuple[NonNegativeInt, ...] = ()  # for each projection, the inputs that have a third plane. Empty is none
    int8_prefill: tuple[str, ...] = ()  # the projections whose products for a prompt a GPU may take in INT8

    @model_validator(mode="after")
    def _check_fine(self) -> "Block":
        if self.fine and not (self.format.graded and len(self.fine) == len(self.matrices())):
            raise ValueError("fine needs a graded format, and one count for each projection")
        if any(one.fine % GROUP or one.fine > one.inputs for one in self.projections):
            raise ValueError(f"fine must count whole groups of {GROUP} of a projection's inputs")
        return self

    @model_validator(mode="after")
    def _check_int8_prefill(self) -> "Block":
        if not set(self.int8_prefill) <= {one.name for one in self.matrices() if one.format.scale_type == "int8"}:
            raise ValueError("int8_prefill must name projections of the block, and they need INT8 scales")
        return self

    @property
    def prefix(self) -> str:
        """The start of its tensors' names. The blocks of a layer share it."""
        return f"layers.{self.layer}"

    @abstractmethod
    def matrices(self) -> tuple[Projection, ...]:
        """Returns its gated matrices, in the order in which they run, and without their third planes."""

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Its matrices as they are stored."""
        matrices = self.matrices()
        if not (self.fine or self.int8_prefill):
            return matrices
        pairs = zip(matrices, self.fine or [0] * len(matrices), strict=True)
        return tuple(replace(one, fine=fine, int8_prefill=one.name in self.int8_prefill) for one, fine in pairs)

    def output_parts(self, projection: Projection) -> list[int]:
        """Returns the sizes of the runs of a projection's outputs for which a checkpoint has separate matrices."""
        return [projection.outputs]

    @property
    def state(self) -> StateLayout | None:
        """What it keeps between steps. Its tensors belong to the node that has the block's `kind` as its name."""
        return None

    @property
    def read_state(self) -> StateLayout | None:
        """The state that a step reads for it, which may be another block's."""
        return self.state

    @abstractmethod
    def add_nodes(self, builder: Builder) -> None: ...

    def own_tensors(self) -> TensorSpecs:
        """Returns its weights beside those of its projections, by their names within the layer."""
        return {}

    def shared_tensors(self) -> TensorSpecs:
        """Returns the weights that it shares with other layers."""
        return {}

    def tensors(self) -> TensorSpecs:
        """Returns all its weights, by their names in a bundle."""
        specs = {name: spec for projection in self.projections for name, spec in projection.tensors().items()}
        return self.shared_tensors() | prefixed(self.prefix, specs | self.own_tensors())

    def prefill_products(self, prompt: int) -> float:
        """Returns the multiply-adds for the mean token of a prompt of this length."""
        return sum(projection.active_weights for projection in self.projections)

    def why_no_kernels(self) -> str | None:
        """Says which of its sizes the GPU kernels do not take, if any."""
        return None

    def _output(self, name: str, inputs: int) -> Projection:
        return Projection(
            name, inputs, self.hidden, self.format, residual=True, post_norm=self.post_norm, gain=self.gain
        )
