"""The vision encoder: a transformer over an image's patches, and connectors from its states to the model's embeddings.

It encodes one *frame* at a time, which is a whole image or one tile of it. A frame's patches are ordered so that those
of one token are neighbours, and a connector joins them by reading several rows as one.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dsa_edge.description.tensors import TensorSpecs, floats, ints, prefixed, round_up
from dsa_edge.description.weights import GROUP
from dsa_edge.records import Record

VISION = "vision"  # the prefix of its tensors and its nodes
POSITION_TABLE = "positions.table"
AXIS_FREQUENCIES = "rope.frequencies"
LAYER_INPUTS = "layer_inputs"  # the product that gives a token's per-layer embeddings
MAX_WINDOW = 8  # patches along a side

# LayerNorm on each row that is given, or on the joined row, or else RMSNorm on each row.
NormPlace: TypeAlias = Literal["none", "rows", "joined", "rms"]
Gelu: TypeAlias = Literal["none", "tanh", "erf", "silu"]


@dataclass(frozen=True)
class DenseSpec:
    """An INT8 product with a scale for each output. Encoding is bound by arithmetic, so it has no gate."""

    name: str
    inputs: int
    outputs: int
    norm: NormPlace = "none"
    joins: int = 1  # rows that it reads as one
    gelu: Gelu = "none"
    residual: bool = False
    factor: bool = False  # its result is multiplied by another's
    clipped: bool = False  # its inputs and its product are each kept within a range
    post_norm: bool = False  # its result joins the stream through RMSNorm
    int8_rows: bool = False  # a GPU rounds each row of its inputs to INT8

    def tensors(self) -> TensorSpecs:
        width = self.inputs if self.norm == "joined" else self.inputs // self.joins
        norms = {"none": (), "rms": ("norm",)}.get(self.norm, ("norm", "norm_bias"))
        specs = {name: floats(width) for name in norms}
        specs |= {"levels": ints(self.outputs, self.inputs // 4, role="levels"), "units": floats(self.outputs)}
        specs["bias"] = floats(self.outputs)
        if self.clipped:
            specs["ranges"] = floats(4)
        if self.post_norm:
            specs["post_norm"] = floats(self.outputs)
        return prefixed(self.name, specs)


class Tiles(Record):
    """SmolVLM's frames: square tiles of the image, and then all of it in one such square, the *overview*."""

    side: PositiveInt
    longest: PositiveInt | None  # the image is first scaled until its longer side is this
    split: bool


class WholeImage(Record):
    """Qwen's frame: the image at about its own size, in whole tokens."""

    least_pixels: PositiveInt
    most_pixels: PositiveInt


class FilledFrame(Record):
    """Gemma's frame: the image scaled up or down to the most whole tokens that fit, between two marks."""

    most_pixels: PositiveInt
    opening: NonNegativeInt  # this and the next are tokens
    closing: NonNegativeInt


