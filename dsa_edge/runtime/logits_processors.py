"""Sampling for the requests that need the logits themselves: penalties, biases, a grammar or logprobs."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from dsa_edge.description.tensors import Array
from dsa_edge.ops.sample import highest, likeliest
from dsa_edge.runtime.errors import RequestError, blaming_the_request
from dsa_edge.runtime.options import SamplingOptions
from dsa_edge.runtime.sampling import Logprob, Sampler


class TokenConstraint(Protocol):
    """One answer's way through a grammar."""

    def allowed(self) -> Array:
        """Returns a mask of the tokens that may come next."""

    def forced_tokens(self) -> list[int]:
        """Returns the first few tokens of the text that every answer must have from here."""

    def take(self, token: int) -> None: ...

    def take_text(self, text: str, markup: str = "") -> bool:
        """Begins again, with `markup` and then `text`. Special tokens count as such in `markup` alone.

        If it returns False, it is of no use until it begins again.
        """


class LogitsProcessor(Sampler):
    """Applies penalties, biases and a grammar's mask, and then samples.

    While it has nothing to apply, tokens are sampled on the GPU as a plain sampler's are.
    """

    def __init__(
        self,
        options: SamplingOptions,
        prompt: Sequence[int],
        vocabulary: int,
        top_logprobs: int | None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        """`stop_tokens` are the model's own."""
        seed = None if options.seed is None else options.seed % 2**64
        super().__init__(options.temperature, max(options.top_k, 0), max(options.top_p, 1e-9), seed)
        self._options = options
        self._top_logprobs = top_logprobs
        self._biased = np.array(list(map(int, options.logit_bias)), np.int64)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)
        if (self._biased >= vocabulary).any():
            raise RequestError(f"logit_bias names a token past the last, {vocabulary - 1}.", "logit_bias")
        if max(options.stop_token_ids, default=0) >= vocabulary:
            raise RequestError(f"stop_token_ids names a token past the last, {vocabulary - 1}.", "stop_token_ids")
        self.own_stops = set(stop_tokens)
        self._stops = set(options.stop_token_ids) | (set() if options.ignore_eos else self.own_stops)
        self._counts: dict[int, int] = {}  # of the answer's tokens
        self._in_prompt = np.unique(prompt)
        self._least_length = len(prompt) + options.min_tokens
        self._tokens = list(prompt)  # and then those of the answer that were chosen here
        self.constraint: TokenConstraint | None = None
        self.forced = deque[int]()  # the next tokens, whatever the model would choose
        self.in_place_of_stop: tuple[Collection[int], Sequence[int]] | None = None  # stop tokens, and what is forced

    @property
    def needs_logits(self) -> bool:
        trims = self._options.min_p and self.temperature
        return bool(trims or self.forced or self.in_place_of_stop) or self.needs_whole_head

    @property
    def needs_whole_head(self) -> bool:
        options = self._options
        penalized = options.frequency_penalty or options.presence_penalty or options.repetition_penalty != 1
        masked = self.constraint or self._too_short
        return bool(penalized or options.logit_bias or masked or self._top_logprobs is not None)

    @property
    def _too_short(self) -> bool:
        return len(self._tokens) < self._least_length

    @property
    def min_tokens(self) -> int:
        return self._options.min_tokens

    def stops_at(self, token: int) -> bool:
        """Whether the token ends the answer. Under a grammar, `ignore_eos` and `stop_token_ids` have no say."""
        is_held = self.constraint is not None or self.in_place_of_stop is not None
        return token in (self.own_stops if is_held else self._stops)

    def certain_tokens(self) -> Sequence[int]:
        return list(self.forced) or (self.constraint.forced_tokens() if self.constraint else ())

    def __call__(self, logits: Array) -> int:
        peak = logits[likeliest(logits)]  # first, so that a mask cannot hide a fault of the back end
        with blaming_the_request():
            return self._choose(logits, peak)

    def _choose(self, logits: Array, peak: float) -> int:
        token = self.forced.popleft() if self.forced else self._sample(self._shaped(logits.copy()))
        if self.in_place_of_stop and token in self.in_place_of_stop[0]:
            self.forced.extend(self.in_place_of_stop[1])
            token = self.forced.popleft()
        self._counts[token] = self._counts.get(token, 0) + 1
        self._tokens.append(token)
        if self.constraint:
            self.constraint.take(token)
        if self._top_logprobs is not None:
            logprobs = logits - peak - np.log(np.exp(logits - peak).sum())
            top = highest(logprobs, self._top_logprobs).tolist() if self._top_logprobs else []
            self.latest = Logprob(token, float(logprobs[token]), [(other, float(logprobs[other])) for other in top])
        return token

    def _sample(self, logits: Array) -> int:
        if self.constraint:
            logits = np.where(self.constraint.allowed(), logits, -np.inf)
        if self._too_short:
            unstopped = logits.copy()
            unstopped[list(self._stops | self.own_stops)] = -np.inf
            logits = unstopped if np.isfinite(unstopped.max()) else logits  # a grammar may allow nothing else
        if self._options.min_p:
            logits[logits < logits.max() + self.temperature * np.log(self._options.min_p)] = -np.inf
        return super().__call__(logits)

    def _shaped(self, logits: Array) -> Array:
        options = self._options
        written = np.fromiter(self._counts, np.int64)
        penalty = options.repetition_penalty
        if penalty != 1:
            seen = np.union1d(self._in_prompt, written) if options.repeat_last_n < 0 else self._latest_tokens()
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[written] -= options.frequency_penalty * counts + options.presence_penalty
        logits[self._biased] += self._biases
        return logits

    def _latest_tokens(self) -> Array:
        start = max(len(self._tokens) - self._options.repeat_last_n, 0)
        return np.unique(np.array(self._tokens[start:], np.int64))
