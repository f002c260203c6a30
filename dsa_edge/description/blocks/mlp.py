"""The gated feed-forward block, which a small learned gate may let a row bypass."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from dsa_edge.description.block import Block, Builder
from dsa_edge.description.tensors import TensorSpec, TensorSpecs, floats
from dsa_edge.description.weights import GluType, Projection

_MOST_GATE_PARAMETERS = 9_999
_MOST_GATE_UNITS = 8


class Mlp(Block):
    part: ClassVar[str] = "ffn"

    kind: Literal["mlp"] = "mlp"
    neurons: PositiveInt  # pruning leaves the layers unequal
    activation: GluType = "swiglu"
    bypass: bool = False  # it has the gate
    beside_experts: bool = Field(default=False, exclude_if=lambda beside: not beside)  # which take its result

    def matrices(self) -> tuple[Projection, Projection]:
        outputs = 2 * self.neurons
        gate_up = Projection("gate_up", self.hidden, outputs, self.format, norm=True, activation=self.activation)
        if self.beside_experts:
            return gate_up, Projection("down", self.neurons, self.hidden, self.format)
        return gate_up, self._output("down", self.neurons)

    @property
    def gate_units(self) -> int:
        """The width of the bypass gate's hidden layer."""
        return max(1, min(_MOST_GATE_UNITS, (_MOST_GATE_PARAMETERS - 1) // (self.hidden + 2)))

    def add_nodes(self, builder: Builder) -> None:
        gate_up, down = self.projections
        threshold = None
        if self.bypass:
            wiring = {"x": builder.stream, "norm": builder.local(f"{gate_up.name}.norm")}
            attributes = {"layer": self.layer, "epsilon": builder.epsilon}
            threshold = builder.add("Bypass", builder.local("bypass"), wiring, attributes)["threshold_out"]
        neurons = builder.project(gate_up, builder.stream, threshold)
        builder.project(down, neurons, threshold)

    def own_tensors(self) -> TensorSpecs:
        if not self.bypass:
            return {}
        return {
            "bypass.first": TensorSpec("float16", (self.gate_units, self.hidden)),
            "bypass.first_bias": floats(self.gate_units),
            "bypass.second": floats(self.gate_units + 1),
        }
