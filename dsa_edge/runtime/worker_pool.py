"""Lends out worker processes, and bounds their memory together."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from dsa_edge.runtime.errors import UnavailableError
from dsa_edge.runtime.fork_server import ForkServer, no_worker
from dsa_edge.runtime.worker import MAX_MEMORY, Worker

_IDLE_WORKERS, _IDLE_MEMORY = 2, 8 << 20  # more of them, or a larger one, are not kept


class WorkerPool:
    """Every caller gets a worker at once, so that quick work never waits behind slow. A dead fork server is replaced.

    `make_state`, and the functions that are called, must be picklable.
    """

    def __init__(self, make_state: Callable[[], Any], max_memory: int = MAX_MEMORY) -> None:
        self.max_memory = max_memory
        self._make_state, self._preloads = make_state, dict[str, Callable[[Any], Any]]()
        self._generation = 0  # counts the preloads. A worker from before the latest is not used again
        self._server: ForkServer | None = None
        self._idle, self._leased, self._closed = list[Worker](), set[Worker](), False
        self._lock, self._loading = threading.Lock(), threading.RLock()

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
        """Leaving the worker's `with` block gives it back."""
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
        if worker.server.process.poll() is None:
            self._replenish()

    def must_give_way(self, worker: Worker) -> bool:
        """When the workers together pass the bound, the largest of those at work is ended."""
        with self._lock:
            total = sum(other.memory for other in self._leased)
            return total > self.max_memory and all(worker.memory >= w.memory for w in self._leased if w.pending)

    def close(self) -> None:
        """The workers die with the fork server."""
        self._closed = True
        if self._server:
            self._server.close()
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.end()

    def _fork(self) -> Worker:
        generation = self._generation
        try:
            return Worker(self, self._running(), generation)
        except (OSError, psutil.Error) as error:
            raise no_worker(error) from error

    def _replenish(self) -> None:
        """So that the next request does not wait for a fork."""
        with suppress(UnavailableError):
            while len(self._idle) + len(self._leased) < _IDLE_WORKERS:
                worker = self._fork()
                with self._lock:
                    self._idle.insert(0, worker)

    def _fit(self, worker: Worker) -> bool:
        current = worker.server.process.poll() is None and worker.generation == self._generation
        return current and not (worker.pending or worker.yielded) and worker.look() and worker.memory < _IDLE_MEMORY

    def _running(self) -> ForkServer:
        with self._loading:
            if self._closed:
                raise no_worker("the server is stopping")
            if self._server is None or self._server.process.poll() is not None:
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
