import ctypes
import mmap

import numpy as np
import pytest

from dsa_edge.description.tensors import ceil_div, prefixed, round_up
from dsa_edge.description.weights import GROUP, Projection, WeightFormat
from dsa_edge.evaluate.shapes import random_projection, random_saliency
from dsa_edge.ops import linear_kernels
from dsa_edge.ops.launching import Buffer
from dsa_edge.ops.linear_kernels import Product, Tiling, choose_run_tiling, choose_tiling
from dsa_edge.ops.operators.sparse_linear import SPARSE_LINEAR, projection_attributes
from dsa_edge.ops.step import ALWAYS, PROMPT
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.operators import assert_close, clear_of_ties, int8_product, launched, lowered, put, untie_weights

EPSILON = 1e-5
ORIN_SHARED_BYTES = 163 * 1024

NORM, NORM_SWIGLU, RESIDUAL = {"norm": True}, {"norm": True, "activation": "swiglu"}, {"residual": True}
NORM_GEGLU = {"norm": True, "activation": "geglu"}

any_format = pytest.mark.parametrize("planes", [1, 2, 3])
plain_and_graded = pytest.mark.parametrize("planes", [1, 3])


class Case:
    """A projection and some rows. With 3 planes, about two fifths of the inputs are fine."""

    def __init__(self, inputs, outputs, options, rows=1, scale_type="float16", planes=1):
        random = np.random.default_rng(inputs + outputs)
        fine = round_up(2 * inputs // 5, GROUP) if planes == 3 else 0
        form = WeightFormat(scale_type=scale_type, graded=planes > 1)
        self.spec = Projection("p", inputs, outputs, form, fine=fine, **options)
        self.rows, self.attributes = rows, projection_attributes(self.spec, EPSILON)
        self.width = outputs if self.spec.activation == "none" else outputs // 2
        self.weights = random_projection(random, inputs, outputs, 1.0, form, fine)
        self.weights["saliency"] = random_saliency(random, self.spec)
        self.weights["bias"] = random.standard_normal(outputs, np.float32) / 4
        self.inputs = {"x": random.standard_normal((rows, inputs), np.float32), "reads": np.full((rows, 1), 64, "f")}
        self.inputs["chances"] = np.zeros((rows, 1), np.float32)
        if self.spec.residual:
            self.inputs["residual"] = random.standard_normal((rows, outputs), np.float32)
        if self.spec.norm:
            self.weights["norm"] = random.uniform(0.5, 1.5, inputs).astype(np.float32)

    def spread(self):
        """The centred input of each row of codes."""
        x = self.inputs["x"].astype(np.float64)
        if self.spec.norm:
            x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + EPSILON) * self.weights["norm"]
        x = x[:, self.weights.get("order", slice(None))] - self.weights["mean"]
        return np.concatenate([x[:, :size] for size in self.spec.plane_sizes], axis=1)

    def scores(self):
        x, chances = self.spread(), self.inputs["chances"]
        return np.where(chances > 0, np.sqrt((chances * x**2).sum(axis=0)), np.abs(x)) * self.weights["saliency"]

    def clear_threshold(self, share, row=0):
        """In the widest gap between a row's scores near the one that keeps `share` of its rows of codes."""
        scores = np.sort(self.scores()[row])
        near = scores[max(int(len(scores) * (1 - share)) - 4, 0) :][:8]
        at = np.diff(near).argmax()
        return near[at : at + 2].mean() if share < 1 else 0

    def mixed_thresholds(self):
        return [self.clear_threshold((0.6, 1, 0.3)[row % 3], row) for row in range(self.rows)]

    def share(self, chances):
        """Makes the first rows share a choice, and returns thresholds at which they agree."""
        self.inputs["chances"][: len(chances), 0] = np.divide(chances, sum(chances))
        return [self.clear_threshold(0.7)] * len(chances) + self.mixed_thresholds()[len(chances) :]

    def by_definition(self, thresholds):
        """The outputs, and the rows of codes that each row reads."""
        form, stored = self.spec.format, prefixed("p", self.weights)
        scales = form.unpack_scales(stored, "p").repeat(GROUP, axis=0)
        codes = [form.unpack_plane(plane)[:, : self.spec.outputs] for plane in form.packed_planes(stored, "p")]
        levels = [(4, 6.5), (1, 1.5), (0.25, 0.375)] if form.graded else [(1, 8)]
        planes = [
            (step * c.astype(float) - zero) * scales[: len(c)] for c, (step, zero) in zip(codes, levels, strict=False)
        ]
        keep = self.scores() >= np.array(thresholds)[:, None]
        return self.finished((self.spread() * keep) @ np.concatenate(planes)), keep

    def in_int8(self):
        """The outputs for a prompt, where each row and each output's weights are rounded to INT8."""
        stored = prefixed("p", self.weights)
        return self.finished(int8_product(self.spread()[:, : self.spec.inputs], self.spec.format, stored, "p"))

    def finished(self, product):
        y = product + self.weights["bias"]
        gate, up = y[:, 0::2], y[:, 1::2]
        if self.spec.activation == "swiglu":
            y = gate / (1 + np.exp(-gate)) * up
        if self.spec.activation == "geglu":
            y = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
        return y + self.inputs.get("residual", 0)

    def given(self, thresholds):
        return self.inputs | {"threshold": np.full(self.rows, thresholds, np.float32)[:, None]}

    def lowered(self, thresholds):
        return lowered(SPARSE_LINEAR, self.weights, self.given(thresholds), **self.attributes)

    def launched(self, gpu, thresholds, **replaced):
        shapes = {"y": (self.rows, self.width), "reads_out": (self.rows, 1)}
        return launched(gpu, SPARSE_LINEAR, self.weights | self.given(thresholds) | replaced, shapes, **self.attributes)

    def check(self, gpu, thresholds, **replaced):
        got, expected = self.launched(gpu, thresholds, **replaced), self.lowered(thresholds)
        assert_close(got["y"], expected["y"])
        np.testing.assert_array_equal(got["reads_out"], expected["reads_out"])
        return got


