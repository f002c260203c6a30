"""Builds and steps clients' grammars, in worker processes alone.

A trial cannot clear a grammar, since its cost may lie any number of tokens into an answer. The trial only keeps a bad
one from reaching the model.
"""

import hashlib
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from dsa_edge.description.tensors import Array
from dsa_edge.runtime.chat.schemas import normalized, violation
from dsa_edge.runtime.errors import InternalError, RequestError
from dsa_edge.runtime.grammar import Grammar, GrammarMatcher, Vocabulary, schema_refusal, unpack_mask
from dsa_edge.runtime.recent import Recent
from dsa_edge.serve.workers.pool import Aborted, Deadline, Worker, WorkerPool, WorkLimitError

MAX_REMEMBERED = 1024
STEP_S = 2.0  # the deadline for any one token's mask
MEAN_STEP_S = 0.05  # of processor time: the pace that the masks must keep
CREDIT_S = 1.0  # by which they may fall behind it
_PASSED = "", None
_PARTING_S = 0.02  # to wait for a mask that nobody needs, which is cheaper than a new worker
_USUAL_CAUSES = "The usual causes are long chains of $ref, large repeats or multiples, and many patterns"


class GrammarState(Protocol):
    """What the state of the pool's workers must hold."""

    vocabulary: Vocabulary
    matcher: GrammarMatcher


def load_vocabulary(state: GrammarState) -> None:
    """Loads the vocabulary and the checker of schemas, for `WorkerPool.preload`."""
    state.vocabulary.bytes_of(0)
    normalized({})


class GrammarCompiler:
    """Tries each new grammar, and remembers the latest results."""

    def __init__(self, pool: WorkerPool, vocabulary_size: int) -> None:
        self.pool = pool
        self.vocabulary_size = vocabulary_size
        self._results = Recent[tuple[str, str | None]](MAX_REMEMBERED)  # a refusal and its code, or _PASSED

    def compile(self, grammar: Grammar, deadline: Deadline) -> "IsolatedMatcher":
        self.recheck(grammar)
        key = _key(grammar)
        if self._results.get(key) is None:
            try:
                with self.pool.lease() as worker:
                    worker.call(deadline, _try, grammar)
            except RequestError as error:
                self.refuse(grammar, error, in_trial=True)
            self._results.put(key, self._results.get(key) or _PASSED)
        return IsolatedMatcher(self, grammar, deadline.seconds)

    def refuse(self, grammar: Grammar, error: RequestError, in_trial: bool = False) -> NoReturn:
        """Raises a grammar's failure, and remembers it unless a busy machine caused it."""
        if isinstance(error, WorkLimitError):
            error = schema_refusal(f"it {error}. {_USUAL_CAUSES}", grammar.param, error.code)
        elif isinstance(error, InternalError):
            error = schema_refusal("llguidance fails on it", grammar.param, "crash")
        elif not (in_trial and type(error) is RequestError):
            raise error from None
        self._results.put(_key(grammar), (str(error), error.code))
        raise error from None

    def recheck(self, grammar: Grammar) -> None:
        """Raises if the grammar is known to fail, as another request may have found while this one waited."""
        refusal, code = self._results.get(_key(grammar)) or _PASSED
        if refusal:
            raise RequestError(refusal, grammar.param, code)


class IsolatedMatcher:
    """A GrammarMatcher in a worker, which it holds from `open` to `close`.

    The worker builds the grammar during prefill, and computes each mask while the model computes the logits.
    """

    def __init__(self, compiler: GrammarCompiler, grammar: Grammar, build_s: float) -> None:
        self._compiler = compiler
        self._grammar = grammar
        self._build_s = build_s
        self._worker: Worker | None = None
        self._aborted: Aborted = lambda: False
        self._bits = b""
        self._built = False
        self._credit_s = CREDIT_S

    def open(self, aborted: Aborted | None = None) -> Worker:
        """Leases its worker. Its first use does so too."""
        if self._worker is None:
            self._compiler.recheck(self._grammar)
            self._aborted = aborted or self._aborted
            self._worker = self._compiler.pool.lease()
            self._worker.submit(_build, self._grammar)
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
        try:
            return self._settled().call(Deadline.after(STEP_S, self._aborted, grace=False), _violation, schema, text)
        except WorkLimitError as error:  # it is not held against the grammar, which other schemas may share
            raise schema_refusal(f"checking a call {error}", "tools", error.code) from None

    def close(self) -> None:
        worker = self._worker
        self._worker = None
        self._aborted = lambda: False
        if worker:
            with worker, suppress(RequestError):
                if worker.pending and not worker.ended:
                    worker.result(Deadline.after(_PARTING_S, grace=False))

    def _settled(self) -> Worker:
        """Returns the worker, once its latest mask has come."""
        worker = self.open()
        if worker.pending:
            self._bits = self._result()
        return worker

    def _result(self) -> Any:
        """Waits for the pending call, and holds it to the deadline and the pace of a mask."""
        worker = self.open()
        try:
            result = worker.result(Deadline.after(STEP_S if self._built else self._build_s, self._aborted, grace=False))
            if self._built:
                self._credit_s = min(self._credit_s + MEAN_STEP_S - worker.cpu_s, CREDIT_S)
            self._built = True
            if self._credit_s < 0:
                raise WorkLimitError(f"takes more than {MEAN_STEP_S * 1e3:g} ms a token", code="time_limit")
        except RequestError as error:
            self._compiler.refuse(self._grammar, error)
        return result


def _key(grammar: Grammar) -> bytes:
    return hashlib.sha256(f"{grammar.param}\n{grammar.lark}".encode()).digest()


def _try(state: GrammarState, grammar: Grammar) -> None:
    GrammarMatcher(state.vocabulary, grammar).take_forced()


def _build(state: GrammarState, grammar: Grammar) -> bytes:
    state.matcher = GrammarMatcher(state.vocabulary, grammar)
    return state.matcher.first_bitmask


def _forced_tokens(state: GrammarState) -> list[int]:
    return state.matcher.forced_tokens()


def _take(state: GrammarState, token: int) -> bytes:
    state.matcher.take(token)
    return state.matcher.bitmask()


def _violation(_: GrammarState, schema: str, text: str) -> str:
    return violation(schema, text)


def _take_text(state: GrammarState, text: str, markup: str) -> bytes:
    return state.matcher.bitmask() if state.matcher.take_text(text, markup) else b""
