"""ShortConv: a short convolution, in one of two forms.

    gated  1: y = C * (conv(B * x) + bias), where the input `x` has B, C and x side by side.
           0: y = silu(conv(x)), of as many of the first channels of `x` as `weights` has

The convolution is causal and depthwise. `weights` has a row for each tap, the oldest first. Before position 0 its
inputs are zeros. `state` is a ring of each slot's latest ones, with position p at p % capacity. It changes in place.
"""

import numpy as np

from dsa_edge.description.state import FEW_ROWS
from dsa_edge.description.tensors import ceil_div
from dsa_edge.ops.launching import NULL, Kernel, Launch, Launcher, Workspace
from dsa_edge.ops.lowering import Lowering, Operand, row_positions
from dsa_edge.ops.operator import INT, Attributes, Buffers, ByAttribute, Names, Operator

_THREADS = 128  # in a block. Each takes four channels


def _lower(g: Lowering, t: Names, attributes: Attributes) -> None:
    """Takes the past as a spare entry of zeros and then the ring, and gives the run's own entries to be appended."""
    taps, channels = g.weights[t["weights"]].shape
    if attributes["gated"]:
        b, c, x = g.several("Split", 3, t["x"], [channels] * 3, axis=1)
        new = g("Mul", b, x)
    else:
        new = g("Slice", t["x"], [0], [channels], [1])
    g.define(t["state_out"], g("Unsqueeze", new, [1]))

    earlier = g("Add", g("ReduceMin", row_positions(g, t["control"]), keepdims=0), np.arange(1 - taps, 0))
    capacity = g("Max", g("Sub", g("Shape", t["state"], end=1), 1), 1)
    entries = g("Where", g("Less", earlier, 0), 0, g("Add", g("Mod", earlier, capacity), 1))
    inputs = g("Concat", g("Gather", g("Squeeze", t["state"], [1]), entries), new, axis=0)
    total: Operand = g.weight(t["bias"]) if attributes["gated"] else 0.0
    for tap in range(taps):
        end = g("Add", g("Shape", new, end=1), tap)
        total = g("Add", total, g("Mul", g("Slice", inputs, [tap], end, [0]), g("Gather", g.weight(t["weights"]), tap)))
    g.define(t["y"], g("Mul", c if attributes["gated"] else g("Sigmoid", total), total))


def _launch(gpu: Launcher, t: Buffers, attributes: Attributes, _: Workspace) -> None:
    """Launches the convolution. Many rows would overwrite entries that the first still needs, so they store later."""
    rows, channels = t["y"].shape
    _slots, copies, capacity, _channels = t["state"].shape
    grid = rows, ceil_div(channels, 4 * _THREADS)
    defines = ("TAPS", t["weights"].shape[0]), ("GATED", attributes["gated"])
    ring = t["x"], t["control"], t["state"], t["x"].shape[1], channels, copies, capacity
    arguments = (*ring, t["weights"], t.get("bias", NULL), t["y"], int(rows <= FEW_ROWS))
    gpu.launch(Launch(Kernel("short_conv.cu", "short_conv", defines), grid, _THREADS, arguments))
    if rows > FEW_ROWS:
        gpu.launch(Launch(Kernel("short_conv.cu", "store_inputs", defines), grid, _THREADS, ring))


SHORT_CONV = Operator(
    name="ShortConv",
    doc=__doc__,
    inputs={
        "x": "float",
        "control": "int32",
        **dict.fromkeys(("weights", "state"), "float"),
        "bias": ByAttribute("gated", (None, "float")),
    },
    outputs={"y": "float", "state_out": "float"},
    attributes={"gated": INT},
    output_shapes=lambda t, _: {"y": (t["x"][0], t["weights"][1]), "state_out": t["state"]},
    lower=_lower,
    launch=_launch,
    in_place={"state_out": "state"},
)
