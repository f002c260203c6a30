"""Worker processes: their limits, their deaths, and the grammars that they hold."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from dsa_edge.bundle.store import open_bundle
from dsa_edge.runtime.errors import AbortedError, InternalError, RequestError, UnavailableError
from dsa_edge.runtime.grammar import Grammar, GrammarMatcher, Vocabulary, json_rule
from dsa_edge.serve.workers import fork_server, grammars
from dsa_edge.serve.workers.grammars import GrammarCompiler, load_vocabulary
from dsa_edge.serve.workers.pool import Deadline, WorkerPool, WorkLimitError
from tests.support import hostile
from tests.support.jetson import eventually
from tests.support.work import run

TINY = Path(__file__).parent.parent / "bundle/released/bundle-1"


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(open_bundle(TINY))


@pytest.fixture(scope="module")
def pool(vocabulary):
    pool = WorkerPool(partial(SimpleNamespace, vocabulary=vocabulary))
    pool.preload("vocabulary", load_vocabulary)
    yield pool
    pool.close()


def call(pool, code, seconds=30, aborted=lambda: False):
    with pool.lease() as worker:
        return worker.call(Deadline.after(seconds, aborted), run, code)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lark(schema):
    return Grammar(f"start: {json_rule(schema)}", "p")


@pytest.mark.parametrize(
    ("code", "seconds", "kind", "word"),
    [
        ("sum(range(10**12))", 0.4, WorkLimitError, "time_limit"),
        ("bytearray(1 << 30)", 30, WorkLimitError, "memory_limit"),
        ("ctypes.string_at(0)", 30, WorkLimitError, "crash"),
        ("time.sleep(99)", 0.1, UnavailableError, "no_worker"),
        ("sum(range(10**6)), time.sleep(99)", 0.3, UnavailableError, "no_worker"),
        ("os.kill(os.getpid(), 9)", 30, UnavailableError, "no_worker"),
        ("{}['my secret']", 30, InternalError, "internal_error"),
    ],
)
def test_a_call_that_fails_says_how_and_the_next_one_works(pool, code, seconds, kind, word):
    call(pool, "0")
    with pytest.raises(kind) as failure:
        call(pool, code, seconds)
    assert failure.value.code == word and "secret" not in str(failure.value)
    assert call(pool, "6 * 7") == 42


def test_a_call_that_is_late_but_has_computed_little_is_served(pool):
    assert call(pool, "time.sleep(0.6) or 42", 0.5) == 42


def test_a_message_that_stalls_midway_does_not_hold_the_owner(monkeypatch):
    monkeypatch.setattr(fork_server, "_COMMAND_S", 1)
    ours, theirs = fork_server.pipe()
    os.write(theirs.fileno(), b"\0\0\1\0 is only the start")
    with ThreadPoolExecutor(2) as threads:
        stalled = threads.submit(ours.recv), threads.submit(ours.send, bytes(16 << 20))
    assert all(isinstance(future.exception(), OSError) for future in stalled)


def test_an_aborted_call_ends_its_worker(pool):
    worker = psutil.Process(call(pool, "os.getpid()"))
    with pytest.raises(AbortedError):
        call(pool, "time.sleep(99)", aborted=lambda: True)
    assert not worker.is_running()


def test_workers_share_one_bound_on_memory_and_the_largest_gives_way(pool):
    with ThreadPoolExecutor(2) as threads:
        small, large = (threads.submit(call, pool, f"len((bytes({mb} << 20), time.sleep(0.7)))") for mb in (90, 200))
    assert small.result() == 2 and isinstance(large.exception(), UnavailableError)  # alone, it would have passed


def test_a_worker_is_kept_unless_it_has_grown_or_died(pool):
    first = call(pool, "os.getpid()")
    assert call(pool, "setattr(state, 'junk', bytes(40 << 20)) or os.getpid()") == first
    second = psutil.Process(call(pool, "os.getpid()"))
    assert second.pid != first
    second.kill()
    eventually(lambda: gone(second))
    assert call(pool, "os.getpid()") != second.pid


def test_the_fork_server_has_one_thread_and_no_back_end_and_is_replaced_if_it_dies(pool):
    server = psutil.Process(call(pool, "os.getppid()"))
    assert server.num_threads() == 1 and not call(pool, "{'onnxruntime', 'cuda.core', 'torch'} & set(sys.modules)")
    server.kill()
    eventually(lambda: gone(server))
    assert call(pool, "'inner' in vars(state.vocabulary)")


def test_a_worker_in_the_midst_of_its_work_dies_with_its_owner():
    program = """if True:
        import sys, time
        sys.modules["llguidance"] = None  # the package and its workers do without it
        from dsa_edge.serve.workers.pool import WorkerPool
        from tests.support.work import run
        worker = WorkerPool(dict).lease()
        worker.submit(run, "time.sleep(90)")
        print(flush=True)
        time.sleep(90)"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=TINY.parents[3]) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children(recursive=True)
        os.kill(owner.pid, signal.SIGKILL)
    assert len(children) == 2 and eventually(lambda: all(map(gone, children)))


