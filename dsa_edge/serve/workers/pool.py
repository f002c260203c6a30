"""Lends out workers, and holds them to their deadlines and their memory, which `multiprocessing.Pool` does not."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import psutil

from dsa_edge.runtime.errors import AbortedError, RequestError, UnavailableError
from dsa_edge.serve.workers.fork_server import ForkServer, no_worker, pipe

MAX_MEMORY = 256 << 20  # that the workers may add to what they share: each alone, and all together
_IDLE_WORKERS = 2  # the most that are kept
_IDLE_MEMORY = 8 << 20  # a larger one is not kept
_TICK_S = 0.02
_CPU_SHARE = 0.5  # of a deadline's seconds, that a call may compute for
_GRACE = 3  # times those seconds, by which a call that waits for a processor may be late
_MOST_GRACE_S = 6.0
_HEAVY_S = 0.05  # in a crowd, a call that has computed for this long yields to the model and to quick calls
_NICER = 5

Result = TypeVar("Result")
Aborted = Callable[[], bool]  # whether the work is no longer wanted, as when a client leaves


class WorkLimitError(RequestError):
    """The work passed a limit or crashed, as it would on an idle machine too.

    Its message is a predicate, such as "takes more than 2 s".
    """


class Deadline(NamedTuple):
    """A call's time. If it computes for too much of `seconds` it is to blame, and if it misses `at` the machine is."""

    seconds: float
    at: float
    aborted: Aborted

    @classmethod
    def after(cls, seconds: float, aborted: Aborted = lambda: False, grace: bool = True) -> "Deadline":
        """Starts a deadline. A call that the model waits for gets no `grace`."""
        late_s = min(_GRACE * seconds, _MOST_GRACE_S) if grace else 0
        return cls(seconds, time.monotonic() + seconds + late_s, aborted)

    def check_wanted(self) -> None:
        if self.aborted():
            raise AbortedError("The request was abandoned.")


class Worker:
    """A process that runs one call at a time. A call's function gets the pool's state as its first argument."""

    def __init__(self, pool: "WorkerPool", server: ForkServer, generation: int) -> None:
        self._pool = pool
        self.server = server
        self.generation = generation
        self._connection, theirs = pipe()
        with theirs:
            self.pid: int = server.ask("fork", pool.max_memory, theirs)
        self.pending = False
        self.ended = False
        self.yielded = False
        self.memory = 0  # that it had added, at the latest look
        self.cpu_s = 0.0  # of the latest call
        self._clock = 0.0  # its processor time at that call's end
        try:
            self._process = psutil.Process(self.pid)
            self._shared = psutil.Process(server.process.pid).memory_info()
        except (psutil.Error, OSError):
            self.end()
            raise

    def call(
        self, deadline: Deadline, function: Callable[..., Result], *arguments: Any, callback: Any = None
    ) -> Result:
        self.submit(function, *arguments)
        result: Result = self.result(deadline, callback)
        return result

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.pending = True
        self._send((function, arguments))

    def result(self, deadline: Deadline, callback: Any = None) -> Any:
        """Returns or raises what the call did. Past a limit, the worker is killed."""
        kind, value, clock = self._receive(deadline)
        while kind == "callback":
            self._watch(deadline)
            self._send(callback(*value))
            kind, value, clock = self._receive(deadline)
        self.pending = False
        self.cpu_s = clock - self._clock
        self._clock = clock
        if kind == "error":
            raise value
        return value

    def look(self) -> bool:
        """Updates `memory`, and returns whether it lives."""
        with suppress(psutil.Error, OSError):
            now = None if self.ended else self._process.memory_info()
            if now and now.vms:
                then = self._shared
                self.memory = max(now.vms - then.vms, (now.rss - now.shared) - (then.rss - then.shared), 0)
                return True
        return False

    def end(self) -> int | None:
        """Kills it, and returns its exit code if that can still be known."""
        if self.ended:
            return None
        self.ended = True
        self.memory = 0
        if self.server.alive:  # if not, the worker died with it, and the pid may be another's
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._connection.close()
        with suppress(UnavailableError):
            return int(self.server.ask("reap", self.pid))
        return None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.release(self)

    def _send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._cause_of_death() from None

    def _receive(self, deadline: Deadline) -> Any:
        try:
            while not self._connection.poll(_TICK_S):
                self._watch(deadline)
            return self._connection.recv()
        except (OSError, EOFError):
            raise self._cause_of_death() from None

    def _watch(self, deadline: Deadline) -> None:
        try:
            self._check_limits(deadline)
        except RequestError:
            self.end()
            raise

    def _check_limits(self, deadline: Deadline) -> None:
        deadline.check_wanted()
        if self.look() and self._pool.must_give_way(self):
            alone = self.memory > self._pool.max_memory * 0.9
            raise self._out_of_memory() if alone else no_worker("other requests are using the workers' memory")
        used_s = self._running_s()
        most_s = _CPU_SHARE * deadline.seconds
        if used_s > most_s:
            raise WorkLimitError(f"takes more than {most_s:.2g} s of processor time", code="time_limit")
        if used_s > _HEAVY_S and not self.yielded and self._pool.crowded:
            self.yielded = True  # for good, since only root could undo it
            with suppress(psutil.Error, OSError):
                self._process.nice(self._process.nice() + _NICER)
        if time.monotonic() > deadline.at:
            raise no_worker("the processor is too busy")

    def _running_s(self) -> float:
        with suppress(psutil.Error, OSError):
            return sum(self._process.cpu_times()[:2]) - self._clock
        return 0.0

    def _out_of_memory(self) -> WorkLimitError:
        return WorkLimitError(f"needs more than {self._pool.max_memory >> 20} MiB", code="memory_limit")

    def _cause_of_death(self) -> RequestError:
        code = self.end()
        if code == -signal.SIGABRT:  # which is how a failed allocation ends
            return self._out_of_memory()
        if code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGTRAP, -signal.SIGFPE):
            return WorkLimitError("crashes the process that works on it", code="crash")
        return no_worker("its worker was killed")


