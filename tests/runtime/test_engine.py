"""Python's API beside signals, threads, asyncio and forks. One thread drives the model, and callers only wait."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.ops.step import NO_SPARSITY
from dsa_edge.runtime.answer import READ_AHEAD
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.request_state import Request, SparsitySelection
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.sampling import Sampler
from tests.support.jetson import eventually
from tests.support.released import BUNDLE_1
from tests.support.sharing import draft_with, model_of, spy

LETTERS = dict.fromkeys(range(64, 90), 100)  # each token is then a piece of text
ANSWER = {"max_tokens": 30, "temperature": 1, "seed": 1, "logit_bias": LETTERS}
PROMPTS = [f"Question {number}" for number in range(4)]


@pytest.fixture
def model():
    with model_of(open_bundle(BUNDLE_1), 1) as started:
        yield started


def program(code, power=""):
    """Runs it as a process with a `model`, whose every step waits for `before_step()`. Returns what it printed."""
    opening = f"""
import os, signal, sys, threading, dsa_edge
model = dsa_edge.load({str(BUNDLE_1)!r}, backend="onnxruntime", power=sys.argv[1] or None)
step, steps, before_step = model.backend.step, [], lambda: None
def watched(batch, *given, prefill=False, **options):
    if not prefill:
        steps.append(batch)
        before_step()
    return step(batch, *given, prefill=prefill, **options)
model.backend.step = watched
ANSWER = {ANSWER}
"""
    return subprocess.check_output([sys.executable, "-c", opening + code, power], text=True, timeout=120).split("\n")[
        :-1
    ]


def test_a_signal_handler_closes_the_model_in_mid_answer_and_the_clocks_are_restored(board):
    found = board.state
    printed = program(
        f"""
import pathlib, time
limit = next(pathlib.Path({str(board.root)!r}).glob("sys/class/devfreq/*.gpu/max_freq"))
top = limit.read_text()
def governed():
    while limit.read_text() == top:
        time.sleep(0.01)
def before_step():
    if len(steps) == 3:
        governed()
        os.kill(os.getpid(), signal.SIGTERM)
        handling.wait()
handling = threading.Event()
def stop(*_):
    handling.set()
    model.close()
    print("closed", flush=True)
signal.signal(signal.SIGTERM, stop)
try:
    model.generate("Hi", **ANSWER | {{"max_tokens": 600}})
except dsa_edge.DsaEdgeError as error:
    print(error, flush=True)
os._exit(0)
""",
        power="cap:watts=15",
    )
    assert printed == ["closed", "The model was closed before this answer was finished."] and board.state == found


def test_ctrl_c_ends_only_its_own_threads_answer_and_a_fork_is_told_to_spawn():
    printed = program("""
from concurrent.futures import ThreadPoolExecutor
alone = model.generate("Other", **ANSWER)
waiting, interrupted = threading.Event(), threading.Event()
def before_step():
    waiting.set()
    while len(model.generator.requests) < 2 and not interrupted.is_set():
        pass
    if not interrupted.is_set():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait()
signal.signal(signal.SIGINT, signal.default_int_handler)
other = ThreadPoolExecutor(1).submit(model.generate, "Other", **ANSWER)
waiting.wait()
try:
    model.generate("Hi", **ANSWER)
except KeyboardInterrupt:
    interrupted.set()
print(other.result() == alone, flush=True)
if os.fork() == 0:
    try:
        model.generate("Hi")
    except dsa_edge.DsaEdgeError as error:
        print("spawn" in str(error), flush=True)
    model.close()
    os._exit(0)
