"""The generation loop, on tokens. Each turn serves the requests that the scheduler chooses."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from dsa_edge.backends.protocol import Backend
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.prefix_cache import PrefixCache
from dsa_edge.runtime.engine.request_state import FixedCompute, GenerationState, State, Usage
from dsa_edge.runtime.engine.scheduler import Turn, account, schedule
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter
from dsa_edge.runtime.engine.turns import TurnRunner, flush
from dsa_edge.runtime.errors import RequestError, blaming_the_request
from dsa_edge.runtime.sampling import Sampler
from dsa_edge.runtime.steering import EnergyShares, Steering


class Generator:
    """Owns a back end's cache. Any thread may add a request or list them, and one thread takes the turns."""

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
        self._requests: list[State] = []
        self.served: list[State] = []  # by the latest turn
        self.active: list[State] = []  # those, and the others that take turns with them
        self.on_end: Callable[[State], None] = lambda state: None  # called just before a request is done
        self._turns = 0

    @property
    def requests(self) -> list[State]:
        """Those that have not ended, in order of arrival."""
        return self._requests.copy()

    def add(self, state: State) -> None:
        state.usage.prompt_tokens = len(state.prompt)
        self._requests.append(state)

    def run(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampler: Sampler,
        sparsity: Sparsity,
        usage: Usage,
        reuse: bool,
        steering: Steering | None = None,
    ) -> Iterator[int]:
        """Yields one request's tokens, and takes the turns itself, for a benchmark. Its prefill is one turn."""
        state = GenerationState(prompt, max_tokens, sampler, None, FixedCompute(sparsity), usage=usage, reuse=reuse)
        state.chunked = False
        self._steering = steering
        self.add(state)
        try:
            while not state.done:
                written = len(usage.tokens)
                self.turn()
                yield from usage.tokens[written:]
        finally:
            state.cancelled = True
            self._end_finished()
        if state.error:
            raise state.error

    def turn(self) -> list[State]:
        """Schedules a turn, runs it, and ends what has finished. Returns the requests that it served, if any.

        If the back end fails, those requests end with the error.
        """
        self._end_finished()
        everyone = self.requests
        requests = [state for state in everyone if not state.paused]
        if not requests:
            return []
        turn = schedule(requests, self._slots, self.parallel, self._turns)
        if turn.requests[0].slot is None and not turn.evicted:
            turn.evicted = self._paused_victim(everyone, requests)
        self._turns += 1
        began = time.monotonic()
        try:
            self._take(turn)
        except BaseException as error:  # a panic in a Rust library is no Exception
            for state in turn.requests:
                state.error = error
        account(requests, turn, self._turns, time.monotonic() - began)
        self._end_finished()
        return turn.requests

    def abort(self, error: BaseException) -> None:
        """Ends every request that has not finished with that error."""
        for state in self.requests:
            state.error = state.error or error
        self._end_finished()

    def _paused_victim(self, everyone: Sequence[State], running: Sequence[State]) -> State | None:
        """The scheduler counts a paused request's slot as free. Returns the one to evict, if no other slot is."""
        holders = [state for state in everyone if state.slot is not None]
        if len(holders) < self._slots:
            return None
        return min((state for state in holders if state not in running), key=lambda state: state.latest_turn)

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
            turn.evicted.lose_slot()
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
        else:
            self._runner.prefill(first)
            self._cache.fill(first.slot or 0, first.cache_keys[: first.position])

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
        self._requests.remove(state)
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
        state.slot = None
        state.done = True
        state.wake()
