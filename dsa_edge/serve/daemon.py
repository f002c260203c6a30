"""The daemon's life: it listens, loads the model, serves, and drains."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from dsa_edge.backends.adapter_pool import choose_places
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.power.dvfs.policy import Cap
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.runtime.engine.drafting import choose_speculate
from dsa_edge.runtime.engine.slots import check_slots
from dsa_edge.runtime.errors import InternalError
from dsa_edge.runtime.model import Model, start
from dsa_edge.runtime.options import Detail, Json, Overflow
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.embeddings import Embeddings
from dsa_edge.serve.frontend.app import make_app
from dsa_edge.serve.frontend.connections import IDLE_TIMEOUT_S, MAX_HEADER_BYTES, Listener, WebSocketConnection, listen
from dsa_edge.serve.intake import Intake
from dsa_edge.serve.model_manager import ModelManager
from dsa_edge.serve.monitoring.health import notify_systemd, stalled_threads
from dsa_edge.serve.monitoring.log import RequestLog
from dsa_edge.serve.monitoring.metrics import Metrics
from dsa_edge.serve.protocol.requests import MAX_BYTES_WITH_IMAGES, SparsityParams
from dsa_edge.serve.request_policy.selection import SparsitySelector
from dsa_edge.version import BuildInfo

_TICK_S = 0.1
_LAST_WORDS_S = 3
_LAST_RESORT_S = 15  # after the drain. The unit's TimeoutStopSec is later still

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    no_api_key: bool = False  # allows another address than loopback without one
    allow_host: Sequence[str] = ()
    queue: int = 16
    drain_s: float = 20
    name: str | None = None
    backend: str = "auto"
    mode: str | None = None
    rate: float | None = None
    attention_budget: int | None = None
    profile: str | None = None
    adapter: str | None = None
    adapter_pool: int | None = None
    policy: str | None = None
    on_drift: str = "warn"
    context: int | None = None
    reserve: int = DEFAULT_RESERVE
    power: PowerSettings | None = None
    prepare_s: float | None = None
    conversations: int | None = None  # by default 2, if they fit
    parallel: int = 1
    speculate: str | None = None
    image_detail: Detail = "auto"  # of an image whose client gives none, or "auto"
    embedder: Path | None = None
    on_overflow: Overflow = "error"
    sampling: Json = field(default_factory=dict)  # for what a request leaves unsaid, before the bundle's own


class _Server(uvicorn.Server):
    """Passes on SIGTERM and SIGINT, which uvicorn takes over while it runs, and raises again afterwards."""

    on_signal: Callable[[], None] | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.on_signal:
            self.on_signal()
        super().handle_exit(sig, frame)


class Daemon:
    """The server of one bundle. Making it checks the settings and takes the port."""

    def __init__(self, bundle: Bundle, settings: ServerSettings) -> None:
        self._build = BuildInfo(bundle.id)
        self._settings = settings
        prompts = Prompts(bundle, settings.context)
        metrics = Metrics(self._build)
        if prompts.images:
            prompts.images.auto_detail = settings.image_detail
        check_slots(settings.conversations, settings.parallel)
        choose_speculate(settings.speculate, bundle.manifest.architecture)
        usual = SparsityParams(**{key: getattr(settings, key) for key in SparsityParams.model_fields})
        choose_places(settings.adapter_pool, settings.parallel)
        name = settings.name or Path(bundle.manifest.source.model).name
        selector = SparsitySelector(
            bundle, prompts.tokenizer, usual, settings.policy, settings.on_drift == "step", name
        )
        self._intake = Intake(bundle, prompts, selector, settings.prepare_s, settings.sampling, settings.on_overflow)
        self._embeddings = Embeddings(settings.embedder, settings.queue) if settings.embedder else None
        power = settings.power or _watching()

        def open_model() -> Model:
            self._intake.start_workers()  # first, so that the model is fitted into the memory that this leaves
            if self._embeddings:
                self._embeddings.start()
            sharing = settings.conversations, settings.parallel, settings.speculate
            return start(
                bundle,
                prompts,
                selector.usual,
                settings.backend,
                settings.reserve,
                power,
                *sharing,
                adapters=selector.adapters.values(),
                adapter_pool=settings.adapter_pool,
            )

        self.manager = ModelManager(open_model, settings.queue, metrics)
        self._log = RequestLog()
        hosts = [settings.host, *settings.allow_host]
        guard = settings.api_key, hosts, self._log
        app = make_app(name, self._intake, self.manager, metrics, *guard, _cap_watts(power), self._embeddings)
        self._server = _Server(
            uvicorn.Config(
                app,
                ws=WebSocketConnection,
                ws_max_size=MAX_BYTES_WITH_IMAGES,
                ws_per_message_deflate=False,
                ws_ping_interval=None,  # TCP's keepalive finds a lost peer
                lifespan="off",
                http="h11",
                log_config=None,
                log_level="critical",  # the guard logs what uvicorn would, and within limits
                timeout_keep_alive=IDLE_TIMEOUT_S,
                h11_max_incomplete_event_size=MAX_HEADER_BYTES,
                access_log=False,
                server_header=False,
                timeout_graceful_shutdown=round(settings.drain_s) + _LAST_WORDS_S + 1,
            )
        )
        if settings.api_key is not None and not settings.api_key.strip():
            raise DsaEdgeError("The API key is empty. Give one, or leave --api-key out.")
        listening = listen(settings.host, settings.port, bool(settings.api_key or settings.no_api_key))
        self._hung_up = False
        self._listener = Listener(listening, self._server, settings.queue + settings.parallel - 1, self._log)
        self._reloading = threading.Lock()
        self._signalled = False
        self._stalled = list[str]()
        host, port = listening.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def drain(self) -> None:
        self._server.should_exit = True

    def reload(self) -> "Future[bool]":
        """Reloads the policy, profiles and adapters on a thread, so that a file that never opens holds nothing up."""
        reloaded = Future[bool]()

        def reload() -> None:
            with self._reloading:
                reloaded.set_result(self._intake.selector.reload())

        if self._reloading.locked():
            logger.warning("The previous reload is still running. This one waits for it.")
        threading.Thread(target=reload, name="reload", daemon=True).start()
        return reloaded

    def run(self) -> None:
        """Serves until it has drained. If the model has failed it raises, so that the process is started again."""
        logger.info("Starting %s.", self._build)
        self.manager.thread.start()
        try:
            asyncio.run(self._serve())
        finally:
            self.manager.stop()
            self.manager.thread.join(_LAST_WORDS_S)  # one that hangs in a driver is left behind
            fault = self.manager.fault
            self._intake.close()
            if self._embeddings:
                self._embeddings.close()
            self._log.summarize(at_once=True)
            if self._signalled and not self._intake.busy:  # the interpreter's exit would wait for a stuck thread
                self._signalled = False
                signal.alarm(0)
        if fault:
            raise fault if isinstance(fault, DsaEdgeError | MemoryError) else DsaEdgeError(f"The model failed: {fault}")

    def take_signals(self) -> None:
        """Makes SIGTERM and SIGINT end the process for certain: if the drain hangs, an alarm kills it."""

        def stop(*_: object) -> None:
            if not self._signalled:
                self._signalled = True
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(round(self._settings.drain_s) + _LAST_RESORT_S)
            self.drain()

        self._server.on_signal = stop
        for kind in (signal.SIGTERM, signal.SIGINT):
            signal.signal(kind, stop)
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_hung_up", True))  # a handler must take no lock

    async def _serve(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        self._server.config.load()
        accepting = asyncio.ensure_future(self._listener.accept())
        supervisor = asyncio.ensure_future(self._supervise(accepting))
        try:
            await self._server.serve([])  # the listener hands it its connections
        finally:
            supervisor.cancel()
            accepting.cancel()

    def _on_loop_error(self, _: object, context: dict[str, Any]) -> None:
        cause = InternalError.of(context["exception"]) if "exception" in context else "A task was lost."
        self._log.write("event loop", f"On the event loop: {cause}", logging.ERROR)

    async def _supervise(self, accepting: "asyncio.Future[None]") -> None:
        """Feeds the watchdog and times the drain. It runs on the event loop, so the watchdog starves if that sticks."""
        manager = self.manager
        notify = partial(notify_systemd, os.environ.get("NOTIFY_SOCKET", ""))
        announced = False
        beats = 0
        deadline = None
        while True:
            await asyncio.sleep(_TICK_S)
            if manager.ready and self._server.started and not announced:
                announced = True
                self._announce()
                notify("READY=1")
            stalled = self._look_after_threads()
            if manager.beats != beats and not stalled and (deadline or not accepting.done()):
                beats = manager.beats
                notify("WATCHDOG=1")
            if manager.fault:
                self.drain()
            if self._server.should_exit and deadline is None:
                deadline = time.monotonic() + self._settings.drain_s
                accepting.cancel()
                notify("STOPPING=1")
            if deadline is not None and time.monotonic() >= deadline:
                manager.stop()
            if deadline is not None and time.monotonic() >= deadline + _LAST_WORDS_S:
                self._listener.drop_all()

    def _announce(self) -> None:
        model = self.manager.model
        if model and model.backend.slots <= model.generator.parallel:
            logger.warning(
                "There is no spare slot, so a request that an urgent one preempts must compute its rows again. "
                "Raise --conversations, and lower --context if need be."
            )
        logger.info("Serving on %s", self.url)

    def _look_after_threads(self) -> list[str]:
        """Does the chores of a tick, and returns the threads that are stuck."""
        try:
            self._listener.sweep()
            self._log.summarize()
            if self.manager.ready:
                self._intake.probe()
            if self._hung_up:
                self._hung_up = False
                self.reload()
        except Exception as error:  # as when no thread can be started
            self._log.write("supervisor", f"A reload or a check could not begin: {error!r}", logging.ERROR)
        stalled = stalled_threads(self.manager, self._intake)
        if stalled != self._stalled:
            self._stalled = stalled
            line = f"Stuck: the {' and the '.join(stalled)}." if stalled else "Nothing is stuck any longer."
            self._log.write("health", line, logging.ERROR if stalled else logging.INFO)
        return stalled


def _cap_watts(power: PowerSettings | None) -> float | None:
    """Returns the cap on the board's total, which the page plots. A cap on chosen rails is on another sum."""
    policy = power.policy if power else None
    return policy.watts if isinstance(policy, Cap) and policy.rails is None else None


def _watching() -> PowerSettings | None:
    """Returns settings that only measure, so that a board reports joules even when nothing is governed."""
    with suppress(DsaEdgeError):
        open_jetson(wait_s=0)
        return PowerSettings()
    return None
