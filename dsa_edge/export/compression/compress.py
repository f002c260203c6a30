"""Pruning and INT4, one projection at a time.

Two streams of activations run side by side: the source model's, and the compressed model's. Each
projection is refitted to give the source's outputs from the compressed stream's inputs, and is then
rounded. So it makes up for pruned neurons, and for the rounding of everything before it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.layers import HeadSpec, LayerSpec, ProjectionSpec
from dsa_edge.description.tensors import Tensors, ceil_div, prefixed, round_up
from dsa_edge.description.weights import GROUP, WeightFormat, pack_codes, pack_table
from dsa_edge.export.compression.gptq import gptq
from dsa_edge.export.compression.recover import distil_ffn
from dsa_edge.export.compression.refit import Moments, refit
from dsa_edge.export.compression.sensitivity import saliency
from dsa_edge.export.device import to_numpy
from dsa_edge.export.journal import Journal
from dsa_edge.export.model.layer import ACTIVATIONS, Layer, ffn_block
from dsa_edge.export.model.linear import Linear, PackedLinear
from dsa_edge.export.model.network import Network, is_large
from dsa_edge.export.model.packed import unpack_layer, unpack_table
from dsa_edge.progress import Progress

TABLE_PIECE = 1 << 25  # weights


class _Stream:
    """A run of the model that pauses after each projection: the residual stream and that product, for each window."""

    def __init__(self, embedded: Tensor, pictured: Sequence[Tensor] = ()) -> None:
        self.hidden = self.outputs = [*embedded.split(1), *pictured]
        self.texts = len(embedded)

    def feed(self, layer: Layer, name: str) -> list[Tensor]:
        inputs = [layer.feed(name, hidden, y) for hidden, y in zip(self.hidden, self.outputs, strict=True)]
        self.outputs = []
        return inputs

    def project(self, layer: Layer, name: str, linear: Linear, inputs: list[Tensor]) -> None:
        self.outputs = [linear(x) for x in inputs]
        self.hidden = [layer.join(name, hidden, y) for hidden, y in zip(self.hidden, self.outputs, strict=True)]

    def advance(self, layer: Layer, *names: str) -> None:
        for name in names:
            self.project(layer, name, layer.projections[name], self.feed(layer, name))


def compress(
    network: Network,
    windows: Tensor,
    scores: Tensors,
    neurons: list[Tensor],
    recovery_steps: int,
    journal: Journal,
    progress: Progress,
    form: WeightFormat,
    pictured: Sequence[Tensor] = (),
) -> tuple[Architecture, Tensors]:
    """The description of the compressed model, and its tensors but for the router's and the vision encoder's.

    `pictured` are further windows, which have images, as [1, rows, hidden] embeddings.
    """
    shape = network.shape.model_copy(update={"ffn": [len(kept) for kept in neurons], "weight_format": form})
    tensors, head = _table("embedding", network.embedding), shape.head
    source = _Stream(network.embedding[windows], pictured)
    compressed = _Stream(unpack_table(tensors, "embedding", windows), pictured)
    label = "Quantizing to INT4" if shape.ffn == network.shape.ffn else "Pruning and quantizing to INT4"
    for index in progress.track(range(shape.layers), label):
        layer, spec = network.layers[index], shape.layer(index)
        tensors[spec.attention.frequencies] = to_numpy(layer.frequencies)
        if done := journal.recall(spec.name):
            tensors |= done
            source.advance(layer, *spec.projections)
            compressed.advance(unpack_layer(tensors, shape, index), *spec.projections)
        else:
            gradients = {name: torch.tensor(scores[f"{index}.{name}"]) for name in spec.projections}
            packed = _LayerWork(layer, spec, gradients, source, compressed).run(neurons[index], recovery_steps)
            tensors |= journal.keep(spec.name, prefixed(spec.name, packed))
    if not shape.tied:
        tensors |= _table(head.table, network.head)
    for _ in progress.track(range(1), "Quantizing the head"):
        moments = Moments.of([network.head_inputs(hidden) for hidden in compressed.hidden[: compressed.texts]])
        runs = _token_runs(head.vocabulary, head.hidden) if is_large(network.shape) else [slice(None)]
        tensors |= prefixed(head.name, _quantize_scan(tensors, head, moments, runs))
    return shape, {**tensors, f"{head.name}.norm": to_numpy(network.norm)}


class _LayerWork:
    """Takes both streams through one layer of the source, and on the way packs it as `spec` describes."""

    def __init__(
        self, layer: Layer, spec: LayerSpec, gradients: dict[str, Tensor], source: _Stream, compressed: _Stream
    ) -> None:
        self._layer, self._spec, self._gradients = layer, spec, gradients
        self._source, self._compressed = source, compressed
        self._tensors: Tensors = {f"{name}.norm": to_numpy(norm) for name, norm in layer.norms.items()}
        self._tensors |= {f"{name}.post_norm": to_numpy(norm) for name, norm in layer.post_norms.items()}
        if layer.head_norms is not None:
            self._tensors[f"{spec.attention.name}.head_norms"] = to_numpy(layer.head_norms)

    def run(self, kept: Tensor, recovery_steps: int) -> Tensors:
        up, down = ffn_block(self._spec)
        for stage in self._spec.projections.values():
            if stage == up:
                self._ffn(up, down, kept, recovery_steps)
            elif stage != down:
                self._source.advance(self._layer, stage.name)
                self._round(stage, *self._fit(stage, self._layer.projections[stage.name].weight, self._targets(stage)))
        return self._tensors

    def _ffn(self, up: ProjectionSpec, down: ProjectionSpec, kept: Tensor, recovery_steps: int) -> None:
        """These two go together, since pruning takes a neuron's rows from one and its column from the other."""
        layer, source = self._layer, self._source
        up_weight, down_weight = layer.projections[up.name].weight, layer.projections[down.name].weight
        source.advance(layer, up.name)
        targets, pruned = source.outputs, len(kept) < down_weight.shape[1]
        if pruned:
            each = up.outputs // down.inputs
            rows = (each * kept[:, None] + torch.arange(each)).flatten()
            up_weight, targets = up_weight[rows], [y[..., rows] for y in targets]
            down_weight, self._gradients[down.name] = down_weight[:, kept], self._gradients[down.name][kept]
        first, moments, inputs = self._fit(up, up_weight, targets)
        del targets
        source.advance(layer, down.name)
        if pruned and recovery_steps:
            activation, held = ACTIVATIONS[up.activation], self._compressed.hidden
            neurons = [activation(first(x)) for x in inputs]
            second = refit(down_weight, Moments.of(neurons, source.texts), neurons, self._targets(down))
            join = partial(layer.join, down.name)
            first, second = distil_ffn(first, second, inputs, held, source.hidden, recovery_steps, activation, join)
            down_weight = second.weight
        self._round(up, first, moments, inputs)
        self._round(down, *self._fit(down, down_weight, self._targets(down)))

    def _targets(self, stage: ProjectionSpec) -> list[Tensor]:
        """A projection that joins the residual stream is also to mend the error already in it.

        Behind a norm of its own it cannot, since what it adds is then not linear in its weights.
        """
        if not stage.residual or stage.post_norm:
            return self._source.outputs
        return [wanted - held for wanted, held in zip(self._source.hidden, self._compressed.hidden, strict=True)]

    def _fit(
        self, stage: ProjectionSpec, weight: Tensor, targets: list[Tensor]
    ) -> tuple[Linear, Moments, list[Tensor]]:
        inputs = self._compressed.feed(self._layer, stage.name)
        moments = Moments.of(inputs, self._source.texts)
        return refit(weight, moments, inputs, targets), moments, inputs

    def _round(self, stage: ProjectionSpec, linear: Linear, moments: Moments, inputs: list[Tensor]) -> None:
        name, packed = stage.name, quantize_linear(linear, moments, stage.format)
        packed["saliency"] = to_numpy(saliency(linear.weight, self._gradients[name]))
        self._tensors |= prefixed(name, packed)
        self._compressed.project(self._layer, name, PackedLinear(self._tensors, name, stage.format), inputs)