def with_tiling(monkeypatch, tiling):
    monkeypatch.setattr(linear_kernels, "choose_tiling", lambda *_: tiling)


@any_format
@pytest.mark.parametrize("scale_type", ["float16", "int8"])
@pytest.mark.parametrize("options", [NORM, NORM_SWIGLU, NORM_GEGLU, RESIDUAL, {}, NORM | RESIDUAL])
def test_lowering_follows_the_definition_and_gates_each_row_by_its_own_threshold(options, scale_type, planes):
    case = Case(96, 64, options, 5, scale_type, planes)
    for thresholds in (case.mixed_thresholds(), [0] * 5):
        y, keep = case.by_definition(thresholds)
        got = case.lowered(thresholds)
        assert_close(got["y"], y, 1e-5)
        assert got["reads_out"][:, 0].tolist() == (64 + keep.sum(axis=1) * (32 if planes == 1 else 16)).tolist()


def test_lowering_gives_rows_with_chances_one_choice_and_leaves_the_others_their_own():
    case = Case(160, 96, NORM, 5, planes=3)
    thresholds = case.share([1, 0.5, 0.2])
    y, keep = case.by_definition(thresholds)
    assert (keep[0] == keep[1]).all() and (keep[0] == keep[2]).all() and (keep[0] != keep[3]).any()
    assert_close(case.lowered(thresholds)["y"], y, 1e-5)


@any_format
@pytest.mark.parametrize("share", [1, 0.75, 0.1])
@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [(32, 32, NORM), (576, 960, NORM), (288, 2368, NORM_SWIGLU), (1184, 160, RESIDUAL), (8224, 96, RESIDUAL)],
)
def test_decode_kernel_equals_the_lowering(gpu, inputs, outputs, options, share, planes):
    case = Case(inputs, outputs, options, planes=planes)
    got = case.check(gpu, case.clear_threshold(share))
    assert (got["reads_out"].item() - 64) / case.spec.code_bytes == pytest.approx(share, abs=5 / inputs)


