"""The generation loop, on tokens. Each turn serves the requests that the scheduler chooses."""

import threading
import time
from collections import abc
from collections.abc import Callable, Sequence
from contextlib import suppress

from dsa_edge.backends.protocol import Backend
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.prefix_cache import PrefixCache
from dsa_edge.runtime.engine.request_state import FixedCompute, GenerationState, State, Usage
from dsa_edge.runtime.engine.scheduler import Turn, account, schedule
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter
from dsa_edge.runtime.engine.turns import TurnRunner, flush
from dsa_edge.runtime.errors import AbortedError, RequestError, blaming_the_request
from dsa_edge.runtime.sampling import Sampler
from dsa_edge.runtime.steering import EnergyShares, Steering


class Generator:
    """Owns a back end's cache. Any thread may add a request, and the threads that wait for one take the turns."""

    def __init__(
        self,
        backend: Backend,
        parallel: int = 1,
        steering: Steering | None = None,
        meter: TrafficMeter | None = None,
        drafts: Sources | None = None,
    ) -> None:
        """With `steering`, a governor follows the work, and may lower the rate from one token to the next.

        With `drafts`, a request that has a step to itself checks guesses at its next tokens.
        """
        self.backend, self.parallel, self._slots = backend, parallel, backend.slots
        self._runner, self._cache = TurnRunner(backend, meter, drafts), PrefixCache(self._slots)
        self._rerun = int(bool(drafts and drafts.layer))  # the draft layer's entry for a row has the next token in it
        self._steering, self._energy = steering, EnergyShares()
        self.requests: list[State] = []  # in order of arrival. It is replaced and never changed, so any thread may read
        self.served: list[State] = []  # by the latest turn
        self.active: list[State] = []  # those, and the others that take turns with them
        self.latest = Sparsity()  # that the latest decode step ran with
        self.on_end: Callable[[State], None] = lambda state: None  # called just before a request is done
        self._latest_of_thread = threading.local()
        self._turns, self._changed, self._driving, self._closed = 0, threading.Condition(), False, False

    def add(self, state: State) -> None:
        with self._changed:
            if self._closed:
                raise DsaEdgeError("The model is closed. Load it again.")
            state.usage.prompt_tokens, self.requests = len(state.prompt), [*self.requests, state]

    def run(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampler: Sampler,
        sparsity: Sparsity,
        usage: Usage,
        reuse: bool,
        steering: Steering | None = None,
    ) -> abc.Generator[int, None, None]:
        """Yields one request's tokens, for a benchmark. Its prompt is prefilled in one turn."""
        state = GenerationState(prompt, max_tokens, sampler, None, FixedCompute(sparsity), usage=usage, reuse=reuse)
        state.chunked = False
        self._steering = steering
        for index, _ in enumerate(self.follow(state)):
            yield usage.tokens[index]

    def follow(self, state: State) -> abc.Generator[None, None, None]:
        """Adds the request and takes turns. It yields for each of `state.pieces`, which is there until it resumes."""
        earlier, self._latest_of_thread.state = getattr(self._latest_of_thread, "state", None), state
        if earlier and not earlier.done and self._slots == 1:  # nobody reads it, and it would hold the only slot
            earlier.error, earlier.cancelled = _superseded(), True
            earlier.pieces.clear()
        self.add(state)
        try:
            while state.pieces or not state.done:
                if state.pieces:
                    yield
                    with suppress(IndexError):  # it was cleared meanwhile
                        state.pieces.popleft()
                    continue
                self._drive(state)
            if state.error:
                raise state.error
        finally:
            state.cancelled = True
            self._drive(state, waits=False)

    def turn(self) -> bool:
        """For a thread that takes every turn itself. It is False if there was nothing to do.

        If the back end fails, the requests that it was serving end with the error, and the error is raised too.
        """
        self._end_finished()
        if not (requests := self.requests):
            self.served = []
            return False
        turn, began = schedule(requests, self._slots, self.parallel, self._turns), time.monotonic()
        self._turns += 1
        try:
            self._take(turn)
        except BaseException as error:
            for state in turn.requests:
                state.error = error
            raise
        finally:
            account(requests, turn, self._turns, time.monotonic() - began)
            self._end_finished()
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._driving)
            for state in self.requests:
                state.error = state.error or _superseded()
            self._end_finished()
            self._changed.notify_all()
        self.backend.close()

    def _drive(self, state: State, waits: bool = True) -> None:
        """Takes a turn, or waits for the thread that is taking one. Without `waits`, it only tidies up."""
        with self._changed:
            if self._driving or state.done or self._closed:
                if waits and not (state.done or state.pieces):
                    self._changed.wait()
                return
            self._driving = True
        try:
            self.turn() if waits else self._end_finished()
        except Exception as error:
            if not any(other.error is error for other in self.served):  # each of those raises it in its own thread
                raise
        finally:
            with self._changed:
                self._driving = False
                self._changed.notify_all()

    def _take(self, turn: Turn[State]) -> None:
        first, steering, changed = turn.requests[0], self._steering, turn.requests != self.served
        if turn.active != self.active:
            for state in self.active:
                overtaken = state not in turn.active and turn.active[0].priority < state.priority
                state.usage.preemptions += overtaken and state.started is not None and not state.done
            self.active = turn.active
        self.served = turn.requests
        if changed and steering:
            fresh = [first.usage] if first.started is None else []
            self._energy.charge(steering, [state.usage for state in turn.requests], fresh)
        if turn.evicted:
            turn.evicted.slot, turn.evicted.position = None, 0
        if first.started is None and not self._begin(first):
            return
        if first.slot is None and not first.encoding:
            self._admit(first)
        if changed and steering:
            stop = self._runner.chunk_end(first) if len(turn.active) > 1 else len(first.prompt)
            steering.begin(max(stop - first.position, 0), first.allowance.sparsity, first.allowance.rungs)
        if first.encoding:
            self._runner.encode(first)
        elif first.prefilled:
            self._runner.decode(turn.requests, steering)
            self.latest = first.steps[-1].sparsity if first.steps else self.latest
        else:
            self._runner.prefill(first)
            self._cache.fill(first.slot or 0, first.cache_keys[: first.position])
            if steering and first.prefilled:  # so that an answer that nobody reads on comes to count as rest
                steering.governor.decoding()

    def _begin(self, state: State) -> bool:
        state.started = time.monotonic()
        state.waited_s = state.started - state.arrived
        try:
            with blaming_the_request():
                if state.matcher:
                    state.matcher.open(lambda: state.abandoned)
        except RequestError as error:
            state.error = error
        return not state.error

    def _admit(self, state: State) -> None:
        """Gives it a slot, with the longest start that any slot holds."""
        busy = [other.slot for other in self.requests if other.slot is not None]
        slot, source, shared = self._cache.place(state.cache_keys, busy, state.reuse, state.priority)
        shared = max(shared - self._rerun, 0)
        if shared and not self.backend.can_resume(shared, source):
            shared = 0
            self._cache.fill(slot, [])
        if shared and source != slot:
            self._cache.fill(slot, [])  # which is true even if the copy is interrupted
            self.backend.copy_prefix(source, slot, shared)
            self._cache.fill(slot, state.cache_keys[:shared])
        state.slot, state.position = slot, shared
        if not state.admitted:
            state.admitted, state.usage.cached_tokens = True, shared

    def _end_finished(self) -> None:
        for state in self.requests:
            if state.error or state.usage.finish_reason or state.abandoned:
                self._end(state)

    def _end(self, state: State) -> None:
        with self._changed:
            self.requests = [other for other in self.requests if other is not state]
        if state in self.served and self._steering:
            self._energy.charge(self._steering, [other.usage for other in self.served if other in self.requests])
        if self._steering and not self.requests:
            self._steering.end()
        if not (state.error or state.usage.finish_reason):
            state.usage.finish_reason = "cancelled"
            with suppress(RequestError), blaming_the_request():
                flush(state)
        state.waited_s = state.waited_s if state.started else time.monotonic() - state.arrived
        self.on_end(state)
        state.slot, state.done = None, True


def _superseded() -> AbortedError:
    return AbortedError("The model was closed or began another answer. Finish one stream at a time.")
