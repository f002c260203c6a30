"""Pruning and INT4, one projection at a time.

Two streams of activations run side by side: the source model's, and the compressed model's. Each
projection is refitted to give the source's outputs from the compressed stream's inputs, and is then
rounded. So it makes up for pruned neurons, and for the rounding of everything before it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle import layout
from dsa_edge.bundle.layout import GROUP, PROJECTIONS, Tensors, prefixed
from dsa_edge.bundle.manifest import Architecture
from dsa_edge.export.gptq import gptq
from dsa_edge.export.network import RESIDUAL, Layer, Linear, Network
from dsa_edge.export.refit import Moments, refit
from dsa_edge.export.sensitivity import Sensitivity, saliency
from dsa_edge.export.unpack import unpack_linear, unpack_table
from dsa_edge.progress import Progress


class _Stream:
    """The residual stream and the last projection's outputs, for each window."""

    def __init__(self, embedded: Tensor) -> None:
        self.hidden = self.outputs = list(embedded.split(1))

    def feed(self, layer: Layer, name: str) -> list[Tensor]:
        inputs = [layer.feed(name, hidden, y) for hidden, y in zip(self.hidden, self.outputs, strict=True)]
        self.outputs = []
        return inputs

    def project(self, name: str, linear: Linear, inputs: list[Tensor]) -> None:
        self.outputs = [linear(x) for x in inputs]
        if name in RESIDUAL:
            self.hidden = [hidden + y for hidden, y in zip(self.hidden, self.outputs, strict=True)]


def compress(
    network: Network, windows: Tensor, scores: list[Sensitivity], neurons: list[Tensor], progress: Progress
) -> tuple[Architecture, Tensors]:
    """Every tensor of a bundle but the router's, and the pruned model's sizes."""
    shape = network.shape.model_copy(update={"ffn": [len(kept) for kept in neurons]})
    tensors = {"rope.frequencies": network.layers[0].frequencies.numpy(), **_table("embedding", network.embedding)}
    source = _Stream(network.embedding[windows])
    compressed = _Stream(unpack_table(tensors, "embedding")[windows])
    label = "Quantizing to INT4" if shape == network.shape else "Pruning and quantizing to INT4"
    for index in progress.track(range(shape.layers), label):
        packed = _compress_layer(network.layers[index], scores[index], neurons[index], source, compressed)
        tensors |= prefixed(f"layers.{index}", packed)
    if not shape.tied:
        tensors |= _table("head", network.head)
    for _ in progress.track(range(1), "Quantizing the head"):
        inputs = [network.head_inputs(hidden) for hidden in compressed.hidden]
        tensors |= prefixed("head", _head_scan(unpack_table(tensors, "embedding" if shape.tied else "head"), inputs))
    return shape, {**tensors, "head.norm": network.norm.numpy()}


def _compress_layer(layer: Layer, score: Sensitivity, kept: Tensor, source: _Stream, compressed: _Stream) -> Tensors:
    tensors: Tensors = {f"{name}.norm": norm.numpy() for name, norm in layer.norms.items()}
    kept_rows = torch.stack([2 * kept, 2 * kept + 1], dim=1).flatten()
    for name in PROJECTIONS:
        weight, gradients = layer.projections[name].weight, score.inputs[name]
        source.project(name, layer.projections[name], source.feed(layer, name))
        inputs, targets = compressed.feed(layer, name), source.outputs
        if name in RESIDUAL:
            targets = [wanted - held for wanted, held in zip(source.hidden, compressed.hidden, strict=True)]
        if name == "gate_up" and len(kept_rows) < len(weight):
            weight, targets = weight[kept_rows], [y[..., kept_rows] for y in targets]
        if name == "down":
            weight, gradients = weight[:, kept], gradients[kept]
        moments = Moments.of(inputs)
        weight, bias = refit(weight, moments, inputs, targets)
        packed = _quantize(weight, moments, bias)
        tensors |= prefixed(name, {**packed, "saliency": saliency(weight, gradients).numpy()})
        compressed.project(name, unpack_linear(tensors, name), inputs)
    return tensors


def _head_scan(weight: Tensor, inputs: list[Tensor]) -> Tensors:
    """The INT4 copy of the head, padded with zero rows to whole groups."""
    weight = functional.pad(weight, (0, 0, 0, -len(weight) % GROUP))
    moments = Moments.of(inputs)
    return _quantize(weight, moments, weight @ moments.input_mean)


def _quantize(weight: Tensor, moments: Moments, bias: Tensor) -> Tensors:
    codes, scales = gptq(weight, moments.damped)
    return {
        "codes": layout.pack_codes(codes.numpy()),
        "scales": scales.numpy(),
        "mean": moments.input_mean.numpy(),
        "bias": bias.numpy(),
    }


def _table(name: str, matrix: Tensor) -> Tensors:
    rows, scales = layout.pack_table(matrix.numpy())
    return prefixed(name, {"rows": rows, "row_scales": scales})
