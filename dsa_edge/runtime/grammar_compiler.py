"""Grammars from clients that cannot be trusted. They are built and stepped in worker processes alone.

A trial cannot clear a grammar, since its cost may lie any number of tokens into an answer. The trial only keeps a bad
one from reaching the model.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Protocol

from dsa_edge.description.tensors import Array
from dsa_edge.runtime.chat.schemas import normalized, violation
from dsa_edge.runtime.errors import InternalError, RequestError
from dsa_edge.runtime.grammar import GrammarMatcher, Vocabulary, schema_refusal, unpack_mask
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.worker import Deadline, Worker, WorkLimitError
from dsa_edge.runtime.worker_pool import WorkerPool

MAX_REMEMBERED = 1024
STEP_S = 2.0  # the deadline for any one token's mask
MEAN_STEP_S, CREDIT_S = 0.05, 1.0  # of processor time: a pace for the masks, and how far they may fall behind it
_PASSED = "", None
_PARTING_S = 0.02  # to wait for a mask that nobody needs, which is cheaper than a new worker
_USUAL_CAUSES = "The usual causes are long chains of $ref, large repeats or multiples, and many patterns"


class GrammarState(Protocol):
    """What the state of the pool's workers must hold."""

    vocabulary: Vocabulary
    matcher: GrammarMatcher | None


def load_vocabulary(state: GrammarState) -> None:
    """For `WorkerPool.preload`. It loads the checker of schemas too."""
    state.vocabulary.bytes_of(0)
    normalized({})


class GrammarCompiler:
    """Tries each new grammar, and remembers the latest results."""

    def __init__(self, pool: WorkerPool, vocabulary_size: int) -> None:
        self.pool, self.vocabulary_size = pool, vocabulary_size
        self._results = Recent[tuple[str, str | None]](MAX_REMEMBERED)  # a refusal and its code, or _PASSED

    def compile(self, lark: str, param: str, deadline: Deadline) -> "IsolatedMatcher":
        self.recheck(lark, param)
        key = _key(lark, param)
        if self._results.get(key) is None:
            try:
                with self.pool.lease() as worker:
                    worker.call(deadline, _try, lark, param)
            except RequestError as error:
                self.refuse(lark, param, error, in_trial=True)
            self._results.put(key, self._results.get(key) or _PASSED)
        return IsolatedMatcher(self, lark, param, deadline.seconds)

    def refuse(self, lark: str, param: str, error: RequestError, in_trial: bool = False) -> NoReturn:
        """A failure is remembered only if it is the grammar's own, and not that of a busy machine."""
        lasting = in_trial and type(error) is RequestError
        if isinstance(error, WorkLimitError):
            lasting, error = True, schema_refusal(f"it {error}. {_USUAL_CAUSES}", param, error.code)
        elif isinstance(error, InternalError):
            lasting, error = True, schema_refusal("llguidance fails on it", param, "crash")
        if lasting:
            self._results.put(_key(lark, param), (str(error), error.code))
        raise error from None

    def recheck(self, lark: str, param: str) -> None:
        """Raises if the grammar is known to fail, as another request may have found while this one waited."""
        if (refusal := self._results.get(_key(lark, param)) or _PASSED) != _PASSED:
            raise RequestError(refusal[0], param, refusal[1])


class IsolatedMatcher:
    """A GrammarMatcher in a worker, which it holds from `open` to `close`.

    The worker builds the grammar during prefill, and computes each mask while the model computes the logits.
    """

    def __init__(self, compiler: GrammarCompiler, lark: str, param: str, build_s: float) -> None:
        self._compiler, self._lark, self._param, self._build_s = compiler, lark, param, build_s
        self._worker: Worker | None = None
        self._lease, self._bits, self._built, self._credit_s = ExitStack(), b"", False, CREDIT_S
        self._aborted: Callable[[], bool] = lambda: False

    def open(self, aborted: Callable[[], bool] | None = None) -> Worker:
        """It opens by itself when first used."""
        if self._worker is None:
            self._compiler.recheck(self._lark, self._param)
            self._aborted = aborted or self._aborted
            self._worker = self._lease.enter_context(self._compiler.pool.lease())
            self._worker.submit(_build, self._lark, self._param)
        return self._worker

    def allowed(self) -> Array:
        self._settled()
        return unpack_mask(self._bits, self._compiler.vocabulary_size)

    def forced_tokens(self) -> list[int]:
        self._settled().submit(_forced_tokens)
        return list(self._result())

    def take(self, token: int) -> None:
        self._settled().submit(_take, token)

    def take_text(self, text: str, markup: str = "") -> bool:
        self._settled().submit(_take_text, text, markup)
        self._settled()
        return bool(self._bits)

    def violation(self, schema: str, text: str) -> str:
        """A failure is not held against the grammar, which other schemas may share."""
        try:
            return self._settled().call(Deadline.after(STEP_S, self._aborted, grace=False), _violation, schema, text)
        except WorkLimitError as error:
            raise schema_refusal(f"checking a call {error}", "tools", error.code) from None

    def close(self) -> None:
        worker, self._worker, self._aborted = self._worker, None, lambda: False
        with self._lease, suppress(RequestError):
            if worker and worker.pending and not worker.ended:
                worker.result(Deadline.after(_PARTING_S, grace=False))

    def _settled(self) -> Worker:
        """The worker, once its latest mask has come."""
        worker = self.open()
        if worker.pending:
            self._bits = self._result()
        return worker

    def _result(self) -> Any:
        """Of the call that is pending, which is held to the deadline and the pace of a mask."""
        worker = self.open()
        try:
            result = worker.result(Deadline.after(STEP_S if self._built else self._build_s, self._aborted, grace=False))
            self._credit_s = min(self._credit_s + MEAN_STEP_S - worker.cpu_s * self._built, CREDIT_S)
            self._built = True
            if self._credit_s < 0:
                raise WorkLimitError(f"takes more than {MEAN_STEP_S * 1e3:g} ms a token", "time_limit")
        except RequestError as error:
            self._compiler.refuse(self._lark, self._param, error)
        return result


def _key(lark: str, param: str) -> bytes:
    return hashlib.sha256(f"{param}\n{lark}".encode()).digest()


def _try(state: GrammarState, lark: str, param: str) -> None:
    GrammarMatcher(state.vocabulary, lark, param).take_forced()


def _build(state: GrammarState, lark: str, param: str) -> bytes:
    state.matcher = GrammarMatcher(state.vocabulary, lark, param)
    return state.matcher.first_bitmask


def _forced_tokens(state: GrammarState) -> list[int]:
    assert state.matcher
    return state.matcher.forced_tokens()


def _take(state: GrammarState, token: int) -> bytes:
    assert state.matcher
    state.matcher.take(token)
    return state.matcher.bitmask()


def _violation(_: GrammarState, schema: str, text: str) -> str:
    return violation(schema, text)


def _take_text(state: GrammarState, text: str, markup: str) -> bytes:
    assert state.matcher
    return state.matcher.bitmask() if state.matcher.take_text(text, markup) else b""
