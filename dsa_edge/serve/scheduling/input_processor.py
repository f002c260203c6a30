"""From a request to a job. A thread of this pool waits while a worker process does what the client could make slow."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from dsa_edge.bundle.store import Bundle
from dsa_edge.runtime.answer_plan import RELAXED_GRAMMARS, AnswerPlan, GrammarSource
from dsa_edge.runtime.engine.request_state import Request
from dsa_edge.runtime.errors import AbortedError, RequestError, UnavailableError
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.grammar_compiler import GrammarCompiler, IsolatedMatcher, load_vocabulary
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.worker import Deadline, WorkLimitError
from dsa_edge.runtime.worker_pool import WorkerPool
from dsa_edge.serve.protocol.errors import ApiError, as_api_error
from dsa_edge.serve.protocol.requests import ChatRequest, CompletionRequest, SparsityParams
from dsa_edge.serve.protocol.stored_responses import ResponseStore
from dsa_edge.serve.request_policy.policy import RequestFeatures
from dsa_edge.serve.request_policy.selection import SparsitySelector
from dsa_edge.serve.scheduling.image_decoder import ImageDecoder
from dsa_edge.serve.scheduling.preprocess import Preprocessed, Preprocessor, VocabularyNeededError

MAX_PREPARING = 24  # requests at once
_PREPARE_S, _TOKENS_PER_S = 2.0, 16_384  # a larger context gets longer, since a prompt that fills it is honest
_PROBE_S = 2.0

Result = TypeVar("Result")
Aborted = Callable[[], bool]
Preprocess = Callable[[Preprocessor, bytes], Preprocessed]

logger = logging.getLogger(__name__)


class InputProcessor:
    def __init__(
        self,
        bundle: Bundle,
        prompts: Prompts,
        selector: SparsitySelector,
        prepare_s: float | None = None,
        sampling: Json | None = None,
    ) -> None:
        """`prepare_s` is the deadline for making one job. `sampling` holds where a request gives no value."""
        self._sampling = sampling
        self.responses = ResponseStore()
        self.prompts, self.selector, self.vocabulary = prompts, selector, Vocabulary(bundle)
        self._manifest = bundle.manifest
        self.prepare_s = prepare_s or max(_PREPARE_S, prompts.context / _TOKENS_PER_S)
        self._grammar_s = prepare_s or _PREPARE_S
        self.worker = ThreadPoolExecutor(MAX_PREPARING, "intake")
        state = bundle.text, dict(bundle.manifest.template_tokens), prompts.context, Vocabulary(bundle)
        vision = bundle.manifest.architecture.vision
        self.pool, self.reads_images = WorkerPool(partial(Preprocessor, *state, bool(vision))), bool(vision)
        self._decoder = ImageDecoder(vision, self.prepare_s, self._allow) if vision else None
        self._grammars, self._token_bytes = GrammarCompiler(self.pool, self.vocabulary.size), list[bytes]()
        self._relaxed = Recent[GrammarSource](RELAXED_GRAMMARS)
        self._began = dict[int, float]()  # when each busy thread began
        self._probe: tuple[float, Future[None]] | None = None
        self._failing_since: float | None = None

    def submit(self, work: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        """Runs it on a thread that `stalled_s` watches."""

        def watched() -> Result:
            self._began[threading.get_ident()] = time.monotonic()
            try:
                return work(*arguments)
            finally:
                del self._began[threading.get_ident()]

        return self.worker.submit(watched)

    def start_workers(self) -> None:
        """Raises unless they can be had."""
        self.pool.check()
        if self._decoder:
            self._decoder.pool.check()

    def probe(self) -> None:
        """To be called often. Now and then it asks after the fork server, which replaces a dead one."""
        if self._probe is None or (self._probe[1].done() and time.monotonic() - self._probe[0] > _PROBE_S):
            self._probe = time.monotonic(), self.submit(self._check_pool)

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
        self.worker.shutdown(wait=False, cancel_futures=True)
        self.pool.close()
        if self._decoder:
            self._decoder.pool.close()

    def tokenize(self, body: bytes, aborted: Aborted) -> bytes:
        return self._call(Deadline.after(self.prepare_s, aborted), Preprocessor.tokenize, body)

    def bytes_of(self, token: int) -> bytes:
        """Once a job with logprobs has been made."""
        return self._token_bytes[token]

    def prepare(
        self, preprocess: Preprocess, body: bytes, wish: SparsityParams, aborted: Aborted
    ) -> tuple[ChatRequest | CompletionRequest, Request]:
        """Makes a job of a request's body. `wish` holds for what that leaves unsaid."""
        deadline = Deadline.after(self.prepare_s, aborted)
        history = self.responses.history
        try:
            request, tokens, turns, grammar, plan, shown = self._call(deadline, preprocess, body, callback=history)
        except VocabularyNeededError:
            deadline = self._preload(deadline, "vocabulary", load_vocabulary)
            request, tokens, turns, grammar, plan, shown = self._call(deadline, preprocess, body, callback=history)
        request = request.model_copy(update={key: value for key, value in wish if getattr(request, key) is None})
        request = request.with_defaults(self._manifest.sampling, self._sampling)
        most = request.most_tokens(self.prompts.context)
        request.check_length(most)
        if isinstance(request, ChatRequest):
            top_logprobs, continued = request.top_logprobs if request.logprobs else None, []
        else:
            top_logprobs, continued = request.logprobs, tokens
        processor = LogitsProcessor(request, tokens, self.vocabulary.size, top_logprobs, self._manifest.stop_tokens)
        if policy := self.selector.isolated_policy:
            deadline = self._preload(deadline, "policy", policy.load)
        asked = RequestFeatures(turns, len(tokens), request.temperature)
        selection, match = self.selector.select(request, asked, partial(self._call, deadline))
        images = None
        if shown and self._decoder and self.prompts.images:
            rule, began = match.rule, time.monotonic()
            rate, run = request.image_rate or (rule and rule.image_rate) or 1, partial(self._decoder.run, aborted)
            images = self.prompts.images.prompt(tokens, shown, rate, request.image_tolerance, run)
            tokens, deadline = images.longest, deadline._replace(at=deadline.at + time.monotonic() - began)
        matcher = self._compiled(plan, grammar, deadline) if grammar else None
        if top_logprobs is not None and not self._token_bytes:
            self.pool.preload("vocabulary", load_vocabulary)
            self._token_bytes = self._call(Deadline.after(self.prepare_s, aborted), Preprocessor.token_bytes)
        decode = self.prompts.tokenizer.decoder(continued)
        plan = plan.stopping_at(request.stops, self.prompts.tokenizer)
        output_processor = plan.output_processor(decode, processor, request.stops, matcher, self._manifest.stop_tokens)
        job = Request(tokens, most, processor, output_processor, selection, matcher=matcher, images=images)
        job.priority = match.priority_for(request.priority)
        job.reuse = request.cache_prompt
        return request, job

    def _compiled(self, plan: AnswerPlan, grammar: GrammarSource, deadline: Deadline) -> IsolatedMatcher:
        own = Deadline.after(self._grammar_s, deadline.aborted)
        deadline = own._replace(at=min(own.at, deadline.at))
        relax = partial(self._call, deadline, Preprocessor.relaxed_grammar)
        return plan.compiled(grammar, partial(self._grammars.compile, deadline=deadline), relax, self._relaxed)

    def _call(
        self, deadline: Deadline, function: Callable[..., Result], *arguments: Any, callback: Any = None
    ) -> Result:
        if deadline.aborted():
            raise AbortedError("The request was abandoned.")
        try:
            with self.pool.lease() as worker:
                return worker.call(deadline, function, *arguments, callback=callback)
        except WorkLimitError as error:
            advice = "Shorten the prompt, or simplify the tools and chat_template_kwargs"
            raise ApiError(f"Preparing the request {error}. {advice}.", code=error.code) from None
        except RequestError as error:
            raise (as_api_error(error) if type(error) is RequestError else error) from None

    def _preload(self, deadline: Deadline, name: str, function: Callable[[Any], Any]) -> Deadline:
        """The time that this takes, once, is not the client's."""
        began = time.monotonic()
        self.pool.preload(name, function)
        return deadline._replace(at=deadline.at + time.monotonic() - began)

    def _allow(self, seconds: float) -> None:
        """This thread is not overdue for so long."""
        if threading.get_ident() in self._began:
            self._began[threading.get_ident()] = time.monotonic() + seconds

    def _check_pool(self) -> None:
        try:
            self.start_workers()
            self._failing_since = None
        except UnavailableError as error:
            if self._failing_since is None:
                logger.error("%s", error)
                self._failing_since = time.monotonic()
