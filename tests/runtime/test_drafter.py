"""What is guessed, and when a guess is worth a check. No model runs here."""

import random

import pytest

from dsa_edge.backends.step_costs import BOUND_BY_MEMORY, ON_A_CPU, ON_A_GPU, StepCosts
from dsa_edge.evaluate.shapes import SHAPES
from dsa_edge.ops.step import DRAFT_RANKS, CheckFit, DraftResult, DraftStep, Sparsity
from dsa_edge.ops.tree import chain, depths, is_tree
from dsa_edge.runtime.engine.drafting import Candidate, Drafter, Sources, choose_speculate
from dsa_edge.runtime.engine.lookup import LONGEST_MATCH, Lookup

TEXT = list(range(100, 400))


def match_before(tokens, place):
    pairs = list(zip(tokens[:place][::-1], tokens[::-1], strict=False))[:LONGEST_MATCH]
    return next((length for length, (one, other) in enumerate(pairs) if one != other), len(pairs))


@pytest.mark.parametrize("seed", range(8))
def test_a_lookup_follows_a_longest_match_as_a_search_of_every_place_finds_it(seed):
    draw = random.Random(seed)
    tokens = draw.choices(range(2 + seed), k=draw.randint(1, 40))
    lookup = Lookup(tokens)
    for _ in range(150):
        lengths = {place: match_before(tokens, place) for place in range(len(tokens))}
        assert lookup.matched == max(lengths.values())
        best = [(tokens[place:] * 5)[:5] for place, length in lengths.items() if length == lookup.matched > 0]
        assert lookup.propose(5) in (best or [[]])
        tokens.append(lookup.propose(1)[0] if best and draw.random() < 0.8 else draw.randrange(3 + seed))
        lookup.append(tokens[-1])


def test_a_lookup_takes_any_token_of_the_largest_vocabulary():
    tokens = [0, 255, 0xD83D, 0xDE00, 0xFFFF, 262_143]
    lookup = Lookup([*tokens, 7])
    assert lookup.propose(3) == []
    lookup.append(0)
    assert lookup.propose(5) == tokens[1:]


def test_a_copy_keeps_to_its_place_though_a_later_one_matches_as_well():
    refrain = list(range(50, 80))
    lookup = Lookup([1, 2, *refrain, 3, 4, *refrain, 5, 1, 2])
    for token in refrain:
        lookup.append(token)
    assert lookup.propose(2) == [3, 4]


def drafted(drafter, answer, forced, most, rate, check=None):
    """A draft that is a chain."""
    draft = drafter.draft(answer, forced, most, most, Sparsity(rate=rate, check=check))
    assert [one.parent for one in draft] == list(chain(len(draft) + 1)[1:])
    return [one.token for one in draft]


def tree_of(nodes, ran):
    """The draft layer's result, from each node's likely tokens. The rest of its proposals have no chance."""
    padded = [[*node.items(), *((900 + rank, 0.0) for rank in range(DRAFT_RANKS - len(node)))] for node in nodes]
    proposals = [proposal for node in padded for proposal in node]
    return DraftResult(1, *map(list, zip(*proposals, strict=True)), ran)


def chain_of(tokens, chances):
    nodes = [{token: chance} for token, chance in zip(tokens, chances, strict=True)]
    return DraftStep(0, len(nodes)), tree_of(nodes, [DRAFT_RANKS * node for node in range(len(nodes) - 1)])


@pytest.mark.parametrize("costs", [ON_A_CPU, ON_A_GPU])
def test_a_copy_is_drafted_in_full_and_never_past_the_limit(costs):
    drafter = Drafter(TEXT, costs)
    assert drafted(drafter, TEXT[:30], [], 50, 0.65) == TEXT[30 : 30 + len(costs.verify)]
    assert drafted(drafter, TEXT[:31], [], 2, 1.0) == TEXT[31:33]
    assert drafted(drafter, TEXT[:32], [], 0, 1.0) == []


def test_a_request_whose_matches_mislead_stops_drafting_and_starts_again_when_they_hold():
    costs = StepCosts(0.0, (1.2, 1.3, 1.4))
    misleading = [token for first in range(0, 120, 6) for token in (*TEXT[first : first + 3], 1000 + first)]
    assert drafted(Drafter(TEXT, costs), TEXT[200:203], [], 7, 1.0)
    drafter = Drafter(TEXT, costs)
    assert drafted(drafter, misleading + TEXT[200:203], [], 7, 1.0) == []
    assert drafted(drafter, misleading + TEXT[200:220], [], 7, 1.0) == TEXT[220:223]


def test_a_cheaper_lone_row_needs_a_likelier_draft():
    costs = StepCosts(0.9, (1.3, 1.35, 1.4))
    lengths = [len(drafted(Drafter(TEXT, costs), TEXT[:4], [], 7, rate)) for rate in (1.0, 0.5)]
    assert lengths[0] > lengths[1] == 0


