"""A bundle's tensors as torch modules and back, so that later stages see the model that will ship, and can train it."""

from collections.abc import Collection
from functools import partial
from typing import Literal, TypeAlias, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description import weights
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.layers import BypassSpec
from dsa_edge.description.tensors import Tensors, prefixed
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.gate import BypassGate
from dsa_edge.export.model.layer import Layer
from dsa_edge.export.model.linear import PackedLinear
from dsa_edge.export.model.network import Network, OnDemand

Trainable: TypeAlias = Literal["scales", "mean", "bias", "saliency", "norm"]


def unpack_table(tensors: Tensors, name: str, tokens: Tensor | slice = slice(None)) -> Tensor:
    """The table's rows for `tokens`, which are all of them by default."""
    at = to_numpy(tokens) if isinstance(tokens, Tensor) else tokens
    return torch.as_tensor(weights.unpack_table(tensors[f"{name}.rows"][at], tensors[f"{name}.row_scales"][at]))


def unpack_layer(tensors: Tensors, shape: Architecture, index: int) -> Layer:
    spec = shape.layer(index)
    norms, post_norms, projections, head_norms, bypass = {}, {}, {}, None, None
    for name, stage in spec.projections.items():
        projections[name] = PackedLinear(tensors, f"{spec.name}.{name}", stage.format)
        if stage.norm:
            norms[name] = torch.tensor(tensors[f"{spec.name}.{name}.norm"])
        if stage.post_norm:
            post_norms[name] = torch.tensor(tensors[f"{spec.name}.{name}.post_norm"])
    if spec.attention.head_norms:
        head_norms = torch.tensor(tensors[f"{spec.name}.{spec.attention.name}.head_norms"])
    for gate in spec.stages:
        if isinstance(gate, BypassSpec):
            bypass = BypassGate(tensors, f"{spec.name}.{gate.name}")
    frequencies = torch.tensor(tensors[spec.attention.frequencies])
    return Layer(shape, frequencies, norms, projections, head_norms, index, bypass, post_norms)


class PackedNetwork(Network):
    """The model that a bundle's tensors hold. `logits` come from the head's INT8 rows alone.

    Layers are unpacked as they are used, until `unfreeze` makes them submodules.
    """

    def __init__(self, tensors: Tensors, shape: Architecture) -> None:
        embedding = unpack_table(tensors, "embedding")
        head = embedding if shape.tied else unpack_table(tensors, shape.head.table)
        layers = OnDemand(shape.layers, partial(unpack_layer, tensors, shape))
        super().__init__(shape, embedding, layers, torch.tensor(tensors[f"{shape.head.name}.norm"]), head)
        self.scan = PackedLinear(tensors, shape.head.name, shape.head.format)  # the head's INT4 copy
        self._stored = tensors

    def head_scores(self, hidden: Tensor) -> Tensor:
        """What the gate of the head's scan compares with its threshold. An ungated head passes any."""
        centred = self.scan.centre(self.head_inputs(hidden))
        return centred.abs() * self.scan.saliency() if self.scan.saliency else torch.full_like(centred, torch.inf)

    def two_stage_logits(self, hidden: Tensor, head_threshold: float = 0.0) -> Tensor:
        """[rows, hidden] to logits as the Head operator gives them: the scan's, but each bucket's best in INT8."""
        centred = self.scan.centre(self.head_inputs(hidden)) * (self.head_scores(hidden) >= head_threshold)
        logits = self.scan.product(centred)[:, : self.shape.vocabulary]
        best = best_of_buckets(logits.detach(), self.shape.head.buckets)
        return logits.scatter_(1, best, self.logits(hidden).gather(1, best))  # no gradient needs the scan's product

    def unfreeze(self, kinds: Collection[Trainable] = get_args(Trainable)) -> dict[Trainable, list[nn.Parameter]]:
        """Makes these parts of every layer's projections trainable, and returns their parameters in order.

        Those of scales and saliencies are the logarithms of gains, and those of means are shifts. Both start at 0.
        The others are the values.
        """
        self.layers = cast(list[Layer], nn.ModuleList(self.layers))
        parameters: dict[Trainable, list[nn.Parameter]] = {kind: [] for kind in kinds}
        for layer in self.layers:
            for name, linear in _packed(layer).items():
                linear.prepare_training()
                for kind, found in parameters.items():
                    if kind != "norm":
                        found.append(linear.unfreeze(kind))
                    elif name in layer.norms:
                        found.append(layer.norms[name].requires_grad_())
        return parameters

    def tensors(self) -> Tensors:
        """The tensors that it was made from, with the projections' as they now are."""
        tensors = dict(self._stored)
        for layer in self.layers:
            for name, linear in _packed(layer).items():
                norm = {"norm": to_numpy(layer.norms[name].clone())} if name in layer.norms else {}
                tensors |= prefixed(f"{layer.spec.name}.{name}", linear.tensors() | norm)
        return tensors


def best_of_buckets(logits: Tensor, buckets: int) -> Tensor:
    """[rows, vocabulary] to the [rows, buckets] tokens that the head scores again."""
    padded = functional.pad(logits, (0, -logits.shape[1] % buckets), value=-torch.inf)
    places = padded.view(len(logits), -1, buckets).max(dim=1).indices
    return places * buckets + torch.arange(buckets, device=logits.device)


def _packed(layer: Layer) -> dict[str, PackedLinear]:
    return {name: cast(PackedLinear, layer.projections[name]) for name in layer.spec.projections}
