"""The attention router in torch. It chooses the keys that SparseAttention does, for one text."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.cache import FORCED_TILES, POOL, TILE, VOTER_GAP
from dsa_edge.description.tensors import Tensors, ceil_div
from dsa_edge.description.weights import INT8_LIMIT
from dsa_edge.export.model.linear import rounded_rows


@dataclass
class KeyChoice:
    """How many keys a head reads, and a count of what it did read."""

    budget: int
    coverage: float = 0.0
    shared: bool = False  # the rows of a call are one tile of a prompt
    read: float = 0.0
    offered: float = 0.0


class Router:
    def __init__(self, tensors: Tensors, block: Attention) -> None:
        writer = block.prefix if block.shared_cache is None else f"layers.{block.shared_cache}"
        self._layout = block.read_state
        self._query = torch.tensor(tensors[f"{block.prefix}.router.query"])
        self._key = torch.tensor(tensors[f"{writer}.router.key"])
        self._bias = torch.tensor(tensors[f"{writer}.router.bias"])
        self._dense = torch.tensor(tensors[f"{block.prefix}.router.dense"] == 1) if block.dense_heads else None

    def choose(self, choice: KeyChoice, queries: Tensor, keys: Tensor) -> Tensor:
        """Marks the [KV heads, rows, keys] that a text's last rows read. Both are [1, heads, positions, head size]."""
        rows = queries.shape[2]
        length = keys.shape[2]
        positions = torch.arange(length - rows, length)
        if choice.shared:
            roots = positions[:1] - 1
            masses = self._masses(queries[0, :, VOTER_GAP - 1 :: VOTER_GAP], keys[0], roots).mean(dim=1, keepdim=True)
        else:
            roots = positions
            masses = self._masses(queries[0], keys[0], roots)
        chosen = best_tiles(masses, roots, choice).repeat_interleave(TILE, dim=-1)[..., :length]
        if choice.coverage and self._dense is not None:
            chosen |= self._dense[:, None, None]
        chosen = chosen & (torch.arange(length) <= positions[:, None])
        choice.read += float(chosen.sum())
        choice.offered += float(len(chosen) * (positions + 1).sum())
        return chosen

    def _masses(self, queries: Tensor, keys: Tensor, roots: Tensor) -> Tensor:
        """Estimates the share of a KV head's attention on each tile, as [KV heads, rows, tiles]."""
        span = self._layout.sketch_span
        if self._layout.router == "pooled":
            pools = keys[:, : keys.shape[1] // POOL * POOL].unflatten(1, (-1, POOL)).mean(dim=2)
            sketches = pools * self._key[:, None]
            probes = queries * self._query[:, None]
        else:
            sketches = keys @ self._key
            probes = queries @ self._query
        sketches = (sketches + self._bias[:, None]).round().clamp(-INT8_LIMIT, INT8_LIMIT)
        scores = rounded_rows(probes).unflatten(0, (len(keys), -1)) @ sketches.mT[:, None]
        unseen = span * torch.arange(1, sketches.shape[1] + 1) - 1 > roots[:, None]
        masses = scores.masked_fill_(unseen, -torch.inf).softmax(dim=-1).mean(dim=1)
        return by_tile(masses, keys.shape[1], span)


def by_tile(masses: Tensor, keys: int, span: int = 1) -> Tensor:
    """Sums the last axis over the tiles of so many keys. Each of its entries stands for `span` of them."""
    missing = ceil_div(keys, TILE) * (TILE // span) - masses.shape[-1]
    whole = functional.pad(masses, (0, missing)) if missing else masses
    sums: Tensor = whole.unflatten(-1, (-1, TILE // span)).sum(dim=-1)
    return sums


def best_tiles(masses: Tensor, roots: Tensor, choice: KeyChoice) -> Tensor:
    """Marks the forced tiles, those after the root, and the best others up to the budget and the coverage."""
    tiles = torch.arange(masses.shape[-1])
    forced = (tiles == 0) | (tiles > roots[:, None] // TILE + 1 - FORCED_TILES)
    best, order = masses.masked_fill(forced, -1).sort(dim=-1, descending=True, stable=True)
    left = best.clamp_min(0).flip(-1).cumsum(dim=-1).flip(-1)  # the mass of each tile and of all worse ones
    taken = (tiles < choice.budget // TILE) | (left > 1 - choice.coverage)
    return torch.zeros_like(taken).scatter_(-1, order, taken) | forced
