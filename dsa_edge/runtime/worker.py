"""A worker process, for work whose cost a client controls. Unlike a thread, it can be killed, and may crash."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

import psutil

from dsa_edge.runtime.errors import AbortedError, RequestError, UnavailableError
from dsa_edge.runtime.fork_server import COMMAND_S, Channel, ForkServer, no_worker

MAX_MEMORY = 256 << 20  # that the workers may add to what they share: each alone, and all together
_TICK_S = 0.02
_CPU_SHARE = 0.5  # of a deadline's seconds, that a call may compute for
_GRACE = 3  # times those seconds, by which a call that waits for a processor may be late
_MOST_GRACE_S = 6.0
_HEAVY_S, _NICER = 0.05, 5  # in a crowd, a call that has computed for this long yields to the model and to quick calls

Result = TypeVar("Result")


class WorkLimitError(RequestError):
    """The work passed a limit or crashed, as it would on an idle machine too.

    Its message is a predicate, such as "takes more than 2 s".
    """

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code=code)


class Deadline(NamedTuple):
    """Work that computes for too much of `seconds` is to blame. If it is only late for `at`, the machine is."""

    seconds: float
    at: float
    aborted: Callable[[], bool]  # whether it has ended early, as when a client leaves

    @classmethod
    def after(cls, seconds: float, aborted: Callable[[], bool] = lambda: False, grace: bool = True) -> "Deadline":
        """Without `grace`, it is for a call that the model waits for."""
        late_s = min(_GRACE * seconds, _MOST_GRACE_S) if grace else 0
        return cls(seconds, time.monotonic() + seconds + late_s, aborted)


class _Pool(Protocol):
    @property
    def crowded(self) -> bool: ...

    @property
    def max_memory(self) -> int: ...

    def release(self, worker: "Worker") -> None: ...

    def must_give_way(self, worker: "Worker") -> bool: ...


class Worker:
    """It runs one call at a time. A call's function gets the pool's state as its first argument."""

    def __init__(self, pool: _Pool, server: ForkServer, generation: int) -> None:
        self._pool, self.server, self.generation = pool, server, generation
        ours, theirs = socket.socketpair()
        with theirs:
            self.pid: int = server.ask("fork", pool.max_memory, theirs)
        self._channel, self._clock = Channel(ours), 0.0
        self.pending, self.ended, self.yielded = False, False, False
        self.cpu_s = 0.0  # of the latest call
        self.memory = 0  # that it had added, at the latest look
        try:
            self._process, self._shared = psutil.Process(self.pid), psutil.Process(server.process.pid).memory_info()
        except (psutil.Error, OSError):
            self.end()
            raise

    def call(
        self, deadline: Deadline, function: Callable[..., Result], *arguments: Any, callback: Any = None
    ) -> Result:
        self.submit(function, *arguments)
        result: Result = self.result(deadline, callback)
        return result

    def submit(self, *message: Any) -> None:
        self.pending = True
        self._send(message[0], message[1:])

    def result(self, deadline: Deadline, callback: Any = None) -> Any:
        """What the call returned or raised. Past a limit, the worker is killed."""
        try:
            kind, value, clock = self._channel.receive(lambda: self._watch(deadline))
            while kind == "callback":
                self._watch(deadline)
                self._send(callback(*value))
                kind, value, clock = self._channel.receive(lambda: self._watch(deadline))
        except OSError:
            raise self._cause_of_death() from None
        self.pending, self.cpu_s, self._clock = False, clock - self._clock, clock
        if kind == "error":
            raise value
        return value

    def look(self) -> bool:
        """Whether it lives. It also updates `memory`."""
        with suppress(psutil.Error, OSError):
            if not self.ended and (now := self._process.memory_info()).vms:
                then = self._shared
                self.memory = max(now.vms - then.vms, (now.rss - now.shared) - (then.rss - then.shared), 0)
                return True
        return False

    def end(self) -> int | None:
        """Its exit code, if that can still be known."""
        if self.ended:
            return None
        self.ended, self.memory = True, 0
        if self.server.process.poll() is None:  # if not, the worker died with it, and the pid may be another's
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._channel.socket.close()
        with suppress(UnavailableError):
            return int(self.server.ask("reap", self.pid))
        return None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.release(self)

    def _send(self, *message: Any) -> None:
        try:
            self._channel.socket.settimeout(COMMAND_S)
            self._channel.send(*message)
            self._channel.socket.settimeout(_TICK_S)
        except OSError:
            raise self._cause_of_death() from None

    def _watch(self, deadline: Deadline) -> None:
        if deadline.aborted():
            self.end()
            raise AbortedError("The request was abandoned.")
        if self.look() and self._pool.must_give_way(self):
            alone = self.memory > self._pool.max_memory * 0.9
            self.end()
            raise self._out_of_memory() if alone else no_worker("other requests are using the workers' memory")
        if (used_s := self._running_s()) > (most := _CPU_SHARE * deadline.seconds):
            self.end()
            raise WorkLimitError(f"takes more than {most:.2g} s of processor time", "time_limit")
        if used_s > _HEAVY_S and not self.yielded and self._pool.crowded:
            self.yielded = True  # for good, since only root could undo it
            with suppress(psutil.Error, OSError):
                self._process.nice(self._process.nice() + _NICER)
        if time.monotonic() > deadline.at:
            self.end()
            raise no_worker("the processor is too busy")

    def _running_s(self) -> float:
        with suppress(psutil.Error, OSError):
            return sum(self._process.cpu_times()[:2]) - self._clock
        return 0.0

    def _out_of_memory(self) -> WorkLimitError:
        return WorkLimitError(f"needs more than {self._pool.max_memory >> 20} MiB", "memory_limit")

    def _cause_of_death(self) -> RequestError:
        code = self.end()
        if code == -signal.SIGABRT:  # which is how a failed allocation ends
            return self._out_of_memory()
        if code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGTRAP, -signal.SIGFPE):
            return WorkLimitError("crashes the process that works on it", "crash")
        return no_worker("its worker was killed")
