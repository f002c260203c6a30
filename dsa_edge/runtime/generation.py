"""The generation loop, on tokens. Each turn serves the requests that the scheduler chooses."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from dsa_edge.backends.adapter_pool import AdapterError
from dsa_edge.backends.backend import Backend
from dsa_edge.description.cache import PROMPT_TILE
from dsa_edge.ops.adapter import Adapter
from dsa_edge.ops.step import Sparsity, last_cut
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.prefix_cache import PrefixCache
from dsa_edge.runtime.engine.request_state import OwnFault, Request, SparsitySelection, Status, Usage
from dsa_edge.runtime.engine.scheduler import Turn, account, schedule
from dsa_edge.runtime.engine.turns import TurnRunner, flush
from dsa_edge.runtime.errors import RequestError, UnavailableError, blaming_the_request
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

        With `drafts`, a request that has a step to itself verifies draft tokens in it.
        """
        self.backend = backend
        self.parallel = parallel
        self._bits = backend.architecture.bits
        self._runner = TurnRunner(backend, meter, drafts)
        self._cache = PrefixCache(backend.slots, backend.resume_point)
        self._rerun = int(bool(drafts and drafts.layer))  # the draft layer's entry for a row has the next token in it
        self._steering = steering
        self._energy = EnergyShares()
        self._requests: list[Request] = []
        self.served: list[Request] = []  # by the latest turn
        self.active: list[Request] = []  # those, and the others that take turns with them
        self.on_end: Callable[[Request], None] = lambda request: None  # called just before a request is done
        self._turns = 0

    @property
    def requests(self) -> list[Request]:
        """The requests that have not ended, in order of arrival."""
        return self._requests.copy()

    def add(self, request: Request) -> None:
        request.usage.prompt_tokens = len(request.prompt)
        request.usage.stored_bits = self._bits
        self._requests.append(request)

    def run(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampler: Sampler,
        sparsity: Sparsity,
        usage: Usage,
        reuse: bool,
        steering: Steering | None = None,
        adapter: Adapter | None = None,
    ) -> Iterator[int]:
        """Yields one request's tokens, and takes the turns itself, for a benchmark. Its prefill is one turn."""
        selection = SparsitySelection(sparsity, adapter=adapter)
        request = Request(prompt, max_tokens, sampler, None, selection, usage=usage, reuse=reuse)
        request.chunked = False
        self._steering = steering
        self.add(request)
        try:
            while not request.finished:
                written = len(usage.tokens)
                self.turn()
                yield from usage.tokens[written:]
        finally:
            request.cancelled = True
            self._end_finished()
        if request.error:
            raise request.error

    def turn(self) -> list[Request]:
        """Schedules a turn, runs it, and ends what has finished. Returns the requests that it served, if any.

        If the back end fails, those requests end with the error.
        """
        self._end_finished()
        everyone = self.requests
        requests = [request for request in everyone if not request.paused]
        if not requests:
            self._runner.wake_readers()
            return []
        turn = schedule(requests, self.backend.slots, self.parallel, self._turns, self.backend.adapters.most_places)
        if turn.requests[0].slot is None and not turn.evicted:
            turn.evicted = self._paused_victim(everyone, requests)
        self._turns += 1
        began = time.monotonic()
        try:
            self._take(turn)
        except BaseException as error:  # a panic in a Rust library is no Exception
            for request in turn.requests:
                request.error = error
        account(requests, turn, self._turns, time.monotonic() - began)
        self._end_finished()
        return turn.requests

    def abort(self, error: BaseException) -> None:
        """Ends every request that has not finished with that error."""
        for request in self.requests:
            request.error = request.error or error
        self._end_finished()

    def _paused_victim(self, everyone: Sequence[Request], running: Sequence[Request]) -> Request | None:
        """Returns the paused request to evict, if no slot is free. The scheduler counts such a one's slot as free."""
        holders = [request for request in everyone if request.slot is not None]
        if len(holders) < self.backend.slots:
            return None
        return min((request for request in holders if request not in running), key=lambda request: request.latest_turn)

    def _take(self, turn: Turn) -> None:
        first = turn.requests[0]
        if not self._hold_adapters(turn.requests):
            return
        steering = None  # it hears only of a change
        if turn.requests != self.served:
            steering = self._steering
            self._runner.wake_readers()
        if turn.active != self.active:
            for request in self.active:
                overtaken = request not in turn.active and turn.active[0].priority < request.priority
                if overtaken and request.status not in (Status.WAITING, Status.FINISHED):
                    request.usage.preemptions += 1
            self.active = turn.active
        self.served = turn.requests
        if steering:
            fresh = [first.usage] if first.status is Status.WAITING else []
            self._energy.charge(steering, [request.usage for request in turn.requests], fresh)
        if turn.evicted:
            turn.evicted.preempt()
        if first.status is Status.WAITING and not self._begin(first):
            return
        if first.images and not first.multimodal:
            first.status = Status.ENCODING
        elif first.slot is None:
            self._admit(first)
        if steering:
            stop = self._runner.chunk_end(first) if len(turn.active) > 1 else len(first.prompt)
            steering.begin(max(stop - first.position, 0), first.selection.sparsity, first.selection.rungs)
        if first.status is Status.ENCODING:
            self._runner.encode(first)
        elif first.status is Status.DECODING:
            self._runner.decode(turn.requests, self._steering)
        else:
            self._runner.prefill(first)
            self._cache.fill(first.slot or 0, first.cache_keys[: first.position])

    def _hold_adapters(self, requests: Sequence[Request]) -> bool:
        """Loads these requests' adapters. One that cannot be loaded fails its own requests, and no others."""
        try:
            if adapters := [request.adapter for request in requests if request.adapter]:
                self.backend.adapters.hold(adapters)
        except AdapterError as error:
            for request in requests:
                if request.adapter is error.adapter:
                    request.error = UnavailableError(str(error), "adapter", "adapter_unavailable")
            return False
        return True

    def _begin(self, request: Request) -> bool:
        request.started = time.monotonic()
        request.waited_s = request.started - request.arrived
        if request.matcher:
            with OwnFault(request):
                request.matcher.open(lambda: request.abandoned)
        return not request.error

    def _admit(self, request: Request) -> None:
        """Gives a request a slot, with as much of the longest cached start as its state can give back."""
        busy = [other.slot for other in self.requests if other.slot is not None]
        slot, source, shared = self._cache.place(request.cache_keys, busy, request.reuse, request.priority)
        shared = max(shared - self._rerun, 0)
        multiple = PROMPT_TILE if shared in request.routed_rows else self.backend.alignment
        branch = last_cut(shared, multiple, request.bidirectional)
        start = self.backend.resume_point(source, branch)
        self._cache.fill(slot, [])  # which is true even if the copy is interrupted
        if start and source != slot:
            self.backend.copy_prefix(source, slot, start)
        self._cache.fill(slot, request.cache_keys[:start])
        request.slot = slot
        request.position = start
        request.branch = branch
        if request.status is not Status.PREEMPTED:
            # Rows that run again only to align the prefill were found in the cache all the same.
            request.usage.cached_tokens = shared if start == branch else start
        request.status = Status.PREFILLING

    def _end_finished(self) -> None:
        for request in self.requests:
            if request.error or request.usage.finish_reason or request.abandoned:
                self._end(request)

    def _end(self, request: Request) -> None:
        self._requests.remove(request)
        if request in self.served and self._steering:
            self._energy.charge(self._steering, [other.usage for other in self.served if other in self.requests])
        if self._steering and not self.requests:
            self._steering.end()
        if not (request.error or request.usage.finish_reason):
            request.usage.finish_reason = "cancelled"
            with suppress(RequestError), blaming_the_request():
                flush(request)
        request.waited_s = request.waited_s if request.started else time.monotonic() - request.arrived
        self.on_end(request)
        request.slot = None
        request.status = Status.FINISHED
        request.wake()
