"""The vision encoder: from a checkpoint to a bundle's padded INT8 tensors, and in torch as it will ship."""

import math
import re
from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.backends.check import pattern_features
from dsa_edge.bundle.manifest import EncodedFrame
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, prefixed
from dsa_edge.description.vision import AXIS_FREQUENCIES, POSITION_TABLE, VISION, DenseSpec, Tiles, Vision
from dsa_edge.description.weights import pack_levels, unpack_levels
from dsa_edge.export.device import to_numpy
from dsa_edge.export.families.gemma4 import Gemma4Config
from dsa_edge.export.families.llama import Take
from dsa_edge.export.families.vision import VisionLanguageConfig
from dsa_edge.export.model.block import rms_norm
from dsa_edge.export.model.blocks.attention import rope
from dsa_edge.export.model.layer_table import PackedTable
from dsa_edge.export.vision.gemma import GemmaSource
from dsa_edge.ops.frames import PIXELS, PLACES, cut_patches

_TOKENS_ACROSS = 8  # of a frame, where the model leaves that open


def frame_tokens(vision: Vision) -> int:
    across = math.isqrt(vision.most_tokens)
    return (across if isinstance(vision.framing, Tiles) else min(across, _TOKENS_ACROSS)) ** 2


def frame_side(vision: Vision) -> int:
    return math.isqrt(frame_tokens(vision)) * vision.token_side


def vision_tensors(config: VisionLanguageConfig, take: Take) -> Tensors:
    tensors = Tensors()
    for name, tensor in read_encoder(config, take):
        product, _, key = name.rpartition(".")
        tensors |= prefixed(product, pack_levels(to_numpy(tensor))) if key == "weight" else {name: to_numpy(tensor)}
    return prefixed(VISION, tensors)


