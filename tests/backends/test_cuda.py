import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dsa_edge
from dsa_edge.backends import plan, timing
from dsa_edge.backends.cuda import CudaBackend, StarvedBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill, score
from dsa_edge.description.tensors import round_up
from dsa_edge.evaluate.shapes import random_graph, transformer
from dsa_edge.ops.launching import Buffer, Kernel, Launch
from dsa_edge.ops.sample import Sampling, sample
from dsa_edge.ops.step import ALWAYS, NEVER, Profile, Span, Sparsity
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.operators import assert_close, get
from tests.support.rows import Row, decode, run

SHAPE = transformer(96, (2, 2, 16), [160, 32], 45, max_context=64, tied=False)
GRAPH = random_graph(SHAPE)
TOKENS = np.random.default_rng(0).integers(45, size=64).tolist()


@pytest.fixture
def backend(gpu, monkeypatch):
    monkeypatch.setattr(plan, "PREFILL_ROWS", 20)
    return CudaBackend(GRAPH, 64, gpu)


@pytest.fixture
def reference():
    return OrtBackend(GRAPH, 64, exact=True)


def test_dense_prefill_and_decode_equal_the_reference(backend, reference):
    assert_close(prefill(backend, TOKENS[:61], 0), prefill(reference, TOKENS[:61], 0), 5e-3)
    for position in range(61, 64):
        got, expected = (decode(each, TOKENS[position], position, Sparsity()) for each in (backend, reference))
        assert_close(got[0], expected[0], 5e-3)
        assert got[1] == expected[1] == 1


def test_scoring_gates_and_routes_as_the_reference_does(backend, reference):
    sparsity = Sparsity(0.3, attention_budget=8)
    (hidden, rates), (expected, expected_rates) = (score(each, TOKENS, 50, sparsity) for each in (backend, reference))
    assert rates[:50].tolist() == [1] * 50
    assert 0.5 < rates[50:].mean() < 0.9
    assert rates[50:].mean() == pytest.approx(expected_rates[50:].mean(), abs=0.01)
    assert_close(hidden[:50], expected[:50], 5e-3)
    errors = np.linalg.norm(hidden - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors[50:]) < 0.05  # a gate that rounding flips moves a row, and those after it
    assert_close(backend.logits(expected[-2:]), reference.logits(expected[-2:]))


def test_a_prompt_gives_the_same_bits_however_much_of_it_was_cached(backend):
    whole = prefill(backend, TOKENS[:41], 0)
    for cached in (1, 17, 40):
        decode(backend, 3, 41, Sparsity(0.5))
        np.testing.assert_array_equal(prefill(backend, TOKENS[:41], cached), whole)


@pytest.mark.parametrize("length", [1, 2, 8, 9])
def test_a_short_prompt_leaves_the_same_rows_as_the_start_of_a_long_one(backend, length):
    whole = prefill(backend, TOKENS[:30], 0)
    prefill(backend, TOKENS[:length], 0)
    np.testing.assert_array_equal(prefill(backend, TOKENS[:30], length), whole)


def test_short_prompts_of_any_length_share_a_few_captured_graphs_and_keep_their_bits(gpu, monkeypatch):
    def prompts(backend):
        results = []
        for cached, length in (0, 18), (0, 31), (31, 64), (3, 60), (40, 60), (59, 60):
            results.append(prefill(backend, TOKENS[:length], cached))
        return results

    backend = CudaBackend(GRAPH, 64, gpu)
    at_the_start = len(backend._captured)
    captured = prompts(backend)
    assert len(backend._captured) == at_the_start + 2  # for 32 rows and for 64
    monkeypatch.setattr(CudaBackend, "_captures_prompts", False)
    np.testing.assert_array_equal(captured, prompts(CudaBackend(GRAPH, 64, gpu)))


