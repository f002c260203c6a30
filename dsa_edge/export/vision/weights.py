"""From a checkpoint's vision encoder to a bundle's tensors: padded with zeros to the kernels' sizes, and in INT8."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.tensors import Tensors, prefixed
from dsa_edge.description.vision import AXIS_FREQUENCIES, POSITION_TABLE, VISION, DenseSpec
from dsa_edge.description.weights import pack_levels
from dsa_edge.export.device import to_numpy
from dsa_edge.export.families.llama import Take
from dsa_edge.export.families.vision import VisionLanguageConfig


def vision_tensors(config: VisionLanguageConfig, take: Take) -> Tensors:
    tensors = Tensors()
    for name, tensor in read_encoder(config, take):
        product, _, key = name.rpartition(".")
        tensors |= prefixed(product, pack_levels(to_numpy(tensor))) if key == "weight" else {name: to_numpy(tensor)}
    return prefixed(VISION, tensors)


def read_encoder(config: VisionLanguageConfig, take: Take) -> Iterator[tuple[str, Tensor]]:
    """Its tensors one at a time, by our names. A product's matrix is still its FP32 `weight`."""
    source = _Source(config, take)
    vision = source.vision
    table = take(f"{source.names('positions')[0]}.weight", (vision.table_side**2, vision.hidden))
    yield POSITION_TABLE, table.view(vision.table_side, vision.table_side, -1)
    if theta := config.encoder_theta():
        quarter = source.head_size // 4  # the first half of the pairs turns by the row, and the second by the column
        each = 1 / theta ** (torch.arange(quarter) / quarter)
        yield AXIS_FREQUENCIES, functional.pad(torch.block_diag(each, each), (0, vision.head_size // 2 - 2 * quarter))
    for spec in vision.products(config.hidden_size):
        yield from prefixed(spec.name, source.padded(spec)).items()


class _Source:
    def __init__(self, config: VisionLanguageConfig, take: Take) -> None:
        vision = config.architecture().vision
        assert vision
        self.vision, self.head_size, self._config, self._take = vision, config.vision_config.head_size, config, take

    def names(self, ours: str) -> list[str]:
        """The checkpoint's modules. It numbers the connectors of the taps from 0, where ours come after the first."""
        known, number = self._config.encoder_names, re.search(r"\d+", ours)
        found = known[ours if ours in known else re.sub(r"\d+", "{}", ours)]
        index = int(number[0]) - ours.startswith("connectors") if number else 0
        return [name.format(index) for name in ([found] if isinstance(found, str) else found)]

    def padded(self, spec: DenseSpec) -> dict[str, Tensor]:
        weight, bias = self._patches() if spec == self.vision.patch_projection else self._product(spec)
        weight = functional.pad(weight, (0, spec.inputs - weight.shape[1], 0, spec.outputs - len(weight)))
        tensors = {"weight": weight, "bias": functional.pad(bias, (0, spec.outputs - len(bias)))}
        for ours, theirs in {"norm": "weight", "norm_bias": "bias"}.items() if spec.norm != "none" else ():
            name, size = self.names(f"{spec.name}.norm")[0], spec.tensors()[f"{spec.name}.norm"].shape
            tensors[ours] = self._take(f"{name}.{theirs}", size)
        return tensors

    def _patches(self) -> tuple[Tensor, Tensor]:
        """Qwen's processor gives an image as two equal frames of a video, so the weights for both are added."""
        [name], hidden, side = self.names("patches"), self.vision.hidden, self.vision.patch
        frames = [count] if (count := getattr(self._config.vision_config, "temporal_patch_size", None)) else []
        weight = self._take(f"{name}.weight", (hidden, 3, *frames, side, side)).view(hidden, 3, -1, side**2).sum(dim=2)
        return weight.transpose(1, 2).flatten(1), self._take(f"{name}.bias", (hidden,))

    def _product(self, spec: DenseSpec) -> tuple[Tensor, Tensor]:
        hidden, ffn, names = self.vision.hidden, self._config.vision_config.intermediate_size, self.names(spec.name)
        kind = spec.name.rpartition(".")[2] if spec.name.startswith("layers") else "connector"
        sizes = {"qkv": (3 * hidden, hidden), "out": (hidden, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
        outputs, inputs = sizes.get(kind, (spec.outputs, spec.inputs))
        weight = torch.cat([self._take(f"{name}.weight", (outputs // len(names), inputs)) for name in names])
        if kind == "connector" and not self.vision.two_stage_connector:
            return weight, torch.zeros(outputs)
        bias = torch.cat([self._take(f"{name}.bias", (outputs // len(names),)) for name in names])
        if kind == "qkv":
            gains = torch.ones(outputs)
            gains[:hidden] = (
                self.vision.head_size / self.head_size
            ) ** 0.5  # attention divides by the padded size's root
            return self._heads_padded(weight.T * gains).T, self._heads_padded(bias * gains)
        return self._heads_padded(weight) if kind == "out" else weight, bias

    def _heads_padded(self, x: Tensor) -> Tensor:
        """Along the last axis. Each half of a head is padded by itself, since RoPE pairs the two."""
        halves = x.unflatten(-1, (-1, self.head_size // 2))
        return functional.pad(halves, (0, (self.vision.head_size - self.head_size) // 2)).flatten(-2)