class WorkerPool:
    """Gives every caller a worker at once, so that quick work never waits behind slow. It replaces a dead fork server.

    `make_state`, and the functions that are called, must be picklable.
    """

    def __init__(self, make_state: Callable[[], Any], max_memory: int = MAX_MEMORY) -> None:
        self.max_memory = max_memory
        self._make_state = make_state
        self._preloads = dict[str, Callable[[Any], Any]]()
        self._generation = 0  # counts the preloads. A worker from before the latest is not used again
        self._server: ForkServer | None = None
        self._idle = list[Worker]()
        self._leased = set[Worker]()
        self._closed = False
        self._lock = threading.Lock()
        self._loading = threading.RLock()

    @property
    def crowded(self) -> bool:
        return len(self._leased) > _IDLE_WORKERS

    def check(self) -> None:
        """Starts the fork server if need be, and raises unless it answers."""
        self._running().ask("ping")
        self._replenish()

    def preload(self, name: str, function: Callable[[Any], Any]) -> None:
        """Runs it once in the fork server, so that later workers share what it loads. It replaces one of that name."""
        if self._preloads.get(name) is function:
            return
        with self._loading:
            if self._preloads.get(name) is not function:
                self._running().ask("preload", function)
                self._generation += 1
                self._preloads[name] = function

    def lease(self) -> Worker:
        """Returns a worker. Leaving its `with` block gives it back."""
        while True:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            if worker is None or self._fit(worker):
                break
            worker.end()
        worker = worker or self._fork()
        with self._lock:
            self._leased.add(worker)
        return worker

    def release(self, worker: Worker) -> None:
        fit = self._fit(worker)
        with self._lock:
            self._leased.discard(worker)
            if fit and len(self._idle) < _IDLE_WORKERS:
                return self._idle.append(worker)
        worker.end()
        if worker.server.alive:
            self._replenish()

    def must_give_way(self, worker: Worker) -> bool:
        """Whether the workers together pass the bound, and this is the largest of those at work."""
        with self._lock:
            total = sum(other.memory for other in self._leased)
            return total > self.max_memory and all(worker.memory >= w.memory for w in self._leased if w.pending)

    def close(self) -> None:
        """Ends the fork server, and the workers with it."""
        self._closed = True
        if self._server:
            self._server.close()
        with self._lock:
            idle = self._idle
            self._idle = []
        for worker in idle:
            worker.end()

    def _fork(self) -> Worker:
        generation = self._generation
        try:
            return Worker(self, self._running(), generation)
        except (OSError, psutil.Error) as error:
            raise no_worker(error) from error

    def _replenish(self) -> None:
        """Forks idle workers, so that the next request does not wait for one."""
        with suppress(UnavailableError):
            while len(self._idle) + len(self._leased) < _IDLE_WORKERS:
                worker = self._fork()
                with self._lock:
                    self._idle.insert(0, worker)

    def _fit(self, worker: Worker) -> bool:
        current = worker.server.alive and worker.generation == self._generation
        return current and not (worker.pending or worker.yielded) and worker.look() and worker.memory < _IDLE_MEMORY

    def _running(self) -> ForkServer:
        with self._loading:
            if self._closed:
                raise no_worker("the server is stopping")
            if not (self._server and self._server.alive):
                try:
                    self._server = ForkServer()
                    self._server.ask("start", self._make_state)
                    for function in self._preloads.values():
                        self._server.ask("preload", function)
                except OSError as error:
                    raise no_worker(error) from error
                except UnavailableError:
                    assert self._server
                    self._server.close()
                    raise
            return self._server
