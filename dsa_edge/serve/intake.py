"""Prepares the daemon's requests. A thread waits while workers do whatever a client could make slow."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from dsa_edge.bundle.store import Bundle
from dsa_edge.description.vision import Vision
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.runtime.engine.request_state import Request
from dsa_edge.runtime.errors import RequestError, UnavailableError
from dsa_edge.runtime.grammar import Grammar, Matcher, Vocabulary
from dsa_edge.runtime.images.parts import ImageInput
from dsa_edge.runtime.images.reader import ImageWork
from dsa_edge.runtime.options import Json, Overflow, without_nulls
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.protocol.errors import ApiError
from dsa_edge.serve.protocol.parser import ImageTokens, ParsedRequest, RequestParser
from dsa_edge.serve.protocol.requests import SparsityParams
from dsa_edge.serve.protocol.responses import ResponseStore
from dsa_edge.serve.request_policy.policy import RequestFeatures
from dsa_edge.serve.request_policy.selection import SparsitySelector
from dsa_edge.serve.workers.fork_server import no_worker
from dsa_edge.serve.workers.grammars import GrammarCompiler, load_vocabulary
from dsa_edge.serve.workers.pool import Aborted, Deadline, WorkerPool, WorkLimitError

MAX_PREPARING = 24  # requests at once
IMAGE_MEMORY = 1 << 30  # a WebP file of 50 megapixels takes 16 bytes for each while it is decoded
SECONDS_PER_MEGAPIXEL = 0.4  # beside the deadline of any request. Half of it may be the processor's time
_PREPARE_S = 2.0
_TOKENS_PER_S = 16_384  # a larger context gets longer, since a prompt that fills it is honest
_PROBE_S = 2.0
_IMAGES_AT_ONCE = 2
_IMAGE_WAIT_S = 10.0  # for a turn to be decoded
_TICK_S = 0.05

Result = TypeVar("Result")
Parse = Callable[[RequestParser, bytes, ImageTokens], ParsedRequest]

logger = logging.getLogger(__name__)


class Intake:
    """Owns the threads and the workers that prepare requests."""

    def __init__(
        self,
        bundle: Bundle,
        prompts: Prompts,
        selector: SparsitySelector,
        prepare_s: float | None,
        sampling: Json,
        on_overflow: Overflow,
    ) -> None:
        """`prepare_s` is the deadline for one request. `sampling` and `on_overflow` are a request's defaults."""
        self.prompts = prompts
        self.selector = selector
        self.prepare_s = prepare_s or max(_PREPARE_S, prompts.context / _TOKENS_PER_S)
        self._grammar_s = prepare_s or _PREPARE_S
        self._defaults = bundle.manifest.sampling, sampling
        self.responses = ResponseStore()
        self.token_bytes: list[bytes] = []  # filled for the first request with logprobs
        template_tokens = dict(bundle.manifest.template_tokens)
        state = bundle.text, template_tokens, prompts.architecture, Vocabulary(bundle), prompts.context
        self.pool = WorkerPool(partial(RequestParser, on_overflow, *state))
        self.grammars = GrammarCompiler(self.pool, prompts.vocabulary.size)
        self.image_pool = None
        if vision := prompts.architecture.vision:
            require("vision", "Serving a model that reads images", "PIL")
            self.image_pool = WorkerPool(partial(_with_pillow, vision), IMAGE_MEMORY)
        self._image_turns = threading.Semaphore(_IMAGES_AT_ONCE)
        self._threads = ThreadPoolExecutor(MAX_PREPARING, "intake")
        self._began: dict[int, float] = {}  # when each busy thread began
        self._probe: Future[None] | None = None
        self._probed = 0.0
        self._failing_since: float | None = None

    def submit(self, work: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        """Runs it on a thread that `stalled_s` watches."""

        def watched() -> Result:
            self._began[threading.get_ident()] = time.monotonic()
            try:
                return work(*arguments)
            finally:
                del self._began[threading.get_ident()]

        return self._threads.submit(watched)

    def start_workers(self) -> None:
        self.pool.check()
        if self.image_pool:
            self.image_pool.check()

    def probe(self) -> None:
        """Checks the fork servers now and then, which replaces a dead one. Call it often."""
        if self._probe is None or (self._probe.done() and time.monotonic() - self._probed > _PROBE_S):
            self._probed = time.monotonic()
            self._probe = self.submit(self._check_workers)

    @property
    def stalled_s(self) -> float:
        """How long a thread has been past its deadline, or no worker could be had."""
        now = time.monotonic()
        overdue = [began + self.prepare_s for began in self._began.copy().values()]
        return now - min([self._failing_since or now, *overdue])

    @property
    def busy(self) -> bool:
        return bool(self._began)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.pool.close()
        if self.image_pool:
            self.image_pool.close()

    def tokenize(self, body: bytes, aborted: Aborted) -> bytes:
        return _InWorkers(self, aborted).call(RequestParser.token_count, body)

    def prepare(
        self, parse: Parse, headers: SparsityParams, body: bytes, aborted: Aborted
    ) -> tuple[ParsedRequest, Request]:
        """Makes the engine's request of a body. `headers` hold for what that leaves unsaid."""
        workers = _InWorkers(self, aborted)
        parsed = workers.call(parse, body, None, callback=self.responses.history)
        preprocessed = parsed.preprocessed
        options = parsed.options = parsed.options.with_defaults(*self._defaults)
        if policy := self.selector.policy:
            workers.preload("policy", policy.load)
        by_model = {"adapter": parsed.model} if parsed.model in self.selector.adapters else {}
        wish = headers.model_copy(update=by_model | without_nulls(dict(parsed.sparsity)))
        features = RequestFeatures(parsed.turns, len(preprocessed.tokens), options.temperature)
        selection, match = self.selector.select(wish, features, workers.call)
        options.priority = match.priority_for(options.priority)
        if match.rule and not options.image_rate:
            options.image_rate = match.rule.image_rate
        if image_tokens := self.prompts.count_image_tokens(preprocessed, options, workers):
            parsed = workers.call(parse, body, image_tokens, callback=self.responses.history)
            parsed.options = options
            preprocessed = parsed.preprocessed
        if preprocessed.plan.has_grammar or options.logprobs is not None:
            workers.preload("vocabulary", load_vocabulary)
        workers.shorten(self._grammar_s)
        request = self.prompts.make_request(preprocessed, options, selection, workers)
        if options.logprobs is not None and not self.token_bytes:
            self.token_bytes = _InWorkers(self, aborted).call(RequestParser.token_bytes)
        return parsed, request

    def decode_image(self, aborted: Aborted, work: ImageWork) -> Any:
        """Does some work on an image, with the workers that decode a few at a time."""
        assert self.image_pool
        decode, image, pixels, finish = work
        seconds = self.prepare_s + SECONDS_PER_MEGAPIXEL * pixels / 1e6
        wait = Deadline.after(_IMAGE_WAIT_S, aborted, grace=False)
        self._began[threading.get_ident()] = wait.at + seconds  # so that this thread is not overdue meanwhile
        while not self._image_turns.acquire(timeout=_TICK_S):
            wait.check_wanted()
            if time.monotonic() > wait.at:
                raise no_worker("other images are being decoded")
        try:
            with self.image_pool.lease() as worker:
                decoded = worker.call(Deadline.after(seconds, aborted), _blaming_the_image, decode, image)
            return finish(decoded)
        except WorkLimitError as error:
            raise ApiError(f"Decoding {image.name.lower()} {error}. Scale it down.", "messages", error.code) from None
        finally:
            self._image_turns.release()

    def _check_workers(self) -> None:
        try:
            self.start_workers()
            self._failing_since = None
        except UnavailableError as error:
            if self._failing_since is None:
                logger.error("%s", error)
                self._failing_since = time.monotonic()


class _InWorkers:
    """The `Executor` of one request, which holds all its calls to one deadline."""

    def __init__(self, intake: Intake, aborted: Aborted) -> None:
        self._intake = intake
        self._deadline = Deadline.after(intake.prepare_s, aborted)

    def call(self, function: Callable[..., Result], *arguments: Any, callback: Any = None) -> Result:
        self._deadline.check_wanted()
        try:
            with self._intake.pool.lease() as worker:
                return worker.call(self._deadline, function, *arguments, callback=callback)
        except WorkLimitError as error:
            advice = "Shorten the prompt, or simplify the tools and chat_template_kwargs"
            raise ApiError(f"Preparing the request {error}. {advice}.", code=error.code) from None

    def compile(self, grammar: Grammar) -> Matcher:
        return self._intake.grammars.compile(grammar, self._deadline)

    def decode_image(self, work: ImageWork) -> Any:
        with self._uncounted():
            return self._intake.decode_image(self._deadline.aborted, work)

    def preload(self, name: str, function: Callable[[Any], Any]) -> None:
        with self._uncounted():
            self._intake.pool.preload(name, function)

    def shorten(self, seconds: float) -> None:
        """Leaves the rest of the work no more than a deadline of so many seconds would."""
        shorter = Deadline.after(seconds, self._deadline.aborted)
        self._deadline = shorter._replace(at=min(shorter.at, self._deadline.at))

    @contextmanager
    def _uncounted(self) -> Iterator[None]:
        """Stops the deadline's clock, for work that is done once for everyone or has a deadline of its own."""
        began = time.monotonic()
        yield
        self._deadline = self._deadline._replace(at=self._deadline.at + time.monotonic() - began)


def _with_pillow(vision: Vision) -> Vision:
    """Returns the image workers' state, once the decoders that they share are loaded."""
    from PIL import Image

    import dsa_edge.runtime.images.scaling  # noqa: F401

    Image.init()
    return vision


def _blaming_the_image(vision: Vision, function: Callable[[Vision, ImageInput], Any], image: ImageInput) -> Any:
    try:
        return function(vision, image)
    except DsaEdgeError as error:
        raise RequestError(str(error), "messages", "invalid_image") from None
