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
from dsa_edge.runtime.engine.request_state import DecodeStep, State, TokenOutput
from dsa_edge.runtime.engine.speculation import Speculator
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter
from dsa_edge.runtime.errors import RequestError, blaming_the_request
from dsa_edge.runtime.images.encodings import Encodings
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

    def encode(self, state: State) -> None:
        assert state.images
        state.images.advance(self._encodings)
        state.usage.encoded_frames = state.images.encoded_frames
        if pictured := state.pictured:
            state.prompt, state.usage.prompt_tokens = pictured.tokens, len(pictured.tokens)
            state.usage.image_tokens = len(pictured.embeddings)

    def chunk_end(self, state: State) -> int:
        """Chunks end at fixed places, so no bit of a row depends on when its prefill was interrupted."""
        stop = round_up(state.position + 1, self.backend.prefill_rows) if state.chunked else len(state.prompt)
        return min(stop, len(state.prompt))

    def prefill(self, state: State) -> None:
        stop, has_layer = self.chunk_end(state), self._speculator.sources.layer
        # After the last chunk, any token holds the place.
        following = state.prompt[min(stop, len(state.prompt) - 1)] if has_layer else None
        images = state.pictured.rows if state.pictured else None
        logits = self.backend.prefill(state.prompt[:stop], state.position, state.slot or 0, following, images)
        state.position = stop
        if state.prefilled and state.max_tokens == 0:
            state.usage.finish_reason = "length"
        elif state.prefilled and not state.usage.tokens:
            self._advance(state, partial(state.chooser, logits))
            state.usage.first_token_s = time.monotonic() - (state.started or 0)
        if state.prefilled and has_layer:
            started = time.perf_counter()
            guesses = self._speculator.after_prefill(state)
            if not state.steps and not state.usage.finish_reason:  # they count towards the first decode step
                state.usage.decode_s += time.perf_counter() - started
                state.usage.bytes_read += self._meter.draft_bytes(guesses, stop) if self._meter else 0.0

    def decode(self, states: Sequence[State], steering: Steering | None) -> None:
        """A request that lost its slot first runs its earlier steps again, each as it ran before."""
        started = time.perf_counter()
        rows, before = [self._row(state, steering) for state in states], [len(state.steps) for state in states]
        set_rates = [row.sparsity.rate for row in rows]
        if len(states) > 1:
            outcomes = self._together(states, rows)
            for state, row, outcome in zip(states, rows, outcomes, strict=True):
                self._take(state, row, outcome)
            rate, guesses = outcomes[0].rate, 0
        else:
            rows, rate, guesses = self._round(states[0], rows[0])
        given = {state: len(state.steps) - earlier for state, earlier in zip(states, before, strict=True)}
        for state, set_rate in zip(states, set_rates, strict=True):
            state.usage.set_rate_sum += set_rate * given[state]
        self._count(given, rows, rate, guesses, time.perf_counter() - started, steering)

    def _round(self, state: State, row: Row) -> tuple[list[Row], float, int]:
        """A step that one request has to itself. Returns its rows, their rate, and the draft layer's guesses."""
        draft = self._draft(state, row)
        rows = _checking(row, draft) if draft else [row]
        then = self._speculator.plan(state, rows)
        if draft:
            first = self._check(state, rows, draft, then)[0]
        else:
            as_step = (then and _drawable([state], rows)) or row.rope_position is not None
            first = self._together([state], rows, then)[0] if as_step else self._alone(state, row)
            self._take(state, row, first)
        if not then or state.error:
            return rows, first.rate, 0
        step = row.position - len(state.prompt)
        state.steps[step] = state.steps[step]._replace(guessed=True)
        return rows, first.rate, self._speculator.after_step(state, then, row, first.guess)

    def _count(
        self,
        given: dict[State, int],
        rows: Sequence[Row],
        rate: float,
        guesses: int,
        seconds: float,
        steering: Steering | None,
    ) -> None:
        """`given` is the tokens that the step gave each request. The governor is told what one of them cost."""
        meter, tokens = self._meter, sum(given.values())
        read = meter.step_bytes(rows, rate) + meter.draft_bytes(guesses, rows[0].position) if meter else 0.0
        for usage in (state.usage for state, count in given.items() if count):
            usage.steps += 1
            usage.decode_s += seconds
            usage.bytes_read += read / len(given)
        if not (steering and tokens):
            return
        equivalent_rate = None
        if len(rows) > 1 or guesses:
            equivalent_rate = meter.rate_of(read / tokens, rows[0]) if meter else 1 / tokens
        for state, count in given.items():
            for counted_rate in state.usage.rates[len(state.usage.rates) - count :]:
                steering.count(counted_rate, seconds / tokens, equivalent_rate)

    def _draft(self, state: State, row: Row) -> Sequence[int]:
        if not row.logits:
            return state.steps[row.position - len(state.prompt)].draft
        if not any(self._speculator.sources):
            return ()
        forced = list[int]()
        _for_itself(state, lambda: forced.extend(state.chooser.certain_tokens()))
        return self._speculator.draft(state, row, forced)

    def _check(self, state: State, rows: Sequence[Row], draft: Sequence[int], then: DraftStep | None) -> list[_Outcome]:
        """Each row's token is chosen as it would be alone. The next row counts only if it was run on that token,
        and if the token began nothing, such as a call, that needs the row to run in another way."""
        outcomes = self._together([state] * len(rows), rows, then)
        step, usage, own = state.position - len(state.prompt), state.usage, _of_segment(state)
        if not rows[0].logits:
            state.position += 1 + state.steps[step].accepted
            return outcomes
        for index, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
            unfit = (outcome.drawn and state.chooser.needs_logits) or _of_segment(state) is not own
            if state.error or usage.finish_reason or usage.tokens[-1] != row.token or unfit:
                break
            self._take(state, row, outcome)
            state.steps[step] = DecodeStep(row.sparsity, draft, index)
        return outcomes

    def _take(self, state: State, row: Row, outcome: _Outcome) -> None:
        state.position += 1
        if row.logits and not state.error:
            state.steps.append(DecodeStep(row.sparsity))
            state.usage.rates.append(outcome.rate)
            if (drift := state.allowance.drift) and outcome.hidden is not None:
                _for_itself(state, partial(drift.observe, outcome.hidden, outcome.rate, row.sparsity.rate))
            self._advance(state, outcome.choose)

    def _row(self, state: State, steering: Steering | None) -> Row:
        step, allowance = state.position - len(state.prompt), state.allowance
        token, slot, turned_as = state.usage.tokens[step], state.slot or 0, state.rope_position(state.position)
        if step < len(state.steps):
            return Row(token, state.position, state.steps[step].sparsity, slot, turned_as)
        own = _of_segment(state)
        sparsity = own or allowance.sparsity
        if steering:  # the mode of a thought or a call is a floor
            sparsity = steering.sparsity(sparsity, () if own else allowance.rungs)
        if state.chooser.needs_whole_head:
            sparsity = replace(sparsity, head_threshold=0.0)
        return Row(token, state.position, sparsity, slot, turned_as, logits=True, state=bool(allowance.drift))

    def _alone(self, state: State, row: Row) -> _Outcome:
        """A lone row is one captured graph on a GPU, which also draws the token."""
        assert isinstance(row.token, int)
        if row.logits and not state.chooser.needs_logits:
            token, rate = self.backend.next_token(row.token, row.position, row.sparsity, state.chooser.draw(), row.slot)
            choose: Callable[[], int] = partial(int, token)
        else:
            logits, rate = self.backend.decode(row.token, row.position, row.sparsity, row.slot)
            choose = partial(state.chooser, logits)
        return _Outcome(choose, rate, self.backend.state if row.state else None)

    def _together(self, states: Sequence[State], rows: Sequence[Row], then: DraftStep | None = None) -> list[_Outcome]:
        """`states` are the rows' owners."""
        if _drawable(states, rows):
            draws = [draw for state, count in Counter(states).items() for draw in state.chooser.upcoming(count)]
            token, final, rates, guess = self.backend.next_tokens(rows, draws, then)
            return [
                _Outcome(partial(_use_draw, state, token, index), rates[index], final[index], True, guess)
                for index, state in enumerate(states)
            ]
        result = self.backend.step(rows)
        logits, hidden = iter(result.logits), iter(result.states)
        return [
            _Outcome(
                partial(state.chooser, next(logits)) if row.logits else int, rate, next(hidden) if row.state else None
            )
            for state, row, rate in zip(states, rows, result.rates.tolist(), strict=True)
        ]

    def _advance(self, state: State, choose: Callable[[], int]) -> None:
        try:
            token = choose()  # it raises another error if the logits are at fault
        except RequestError as error:
            state.error = error
        else:
            _for_itself(state, partial(self._emit, state, token))

    def _emit(self, state: State, token: int) -> None:
        usage, reader = state.usage, state.reader
        if state.chooser.stops_at(token):
            usage.finish_reason = "stop"
        else:
            usage.tokens.append(token)
            text = reader.read(token) if reader else ""
            state.pieces.append(TokenOutput(text, state.chooser.latest, reader.take_reasoning() if reader else ""))
            if len(usage.tokens) == state.max_tokens or state.position == self.backend.context:
                usage.finish_reason = "length" if len(usage.tokens) == state.max_tokens else "context"
        if reader and (usage.finish_reason or reader.stopped):
            flush(state)
            usage.finish_reason = "stop" if reader.stopped else usage.finish_reason
        state.wake()


def _of_segment(state: State) -> Sparsity | None:
    """That of the thought or the call that is being written, if it has its own."""
    segments = state.allowance.segments
    return segments.get(state.reader.segment) if segments and state.reader else None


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


def _drawable(states: Sequence[State], rows: Sequence[Row]) -> bool:
    """Whether the back end can choose all their tokens."""
    return all(row.logits and not state.chooser.needs_logits for state, row in zip(states, rows, strict=True))


def _use_draw(state: State, token: Callable[[int], int], index: int) -> int:
    state.chooser.draw()
    return token(index)


def flush(state: State) -> None:
    """Gives the caller the text that was held back."""
    if reader := state.reader:
        state.pieces.append(TokenOutput(reader.finish(), None, reader.take_reasoning()))


def _for_itself(state: State, work: Callable[[], None]) -> None:
    """Its failure ends this request alone."""
    try:
        with blaming_the_request():
            work()
    except RequestError as error:
        state.error = error
