"""The process that workers are forked from, and a worker's own loop. worker.py is the owner's side of that loop.

The server is a new interpreter with one thread, which never loads a back end. It builds the workers' state once, and
they share its pages, so a new worker costs milliseconds and little memory.
"""

import ctypes
import gc
import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.errors import InternalError, RequestError, UnavailableError

COMMAND_S, _LOAD_S = 5.0, 120.0  # for the server's answer; for one that builds state
_LENGTH = struct.Struct("=Q")
_PR_SET_PDEATHSIG = 1

# systemd signals every process of a service. These must outlast the drain, and end when their owner does.
_BOOT = """
import signal, sys
for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP: signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from dsa_edge.runtime.fork_server import main
main(int(sys.argv[1]))
"""
_ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}  # or each thread that a worker starts would take 64 MiB of its address space
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

_owner: "Channel"  # in a worker, its line to the process that gives it work


class Channel:
    """Pickled messages over one end of a socket pair."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, on_timeout: Callable[[], None] | None = None) -> Any:
        """Each time that the socket times out it calls `on_timeout`, and goes on unless that raises."""
        [length] = _LENGTH.unpack(self._read(_LENGTH.size, on_timeout))
        return pickle.loads(self._read(length, on_timeout))

    def _read(self, count: int, on_timeout: Callable[[], None] | None) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            try:
                if not (received := self.socket.recv_into(rest)):
                    raise ConnectionResetError("the other process has ended")
                rest = rest[received:]
            except TimeoutError:
                if on_timeout is None:
                    raise
                on_timeout()
        return data


def no_worker(why: object) -> UnavailableError:
    return UnavailableError(f"No worker process could take the request: {why}. Try again shortly.", code="no_worker")


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    process.kill()
    process.wait()
    control.close()


class ForkServer:
    """The owner's handle on it. One that fails to answer is killed."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._control, self._lock, null = Channel(ours), threading.Lock(), subprocess.DEVNULL
        with theirs:  # its stderr is dropped, since a library's last words may quote a prompt
            words = [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path]
            streams: dict[str, Any] = {"stdin": null, "stdout": null, "stderr": null, "pass_fds": [theirs.fileno()]}
            self.process = process = subprocess.Popen(words, env=os.environ | _ONE_THREAD | _ONE_ARENA, **streams)
        self.close = weakref.finalize(self, _stop, process, ours)

    def ask(self, command: str, argument: Any = None, line: socket.socket | None = None) -> Any:
        with self._lock:
            try:
                self._control.socket.settimeout(_LOAD_S if command in ("start", "preload") else COMMAND_S)
                self._control.send(command, argument)
                if line:
                    socket.send_fds(self._control.socket, [b"."], [line.fileno()])
                result, failure = self._control.receive()
            except OSError as error:
                self.close()
                raise no_worker(f"the fork server failed ({error})") from error
        if failure:
            raise failure
        return result


def ask_owner(*arguments: Any) -> Any:
    """In a worker: the result of the `callback` that came with the present call."""
    _owner.send("callback", arguments, time.process_time())
    return _owner.receive()[0]


def main(descriptor: int) -> NoReturn:
    """Obeys its owner until that closes the line or dies."""
    control, state = Channel(socket.socket(fileno=descriptor)), None
    # A core dump would hold prompts. A limit of 1 also stops one that is piped to a program, which 0 does not.
    no_core = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    resource.setrlimit(resource.RLIMIT_CORE, (no_core, no_core))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, no exit code could be read
    with suppress(ConnectionError):
        while True:
            command, argument = control.receive()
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
                control.send(None, error if isinstance(error, RequestError) else no_worker(repr(error)))
            else:
                control.send(result, None)
    os._exit(0)


def _trim() -> None:
    """Loading a tokenizer leaves tens of megabytes of free heap, which each worker would copy as it wrote there."""
    with suppress(AttributeError):  # it is glibc's
        ctypes.CDLL(None).malloc_trim(0)


def _fork(control: Channel, state: Any, memory: int) -> int:
    """The worker's end of its line follows the command."""
    [descriptor] = socket.recv_fds(control.socket, 1, 1)[1]
    with socket.socket(fileno=descriptor) as connection:
        gc.freeze()  # or a worker's collector would write to every shared page
        server = os.getpid()
        if pid := os.fork():
            return pid
        try:
            control.socket.close()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == server:
                _limit(memory)
                _work(Channel(connection), state)
        finally:
            os._exit(1)


def _limit(memory: int) -> None:
    most, present = psutil.Process().memory_info().vms + memory, resource.getrlimit(resource.RLIMIT_AS)[0]
    most = most if present == resource.RLIM_INFINITY else min(most, present)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with suppress(OSError):  # when the board runs out of memory, a worker goes first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _work(owner: Channel, state: Any) -> NoReturn:
    global _owner
    _owner = owner
    while True:
        try:
            function, arguments = owner.receive()
            owner.send("result", function(state, *arguments), time.process_time())
        except ConnectionError:
            raise
        except MemoryError:
            os.abort()  # as Rust does
        except BaseException as error:  # a panic in a Rust library is no Exception
            owner.send(
                "error", error if isinstance(error, DsaEdgeError) else InternalError.of(error), time.process_time()
            )
