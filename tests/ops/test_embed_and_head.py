import numpy as np
import pytest

from dsa_edge.description.tensors import prefixed, round_up
from dsa_edge.description.weights import WeightFormat, pack_table, unpack_table
from dsa_edge.evaluate.shapes import random_projection
from dsa_edge.ops.operators.embed import EMBED
from dsa_edge.ops.operators.head import HEAD
from tests.support.operators import assert_close, launched, lowered


def table(random, tokens, hidden):
    return dict(zip(("rows", "row_scales"), pack_table(random.standard_normal((tokens, hidden)) / 8), strict=True))


def test_embed_kernel_and_lowering_look_rows_up_or_take_an_embedding(gpu):
    weights, tokens = table(np.random.default_rng(0), 77, 288), np.array([76, 0, -1, 5], np.int32)
    expected, embeddings = unpack_table(weights["rows"], weights["row_scales"])[tokens], np.full((4, 288), np.nan, "f")
    expected[2] = embeddings[2] = np.arange(288)
    inputs = {"tokens": tokens, "embeddings": embeddings}
    on_gpu = launched(gpu, EMBED, weights | inputs, {"y": (4, 288), "reads_out": (4, 1)})
    for got in (lowered(EMBED, weights, inputs), on_gpu):
        np.testing.assert_array_equal(got["y"], expected)
        assert got["reads_out"].tolist() == [[0]] * 4


@pytest.mark.parametrize(("vocabulary", "buckets"), [(67, 67), (1001, 13), (2300, 2100)])
@pytest.mark.parametrize(("gated", "last"), [(0, 0), (1, 0.9), (1, -0.8)])
def test_head_rescores_the_best_of_each_bucket(gpu, vocabulary, buckets, gated, last):
    random = np.random.default_rng(1)
    weights = random_projection(random, 160, round_up(vocabulary, 32), 1.0) | table(random, vocabulary, 160)
    weights["norm"] = random.uniform(0.5, 1.5, 160).astype(np.float32)
    x = random.standard_normal((3, 160), np.float32)
    normed = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * weights["norm"]
    weights["saliency"], thresholds = random.uniform(0.5, 2, 160).astype("f"), np.array([[0.3], [0], [last]], "f")
    keep = np.abs(normed - weights["mean"]) * weights["saliency"] >= gated * thresholds
    scan = (normed - weights["mean"]) * keep @ WeightFormat().matrix(prefixed("w", weights), "w") + weights["bias"]
    expected, fine = scan[:, :vocabulary], normed @ unpack_table(weights["rows"], weights["row_scales"]).T
    floors = -np.inf, -np.inf, expected[2].max() + last if last < 0 else -np.inf
    for row, bucket in np.ndindex(3, buckets):
        token = bucket + buckets * expected[row, bucket::buckets].argmax()
        if expected[row, token] >= floors[row]:
            expected[row, token] = fine[row, token]

    attributes, wanted = {"epsilon": 1e-5, "buckets": buckets, "scale_type": 0, "gated": gated}, np.array([2, 0], "i")
    attributes["soft_cap"] = 0.0
    inputs = {"x": x, "logit_rows": wanted, "threshold": thresholds[wanted]}
    on_gpu = launched(
        gpu, HEAD, weights | inputs, {"y": (2, vocabulary)} | ({"reads_out": (2, 1)} if gated else {}), **attributes
    )
    for got, tolerance in ((lowered(HEAD, weights, inputs, **attributes), 1e-5), (on_gpu, 2e-3)):
        assert_close(got["y"], expected[wanted], tolerance)
        if gated:
            assert (
                got["reads_out"][:, 0].tolist() == (keep[wanted].sum(axis=1) * round_up(vocabulary, 32) // 2).tolist()
            )
