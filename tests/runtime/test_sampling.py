import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.runtime.sampling import Sampler

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32) + 50


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_k": 99}, CHANCES),
        ({"temperature": 1, "top_p": 0.8}, [0, 4, 0, 3, 1.5]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),
    ],
)
def test_tokens_come_with_the_right_frequencies(options, weights):
    sampler, expected = Sampler(seed=0, **options), np.array(weights) / np.sum(weights)
    seen = np.bincount([sampler(LOGITS) for _ in range(4000)], minlength=5) / 4000
    assert seen == pytest.approx(expected, abs=0.025)
    assert ((seen == 0) == (expected == 0)).all()


def test_a_wide_nucleus_is_exact():
    sampler = Sampler(1, top_p=0.5, seed=0)
    tokens = [sampler(np.linspace(1e-3, 0, 3000, dtype=np.float32)) for _ in range(1000)]
    assert 1480 < max(tokens) < 1500


def test_a_seed_repeats():
    def draws(seed):
        sampler = Sampler(1, seed=seed)
        return [sampler(LOGITS) for _ in range(30)]

    assert draws(1) == draws(1) != draws(2)


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(DsaEdgeError, match="not finite"):
        Sampler()(np.array([1, np.nan, 2]))
