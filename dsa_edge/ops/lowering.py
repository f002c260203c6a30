"""A small builder for the stock ONNX that the operators lower to."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dsa_edge.description.tensors import Array, Tensors, TensorSpec
from dsa_edge.ops.mapping import declare_weights, in_memory
from dsa_edge.ops.step import POSITION

Operand: TypeAlias = str | float | Sequence[int] | Array  # a value's name, or a literal
Shape: TypeAlias = tuple[int, ...]

ONNX_OPSET = 23
IR_VERSION = 11


class Lowering:
    """Collects nodes. Equal nodes are made once, so all layers share their masks and RoPE tables."""

    def __init__(self, weights: Tensors, exact: bool, measures_reads: bool = False) -> None:
        """Unless `exact`, the gated products round their inputs to INT8, which nearly halves a CPU's time."""
        self.accuracy_level = 0 if exact else 4
        self.measures_reads = measures_reads
        self.attention_reads: list[str] = []  # if so, [2, 1, rows] from each SparseAttention
        self.centred: dict[str, str] = {}  # each SparseLinear's centred input, by the name of its mean
        self.pasts: dict[str, str] = {}  # for each output of a cache, the input that it extends
        self.weights = weights  # the bundle's
        self.constants: Tensors = {}  # those of the lowered graph, kept out of the protobuf
        self._literals: dict[tuple[Any, ...], TensorProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._made: dict[bytes, list[str]] = {}
        self._numbers = itertools.count()

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """Adds a node with `count` outputs. Python ints become int64 and floats float32."""
        names = [value if isinstance(value, str) else self._literal(value) for value in inputs]
        node = helper.make_node(op, names, [], **attributes)
        key = node.SerializeToString()
        if key not in self._made:
            self._made[key] = [f"{op}_{next(self._numbers)}" for _ in range(count)]
            node.output.extend(self._made[key])
            self._nodes.append(node)
        return self._made[key]

    def define(self, name: str, value: str) -> None:
        """Gives a value the name by which the bundle's graph knows it."""
        self._nodes.append(helper.make_node("Identity", [value], [name]))

    def weight(self, name: str, convert: Callable[[Array], Array] = np.asarray) -> str:
        """Adds one of the bundle's weights, in the form that a stock operator wants."""
        if name not in self.constants:
            self.constants[name] = np.ascontiguousarray(convert(in_memory(self.weights[name])))
        return name

    def constant(self, name: str, array: Array) -> str:
        """Adds a large constant that an operator has made from its weights."""
        self.constants[name] = np.ascontiguousarray(array)
        return name

    def choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """Adds an If between two float values; only the chosen branch is computed."""
        return self.choose_several(condition, lambda: [then()], lambda: [otherwise()])[0]

    def choose_several(
        self, condition: str, then: Callable[[], Sequence[str]], otherwise: Callable[[], Sequence[str]]
    ) -> list[str]:
        """Adds an If whose branches each give several float values."""
        then_branch = self._subgraph("then", {}, then)
        else_branch = self._subgraph("else", {}, otherwise)
        return self.several("If", len(then_branch.output), condition, then_branch=then_branch, else_branch=else_branch)

    def scan(
        self,
        state: str,
        shape: Shape,
        sequences: Mapping[str, Shape],
        step: Callable[..., Sequence[str]],
        results: Sequence[Shape],
    ) -> list[str]:
        """Adds a Scan along the first axis of some float `sequences`, each given with the shape of one of its items.

        `step` takes this builder, the state and an item of each. It returns the next state and its `results`, which
        come back stacked.
        """
        inputs = {f"item_{next(self._numbers)}": one for one in (shape, *sequences.values())}
        body = self._subgraph("step", inputs, lambda: step(self, *inputs), [shape, *results])
        return self.several("Scan", 1 + len(results), state, *sequences, body=body, num_scan_inputs=len(sequences))[1:]

    def model(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        specs = {name: TensorSpec(array.dtype.name, array.shape) for name, array in self.constants.items()}
        initializers = [*self._literals.values(), *declare_weights(specs)]
        return helper.make_model(
            helper.make_graph(self._nodes, "lowered", inputs, outputs, initializers),
            opset_imports=[helper.make_opsetid("", ONNX_OPSET), helper.make_opsetid("com.microsoft", 1)],
            ir_version=IR_VERSION,
        )

    def _subgraph(
        self, name: str, inputs: Mapping[str, Shape], build: Callable[[], Sequence[str]], shapes: Sequence[Shape] = ()
    ) -> onnx.GraphProto:
        """Returns a graph of the nodes that `build` adds, whose float results have these shapes, or any."""
        outer = self._nodes, self._made
        self._nodes = []
        self._made = dict(self._made)
        values = [self("Identity", result) for result in build()]
        declared: Sequence[Shape | None] = shapes or [None for _ in values]
        results = zip(values, declared, strict=True)
        given, made = (
            [helper.make_tensor_value_info(value, TensorProto.FLOAT, shape) for value, shape in side]
            for side in (inputs.items(), results)
        )
        graph = helper.make_graph(self._nodes, name, given, made)
        self._nodes, self._made = outer
        return graph

    def _literal(self, value: Operand) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._literals:
            self._literals[key] = numpy_helper.from_array(array, f"literal_{len(self._literals)}")
        return str(self._literals[key].name)


def control_entry(g: Lowering, control: str, index: int) -> str:
    """Returns one column of the graph's `control`, as int64 [rows, 1]."""
    return g("Gather", g("Cast", control, to=TensorProto.INT64), [index], axis=1)


def row_positions(g: Lowering, control: str) -> str:
    return control_entry(g, control, POSITION)


def rope(g: Lowering, x: str, angles: str, size: int) -> str:
    """Applies RoPE to [rows, heads, size] by [rows, size / 2] angles, pairing channel i with channel i + size / 2."""
    angles = g("Unsqueeze", angles, [1])
    cos = g("Cos", angles)
    sin = g("Sin", angles)
    low, high = g.several("Split", 2, x, [size // 2, size // 2], axis=2)
    crossed = g("Mul", g("Concat", high, low, axis=2), g("Concat", g("Neg", sin), sin, axis=2))
    return g("Add", g("Mul", x, g("Concat", cos, cos, axis=2)), crossed)


def table_rows(g: Lowering, rows: str, indices: str) -> str:
    """Looks up rows of an INT8 table as floats, not yet scaled."""
    return g("Cast", g("Gather", g.weight(rows, lambda packed: packed.view(np.int8)), indices), to=TensorProto.FLOAT)
