"""DeltaRule: the gated delta rule, then RMSNorm on each head and an output gate.

`qkv` has queries, keys and values side by side. Queries and keys are scaled to a length of 1, and queries then by
1 / sqrt(key_size). Each of the `key_heads` serves some neighbouring heads of values. `gates` takes RMSNorm(x) to a and
then b for each of those, and `decays` has A and c. At each position a head's matrix S, which starts at zero, becomes

    S *= exp(-exp(A) * softplus(a + c))
    S += sigmoid(b) * outer(v - S @ k, k)

The head's result is RMSNorm(S @ q) by `head_norm`, times the SiLU of its part of the last channels of `projected`.
With the attribute `residual`, the first channels of that input are added to a and b.

The state changes in place, and description/blocks/gated_delta.py has its layout. A run starts from `matrices`, and goes
through whole chunks from `base` on. So a row's result does not depend on where a run began, or on how far that lags.
"""

import numpy as np
from onnx import TensorProto

from dsa_edge.description.blocks.gated_delta import CHUNK, RECENT, why_no_kernel
from dsa_edge.description.tensors import ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import NULL, WARP, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering, Operand, row_positions
from dsa_edge.ops.operator import FLOAT, INT, Attributes, Buffers, ByAttribute, Names, Operator, Shapes

L2_EPSILON = 1e-6
_STATE = "recent", "matrices", "base"
_GATE_ROWS = 8  # this and the next are those of one block of delta_gates
_GATE_HEADS = 8


def _output_shapes(t: Shapes, _: Attributes) -> Shapes:
    return {"y": (t["qkv"][0], t["decays"][1] * t["head_norm"][0]), **{f"{name}_out": t[name] for name in _STATE}}


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    """Takes each past after a spare entry of zeros, and gives the entries to be appended. Few runs give a matrix."""
    heads = g.weights[t["decays"]].shape[1]
    key_size = attributes["key_size"]
    value_size = g.weights[t["head_norm"]].size
    queries, entries = _lower_inputs(g, t, attributes)
    g.define(t["recent_out"], entries)

    first = g("Reshape", g("ReduceMin", row_positions(g, t["control"])), [1])
    end = g("Add", first, g("Shape", entries, end=1))
    base = g("Cast", g("Gather", g("Reshape", t["base"], [-1]), [-1]), to=TensorProto.INT64)
    replayed = g("Sub", first, base)
    earlier = g("Add", g("Mod", g("Range", g("Squeeze", base), g("Squeeze", first), 1), RECENT), 1)
    padding = g("Mod", g("Neg", end), CHUNK)

    def in_chunks(x: str, before: Operand, width: int) -> str:
        padded = g("Pad", x, g("Concat", before, [0, 0], padding, [0, 0], axis=0))
        return g("Transpose", g("Reshape", padded, [-1, CHUNK, heads, width]), perm=[0, 2, 1, 3])

    every = g("Concat", g("Gather", t["recent"], earlier), entries, axis=0)
    chunks = {
        in_chunks(queries, replayed, key_size): (heads, CHUNK, key_size),
        in_chunks(every, [0], key_size + value_size + 2): (heads, CHUNK, key_size + value_size + 2),
    }
    shape = heads, value_size, key_size
    matrix = g("Reshape", g("Gather", t["matrices"], g("Min", base, 1)), list(shape))  # at a base of 0, the spare
    results, matrices = g.scan(matrix, shape, chunks, _lower_chunk, [(heads, CHUNK, value_size), shape])

    kept = g("Max", base, g("Sub", g("Add", end, padding), RECENT))
    passed = g("Div", g("Sub", kept, base), CHUNK)
    moved = g("Slice", matrices, g("Max", passed, 1), g("Add", passed, 1), [0])
    g.define(t["matrices_out"], g("Reshape", moved, [0, heads, value_size * key_size]))
    g.define(t["base_out"], g("Expand", g("Cast", kept, to=TensorProto.FLOAT), [1, heads, 1]))

    by_row = g("Reshape", g("Transpose", results, perm=[0, 2, 1, 3]), [-1, heads, value_size])
    own = g("Slice", by_row, replayed, g("Sub", end, base), [0])
    normed = g("RMSNormalization", own, g.weight(t["head_norm"]), epsilon=attributes["epsilon"])
    gate = g("Slice", t["projected"], [-heads * value_size], [np.iinfo(np.int64).max], [1])
    g.define(t["y"], g("Mul", g("Flatten", normed), g("Mul", gate, g("Sigmoid", gate))))