def test_a_gated_check_pays_where_a_dense_one_would_not():
    costs = StepCosts(0.9, (1.3, 1.35, 1.4), skippable_in_draft=0.9)
    assert drafted(Drafter(TEXT, costs), TEXT[:4], [], 7, 0.5) == []
    assert drafted(Drafter(TEXT, costs), TEXT[:4], [], 7, 0.5, CheckFit(0.6, 0.6)) == TEXT[4:7]


def test_forced_tokens_are_drafted_without_a_match_and_in_the_place_of_one():
    assert drafted(Drafter(TEXT, ON_A_GPU), [7], [8, 9, 10], 7, 0.65) == [8, 9, 10]
    assert drafted(Drafter(TEXT, ON_A_GPU), TEXT[:30], [8, 9, 10], 7, 0.65) == [8, 9, 10]
    assert drafted(Drafter(TEXT, ON_A_GPU), TEXT[:30], TEXT[30:32], 7, 0.65) == TEXT[30:37]


def with_guess(tokens, chances, answer=(7,), costs=ON_A_GPU, **options):
    drafter = Drafter(TEXT, costs.in_context(0, 8, 0.04), **{"branches": False} | options)
    drafter.offer(answer, *chain_of(tokens, chances))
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


BRANCHING = tree_of([{1: 0.5, 2: 0.3, 3: 0.002}, {4: 0.5, 5: 0.2}, {6: 0.7}], [0, 1])
RISING = BOUND_BY_MEMORY._replace(verify=tuple(1.08 + 0.01 * more for more in range(15)))  # no row is free


def paths_of(answer=(7,), forced=(), most=15, deepest=9, costs=RISING, **options):
    """Each row's tokens from the root down, with its chance."""
    drafter = Drafter(TEXT, costs.in_context(0, 8, 0.04), **options)
    drafter.offer(answer, DraftStep(0, 2, 2), BRANCHING)
    paths, draft = [()], drafter.draft(answer, forced, most, deepest, Sparsity())
    for candidate in draft:
        paths.append((*paths[candidate.parent], candidate.token))
    return {path: round(candidate.chance, 3) for path, candidate in zip(paths[1:], draft, strict=True)}


def test_a_tree_has_the_likeliest_paths_that_are_worth_their_rows():
    everything = {(1,): 0.5, (2,): 0.3, (1, 4): 0.25, (2, 6): 0.21, (1, 5): 0.1}
    assert list(paths_of().items()) == list(everything.items())
    assert list(paths_of(most=3)) == list(paths_of(costs=ON_A_GPU)) == [(1,), (2,), (1, 4)]
    assert list(paths_of(deepest=1)) == [(1,), (2,)]
    assert list(paths_of(branches=False)) == [(1,), (1, 4)]
    assert paths_of(deepest=0) == {}


def test_lookup_and_forced_tokens_are_branches_of_the_layers_tree():
    copying = paths_of(TEXT[:1])
    assert copying[(TEXT[1],)] == 0.17 and copying[(1,)] == 0.5 and (TEXT[1], TEXT[2]) in copying
    assert paths_of(forced=[2]) == {(2,): 1, (2, 6): 0.7}
    assert paths_of(forced=[8, 9]) == {(8,): 1, (8, 9): 1}


def test_what_is_left_of_a_tree_after_some_tokens_is_still_drafted():
    drafter = Drafter([], BOUND_BY_MEMORY, lookup=False)
    drafter.offer([7], DraftStep(0, 2, 2), BRANCHING)
    assert drafted(drafter, [7, 2], [], 7, 1.0) == [6]
    assert drafted(drafter, [7, 2, 6], [], 7, 1.0) == []


@pytest.mark.parametrize("seed", range(20))
def test_any_draft_is_a_tree_within_its_limits_whose_siblings_differ(seed):
    draw = random.Random(seed)
    answer, drafter = [0], Drafter(draw.choices(range(4), k=30), BOUND_BY_MEMORY)
    for _ in range(30):
        nodes = [{token: draw.random() / 2 for token in draw.sample(range(6), 4)} for _ in range(5)]
        drafter.offer(answer, DraftStep(0, 2, 4), tree_of(nodes, [0, 1, 2, 3]))
        most, deepest = draw.randrange(20), draw.randrange(6)
        draft = drafter.draft(answer, draw.choices(range(6), k=draw.randrange(3)), most, deepest, Sparsity())
        parents, chances = (-1, *(one.parent for one in draft)), [1, *(one.chance for one in draft)]
        assert is_tree(parents) and len(draft) <= min(most, 15) and max(depths(parents)) <= deepest
        assert len({one[:2] for one in draft}) == len(draft)
        assert all(sum(one.chance for one in draft if one.parent == row) <= own for row, own in enumerate(chances))
        answer += draw.choices(range(6), k=draw.randint(1, 3))


