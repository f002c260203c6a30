"""Positions: each patch's learned position, interpolated between the four nearest entries of a square table.

`places` has a patch's row and column in its frame, and then in the table.
"""

from onnx import TensorProto

from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering
from dsa_edge.ops.operator import Attributes, Buffers, Names, Operator


def _lower(g: Lowering, t: Names, _: Attributes) -> None:
    side, hidden = g.weights[t["table"]].shape[1:]
    table = g.weight(t["table"], lambda square: square.reshape(-1, hidden))

    def neighbours(column: int) -> list[tuple[str, str]]:
        """Along one axis: two indices, each with its weight."""
        place = g("Gather", t["places"], [column], axis=1)
        first, past = g("Cast", place, to=TensorProto.INT64), g("Sub", place, g("Floor", place))
        return [(first, g("Sub", 1.0, past)), (g("Min", g("Add", first, 1), side - 1), past)]

    corners = [
        g("Mul", g("GatherND", table, g("Add", g("Mul", row, side), column)), g("Mul", down, across))
        for row, down in neighbours(2)
        for column, across in neighbours(3)
    ]
    g.define(t["y"], g("Sum", *corners))


def _launch(gpu: Launcher, t: Buffers, _: Attributes, __: Workspace) -> None:
    side, hidden = t["table"].shape[1:]
    arguments = (t["places"], t["table"], t["y"], side, hidden)
    gpu.launch(Launch(Kernel("positions.cu", "positions"), (t["y"].shape[0], 1), 256, arguments))


POSITIONS = Operator(
    name="Positions",
    doc=__doc__,
    inputs={"places": "float", "table": "float"},
    outputs={"y": "float"},
    attributes={},
    output_shapes=lambda t, _: {"y": (t["places"][0], t["table"][2])},
    lower=_lower,
    launch=_launch,
)
