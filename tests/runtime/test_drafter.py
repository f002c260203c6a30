"""What is guessed, and when a guess is worth a check. No model runs here."""

import random

import pytest

from dsa_edge.backends.step_costs import ON_A_CPU, ON_A_GPU, StepCosts
from dsa_edge.runtime.engine.drafting import Drafter
from dsa_edge.runtime.engine.lookup import LONGEST_MATCH, Lookup

TEXT = list(range(100, 400))


def match_before(tokens, place):
    pairs = list(zip(tokens[:place][::-1], tokens[::-1], strict=False))[:LONGEST_MATCH]
    return next((length for length, (one, other) in enumerate(pairs) if one != other), len(pairs))


@pytest.mark.parametrize("seed", range(8))
def test_a_lookup_follows_a_longest_match_as_a_search_of_every_place_finds_it(seed):
    draw = random.Random(seed)
    tokens = draw.choices(range(2 + seed), k=draw.randint(1, 40))
    lookup = Lookup(tokens, 150)
    for _ in range(150):
        lengths = {place: match_before(tokens, place) for place in range(len(tokens))}
        assert lookup.matched == max(lengths.values())
        best = [(tokens[place:] * 5)[:5] for place, length in lengths.items() if length == lookup.matched > 0]
        assert lookup.guess(5) in (best or [[]])
        tokens.append(lookup.guess(1)[0] if best and draw.random() < 0.8 else draw.randrange(3 + seed))
        lookup.append(tokens[-1])


def test_a_copy_keeps_to_its_place_though_a_later_one_matches_as_well():
    refrain = list(range(50, 80))
    lookup = Lookup([1, 2, *refrain, 3, 4, *refrain, 5, 1, 2], 40)
    for token in refrain:
        lookup.append(token)
    assert lookup.guess(2) == [3, 4]


@pytest.mark.parametrize("costs", [ON_A_CPU, ON_A_GPU])
def test_a_copy_is_drafted_in_full_and_never_past_the_limit(costs):
    drafter = Drafter(TEXT, 100, costs)
    assert drafter.draft(TEXT[:30], [], 50, 0.65) == TEXT[30 : 30 + len(costs.checks)]
    assert drafter.draft(TEXT[:31], [], 2, 1.0) == TEXT[31:33]
    assert drafter.draft(TEXT[:32], [], 0, 1.0) == []


def test_a_request_whose_matches_mislead_stops_drafting_and_starts_again_when_they_hold():
    costs = StepCosts(0.0, (1.2, 1.3, 1.4))
    misleading = [token for first in range(0, 120, 6) for token in (*TEXT[first : first + 3], 1000 + first)]
    assert Drafter(TEXT, 300, costs).draft(TEXT[200:203], [], 7, 1.0)
    drafter = Drafter(TEXT, 300, costs)
    assert drafter.draft(misleading + TEXT[200:203], [], 7, 1.0) == []
    assert drafter.draft(misleading + TEXT[200:220], [], 7, 1.0) == TEXT[220:223]


def test_a_cheaper_lone_row_needs_a_likelier_draft():
    costs = StepCosts(0.9, (1.3, 1.35, 1.4))
    lengths = [len(Drafter(TEXT, 9, costs).draft(TEXT[:4], [], 7, rate)) for rate in (1.0, 0.5)]
    assert lengths[0] > lengths[1] == 0


def test_forced_tokens_are_drafted_without_a_match_and_in_the_place_of_one():
    assert Drafter(TEXT, 9, ON_A_GPU).draft([7], [8, 9, 10], 7, 0.65) == [8, 9, 10]
    assert Drafter(TEXT, 40, ON_A_GPU).draft(TEXT[:30], [8, 9, 10], 7, 0.65) == [8, 9, 10]
    assert Drafter(TEXT, 40, ON_A_GPU).draft(TEXT[:30], TEXT[30:32], 7, 0.65) == TEXT[30:37]
