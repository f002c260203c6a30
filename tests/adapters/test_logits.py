"""An adapter that is applied at run time gives PEFT's logits."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import advance
from dsa_edge.bundle.adapters import open_adapters
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.adapter import add_adapter
from dsa_edge.export.pipeline import export
from dsa_edge.ops.step import Span
from tests.export.test_lossless import VARIANTS
from tests.support.adapters import TOKENS, save_adapter
from tests.support.operators import assert_close
from tests.support.tiny import save_checkpoint

PROMPT = TOKENS[0].tolist()
IN_LAYERS = r".*layers\.\d+\..*(_proj|proj_\w+|\.w\d|input_gate|projection|_linear)"
ADAPTERS = {
    "all": {"target_modules": IN_LAYERS, "r": 20, "use_rslora": True, "lora_alpha": 2},
    "few": {"target_modules": r".*\.(v_proj|qkv_proj|up_proj|w3|in_proj_b)", "seed": 2},
}
MAIN = ["three planes", "lfm2", "qwen3.5"]
OTHERS = ["granite 4", "gemma4, head size 512", "phi-4-mini, partial LongRoPE", "smollm3, YaRN", "qwen3"]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, quick_recipe):
    """Gives a lossless bundle's graph, and for no adapter and for each of its own, PEFT's logits."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("adapted")
        variant = {"on_grid": 4} | VARIANTS[name]
        model = save_checkpoint(folder / "model", **variant)
        (folder / "r.yaml").write_text(Path(quick_recipe).read_text() + "scales: float16\ncache: fp16\n")
        export(str(folder / "model"), folder / "bundle", str(folder / "r.yaml"), bits=variant["on_grid"])
        bundle = open_bundle(folder / "bundle")
        with torch.no_grad():
            logits = {None: model(TOKENS).logits[0].numpy()}
        for one, settings in ADAPTERS.items():
            logits[one] = save_adapter(folder / "model", folder / one, size=0.03, **settings).numpy()
            add_adapter(bundle, one, str(folder / one))
        adapters = open_adapters(bundle)
        return bundle.graph, [(adapters.get(one), values) for one, values in logits.items()]

    return make


@pytest.mark.parametrize("name", MAIN + OTHERS)
def test_the_lowering_gives_pefts_logits(adapted, name):
    graph, cases = adapted(name)
    backend = OrtBackend(graph, 32, exact=True)
    plain = cases[0][1]
    for adapter, expected in [*cases, cases[0]]:
        found = advance(backend, Span(PROMPT, 0, logits=range(len(PROMPT)), adapter=adapter)).logits
        assert not adapter or np.abs(expected - plain).max() > 0.01
        np.testing.assert_allclose(found, expected, atol=1e-4 + 2e-3 * np.abs(expected - plain).max())


@pytest.mark.parametrize("name", MAIN)
def test_each_back_end_gives_pefts_logits_alone_and_in_a_mixed_batch(adapted, name, start_backend):
    graph, cases = adapted(name)
    backend = start_backend(graph, 32, slots=3)
    tolerance = 6e-3 if name == "qwen3.5" else 3e-3

    def span(slot, start, stop):
        return Span(PROMPT[start:stop], start, slot=slot, logits=[stop - start - 1], adapter=cases[slot][0])

    for slot, (_, expected) in enumerate(cases):
        assert_close(advance(backend, span(slot, 0, 18), prefill=True).logits[0], expected[17], tolerance)
        assert_close(advance(backend, span(slot, 18, 19)).logits[0], expected[18], tolerance)
    for start, stop in ((19, 20), (20, 24)):
        mixed = advance(backend, *(span(slot, start, stop) for slot in range(3))).logits
        assert_close(mixed, np.array([expected[stop - 1] for _, expected in cases]), tolerance)
    assert backend.adapters.loads == 3  # the pool grew once, for the second


def test_a_prompt_with_an_adapter_has_the_same_bits_however_it_is_cut(adapted, gpu):
    graph, cases = adapted("three planes")
    backend = CudaBackend(graph, 32, gpu)
    whole = Span(PROMPT, 0, logits=[len(PROMPT) - 1], adapter=cases[1][0])
    at_once = advance(backend, whole, prefill=True).logits
    advance(backend, whole.part(0, 21), prefill=True)
    np.testing.assert_array_equal(advance(backend, whole.part(21, len(PROMPT)), prefill=True).logits, at_once)


def test_an_adapter_follows_the_powers_of_two_that_keep_a_cache_within_fp16(tmp_path, quick_recipe):
    def huge_keys_and_values(layers):
        attention = layers[0].self_attn
        attention.v_proj.weight *= 2**13
        attention.o_proj.weight /= 2**13
        attention.k_proj.weight *= 2**12
        attention.q_proj.weight /= 2**12

    for name, edit in (("plain", None), ("huge", huge_keys_and_values)):
        save_checkpoint(tmp_path / name, on_grid=4, **({"edit": edit} if edit else {}))
    expected = save_adapter(tmp_path / "plain", tmp_path / "lora", target_modules=IN_LAYERS).numpy()
    file = tmp_path / "lora/adapter_model.safetensors"
    tensors = safetensors.torch.load_file(file)
    for module, power in {"v": 13, "o": -13, "k": 12, "q": -12}.items():
        tensors[f"base_model.model.model.layers.0.self_attn.{module}_proj.lora_B.weight"] *= 2.0**power
    safetensors.torch.save_file(tensors, file)
    (tmp_path / "r.yaml").write_text(Path(quick_recipe).read_text() + "scales: float16\ncache: fp16\n")
    export(str(tmp_path / "huge"), tmp_path / "bundle", str(tmp_path / "r.yaml"), bits=4)
    bundle = open_bundle(tmp_path / "bundle")
    add_adapter(bundle, "one", str(tmp_path / "lora"), str(tmp_path / "huge"))
    span = Span(PROMPT, 0, logits=range(len(PROMPT)), adapter=open_adapters(bundle)["one"])
    assert_close(advance(OrtBackend(bundle.graph, 32, exact=True), span).logits, expected, 1e-3)
