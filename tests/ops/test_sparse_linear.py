import ctypes
import mmap

import numpy as np
import pytest

from dsa_edge.description.tensors import ceil_div, round_up
from dsa_edge.description.weights import Projection, WeightFormat, dequantize
from dsa_edge.evaluate.shapes import random_projection
from dsa_edge.ops import int4
from dsa_edge.ops.int4 import Tiling
from dsa_edge.ops.launching import Buffer
from dsa_edge.ops.operators.sparse_linear import SPARSE_LINEAR, projection_attributes
from dsa_edge.ops.step import ALWAYS
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.operators import assert_close, launched, lowered, put

EPSILON = 1e-5


NORM, NORM_SWIGLU, RESIDUAL = {"norm": True}, {"norm": True, "activation": "swiglu"}, {"residual": True}
NORM_GEGLU = {"norm": True, "activation": "geglu"}


class Case:
    def __init__(self, inputs, outputs, options, rows=1, scale_type="float16", bypassable=False):
        random = np.random.default_rng(inputs + outputs)
        self.spec = Projection("p", inputs, outputs, WeightFormat(scale_type=scale_type), **options)
        self.rows, self.attributes = rows, projection_attributes(self.spec, EPSILON, bypassable)
        self.width = outputs if self.spec.activation == "none" else outputs // 2
        self.weights = random_projection(random, inputs, outputs, 1.0, self.spec.format)
        self.weights["saliency"] = random.uniform(0.5, 2, inputs).astype(np.float32)
        self.weights["bias"] = random.standard_normal(outputs, np.float32) / 4
        self.inputs = {"x": random.standard_normal((rows, inputs), np.float32), "reads": np.full((rows, 1), 64, "f")}
        if self.spec.residual:
            self.inputs["residual"] = random.standard_normal((rows, outputs), np.float32)
        if self.spec.norm:
            self.weights["norm"] = random.uniform(0.5, 1.5, inputs).astype(np.float32)

    def centred(self):
        x = self.inputs["x"].astype(np.float64)
        if self.spec.norm:
            x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + EPSILON) * self.weights["norm"]
        return x - self.weights["mean"]

    def clear_threshold(self, share, row=0):
        """In the widest gap between a row's scores near the one that keeps `share` of its inputs."""
        scores = np.sort(np.abs(self.centred()[row]) * self.weights["saliency"])
        near = scores[max(int(len(scores) * (1 - share)) - 4, 0) :][:8]
        at = np.diff(near).argmax()
        return near[at : at + 2].mean() if share < 1 else 0

    def mixed_thresholds(self):
        return [self.clear_threshold((0.6, 1, 0.3)[row % 3], row) for row in range(self.rows)]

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


@pytest.mark.parametrize("scale_type", ["float16", "int8"])
@pytest.mark.parametrize("options", [NORM, NORM_SWIGLU, NORM_GEGLU, RESIDUAL, {}, NORM | RESIDUAL])
def test_lowering_follows_the_definition_and_gates_each_row_by_its_own_threshold(options, scale_type):
    case = Case(96, 64, options, 5, scale_type)
    thresholds, x = case.mixed_thresholds(), case.centred()
    keep = np.abs(x) * case.weights["saliency"] >= np.array(thresholds)[:, None]
    scales = case.weights["scales"]
    if scale_type == "int8":
        scales = scales.view(np.int8) * case.weights["scale_units"]
    y = (x * keep) @ dequantize(case.weights["codes"], scales) + case.weights["bias"]
    if options == NORM_SWIGLU:
        y = y[:, 0::2] / (1 + np.exp(-y[:, 0::2])) * y[:, 1::2]
    if options == NORM_GEGLU:
        gate = y[:, 0::2]
        y = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * y[:, 1::2]
    got = case.lowered(thresholds)
    assert_close(got["y"], y + case.inputs.get("residual", 0), 1e-5)
    assert got["reads_out"][:, 0].tolist() == (64 + keep.sum(axis=1) * 64).tolist()


@pytest.mark.parametrize("share", [1, 0.75, 0.1])
@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [(32, 32, NORM), (576, 960, NORM), (288, 2368, NORM_SWIGLU), (1184, 160, RESIDUAL), (8224, 96, RESIDUAL)],
)
def test_decode_kernel_equals_the_lowering(gpu, inputs, outputs, options, share):
    case = Case(inputs, outputs, options)
    got = case.check(gpu, case.clear_threshold(share))
    assert (got["reads_out"].item() - 64) / (inputs * outputs) == pytest.approx(share, abs=5 / inputs)


@pytest.mark.parametrize(
    ("outputs", "tiling"),
    [
        (640, Tiling(128, team=1, teams=2, blocks=2)),
        (352, Tiling(128, team=3, teams=2, blocks=1)),
        (608, Tiling(256, team=2, teams=2, blocks=1)),
        (320, Tiling(64, team=2, teams=3, blocks=1)),
        (224, Tiling(64, team=4, teams=1, blocks=3)),
    ],
)
def test_any_tiling_streams_across_long_short_and_empty_lists(gpu, monkeypatch, outputs, tiling):
    monkeypatch.setattr(int4, "choose_tiling", lambda *_: tiling)
    case = Case(5 * 256, outputs, NORM_SWIGLU)
    case.weights["saliency"][256 + 17 : 3 * 256 + 250] = 0
    case.check(gpu, 1e-9)