class Vision(Record):
    hidden: PositiveInt
    heads: PositiveInt
    head_size: PositiveInt  # this and the next are padded with zeros to what the kernels take
    ffn: PositiveInt
    layers: PositiveInt
    norm_epsilon: PositiveFloat
    patch: PositiveInt  # pixels along a patch's side
    merge: PositiveInt  # patches along a token's side
    table_side: PositiveInt  # of the square of learned positions, which is stretched over a frame
    rope: bool = False  # queries and keys get RoPE by their patch's row and column
    two_stage_connector: bool = False
    # Its layers have RMSNorm on both sides of a block and on each head, a GLU, and clipped products. A position is the
    # sum of one for the row and one for the column, and the connector begins with the mean of a token's patches.
    gemma_layers: bool = False
    swiglu_layers: bool = False  # with RMSNorm before each block, and before the connector
    window: int = Field(default=0, ge=0, le=MAX_WINDOW)  # patches along the side of the squares that attention keeps to
    full_layers: tuple[NonNegativeInt, ...] = ()  # that attend across those
    int8_rows: tuple[str, ...] = ()  # the products of its layers whose inputs a GPU rounds to INT8
    layer_inputs: tuple[PositiveInt, PositiveInt] | None = None  # the per-layer embeddings of a token, and their width
    taps: tuple[NonNegativeInt, ...] = ()  # for DeepStack: layers whose outputs are added after the model's first ones
    token: NonNegativeInt  # stands for an image in the chat template, and for each of its tokens in a prompt
    framing: Tiles | WholeImage | FilledFrame
    resample: int = Field(ge=0, le=5)  # Pillow's number for the filter
    pixel_scale: tuple[float, float, float]  # by channel, a level from 0 to 255 becomes level * scale + offset
    pixel_offset: tuple[float, float, float]

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def patch_values(self) -> int:
        return round_up(3 * self.patch**2, GROUP)

    @property
    def most_tokens(self) -> int:
        """The most tokens that one frame gives."""
        pixels = self.framing.side**2 if isinstance(self.framing, Tiles) else self.framing.most_pixels
        return pixels // self.token_side**2

    @property
    def most_patches(self) -> int:
        return self.most_tokens * self.merge**2

    @property
    def patch_projection(self) -> DenseSpec:
        """The product that embeds a patch. Its residual is the patch's position embedding."""
        return DenseSpec("patches", self.patch_values, self.hidden, residual=True)

    @property
    def _norm(self) -> NormPlace:
        return "rms" if self.swiglu_layers else "rows"

    def window_of(self, layer: int) -> int:
        """Returns the side of a layer's windows, or 0 if it attends to the whole frame."""
        return 0 if layer in self.full_layers else self.window

    def layer_parts(self, index: int) -> tuple[list[DenseSpec], DenseSpec, list[DenseSpec], DenseSpec]:
        """Returns a layer's products: those before attention, the one after it, and the same for its neurons."""

        def marked(spec: DenseSpec) -> DenseSpec:
            return replace(spec, int8_rows=spec.name in self.int8_rows)

        to_heads, out, to_neurons, down = self._plain_parts(index)
        return list(map(marked, to_heads)), marked(out), list(map(marked, to_neurons)), marked(down)

    def _plain_parts(self, index: int) -> tuple[list[DenseSpec], DenseSpec, list[DenseSpec], DenseSpec]:
        name = f"layers.{index}"
        mixed = self.heads * self.head_size
        if not self.gemma_layers:
            to_neurons = partial(DenseSpec, inputs=self.hidden, outputs=self.ffn, norm=self._norm)
            swiglu = [to_neurons(f"{name}.gate", gelu="silu"), to_neurons(f"{name}.up", factor=True)]
            return (
                [DenseSpec(f"{name}.qkv", self.hidden, 3 * mixed, self._norm)],
                DenseSpec(f"{name}.out", mixed, self.hidden, residual=True),
                swiglu if self.swiglu_layers else [to_neurons(f"{name}.up", gelu="tanh")],
                DenseSpec(f"{name}.down", self.ffn, self.hidden, residual=True),
            )
        clipped = partial(DenseSpec, clipped=True)
        gate = clipped(f"{name}.gate", self.hidden, self.ffn, "rms", gelu="tanh")
        return (
            [clipped(f"{name}.{part}", self.hidden, mixed, "rms") for part in ("queries", "keys", "values")],
            clipped(f"{name}.out", mixed, self.hidden, post_norm=True),
            [gate, clipped(f"{name}.up", self.hidden, self.ffn, "rms", factor=True)],
            clipped(f"{name}.down", self.ffn, self.hidden, post_norm=True),
        )

    def layer(self, index: int) -> list[DenseSpec]:
        to_heads, out, to_neurons, down = self.layer_parts(index)
        return [*to_heads, out, *to_neurons, down]

    def connectors(self, outputs: int) -> list[tuple[int, list[DenseSpec]]]:
        """Returns each connector with the layer that it reads. The first gives embeddings, the others DeepStack's."""
        joins = self.merge**2
        wide = joins * self.hidden
        connectors = []
        for index, layer in enumerate((self.layers - 1, *self.taps)):
            name = f"connectors.{index}"
            norm: NormPlace = "joined" if index else self._norm
            if self.gemma_layers:
                pool = DenseSpec(f"{name}.pool", wide, self.hidden, joins=joins)
                connectors.append((layer, [pool, DenseSpec(f"{name}.out", self.hidden, outputs, "rms")]))
            elif self.two_stage_connector:
                up = DenseSpec(f"{name}.up", wide, wide, norm, joins, "erf")
                connectors.append((layer, [up, DenseSpec(f"{name}.out", wide, outputs)]))
            else:
                connectors.append((layer, [DenseSpec(f"{name}.out", wide, outputs, norm, joins)]))
        return connectors

    def layer_projection(self, outputs: int) -> DenseSpec | None:
        """Returns the product from a token's embedding to its per-layer embeddings, if it has any."""
        return DenseSpec(LAYER_INPUTS, outputs, math.prod(self.layer_inputs)) if self.layer_inputs else None

    def products(self, outputs: int) -> list[DenseSpec]:
        layers = [spec for index in range(self.layers) for spec in self.layer(index)]
        return [self.patch_projection, *layers, *self._products_of_tokens(outputs)]

    def multiply_adds(self, tokens: int, outputs: int) -> int:
        """Counts the arithmetic for a frame of so many tokens, with attention's own."""
        patches = tokens * self.merge**2
        joined = self._products_of_tokens(outputs)
        rows = {spec: tokens if spec in joined else patches for spec in self.products(outputs)}
        products = sum(count * spec.inputs * spec.outputs for spec, count in rows.items())
        keys = sum(min(self.window_of(layer) ** 2, patches) or patches for layer in range(self.layers))
        return products + 2 * self.heads * self.head_size * patches * keys

    def tensors(self, outputs: int) -> TensorSpecs:
        """Returns the encoder's weights, for a model whose hidden size is `outputs`."""
        specs = {POSITION_TABLE: floats(2 if self.gemma_layers else self.table_side, self.table_side, self.hidden)}
        specs |= {AXIS_FREQUENCIES: floats(2, self.head_size // 2)} if self.rope else {}
        specs |= {name: spec for product in self.products(outputs) for name, spec in product.tensors().items()}
        if self.gemma_layers:
            specs |= {f"layers.{index}.attention.head_norms": floats(3, self.head_size) for index in range(self.layers)}
        if self.layer_inputs:
            layers, width = self.layer_inputs
            specs |= prefixed(LAYER_INPUTS, {"post_norm": floats(width), "padding": floats(1, layers * width)})
        return prefixed(VISION, specs)

    def _products_of_tokens(self, outputs: int) -> list[DenseSpec]:
        stages = [spec for _, stages in self.connectors(outputs) for spec in stages]
        return stages + list(filter(None, [self.layer_projection(outputs)]))