TILINGS = [
    (640, Tiling(128, team=1, teams=2, blocks=2)),
    (352, Tiling(128, team=3, teams=2, blocks=1, stages=3)),
    (608, Tiling(256, team=2, teams=2, blocks=1, stages=3)),
    (320, Tiling(64, team=2, teams=3, blocks=1)),
    (224, Tiling(64, team=4, teams=1, blocks=3)),
]


@plain_and_graded
@pytest.mark.parametrize(("outputs", "tiling"), TILINGS)
def test_any_tiling_streams_across_full_thin_and_empty_groups(gpu, monkeypatch, outputs, tiling, planes):
    with_tiling(monkeypatch, tiling)
    case = Case(39 * 32, outputs, NORM_SWIGLU, planes=planes)
    case.weights["saliency"][256 + 17 : 3 * 256 + 250] = 0  # so those inputs read their lower planes alone
    case.weights["saliency"][-100::3] = 0
    case.check(gpu, 1e-9)


@pytest.mark.parametrize("sms", [4, 8, 14, 16, 20])
@pytest.mark.parametrize(("inputs", "outputs"), [(2048, 2048), (2048, 16384), (8192, 2048), (2048, 128256)])
def test_a_tiling_spreads_the_outputs_over_any_boards_sms(sms, inputs, outputs):
    tiling = choose_tiling(Product(inputs, outputs), sms, ORIN_SHARED_BYTES, None)
    busiest = round_up(ceil_div(outputs, tiling.blocks), tiling.columns * tiling.teams)
    assert tiling.blocks <= sms and busiest <= 1.3 * round_up(ceil_div(outputs, sms), 128)


@pytest.mark.parametrize(
    ("outputs", "sms", "saturating_sms", "is_wide"),
    [(2048, 8, 8, True), (4096, 16, 16, True), (2048, 16, 16, False), (2048, 16, 2, True), (2048, 16, None, False)],
)
def test_a_tile_reads_whole_lines_unless_sms_would_idle_that_are_needed(outputs, sms, saturating_sms, is_wide):
    tiling = choose_tiling(Product(2048, outputs, 1024, True), sms, ORIN_SHARED_BYTES, saturating_sms)
    assert (tiling.columns == 256) == is_wide


@pytest.mark.parametrize(("sms", "warps"), [(4, 4), (8, 8)])
def test_two_experts_share_an_sm_only_where_they_outnumber_the_sms(sms, warps):
    product = Product(768, 2048, 384, True)
    tiling = choose_run_tiling(product, 8, sms, ORIN_SHARED_BYTES, sms)
    assert tiling.warps == warps and 8 // warps * (tiling.shared_bytes(product) + 1024) <= ORIN_SHARED_BYTES + 1024


def test_a_lone_row_too_wide_for_shared_memory_equals_the_lowering(gpu):
    case = Case(41 * 1024, 64, RESIDUAL, planes=3)
    assert Product(case.spec.inputs, 64, case.spec.fine, True).gated_bytes > gpu.max_shared_bytes
    case.check(gpu, case.clear_threshold(0.6))


@pytest.mark.parametrize("team", [1, 2])
def test_a_lone_warp_and_a_team_both_add_the_residual(gpu, monkeypatch, team):
    with_tiling(monkeypatch, Tiling(64, team, teams=2, blocks=1))
    Case(512, 224, RESIDUAL).check(gpu, 0)