@pytest.mark.parametrize("sms", [4, 8, 14, 16, 20])
@pytest.mark.parametrize(("inputs", "outputs"), [(2048, 2048), (2048, 16384), (8192, 2048), (2048, 128256)])
def test_a_tiling_spreads_the_outputs_over_any_boards_sms(sms, inputs, outputs):
    tiling = int4.choose_tiling(inputs, outputs, sms, 163 * 1024, False)
    busiest = round_up(ceil_div(outputs, tiling.blocks), tiling.columns * tiling.teams)
    assert tiling.blocks <= sms and busiest <= 1.3 * round_up(ceil_div(outputs, sms), 128)


def test_wide_tiles_are_taken_only_where_memory_is_the_wall_and_every_sm_gets_several():
    def columns(outputs, memory_bound):
        return int4.choose_tiling(2048, outputs, 16, 163 * 1024, memory_bound).columns

    assert [columns(16384, True), columns(16384, False), columns(3072, True)] == [256, 128, 128]


@pytest.mark.parametrize("team", [1, 2])
def test_a_lone_warp_and_a_team_both_add_the_residual(gpu, monkeypatch, team):
    monkeypatch.setattr(int4, "choose_tiling", lambda *_: Tiling(64, team, teams=2, blocks=1))
    Case(512, 224, RESIDUAL).check(gpu, 0)


@pytest.mark.parametrize("rows", [3, 7])
@pytest.mark.parametrize(
    ("outputs", "tiling"),
    [
        (640, Tiling(128, team=1, teams=2, blocks=2)),
        (352, Tiling(128, team=3, teams=2, blocks=1)),
        (320, Tiling(64, team=2, teams=3, blocks=1)),
        (224, Tiling(64, team=4, teams=1, blocks=3)),
        (672, Tiling(256, team=2, teams=1, blocks=2)),
    ],
)
def test_a_few_rows_stream_across_tiles_with_any_tiling_and_an_odd_group(gpu, monkeypatch, outputs, tiling, rows):
    monkeypatch.setattr(int4, "choose_tiling", lambda *_: tiling)
    case = Case(11 * 32, outputs, NORM | RESIDUAL, rows, "int8")
    case.check(gpu, case.mixed_thresholds())


def test_a_few_rows_take_wide_tiles_with_fp16_scales_too(gpu, monkeypatch):
    monkeypatch.setattr(int4, "choose_tiling", lambda *_: Tiling(256, team=1, teams=2, blocks=1))
    case = Case(160, 576, NORM_SWIGLU, 4)
    case.check(gpu, case.mixed_thresholds())


@pytest.mark.parametrize("rows", [4, 8])
def test_none_of_a_few_rows_changes_a_bit_of_another(gpu, rows):
    case = Case(288, 160, NORM_SWIGLU, rows)
    thresholds = case.mixed_thresholds()
    before = case.launched(gpu, thresholds)["y"]
    case.inputs["x"][1], thresholds[2] = np.nan, ALWAYS
    np.testing.assert_array_equal(
        np.delete(case.launched(gpu, thresholds)["y"], [1, 2], 0), np.delete(before, [1, 2], 0)
    )


def test_a_closed_gate_leaves_the_bias(gpu):
    case = Case(288, 96, NORM)
    got = case.launched(gpu, 1e9)
    np.testing.assert_array_equal(got["y"][0], case.weights["bias"])
    assert got["reads_out"].item() == 64


@pytest.mark.parametrize("scale_type", ["float16", "int8"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "options"),
    [
        (2, 32, 32, NORM),
        (4, 608, 1184, NORM_SWIGLU),
        (8, 288, 160, RESIDUAL),
        (5, 576, 288, NORM_SWIGLU),
        (9, 32, 32, {}),
        (131, 160, 288, NORM_SWIGLU),
        (67, 576, 96, RESIDUAL),
    ],
)
def test_any_number_of_rows_equals_the_lowering_dense_and_gated(gpu, rows, inputs, outputs, options, scale_type):
    case = Case(inputs, outputs, options, rows, scale_type)
    reads = case.check(gpu, case.mixed_thresholds())["reads_out"]
    assert reads[0] < reads[1] == 64 + inputs * outputs


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_activations_beyond_the_range_of_fp16(gpu, rows, size):
    case = Case(288, 96, RESIDUAL, rows)
    case.inputs["x"] *= size
    for zeroed in (case.inputs["residual"], case.weights["mean"], case.weights["bias"]):
        zeroed[:] = 0
    case.check(gpu, 0)


def test_a_skipped_row_is_never_loaded(gpu):
    """The skipped rows have no memory: a load is a fault in the emulator and under compute-sanitizer."""
    case, present = Case(288, 2 * mmap.PAGESIZE, RESIDUAL), 45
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
    assert got["reads_out"].item() == 64 + present * 2 * mmap.PAGESIZE


@pytest.mark.parametrize("options", [NORM_SWIGLU, RESIDUAL])
def test_a_bypassed_projection_reads_no_weight(gpu, options):
    """Its codes and scales are at address 0, where a load is a fault."""
    case = Case(288, 4160, options, bypassable=True)
    absent = {name: Buffer(0, case.weights[name].shape) for name in ("codes", "scales")}
    closed, usual = ALWAYS, case.clear_threshold(0.5)
    assert case.check(gpu, closed, **absent)["reads_out"].item() == 64
    assert case.check(gpu, usual)["reads_out"].item() > 64


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_geglu_kernels_equal_the_lowering_for_gates_of_any_size(gpu, rows):
    case = Case(96, 64, NORM_GEGLU, rows)
    case.check(gpu, 0)
    case.weights["bias"][:8] = -1e15, 10, -50, 10, 50, 10, 1e15, 10  # gate and up, for four neurons
    case.check(gpu, 0)
