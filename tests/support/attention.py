"""Cases for SparseAttention: by its definition in plain NumPy, by its lowering, and by its kernels."""

from typing import NamedTuple

import numpy as np

from dsa_edge.description.cache import CacheLayout
from dsa_edge.ops.operators.sparse_attention import SPARSE_ATTENTION
from dsa_edge.ops.tree import ancestry, chain, depths
from tests.support.operators import assert_close, launched, lowered

EVERY_KEY, EPSILON = 1 << 20, 1e-6


class Spec(NamedTuple):
    cache: CacheLayout
    head_norms: bool


def spec_of(heads, kv_heads, size, head_norms=False, **layout):
    return Spec(CacheLayout(heads, kv_heads, size, **layout), head_norms)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def int8_levels(vectors):
    scales = (np.abs(vectors).max(axis=-1, keepdims=True) / 127).astype("e").astype("f")
    return np.rint(vectors / scales).clip(-127, 127), scales


class Case:
    """Consecutive rows of one sequence, after a random past. Cases of one spec share their weights."""

    def __init__(
        self, spec, position, rows=1, seed=0, budgets=EVERY_KEY, rope_shift=0, parents=(), coverage=0, dense=()
    ):
        self.parents, self.coverage = parents, np.full(rows, coverage, "f")[:, None]
        self.spec, self.layout, self.position, self.rows = spec, spec.cache, position, rows
        self.heads, self.kv_heads, self.size = heads, kv_heads, size = (
            spec.cache.heads,
            spec.cache.kv_heads,
            spec.cache.head_size,
        )
        self.pooled, self.budgets, self.rope_shift = spec.cache.router == "pooled", np.full(rows, budgets), rope_shift
        self.attributes = spec.cache.attributes() | {"head_norms": int(spec.head_norms), "rope_axes": 0}
        self.attributes |= {"epsilon": EPSILON, "output_gate": 0, "lookahead": 0, "dense_heads": int(bool(dense))}
        random = np.random.default_rng(99)

        def normal(*dims):
            return random.standard_normal(dims, np.float32)

        self.weights = {
            "frequencies": (1e4 ** -(np.arange(0, size, 2) / size)).astype(np.float32),
            "router_query": normal(heads, size, 16) / np.float32(80 * size**0.5),
            "router_key": normal(kv_heads, size, 16) * np.float32(50 / size**0.5),
            "router_bias": normal(kv_heads, 16) * 10,
            "head_norms": 1 + normal(2, size) / 5,
        }
        self.dense = dense
        if dense:
            self.weights["router_dense"] = np.isin(np.arange(kv_heads), dense).astype("i")
        if self.pooled:
            self.weights["router_query"] = (1 + normal(heads, size) / 5) / np.float32(32 * size**0.5)
            self.weights["router_key"] = np.rint(64 + 8 * normal(kv_heads, size))
            self.weights["router_bias"] = normal(kv_heads, size) * 10
        if np.any(coverage):  # by the router's estimate, the KV heads' attention is sharp in different degrees
            gains = np.repeat(2 + 2 * np.arange(kv_heads, dtype="f"), heads // kv_heads)
            self.weights["router_query"] = (self.weights["router_query"].T * gains).T
        random = np.random.default_rng(seed)
        self.qkv = normal(rows, (heads + 2 * kv_heads) * size)
        self.past = {n: self.as_cached(normal(position, kv_heads, size).astype("e")) for n in ("keys", "values")}
        if spec.cache.router != "none":
            sketches = np.rint(normal(position, kv_heads, 16) * 35).clip(-127, 127)
            self.past["sketches"] = self.pools(self.past["keys"]) if self.pooled else sketches

    @classmethod
    def clear_of_ties(cls, spec, position, rows=1, **options):
        voting = [0] if options.get("parents") else range(0, rows, 128 if np.min(options.get("budgets", 0)) < 0 else 1)
        cases = (cls(spec, position, rows, seed, **options) for seed in range(200))
        return next(case for case in cases if all(case.by_definition(row)[2] > 1e-3 for row in voting))

    def as_cached(self, vectors):
        return np.multiply(*int8_levels(vectors.astype("f"))) if self.layout.dtype == "int8" else vectors.astype("f")

    def pools(self, keys):
        means = keys[: len(keys) // 4 * 4].reshape(-1, 4, self.kv_heads, self.size).mean(axis=1)
        return np.rint(means * self.weights["router_key"] + self.weights["router_bias"]).clip(-127, 127)

    def control(self, slot=0):
        positions = self.position + np.arange(self.rows)
        places = self.position + np.array(depths(self.parents or chain(self.rows))) + self.rope_shift
        return np.stack([positions * 0 + slot, positions, places, self.budgets], 1).astype("i")

    def ancestry(self):
        return np.array(ancestry(self.parents) if self.parents else [0] * self.rows, "i")[:, None]

    def seen(self, row):
        """The positions that a row sees, in the order of the text."""
        parent = (self.parents or chain(self.rows))[row]
        return [*(self.seen(parent) if row else range(self.position)), self.position + row]

    def by_definition(self, row):
        """One row's output, its unread keys, and how clear of a tie the choice was."""
        heads, group, budget = self.heads, self.heads // self.kv_heads, self.budgets[row]
        vectors = self.qkv.reshape(self.rows, -1, self.size).astype(float)
        turning, new_values = vectors[:, : -self.kv_heads], vectors[:, -self.kv_heads :]
        if self.spec.head_norms:
            norms = self.weights["head_norms"].repeat([heads, self.kv_heads], 0)
            turning *= norms / np.sqrt((turning**2).mean(axis=-1, keepdims=True) + EPSILON)
        angles = self.control()[:, 2:3].astype("f") * self.weights["frequencies"]
        turned = (turning[..., : self.size // 2] + 1j * turning[..., self.size // 2 :]) * np.exp(1j * angles)[:, None]
        turned = np.concatenate([turned.real, turned.imag], axis=-1)
        queries, new_keys = turned[:, :heads], turned[:, heads:]
        keys = np.concatenate([self.past["keys"], self.as_cached(new_keys)])
        values = np.concatenate([self.past["values"], self.as_cached(new_values)])
        seen = self.seen(row)[-(self.layout.window or len(keys)) :]
        unread, margin = np.tile(~np.isin(np.arange(len(keys)), seen), (self.kv_heads, 1)), np.inf
        root, voters = (0, queries) if self.parents else (row, queries[row : row + 1])
        if budget < 0:
            root, budget = row // 128 * 128 - 1, -budget
            voters = queries[root + 8 : root + 129 : 8]
        length = self.position + root + 1
        if "sketches" in self.past and (length - 1) // 8 >= budget // 8 + 3:
            votes = [self.sketches_and_probes(keys[:length], new_keys[: root + 1], voter) for voter in voters]
            for kv in set(range(self.kv_heads)).difference(self.dense if self.coverage[row, 0] else ()):
                own = slice(kv * group, (kv + 1) * group)
                mass = sum(softmax(probes[own] @ sketches[:, kv].T).sum(axis=0) for sketches, probes in votes)
                free = np.bincount(np.arange(len(mass)) // (2 if self.pooled else 8), mass, -(-length // 8))[1:-2]
                order = np.argsort(-free, kind="stable")
                left = free[order][::-1].cumsum()[::-1] / (len(voters) * group) / (1 - self.coverage[row, 0])
                count = max(budget // 8, np.count_nonzero(left > 1))
                unread[kv] |= np.isin(np.arange(len(keys)) // 8, order[count:] + 1)
                if count < len(order):
                    margin = min(margin, free[order[count - 1]] / free[order[count]] - 1)
                if self.coverage[row, 0]:
                    margin = min(margin, np.abs(left - 1).min())
        scores = queries[row].reshape(self.kv_heads, group, -1) @ keys.transpose(1, 2, 0) / self.size**0.5
        return (softmax(np.where(unread[:, None], -np.inf, scores)) @ values.swapaxes(0, 1)).ravel(), unread, margin

    def sketches_and_probes(self, keys, new_keys, queries):
        if self.pooled:
            sketches, probes = self.pools(keys), queries * self.weights["router_query"]
        else:
            new = np.einsum("nkd,kdr->nkr", new_keys, self.weights["router_key"]) + self.weights["router_bias"]
            sketches = np.concatenate([self.past["sketches"], np.rint(new).clip(-127, 127)])
            probes = np.einsum("hd,hdr->hr", queries, self.weights["router_query"])
        units = np.abs(probes).max(axis=1, keepdims=True) / 127
        return sketches, np.rint(probes / units) * units

    def lowered(self):
        past = {name: np.pad(entries, [(1, 0), (0, 0), (0, 0)]) for name, entries in self.past.items()}
        inputs, outputs = {"qkv": self.qkv, "control": self.control(), **past}, [f"{n}_out" for n in self.past]
        inputs |= {"ancestry": self.ancestry(), "coverage": self.coverage}
        return lowered(SPARSE_ATTENTION, self.weights, inputs, ["y", *outputs], **self.attributes)

    def slot(self, capacity, unread):
        """The GPU's cache. It is NaN wherever the kernels have no business, so a stray load spoils the result."""
        specs = self.layout.tensors(1, capacity)
        caches = {name: np.full(spec.nbytes, 127 if name == "sketches" else 255, "B") for name, spec in specs.items()}
        caches = {name: cache.view(specs[name].dtype).reshape(specs[name].shape[1:]) for name, cache in caches.items()}
        for index, name in enumerate(("keys", "values")):
            vectors = self.past[name].swapaxes(0, 1)
            if self.layout.dtype == "int8":
                levels, scales = int8_levels(vectors)
                caches[name].view("B")[:, : self.position] = levels + 128
                caches["cache_scales"][:, : self.position, index] = scales[..., 0]
            else:
                caches[name][:, : self.position] = vectors
            if unread is not None:
                caches.get("cache_scales", caches[name])[:, : self.position + self.rows][unread] = np.nan
        if "sketches" in caches:
            sketches = self.past["sketches"].swapaxes(0, 1).reshape(self.kv_heads, self.past["sketches"][:, 0].size)
            caches["sketches"].view("b").reshape(self.kv_heads, -1)[:, : sketches.shape[1]] = sketches
        return caches

    def check_written(self, before, after, expected):
        new, int8 = slice(self.position, self.position + self.rows), self.layout.dtype == "int8"
        for index, name in enumerate(("keys", "values")):
            written = after[name][:, new].view("B") - 128.0 if int8 else after[name][:, new].astype("f")
            written *= after["cache_scales"][:, new, index, None] if int8 else 1
            assert_close(written.swapaxes(0, 1), expected[f"{name}_out"], 6e-3 if int8 else 2e-3)
        for name in before.keys() - {"sketches"}:
            np.testing.assert_array_equal(*(np.delete(x[name], new, axis=1).view("B") for x in (before, after)))
        if "sketches" in before:
            first, sketches = self.past["sketches"][:, 0].size, expected["sketches_out"].swapaxes(0, 1)
            wanted, got = (x["sketches"].view("b").reshape(self.kv_heads, -1).astype(int) for x in (before, after))
            np.testing.assert_array_equal(
                *(np.delete(x, np.s_[first : first + sketches[0].size], 1) for x in (wanted, got))
            )
            misses = np.abs(
                got[:, first : first + sketches[0].size] - sketches.reshape(self.kv_heads, sketches[0].size)
            )
            assert misses.max(initial=0) <= 1  # a value on a rounding boundary may go either way
            assert self.pooled or np.count_nonzero(misses) <= 1 + misses.size // 200


def check_kernels(gpu, *cases, unread=None):
    """One step with all the cases' rows, each case in a slot of its own. Slots are given out from the last."""
    first, capacity = cases[0], max(case.position + case.rows for case in cases) + 3
    slots = [case.slot(capacity, unread) for case in reversed(cases)]
    tensors = first.weights | {name: np.stack([slot[name] for slot in slots]) for name in slots[0]}
    tensors["qkv"] = np.concatenate([case.qkv for case in cases])
    tensors["control"] = np.concatenate([case.control(len(cases) - 1 - at) for at, case in enumerate(cases)])
    tensors["ancestry"] = np.concatenate([case.ancestry() for case in cases])
    tensors["coverage"] = np.concatenate([case.coverage for case in cases])
    shapes = {"y": (len(tensors["qkv"]), first.heads * first.size)}
    got = launched(gpu, SPARSE_ATTENTION, tensors, shapes, **first.attributes)
    outputs = np.split(got["y"], np.cumsum([case.rows for case in cases]))
    for at, case in enumerate(cases):
        expected, slot = case.lowered(), len(cases) - 1 - at
        assert_close(outputs[at], expected["y"], 3e-3)
        case.check_written(slots[slot], {name: got[f"{name}_out"][slot] for name in slots[slot]}, expected)
