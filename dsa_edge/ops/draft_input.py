"""DraftInput: the input of the draft layer, as four parts side by side. Each passes through RMSNorm by itself.

The parts are the embedding of a row's token, and the row `sources` of `early`, `middle` and `state`. Where that source
is negative, the last part is `previous`, the layer's own output, and the two before it are zeros.

It also starts a count of weights read, at zero.
"""

import numpy as np

from dsa_edge.description.draft import PARTS
from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering, Operand, table_rows
from dsa_edge.ops.operator import FLOAT, Attributes, Buffers, Names, Operator, Shapes


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": (t["tokens"][0], t["norm"][0]), "reads_out": (t["tokens"][0], 1)}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    scales = g("Unsqueeze", g("Gather", g.weight(t["row_scales"]), t["tokens"]), [1])
    from_model = g("GreaterOrEqual", g("Unsqueeze", t["sources"], [1]), np.zeros((), np.int32))
    otherwise: dict[str, Operand] = {"early": 0.0, "middle": 0.0, "state": t["previous"]}
    parts = [g("Mul", table_rows(g, t["rows"], t["tokens"]), scales)]
    parts += [g("Where", from_model, g("Gather", t[key], t["sources"]), other) for key, other in otherwise.items()]
    ones = np.ones(g.weights[t["norm"]].size // PARTS, np.float32)
    normed = (g("RMSNormalization", part, ones, epsilon=attributes["epsilon"]) for part in parts)
    g.define(t["y"], g("Mul", g("Concat", *normed, axis=1), g.weight(t["norm"])))
    g.define(t["reads_out"], g("Expand", 0.0, g("Shape", scales)))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    tensors = (t[key] for key in (*DRAFT_INPUT.inputs, *DRAFT_INPUT.outputs))
    arguments = (*tensors, attributes["epsilon"], t["state"].shape[1])
    gpu.launch(Launch(Kernel("draft_input.cu", "draft_input"), (t["tokens"].shape[0], PARTS), 256, arguments))


DRAFT_INPUT = Operator(
    name="DraftInput",
    doc=__doc__,
    inputs={
        **dict.fromkeys(("tokens", "sources", "rows"), "int32"),
        **dict.fromkeys(("row_scales", "early", "middle", "state", "previous", "norm"), "float"),
    },
    outputs={"y": "float", "reads_out": "float"},
    attributes={"epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
)
