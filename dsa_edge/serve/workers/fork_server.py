"""The process that workers are forked from, and a worker's own loop.

The server is a new interpreter with one thread, which never loads a back end. It builds the workers' state once, and
they share its pages, so a new worker costs milliseconds and little memory.

Messages and descriptors travel by `multiprocessing`, but its fork server cannot serve here. There is one for the whole
process, it preloads only modules and only at its start, and it reaps a child at once, so a kill could hit a reused pid.
"""

import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

import psutil

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.errors import InternalError, RequestError, UnavailableError

_COMMAND_S = 5  # for the server's answer, and for any message that has begun
_LOAD_S = 120  # for a command that builds state
_PR_SET_PDEATHSIG = 1

# systemd signals every process of a service. These must outlast the drain, and end when their owner does.
_BOOT = f"""
import signal, sys
for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP: signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from {__name__} import main
main(int(sys.argv[1]))
"""
_ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}  # or each thread that a worker starts would take 64 MiB of its address space
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

_owner: Connection  # in a worker, its line to the process that gives it work


def no_worker(why: object) -> UnavailableError:
    return UnavailableError(f"No worker process could take the request: {why}. Try again shortly.", code="no_worker")


def pipe() -> tuple[Connection, Connection]:
    """Returns the owner's end of a pipe, which raises OSError if a message stalls midway, and the child's."""
    ours, theirs = multiprocessing.Pipe()
    with socket.fromfd(ours.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            same.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _COMMAND_S, 0))
    return ours, theirs


class ForkServer:
    """The owner's handle on the server. One that fails to answer is killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control, theirs = pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path],
                env=os.environ | _ONE_THREAD | _ONE_ARENA,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a library's last words may quote a prompt
                pass_fds=[theirs.fileno()],
            )
        self.close = weakref.finalize(self, _stop, self.process)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def ask(self, command: str, argument: Any = None, connection: Connection | None = None) -> Any:
        """Has the server run one of the commands in `main`, and returns the result."""
        with self._lock:
            try:
                self._control.send((command, argument))
                if connection:
                    send_handle(self._control, connection.fileno(), self.process.pid)
                if not self._control.poll(_LOAD_S if command in ("start", "preload") else _COMMAND_S):
                    raise TimeoutError("it did not answer")
                result, failure = self._control.recv()
            except (OSError, EOFError) as error:
                self.close()
                raise no_worker(f"the fork server failed ({error!r})") from error
        if failure:
            raise failure
        return result


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def ask_owner(*arguments: Any) -> Any:
    """From a worker, calls the `callback` that came with the present call, and returns its result."""
    _tell_owner("callback", arguments)
    return _owner.recv()


def main(descriptor: int) -> NoReturn:
    """Obeys the owner until that closes the line or dies."""
    control = Connection(descriptor)
    state = None
    # A core dump would hold prompts. A limit of 1 also stops one that is piped to a program, which 0 does not.
    no_core = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    resource.setrlimit(resource.RLIMIT_CORE, (no_core, no_core))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, no exit code could be read
    with suppress(ConnectionError, EOFError):
        while True:
            command, argument = control.recv()
            result = None
            try:
                if command == "start":
                    state = argument()
                    _trim()
                elif command == "preload":
                    argument(state)
                    _trim()
                elif command == "fork":
                    result = _fork(control, state, argument)
                elif command == "reap":  # only now may the pid be used again
                    result = os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1])
            except BaseException as error:  # no client's text comes here
                control.send((None, error if isinstance(error, RequestError) else no_worker(repr(error))))
            else:
                control.send((result, None))
    os._exit(0)


def _trim() -> None:
    """Gives back the free heap that loading a tokenizer leaves, which each worker would copy as it wrote there."""
    with suppress(AttributeError):  # it is glibc's
        ctypes.CDLL(None).malloc_trim(0)


def _fork(control: Connection, state: Any, memory: int) -> int:
    """Forks a worker, whose end of its pipe follows the command. Returns its pid."""
    global _owner
    with Connection(recv_handle(control)) as _owner:
        gc.freeze()  # or a worker's collector would write to every shared page
        server = os.getpid()
        if pid := os.fork():
            return pid
        try:
            control.close()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == server:
                _limit_memory(memory)
                _work(state)
        finally:
            os._exit(1)


def _limit_memory(added: int) -> None:
    most = psutil.Process().memory_info().vms + added
    present = resource.getrlimit(resource.RLIMIT_AS)[0]
    if present != resource.RLIM_INFINITY:
        most = min(most, present)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with suppress(OSError):  # when the board runs out of memory, a worker goes first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _work(state: Any) -> NoReturn:
    while True:
        try:
            function, arguments = _owner.recv()
            _tell_owner("result", function(state, *arguments))
        except MemoryError:
            os.abort()  # as Rust does
        except BaseException as error:  # a panic in a Rust library is no Exception. With no owner, this raises
            _tell_owner("error", error if isinstance(error, DsaEdgeError) else InternalError.of(error))


def _tell_owner(kind: str, value: Any) -> None:
    _owner.send((kind, value, time.process_time()))