def test_the_layer_grows_a_wide_tree_only_where_rows_are_cheap_and_may_branch():
    def work(costs, **options):
        return Drafter([], costs.in_context(0, 8, 0.04), **options).work_wanted()

    assert work(BOUND_BY_MEMORY)[1] == 4
    assert work(BOUND_BY_MEMORY, branches=False)[1] == work(ON_A_CPU)[1] == 1
    assert work(BOUND_BY_MEMORY, temperature=1.5)[0] < work(BOUND_BY_MEMORY)[0]


@pytest.mark.parametrize("costs", [ON_A_CPU, ON_A_GPU, BOUND_BY_MEMORY])
def test_a_search_that_stops_early_chooses_what_trying_every_size_would(costs):
    draw = random.Random(0)
    sparsity = Sparsity(rate=0.62, check=CheckFit(0.6, 0.78))
    drafter = Drafter([], costs)
    most = len(costs.verify)
    chosen = set()
    for _ in range(300):
        ceiling = draw.random()
        power = draw.choice([0.1, 1, 8])
        chances = [1.0, *sorted((ceiling * draw.random() ** power for _ in range(most)), reverse=True)]
        speeds = [1.05 / costs.of_one_row(sparsity.rate)]
        for size in range(1, most + 1):
            rows = chances[: size + 1]
            speeds.append(sum(rows) / costs.of_draft(size, sparsity.check_rate(rows)))
        draft, _ = drafter._best((Candidate(9, 0, chance) for chance in chances[1:]), most, sparsity, 0.0)
        assert len(draft) == speeds.index(max(speeds))
        chosen.add(len(draft))
    assert {0, 3, most} <= chosen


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
    drafter = Drafter([], costs, lookup=False)

    def cost_of_a_token(right, tokens):
        start, spent = len(answer), 0.0
        while len(answer) < start + tokens:
            count, width = drafter.work_wanted()
            if count:
                guessed = [answer[-1] + 1 + at if right else 0 for at in range(count)]
                drafter.offer(answer, DraftStep(0, count, width), chain_of(guessed, [0.8] * count)[1])
                spent += costs.of_layer(count, width)
            draft = drafted(drafter, answer, [], 7, 0.65)
            spent += costs.of_draft(len(draft), 1) if draft else costs.of_one_row(0.65)
            answer.extend(range(answer[-1] + 1, answer[-1] + 2 + right * len(draft)))
        return spent / (len(answer) - start) / costs.of_one_row(0.65)

    assert cost_of_a_token(False, 256) < 1.05
    assert cost_of_a_token(True, 512) < 0.75


@pytest.mark.parametrize("costs", [ON_A_CPU, ON_A_GPU, BOUND_BY_MEMORY])
def test_a_match_that_is_passed_over_would_not_have_been_drafted(costs, monkeypatch):
    costs = costs.with_experts(0.7, lambda rows: rows**0.55)
    sparsity = Sparsity(rate=0.62, check=CheckFit(0.6, 0.78))
    draw = random.Random(0)
    text = [draw.randrange(40) for _ in range(300)]
    text += text[100:150]
    quick, thorough = Drafter(text[:50], costs), Drafter(text[:50], costs)
    monkeypatch.setattr(thorough, "_lookup_may_pay", lambda _: True)
    outcomes = set()
    for end in range(50, len(text)):
        draft = quick.draft(text[50:end], [], 15, 15, sparsity)
        assert draft == thorough.draft(text[50:end], [], 15, 15, sparsity)
        outcomes.add((bool(quick._lookup.matched), quick._lookup_may_pay(sparsity), bool(draft)))
    assert {(True, False, False), (True, True, True)} <= outcomes


def test_a_layer_that_would_not_typically_pay_begins_at_rest():
    dense = ON_A_GPU.in_context(0, 8, 0.05)
    mixture = dense.with_experts(0.7, lambda rows: rows**0.55)

    def working_steps(costs):
        drafter = Drafter([], costs)
        return [step for step in range(34) if drafter.work_wanted()[0]]

    assert (working_steps(dense)[0], working_steps(mixture)[0]) == (0, 32)
    assert (dense.for_size(100e6).host, dense.for_size(1200e6).host) == (0.15, pytest.approx(0.15 / 4))


def test_only_a_bundle_with_a_draft_layer_drafts_by_default():
    plain, tuned = (SHAPES["llama-3.2-1b"].with_draft(tokens) for tokens in (0, 64))
    assert (choose_speculate(None, plain), choose_speculate(None, tuned)) == ("off", "auto")
    sources = [Sources.of(way, tuned) for way in ("off", "lookup", "draft", "auto")]
    assert sources == [(False, False), (True, False), (False, True), (True, True)]
    assert Sources.of("auto", plain) == (True, False)