def test_an_isolated_matcher_gives_the_masks_of_a_local_one(pool, vocabulary):
    rules = lark({"type": "array", "items": {"enum": [1, "é"]}, "minItems": 3})
    local = GrammarMatcher(vocabulary, rules)
    isolated = GrammarCompiler(pool, vocabulary.size).compile(rules, Deadline.after(30))
    assert isolated.take_text("[") and local.take_text("[")
    for token in vocabulary.inner.tokenize_str('"é", 1, 1]'):
        assert (isolated.allowed() == local.allowed()).all() and local.allowed()[token]
        isolated.take(token)
        local.take(token)
    assert not isolated.take_text("x")
    isolated.close()


def test_results_are_remembered_up_to_a_bound(pool, vocabulary, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_REMEMBERED", 2)
    compiler, trials, lease = GrammarCompiler(pool, vocabulary.size), [], pool.lease
    monkeypatch.setattr(pool, "lease", lambda: trials.append(1) or lease())

    def tried(schema):
        trials.clear()
        try:
            compiler.compile(lark(schema), Deadline.after(30))
        except RequestError as error:
            return bool(trials), error.code
        return bool(trials), None

    crashing, one, two = hostile.chain(50, 40), {"const": 1}, {"const": 2}
    found = [tried(schema) for schema in (crashing, one, crashing, two, crashing, one)]
    assert found == [(True, "crash"), (True, None), (False, "crash"), (True, None), (False, "crash"), (True, None)]


def test_a_refusal_that_was_the_machines_fault_is_not_remembered(pool, vocabulary):
    compiler, rules = GrammarCompiler(pool, vocabulary.size), lark({"const": 1})
    os.kill(call(pool, "os.getpid()"), signal.SIGSTOP)
    with pytest.raises(UnavailableError):
        compiler.compile(rules, Deadline.after(0.1))
    assert compiler.compile(rules, Deadline.after(30))


@pytest.mark.parametrize(
    ("code", "cause"),
    [("ctypes.string_at(0)", "crashes"), ("sum(range(10**12))", "takes more"), ("sum(range(10**6))", "ms a token")],
)
def test_a_grammar_that_explodes_in_an_answer_ends_it(pool, vocabulary, monkeypatch, code, cause):
    for name, value in {"STEP_S": 30, "MEAN_STEP_S": 0.002, "CREDIT_S": 0.05}.items():
        monkeypatch.setattr(grammars, name, value)
    monkeypatch.setattr("dsa_edge.serve.workers.pool._CPU_SHARE", 0.01)
    compiler, rules = GrammarCompiler(pool, vocabulary.size), lark({"type": "string"})
    matcher, waiting = (compiler.compile(rules, Deadline.after(30)) for _ in range(2))
    assert matcher.take_text('"')
    matcher.open().call(Deadline.after(30), run, f"setattr(state.matcher, 'take', lambda _: {code})")
    with pytest.raises(RequestError, match=cause):
        for _ in range(999):
            matcher.take(70)
    matcher.close()
    with pytest.raises(RequestError, match=cause):
        waiting.open()