@plain_and_graded
@pytest.mark.parametrize("rows", [3, 7, 13])
@pytest.mark.parametrize(("outputs", "tiling"), TILINGS)
def test_a_few_rows_stream_across_tiles_with_any_tiling(gpu, monkeypatch, outputs, tiling, rows, planes):
    with_tiling(monkeypatch, tiling)
    case = Case(11 * 32, outputs, NORM | RESIDUAL, rows, "int8", planes)
    case.check(gpu, case.mixed_thresholds())


@plain_and_graded
def test_a_few_rows_take_wide_tiles_with_fp16_scales_too(gpu, monkeypatch, planes):
    with_tiling(monkeypatch, Tiling(256, team=1, teams=2, blocks=1))
    case = Case(160, 576, NORM_SWIGLU, 4, planes=planes)
    case.check(gpu, case.mixed_thresholds())


@pytest.mark.parametrize(
    ("rows", "chances", "inputs"),
    [
        (2, [1, 1], 1056),
        (4, [1, 0.62, 0.38, 0.24], 1056),
        (8, [1, 0.9, 0.1, 0.1, 0.05], 1056),
        (9, 0.8 ** np.arange(9), 1056),
        (16, 0.8 ** np.arange(16), 2080),
        (16, 0.8 ** np.arange(15), 1056),
    ],
)
def test_rows_with_chances_share_one_choice_on_the_kernels(gpu, rows, chances, inputs):
    case = Case(inputs, 160, NORM, rows, "int8", planes=3)
    reads = case.check(gpu, case.share(chances))["reads_out"][: len(chances)]
    assert (reads == reads[0]).all() and reads[0] - 64 == pytest.approx(0.7 * case.spec.code_bytes, rel=0.01)


@plain_and_graded
@pytest.mark.parametrize("rows", [4, 8, 16])
def test_none_of_a_few_rows_changes_a_bit_of_another(gpu, rows, planes):
    case = Case(288, 160, NORM_SWIGLU, rows, planes=planes)
    thresholds = case.mixed_thresholds()
    before = case.launched(gpu, thresholds)["y"]
    case.inputs["x"][1], thresholds[2] = np.nan, ALWAYS
    np.testing.assert_array_equal(
        np.delete(case.launched(gpu, thresholds)["y"], [1, 2], 0), np.delete(before, [1, 2], 0)
    )


@plain_and_graded
@pytest.mark.parametrize("rows", [1, 3, 9, 17])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_reaches_every_output(gpu, rows, value, planes):
    case = Case(96, 64, RESIDUAL, rows, planes=planes)
    case.inputs["x"][0, 40] = value
    assert not np.isfinite(case.launched(gpu, 0.5)["y"][0]).any()


@plain_and_graded
def test_a_closed_gate_leaves_the_bias(gpu, planes):
    case = Case(288, 96, NORM, planes=planes)
    got = case.launched(gpu, 1e9)
    np.testing.assert_array_equal(got["y"][0], case.weights["bias"])
    assert got["reads_out"].item() == 64


@any_format
@pytest.mark.parametrize("scale_type", ["float16", "int8"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "options"),
    [
        (2, 32, 32, NORM),
        (4, 608, 1184, NORM_SWIGLU),
        (8, 288, 160, RESIDUAL),
        (5, 576, 288, NORM_SWIGLU),
        (9, 32, 32, {}),
        (16, 288, 160, NORM_SWIGLU),
        (17, 32, 32, {}),
        (131, 160, 288, NORM_SWIGLU),
        (67, 1056, 96, RESIDUAL),
    ],
)
def test_any_number_of_rows_equals_the_lowering_dense_and_gated(
    gpu, rows, inputs, outputs, options, scale_type, planes
):
    case = Case(inputs, outputs, options, rows, scale_type, planes)
    reads = case.check(gpu, case.mixed_thresholds())["reads_out"]
    assert reads[0] < reads[1] == 64 + case.spec.code_bytes
    assert (case.check(gpu, 0)["reads_out"] == reads[1]).all()


