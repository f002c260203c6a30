"""Images whose rows attend to each other in both directions: no cut, cache or pause may split one."""

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.plan import most_rows
from dsa_edge.backends.running import advance, prefill
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.ops.step import PromptRows, Span, Sparsity, routed_rows
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from tests.support.seeing import picture, save_seeing
from tests.support.tiny import edit_json

CONTEXT = 320
IMAGES = range(40, 110), range(126, 131)  # each lies across a multiple of 64
IMAGE = picture(90, 90)
TOKENS = np.random.default_rng(0).integers(250, size=150).tolist()


@pytest.fixture
def bundle(export_seeing):
    return export_seeing("gemma4_bidirectional")[0]


def rows_of(bundle, images=IMAGES):
    random = np.random.default_rng(1)
    width = bundle.manifest.architecture.embedding_width
    embeddings = {at: random.standard_normal(width, np.float32) for image in IMAGES for at in image}
    return PromptRows(embeddings, [(at, 0, 0) for at in range(len(TOKENS))], images)


def test_a_prompt_has_the_same_bits_from_every_start_that_a_slot_gives_back(bundle, start_backend):
    backend = start_backend(bundle.graph, CONTEXT)
    rows = rows_of(bundle)
    causal = prefill(backend, TOKENS, images=rows_of(bundle, ())).copy()
    whole = prefill(backend, TOKENS, images=rows).copy()
    assert np.abs(whole - causal).max() > 0.1
    starts = [backend.resume_point(0, length) for length in (40, 41, 109, 110, 128, 149)]
    assert starts == ([0, 0, 0, 110, 110, 131] if backend.alignment > 1 else [40, 40, 40, 110, 126, 149])
    for cached in (100, 129, 140):
        np.testing.assert_array_equal(prefill(backend, TOKENS, cached, images=rows), whole)
    backend.prefill_rows = 64  # fewer than the first image has
    np.testing.assert_array_equal(prefill(backend, TOKENS, images=rows), whole)


def test_a_copied_prefix_keeps_its_images_whole_and_a_new_prompt_forgets_them(bundle):
    backend = OrtBackend(bundle.graph, CONTEXT, slots=2)
    prefill(backend, TOKENS, images=rows_of(bundle, IMAGES[:1]))
    backend.copy_prefix(0, 1, 128)
    assert [backend.resume_point(1, length) for length in (64, 128)] == [0, 128]
    prefill(backend, TOKENS, slot=1)
    assert [backend.resume_point(slot, 64) for slot in (0, 1)] == [0, 64]


@pytest.mark.parametrize(
    ("stop", "changes", "is_prefill"),
    [(100, {}, True), (150, {}, False), (150, {"sparsity": Sparsity(attention_budget=8)}, True)],
)
def test_a_step_that_would_not_give_an_image_its_attention_is_refused(bundle, stop, changes, is_prefill):
    span = Span(TOKENS[:stop], 0, images=rows_of(bundle), **changes)
    with pytest.raises(DsaEdgeError, match="a prefill of the whole image"):
        advance(OrtBackend(bundle.graph, CONTEXT), span, prefill=is_prefill)


def test_sparse_prefill_begins_after_the_last_image():
    def routed(*images):
        return routed_rows(10_000, images)

    assert routed() == routed(range(5, 285)) == range(8192, 9856)
    assert routed(range(5, 285), range(8100, 8380)) == range(8448, 9856)
    assert not routed(range(9700, 9980))


def test_the_cache_shares_an_image_only_if_all_its_rows_are_the_same(bundle, start_backend):
    """At a rate under 1 the question chooses the rows, so two prompts may have the first of them in common."""
    model = Model(bundle, Prompts(bundle, CONTEXT), Sparsity(), start_backend(bundle.graph, CONTEXT), speculate="off")

    def ask(question):
        options = {"max_tokens": 1, "logprobs": 5, "image_rate": 0.9, "reuse_cache": True}
        messages = [
            {"role": "user", "content": [{"type": "image", "image": IMAGE}, {"type": "text", "text": question}]}
        ]
        return model.generate(messages, **options)

    alone = ask("What is on the left?")
    again = ask("What is on the left?")
    between = ask("Z9#")
    after = ask("What is on the left?")
    assert again.usage.cached_tokens > alone.usage.image_tokens
    assert between.usage.cached_tokens == after.usage.cached_tokens == 7  # up to the mark that opens the image
    assert alone.logprobs == again.logprobs == after.logprobs


def test_the_largest_image_fits_into_a_run_and_into_the_rings(tmp_path):
    save_seeing(tmp_path, "gemma4_bidirectional")
    edit_json(tmp_path / "preprocessor_config.json", max_soft_tokens=1120)
    architecture = open_checkpoint(str(tmp_path)).architecture
    assert architecture.bidirectional_rows == 1120 <= most_rows(architecture)
    assert {state.margin for state in architecture.states.values() if state.window} == {1120}
