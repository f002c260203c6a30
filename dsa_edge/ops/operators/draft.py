"""The draft layer's first and last operators, and its inputs.

DraftInput gives four parts side by side, each after an RMSNorm of its own: the embedding of a row's token, and the row
`sources` of `early`, `middle` and `state`. Where that source is negative, the last part is `previous`, the layer's own
output, and the two before it are zeros. It also starts a count of bytes read, at zero.

DraftHead takes the one row that `logit_rows` names through RMSNorm and an INT4 matrix, which has a column for each
token of `choices`. `token` is the likeliest of them, or the first of equals, and `probability` is its softmax.
"""

from collections.abc import Sequence

import numpy as np

from dsa_edge.description.architecture import DRAFT, DRAFT_PARTS
from dsa_edge.description.tensors import Tensors, TensorSpecs, floats, ints
from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.linear_kernels import launch_lone_rows
from dsa_edge.ops.linear_lowering import MATRIX_INPUTS, LoweredMatrix
from dsa_edge.ops.lowering import Lowering, Operand, table_rows
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, Names, Operator, Shapes
from dsa_edge.ops.step import CONTROL_WIDTH, MAX_BUDGET

DRAFT_ROWS = "draft_rows"  # a symbolic size of the graph
LAST = f"{DRAFT}.logit_rows"
TOKENS = f"{DRAFT}.tokens"
SOURCES = f"{DRAFT}.sources"
THRESHOLD = f"{DRAFT}.threshold"
CONTROL = f"{DRAFT}.control"
PREVIOUS = f"{DRAFT}.previous"
DRAFT_HIDDEN = f"{DRAFT}.hidden"  # this and the next two are its outputs
DRAFT_TOKEN = f"{DRAFT}.token"
DRAFT_PROBABILITY = f"{DRAFT}.probability"
_ZEROS_ONLY = 1e-30  # a threshold that drops nothing else


def draft_input_specs(hidden: int) -> TensorSpecs:
    """Returns the draft layer's inputs, but for its cache and the decoder's outputs."""
    return {
        LAST: ints(1),
        TOKENS: ints(DRAFT_ROWS),
        SOURCES: ints(DRAFT_ROWS),
        THRESHOLD: floats(DRAFT_ROWS, 1),
        CONTROL: ints(DRAFT_ROWS, CONTROL_WIDTH),
        PREVIOUS: floats(1, hidden),
    }


def draft_inputs(tokens: Sequence[int], sources: Sequence[int], entry: int, slot: int, last: int) -> Tensors:
    """Returns their values, but for `previous`. The rows begin at `entry`, and the draft follows the row `last`."""
    control = [number for at in range(entry, entry + len(tokens)) for number in (slot, at, at, MAX_BUDGET)]
    return {
        LAST: np.array([last], np.int32),
        TOKENS: np.array(tokens, np.int32),
        SOURCES: np.array(sources, np.int32),
        THRESHOLD: np.full((len(tokens), 1), _ZEROS_ONLY, np.float32),
        CONTROL: np.array(control, np.int32).reshape(-1, CONTROL_WIDTH),
    }


def _input_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": (t["tokens"][0], t["norm"][0]), "reads_out": (t["tokens"][0], 1)}


def _lower_input(g: Lowering, t: Names, attributes: Attributes) -> None:
    scales = g("Unsqueeze", g("Gather", g.weight(t["row_scales"]), t["tokens"]), [1])
    from_model = g("GreaterOrEqual", g("Unsqueeze", t["sources"], [1]), np.zeros((), np.int32))
    otherwise: dict[str, Operand] = {"early": 0.0, "middle": 0.0, "state": t["previous"]}
    parts = [g("Mul", table_rows(g, t["rows"], t["tokens"]), scales)]
    parts += [g("Where", from_model, g("Gather", t[key], t["sources"]), other) for key, other in otherwise.items()]
    ones = np.ones(g.weights[t["norm"]].size // DRAFT_PARTS, np.float32)
    normed = (g("RMSNormalization", part, ones, epsilon=attributes["epsilon"]) for part in parts)
    g.define(t["y"], g("Mul", g("Concat", *normed, axis=1), g.weight(t["norm"])))
    g.define(t["reads_out"], g("Expand", 0.0, g("Shape", scales)))


def _launch_input(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    tensors = (t[key] for key in (*DRAFT_INPUT.inputs, *DRAFT_INPUT.outputs))
    arguments = (*tensors, attributes["epsilon"], t["state"].shape[1])
    gpu.launch(Launch(Kernel("draft.cu", "draft_input"), (t["tokens"].shape[0], DRAFT_PARTS), 256, arguments))


DRAFT_INPUT = Operator(
    name="DraftInput",
    doc=__doc__,
    inputs={
        **dict.fromkeys(("tokens", "sources", "rows"), "int32"),
        **dict.fromkeys(("row_scales", "early", "middle", "state", "previous", "norm"), "float"),
    },
    outputs={"y": "float", "reads_out": "float"},
    attributes={"epsilon": FLOAT},
    output_shapes=_input_shapes,
    lower=_lower_input,
    launch=_launch_input,
)


def _lower_head(g: Lowering, t: Names, attributes: Attributes) -> None:
    x = g("RMSNormalization", g("Gather", t["x"], t["logit_rows"]), g.weight(t["norm"]), epsilon=attributes["epsilon"])
    logits = LoweredMatrix(g, t, attributes).product(g("Sub", x, g.weight(t["mean"])))
    g.define(t["token"], g("Gather", g.weight(t["choices"]), g("ArgMax", logits, axis=1, keepdims=0)))
    g.define(t["probability"], g("ReduceMax", g("Softmax", logits), [1], keepdims=0))


def _launch_head(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    count = t["choices"].shape[0]
    logits = workspace.take(4 * count)._replace(shape=(1, count))
    launch_lone_rows(gpu, {**t, "y": logits}, attributes)
    arguments = (logits, t["choices"], t["token"], t["probability"], count)
    gpu.launch(Launch(Kernel("draft.cu", "likeliest"), (1, 1), 1024, arguments))


DRAFT_HEAD = Operator(
    name="DraftHead",
    doc=__doc__,
    inputs={
        "x": "float",
        **dict.fromkeys(("logit_rows", "choices"), "int32"),
        **dict.fromkeys(("norm", "mean", "bias"), "float"),
        **MATRIX_INPUTS,
    },
    outputs={"token": "int32", "probability": "float"},
    attributes={"epsilon": FLOAT, "scale_type": INT},
    output_shapes=lambda t, _: {"token": (1,), "probability": (1,)},
    lower=_lower_head,
    launch=_launch_head,
)
