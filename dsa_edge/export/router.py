"""Distilling the attention router: low-rank queries and keys that imitate the frozen model's attention."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle.layout import RANK, Tensors, prefixed
from dsa_edge.bundle.manifest import Architecture, RouterReport
from dsa_edge.export.network import Layer
from dsa_edge.export.recipe import RouterSettings
from dsa_edge.export.unpack import unpack_layer, unpack_table
from dsa_edge.progress import Progress

_QUERIES = 64  # in one step
_SAMPLES = 8  # draws for the statistics; half as many more give the reported KL
_LEARNING_RATE = 0.04  # of the weights' spread
_MASKED = -1e4


@dataclass(frozen=True)
class _Draw:
    queries: Tensor  # [kv_heads, group, queries, head_size], rotated and scaled
    keys: Tensor  # [kv_heads, length, head_size], rotated
    mask: Tensor  # [queries, length]: 0, or _MASKED for a key after the query

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (queries.flatten(1, 2) @ keys.mT).view(*queries.shape[:3], -1) + self.mask

    def kl(self, scores: Tensor) -> Tensor:
        """From the true attention to the softmax of these scores."""
        truth = self.scores(self.queries, self.keys).log_softmax(dim=-1)
        return (truth.exp() * (truth - scores.log_softmax(dim=-1))).sum(dim=-1).mean()

    def kl_gradient(self, scores: Tensor) -> Tensor:
        """The gradient of the rows' summed KL, which is much cheaper than the KL."""
        gradient = scores.softmax(dim=-1).sub_(self.scores(self.queries, self.keys).softmax(dim=-1))
        return functional.hardshrink(gradient, 1e-12)  # subnormals would slow the products that follow


class _Teacher:
    """One layer's queries and keys, replayed at any position that the model can meet."""

    def __init__(self, layer: Layer, hidden: Tensor, random: torch.Generator) -> None:
        queries, keys, _ = layer.split_heads(layer.projections["qkv"](layer.feed("qkv", hidden, hidden)))
        self._queries = queries[0].unflatten(0, (layer.shape.kv_heads, -1)) * layer.shape.head_size**-0.5
        self._keys, self._layer, self._random = keys[0].contiguous(), layer, random

    def draw(self) -> _Draw:
        """The text moves to a random place and splits at a random point. The sink stays at position 0."""
        length = self._keys.shape[1]
        slack = self._layer.shape.max_context - length
        near, far = torch.randint(slack + 1, (2,), generator=self._random).sort().values
        index = torch.arange(length)
        positions = index + torch.where(index < torch.randint(length, (), generator=self._random), near, far)
        positions[0] = 0
        rows = torch.randint(length // 4, length, (_QUERIES,), generator=self._random)
        return _Draw(
            self._layer.rotate(self._queries[:, :, rows], positions[rows]),
            self._layer.rotate(self._keys, positions),
            torch.where(index > rows[:, None], _MASKED, 0.0),
        )


def distil_router(
    tensors: Tensors,
    shape: Architecture,
    windows: Tensor,
    settings: RouterSettings,
    random: torch.Generator,
    progress: Progress,
) -> tuple[Tensors, RouterReport]:
    text = _with_repeats(windows.flatten(), min(settings.length, shape.max_context), random)
    hidden = unpack_table(tensors, "embedding")[text][None]
    router: Tensors = {}
    kls = torch.zeros(2)
    for index in progress.track(range(shape.layers), "Distilling the router"):
        layer = unpack_layer(tensors, shape, index)
        weights, layer_kls = _distil_layer(_Teacher(layer, hidden, random), settings.steps)
        router |= prefixed(f"layers.{index}.router", weights)
        kls += layer_kls / shape.layers
        hidden = layer(hidden)
    parameters = sum(tensor.size for tensor in router.values())
    return router, RouterReport(parameters=parameters, initial_kl=float(kls[0]), distilled_kl=float(kls[1]))


def _with_repeats(tokens: Tensor, length: int, random: torch.Generator) -> Tensor:
    """Text in which a quarter of the spans repeat earlier ones, so that the heads that copy have work."""
    text = tokens.repeat(-(-length // len(tokens)))[:length].clone()
    span = max(length // 64, 1)
    for start in range(4 * span, length - span + 1, 4 * span):
        origin = int(torch.randint(1, start - span, (), generator=random))
        text[start : start + span] = text[origin : origin + span]
    return text


def _distil_layer(teacher: _Teacher, steps: int) -> tuple[Tensors, Tensor]:
    """The frozen weights, and the KL before and after."""
    draws = [teacher.draw() for _ in range(_SAMPLES)]
    keys = torch.cat([draw.keys for draw in draws], dim=1)
    centre = keys.mean(dim=1, keepdim=True)  # a softmax ignores what all keys share
    query_root, query_whitener = _roots(torch.cat([draw.queries for draw in draws], dim=2))
    key_root, key_whitener = _roots(keys - centre)

    # Between whitened queries and keys, the scores are the matrix `product`. Its best rank-16
    # approximation is the starting point, and whitened axes suit Adam's equal steps.
    product = query_root @ key_root[:, None]
    _, strength, axes = torch.linalg.svd(product.flatten(1, 2), full_matrices=False)
    basis, balance = axes[:, :RANK].mT, strength[:, None, :RANK].clamp_min(1e-12).sqrt()
    left = (product @ (basis / balance)[:, None]).requires_grad_()
    right = (basis * balance).requires_grad_()

    def guess(draw: _Draw) -> Tensor:
        return draw.scores(draw.queries @ (query_whitener @ left), (draw.keys - centre) @ (key_whitener @ right))

    checks = [teacher.draw() for _ in range(_SAMPLES // 2)]
    before = torch.stack([draw.kl(guess(draw)) for draw in checks]).mean()
    optimizer = torch.optim.Adam(
        [{"params": [w], "lr": _LEARNING_RATE * float(w.detach().std())} for w in (left, right)]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        draw = teacher.draw()
        with torch.enable_grad():
            scores = guess(draw)
        scores.backward(draw.kl_gradient(scores))
        optimizer.step()
        schedule.step()
    after = torch.stack([draw.kl(guess(draw)) for draw in checks]).mean()

    # Scale each axis so that the sketches fill INT8, and give the queries the inverse.
    query, key = query_whitener @ left.detach(), key_whitener @ right.detach()
    step_size = ((keys - centre) @ key).abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / 127
    key = key / step_size
    frozen = {
        "query": (query * step_size[:, None] * keys.shape[-1] ** -0.5).flatten(0, 1),
        "key": key,
        "bias": -(centre @ key)[:, 0],
    }
    return {name: tensor.contiguous().numpy() for name, tensor in frozen.items()}, torch.stack([before, after])


def _roots(samples: Tensor) -> tuple[Tensor, Tensor]:
    """The square root of the samples' second moment, and its inverse."""
    values, vectors = torch.linalg.eigh(samples.mT @ samples / samples.shape[-2])
    root = (values.clamp_min(0) + 1e-4 * values[..., -1:] + 1e-12).sqrt()[..., None, :]
    return (vectors * root) @ vectors.mT, (vectors / root) @ vectors.mT
