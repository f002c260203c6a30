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
from dsa_edge.serve.protocol.errors import ApiError, as_api_error, unavailable
from dsa_edge.serve.scheduling.input_processor import MAX_PREPARING

_IDLE_BEAT_S = 0.5

logger = logging.getLogger(__name__)


def _chore(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:
        logger.error("After an answer: %s", InternalError.of(error))


class ModelManager:
    """Admits jobs to the model's engine. After an error in the model nothing about it is trusted, so it stops.

    An error in what belongs to one job (its sampling, its grammar or its text) fails that job alone.
    """

    def __init__(self, open_model: Callable[[], Model], queue_limit: int, observe: Callable[[Request], None]) -> None:
        self._open_model, self._queue_limit, self._observe = open_model, queue_limit, observe
        self._changed = threading.Condition()
        self._placed, self._hopeful = 0, 0  # requests that are being prepared, with a place in the queue and without
        self._stopping, self._job_s = False, 1.0
        self.model: Model | None = None
        self.fault: BaseException | None = None
        self.on_turn: Callable[[list[Request]], None] = lambda served: None
        self.beats = 0  # turns and moments of rest: what the watchdog is fed by
        self._beaten = time.monotonic()
        self.thread = threading.Thread(target=self._run, name="model", daemon=True)

    @property
    def ready(self) -> bool:
        return self.model is not None and not self._stopping

    @property
    def jobs(self) -> list[Request]:
        """Those that have not ended, in order of arrival."""
        return self.model.generator.requests if self.model else []

    @property
    def running(self) -> list[Request]:
        active = self.model.generator.active if self.model else []
        return [job for job in self.jobs if job in active]

    @property
    def current(self) -> Request | None:
        return next(iter(self.running), None)

    @property
    def waiting(self) -> int:
        running = self.running
        return sum(not job.cancelled and job not in running for job in self.jobs)

    @property
    def stalled_s(self) -> float:
        """Since the latest beat."""
        return time.monotonic() - self._beaten

    @contextmanager
    def admission(self, may_be_urgent: bool = False) -> Iterator[bool]:
        """Holds a place while a job is made, so that an overload is refused before it costs anything.

        It gives False if there is no place, but the job may turn out to be urgent enough for `make_room`.
        """
        with self._changed:
            if not self.ready:
                raise unavailable("is stopping" if self._stopping else "is still loading the model")
            if not (placed := self._has_room()) and not (may_be_urgent and self._hopeful < MAX_PREPARING):
                raise self._full()
            self._placed, self._hopeful = self._placed + placed, self._hopeful + (not placed)
        try:
            yield placed
        finally:
            with self._changed:
                self._placed, self._hopeful = self._placed - placed, self._hopeful - (not placed)

    def make_room(self, job: Request) -> None:
        """The newest of the least urgent jobs that have not begun is refused in its place. Raises if there is none."""
        with self._changed:
            if self._has_room():
                return
            others = [other for other in self.jobs if not other.cancelled]
            lesser = [other for other in others if other.priority > job.priority and other.status is Status.WAITING]
            if lesser:
                refused = max(reversed(lesser), key=lambda other: other.priority)
                refused.error, refused.cancelled = self._full(), True
            elif job.priority >= min((other.priority for other in others), default=0):
                raise self._full()

    def submit(self, job: Request) -> None:
        with self._changed:
            if self._stopping or not self.model:
                raise unavailable("is stopping" if self._stopping else "is still loading the model")
            job.cancel_asked = lambda: self._stopping
            self.model.engine.submit(job)

    def cancel(self, job: Request) -> None:
        job.cancelled = True
        job.waited_s = job.waited_s if job.started else time.monotonic() - job.arrived

    def stop(self) -> None:
        """Whatever has not finished fails. The waiting are told at once, since the model may be stuck."""
        with self._changed:
            self._stopping, running = True, self.running
            self._changed.notify()
        for job in self.jobs:
            if job not in running:
                job.error = job.error or unavailable("is stopping")
                job.status = Status.FINISHED
                job.wake()

    def _has_room(self) -> bool:
        assert self.model
        return (
            self._placed + sum(not job.cancelled for job in self.jobs)
            < self._queue_limit + self.model.generator.parallel
        )

    def _full(self) -> ApiError:
        message = f"The queue is full, at {self._queue_limit} requests. Try again shortly."
        return ApiError(message, code="queue_full", status=429, retry_s=math.ceil(self._job_s))

    def _beat(self) -> None:
        self.beats, self._beaten = self.beats + 1, time.monotonic()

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
        _chore(lambda: self.on_turn(served))
        self._beat()

    def _wait_for_stop(self, engine: Engine) -> None:
        with self._changed:
            while not self._stopping:
                if not (self.jobs or engine.working):
                    self._beat()
                self._changed.wait(_IDLE_BEAT_S)

    def _end(self, job: Request) -> None:
        error = job.error
        if error and not isinstance(error, RequestError):
            self.fault = error
            self.stop()
            job.error = ApiError(f"The model failed, and the server is stopping: {error}", code="fault", status=500)
        elif error:
            job.error = as_api_error(error).with_traceback(None)
        elif job.usage.finish_reason == "cancelled":
            job.error = unavailable("is stopping")  # a client that left does not see it
        if job.started:
            self._job_s += 0.2 * (time.monotonic() - job.started - self._job_s)
            _chore(lambda: self._observe(job))
        job.status = Status.FINISHED  # before the grammar's worker is given back, which its client need not wait for
        _chore(job.wake)
        if job.matcher:
            _chore(job.matcher.close)
