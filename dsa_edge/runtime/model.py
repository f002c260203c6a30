"""The Python API: `load` a bundle, then `generate` or `stream`."""

import threading
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.protocol import Backend
from dsa_edge.bundle.profiles import choose_sparsity, read_profiles
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import FEW_ROWS
from dsa_edge.ops.step import Profile, Sparsity
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.runtime.answer import Answer, Schema, Stream
from dsa_edge.runtime.engine.drafting import Sources, choose_speculate
from dsa_edge.runtime.engine.request_state import FixedCompute, GenerationState, Usage
from dsa_edge.runtime.engine.slots import open_with_slots
from dsa_edge.runtime.engine.traffic_meter import TrafficMeter
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.images.parts import with_images
from dsa_edge.runtime.keywords import Options
from dsa_edge.runtime.logits_processors import LogitsProcessor
from dsa_edge.runtime.prompts import Prompt, Prompts
from dsa_edge.runtime.steering import Steering

DEFAULT_MAX_TOKENS = 256
DEFAULT_CALL_MODE = "dense"  # a call may move something
MAX_TOP_LOGPROBS = 20


class Model:
    """A bundle on a back end. Several threads may call it at once."""

    def __init__(
        self,
        bundle: Bundle,
        prompts: Prompts,
        sparsity: Sparsity,
        backend: Backend,
        steering: Steering | None = None,
        parallel: int = 1,
        speculate: str | None = None,
    ) -> None:
        speculate = choose_speculate(speculate, bundle.manifest.architecture)
        self.manifest, self.backend, self._bundle = bundle.manifest, backend, bundle
        self.prompts, self.sparsity, self.steering = prompts, sparsity, steering
        meter, drafts = TrafficMeter(bundle.manifest), Sources.of(speculate, bundle.manifest.architecture)
        self.generator = Generator(backend, parallel, steering, meter, drafts)
        self.usage = Usage()  # of the latest answer that any thread began

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        raw: bool = False,
        reuse_cache: bool = False,
        schema: Schema | None = None,
        logprobs: int | None = None,
        mode: str | None = None,
        profile: str | None = None,
        thought_mode: str | None = None,
        call_mode: str | None = None,
        priority: int = 0,
        cancel: threading.Event | None = None,
        images: Any = None,
        **options: Any,
    ) -> Stream:
        """Yield the answer in pieces of whole characters. Bad arguments raise before the first piece.

        `prompt` is a user's message, or a list of {"role", "content"} messages. With `raw` it is text to continue.
        `reuse_cache` skips the start that this prompt shares with a cached one. `logprobs` is how many of the likeliest
        tokens to report beside each. `images` are a path, a file's bytes, a PIL image or an RGB array, or a list of
        those, and go before the user's latest text. The other `options` are those of `Options.of_keywords`.
        """
        if max_tokens < 1:
            raise DsaEdgeError(f"max_tokens {max_tokens} is out of range. It must be 1 or more.")
        if logprobs is not None and not 0 <= logprobs <= MAX_TOP_LOGPROBS:
            raise DsaEdgeError(f"logprobs {logprobs} is out of range. It must be from 0 to {MAX_TOP_LOGPROBS}.")
        asked = Options.of_keywords(schema=schema, **options).with_defaults(self.manifest.sampling)
        asked.check_length(max_tokens)
        compute = self._compute(mode, profile, {"thought": thought_mode, "call": call_mode or DEFAULT_CALL_MODE})
        if images is not None:
            prompt = with_images(prompt, images)
        tokens, plan, matcher, pictured = self.prompts.prepare(prompt, raw, asked, max_tokens)
        top = None if logprobs is False else 0 if logprobs is True else logprobs
        chooser = LogitsProcessor(asked, tokens, self.manifest.architecture.vocabulary, top, self.manifest.stop_tokens)
        decode = self.prompts.tokenizer.decoder(tokens if raw else ())
        reader = plan.reader(decode, chooser, asked.stops, matcher, self.manifest.stop_tokens)
        state = GenerationState(tokens, max_tokens, chooser, reader, compute, priority=priority, reuse=reuse_cache)
        state.cancel_asked = cancel.is_set if cancel else state.cancel_asked
        state.images, self.usage = pictured, state.usage
        return Stream(state, self.generator.follow(state), schema)

    def generate(self, prompt: Prompt, **options: Any) -> Answer:
        """The whole answer. It takes the options of `stream`."""
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        return stream.answer

    def cancel(self) -> None:
        """Ends every answer that is being written or is waiting, within a token or a chunk of prefill."""
        for state in self.generator.requests:
            state.cancelled = True

    @cached_property
    def _profiles(self) -> dict[str, Profile]:
        return read_profiles(self._bundle)

    def _compute(self, mode: str | None, profile: str | None, segments: dict[str, str | None]) -> FixedCompute:
        """Chooses an answer's sparsity. A `mode` is a floor, and an empty `profile` is the bundle's calibration."""
        usual, manifest = self.sparsity, self.manifest
        if profile and profile not in self._profiles:
            known = ", ".join(self._profiles) or "none"
            raise DsaEdgeError(f"There is no profile {profile!r}. The bundle has: {known}.")
        chosen = usual.profile if profile is None else self._profiles.get(profile) if profile else None
        of_mode = partial(manifest.sparsity, profile=chosen)
        if mode is not None or profile is not None:
            usual = of_mode("dense", usual.rate).routed_as(usual) if mode is None else of_mode(mode)
        own = {segment: of_mode(name) for segment, name in segments.items() if name is not None}
        rungs = None if profile is None else manifest.ladder_under(profile=chosen)
        return FixedCompute(usual, rungs if mode is None else (), None, own)

    def close(self) -> None:
        """Release the back end's memory, and leave the board as it was found."""
        try:
            self.generator.close()
        finally:
            if self.steering:
                self.steering.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    bundle: str | Path,
    *,
    backend: str = "auto",
    mode: str | None = None,
    rate: float | None = None,
    attention_budget: int | None = None,
    context: int | None = None,
    reserve_memory: int = DEFAULT_RESERVE,
    power: str | None = None,
    power_log: str | Path | None = None,
    allow_mode_switch: bool = False,
    profile: str | None = None,
    cache: str | None = None,
    conversations: int | None = None,
    parallel: int = 1,
    speculate: str | None = None,
) -> Model:
    """Verify a bundle and start it. `rate` and `attention_budget` override the mode, by default the bundle's.

    It refuses a model that would leave less than `reserve_memory` bytes free. `power` names a
    policy, which governs the board until the model is closed. `cache` is "fp16" or "int8", in place of the
    bundle's own type. `parallel` answers are written at once, and `conversations` prompts stay cached, by default as
    many. `speculate` says where a step gets the guessed tokens that it checks: "auto", "off", "lookup" or "draft".
    """
    opened = open_bundle(bundle, cache)
    sparsity, prompts = choose_sparsity(opened, mode, rate, attention_budget, profile), Prompts(opened, context)
    settings = PowerSettings.of(power, power_log, allow_mode_switch)
    slots = parallel if conversations is None else conversations
    return start(opened, prompts, sparsity, backend, reserve_memory, settings, slots, parallel, speculate)


def start(
    bundle: Bundle,
    prompts: Prompts,
    sparsity: Sparsity,
    backend: str,
    reserve: int,
    power: PowerSettings | None = None,
    conversations: int | None = 1,
    parallel: int = 1,
    speculate: str | None = None,
    rate_floor: float = 0,
) -> Model:
    """Starts a bundle that is already open, for callers that check a prompt first.

    With no number of `conversations`, it keeps 2 if they fit. No governor goes under `rate_floor`.
    """
    speculate = choose_speculate(speculate, bundle.manifest.architecture)
    rows = parallel if speculate == "off" else FEW_ROWS
    with ExitStack() as stack:
        steering = Steering.of_bundle(power, bundle.manifest, sparsity, rate_floor) if power else None
        if steering:
            stack.callback(steering.close)
        running = open_with_slots(backend, bundle, prompts.context, reserve, conversations, parallel)
        if rows > 1:
            stack.callback(running.close)
            running.warm_up(rows)
        model = Model(bundle, prompts, sparsity, running, steering, parallel, speculate)
        stack.pop_all()
    return model