@plain_and_graded
@pytest.mark.parametrize("rows", [1, 3, 9, 17])
@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_activations_beyond_the_range_of_fp16(gpu, rows, size, planes):
    case = Case(288, 96, RESIDUAL, rows, planes=planes)
    case.inputs["x"] *= size
    for zeroed in (case.inputs["residual"], case.weights["mean"], case.weights["bias"]):
        zeroed[:] = 0
    case.check(gpu, 0)


@plain_and_graded
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_the_largest_products_do_not_overflow(gpu, rows, planes):
    case = Case(128, 64, {}, rows, planes=planes)
    case.inputs["x"][:] = 1.99999
    case.weights["mean"][:] = 0
    for name in {"codes", "fine_codes"} & set(case.weights):
        case.weights[name][:] = -1
    case.check(gpu, 0)


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_skipped_row_is_never_loaded(gpu, rows):
    """The skipped rows have no memory: a load is a fault in the emulator and under compute-sanitizer."""
    case, present = Case(288, 2 * mmap.PAGESIZE, RESIDUAL, rows), 45
    case.weights["saliency"][present:] = 0
    codes = case.weights["codes"]
    if isinstance(gpu, EmulatedGpu):
        pages = np.frombuffer(mmap.mmap(-1, codes.nbytes), np.int32).reshape(codes.shape)
        pages[:] = codes
        address, absent = pages.ctypes.data, pages[present:]
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(absent.ctypes.data), ctypes.c_size_t(absent.nbytes), 0) == 0
    else:
        address = put(gpu, codes[:present]).address
    got = case.check(gpu, 1e-9, codes=Buffer(address, codes.shape))
    assert (got["reads_out"] == 64 + present * mmap.PAGESIZE).all()


@pytest.mark.parametrize("rows", [1, 3, 8, 16])
@pytest.mark.parametrize("columns", [64, 128, 256])
def test_exactly_the_planes_that_any_row_chose_are_loaded(emulated_gpu, monkeypatch, columns, rows):
    with_tiling(monkeypatch, Tiling(columns, team=2, teams=2, blocks=1, stages=3))
    case = Case(288, 512, NORM, rows, "int8", planes=3)
    thresholds = case.share([1] * rows) if rows == 16 else [case.clear_threshold(0.3, row) for row in range(rows)]
    chosen = case.by_definition(thresholds)[1].any(axis=0)
    buffers = {name: put(emulated_gpu, case.weights[name]) for name in ("codes", "fine_codes")}
    with emulated_gpu.copies() as addresses:
        case.check(emulated_gpu, thresholds, **buffers)
    loaded = {}
    for name, buffer in buffers.items():
        places = buffer.address + np.arange(case.weights[name].nbytes) // 16 * 16
        times = np.searchsorted(sorted(addresses), places, "right") - np.searchsorted(sorted(addresses), places)
        loaded[f"p.{name}"] = times.astype(np.uint8).reshape(buffer.shape[0], -1)
    times = np.concatenate(case.spec.format.packed_planes(loaded, "p"))
    assert not chosen.all()
    np.testing.assert_array_equal(times, np.broadcast_to(chosen[:, None], times.shape))


@plain_and_graded
@pytest.mark.parametrize("options", [NORM_SWIGLU, RESIDUAL])
def test_a_bypassed_projection_reads_no_weight(gpu, options, planes):
    """Its codes and scales are at address 0, where a load is a fault."""
    case = Case(288, 4160, options, planes=planes)
    absent = {name: Buffer(0, case.weights[name].shape) for name in case.weights if name.endswith(("codes", "scales"))}
    closed, usual = ALWAYS, case.clear_threshold(0.5)
    assert case.check(gpu, closed, **absent)["reads_out"].item() == 64
    assert case.check(gpu, usual)["reads_out"].item() > 64