def test_one_captured_graph_serves_every_rate_and_repeats_exactly(backend):
    prefill(backend, TOKENS[:50], 0)
    steps = [decode(backend, 7, 50, Sparsity(threshold, 8)) for threshold in (0.2, 0.6, 0.2)]
    assert steps[1][1] < steps[0][1] == steps[2][1] < 1
    np.testing.assert_array_equal(steps[0][0], steps[2][0])


def test_a_token_sampled_on_the_gpu_is_the_one_that_the_host_samples_from_its_logits(backend):
    prefill(backend, TOKENS[:50], 0)
    row = Span([7], 50, Sparsity(0.2, 8), logits=[0])
    logits, rate = decode(backend, 7, 50, row.sparsity)
    ways = [Sampling(), Sampling(1, 1, 0.99), Sampling(2, 0.9, 0.95, top_k=20)]
    results = [backend.step([row], [sampling]) for sampling in ways]
    sampled = [(*result.tokens, *result.rates) for result in results]
    assert sampled == [(sample(logits, sampling), rate) for sampling in ways] and len(set(sampled)) == 3
    hidden = backend.step([Span([9], 50, logits=[0])], [Sampling()], hidden=True).hidden.copy()
    np.testing.assert_array_equal(hidden, run(backend, [Row(9, 50)]).hidden)


def test_a_breakdown_charges_each_launch_to_its_kernel_or_projection(monkeypatch):
    gpu, clock = EmulatedGpu(), []
    monkeypatch.setattr(gpu, "launch", lambda launch: clock.append(launch.kernel.name))
    monkeypatch.setattr(timing.time, "perf_counter", lambda: len(clock))  # a launch takes a second
    backend = CudaBackend(GRAPH, 64, gpu)
    in_layers = dict.fromkeys(["qkv", "append", "route", "attend", "out", "gate_up", "down"], 2)
    assert backend.step_breakdown() == {"embed": 1, **in_layers, "head": 1, "rescore": 1, "sample": 1}
    assert backend.step_seconds() == 18
    assert backend.read_ceiling() == backend.footprint.weights // 16 * 16


def test_a_starved_back_end_gives_the_same_bits_from_host_memory(gpu, monkeypatch):
    pinned, pin = [], gpu.pinned
    monkeypatch.setattr(gpu, "pinned", lambda size: pinned.append(pin(size)) or pinned[-1])
    backends = CudaBackend(GRAPH, 64, gpu), StarvedBackend(GRAPH, 64, gpu)
    np.testing.assert_array_equal(*(prefill(each, TOKENS[:40], 0) for each in backends))
    np.testing.assert_array_equal(*(decode(each, 3, 40, Sparsity(0.2, 8))[0] for each in backends))
    matrices = [array for name, array in GRAPH.weights.items() if name.endswith((".codes", ".scales", ".rows"))]
    (host,) = (block for block in pinned if block.ctypes.data == backends[1]._on_host[0])
    assert all(array.tobytes() in host.tobytes() for array in matrices)
    host[sum(round_up(array.nbytes, 256) for array in matrices) :] = 0  # the cache
    assert not np.array_equal(*(decode(each, 3, 40, Sparsity())[0] for each in backends))


@pytest.mark.parametrize("sms", [2, 8])
def test_a_green_context_confines_a_captured_graph(real_gpu, tmp_path, sms):
    source = tmp_path / "where.cu"
    source.write_text(
        'extern "C" __global__ void where(int* sm) { asm("mov.u32 %0, %%smid;" : "=r"(sm[blockIdx.x])); }'
    )
    gpu = real_gpu(min(sms, real_gpu().sms))
    out = Buffer(gpu.allocate(4 * 4096), (4096,))
    gpu.capture(lambda: gpu.launch(Launch(Kernel(str(source), "where"), (4096, 1), 1024, (out,))))()
    assert len(set(get(gpu, out, np.int32))) == gpu.sms <= sms


