"""Runs one turn on a back end: a frame of an image, a chunk of prefill, or a decode step with any draft or batch."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dsa_edge.backends.protocol import Backend
from dsa_edge.description.tensors import Array, round_up
from dsa_edge.ops.step import DraftStep, Guess, Row, Sparsity
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.request_state import DecodeStep, Request, Status, TokenOutput
from dsa_edge.runtime.engine.speculation import Speculator
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter
from dsa_edge.runtime.errors import RequestError, blaming_the_request
from dsa_edge.runtime.images.prompt import Encodings
from dsa_edge.runtime.steering import Steering


class _Outcome(NamedTuple):
    """Of one row."""

    choose: Callable[[], int]
    rate: float
    hidden: Array | None
    drawn: bool = False  # the back end chose the token, and the logits are gone
    guess: Guess | None = None  # that the back end made after the step


class TurnRunner:
    """A request that it finishes gets a finish reason, or an error if the fault is the request's own."""

    def __init__(
        self,
        backend: Backend,
        meter: TrafficMeter | None = None,
        drafts: Sources | None = None,
    ) -> None:
        self.backend = backend
        self._meter = meter
        self._speculator = Speculator(backend, drafts or Sources(), meter)
        self._encodings = Encodings(backend)

    def encode(self, request: Request) -> None:
        assert request.images
        request.images.advance(self._encodings)
        request.usage.encoded_frames = request.images.encoded_frames
        if multimodal := request.multimodal:
            request.prompt, request.usage.prompt_tokens = multimodal.tokens, len(multimodal.tokens)
            request.usage.image_tokens = len(multimodal.embeddings)

    def chunk_end(self, request: Request) -> int:
        """Chunks end at fixed places, so no bit of a row depends on when its prefill was interrupted."""
        stop = round_up(request.position + 1, self.backend.prefill_rows) if request.chunked else len(request.prompt)
        return min(stop, len(request.prompt))

    def prefill(self, request: Request) -> None:
        stop, has_layer = self.chunk_end(request), self._speculator.sources.layer
        # After the last chunk, any token holds the place.
        following = request.prompt[min(stop, len(request.prompt) - 1)] if has_layer else None
        images = request.multimodal.rows if request.multimodal else None
        logits = self.backend.prefill(request.prompt[:stop], request.position, request.slot or 0, following, images)
        request.position = stop
        if stop < len(request.prompt):
            return
        request.status = Status.DECODING
        if request.max_tokens == 0:
            request.usage.finish_reason = "length"
        elif not request.usage.tokens:
            self._advance(request, partial(request.sampler, logits))
            request.usage.first_token_s = time.monotonic() - (request.started or 0)
        if has_layer:
            started = time.perf_counter()
            guesses = self._speculator.after_prefill(request)
            if not request.steps and not request.usage.finish_reason:  # they count towards the first decode step
                request.usage.decode_s += time.perf_counter() - started
                request.usage.bytes_read += self._meter.draft_bytes(guesses, stop) if self._meter else 0.0

    def decode(self, requests: Sequence[Request], steering: Steering | None) -> None:
        """A request that lost its slot first runs its earlier steps again, each as it ran before."""
        started = time.perf_counter()
        rows, before = (
            [self._row(request, steering) for request in requests],
            [len(request.steps) for request in requests],
        )
        set_rates = [row.sparsity.rate for row in rows]
        if len(requests) > 1:
            outcomes = self._together(requests, rows)
            for request, row, outcome in zip(requests, rows, outcomes, strict=True):
                self._take(request, row, outcome)
            rate, guesses = outcomes[0].rate, 0
        else:
            rows, rate, guesses = self._round(requests[0], rows[0])
        given = {request: len(request.steps) - earlier for request, earlier in zip(requests, before, strict=True)}
        for request, set_rate in zip(requests, set_rates, strict=True):
            request.usage.set_rate_sum += set_rate * given[request]
        self._count(given, rows, rate, guesses, time.perf_counter() - started, steering)

    def _round(self, request: Request, row: Row) -> tuple[list[Row], float, int]:
        """A step that one request has to itself. Returns its rows, their rate, and the draft layer's guesses."""
        draft = self._draft(request, row)
        rows = _checking(row, draft) if draft else [row]
        then = self._speculator.plan(request, rows)
        if draft:
            first = self._check(request, rows, draft, then)[0]
        else:
            as_step = (then and _drawable([request], rows)) or row.rope_position is not None
            first = self._together([request], rows, then)[0] if as_step else self._alone(request, row)
            self._take(request, row, first)
        if not then or request.error:
            return rows, first.rate, 0
        step = row.position - len(request.prompt)
        request.steps[step] = request.steps[step]._replace(guessed=True)
        return rows, first.rate, self._speculator.after_step(request, then, row, first.guess)

    def _count(
        self,
        given: dict[Request, int],
        rows: Sequence[Row],
        rate: float,
        guesses: int,
        seconds: float,
        steering: Steering | None,
    ) -> None:
        """`given` is the tokens that the step gave each request. The governor is told what one of them cost."""
        meter, tokens = self._meter, sum(given.values())
        read = meter.step_bytes(rows, rate) + meter.draft_bytes(guesses, rows[0].position) if meter else 0.0
        for usage in (request.usage for request, count in given.items() if count):
            usage.steps += 1
            usage.decode_s += seconds
            usage.bytes_read += read / len(given)
        if not (steering and tokens):
            return
        equivalent_rate = None
        if len(rows) > 1 or guesses:
            equivalent_rate = meter.rate_of(read / tokens, rows[0]) if meter else 1 / tokens
        for request, count in given.items():
            for counted_rate in request.usage.rates[len(request.usage.rates) - count :]:
                steering.count(counted_rate, seconds / tokens, equivalent_rate)

    def _draft(self, request: Request, row: Row) -> Sequence[int]:
        if not row.logits:
            return request.steps[row.position - len(request.prompt)].draft
        if not any(self._speculator.sources):
            return ()
        forced = list[int]()
        _for_itself(request, lambda: forced.extend(request.sampler.certain_tokens()))
        return self._speculator.draft(request, row, forced)

    def _check(
        self, request: Request, rows: Sequence[Row], draft: Sequence[int], then: DraftStep | None
    ) -> list[_Outcome]:
        """Each row's token is chosen as it would be alone. The next row counts only if it was run on that token,
        and if the token began nothing, such as a call, that needs the row to run in another way."""
        outcomes = self._together([request] * len(rows), rows, then)
        step, usage, own = request.position - len(request.prompt), request.usage, _of_segment(request)
        if not rows[0].logits:
            request.position += 1 + request.steps[step].accepted
            return outcomes
        for index, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
            unfit = (outcome.drawn and request.sampler.needs_logits) or _of_segment(request) is not own
            if request.error or usage.finish_reason or usage.tokens[-1] != row.token or unfit:
                break
            self._take(request, row, outcome)
            request.steps[step] = DecodeStep(row.sparsity, draft, index)
        return outcomes

    def _take(self, request: Request, row: Row, outcome: _Outcome) -> None:
        request.position += 1
        if row.logits and not request.error:
            request.steps.append(DecodeStep(row.sparsity))
            request.usage.rates.append(outcome.rate)
            if (drift := request.selection.drift) and outcome.hidden is not None:
                _for_itself(request, partial(drift.observe, outcome.hidden, outcome.rate, row.sparsity.rate))
            self._advance(request, outcome.choose)

    def _row(self, request: Request, steering: Steering | None) -> Row:
        step, selection = request.position - len(request.prompt), request.selection
        token, slot, turned_as = request.usage.tokens[step], request.slot or 0, request.rope_position(request.position)
        if step < len(request.steps):
            return Row(token, request.position, request.steps[step].sparsity, slot, turned_as)
        own = _of_segment(request)
        sparsity = own or selection.sparsity
        if steering:  # the mode of a thought or a call is a floor
            sparsity = steering.sparsity(sparsity, () if own else selection.rungs)
        if request.sampler.needs_whole_head:
            sparsity = replace(sparsity, head_threshold=0.0)
        return Row(token, request.position, sparsity, slot, turned_as, logits=True, state=bool(selection.drift))

    def _alone(self, request: Request, row: Row) -> _Outcome:
        """A lone row is one captured graph on a GPU, which also draws the token."""
        assert isinstance(row.token, int)
        if row.logits and not request.sampler.needs_logits:
            token, rate = self.backend.next_token(
                row.token, row.position, row.sparsity, request.sampler.draw(), row.slot
            )
            choose: Callable[[], int] = partial(int, token)
        else:
            logits, rate = self.backend.decode(row.token, row.position, row.sparsity, row.slot)
            choose = partial(request.sampler, logits)
        return _Outcome(choose, rate, self.backend.state if row.state else None)

    def _together(
        self, requests: Sequence[Request], rows: Sequence[Row], then: DraftStep | None = None
    ) -> list[_Outcome]:
        """`requests` are the rows' owners."""
        if _drawable(requests, rows):
            draws = [draw for request, count in Counter(requests).items() for draw in request.sampler.upcoming(count)]
            token, final, rates, guess = self.backend.next_tokens(rows, draws, then)
            return [
                _Outcome(partial(_use_draw, request, token, index), rates[index], final[index], True, guess)
                for index, request in enumerate(requests)
            ]
        result = self.backend.step(rows)
        logits, hidden = iter(result.logits), iter(result.states)
        return [
            _Outcome(
                partial(request.sampler, next(logits)) if row.logits else int, rate, next(hidden) if row.state else None
            )
            for request, row, rate in zip(requests, rows, result.rates.tolist(), strict=True)
        ]

    def _advance(self, request: Request, choose: Callable[[], int]) -> None:
        try:
            token = choose()  # it raises another error if the logits are at fault
        except RequestError as error:
            request.error = error
        else:
            _for_itself(request, partial(self._emit, request, token))

    def _emit(self, request: Request, token: int) -> None:
        usage, output_processor = request.usage, request.output_processor
        if request.sampler.stops_at(token):
            usage.finish_reason = "stop"
        else:
            usage.tokens.append(token)
            text = output_processor.read(token) if output_processor else ""
            request.outputs.append(
                TokenOutput(text, request.sampler.latest, output_processor.take_reasoning() if output_processor else "")
            )
            if len(usage.tokens) == request.max_tokens or request.position == self.backend.context:
                usage.finish_reason = "length" if len(usage.tokens) == request.max_tokens else "context"
        if output_processor and (usage.finish_reason or output_processor.stopped):
            flush(request)
            usage.finish_reason = "stop" if output_processor.stopped else usage.finish_reason
        request.wake()


