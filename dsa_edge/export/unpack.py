"""Packed tensors back as torch modules, so that later stages see the model that will ship."""

import torch
from torch import Tensor

from dsa_edge.bundle import layout
from dsa_edge.bundle.layout import PROJECTIONS, Tensors
from dsa_edge.bundle.manifest import Architecture
from dsa_edge.export.network import Layer, Linear


def unpack_table(tensors: Tensors, name: str) -> Tensor:
    return torch.from_numpy(layout.unpack_table(tensors[f"{name}.rows"], tensors[f"{name}.row_scales"]))


def unpack_linear(tensors: Tensors, name: str) -> Linear:
    weight = torch.from_numpy(layout.dequantize(tensors[f"{name}.codes"], tensors[f"{name}.scales"])).T
    return Linear(weight, torch.tensor(tensors[f"{name}.mean"]), torch.tensor(tensors[f"{name}.bias"]))


def unpack_layer(tensors: Tensors, shape: Architecture, index: int) -> Layer:
    return Layer(
        shape,
        torch.tensor(tensors["rope.frequencies"]),
        {name: torch.tensor(tensors[f"layers.{index}.{name}.norm"]) for name in ("qkv", "gate_up")},
        {name: unpack_linear(tensors, f"layers.{index}.{name}") for name in PROJECTIONS},
    )
