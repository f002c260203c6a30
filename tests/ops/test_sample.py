import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.ops.sample import RESULT, Sampling, read_results, sample, sample_launch
from tests.support.operators import get, put


def on_gpu(gpu, logits, sampling):
    result, settings = put(gpu, np.zeros(RESULT.size, np.uint8)), put(gpu, np.frombuffer(sampling.packed(), np.uint8))
    gpu.launch(sample_launch(put(gpu, logits.astype("f")), settings, put(gpu, np.array([96], "f")), result))
    (token,), rates = read_results(get(gpu, result, np.uint8), 1, 128)
    assert rates == [0.75]
    return token


@pytest.mark.parametrize("vocabulary", [3, 1001, 40002])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [
        *[(0, 0, 1), (1e-30, 0, 1), (1, 0, 1)],
        *[(0.7, 40, 1), (1, 0, 0.9), (1, 200, 0.6), (1, 1, 1), (2, 10**12, 1e-9)],  # on the kernel's shortlist
        *[(3, 0, 0.9), (3, 5000, 0.9)],  # past it
    ],
)
def test_the_kernel_samples_the_token_that_the_host_does(gpu, vocabulary, temperature, top_k, top_p):
    random = np.random.default_rng(vocabulary)
    for uniform in (0.11, 0.52, 0.93):
        logits, sampling = (
            4 * random.standard_normal(vocabulary, "f") - 20,
            Sampling(temperature, top_p, uniform, top_k),
        )
        assert on_gpu(gpu, logits, sampling) == sample(logits, sampling)


@pytest.mark.parametrize("vocabulary", [5000, 5001, 5002, 5003])
def test_each_of_several_rows_gets_the_token_that_it_does_alone(gpu, vocabulary):
    logits = 2 * np.random.default_rng(vocabulary).standard_normal((5, vocabulary), "f")
    samplings = [Sampling(1, 1, 0.3), Sampling(), Sampling(1, 0.9, 0.7), Sampling(0.7, 1, 0.5, 40), Sampling(2, 1, 0.9)]
    settings = put(gpu, np.frombuffer(b"".join(map(Sampling.packed, samplings)), np.uint8))
    result = put(gpu, np.zeros(5 * RESULT.size, np.uint8))
    gpu.launch(sample_launch(put(gpu, logits), settings, put(gpu, np.ones(5, "f")), result))
    tokens = read_results(get(gpu, result, np.uint8), 5, 1)[0]
    assert tokens == [on_gpu(gpu, row, sampling) for row, sampling in zip(logits, samplings, strict=True)]


def test_of_equal_logits_the_lowest_tokens_come_first(gpu):
    logits = np.full(5000, -np.inf)
    logits[1000:3000] = 7
    samplings = [
        Sampling(),
        Sampling(1, 1, 0),
        Sampling(1, 1, 1),
        Sampling(1, 1, 1, top_k=10),
        Sampling(1, 0.2502, 1),
        Sampling(1, 0.4999, 0.2505),
    ]
    assert [on_gpu(gpu, logits, sampling) for sampling in samplings] == [1000, 1000, 2999, 1009, 1500, 1250]


@pytest.mark.parametrize("logits", [[1, np.nan, 2, 0, 9], [1, 2, 3, 4, np.inf], [-np.inf] * 5])
def test_logits_that_are_not_finite_are_an_error(gpu, logits):
    with pytest.raises(DsaEdgeError, match="not finite"):
        on_gpu(gpu, np.array(logits), Sampling(1))
