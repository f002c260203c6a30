import numpy as np
import pytest

from dsa_edge.ops.adapter import TILE_BYTES, Factors, Target, lay_out, pack
from dsa_edge.ops.launching import Buffer, Workspace
from dsa_edge.ops.low_rank import LOW_RANK, shrunk_bytes, table_of
from tests.support.operators import assert_close


def random_factors(rng, target, parts):
    """`parts` has a rank and a slice of the outputs for each of the checkpoint's matrices."""
    downs, ups = [], []
    for rank, outputs in parts:
        downs.append(rng.normal(size=(rank, target.inputs)))
        ups.append(np.zeros((target.outputs, rank)))
        ups[-1][outputs] = rng.normal(size=ups[-1][outputs].shape)
    return Factors(np.vstack(downs).astype(np.float16), np.hstack(ups).astype(np.float16))


def part_of(target, factors):
    packed = pack(factors)
    return lay_out({"one": target}, {"one": packed.rank}, packed.ranges)["one"], packed.tiles


QKV = [(16, slice(0, 80)), (8, slice(80, 96)), (24, slice(96, None))]
GLU = [(16, slice(0, None, 2)), (40, slice(1, None, 2))]
ONLY_VALUES = [(8, slice(96, None))]


@pytest.mark.parametrize("parts", [QKV, GLU, ONLY_VALUES])
def test_packed_factors_unpack_to_themselves(parts):
    target = Target(96, 176)
    factors = random_factors(np.random.default_rng(0), target, parts)
    part, tiles = part_of(target, factors)
    assert part.is_sound()
    for found, expected in zip(part.unpack(tiles), factors, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_fused_projection_stores_no_more_than_its_matrices_factors():
    target = Target(64, 128)
    for parts in ([(16, slice(0, 64)), (16, slice(64, None))], [(16, slice(0, None, 2)), (16, slice(1, None, 2))]):
        _, tiles = part_of(target, random_factors(np.random.default_rng(0), target, parts))
        assert tiles.size == 2 * 16 * (64 + 64)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "flags"),
    [(1, 2080, 592, 1), (1, 96, 176, 0), (7, 8736, 176, 1), (16, 544, 1104, 0), (37, 1056, 176, 1)],
)
def test_each_row_gets_its_own_adapters_product(gpu, rows, inputs, outputs, flags):
    """The third adapter leaves this node alone. The rows are far beyond FP16's range."""
    rng = np.random.default_rng(rows)
    target = Target(inputs, outputs)
    factors = [random_factors(rng, target, parts) for parts in (QKV, GLU)]
    parts, tiles = zip(*(part_of(target, one) for one in factors), strict=True)
    pool = np.zeros((3, max(map(len, tiles)), TILE_BYTES // 2), np.float16)
    for place, own in enumerate(tiles):
        pool[place, : len(own)] = own
    places = np.array([(row + 2 + flags) % 4 - 1 for row in range(rows)], np.int32)
    places[0] = flags
    x = (rng.normal(size=(rows, inputs)) * 1e6).astype(np.float32)
    norm = rng.normal(size=inputs).astype(np.float32)
    residual = rng.normal(size=(rows, outputs)).astype(np.float32)
    given = {
        "x": x,
        "places": places,
        "down": pool,
        "ranges": np.stack([table_of(target, one) for one in (*parts, None)]),
    }
    given |= {"norm": norm, "residual": residual} if flags else {}
    buffers = {name: Buffer(gpu.allocate(array.nbytes), array.shape) for name, array in given.items()}
    for name, array in given.items():
        gpu.upload(buffers[name].address, array)
    buffers["y"] = Buffer(gpu.allocate(residual.nbytes), residual.shape)
    buffers["shrunk"] = Buffer(gpu.allocate(shrunk_bytes(rows, 56)), (rows, 56))
    LOW_RANK.launch(gpu, buffers, {"norm": flags, "residual": flags, "epsilon": 1e-5}, Workspace())
    found = np.empty_like(residual)
    gpu.download(found, buffers["y"].address)
    gpu.synchronize()

    taken = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True)) * norm if flags else x
    for row, place in enumerate(places):
        if place in (0, 1):
            down, up = (matrix.astype(np.float64) for matrix in factors[place])
            assert_close(found[row], flags * residual[row] + up @ (down @ taken[row]), 1e-3)
        else:
            np.testing.assert_array_equal(found[row], flags * residual[row])
