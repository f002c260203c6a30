"""Whose turn it is, and which slot a prompt takes. Neither needs a model."""

import random

import pytest

from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.engine.prefix_cache import PrefixCache
from dsa_edge.runtime.engine.request_state import Request, SparsitySelection, Status
from dsa_edge.runtime.engine.scheduler import QUANTUM_S, STARVED_S, STARVED_SHARE, account, schedule


def request(priority=0, slot=None, prefilled=False, overtaken_s=0.0, **others):
    status = Status.WAITING if slot is None else Status.DECODING if prefilled else Status.PREFILLING
    others |= {"status": status, "slot": slot, "overtaken_s": overtaken_s}
    return Request([], 1, None, None, SparsitySelection(Sparsity()), priority, **others)


def served(requests, slots, parallel, turns=4):
    """For each turn, the places in the list of those that it serves."""
    return [
        [requests.index(one) for one in schedule(requests, slots, parallel, turn).requests] for turn in range(turns)
    ]


def test_equals_go_in_order_of_arrival():
    assert served([request(slot=0, prefilled=True), request(), request()], 3, 1) == [[0]] * 4


@pytest.mark.parametrize("prefilled", [False, True])
def test_an_urgent_request_takes_the_next_turn_and_evicts_only_if_no_slot_is_spare(prefilled):
    requests = [request(0, 0, prefilled), request(0), request(-1)]
    assert served(requests, 2, 1) == served(requests, 1, 1) == [[2]] * 4
    assert (schedule(requests, 2, 1, 0).evicted, schedule(requests, 1, 1, 0).evicted) == (None, requests[0])


def test_urgent_equals_take_turns():
    requests, order = [request(-1, slot, True) for slot in range(3)] + [request(0, 3, True)], []
    for number in range(1, 7):
        turn = schedule(requests, 4, 1, number)
        account(requests, turn, number, 0.01)
        order += map(requests.index, turn.requests)
    assert (order, turn.active) == ([0, 1, 2] * 2, requests[:3])


def test_a_new_urgent_request_takes_the_slot_of_the_equal_that_has_run_longest_but_only_once():
    holders = [request(-1, slot, True, latest_turn=slot + 1) for slot in range(2)]
    requests = [*holders, newcomer := request(-1)]
    assert served(requests, 2, 1, 1) == [[0]]
    holders[0].slot_s, holders[1].slot_s = 2 * QUANTUM_S, QUANTUM_S
    turn = schedule(requests, 2, 1, 0)
    assert (turn.requests, turn.evicted) == ([newcomer], holders[0])
    newcomer.status = Status.PREEMPTED
    assert served(requests, 2, 1, 1) == [[0]]


def test_a_prefill_alternates_with_its_equals_and_waits_for_its_betters():
    batch = [request(0, 0, True), request(0, 1, True)]
    assert served([*batch, request(0)], 4, 4) == [[0, 1], [2]] * 2
    assert served([*batch, request(1)], 4, 4) == [[0, 1]] * 4
    assert served([*batch, request(-1)], 4, 4) == [[2]] * 4


def test_a_starved_request_gets_a_share_of_the_turns_and_keeps_its_slot():
    requests = [request(5, 0, True, STARVED_S), request(0, 1, True), request(-1)]
    assert served(requests, 2, 1, 2 * STARVED_SHARE).count([0]) == 2
    assert schedule(requests, 2, 1, 1).evicted is requests[1]


@pytest.mark.parametrize("seed", range(30))
def test_under_endless_urgent_requests_every_request_ends_and_no_slot_is_shared(seed):
    rng = random.Random(seed)
    parallel = rng.randint(1, 4)
    slots, first = parallel + rng.randrange(2), [request(rng.randrange(-2, 4)) for _ in range(6)]
    requests, done = list(first), dict.fromkeys(first, 0)
    for turn in range(5000):
        while sum(one.priority < 0 for one in requests) < 6:
            requests.append(request(-rng.randint(1, 2)))
        chosen = schedule(requests, slots, parallel, turn)
        assert 1 <= len(chosen.requests) <= parallel
        if lost := chosen.evicted:
            lost.preempt()
            done[lost] = 0
        account(requests, chosen, turn + 1, 1.0)
        for one in chosen.requests:
            one.slot = min({*range(slots)} - {other.slot for other in requests}) if one.slot is None else one.slot
            done[one] = done.get(one, 0) + 1
            one.status = Status.DECODING if done[one] >= 2 else Status.PREFILLING
        requests = [one for one in requests if done.get(one, 0) < 5]
        if not set(first) & set(requests):
            return
    pytest.fail("A request was starved.")


def ask(cache, prompt):
    placement = cache.place(prompt)
    cache.fill(placement.slot, prompt)
    return placement


def text(rng, length):
    """Every prompt has the same first lines, as a template's have."""
    return [0] * 5 + [rng.randrange(1, 50_000) for _ in range(length)]


def test_a_prompt_continues_its_own_slot_and_copies_a_start_that_it_shares():
    cache, system = PrefixCache(2), list(range(100))
    assert ask(cache, [*system, *range(200, 240)]) == (0, 0, 0)
    assert ask(cache, [*system, *range(300, 340)]) == (1, 0, 100)
    assert ask(cache, [*system, *range(200, 250)]) == (0, 0, 140)


def test_a_busy_slot_is_read_but_not_taken():
    cache = PrefixCache(2)
    ask(cache, [1, 2, 3, 4])
    assert cache.place([1, 2, 3, 4], busy=[0]) == (1, 0, 3)


def test_strangers_never_evict_a_long_system_prompt():
    rng, cache = random.Random(0), PrefixCache(2)
    ask(cache, system := text(rng, 500))
    for _ in range(200):
        ask(cache, text(rng, rng.randrange(1, 200)))
    assert ask(cache, [*system, 7]).shared == len(system)


def test_long_prompts_leave_a_shorter_and_more_urgent_one_alone():
    rng, cache = random.Random(0), PrefixCache(2)
    system = text(rng, 400)
    for run in range(20):
        placed = cache.place(prompt := system + text(rng, 20), priority=-1)
        cache.fill(placed.slot, prompt)
        assert placed.shared >= len(system) * bool(run)
        ask(cache, text(rng, 2400))


@pytest.mark.parametrize("seed", range(10))
def test_four_conversations_keep_their_slots_among_strangers(seed):
    rng, cache = random.Random(seed), PrefixCache(5)
    chats = [text(rng, rng.randrange(80, 400)) for _ in range(4)]
    for chat in chats:
        ask(cache, chat)
    for _ in range(100):
        for _ in range(rng.randrange(3)):
            ask(cache, text(rng, rng.randrange(1, 60)))
        previous = len(chat := rng.choice(chats))
        chat += text(rng, 20)
        assert ask(cache, chat).shared == previous


def test_a_stale_long_prompt_gives_way_to_conversations_that_go_on():
    rng, cache = random.Random(0), PrefixCache(2)
    ask(cache, text(rng, 1000))
    chats = [text(rng, 100), text(rng, 100)]
    for chat in chats * 15:
        chat += text(rng, 5)
        shared = ask(cache, chat).shared
    assert shared == len(chat) - 10


def test_of_slots_that_share_as_much_the_source_is_the_one_whose_state_can_go_back():
    cache = PrefixCache(3, lambda slot, length: length if slot == 1 else 0)
    for slot in (0, 1):
        cache.fill(slot, [*range(50), *[100 + slot] * 50])
    assert cache.place([*range(50), 7, 7]) == (2, 1, 50)