def _lower_inputs(g: Lowering, t: Names, attributes: Attributes) -> tuple[str, str]:
    """Returns each row's queries and its entry for `recent`, both as [rows, heads of values, width]."""
    heads = g.weights[t["decays"]].shape[1]
    key_heads = attributes["key_heads"]
    key_size = attributes["key_size"]
    sizes = [key_heads * key_size, key_heads * key_size, heads * g.weights[t["head_norm"]].size]
    queries, keys, values = g.several("Split", 3, t["qkv"], sizes, axis=1)

    def of_length(x: str, length: float) -> str:
        weights = np.full(key_size, length / key_size**0.5, np.float32)
        unit = g("RMSNormalization", g("Reshape", x, [0, key_heads, -1]), weights, epsilon=L2_EPSILON / key_size)
        return g("Gather", unit, np.arange(heads) // (heads // key_heads), axis=1)

    normed = g("RMSNormalization", t["x"], g.weight(t["norm"]), epsilon=attributes["epsilon"])
    added = [g("Slice", t["residual"], [0], [2 * heads], [1])] if attributes["residual"] else []
    a, b = g.several("Split", 2, g("Gemm", normed, g.weight(t["gates"]), *added, transB=1), [heads, heads], axis=1)
    speeds, offsets = (g("Gather", g.weight(t["decays"]), row) for row in range(2))
    decays = g("Mul", g("Neg", g("Exp", speeds)), g("Softplus", g("Add", a, offsets)))
    gates = (g("Unsqueeze", gate, [2]) for gate in (decays, g("Sigmoid", b)))
    entries = g("Concat", of_length(keys, 1.0), g("Reshape", values, [0, heads, -1]), *gates, axis=2)
    return of_length(queries, key_size**-0.5), entries


def _lower_chunk(g: Lowering, matrix: str, queries: str, entries: str) -> tuple[str, str, str]:
    """Returns the matrix after one chunk, the chunk's results, and the matrix before it. All lead with the heads."""
    key_size = g("Shape", queries, start=2)
    sizes = g("Concat", key_size, g("Shape", matrix, start=1, end=2), [1, 1], axis=0)
    keys, values, decays, shares = g.several("Split", 4, entries, sizes, axis=2)
    below = np.tri(CHUNK, k=-1, dtype=np.float32)
    # Each pair's decay is summed by itself, since a difference of two large sums would lose a small one.
    between = g("Mul", g("Exp", g("CumSum", g("Mul", decays, below), 1)), np.tri(CHUNK, dtype=np.float32))
    from_start = g("Exp", g("CumSum", decays, 1))

    def times_transposed(x: str, y: str) -> str:
        return g("FusedMatMul", x, y, domain="com.microsoft", transB=1)

    overlaps = g("Mul", g("Mul", times_transposed(keys, keys), between), shares)
    misses = g("Mul", shares, g("Sub", values, g("Mul", from_start, times_transposed(keys, matrix))))
    corrections = g("MatMul", _lower_inverse(g, overlaps), misses)
    within = g("MatMul", g("Mul", times_transposed(queries, keys), between), corrections)
    results = g("Add", g("Mul", from_start, times_transposed(queries, matrix)), within)
    faded = g("Mul", g("Transpose", corrections, perm=[0, 2, 1]), g("Gather", between, [CHUNK - 1], axis=1))
    after = g("Add", g("Mul", matrix, g("Gather", from_start, [CHUNK - 1], axis=1)), g("MatMul", faded, keys))
    return after, results, matrix


def _lower_inverse(g: Lowering, matrix: str) -> str:
    """Inverts the identity plus what lies below a matrix's diagonal. Each round doubles the blocks that are inverted.

    A series of its powers would need no more products, but loses every digit where keys repeat.
    """
    rows, columns = np.indices((CHUNK, CHUNK))
    masks = [(rows > columns) & ((rows ^ columns) >> level == 1) for level in range(CHUNK.bit_length() - 1)]
    first, *others = (g("Mul", matrix, mask.astype(np.float32)) for mask in masks)
    inverse = g("Sub", np.eye(CHUNK, dtype=np.float32), first)
    for part in others:
        inverse = g("Sub", inverse, g("MatMul", g("MatMul", inverse, part), inverse))
    return inverse


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, workspace: Workspace) -> None:
    rows = t["qkv"].shape[0]
    heads = t["decays"].shape[1]
    value_size = t["head_norm"].shape[0]
    if obstacle := why_no_kernel(attributes["key_size"], value_size):
        raise DsaEdgeError(f"{obstacle} Use --backend onnxruntime.")
    defines = ("KEY_SIZE", attributes["key_size"]), ("VALUE_SIZE", value_size)
    gates = workspace.take(8 * rows * heads)
    residual = (t["residual"], t["residual"].shape[1]) if attributes["residual"] else (NULL, 0)
    weights = t["norm"], attributes["epsilon"], t["gates"], t["decays"]
    arguments = t["x"], *weights, *residual, gates, rows, t["x"].shape[1], heads
    grid = ceil_div(rows, _GATE_ROWS), ceil_div(heads, _GATE_HEADS)
    gpu.launch(Launch(Kernel("delta_gates.cu", "delta_gates"), grid, WARP * _GATE_HEADS, arguments))

    slots, copies, *_ = t["base"].shape
    inputs = t["qkv"], t["projected"], gates, t["control"], t["head_norm"], attributes["epsilon"]
    rule = *inputs, *(t[name] for name in _STATE), t["y"], rows, slots, copies, attributes["key_heads"]
    kernel = Kernel("delta_rule.cu", "delta_rule", defines)
    gpu.launch(Launch(kernel, (heads, min(rows, slots)), WARP * value_size // 16, rule, 4 * rows))


DELTA_RULE = Operator(
    name="DeltaRule",
    doc=__doc__,
    inputs={
        **dict.fromkeys(("qkv", "projected", "x"), "float"),
        "control": "int32",
        **dict.fromkeys(("norm", "gates", "decays", "head_norm", *_STATE), "float"),
        "residual": ByAttribute("residual", (None, "float")),
    },
    outputs=dict.fromkeys(("y", *(f"{name}_out" for name in _STATE)), "float"),
    attributes={"key_heads": INT, "key_size": INT, "residual": INT, "epsilon": FLOAT},
    output_shapes=_output_shapes,
    lower=_lower,
    launch=_launch,
    in_place={f"{name}_out": name for name in _STATE},
)
