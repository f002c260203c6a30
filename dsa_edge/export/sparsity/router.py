"""Distilling the attention router: cheap queries and keys that imitate the frozen model's attention."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle.manifest import RouterReport
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks import attention
from dsa_edge.description.cache import DENSE_PROMPT, POOL, RANK
from dsa_edge.description.tensors import Tensors, ceil_div, prefixed
from dsa_edge.description.weights import INT8_LIMIT
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.blocks.attention import Attention
from dsa_edge.export.model.packed import embed_packed, unpack_block
from dsa_edge.export.model.router import KeyChoice, best_tiles, by_tile
from dsa_edge.export.recipe import RouterSettings
from dsa_edge.progress import Progress

_QUERIES = 64  # in one step
_SAMPLES = 8  # batches for the statistics; half as many more give the reported KL
_LEARNING_RATE = 0.04  # of the weights' size
_MASKED = -1e4
_SOFTENINGS = (1.0, 0.7, 0.5, 0.35, 0.25)  # factors for the scores of a head whose router is too sure
_MOST_MISSED = 0.5  # of a query's true attention
# A router serves any modes, so its trials do not follow a recipe's. The recall check does that.
_TRIAL_COVERAGE = 0.98
_TRIAL_FLOOR = 1 / 16  # of the keys
_LONG_COVERAGE = 0.85  # this and the next are for a context past DENSE_PROMPT, where coverages are lower
_LONG_FLOOR = 1 / 4
_MOST_FAILING = 0.003  # of a head's queries, there
_LONG_SAMPLES = 32  # batches, which have enough queries to tell so small a share


@dataclass(frozen=True)
class _Batch:
    queries: Tensor  # [kv_heads, group, queries, head_size], rotated and scaled
    keys: Tensor  # [kv_heads, length, head_size], rotated
    rows: Tensor  # the queries' places among the keys
    mask: Tensor  # [queries, length]: 0, or _MASKED for a key after the query

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        mask = self.mask.repeat(queries.shape[1], 1)
        return torch.baddbmm(mask, queries.flatten(1, 2), keys.mT).view(*queries.shape[:3], -1)

    def kl(self, scores: Tensor) -> Tensor:
        """Returns the KL from the true attention to the softmax of these scores."""
        truth = self.scores(self.queries, self.keys).log_softmax(dim=-1)
        return (truth.exp() * (truth - scores.log_softmax(dim=-1))).sum(dim=-1).mean()

    def attention_by_tile(self) -> Tensor:
        return by_tile(self.scores(self.queries, self.keys).softmax(dim=-1), self.keys.shape[1])

    def failing(self, truth: Tensor, scores: Tensor, choice: KeyChoice) -> Tensor:
        """Marks the [KV heads, queries] where a choice by these scores misses most of a head's attention by tile."""
        estimate = by_tile(scores.softmax(dim=-1), self.keys.shape[1]).mean(dim=1)
        unread = ~best_tiles(estimate, self.rows, choice)
        return (truth * unread[:, None]).sum(dim=-1).amax(dim=1) > _MOST_MISSED

    def kl_gradient(self, scores: Tensor) -> Tensor:
        """Returns the gradient of the rows' summed KL, which is much cheaper than the KL."""
        gradient = scores.softmax(dim=-1).sub_(self.scores(self.queries, self.keys).softmax(dim=-1))
        return functional.hardshrink(gradient, 1e-12)  # subnormals would slow the products that follow


