"""What is guessed, and when a guess is worth a check. No model runs here."""

import random

import pytest

from dsa_edge.backends.step_costs import BOUND_BY_MEMORY, ON_A_CPU, ON_A_GPU, StepCosts
from dsa_edge.evaluate.shapes import SHAPES
from dsa_edge.ops.step import CheckFit, DraftResult, Sparsity
from dsa_edge.runtime.engine.drafting import LONGEST_MATCH, Drafter, Lookup, Sources, choose_speculate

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
        assert lookup.propose(5) in (best or [[]])
        tokens.append(lookup.propose(1)[0] if best and draw.random() < 0.8 else draw.randrange(3 + seed))
        lookup.append(tokens[-1])


def test_a_copy_keeps_to_its_place_though_a_later_one_matches_as_well():
    refrain = list(range(50, 80))
    lookup = Lookup([1, 2, *refrain, 3, 4, *refrain, 5, 1, 2], 40)
    for token in refrain:
        lookup.append(token)
    assert lookup.propose(2) == [3, 4]


def drafted(drafter, answer, forced, most, rate, check=None):
    return [token for token, _ in drafter.draft(answer, forced, most, Sparsity(rate=rate, check=check))]


@pytest.mark.parametrize("costs", [ON_A_CPU, ON_A_GPU])
def test_a_copy_is_drafted_in_full_and_never_past_the_limit(costs):
    drafter = Drafter(TEXT, 100, costs)
    assert drafted(drafter, TEXT[:30], [], 50, 0.65) == TEXT[30 : 30 + len(costs.verify)]
    assert drafted(drafter, TEXT[:31], [], 2, 1.0) == TEXT[31:33]
    assert drafted(drafter, TEXT[:32], [], 0, 1.0) == []


def test_a_request_whose_matches_mislead_stops_drafting_and_starts_again_when_they_hold():
    costs = StepCosts(0.0, (1.2, 1.3, 1.4))
    misleading = [token for first in range(0, 120, 6) for token in (*TEXT[first : first + 3], 1000 + first)]
    assert drafted(Drafter(TEXT, 300, costs), TEXT[200:203], [], 7, 1.0)
    drafter = Drafter(TEXT, 300, costs)
    assert drafted(drafter, misleading + TEXT[200:203], [], 7, 1.0) == []
    assert drafted(drafter, misleading + TEXT[200:220], [], 7, 1.0) == TEXT[220:223]


def test_a_cheaper_lone_row_needs_a_likelier_draft():
    costs = StepCosts(0.9, (1.3, 1.35, 1.4))
    lengths = [len(drafted(Drafter(TEXT, 9, costs), TEXT[:4], [], 7, rate)) for rate in (1.0, 0.5)]
    assert lengths[0] > lengths[1] == 0


def test_a_gated_check_pays_where_a_dense_one_would_not():
    costs = StepCosts(0.9, (1.3, 1.35, 1.4), skippable_in_draft=0.9)
    assert drafted(Drafter(TEXT, 9, costs), TEXT[:4], [], 7, 0.5) == []
    assert drafted(Drafter(TEXT, 9, costs), TEXT[:4], [], 7, 0.5, CheckFit(0.6, 0.6)) == TEXT[4:7]


def test_forced_tokens_are_drafted_without_a_match_and_in_the_place_of_one():
    assert drafted(Drafter(TEXT, 9, ON_A_GPU), [7], [8, 9, 10], 7, 0.65) == [8, 9, 10]
    assert drafted(Drafter(TEXT, 40, ON_A_GPU), TEXT[:30], [8, 9, 10], 7, 0.65) == [8, 9, 10]
    assert drafted(Drafter(TEXT, 40, ON_A_GPU), TEXT[:30], TEXT[30:32], 7, 0.65) == TEXT[30:37]


def with_guess(tokens, chances, answer=(7,), costs=ON_A_GPU, **options):
    drafter = Drafter(TEXT, 300, costs.in_context(0, 8, 0.04), **options)
    drafter.offer(answer, DraftResult(1, tokens, chances))
    return drafted(drafter, answer, [], 7, 1.0)


def test_a_guess_is_checked_as_far_as_the_layer_is_sure_and_less_by_a_hot_sampler():
    assert with_guess([1, 2, 3, 4], [0.9] * 4, costs=BOUND_BY_MEMORY) == [1, 2, 3, 4]
    assert with_guess([1, 2, 3, 4], [0.9] * 4) == [1, 2, 3]  # a fifth row takes the kernel for eight
    assert with_guess([1, 2, 3, 4], [0.9, 0.9, 0.01, 0.9]) == [1, 2]
    assert with_guess([1, 2], [0.1, 0.9]) == with_guess([1, 2], [0.7, 0.7], temperature=1.5) == []


def test_a_lookup_carries_on_a_guess_that_it_agrees_with_and_the_surer_one_wins_otherwise():
    assert with_guess(TEXT[30:32], [0.9] * 2, TEXT[:30]) == TEXT[30:37]
    assert with_guess(TEXT[30:32], [0.9] * 2, TEXT[:30], lookup=False) == TEXT[30:32]
    assert with_guess([1, 2], [0.5] * 2, TEXT[:30]) == TEXT[30:37]
    assert with_guess([1, 2], [0.9] * 2, TEXT[:1]) == [1, 2]


def test_a_long_context_makes_a_check_dearer_once_its_rows_are_routed():
    shared, routed = (BOUND_BY_MEMORY.in_context(0.4, run, 0.04) for run in (8, 1))
    assert routed.verify[2] == pytest.approx(shared.verify[2] + 3 * 0.4)
    assert [len(with_guess([1, 2, 3], [0.6] * 3, costs=costs._replace(draft=1))) for costs in (shared, routed)] == [
        3,
        1,
    ]


@pytest.mark.parametrize("costs", [ON_A_CPU, ON_A_GPU, BOUND_BY_MEMORY])
def test_a_layer_that_is_sure_and_wrong_rests_at_little_cost_and_returns_when_it_is_right(costs):
    costs, answer = costs.in_context(0, 8, 0.04), [1000]
    drafter = Drafter([], 2000, costs, lookup=False)

    def cost_of_a_token(right, tokens):
        start, spent = len(answer), 0.0
        while len(answer) < start + tokens:
            if count := drafter.length_wanted():
                guessed = [answer[-1] + 1 + at if right else 0 for at in range(count)]
                drafter.offer(answer, DraftResult(1, guessed, [0.8] * count))
            draft = drafted(drafter, answer, [], 7, 0.65)
            spent += count * costs.draft + (costs.verify[len(draft) - 1] if draft else costs.of_one_row(0.65))
            answer.extend(range(answer[-1] + 1, answer[-1] + 2 + right * len(draft)))
        return spent / (len(answer) - start) / costs.of_one_row(0.65)

    assert cost_of_a_token(False, 256) < 1.05
    assert cost_of_a_token(True, 512) < 0.75


def test_only_a_bundle_with_a_draft_layer_drafts_by_default():
    plain, tuned = (SHAPES["llama-3.2-1b"].with_draft(tokens) for tokens in (0, 64))
    assert (choose_speculate(None, plain), choose_speculate(None, tuned)) == ("off", "auto")
    sources = [Sources.of(way, tuned) for way in ("off", "lookup", "draft", "auto")]
    assert sources == [(False, False), (True, False), (False, True), (True, True)]
    assert Sources.of("auto", plain) == (True, False)
