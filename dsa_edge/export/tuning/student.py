"""The packed model beside its source: each window's KL and rate, and their gradients, in bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.export.device import half_precision, product_type
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.network import Layer, Network, capped
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.vision.chats import with_rows

_LOGITS = 1 << 27  # held at once
Function = TypeVar("Function", bound=Callable[..., object])


class Scores(NamedTuple):
    kl: Tensor
    rate: Tensor


def as_teacher(source: Network) -> Network:
    """Loads all the source's layers, with its matrices in the type of the products."""
    dtype = product_type(source.head.device)
    layers = []
    for layer in source.layers:
        for linear in layer.linears.values():
            linear.to(dtype)
        layers.append(layer)
    return replace(source, layers=layers, head=source.head.to(dtype))


class Student:
    """The packed model in training. It keeps only each layer's input, and runs the layer again for its gradient.

    It trains with an exact cache and the head's INT8 rows, since the cache's rounding and the scan only add noise.
    """

    def __init__(self, tensors: Tensors, architecture: Architecture, teacher: Network, compiled: bool = False) -> None:
        self.device = teacher.head.device
        self._teacher = teacher
        with torch.device(self.device):
            self.network = PackedNetwork(tensors, architecture.with_options(cache_type="float16"))
            self.parameters = self.network.unfreeze(padded=compiled)
        self.network.head = self.network.head.to(teacher.head.dtype)
        self._layers = _alike(self.network)
        self._source_layers = _alike(teacher)
        self._code_bytes = architecture.code_bytes
        self._compiled = compiled
        self._gated = _fused(_gated, compiled)
        self._plain = _fused(Layer.forward, compiled)
        self._kl = _fused(_kl, compiled)

    def show(self, embeddings: Array) -> None:
        """Makes tokens past the vocabulary stand for these pictures' rows, which are neither gated nor scored."""
        self.network.embedding = with_rows(self.network.embedding, embeddings)
        self._teacher.embedding = with_rows(self._teacher.embedding, embeddings)

    def rates(self, windows: Tensor, thresholds: Tensor) -> Tensor:
        """Returns the rate of each window, gated at its own threshold."""
        return self._forward(windows, thresholds)[1]

    def drop_teacher(self) -> None:
        """Frees the source's memory. Only `rates` and `dense_states` work afterwards."""
        del self._teacher, self._source_layers

    def dense_states(self, windows: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """Returns the outputs of these layers. Without a gate, a matrix takes one product for all its planes."""
        outputs = [self.network.embed(windows)]
        with torch.no_grad(), half_precision(self.device):
            for layer in self._layers:
                outputs.append(self._plain(layer, outputs[-1]))
        return [outputs[1:][index][..., : self.network.architecture.hidden] for index in layers]

    def score(self, windows: Tensor, thresholds: Tensor) -> Scores:
        states, rates = self._forward(windows, thresholds)
        return Scores(self._head(windows, states[-1], None), rates)

    def learn(self, windows: Tensor, thresholds: Tensor, weights: Tensor, prices: Tensor) -> tuple[Scores, Tensor]:
        """Adds the gradient of sum(weights * KL + prices * rate) to the parameters', and returns the thresholds'."""
        thresholds = _leaf(thresholds)
        states, rates = self._forward(windows, thresholds)
        final = states.pop()
        kl = self._head(windows, final, weights)
        gradient = final.grad
        text = self._text(windows)
        rows = windows.shape[1] - 1
        per_byte = (prices / (self._code_bytes * rows))[:, None].repeat(1, rows)
        if text is not None:
            per_byte *= _emphasis(text[:, 1:])
        for layer in reversed(self._layers):
            hidden = states.pop()
            with torch.enable_grad(), half_precision(self.device):
                outputs = self._gated(layer, hidden, thresholds, text)
            torch.autograd.backward(outputs, [cast(Tensor, gradient), per_byte])
            gradient = hidden.grad
        return Scores(kl, rates), cast(Tensor, thresholds.grad)

    def _forward(self, windows: Tensor, thresholds: Tensor) -> tuple[list[Tensor], Tensor]:
        """Runs the layers. Compiled code has gradients on, but keeps no graph, so that both passes can share it."""
        states = [_leaf(self.network.embed(windows))]
        read = []
        text = self._text(windows)
        thresholds = thresholds.detach().requires_grad_(self._compiled)
        with torch.set_grad_enabled(self._compiled), half_precision(self.device):
            for layer in self._layers:
                hidden, weights = self._gated(layer, states[-1], thresholds, text)
                states.append(_leaf(hidden))
                read.append(weights.detach())
        return states, _mean(torch.stack(read).sum(dim=0), None if text is None else text[:, 1:]) / self._code_bytes

    def _text(self, windows: Tensor) -> Tensor | None:
        """Marks the rows that are not an image's, unless the model reads text only."""
        return windows < self.network.architecture.vocabulary if self.network.architecture.vision else None

    def _head(self, windows: Tensor, final: Tensor, weights: Tensor | None) -> Tensor:
        """Computes each window's KL, a few at a time. With `weights`, it leaves the gradient in `final`."""
        with torch.no_grad(), half_precision(self.device):
            truth = self._teacher.embed(windows)
            for layer in self._source_layers:
                truth = self._plain(layer, truth)
            truth = self._teacher.head_inputs(truth)
        fitting = max(1, _LOGITS // (windows.shape[1] * self.network.architecture.vocabulary))
        size = 1 << (fitting.bit_length() - 1)
        kls = []
        gradients = list[Tensor]()
        for some in (slice(start, start + size) for start in range(0, len(windows), size)):
            hidden = _leaf(final[some])
            with torch.enable_grad(), half_precision(self.device):
                ours = self.network.head_inputs(hidden)
                kl = self._kl(
                    ours,
                    self.network.head,
                    truth[some],
                    self._teacher.head,
                    self._text(windows[some]),
                    self.network.architecture.soft_cap,
                )
            if weights is not None:
                gradients += torch.autograd.grad(kl, hidden, weights[some])
            kls.append(kl.detach())
            del kl
        final.grad = torch.cat(gradients) if gradients else None
        return torch.cat(kls)


class _RowGate(Gate):
    def count(self, kept: Tensor) -> Tensor:
        return kept.sum(dim=2, dtype=torch.float32)


def _gated(layer: Layer, hidden: Tensor, thresholds: Tensor, text: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the layer's output, and the bytes of codes that each row from 1 on has read."""
    gate = _RowGate(thresholds[:, None, None] if text is None else thresholds[:, None, None] * text[:, 1:, None])
    return layer.forward(hidden, gate=gate), cast(Tensor, gate.read)


def _kl(
    ours: Tensor, our_head: Tensor, theirs: Tensor, their_head: Tensor, text: Tensor | None, cap: float | None
) -> Tensor:
    truth = capped(functional.linear(theirs, their_head).float(), cap).log_softmax(dim=-1)
    got = capped(functional.linear(ours, our_head).float(), cap).log_softmax(dim=-1)
    return _mean((truth.exp() * (truth - got)).sum(dim=-1), text)


def _emphasis(text: Tensor) -> Tensor:
    """Returns factors that make a mean over all the rows one over the rows of text."""
    return text / text.float().mean(dim=1, keepdim=True).clamp_min(1e-9)


def _mean(values: Tensor, text: Tensor | None) -> Tensor:
    return (values if text is None else values * _emphasis(text)).mean(dim=-1)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _alike(network: Network) -> list[Layer]:
    """Returns the same layers, all numbered 0, so that those with equal sizes share one compiled graph."""
    plain = {"layer": 0, "fine": (), "int8_prefill": ()}
    return [
        Layer(module.replace(module.block.model_copy(update=plain)) for module in layer.blocks)
        for layer in network.layers
    ]


def _fused(function: Function, compiled: bool) -> Function:
    """Compiles a function. Where torch cannot, as without a C compiler, it warns and runs the function as it is."""
    if not compiled:
        return function
    return cast(Function, torch._dynamo.config.patch(suppress_errors=True)(torch.compile(function, dynamic=False)))
