"""The operators of a mixture of experts, against their definitions."""

from dataclasses import replace

import numpy as np
import pytest

from dsa_edge.description.tensors import prefixed
from dsa_edge.description.weights import Projection, WeightFormat
from dsa_edge.evaluate.shapes import random_projection, random_saliency
from dsa_edge.export.model.stack import stacked
from dsa_edge.ops.operators.experts import EXPERT_LINEAR, JOIN_EXPERTS, ROUTE_EXPERTS
from dsa_edge.ops.step import PROMPT
from tests.support.operators import assert_close, clear_of_ties, int8_product, launched, lowered, put, untie_weights


def normed(x, norm):
    return x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-6) * norm


@pytest.mark.parametrize(
    ("rows", "routed", "chosen", "shared", "renormalized"), [(1, 5, 5, 0, 1), (11, 70, 8, 2, 1), (3, 256, 4, 0, 0)]
)
def test_a_row_takes_its_best_experts_and_a_tie_goes_to_the_first(gpu, rows, routed, chosen, shared, renormalized):
    rng = np.random.default_rng(0)
    router = (rng.normal(size=(routed + shared, 160)) / 8).astype(np.float16)
    router[routed // 2 : routed // 2 * 2] = router[: routed // 2]
    router[routed - 1] = router[0]
    weights = {"router": router, "norm": rng.uniform(0.5, 2, 160).astype(np.float32)}
    inputs = {"x": 1e4 * rng.standard_normal((rows, 160), np.float32), "threshold": rng.random((rows, 1), np.float32)}
    scores = (normed(inputs["x"].astype(float), weights["norm"])[:, None] * router).sum(axis=2)
    best = np.argsort(-scores[:, :routed], axis=1, kind="stable")[:, :chosen]
    shares = np.take_along_axis(np.exp(scores), best, axis=1)
    shares /= (shares if renormalized else np.exp(scores[:, :routed])).sum(axis=1, keepdims=True)
    shares = np.hstack([shares, 1 / (1 + np.exp(-scores[:, routed:]))])
    experts = np.hstack([best, np.tile(np.arange(routed, routed + shared), (rows, 1))])

    attributes = {"chosen": chosen, "shared": shared, "renormalized": renormalized, "epsilon": 1e-6}
    shapes = dict.fromkeys(("experts", "weights", "thresholds"), experts.shape)
    by_kernels = launched(gpu, ROUTE_EXPERTS, inputs | weights, shapes, **attributes)
    for found in (lowered(ROUTE_EXPERTS, weights, inputs, **attributes), by_kernels):
        np.testing.assert_array_equal(found["experts"].view(np.int32), experts)
        np.testing.assert_allclose(found["weights"], shares, rtol=1e-4)
        np.testing.assert_allclose(found["thresholds"], inputs["threshold"] / shares, rtol=1e-4)


def test_scores_that_are_not_numbers_still_choose_experts_that_exist(gpu):
    tensors = {"x": np.full((1, 32), np.nan, np.float32), "threshold": np.ones((1, 1), np.float32)}
    tensors |= {"router": np.ones((40, 32), np.float16), "norm": np.ones(32, np.float32)}
    shapes = dict.fromkeys(("experts", "weights", "thresholds"), (1, 3))
    found = launched(gpu, ROUTE_EXPERTS, tensors, shapes, chosen=3, shared=0, renormalized=1, epsilon=1e-6)
    assert found["experts"].view(np.int32).tolist() == [[0, 1, 2]]


def stack_and_inputs(projection, rows, gated):
    """Every row chooses expert 0, and none the last. A threshold lies in the widest gap near its pair's median."""
    rng = np.random.default_rng(rows)
    sizes = projection.inputs, projection.outputs, 1.0, projection.format, projection.fine
    matrices = [
        random_projection(rng, *sizes) | {"saliency": random_saliency(rng, projection)}
        for _ in range(projection.experts)
    ]
    weights = stacked(matrices) | {"norm": rng.uniform(0.5, 2, projection.inputs).astype(np.float32)}
    others = [1 + rng.permutation(projection.experts - 2)[: projection.chosen - 1] for _ in range(rows)]
    experts = rng.permuted(np.column_stack([np.zeros(rows, int), others]), axis=1).astype(np.int32)
    x = rng.standard_normal((rows, projection.inputs * (1 if projection.norm else projection.chosen)), np.float32)
    taken = (
        np.repeat(normed(x, weights["norm"]), projection.chosen, 0) if projection.norm else x.reshape(experts.size, -1)
    )
    form = projection.format
    thresholds, outputs, reads = [], [], []
    for values, expert in zip(taken, experts.ravel(), strict=True):
        own = prefixed("m", matrices[expert])
        centred = values[own.get("m.order", slice(None))] - own["m.mean"]
        spread = np.concatenate([centred[:size] for size in projection.plane_sizes])
        scores = np.abs(spread) * own["m.saliency"]
        middle = np.sort(scores)[len(scores) // 3 : 2 * len(scores) // 3]
        gap = np.diff(middle).argmax()
        thresholds.append(middle[gap : gap + 2].mean() * (gated and len(thresholds) % 5 != 4))
        scales = np.repeat(form.unpack_scales(own, "m"), 32, axis=0)
        planes = [
            plane.levels(form.unpack_plane(packed)[:, : projection.outputs].astype(float)) * scales[: len(packed)]
            for plane, packed in zip(form.planes, form.packed_planes(own, "m"), strict=False)
        ]
        y = (spread * (scores >= thresholds[-1])) @ np.concatenate(planes) + own["m.bias"]
        outputs.append(y if projection.activation == "none" else y[::2] / (1 + np.exp(-y[::2])) * y[1::2])
        reads.append((scores >= thresholds[-1]).sum() * projection.row_bytes)
    inputs = {"x": x, "experts": experts, "threshold": np.array(thresholds, np.float32).reshape(experts.shape)}
    return weights, inputs, np.reshape(outputs, (rows, -1)), np.reshape(reads, experts.shape)


INT8 = WeightFormat(scale_type="int8", graded=True)
GATE_UP = Projection("a", 160, 320, INT8, norm=True, activation="swiglu", fine=64, experts=7, chosen=3)
DOWN = Projection("b", 96, 96, WeightFormat(graded=True), experts=40, chosen=2)


@pytest.mark.parametrize(
    ("projection", "rows", "gated"),
    [(GATE_UP, rows, True) for rows in (1, 3, 16, 17)] + [(DOWN, 1, True), (DOWN, 6, False), (DOWN, 140, False)],
)
def test_each_pair_gets_its_own_experts_gated_product(gpu, projection, rows, gated):
    weights, inputs, expected, reads = stack_and_inputs(projection, rows, gated)
    attributes = projection.attributes(1e-6)
    shapes = {"y": expected.shape, "reads_out": reads.shape}
    by_lowering = lowered(EXPERT_LINEAR, weights, inputs, **attributes)
    by_kernels = launched(gpu, EXPERT_LINEAR, inputs | weights, shapes, **attributes)
    for found, tolerance in ((by_lowering, 1e-5), (by_kernels, 2e-3)):
        assert_close(found["y"], expected, tolerance)
        np.testing.assert_array_equal(found["reads_out"], reads)


def test_a_prompt_s_pairs_take_their_experts_in_int8(gpu):
    projection = replace(GATE_UP, activation="none", int8_prefill=True)
    weights, inputs, exact, reads = stack_and_inputs(projection, 70, False)
    inputs["threshold"][:] = PROMPT
    inputs["x"] = clear_of_ties(70, projection.inputs) / weights["norm"]
    untie_weights(weights)
    shapes = {"y": exact.shape, "reads_out": reads.shape}
    found = launched(gpu, EXPERT_LINEAR, inputs | weights, shapes, **projection.attributes(1e-6))["y"]
    for expert in range(projection.experts - 1):
        own = {f"m.{name}": values[expert] for name, values in weights.items() if name != "norm"}
        rows, places = np.nonzero(inputs["experts"] == expert)
        centred = normed(inputs["x"][rows], weights["norm"])[:, own["m.order"]]
        expected = int8_product(centred, INT8, own, "m") + own["m.bias"]
        assert_close(found.reshape(70, projection.chosen, -1)[rows, places], expected, 5e-4)


@pytest.mark.parametrize("rows", [1, 8])
def test_an_expert_is_read_once_for_all_its_rows_and_not_at_all_without_any(emulated_gpu, rows):
    weights, inputs, expected, reads = stack_and_inputs(GATE_UP, rows, False)
    codes = put(emulated_gpu, weights["codes"])
    shapes = {"y": expected.shape, "reads_out": reads.shape}
    with emulated_gpu.copies() as addresses:
        launched(emulated_gpu, EXPERT_LINEAR, inputs | weights | {"codes": codes}, shapes, **GATE_UP.attributes(1e-6))
    offsets = np.array(addresses, np.int64) - codes.address
    each = weights["codes"][0].nbytes
    copies = np.bincount(offsets[(offsets >= 0) & (offsets < weights["codes"].nbytes)] // each, minlength=7)
    assert (copies == copies[0] * np.isin(np.arange(7), inputs["experts"])).all()
    assert each <= 16 * copies[0] < 2 * each  # a tile past the last output reads that piece again


@pytest.mark.parametrize("residual", [0, 1])
def test_the_experts_outputs_and_reads_are_added_up(gpu, residual):
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 5 * 1056), "weights": (3, 5), "residual": (3, 1056), "reads": (3, 1)}
    t = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    t |= {name: rng.random((3, 5), np.float32) for name in ("first_reads", "second_reads")}
    expected = np.einsum("rch,rc->rh", t["x"].reshape(3, 5, -1), t["weights"]) + residual * t["residual"]
    by_kernel = launched(gpu, JOIN_EXPERTS, t, {"y": (3, 1056), "reads_out": (3, 1)}, residual=residual)
    for found in (lowered(JOIN_EXPERTS, {}, t, residual=residual), by_kernel):
        assert_close(found["y"], expected, 1e-6)
        assert_close(
            found["reads_out"], t["reads"] + (t["first_reads"] + t["second_reads"]).sum(1, keepdims=True), 1e-6
        )