def quantize_linear(linear: Linear, moments: Moments, form: WeightFormat) -> Tensors:
    codes, scales = gptq(linear.weight, moments.damped, form)
    return {
        "codes": pack_codes(to_numpy(codes)),
        **form.pack_scales(to_numpy(scales)),
        "mean": to_numpy(moments.input_mean),
        "bias": to_numpy(linear(moments.input_mean)),
    }


def _quantize_scan(tensors: Tensors, head: HeadSpec, moments: Moments, runs: list[slice]) -> Tensors:
    """GPTQ rounds each output by itself, so the runs of tokens join to what the whole would give."""
    pieces = []
    for tokens in runs:
        rows = unpack_table(tensors, head.table, tokens)
        rows = functional.pad(rows, (0, 0, 0, -len(rows) % GROUP))
        pieces.append(quantize_linear(Linear(rows), moments, head.format))
    joined = {name: np.concatenate([piece[name] for piece in pieces], axis=-1) for name in pieces[0]}
    return joined | {"mean": pieces[0]["mean"]}


def _table(name: str, matrix: Tensor) -> Tensors:
    pieces = [pack_table(to_numpy(matrix[tokens])) for tokens in _token_runs(*matrix.shape)]
    rows, scales = map(np.concatenate, zip(*pieces, strict=True))
    return prefixed(name, {"rows": rows, "row_scales": scales})


def _token_runs(vocabulary: int, hidden: int) -> list[slice]:
    """A large table is worked on in pieces, since each step makes a copy of what it is given."""
    size = round_up(ceil_div(TABLE_PIECE, hidden), GROUP)
    return [slice(start, start + size) for start in range(0, vocabulary, size)]
