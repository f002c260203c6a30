"""A tiny model that several requests share, and ways to watch and to interrupt it."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.ops.step import NO_SPARSITY
from dsa_edge.runtime.engine.drafting import Candidate, Drafter
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts

LONG = "The belt stopped at noon, and started again. " * 9
SAMPLED = {"temperature": 1.3, "seed": 4, "max_tokens": 24}


def model_of(bundle, slots, parallel=1, speculate="off"):
    """Its arithmetic is exact, so a batch rounds as single rows do."""
    backend = OrtBackend(bundle.graph, 640, exact=True, slots=slots)
    return Model(bundle, Prompts(bundle), NO_SPARSITY, backend, parallel=parallel, speculate=speculate)


def spy(model, kind, before=lambda calls: None):
    """Notes the batch of each step of one kind, "prefill" or "decode", and calls `before` ahead of it."""
    calls, real = [], model.backend.step

    def step(batch, *given, **options):
        if options.get("prefill", False) == (kind == "prefill"):
            calls.append(batch)
            before(calls)
        return real(batch, *given, **options)

    model.backend.step = step
    return calls


def queued(model, count, work):
    """Runs it in a thread, and returns once the model has that many requests."""
    future = ThreadPoolExecutor(1).submit(work)
    while len(model.generator.requests) < count and not future.done():
        threading.Event().wait(0.001)
    return future


def draft_with(monkeypatch, propose):
    """Makes `propose(answer)` the source of every draft. It gives chains of tokens, which are merged into a tree."""

    def draft(self, answer, forced, most, deepest, sparsity):
        rows, candidates = {(): 0}, []
        for tokens in propose(answer)[None if self._branches else -1 :]:
            for depth, token in enumerate(tokens[:deepest], 1):
                if tuple(tokens[:depth]) not in rows and len(candidates) < min(most, 15):
                    candidates.append(Candidate(token, rows[tuple(tokens[: depth - 1])], 0.8**depth))
                    rows[tuple(tokens[:depth])] = len(candidates)
        return candidates

    monkeypatch.setattr(Drafter, "draft", draft)


def draft_from(truth, monkeypatch):
    """Makes each draft a few pieces of the given answer, of any length. About one token in five of each is wrong."""

    def propose(answer):
        dice, ahead = random.Random(len(answer)), [*truth[len(answer) :], *[5] * 7]
        pieces = [ahead[: dice.randint(0, 7)] for _ in range(dice.randint(1, 4))]
        wrong = [[dice.randrange(6, 9)]] * dice.randint(0, 1)
        return wrong + [[token if dice.random() < 0.8 else 6 for token in piece] for piece in pieces]

    draft_with(monkeypatch, propose)
