"""The stages that a layer is made of. Each takes the output of the one before it, and lists its own tensors."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from dsa_edge.description.cache import CacheLayout
from dsa_edge.description.tensors import TensorSpec, TensorSpecs, floats, prefixed, round_up
from dsa_edge.description.weights import GROUP, WeightFormat

PROJECTIONS = ("qkv", "out", "gate_up", "down")
FREQUENCIES = "rope.frequencies"
ROPE_AXES = "rope.axes"  # 1 for each pair of channels that turns by an image token's row, and then by its column
BUCKETS = 1024  # tokens that the head scores again, unless the architecture says otherwise
_MOST_GATE_PARAMETERS, _MOST_GATE_UNITS = 9_999, 8

# Each pair of outputs (gate, up) becomes the SiLU or the GELU of gate, times up.
GluType: TypeAlias = Literal["swiglu", "geglu"]
ActivationType: TypeAlias = Literal["none", GluType]
RopeTable: TypeAlias = Literal["frequencies", "sliding", "none"]  # the usual one, that of sliding layers, and zeros


@dataclass(frozen=True)
class ProjectionSpec:
    """A gated INT4 product, with what comes directly before and after it."""

    name: str
    inputs: int
    outputs: int
    format: WeightFormat
    norm: bool = False  # its input passes through RMSNorm
    activation: ActivationType = "none"
    residual: bool = False  # its output is added to the residual stream, and the sum is passed on
    bypassable: bool = False  # its threshold comes from the layer's bypass gate
    post_norm: bool = False  # its output passes through RMSNorm before it is added to the residual stream

    def tensors(self) -> TensorSpecs:
        vectors = {"mean": floats(self.inputs), "saliency": floats(self.inputs), "bias": floats(self.outputs)}
        norm = {"norm": floats(self.inputs)} if self.norm else {}
        post_norm = {"post_norm": floats(self.outputs)} if self.post_norm else {}
        return prefixed(self.name, norm | self.format.tensors(self.inputs, self.outputs) | vectors | post_norm)


@dataclass(frozen=True)
class AttentionSpec:
    """From queries, keys and values side by side to the heads' outputs: RoPE, the cache, the router and attention."""

    heads: int
    cache: CacheLayout
    head_norms: bool = False  # each query and each key passes through RMSNorm before RoPE
    frequencies: str = FREQUENCIES  # the model's tensor that RoPE turns by
    name: str = "attention"
    rope_axes: bool = False

    def router_tensors(self) -> TensorSpecs:
        """The projected router has a matrix for each head, and the pooled one a weight for each channel."""
        cache = self.cache
        if cache.router == "none":
            return {}
        each = (cache.head_size, cache.sketch_width) if cache.router == "projected" else (cache.head_size,)
        bias = floats(cache.kv_heads, cache.sketch_width)
        return {"query": floats(self.heads, *each), "key": floats(cache.kv_heads, *each), "bias": bias}

    def tensors(self) -> TensorSpecs:
        norms = {f"{self.name}.head_norms": floats(2, self.cache.head_size)} if self.head_norms else {}
        return norms | prefixed("router", self.router_tensors())


@dataclass(frozen=True)
class BypassSpec:
    """A small network that decides whether a row skips the bypassable projections. It passes its input on."""

    hidden: int
    norm_of: str  # the projection whose RMSNorm it shares
    name: str = "bypass"

    def tensors(self) -> TensorSpecs:
        units = gate_units(self.hidden)
        first = TensorSpec("float16", (units, self.hidden))
        return prefixed(self.name, {"first": first, "first_bias": floats(units), "second": floats(units + 1)})


Stage: TypeAlias = ProjectionSpec | AttentionSpec | BypassSpec


@dataclass(frozen=True)
class LayerSpec:
    index: int
    stages: tuple[Stage, ...]

    @property
    def name(self) -> str:
        return f"layers.{self.index}"

    @property
    def projections(self) -> dict[str, ProjectionSpec]:
        return {stage.name: stage for stage in self.stages if isinstance(stage, ProjectionSpec)}

    @property
    def attention(self) -> AttentionSpec:
        return next(stage for stage in self.stages if isinstance(stage, AttentionSpec))

    def tensors(self) -> TensorSpecs:
        return prefixed(self.name, {name: spec for stage in self.stages for name, spec in stage.tensors().items()})


@dataclass(frozen=True)
class HeadSpec:
    """RMSNorm, an INT4 scan of the vocabulary, and the best token of each bucket again from an INT8 table."""

    hidden: int
    vocabulary: int
    format: WeightFormat
    table: str  # the name of that table
    buckets: int
    gated: bool = False  # the scan can drop inputs, as a projection does
    name: str = "head"

    @property
    def outputs(self) -> int:
        """The scan is padded to whole groups."""
        return round_up(self.vocabulary, GROUP)

    def tensors(self) -> TensorSpecs:
        vectors = {"norm": floats(self.hidden), "mean": floats(self.hidden), "bias": floats(self.outputs)}
        gate = {"saliency": floats(self.hidden)} if self.gated else {}
        return prefixed(self.name, self.format.tensors(self.hidden, self.outputs) | vectors | gate)


def gate_units(hidden: int) -> int:
    """The width of a bypass gate's hidden layer."""
    return max(1, min(_MOST_GATE_UNITS, (_MOST_GATE_PARAMETERS - 1) // (hidden + 2)))
