"""A tiny model that several requests share, and ways to watch and to interrupt it."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from dsa_edge.backends.ort import OrtBackend
from dsa_edge.ops.step import NO_SPARSITY
from dsa_edge.runtime.engine.drafting import Drafter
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


def draft_from(truth, monkeypatch):
    """Makes each draft a piece of the given answer, of any length, in which about one token in five is wrong."""

    def draft(self, answer, forced, most, sparsity):
        dice = random.Random(len(answer))
        ahead = [*truth[len(answer) :], *[5] * 7][: min(most, dice.randint(0, 7))]
        return [(token if dice.random() < 0.8 else 6, 0.8) for token in ahead]

    monkeypatch.setattr(Drafter, "draft", draft)