def _of_segment(request: Request) -> Sparsity | None:
    """That of the thought or the call that is being written, if it has its own."""
    segments = request.selection.segments
    return segments.get(request.output_processor.segment) if segments and request.output_processor else None


def _checking(first: Row, draft: Sequence[int]) -> list[Row]:
    """The rows share one read of every weight, so a gate would save nothing."""
    dense = Sparsity(profile=first.sparsity.profile).routed_as(first.sparsity)
    rows = [
        first._replace(token=token, position=first.position + at, sparsity=dense)
        for at, token in enumerate([first.token, *draft])
    ]
    if first.rope_position is None:
        return rows
    return [row._replace(rope_position=at) for at, row in enumerate(rows, first.rope_position)]


def _drawable(requests: Sequence[Request], rows: Sequence[Row]) -> bool:
    """Whether the back end can choose all their tokens."""
    return all(row.logits and not request.sampler.needs_logits for request, row in zip(requests, rows, strict=True))


def _use_draw(request: Request, token: Callable[[int], int], index: int) -> int:
    request.sampler.draw()
    return token(index)


def flush(request: Request) -> None:
    """Gives the caller the text that was held back."""
    if output_processor := request.output_processor:
        request.outputs.append(TokenOutput(output_processor.finish(), None, output_processor.take_reasoning()))


def _for_itself(request: Request, work: Callable[[], None]) -> None:
    """Its failure ends this request alone."""
    try:
        with blaming_the_request():
            work()
    except RequestError as error:
        request.error = error
