"""The one thread that drives a model, for Python and the daemon alike."""

import atexit
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.engine.request_state import Request
from dsa_edge.runtime.errors import AbortedError
from dsa_edge.runtime.generation import Generator

_EXIT_WAIT_S = 3.0  # for the turn in progress, as the interpreter exits. A thread that hangs in a driver is left behind


class Engine:
    """Runs a generator's turns on a thread of its own, so that no caller's exception can reach another's answer.

    No method takes a lock, so a signal handler or a finalizer may call any of them.
    """

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.on_turn: Callable[[list[Request]], None] = lambda served: None
        self.working = False  # whether it is in a turn
        self._stopping = False
        self._pid = os.getpid()
        self._wake_ups = SimpleQueue[None]()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        atexit.register(self._stop_at_exit)

    @property
    def forked(self) -> bool:
        """Whether this process is a fork of the one that loaded the model, and so lacks its threads."""
        return os.getpid() != self._pid

    def check_usable(self) -> None:
        if self.forked:
            raise DsaEdgeError(
                "The model was loaded before this process was forked, and a fork cannot use it. Load it in the child, "
                'and start that with multiprocessing.get_context("spawn").'
            )

    def submit(self, request: Request) -> None:
        self.generator.add(request)
        if self._stopping:  # checked afterwards, so that the thread cannot end between the check and the adding
            raise DsaEdgeError("The model is closed. Load it again.")
        self.wake()

    def wake(self) -> None:
        """Has the thread look at the requests again, as when one was cancelled or its reader has caught up."""
        self._wake_ups.put(None)

    def stop(self) -> None:
        """Has the thread end after its present turn. Whatever has not finished then fails."""
        self._stopping = True
        self.wake()

    def join(self) -> None:
        self._thread.join()

    def _stop_at_exit(self) -> None:
        self.stop()
        self._thread.join(_EXIT_WAIT_S)

    def _run(self) -> None:
        try:
            while not self._stopping:
                while not self._wake_ups.empty():
                    self._wake_ups.get()
                if not (self._stopping or self._turn()):
                    self._wake_ups.get()
        finally:
            self._stopping = True
            self.generator.abort(AbortedError("The model was closed before this answer was finished."))
            atexit.unregister(self._stop_at_exit)

    def _turn(self) -> bool:
        """Takes a turn, and returns whether there was one to take."""
        self.working = True
        served = self.generator.turn()
        self.working = False
        if served:
            self.on_turn(served)
        return bool(served)
