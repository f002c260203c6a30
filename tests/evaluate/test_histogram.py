"""The histogram of the gate's scores, against the scores themselves."""

import numpy as np
import pytest

from dsa_edge.evaluate.histogram import ScoreHistogram


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("ungated", [(), ("wide",)])
def test_the_histogram_gives_what_a_threshold_skips_of_the_scores_themselves(size, ungated):
    random = np.random.default_rng(0)
    row_bytes = {"narrow": 16, "wide": 48}
    scores = {name: size * width * np.abs(random.normal(size=40_000)) for name, width in row_bytes.items()}
    scores["narrow"][:4000] = 0
    histogram = ScoreHistogram()
    for name, width in row_bytes.items():
        for part in np.split(scores[name], 4):
            histogram.add(name, part, width)
    curve = histogram.curve(ungated)
    for threshold in size * np.array([2, 10, 40, 1000]):
        skipped = {name: scores[name][scores[name] < threshold] for name in scores if name not in ungated}
        share = sum(row_bytes[name] * len(low) for name, low in skipped.items()) / (64 * 40_000)
        cost = sum(row_bytes[name] * (low**2).sum() for name, low in skipped.items()) / (64 * 40_000)
        assert curve.rate_at(threshold) == pytest.approx(1 - share, abs=2e-4)
        assert np.interp(threshold, curve.scores, curve.costs) / cost == pytest.approx(1, abs=3e-3)


def test_the_threshold_for_a_rate_is_the_quantile_of_the_scores_sizes():
    scores = np.random.default_rng(0).normal(size=(400, 100))
    histogram = ScoreHistogram()
    histogram.add("only", scores, 16)
    found = [histogram.curve().threshold_for(rate) for rate in (0.9, 0.62, 0.4)]
    assert found == pytest.approx(np.quantile(np.abs(scores), [0.1, 0.38, 0.6]), rel=2e-3)
