"""The vision encoder: from a checkpoint to a bundle's padded INT8 tensors, and in torch as it will ship."""

import math
import re
from collections.abc import Iterator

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
from dsa_edge.export.families.llama import Take
from dsa_edge.export.families.vision import VisionLanguageConfig
from dsa_edge.export.model.blocks.attention import rope
from dsa_edge.ops.frames import PIXELS, PLACES, frame_inputs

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
    source = _Source(config, take)
    vision = source.vision
    table = take(f"{source.names('positions')[0]}.weight", (vision.table_side**2, vision.hidden))
    yield POSITION_TABLE, table.view(vision.table_side, vision.table_side, -1)
    if theta := config.encoder_theta():
        quarter = source.head_size // 4  # the first half of the pairs rotates by the row, and the second by the column
        each = 1 / theta ** (torch.arange(quarter) / quarter)
        yield AXIS_FREQUENCIES, functional.pad(torch.block_diag(each, each), (0, vision.head_size // 2 - 2 * quarter))
    for spec in vision.products(config.hidden_size):
        yield from prefixed(spec.name, source.padded(spec)).items()


class _Source:
    def __init__(self, config: VisionLanguageConfig, take: Take) -> None:
        vision = config.architecture().vision
        assert vision
        self.vision = vision
        self.head_size = config.vision_config.head_size
        self._config = config
        self._take = take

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
        for ours, theirs in {"norm": "weight", "norm_bias": "bias"}.items() if spec.norm != "none" else ():
            name = self.names(f"{spec.name}.norm")[0]
            size = spec.tensors()[f"{spec.name}.norm"].shape
            tensors[ours] = self._take(f"{name}.{theirs}", size)
        return tensors

    def _patches(self) -> tuple[Tensor, Tensor]:
        """Reads the patch embedding. Qwen's processor gives an image as two equal frames, whose weights are added."""
        [name] = self.names("patches")
        hidden = self.vision.hidden
        side = self.vision.patch
        count = getattr(self._config.vision_config, "temporal_patch_size", None)
        frames = [count] if count else []
        weight = self._take(f"{name}.weight", (hidden, 3, *frames, side, side)).view(hidden, 3, -1, side**2).sum(dim=2)
        return weight.transpose(1, 2).flatten(1), self._take(f"{name}.bias", (hidden,))

    def _product(self, spec: DenseSpec) -> tuple[Tensor, Tensor]:
        hidden = self.vision.hidden
        ffn = self._config.vision_config.intermediate_size
        names = self.names(spec.name)
        kind = spec.name.rpartition(".")[2] if spec.name.startswith("layers") else "connector"
        sizes = {"qkv": (3 * hidden, hidden), "out": (hidden, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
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
        inputs = frame_inputs(self._vision, frame)
        places = torch.tensor(inputs[PLACES])
        table = self._weights[POSITION_TABLE].permute(2, 0, 1)[None]
        in_table = places[None, None, :, [3, 2]] * 2 / max(vision.table_side - 1, 1) - 1
        positions = functional.grid_sample(table, in_table, padding_mode="border", align_corners=True)[0, :, 0].T
        hidden = self._product(vision.patch_projection, torch.tensor(inputs[PIXELS])) + positions
        parts: dict[int, Tensor] = {}
        for index in range(vision.layers):
            qkv, out, up, down = vision.layer(index)
            hidden = hidden + self._product(out, self._attend(self._product(qkv, hidden), places))
            hidden = hidden + self._product(down, self._product(up, hidden))
            for part, (layer, stages) in enumerate(self._connectors):
                for spec in stages if layer == index else ():
                    parts[part] = self._product(spec, parts.get(part, hidden))
        return torch.stack([parts[part] for part in sorted(parts)], dim=1)

    def _product(self, spec: DenseSpec, x: Tensor) -> Tensor:
        norm = self._weights.get(f"{spec.name}.norm")
        if norm is not None:
            shift = self._weights[f"{spec.name}.norm_bias"]
            x = functional.layer_norm(x.view(-1, len(norm)), norm.shape, norm, shift, self._vision.norm_epsilon)
        y = functional.linear(
            x.view(-1, spec.inputs), self._weights[f"{spec.name}.weight"], self._weights[f"{spec.name}.bias"]
        )
        if spec.gelu == "none":
            return y
        return functional.gelu(y, approximate="tanh" if spec.gelu == "tanh" else "none")

    def _attend(self, qkv: Tensor, places: Tensor) -> Tensor:
        queries, keys, values = qkv.view(1, len(qkv), 3, self._vision.heads, -1).permute(2, 0, 3, 1, 4)
        if self._vision.rope:
            angles = places[:, :2] @ self._weights[AXIS_FREQUENCIES]
            queries = rope(queries, angles)
            keys = rope(keys, angles)
        return functional.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).flatten(1)


def expected_frame(tensors: Tensors, architecture: Architecture) -> EncodedFrame | None:
    if not architecture.vision:
        return None
    encoder = Encoder.of_bundle(tensors, architecture)
    side = frame_side(architecture.vision)
    features = pattern_features(lambda frame: to_numpy(encoder(frame).flatten(1)), side)
    return EncodedFrame(side=side, features=features.tolist())