@pytest.mark.parametrize("rows", [1, 3, 9, 17])
def test_geglu_kernels_equal_the_lowering_for_gates_of_any_size(gpu, rows):
    case = Case(96, 64, NORM_GEGLU, rows)
    case.check(gpu, 0)
    case.weights["bias"][:8] = -1e15, 10, -50, 10, 50, 10, 1e15, 10  # gate and up, for four neurons
    case.check(gpu, 0)


IN_INT8 = {"int8_prefill": True}


@any_format
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "options"),
    [(17, 32, 32, {}), (131, 224, 288, NORM_SWIGLU), (47, 1056, 96, RESIDUAL), (70, 128, 160, NORM_GEGLU)],
)
def test_a_prompt_s_rows_and_weights_are_rounded_to_int8(gpu, rows, inputs, outputs, options, planes):
    case = Case(inputs, outputs, options | IN_INT8, rows, "int8", planes)
    assert_close(case.launched(gpu, PROMPT)["y"], case.lowered(PROMPT)["y"], 3e-2)
    untie_weights(case.weights)
    case.inputs["x"] = clear_of_ties(rows, inputs) / case.weights.get("norm", 1)
    got = case.launched(gpu, PROMPT)
    assert_close(got["y"], case.in_int8(), 5e-4)
    assert (got["reads_out"] == 64 + case.spec.code_bytes).all()


@plain_and_graded
@pytest.mark.parametrize(("inputs", "options"), [(4128, NORM), (32800, RESIDUAL)])
def test_a_long_row_is_staged_whole_by_more_threads_and_then_more_turns(gpu, inputs, options, planes):
    case = Case(inputs, 32, options | IN_INT8, 17, "int8", planes)
    case.check(gpu, case.mixed_thresholds())
    untie_weights(case.weights)
    case.inputs["x"] = clear_of_ties(17, inputs) / case.weights.get("norm", 1)
    assert_close(case.launched(gpu, PROMPT)["y"], case.in_int8(), 5e-4)


@plain_and_graded
def test_only_a_prompt_and_only_a_chosen_projection_takes_int8(gpu, planes):
    chosen = Case(96, 64, NORM | IN_INT8, 20, "int8", planes)
    other = Case(96, 64, NORM, 20, "int8", planes)
    in_fp16 = other.check(gpu, 0)["y"]
    np.testing.assert_array_equal(other.launched(gpu, PROMPT)["y"], in_fp16)
    np.testing.assert_array_equal(chosen.launched(gpu, 0)["y"], in_fp16)
    assert (chosen.launched(gpu, PROMPT)["y"] != in_fp16).mean() > 0.9
    chosen.check(gpu, chosen.mixed_thresholds())


@pytest.mark.parametrize("options", [{}, IN_INT8])
def test_a_prompt_s_row_has_the_same_bits_in_a_run_of_any_length(gpu, options):
    case = Case(160, 96, NORM_SWIGLU | options, 150, "int8", planes=3)
    whole = case.launched(gpu, PROMPT)["y"]
    for rows in (64, 17):
        case.rows = rows
        case.inputs = {name: values[-rows:] for name, values in case.inputs.items()}
        np.testing.assert_array_equal(case.launched(gpu, PROMPT)["y"], whole[-rows:])


@plain_and_graded
@pytest.mark.parametrize("code", [0, -1])
def test_int8_holds_the_largest_weights_and_rows_of_any_size(gpu, code, planes):
    case = Case(128, 64, IN_INT8, 17, "int8", planes)
    case.weights["mean"][:] = case.weights["bias"][:] = 0
    case.weights["scales"].view(np.int8)[:] = np.resize([127, -127, 1], 64)
    for name in {"codes", "fine_codes"} & set(case.weights):
        case.weights[name][:] = code
    case.inputs["x"][:4] = np.array([0, 1e-7, -1e7, np.nan])[:, None]
    got = case.launched(gpu, PROMPT)["y"]
    np.testing.assert_allclose(got[:3], case.in_int8()[:3], rtol=1e-3)
    assert np.isnan(got[3]).all() and np.isfinite(got[4:]).all()
