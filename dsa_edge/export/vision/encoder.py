"""A bundle's vision encoder in torch, so that calibration and tuning see the embeddings that will ship."""

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.backends.check import pattern_features
from dsa_edge.bundle.manifest import EncodedFrame
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import AXIS_FREQUENCIES, POSITION_TABLE, VISION, DenseSpec
from dsa_edge.description.weights import unpack_levels
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.blocks.attention import rope
from dsa_edge.export.vision.pictures import frame_side
from dsa_edge.ops.frames import PIXELS, PLACES, frame_inputs


class Encoder:
    def __init__(self, weights: dict[str, Tensor], architecture: Architecture) -> None:
        """`weights` are in FP32, as `read_encoder` names them."""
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
        """[tokens, parts, hidden]."""
        vision, inputs = self._vision, frame_inputs(self._vision, frame)
        places, table = torch.tensor(inputs[PLACES]), self._weights[POSITION_TABLE].permute(2, 0, 1)[None]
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
        weight, bias, norm, shift = (
            self._weights.get(f"{spec.name}.{key}") for key in ("weight", "bias", "norm", "norm_bias")
        )
        assert weight is not None
        if norm is not None:
            x = functional.layer_norm(x.view(-1, len(norm)), norm.shape, norm, shift, self._vision.norm_epsilon)
        y = functional.linear(x.view(-1, spec.inputs), weight, bias)
        return y if spec.gelu == "none" else functional.gelu(y, approximate="tanh" if spec.gelu == "tanh" else "none")

    def _attend(self, qkv: Tensor, places: Tensor) -> Tensor:
        queries, keys, values = qkv.view(1, len(qkv), 3, self._vision.heads, -1).permute(2, 0, 3, 1, 4)
        if self._vision.rope:
            angles = places[:, :2] @ self._weights[AXIS_FREQUENCIES]
            queries, keys = rope(queries, angles), rope(keys, angles)
        return functional.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).flatten(1)


def expected_frame(tensors: Tensors, architecture: Architecture) -> EncodedFrame | None:
    if not architecture.vision:
        return None
    encoder, side = Encoder.of_bundle(tensors, architecture), frame_side(architecture.vision)
    features = pattern_features(lambda frame: to_numpy(encoder(frame).flatten(1)), side)
    return EncodedFrame(side=side, features=features.tolist())
