"""The draft layer's first and last operators, and its inputs.

DraftInput gives some parts side by side, each after an RMSNorm of its own: the embedding of a row's token, and the row
`sources` of `early`, `middle` and `state`. Where that source is negative, those three are zeros, and the last part is
the row -1 - source of `previous`, which has the layer's own outputs. If `norm` has room for it, that part is a fifth,
and zeros in other rows. A source that has WITHOUT_STATE added to it takes zeros for `state`.
The operator also starts a count of bytes read.

DraftHead takes the rows that `logit_rows` lists through RMSNorm and an INT4 matrix, which has a column for each token
of `choices`. `best` has each row's 8 likeliest, with the first of equals ahead, and `probabilities` their softmax.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from dsa_edge.description.architecture import DRAFT, DRAFT_PARTS, Architecture
from dsa_edge.description.tensors import Tensors, TensorSpecs, ceil_div, floats, ints
from dsa_edge.ops.launching import Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.linear_kernels import launch_few_rows, launch_lone_rows
from dsa_edge.ops.linear_lowering import MATRIX_INPUTS, LoweredMatrix
from dsa_edge.ops.lowering import Lowering, Operand, table_rows
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, Names, Operator, Shapes
from dsa_edge.ops.step import CONTROL_WIDTH, DRAFT_RANKS, MAX_BUDGET, MAX_DRAFT_PASSES, MAX_DRAFT_WIDTH, DraftStep
from dsa_edge.ops.tree import Parents, ancestry, depths

DRAFT_ROWS = "draft_rows"  # this and the next are symbolic sizes of the graph
DRAFT_WANTED = "draft_wanted"
MAX_NODES = DraftStep(0, MAX_DRAFT_PASSES, MAX_DRAFT_WIDTH).nodes
LAST = f"{DRAFT}.logit_rows"
TOKENS = f"{DRAFT}.tokens"
SOURCES = f"{DRAFT}.sources"
THRESHOLD = f"{DRAFT}.threshold"
CONTROL = f"{DRAFT}.control"
ANCESTRY = f"{DRAFT}.ancestry"
PREVIOUS = f"{DRAFT}.previous"
DRAFT_HIDDEN = f"{DRAFT}.hidden"  # this and the next two are its outputs
DRAFT_BEST = f"{DRAFT}.best"
DRAFT_PROBABILITIES = f"{DRAFT}.probabilities"
WITHOUT_STATE = 1 << 20  # as in draft.cu
_ZEROS_ONLY = 1e-30  # a threshold that drops nothing else


def draft_input_specs(width: int) -> TensorSpecs:
    """Returns the draft layer's inputs, but for its cache and the decoder's outputs."""
    return {
        LAST: ints(DRAFT_WANTED),
        TOKENS: ints(DRAFT_ROWS),
        SOURCES: ints(DRAFT_ROWS),
        THRESHOLD: floats(DRAFT_ROWS, 1),
        CONTROL: ints(DRAFT_ROWS, CONTROL_WIDTH),
        ANCESTRY: ints(DRAFT_ROWS, 1),
        PREVIOUS: floats(MAX_NODES, width),
    }


def draft_inputs(
    tokens: Sequence[int], sources: Sequence[int], entry: int, slot: int, wanted: Sequence[int], parents: Parents = ()
) -> Tensors:
    """Returns their values, but for `previous`. The head takes the rows that are `wanted`.

    The rows begin at the position `entry`. With `parents`, they are the last rows of a tree whose root lies there.
    """
    rows = len(tokens)
    places = list(enumerate(depths(parents) if parents else range(rows)))[-rows:]
    control = [number for row, depth in places for number in (slot, entry + row, entry + depth, MAX_BUDGET)]
    return {
        LAST: np.array(wanted, np.int32),
        TOKENS: np.array(tokens, np.int32),
        SOURCES: np.array(sources, np.int32),
        THRESHOLD: np.full((rows, 1), _ZEROS_ONLY, np.float32),
        CONTROL: np.array(control, np.int32).reshape(-1, CONTROL_WIDTH),
        ANCESTRY: np.array(ancestry(parents)[-rows:] if parents else [0] * rows, np.int32)[:, None],
    }


def prompt_sources(architecture: Architecture, rows: range) -> list[int]:
    """Returns the sources for rows of a prompt. They have no final state if prefill may skip the last layers."""
    mark = WITHOUT_STATE if architecture.prompt_layers < architecture.layers else 0
    return [row + mark for row in rows]


def _input_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": (t["tokens"][0], t["norm"][0]), "reads_out": (t["tokens"][0], 1)}


def _lower_input(g: Lowering, t: Names, attributes: Attributes) -> None:
    scales = g("Unsqueeze", g("Gather", g.weight(t["row_scales"]), t["tokens"]), [1])
    sources = g("Cast", t["sources"], to=TensorProto.INT64)
    from_model = g("GreaterOrEqual", g("Unsqueeze", sources, [1]), 0)
    previous = g("Gather", t["previous"], g("Max", g("Sub", -1, sources), 0))
    rows = g("Mod", g("Max", sources, 0), WITHOUT_STATE)
    has_state = g("And", from_model, g("Less", g("Unsqueeze", sources, [1]), WITHOUT_STATE))
    taken = {"early": from_model, "middle": from_model, "state": has_state}
    hidden = 4 * g.weights[t["rows"]].shape[1]
    own = g.weights[t["norm"]].size - DRAFT_PARTS * hidden
    otherwise: dict[str, Operand] = {"early": 0.0, "middle": 0.0, "state": 0.0 if own else previous}
    parts = [(g("Mul", table_rows(g, t["rows"], t["tokens"]), scales), hidden)]
    parts += [(g("Where", taken[key], g("Gather", t[key], rows), other), hidden) for key, other in otherwise.items()]
    if own:
        parts.append((g("Where", from_model, 0.0, previous), own))
    normed = (g("RMSNormalization", x, np.ones(size, np.float32), epsilon=attributes["epsilon"]) for x, size in parts)
    g.define(t["y"], g("Mul", g("Concat", *normed, axis=1), g.weight(t["norm"])))
    g.define(t["reads_out"], g("Expand", 0.0, g("Shape", scales)))


def _launch_input(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    tensors = (t[key] for key in (*DRAFT_INPUT.inputs, *DRAFT_INPUT.outputs))
    hidden = t["state"].shape[1]
    grid = t["tokens"].shape[0], ceil_div(t["norm"].shape[0], hidden)
    arguments = (*tensors, attributes["epsilon"], hidden, t["norm"].shape[0])
    gpu.launch(Launch(Kernel("draft.cu", "draft_input"), grid, 256, arguments))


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
    columns = g.several("TopK", 2, logits, [DRAFT_RANKS])[1]
    g.define(t["best"], g("Gather", g.weight(t["choices"]), columns))
    g.define(t["probabilities"], g("GatherElements", g("Softmax", logits), columns, axis=1))


def _launch_head(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    count = t["choices"].shape[0]
    rows = t["logit_rows"].shape[0]
    logits = workspace.take(4 * rows * count)._replace(shape=(rows, count))
    if rows == 1:
        launch_lone_rows(gpu, {**t, "y": logits}, attributes)
    else:
        launch_few_rows(gpu, {**t, "y": logits}, attributes, workspace)
    arguments = (logits, t["choices"], t["best"], t["probabilities"], count)
    gpu.launch(Launch(Kernel("draft.cu", "likeliest"), (rows, 1), 1024, arguments))


DRAFT_HEAD = Operator(
    name="DraftHead",
    doc=__doc__,
    inputs={
        "x": "float",
        **dict.fromkeys(("logit_rows", "choices"), "int32"),
        **dict.fromkeys(("norm", "mean", "bias"), "float"),
        **MATRIX_INPUTS,
    },
    outputs={"best": "int32", "probabilities": "float"},
    attributes={"epsilon": FLOAT, "scale_type": INT},
    output_shapes=lambda t, _: dict.fromkeys(("best", "probabilities"), (t["logit_rows"][0], DRAFT_RANKS)),
    lower=_lower_head,
    launch=_launch_head,
)