os.wait()
print(model.generate("Other", **ANSWER) == alone)
""")
    assert printed == ["True"] * 3


@pytest.mark.parametrize("way", ["to_thread", "async for"])
def test_asyncio_users_all_get_what_they_get_alone(model, way):
    async def read(prompt):
        stream = model.stream(prompt, **ANSWER)
        if way == "async for":
            return "".join([piece async for piece in stream])
        pieces = []
        while piece := await asyncio.to_thread(next, stream, None):
            pieces.append(piece)
        return "".join(pieces)

    async def together():
        return await asyncio.gather(*map(read, PROMPTS * 4))

    assert asyncio.run(together()) == [model.generate(prompt, **ANSWER) for prompt in PROMPTS] * 4


def test_an_unread_stream_pauses_and_gives_way_and_still_finishes_as_it_would_alone(model):
    alone = [model.generate(prompt, **ANSWER) for prompt in PROMPTS[:2]]
    stream = model.stream(PROMPTS[0], **ANSWER)
    first = next(stream)
    written = []  # by the time it gives way. Once the other has ended, it runs on without a pause
    spy(model, "prefill", lambda _: written.append(len(stream.usage.tokens)))
    assert model.generate(PROMPTS[1], **ANSWER) == alone[1]
    assert written[0] <= 1 + READ_AHEAD
    assert first + "".join(stream) == alone[0]


def test_one_thread_may_read_several_streams_in_step(model):
    streams = [model.stream(prompt, **ANSWER) for prompt in PROMPTS]
    texts = ["".join(pieces) for pieces in zip(*zip(*streams, strict=True), strict=True)]
    assert texts == [model.generate(prompt, **ANSWER) for prompt in PROMPTS]


def test_a_stream_that_was_never_read_is_cancelled_by_the_model_and_by_being_dropped(model):
    stream = model.stream("Hi", **ANSWER)
    model.cancel()
    assert len(list(stream)) <= READ_AHEAD and stream.usage.finish_reason == "cancelled"
    usage = model.stream("Hi", **ANSWER).usage
    eventually(lambda: usage.finish_reason == "cancelled")


def test_a_failed_step_fails_its_own_answer_and_the_next_is_served(model):
    alone = model.generate("Hi", **ANSWER)
    spy(model, "decode", lambda calls: 1 / (len(calls) != 3))
    with pytest.raises(ZeroDivisionError):
        model.generate("Hi", **ANSWER)
    assert model.generate("Hi", **ANSWER) == alone


def test_every_step_runs_on_one_thread_which_ends_with_its_model():
    model, threads = model_of(open_bundle(BUNDLE_1), 2), set()
    spy(model, "decode", lambda _: threads.add(threading.current_thread()))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(model.generate, **ANSWER), PROMPTS))
    [thread] = threads
    stream = model.stream("Hi", **ANSWER)
    del model
    gc.collect()
    assert len(list(stream)) == 30
    del stream
    gc.collect()
    eventually(lambda: not thread.is_alive())


def test_python_takes_the_ranges_that_http_does_and_none_is_the_default(model):
    greedy = model.generate("Hi", max_tokens=4)
    assert model.generate("Hi", max_tokens=np.int64(4), temperature=np.float32(3), top_p=0, top_k=-1, seed=-1) == greedy
    assert model.generate("Hi", max_tokens=4, priority=None, temperature=None, call_mode=None) == greedy


@pytest.mark.parametrize("drafts", [Sources(), Sources(lookup=True)])
def test_a_reader_hears_of_a_token_from_the_gpu_while_the_next_is_made_or_once_it_pauses(
    bundle, gpu, monkeypatch, drafts
):
    generator, events = Generator(CudaBackend(bundle.graph, 16, gpu), drafts=drafts), []
    draft_with(monkeypatch, lambda *_: [])
    request = Request([1, 2], 9, Sampler(), None, SparsitySelection(NO_SPARSITY), read_ahead=3)
    request.wake, wait = lambda: events.append(len(request.outputs)), gpu.synchronize
    monkeypatch.setattr(gpu, "synchronize", lambda: events.append("wait") or wait())
    generator.add(request)
    while generator.turn():
        events.append("turn")
    assert events == ["wait", 1, "turn", "wait", "turn", 2, "wait", "turn", 3]
