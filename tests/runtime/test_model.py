import subprocess
import sys

import numpy as np
import pytest

import dsa_edge
from dsa_edge import DsaEdgeError
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.engine.request_state import Usage
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import SamplingOptions
from tests.support.scripted import FakeBackend


@pytest.fixture
def model(bundle):
    with dsa_edge.load(bundle.path, backend="onnxruntime", context=128) as loaded:
        yield loaded


class Counting(FakeBackend):
    """A back end whose next token is always the last one plus 1."""

    context = 10

    def __init__(self):
        self.prefilled = []

    def prompt_logits(self, span):
        self.prefilled.append(list(span.tokens))
        return np.eye(99)[span.tokens[-1] + 1]

    def row(self, span):
        return np.eye(99)[span.tokens[0] + 1], span.position / 10


def answer(generator, prompt, max_tokens, reuse=True, stops=()):
    usage, sampler = Usage(), LogitsProcessor(SamplingOptions(), prompt, 99, None, stops)
    assert list(generator.run(prompt, max_tokens, sampler, Sparsity(), usage, reuse)) == usage.tokens
    return usage


@pytest.mark.parametrize(
    ("stops", "max_tokens", "tokens", "reason", "rate"),
    [([6], 9, [4, 5], "stop", 0.35), ([], 2, [4, 5], "length", 0.3), ([], 99, list(range(4, 12)), "context", 0.6)],
)
def test_why_an_answer_ends_and_that_the_rate_covers_decode_alone(stops, max_tokens, tokens, reason, rate):
    usage = answer(Generator(Counting()), [1, 2, 3], max_tokens, stops=stops)
    assert (usage.tokens, usage.finish_reason, usage.activation_rate) == (tokens, reason, pytest.approx(rate))


def test_only_rows_that_prefill_wrote_are_reused():
    generator = Generator(Counting())
    prompts = [[1, 2, 3], [1, 2, 3, 4, 5, 20], [1, 2, 3, 4, 5, 20], [1, 30]]
    assert [answer(generator, prompt, 2).cached_tokens for prompt in prompts] == [0, 3, 5, 1]
    assert answer(generator, [1, 30], 2, reuse=False).cached_tokens == 0
    assert generator.backend.prefilled == [[1, 2, 3], [4, 5, 20], [20], [30], [1, 30]]


def test_a_reused_cache_gives_the_answer_of_an_empty_one(bundle):
    model = dsa_edge.load(bundle.path, backend="onnxruntime", mode="dense")
    history = [{"role": "user", "content": "Hello there"}]
    history += [{"role": "assistant", "content": model.generate(history, max_tokens=6)}, history[0]]
    first_prompt = model.usage.prompt_tokens
    model.generate(history, max_tokens=6, reuse_cache=True)
    reused = model.usage
    model.generate(history, max_tokens=6)
    assert (reused.cached_tokens, reused.tokens) == (first_prompt, model.usage.tokens)


def test_stream_and_generate_agree_and_a_seed_repeats(model):
    options = {"max_tokens": 30, "temperature": 1.0, "top_k": 50, "top_p": 0.9}
    text = model.generate("Hi", seed=3, **options)
    assert "".join(model.stream("Hi", seed=3, **options)) == text != model.generate("Hi", seed=4, **options)


def test_modes_count_their_rates(bundle):
    for name, mode in bundle.manifest.modes.items():
        model = dsa_edge.load(bundle.path, backend="onnxruntime", mode=name)
        model.generate("Tell me about the harbour.", max_tokens=30, temperature=1, seed=0)
        assert model.usage.activation_rate == pytest.approx(mode.rate, abs=0.04)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("x" * 200, {}, "has 218 tokens, and the context holds 128.*--context 218"),
        ("x" * 10**7, {}, "far longer"),
        ("a\udc80", {}, "not UTF-8"),
        ([{"role": "user"}], {}, "malformed"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"max_tokens": 2.5}, "max_tokens"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"priority": "high"}, "priority"),
        ("Hi", {"logprobs": 21}, "logprobs"),
    ],
    ids=range(10),
)
def test_bad_arguments_raise_before_the_first_piece(model, prompt, options, message):
    with pytest.raises(DsaEdgeError, match=message):
        model.stream(prompt, **options)


def test_a_closed_model_says_so(model):
    model.close()
    with pytest.raises(DsaEdgeError, match="closed"):
        model.generate("Hi")


def test_running_imports_no_framework(bundle):
    code = f"import sys, dsa_edge.cli.main; dsa_edge.load({str(bundle.path)!r}).generate('Hi'); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "dsa_edge.runtime.model" in modules
    assert not modules & {"torch", "transformers", "cupy"}
