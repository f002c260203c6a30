"""Runs one turn on a back end: a frame of an image, a chunk of prefill, or a decode step with any draft or batch."""

import time
from collections.abc import Sequence
from dataclasses import replace

from dsa_edge.backends.backend import Backend
from dsa_edge.description.tensors import Array
from dsa_edge.ops.sample import Sampling
from dsa_edge.ops.step import Span, Sparsity, StepResult, next_cut
from dsa_edge.ops.tree import child_with
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Sources
from dsa_edge.runtime.engine.request_state import DecodeStep, OwnFault, Request, Status, TokenOutput
from dsa_edge.runtime.engine.speculation import Speculator
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.images.prompt import Encodings
from dsa_edge.runtime.steering import Steering

_FIRST_ROW = (0,)


class TurnRunner:
    """Runs turns. A request that it finishes gets a finish reason, or an error if the fault is the request's own."""

    def __init__(self, backend: Backend, meter: TrafficMeter | None = None, drafts: Sources | None = None) -> None:
        self._backend = backend
        self._meter = meter
        self._speculator = Speculator(backend, drafts, meter) if drafts and any(drafts) else None
        self._has_draft_layer = bool(drafts and drafts.layer)
        self._encodings = Encodings(backend)
        self._unwoken = list[Request]()

    def wake_readers(self) -> None:
        """Tells the callers of any tokens that they have not heard of.

        A woken reader takes the interpreter from this thread. So after a step that a GPU ran whole, that waits until
        the next step is queued. Call this first if the next turn is any other.
        """
        while self._unwoken:
            request = self._unwoken.pop()
            with OwnFault(request):
                request.wake()

    def encode(self, request: Request) -> None:
        assert request.images
        request.images.advance(self._encodings)
        request.usage.encoded_frames = request.images.encoded_frames
        if multimodal := request.multimodal:
            request.prompt = multimodal.tokens
            request.rope_shift = multimodal.next_rope - len(multimodal.tokens)
            request.usage.prompt_tokens = len(multimodal.tokens)
            request.usage.image_tokens = len(multimodal.embeddings)

    def chunk_end(self, request: Request) -> int:
        """Returns where the request's next chunk of prefill ends."""
        routed = request.routed_rows
        ends = [request.branch, len(request.prompt)]
        if routed:
            ends += [routed.start, routed.stop]
        if request.chunked:
            ends.append(self._backend.run_end(request.position, request.position in routed))
        stop = min((end for end in ends if end > request.position), default=request.position)
        return next_cut(request.position, stop, request.bidirectional)

    def prefill(self, request: Request) -> None:
        """Runs a chunk of the prompt. After the last, it samples the first token."""
        prompt = request.prompt
        stop = self.chunk_end(request)
        is_last = stop == len(prompt)
        is_routed = request.position in request.routed_rows
        span = Span(
            prompt[request.position : stop],
            request.position,
            slot=request.slot or 0,
            logits=[stop - request.position - 1] if is_last else (),
            images=request.multimodal.rows if request.multimodal else None,
            # After the last chunk any token holds the place, until the first one is sampled.
            next_token=prompt[-1 if is_last else stop] if self._has_draft_layer else None,
            adapter=request.adapter,
            prefill_coverage=request.selection.sparsity.prefill_coverage if is_routed else 0.0,
        )
        result = self._backend.step([span], prefill=True)
        self._backend.commit(span.slot, range(len(span.tokens)))
        request.position = stop
        if not is_last:
            return
        request.status = Status.DECODING
        if request.max_tokens == 0:
            request.usage.finish_reason = "length"
        elif not request.usage.tokens:
            self._sample_and_emit(request, result.logits[0])
            request.usage.first_token_s = time.monotonic() - (request.started or 0)
            self.wake_readers()
        if self._speculator and self._has_draft_layer:
            started = time.perf_counter()
            drafted = self._speculator.after_prefill(request)
            if not request.steps and not request.usage.finish_reason:  # it counts towards the first decode step
                request.usage.decode_s += time.perf_counter() - started
                request.usage.bytes_read += self._meter.draft_bytes(drafted, stop) if self._meter else 0.0

    def decode(self, requests: Sequence[Request], steering: Steering | None) -> None:
        """Runs one step for these requests. One that has the step to itself may verify a draft in it.

        A request that lost its slot first runs its earlier steps again, each as it ran before.
        """
        started = time.perf_counter()
        own_rows = [self._next_row(request, steering) for request in requests]
        batch = own_rows
        speculator = self._speculator if len(requests) == 1 else None
        draft_step = None
        if speculator:
            batch = [speculator.with_draft(requests[0], batch[0])]
            draft_step = speculator.plan(requests[0], batch[0])
        sampling = _sampling(requests, batch)
        watched = [request for request in requests if request.selection.drift]
        result = self._backend.step(batch, sampling, draft_step, hidden=bool(watched), meanwhile=self.wake_readers)

        given = []  # the tokens that each request got
        logits_row = 0
        for row, (request, span) in enumerate(zip(requests, batch, strict=True)):
            path = self._accept(request, span, result, row, logits_row)
            self._backend.commit(span.slot, path)
            logits_row += len(span.logits)
            given.append(len(path) if span.logits else 0)
            request.usage.set_rate_sum += own_rows[row].sparsity.rate * given[-1]
        if not result.tokens or (draft_step and not result.draft):
            self.wake_readers()
        drafted = 0
        if speculator and draft_step:
            drafted = speculator.after_step(requests[0], draft_step, batch[0], result.draft)
        self._count(requests, given, batch, result.rates, drafted, time.perf_counter() - started, steering)

    def _next_row(self, request: Request, steering: Steering | None) -> Span:
        """Returns the row of the request's latest token. A row that runs again wants no logits."""
        step = request.position - len(request.prompt)
        tokens = request.usage.tokens[step : step + 1]
        row = Span(
            tokens, request.position, slot=request.slot or 0, rope_shift=request.rope_shift, adapter=request.adapter
        )
        if step < len(request.steps):
            return row._replace(sparsity=request.steps[step].sparsity)
        of_segment = _segment_sparsity(request)
        sparsity = of_segment or request.selection.sparsity
        if steering:  # the mode of reasoning or of a call is a floor
            sparsity = steering.sparsity(sparsity, () if of_segment else request.selection.rungs)
        if request.sampler.needs_whole_head:
            sparsity = replace(sparsity, head_threshold=0.0)
        return row._replace(sparsity=sparsity, logits=_FIRST_ROW)

    def _accept(
        self, request: Request, span: Span, result: StepResult, first_row: int, first_logits: int
    ) -> Sequence[int]:
        """Takes a token from each of a request's rows that counts, and returns the path of those rows.

        Each row's token is sampled as it would be alone. A child of it counts only if it ran on that token, and if the
        token began nothing, such as a call, that needs the row to run in another way.
        """
        step = span.position - len(request.prompt)
        if not span.logits:
            request.position += len(request.steps[step].path)
            return request.steps[step].path
        usage = request.usage
        sampler = request.sampler
        drift = request.selection.drift
        segment = _segment_sparsity(request)
        path = list[int]()
        row: int | None = 0
        while row is not None and not request.error:
            path.append(row)
            rate = result.rates[first_row + row]
            request.position += 1
            request.steps.append(DecodeStep(span.sparsity))
            usage.rates.append(rate)
            if drift:
                with OwnFault(request):
                    drift.observe(result.hidden[first_row + row], rate, span.sparsity.rate)
            if result.tokens:
                sampler.next_sampling()  # which the back end has used
                self._emit(request, result.tokens[first_row + row])
            else:
                self._sample_and_emit(request, result.logits[first_logits + row])
            if not span.parents or usage.finish_reason or request.error:
                break
            if (result.tokens and sampler.needs_logits) or _segment_sparsity(request) is not segment:
                break
            row = child_with(span.parents, span.tokens, row, usage.tokens[-1])
        if path and span.parents:
            request.steps[step] = DecodeStep(span.sparsity, span.tokens[1:], span.parents, path)
        return path

    def _sample_and_emit(self, request: Request, logits: Array) -> None:
        try:
            token = request.sampler(logits)  # it raises another error if the logits are at fault
        except RequestError as error:
            request.error = error
        else:
            self._emit(request, token)

    def _emit(self, request: Request, token: int) -> None:
        usage = request.usage
        output_processor = request.output_processor
        with OwnFault(request):
            if request.sampler.stops_at(token):
                usage.finish_reason = "stop"
            else:
                usage.tokens.append(token)
                text = output_processor.read(token) if output_processor else ""
                reasoning = output_processor.take_reasoning() if output_processor else ""
                request.outputs.append(TokenOutput(text, request.sampler.latest, reasoning))
                if len(usage.tokens) == request.max_tokens:
                    usage.finish_reason = "length"
                elif request.position == self._backend.context:
                    usage.finish_reason = "context"
            if output_processor and (usage.finish_reason or output_processor.stopped):
                flush(request)
                if output_processor.stopped:
                    usage.finish_reason = "stop"
        self._unwoken.append(request)

    def _count(
        self,
        requests: Sequence[Request],
        given: Sequence[int],
        batch: Sequence[Span],
        rates: Sequence[float],
        drafted: int,
        seconds: float,
        steering: Steering | None,
    ) -> None:
        """Adds a step to its requests' usage, and tells the governor what one of its tokens cost."""
        meter = self._meter
        read = meter.step_bytes(batch, rates) + meter.draft_bytes(drafted, batch[0].position) if meter else 0.0
        for request, count in zip(requests, given, strict=True):
            if count:
                request.usage.steps += 1
                request.usage.decode_s += seconds
                request.usage.bytes_read += read / len(requests)
        tokens = sum(given)
        if not (steering and tokens):
            return
        equivalent_rate = None
        if drafted or len(batch) > 1 or len(batch[0].tokens) > 1:
            equivalent_rate = meter.rate_of(read / tokens, batch[0]) if meter else 1 / tokens
        for request, count in zip(requests, given, strict=True):
            for counted_rate in request.usage.rates[len(request.usage.rates) - count :]:
                steering.count(counted_rate, seconds / tokens, equivalent_rate)


def flush(request: Request) -> None:
    """Gives the caller the text that was held back."""
    if output_processor := request.output_processor:
        request.outputs.append(TokenOutput(output_processor.finish(), None, output_processor.take_reasoning()))


def _segment_sparsity(request: Request) -> Sparsity | None:
    """Returns the sparsity of the reasoning or the call that is being written, if it has its own."""
    segments = request.selection.segments
    return segments.get(request.output_processor.segment) if segments and request.output_processor else None


def _sampling(requests: Sequence[Request], batch: Sequence[Span]) -> list[Sampling]:
    """Returns how to sample from each row, if the back end can do so for them all.

    Rows of the same depth share a random number, since only one of them can count.
    """
    sampling = list[Sampling]()
    for request, span in zip(requests, batch, strict=True):
        if not span.logits or request.sampler.needs_logits:
            return []
        depths = span.depths
        upcoming = request.sampler.upcoming(max(depths) + 1)
        sampling += [upcoming[depth] for depth in depths]
    return sampling
