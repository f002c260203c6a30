import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.ops.sparse_attention import CACHES, SPARSE_ATTENTION
from tests.support.operators import assert_close, launched, lowered, step

SHAPES = [  # heads, KV heads, head size, the epsilon of the heads' norms, whether the router is pooled
    (9, 3, 64, 0.0, False),
    (2, 2, 16, 0.0, False),
    (8, 1, 128, 1e-6, False),
    (9, 3, 64, 0.0, True),
    (4, 2, 48, 1e-6, True),
]


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class Case:
    def __init__(self, shape, position, rows=1, seed=0):
        random = np.random.default_rng(seed)
        self.heads, self.kv_heads, self.size = heads, kv_heads, size = shape[:3]
        self.epsilon, self.pooled = shape[3:]
        self.position, self.rows = position, rows

        def normal(*dims):
            return random.standard_normal(dims, np.float32)

        self.weights = {
            "frequencies": (1e4 ** -(np.arange(0, size, 2) / size)).astype(np.float32),
            "router_query": normal(heads, size, 16) / np.float32(80 * size**0.5),
            "router_key": normal(kv_heads, size, 16) * np.float32(50 / size**0.5),
            "router_bias": normal(kv_heads, 16) * 10,
        }
        self.qkv = normal(rows, (heads + 2 * kv_heads) * size)
        self.past = {name: normal(position, kv_heads, size).astype("e").astype("f") for name in CACHES[:2]}
        self.past["sketches"] = np.rint(normal(position, kv_heads, 16) * 35).clip(-127, 127)
        self.weights["head_norms"] = 1 + normal(2, size) / 5
        if self.pooled:
            self.weights["router_query"] = (1 + normal(heads, size) / 5) / np.float32(32 * size**0.5)
            self.weights["router_key"] = np.rint(64 + 8 * normal(kv_heads, size))
            self.weights["router_bias"] = normal(kv_heads, size) * 10
            self.past["sketches"] = self.past["sketches"][..., :0]

    def pools(self, keys, kv):
        means = keys[: len(keys) // 4 * 4].reshape(-1, 4, self.size).mean(axis=1)
        return np.rint(means * self.weights["router_key"][kv] + self.weights["router_bias"][kv]).clip(-127, 127)

    def cached_sketches(self, keys, capacity):
        """The GPU's cache of pooled sketches for these keys."""
        cache = np.full((self.kv_heads, capacity * self.size // 4), 127, "b")
        for kv, row in enumerate(cache):
            pools = self.pools(keys[:, kv], kv).ravel()
            row[: len(pools)] = pools
        return cache.reshape(self.kv_heads, capacity, -1)

    def by_definition(self, row, budget):
        """One row's output, its unread keys, and how clear of a tie the choice was. In plain NumPy."""
        vectors, group = self.qkv.reshape(self.rows, -1, self.size).astype(float), self.heads // self.kv_heads
        if self.epsilon:
            turning, norms = (
                vectors[:, : -self.kv_heads],
                self.weights["head_norms"].repeat([self.heads, self.kv_heads], 0),
            )
            turning *= norms / np.sqrt((turning**2).mean(axis=-1, keepdims=True) + self.epsilon)
        angles = (np.arange(self.rows, dtype="f")[:, None] + self.position) * self.weights["frequencies"]
        turned = (vectors[..., : self.size // 2] + 1j * vectors[..., self.size // 2 :]) * np.exp(1j * angles)[:, None]
        turned, length = np.concatenate([turned.real, turned.imag], axis=-1), self.position + row + 1
        outputs, unread, margin = [], np.zeros((self.kv_heads, length), bool), np.inf
        for kv in range(self.kv_heads):
            new_keys, heads = turned[: row + 1, self.heads + kv], slice(kv * group, (kv + 1) * group)
            keys = np.vstack([self.past["keys"][:, kv], new_keys])
            values = np.vstack([self.past["values"][:, kv], vectors[: row + 1, self.heads + self.kv_heads + kv]])
            if self.pooled:
                sketches, probes = self.pools(keys, kv), turned[row, heads] * self.weights["router_query"][heads]
            else:
                new_sketches = np.rint(new_keys @ self.weights["router_key"][kv] + self.weights["router_bias"][kv])
                sketches = np.vstack([self.past["sketches"][:, kv], new_sketches.clip(-127, 127)])
                probes = np.einsum("hd,hdr->hr", turned[row, heads], self.weights["router_query"][heads])
            steps = np.abs(probes).max(axis=1, keepdims=True) / 127
            mass = softmax(np.rint(probes / steps) * steps @ sketches.T).sum(axis=0)
            free = np.bincount(np.arange(len(mass)) // (2 if self.pooled else 8), mass, -(-length // 8))[1:-2]
            order = np.argsort(-free, kind="stable")
            unread[kv] = np.isin(np.arange(length) // 8, order[budget // 8 :] + 1)
            if len(free) > budget // 8:
                margin = min(margin, free[order[budget // 8 - 1]] / free[order[budget // 8]] - 1)
            scores = turned[row, heads] @ keys.T / self.size**0.5
            outputs.append(softmax(np.where(unread[kv], -np.inf, scores)) @ values)
        return np.ravel(outputs), unread, margin

    def lowered(self, control):
        return lowered(
            SPARSE_ATTENTION, self.weights, {"qkv": self.qkv, **self.past, **control}, self.rows, epsilon=self.epsilon
        )

    def check(self, gpu, control, unread=None):
        """The cache is NaN wherever the kernels have no business, so a stray load spoils the result."""
        end, caches = self.position + self.rows, {}
        for name, rows in self.past.items():
            sketches = name == "sketches"
            cache = np.full(
                (self.kv_heads, end + 3, rows.shape[2]), 127 if sketches else np.nan, "b" if sketches else "e"
            )
            cache[:, : self.position] = rows.swapaxes(0, 1)
            if unread is not None and not sketches:
                cache[:, :end][unread] = np.nan
            if sketches and self.pooled:
                cache = self.cached_sketches(self.past["keys"], end + 3)
            caches[name] = cache.view(np.int32) if sketches else cache
        tensors = {"qkv": self.qkv, **self.weights, **caches, **control}
        got = launched(gpu, SPARSE_ATTENTION, tensors, {"y": (self.rows, self.heads * self.size)}, epsilon=self.epsilon)
        expected = self.lowered(control)
        assert_close(got["y"], expected["y"], 3e-3)
        if self.pooled:
            wanted = self.cached_sketches(np.concatenate([self.past["keys"], expected["keys_out"]]), end + 3)
            assert np.abs(got["sketches_out"].view(np.int8) - wanted.astype(int)).max() <= 1
        for name in CACHES[:2] if self.pooled else CACHES:
            written = got[f"{name}_out"][:, self.position : end].swapaxes(0, 1)
            if name == "sketches":  # a value on a rounding boundary may go either way
                misses = np.abs(written.view(np.int8) - expected["sketches_out"])
                assert misses.max() <= 1 and np.count_nonzero(misses) <= 1 + misses.size // 200
            else:
                assert_close(written.astype("f"), expected[f"{name}_out"])
            untouched = [np.delete(x, slice(self.position, end), axis=1) for x in (got[f"{name}_out"], caches[name])]
            np.testing.assert_array_equal(*untouched)


@pytest.mark.parametrize("shape", SHAPES)
def test_lowering_follows_the_definition_and_routes_from_sparse_from(shape):
    case = Case(shape, position=30, rows=61)
    got = case.lowered(step(30, 55, budget=16))["y"]
    expected = [case.by_definition(row, 16 if row >= 25 else 1 << 20)[0] for row in range(61)]
    assert_close(got, np.array(expected), 1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("position", [0, 7, 8, 301])
def test_decode_kernels_within_the_budget(gpu, shape, position):
    Case(shape, position).check(gpu, step(position, 1, budget=280))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("position", "budget"), [(32, 8), (303, 64), (5003, 520)])
def test_decode_kernels_load_only_the_chosen_tiles(gpu, shape, position, budget):
    cases = (Case(shape, position, seed=seed) for seed in range(50))
    case = next(case for case in cases if case.by_definition(0, budget)[2] > 1e-3)
    unread = case.by_definition(0, budget)[1]
    assert (~unread).sum(axis=1).tolist() == [budget + 16 + position % 8 + 1] * case.kv_heads
    case.check(gpu, step(position, 1, budget), unread)


@pytest.mark.parametrize(("position", "budget"), [(1700, 1 << 20), (17_000, 2048), (140_000, 8)])
def test_blocks_share_a_long_context(gpu, position, budget):
    cases = (Case((2, 1, 16, 0.0, False), position, seed=seed) for seed in range(50))
    case = next(case for case in cases if case.by_definition(0, budget)[2] > 1e-3)
    case.check(gpu, step(position, 1, budget), case.by_definition(0, budget)[1])


def test_of_equal_tiles_the_earliest_are_chosen(gpu):
    case = Case(SHAPES[0], 203)
    case.past["sketches"][:] = 3
    unread = np.tile((np.arange(204) >= 8 + 40) & (np.arange(204) < 192), (3, 1))
    case.check(gpu, step(203, 1, budget=40), unread)


def test_a_row_before_sparse_from_reads_every_key(gpu):
    Case(SHAPES[0], 203).check(gpu, step(203, 204, budget=8))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("position", "rows"), [(0, 2), (0, 131), (77, 19)])
def test_prefill_kernels_equal_the_lowering(gpu, shape, position, rows):
    Case(shape, position, rows).check(gpu, step(position, position + rows))


def test_too_many_heads_for_the_kernels_is_refused(gpu):
    with pytest.raises(DsaEdgeError, match="this model has 9 of size 16"):
        Case((9, 1, 16, 0.0, False), 3).check(gpu, step(3, 1))