class _Teacher:
    """The queries and the keys of one cache, replayed at any position that the model can meet."""

    def __init__(self, module: Attention, queries: Tensor, keys: Tensor, random: torch.Generator, span: int) -> None:
        """Puts each query last in a run of `span` positions, which the pooled router sees whole or not at all.

        `queries` are [kv_heads, group, length, head_size], and `keys` the same without the group.
        """
        self._module = module
        self._random = random
        self._span = span
        self._queries = queries * module.block.head_size**-0.5
        self._keys = keys.contiguous()
        longest = module.architecture.max_context
        long_rope = module.architecture.long_rope
        short = [long_rope.beyond] if long_rope and keys.shape[1] <= long_rope.beyond < longest else []
        self._contexts = cycle([longest, *short])

    def sample(self) -> _Batch:
        """Moves the text to a random place and splits it at a random point. The sink stays at position 0.

        With LongRoPE, the batches take a short context and a long one in turn.
        """
        length = self._keys.shape[1]
        context = next(self._contexts)
        slack = context - length
        near, far = torch.randint(slack + 1, (2,), generator=self._random).sort().values
        index = torch.arange(length)
        positions = index + torch.where(index < torch.randint(length, (), generator=self._random), near, far)
        positions[0] = 0
        rows = torch.randint(length // 4, length, (_QUERIES,), generator=self._random) | (self._span - 1)
        return _Batch(
            self._module.rotate(self._queries[:, :, rows], positions[rows], context),
            self._module.rotate(self._keys, positions, context),
            rows,
            torch.where(index > rows[:, None], _MASKED, 0.0),
        )


def routed_blocks(architecture: Architecture) -> list[attention.Attention]:
    return [block for block in architecture.blocks_of(attention.Attention) if block.router_tensors()]


def distil_router(
    tensors: Tensors,
    architecture: Architecture,
    windows: Tensor,
    settings: RouterSettings,
    random: torch.Generator,
    progress: Progress,
) -> tuple[Tensors, RouterReport]:
    """Distils the router of each block that has one, and reports the mean of their KLs.

    Blocks that share a cache share its sketches, so their heads are distilled as one group.
    """
    text = _with_repeats(windows.flatten(), settings.length_for(architecture) // POOL * POOL, random)
    hidden = embed_packed(tensors, architecture, text[None])
    router: Tensors = {}
    kls = torch.zeros(2)
    pooled = settings.kind == "pooled"
    routed = routed_blocks(architecture)
    end = architecture.blocks.index(routed[-1]) + 1 if routed else 0
    waiting = defaultdict[int, list[Tensor]](list)  # the queries so far, by the layer that writes their cache
    for block in progress.track(architecture.blocks[:end], "Distilling the router"):
        module = unpack_block(tensors, architecture, block)
        if isinstance(module, Attention) and block in routed:
            queries, keys, _ = module.heads_of(hidden)
            readers = _readers(module.block, routed)
            waiting[readers[0].layer].append(queries[0].unflatten(0, (module.block.kv_heads, -1)))
            if block == readers[-1]:
                teacher = _Teacher(
                    module, torch.cat(waiting.pop(readers[0].layer), dim=1), keys[0], random, POOL if pooled else 1
                )
                batches = [teacher.sample() for _ in range(_SAMPLES)]
                student = (_Pooled if pooled else _Projected)(batches)
                kls += _train(student, teacher, settings.steps) * len(readers) / len(routed)
                trials = (teacher.sample() for _ in range(_LONG_SAMPLES))
                if architecture.max_context > DENSE_PROMPT and (dense := _dense_heads(student, trials)).any():
                    router |= {f"{reader.prefix}.router.dense": to_numpy(dense.int()) for reader in readers}
                student.weights[0] = student.weights[0] * _softening(student, batches)[:, None, None, None]
                router |= _by_reader(student.frozen(), readers)
        hidden = module(hidden)
    parameters = sum(tensor.size for tensor in router.values())
    return router, RouterReport(parameters=parameters, initial_kl=float(kls[0]), distilled_kl=float(kls[1]))


def _readers(block: attention.Attention, routed: list[attention.Attention]) -> list[attention.Attention]:
    return [block] if block.shared_cache is None else [one for one in routed if one.shared_cache == block.shared_cache]


def _by_reader(weights: dict[str, Tensor], readers: list[attention.Attention]) -> Tensors:
    """Gives each reader of a cache its own queries' weights, and the first the keys'."""
    queries = weights["query"].unflatten(0, (readers[0].kv_heads, len(readers), -1))
    tensors = prefixed(f"{readers[0].prefix}.router", {name: to_numpy(weight) for name, weight in weights.items()})
    for reader, own in zip(readers, queries.unbind(dim=1), strict=True):
        tensors[f"{reader.prefix}.router.query"] = to_numpy(own.flatten(0, 1).contiguous())
    return tensors


def _with_repeats(tokens: Tensor, length: int, random: torch.Generator) -> Tensor:
    """Makes a text in which a quarter of the spans repeat earlier ones, so that the heads that copy have work."""
    text = tokens.repeat(ceil_div(length, len(tokens)))[:length].clone()
    span = max(length // 64, 1)
    for start in range(4 * span, length - span + 1, 4 * span):
        origin = int(torch.randint(1, start - span, (), generator=random))
        text[start : start + span] = text[origin : origin + span]
    return text


class _Projected:
    """Rank-16 queries and keys. Whitened axes suit Adam's equal steps, so it learns in those."""

    def __init__(self, batches: list[_Batch]) -> None:
        keys = torch.cat([batch.keys for batch in batches], dim=1)
        self._centre = keys.mean(dim=1, keepdim=True)  # a softmax ignores what all keys share
        self._keys = keys - self._centre
        query_root, self._query_whitener = _roots(torch.cat([batch.queries for batch in batches], dim=2))
        key_root, self._key_whitener = _roots(self._keys)
        # Between whitened queries and keys, the scores are this matrix. Its best approximation is the start.
        product = query_root @ key_root[:, None]
        _, strength, axes = torch.linalg.svd(product.flatten(1, 2), full_matrices=False)
        basis = axes[:, :RANK].mT
        balance = strength[:, None, :RANK].clamp_min(1e-12).sqrt()
        self.weights = [product @ (basis / balance)[:, None], basis * balance]

    def scores(self, batch: _Batch) -> Tensor:
        query, key = self._matrices()
        return batch.scores(batch.queries @ query, (batch.keys - self._centre) @ key)

    def frozen(self) -> dict[str, Tensor]:
        query, key = self._matrices()
        step = _int8_step(self._keys @ key)
        return {
            "query": (query * step[:, None] * key.shape[1] ** -0.5).flatten(0, 1),
            "key": key / step,
            "bias": -(self._centre @ key / step)[:, 0],
        }

    def _matrices(self) -> tuple[Tensor, Tensor]:
        return self._query_whitener @ self.weights[0], self._key_whitener @ self.weights[1]


class _Pooled:
    """The mean of four keys, and a weight for each channel of each query head."""

    def __init__(self, batches: list[_Batch]) -> None:
        pools = torch.cat([self._pools(batch) for batch in batches], dim=1)
        self._centre = pools.mean(dim=1, keepdim=True)
        self._step = _int8_step(pools - self._centre)
        self.weights = [torch.ones_like(batches[0].queries[:, :, :1])]

    def scores(self, batch: _Batch) -> Tensor:
        keys = (self._pools(batch) - self._centre).repeat_interleave(POOL, dim=1)
        return batch.scores(batch.queries * self.weights[0], keys)

    def frozen(self) -> dict[str, Tensor]:
        query = self.weights[0][:, :, 0] * self._step * self._step.shape[-1] ** -0.5
        return {"query": query.flatten(0, 1), "key": 1 / self._step[:, 0], "bias": -(self._centre / self._step)[:, 0]}

    @staticmethod
    def _pools(batch: _Batch) -> Tensor:
        return batch.keys.view(len(batch.keys), -1, POOL, batch.keys.shape[-1]).mean(dim=2)


def _train(student: _Projected | _Pooled, teacher: _Teacher, steps: int) -> Tensor:
    """Returns the KL before and after, on batches that it did not learn from."""
    held_out = [teacher.sample() for _ in range(_SAMPLES // 2)]

    def kl() -> Tensor:
        return torch.stack([batch.kl(student.scores(batch)) for batch in held_out]).mean()

    before = kl()
    sizes = [float(weight.square().mean().sqrt()) for weight in student.weights]
    optimizer = torch.optim.Adam(
        [
            {"params": [w.requires_grad_()], "lr": _LEARNING_RATE * s}
            for w, s in zip(student.weights, sizes, strict=True)
        ]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        batch = teacher.sample()
        with torch.enable_grad():
            scores = student.scores(batch)
        scores.backward(batch.kl_gradient(scores))
        optimizer.step()
        schedule.step()
    return torch.stack([before, kl()])


def _softening(student: _Projected | _Pooled, batches: list[_Batch]) -> Tensor:
    """Returns a factor for each KV head's scores, under which a coverage misses most of no query's attention.

    A sketch cannot follow a head that copies. It ranks the right key fairly high, but may give it a millionth of the
    mass, and a coverage then stops short of it. With softer scores, such a head reads on.
    """
    length = batches[0].keys.shape[1]
    choice = KeyChoice(round(_TRIAL_FLOOR * length), _TRIAL_COVERAGE)
    factors = torch.tensor(_SOFTENINGS)
    levels = torch.zeros(len(batches[0].keys), dtype=torch.long)
    for batch in batches:
        truth = batch.attention_by_tile()
        scores = student.scores(batch)
        while True:
            failing = batch.failing(truth, scores * factors[levels, None, None, None], choice)
            softens = failing.any(dim=1) & (levels < len(factors) - 1)
            if not softens.any():
                break
            levels += softens
    return factors[levels]


def _dense_heads(student: _Projected | _Pooled, batches: Iterable[_Batch]) -> Tensor:
    """Marks the KV heads that must read every key, since their router often ranks the one that matters too low.

    A head that finds the earlier copies of a rare word is such a one. Softer scores leave the order as it is, and one
    such head can cost a model its facts.
    """
    failing = []
    for batch in batches:
        choice = KeyChoice(round(_LONG_FLOOR * batch.keys.shape[1]), _LONG_COVERAGE)
        failing.append(batch.failing(batch.attention_by_tile(), student.scores(batch), choice))
    return torch.cat(failing, dim=1).float().mean(dim=1) > _MOST_FAILING


def _int8_step(sketches: Tensor) -> Tensor:
    """Returns the step at which each axis of the sketches fills INT8."""
    return sketches.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / INT8_LIMIT


def _roots(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the square root of the samples' second moment, and its inverse."""
    values, vectors = torch.linalg.eigh(samples.mT @ samples / samples.shape[-2])
    root = (values.clamp_min(0) + 1e-4 * values[..., -1:] + 1e-12).sqrt()[..., None, :]
    return (vectors * root) @ vectors.mT, (vectors / root) @ vectors.mT
