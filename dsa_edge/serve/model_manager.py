"""The daemon's hold on its model: loading it, the limit on the requests that wait for it, and giving it up."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dsa_edge.runtime.engine.request_state import Request, Status
from dsa_edge.runtime.engine.thread import Engine
from dsa_edge.runtime.errors import InternalError, RequestError
from dsa_edge.runtime.model import Model
from dsa_edge.serve.intake import MAX_PREPARING
from dsa_edge.serve.monitoring.metrics import Metrics
from dsa_edge.serve.protocol.errors import ApiError, as_api_error, unavailable

_IDLE_BEAT_S = 0.5

logger = logging.getLogger(__name__)


def _chore(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:
        logger.error("After an answer: %s", InternalError.of(error))


class ModelManager:
    """Admits requests to the model's engine. After an error in the model nothing about it is trusted, so it stops.

    An error in what belongs to one request (its sampling, its grammar or its text) fails that request alone.
    """

    def __init__(self, open_model: Callable[[], Model], queue_limit: int, metrics: Metrics) -> None:
        self._open_model = open_model
        self._queue_limit = queue_limit
        self._metrics = metrics
        self._changed = threading.Condition()
        self._preparing = {True: 0, False: 0}  # how many requests, by whether they have a place in the queue
        self._stopping = False
        self._answer_s = 1.0  # a moving mean, for Retry-After
        self.model: Model | None = None
        self.fault: BaseException | None = None
        self.beats = 0  # turns and moments of rest: what the watchdog is fed by
        self._beaten = time.monotonic()
        self.thread = threading.Thread(target=self._run, name="model", daemon=True)

    @property
    def ready(self) -> bool:
        return self.model is not None and not self._stopping

    @property
    def requests(self) -> list[Request]:
        """The requests that have not ended, in order of arrival."""
        return self.model.generator.requests if self.model else []

    @property
    def running(self) -> list[Request]:
        active = self.model.generator.active if self.model else []
        return [request for request in self.requests if request in active]

    @property
    def current(self) -> Request | None:
        return next(iter(self.running), None)

    @property
    def waiting(self) -> int:
        running = self.running
        return sum(not request.cancelled and request not in running for request in self.requests)

    @property
    def stalled_s(self) -> float:
        """The time since the latest beat."""
        return time.monotonic() - self._beaten

    @contextmanager
    def admission(self, may_be_urgent: bool = False) -> Iterator[bool]:
        """Holds a place while a request is made, so that an overload is refused before it costs anything.

        It gives False if there is no place, but the request may turn out to be urgent enough for `make_room`.
        """
        with self._changed:
            placed = self._has_room()
            if not (placed or (may_be_urgent and self._preparing[False] < MAX_PREPARING)):
                raise self._full()
            self._preparing[placed] += 1
        try:
            yield placed
        finally:
            with self._changed:
                self._preparing[placed] -= 1

    def make_room(self, request: Request) -> None:
        """Refuses the newest of the least urgent requests that have not begun, in its place, or else raises."""
        with self._changed:
            if self._has_room():
                return
            others = [other for other in self.requests if not other.cancelled]
            lesser = [other for other in others if other.priority > request.priority and other.status is Status.WAITING]
            if lesser:
                refused = max(reversed(lesser), key=lambda other: other.priority)
                refused.error = self._full()
                refused.cancelled = True
            elif request.priority >= min((other.priority for other in others), default=0):
                raise self._full()

    def submit(self, request: Request) -> None:
        with self._changed:
            request.cancel_asked = lambda: self._stopping
            self._ready_model().engine.submit(request)

    def cancel(self, request: Request) -> None:
        request.cancelled = True
        if not request.started:
            request.waited_s = time.monotonic() - request.arrived

    def stop(self) -> None:
        """Fails whatever has not finished. The waiting are told at once, since the model may be stuck."""
        with self._changed:
            self._stopping = True
            running = self.running
            self._changed.notify()
        for request in self.requests:
            if request not in running:
                request.error = request.error or unavailable("is stopping")
                request.status = Status.FINISHED
                request.wake()

    def _ready_model(self) -> Model:
        if self._stopping or not self.model:
            raise unavailable("is stopping" if self._stopping else "is still loading the model")
        return self.model

    def _has_room(self) -> bool:
        places = self._queue_limit + self._ready_model().generator.parallel
        return self._preparing[True] + sum(not request.cancelled for request in self.requests) < places

    def _full(self) -> ApiError:
        message = f"The queue is full, at {self._queue_limit} requests. Try again shortly."
        return ApiError(message, code="queue_full", status=429, retry_s=math.ceil(self._answer_s))

    def _beat(self) -> None:
        self.beats += 1
        self._beaten = time.monotonic()

    def _run(self) -> None:
        try:
            with self._open_model() as model:
                self._beat()
                model.generator.on_end = self._end
                model.engine.on_turn = self._after_turn
                self.model = model
                self._wait_for_stop(model.engine)
        except BaseException as error:
            self.fault = self.fault or error  # closing a faulted GPU fails too
        finally:
            self.stop()

    def _after_turn(self, served: list[Request]) -> None:
        _chore(lambda: self._metrics.observe_turn(served))
        self._beat()

    def _wait_for_stop(self, engine: Engine) -> None:
        with self._changed:
            while not self._stopping:
                if not (self.requests or engine.working):
                    self._beat()
                self._changed.wait(_IDLE_BEAT_S)

    def _end(self, request: Request) -> None:
        error = request.error
        if error and not isinstance(error, RequestError):
            self.fault = error
            self.stop()
            request.error = ApiError(f"The model failed, and the server is stopping: {error}", code="fault", status=500)
        elif error:
            request.error = as_api_error(error).with_traceback(None)
        elif request.usage.finish_reason == "cancelled":
            request.error = unavailable("is stopping")  # a client that left does not see it
        if request.started:
            self._answer_s += 0.2 * (time.monotonic() - request.started - self._answer_s)
            _chore(lambda: self._metrics.observe(request))
        request.status = Status.FINISHED  # now, so that its client does not wait for the grammar's worker
        _chore(request.wake)
        if request.matcher:
            _chore(request.matcher.close)