def read_encoder(config: VisionLanguageConfig, take: Take) -> Iterator[tuple[str, Tensor]]:
    """Yields the encoder's tensors by our names. A product's matrix is still its FP32 `weight`."""
    vision = config.architecture().vision
    assert vision
    if theta := config.encoder_theta():
        quarter = config.vision_config.head_size // 4  # half of the pairs turn by the row, and then half by the column
        each = 1 / theta ** (torch.arange(quarter) / quarter)
        yield AXIS_FREQUENCIES, functional.pad(torch.block_diag(each, each), (0, vision.head_size // 2 - 2 * quarter))
    source = GemmaSource(config, vision, take) if isinstance(config, Gemma4Config) else _Source(config, vision, take)
    yield from source.tensors()


class _Source:
    def __init__(self, config: VisionLanguageConfig, vision: Vision, take: Take) -> None:
        self.vision = vision
        self.head_size = config.vision_config.head_size
        self._config = config
        self._take = take

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        vision = self.vision
        table = torch.zeros(vision.table_side**2, vision.hidden)
        if "positions" in self._config.encoder_names:
            table = self._take(f"{self.names('positions')[0]}.weight", (len(table), vision.hidden))
        yield POSITION_TABLE, table.view(vision.table_side, vision.table_side, -1)
        for spec in vision.products(self._config.hidden_size):
            yield from prefixed(spec.name, self.padded(spec)).items()

    def names(self, ours: str) -> list[str]:
        """Returns the checkpoint's modules. It numbers DeepStack's connectors from 0, where ours start at 1."""
        known = self._config.encoder_names
        number = re.search(r"\d+", ours)
        found = known[ours if ours in known else re.sub(r"\d+", "{}", ours)]
        index = int(number[0]) - ours.startswith("connectors") if number else 0
        return [name.format(index) for name in ([found] if isinstance(found, str) else found)]

    def padded(self, spec: DenseSpec) -> dict[str, Tensor]:
        weight, bias = self._patches() if spec == self.vision.patch_projection else self._product(spec)
        weight = functional.pad(weight, (0, spec.inputs - weight.shape[1], 0, spec.outputs - len(weight)))
        tensors = {"weight": weight, "bias": functional.pad(bias, (0, spec.outputs - len(bias)))}
        for ours, theirs in ("norm", "weight"), ("norm_bias", "bias"):
            if stored := spec.tensors().get(f"{spec.name}.{ours}"):
                name = self.names(f"{spec.name}.norm")[0]
                tensors[ours] = self._take(f"{name}.{theirs}", stored.shape)
        return tensors

    def _patches(self) -> tuple[Tensor, Tensor]:
        """Reads the patch embedding. Qwen's processor gives an image as two equal frames, whose weights are added."""
        [name] = self.names("patches")
        hidden = self.vision.hidden
        side = self.vision.patch
        count = getattr(self._config.vision_config, "temporal_patch_size", None)
        frames = [count] if count else []
        weight = self._take(f"{name}.weight", (hidden, 3, *frames, side, side)).view(hidden, 3, -1, side**2).sum(dim=2)
        bias = torch.zeros(hidden) if self.vision.swiglu_layers else self._take(f"{name}.bias", (hidden,))
        return weight.transpose(1, 2).flatten(1), bias

    def _product(self, spec: DenseSpec) -> tuple[Tensor, Tensor]:
        hidden = self.vision.hidden
        ffn = self._config.vision_config.intermediate_size
        names = self.names(spec.name)
        kind = spec.name.rpartition(".")[2] if spec.name.startswith("layers") else "connector"
        sizes = {"qkv": (3 * hidden, hidden), "out": (hidden, hidden), "down": (hidden, ffn)}
        sizes |= dict.fromkeys(("gate", "up"), (ffn, hidden))
        outputs, inputs = sizes.get(kind, (spec.outputs, spec.inputs))
        weight = torch.cat([self._take(f"{name}.weight", (outputs // len(names), inputs)) for name in names])
        if kind == "connector" and not self.vision.two_stage_connector:
            return weight, torch.zeros(outputs)
        bias = torch.cat([self._take(f"{name}.bias", (outputs // len(names),)) for name in names])
        if kind == "qkv":
            gains = torch.ones(outputs)
            gains[:hidden] = (self.vision.head_size / self.head_size) ** 0.5  # attention scales by the padded size
            return self._heads_padded(weight.T * gains).T, self._heads_padded(bias * gains)
        return self._heads_padded(weight) if kind == "out" else weight, bias

    def _heads_padded(self, x: Tensor) -> Tensor:
        """Pads the heads along the last axis, each half by itself, since RoPE pairs the two."""
        halves = x.unflatten(-1, (-1, self.head_size // 2))
        return functional.pad(halves, (0, (self.vision.head_size - self.head_size) // 2)).flatten(-2)


class Encoder:
    def __init__(self, weights: dict[str, Tensor], architecture: Architecture) -> None:
        assert architecture.vision
        # Sees a product's name, inputs and matrix, and returns the inputs to use in their place.
        self.hook: Callable[[str, Tensor, Tensor], Tensor] | None = None
        self._weights = weights
        self._vision = architecture.vision
        self._connectors = architecture.vision.connectors(architecture.hidden)

    @classmethod
    def of_bundle(cls, tensors: Tensors, architecture: Architecture) -> "Encoder":
        assert architecture.vision
        own = {name.removeprefix(f"{VISION}."): tensors[name] for name in architecture.vision_tensors()}
        for spec in architecture.vision.products(architecture.hidden):
            own[f"{spec.name}.weight"] = unpack_levels(own.pop(f"{spec.name}.levels"), own.pop(f"{spec.name}.units"))
        return cls({name: torch.tensor(array) for name, array in own.items()}, architecture)

    def __call__(self, frame: Array) -> Tensor:
        """Encodes a frame as [tokens, parts, hidden]."""
        vision = self._vision
        inputs = cut_patches(self._vision, frame).as_inputs(self._vision)
        places = torch.tensor(inputs[PLACES])
        hidden = self._product(vision.patch_projection, torch.tensor(inputs[PIXELS])) + self._positions(places)
        parts: dict[int, Tensor] = {}
        for index in range(vision.layers):
            to_heads, out, to_neurons, down = vision.layer_parts(index)
            qkv = torch.cat([self._product(spec, hidden) for spec in to_heads], dim=1)
            hidden = hidden + self._product(out, self._attend(index, qkv, places))
            hidden = hidden + self._product(
                down, reduce(torch.mul, (self._product(spec, hidden) for spec in to_neurons))
            )
            for part, (layer, stages) in enumerate(self._connectors):
                for spec in stages if layer == index else ():
                    parts[part] = self._product(spec, parts.get(part, hidden))
        return torch.stack([parts[part] for part in sorted(parts)], dim=1)

    def _positions(self, places: Tensor) -> Tensor:
        table = self._weights[POSITION_TABLE]
        if self._vision.gemma_layers:
            return table[0, places[:, 0].long()] + table[1, places[:, 1].long()]
        in_table = places[None, None, :, [3, 2]] * 2 / max(self._vision.table_side - 1, 1) - 1
        return functional.grid_sample(
            table.permute(2, 0, 1)[None], in_table, padding_mode="border", align_corners=True
        )[0, :, 0].T

    def _product(self, spec: DenseSpec, x: Tensor) -> Tensor:
        def own(name: str) -> Tensor:
            return self._weights[f"{spec.name}.{name}"]

        epsilon = self._vision.norm_epsilon
        if spec.norm == "rms":
            x = rms_norm(x, own("norm"), epsilon)
        elif spec.norm != "none":
            x = functional.layer_norm(
                x.view(-1, len(own("norm"))), own("norm").shape, own("norm"), own("norm_bias"), epsilon
            )
        if spec.clipped:
            x = x.clamp(*own("ranges")[:2])
        x = x.view(-1, spec.inputs)
        y = functional.linear(self.hook(spec.name, x, own("weight")) if self.hook else x, own("weight"), own("bias"))
        if spec.clipped:
            y = y.clamp(*own("ranges")[2:])
        if spec.gelu == "silu":
            y = functional.silu(y)
        elif spec.gelu != "none":
            y = functional.gelu(y, approximate="tanh" if spec.gelu == "tanh" else "none")
        return rms_norm(y, own("post_norm"), epsilon) if spec.post_norm else y

    def _attend(self, layer: int, qkv: Tensor, places: Tensor) -> Tensor:
        heads = qkv.view(1, len(qkv), 3, self._vision.heads, -1)
        if self._vision.gemma_layers:
            heads = rms_norm(
                heads, self._weights[f"layers.{layer}.attention.head_norms"][:, None], self._vision.norm_epsilon
            )
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        if self._vision.rope:
            angles = places[:, :2] @ self._weights[AXIS_FREQUENCIES]
            queries = rope(queries, angles)
            keys = rope(keys, angles)
        mask = None
        if side := self._vision.window_of(layer):
            windows = places[:, :2] // side
            mask = (windows[:, None] == windows).all(dim=-1)
        return functional.scaled_dot_product_attention(queries, keys, values, mask)[0].transpose(0, 1).flatten(1)


def expected_frame(tensors: Tensors, architecture: Architecture) -> EncodedFrame | None:
    if not architecture.vision:
        return None
    encoder = Encoder.of_bundle(tensors, architecture)
    side = frame_side(architecture.vision)

    def encode(frame: Array) -> Array:
        rows = encoder(frame).flatten(1)
        if architecture.layer_width:
            rows = torch.cat([rows, PackedTable(tensors, architecture).of_image(rows)], dim=1)
        return to_numpy(rows)

    features = pattern_features(encode, side)
    return EncodedFrame(side=side, features=features.tolist())