def test_closing_leaves_no_dead_context_for_other_libraries(real_gpu):
    from cuda.bindings import driver

    real_gpu(min(8, real_gpu().sms)).close()
    assert int(driver.cuCtxGetCurrent()[1]) == 0


def test_a_blocking_wait_gives_the_same_logits(real_gpu):
    spinning, sleeping = (CudaBackend(GRAPH, 64, real_gpu(blocking=blocking)) for blocking in (False, True))
    np.testing.assert_array_equal(*(prefill(each, TOKENS[:30], 0) for each in (spinning, sleeping)))
    np.testing.assert_array_equal(*(decode(each, 3, 30, Sparsity(0.2))[0] for each in (spinning, sleeping)))


def test_too_many_sms_is_refused(real_gpu):
    with pytest.raises(dsa_edge.DsaEdgeError, match="--sms 9999 is out of range"):
        real_gpu(9999)


def test_a_model_answers_alike_from_any_thread(real_gpu, bundle):
    with dsa_edge.load(bundle.path) as model, ThreadPoolExecutor() as pool:
        assert model.backend.name == "cuda"
        assert pool.submit(model.generate, "Hi", max_tokens=20).result() == model.generate("Hi", max_tokens=20)


def test_running_on_the_gpu_imports_no_framework(real_gpu, bundle):
    code = (
        f"import sys, dsa_edge; dsa_edge.load({str(bundle.path)!r}, backend='cuda').generate('Hi'); print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "dsa_edge.backends.driver" in modules
    assert not modules & {"torch", "cupy", "transformers", "onnxruntime"}


def test_bypassed_blocks_equal_the_reference_and_count_in_the_rate(gpu):
    graph = random_graph(SHAPE.with_options(bypass=True))
    backends = CudaBackend(graph, 64, gpu), OrtBackend(graph, 64, exact=True)
    first, second = (3 * SHAPE.hidden * neurons / SHAPE.layer_weights for neurons in SHAPE.neurons)
    for cutoffs, rate in (((), 1), ((ALWAYS, NEVER), 1 - first), ((ALWAYS, ALWAYS), 1 - first - second)):
        got, expected = (score(each, TOKENS[:6], 4, Sparsity(cutoffs=cutoffs)) for each in backends)
        assert_close(got[0], expected[0], 5e-3)
        assert got[1].tolist() == pytest.approx([1] * 4 + [rate] * 2) == expected[1].tolist()


def test_a_profile_is_switched_to_and_from_between_steps(backend, reference):
    shifted = {name: array + 0.1 for name, array in GRAPH.weights.items() if name.endswith(("down.mean", "out.bias"))}
    profile, logits = Profile("p", {}, shifted, np.zeros(0)), []
    for each in (backend, reference):
        prefill(each, TOKENS[:5], 0)
        logits.append([decode(each, 7, 5, Sparsity(profile=p))[0] for p in (None, profile, None, profile)])
    assert_close(np.array(logits[0]), np.array(logits[1]), 5e-3)
    assert_close(*(run(each, [Row(7, 5, Sparsity(profile=profile))]).hidden for each in (backend, reference)), 5e-3)
    assert (logits[0][0] == logits[0][2]).all() and np.abs(logits[0][0] - logits[0][1]).max() > 0.05


def test_requests_with_a_profile_load_it_once_and_it_never_changes_a_prompts_bits(backend, gpu, monkeypatch):
    shifted = {name: array + 0.1 for name, array in GRAPH.weights.items() if name.endswith("down.mean")}
    sparsity, plain = Sparsity(0.1, profile=Profile("p", {}, shifted, np.zeros(0))), prefill(backend, TOKENS[:5], 0)
    uploaded, upload = [], gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda address, array: (uploaded.append(array), upload(address, array)))
    for _ in range(3):
        np.testing.assert_array_equal(prefill(backend, TOKENS[:5], 0), plain)
        decode(backend, 7, 5, sparsity)
    assert sum(array is shifted["layers.0.down.mean"] for array in uploaded) == 1
