"""The Python API: `load` a bundle, then `generate` or `stream`."""

import threading
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dsa_edge.backends.adapter_pool import choose_places
from dsa_edge.backends.backend import Backend
from dsa_edge.backends.cuda_adapters import pool_bytes
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.bundle.adapters import open_adapter
from dsa_edge.bundle.profiles import choose_sparsity, read_profiles
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.adapter import Adapter
from dsa_edge.ops.step import Profile, Sparsity
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.runtime.answer import Answer, Stream
from dsa_edge.runtime.costs import TrafficMeter
from dsa_edge.runtime.engine.drafting import Sources, choose_speculate
from dsa_edge.runtime.engine.request_state import SparsitySelection, Usage
from dsa_edge.runtime.engine.slots import open_with_slots
from dsa_edge.runtime.engine.thread import Engine
from dsa_edge.runtime.generation import Generator
from dsa_edge.runtime.images.parts import with_images
from dsa_edge.runtime.options import Options, Overflow
from dsa_edge.runtime.prompts import Prompt, Prompts
from dsa_edge.runtime.steering import Steering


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
        self.manifest = bundle.manifest
        self.backend = backend
        self._bundle = bundle
        self.prompts = prompts
        self.sparsity = sparsity
        self.steering = steering
        meter = TrafficMeter(bundle.manifest)
        drafts = Sources.of(speculate, bundle.manifest.architecture)
        self.generator = Generator(backend, parallel, steering, meter, drafts)
        self.engine = Engine(self.generator)
        weakref.finalize(self, self.engine.stop)
        self.on_overflow: Overflow = "error"  # for an answer that does not say
        self.adapter: str | None = None  # the same
        self._adapters: dict[str, Adapter] = {}
        self.usage = Usage()  # of the latest answer that any thread began

    def stream(
        self, prompt: Prompt, *, cancel: threading.Event | None = None, images: Any = None, **keywords: Any
    ) -> Stream:
        """Begins an answer, and returns it as a stream. Bad arguments raise here.

        `prompt` is a user's message, or a list of {"role", "content"} messages. `images` are a path, a file's bytes, a
        PIL image or an array, or a list of those, and go before the user's latest text. The `keywords` are the fields
        of `Options`.
        """
        self.engine.check_usable()
        keywords.setdefault("on_overflow", self.on_overflow)
        options = Options.of_keywords(**keywords).with_defaults(self.manifest.sampling)
        selection = self._select(options)
        if images is not None:
            prompt = with_images(prompt, images)
        request = self.prompts.prepare(prompt, options, selection)
        if cancel:
            request.cancel_asked = cancel.is_set
        self.usage = request.usage
        return Stream(request, self.engine, keywords.get("schema"), self)

    def generate(self, prompt: Prompt, **options: Any) -> Answer:
        """Returns the whole answer. It takes the options of `stream`."""
        return self.stream(prompt, **options).finish()

    def cancel(self) -> None:
        """Ends every answer that is being written or is waiting, within a token or a chunk of prefill."""
        for request in self.generator.requests:
            request.cancelled = True
        self.engine.wake()

    @cached_property
    def _profiles(self) -> dict[str, Profile]:
        return read_profiles(self._bundle)

    def _select(self, options: Options) -> SparsitySelection:
        """Chooses an answer's sparsity. A `mode` is a floor, and an empty `profile` is the bundle's calibration."""
        if options.profile and options.profile not in self._profiles:
            known = ", ".join(self._profiles) or "none"
            raise DsaEdgeError(f"There is no profile {options.profile!r}. The bundle has: {known}.")
        sparsity = self.sparsity
        profile = sparsity.profile
        rungs = None
        if options.profile is not None:
            profile = self._profiles[options.profile] if options.profile else None
            sparsity = self.manifest.sparsity("dense", sparsity.rate, profile=profile).routed_as(sparsity)
            rungs = self.manifest.ladder_under(profile=profile)
        of_mode = partial(self.manifest.sparsity, profile=profile)
        modes = {"reasoning": options.thought_mode, "call": options.call_mode if options.tools else None}
        segments = {segment: of_mode(mode) for segment, mode in modes.items() if mode is not None}
        if options.mode is not None:
            sparsity = of_mode(options.mode)
            rungs = []
        if options.tools and options.call_mode is None:
            segments["call"] = self.manifest.for_calls(replace(sparsity, profile=profile))
        return SparsitySelection(sparsity, rungs, segments=segments, adapter=self.adapter_named(options.adapter))

    def adapter_named(self, name: str | None) -> Adapter | None:
        """Returns one of the bundle's adapters, as it was when first named. None is the default, and "" is none."""
        name = self.adapter if name is None else name
        if name and name not in self._adapters:
            self._adapters[name] = open_adapter(self._bundle, name)[1]
        return self._adapters[name] if name else None

    def close(self) -> None:
        """Releases the back end's memory, and leaves the board as it was found. A signal handler may call it."""
        if self.engine.forked:  # they are the parent's
            return
        try:
            self.engine.stop()
            self.engine.join()
            self.backend.close()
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
    on_overflow: Overflow = "error",
    adapter: str | None = None,
    adapter_pool: int | None = None,
) -> Model:
    """Verifies a bundle and starts it. `rate` and `attention_budget` override the mode, by default the bundle's.

    It refuses a model that would leave less than `reserve_memory` bytes free. `power` names a
    policy, which governs the board until the model is closed. `cache` is "fp16" or "int8", in place of the
    bundle's own type. `parallel` answers are written at once, and `conversations` prompts stay cached, by default as
    many. `speculate` says where a step gets its draft tokens: "auto", "off", "lookup" or "draft". With
    `on_overflow` as "drop-oldest", a conversation that outgrows the context loses its oldest messages.
    `adapter` is for an answer that names none, and `adapter_pool` of them stay loaded, by default 2 or `parallel`.
    """
    Options.of_keywords(on_overflow=on_overflow)
    opened = open_bundle(bundle, cache)
    sparsity = choose_sparsity(opened, mode, rate, attention_budget, profile)
    prompts = Prompts(opened, context)
    settings = PowerSettings.of(power, power_log, allow_mode_switch)
    slots = parallel if conversations is None else conversations
    adapters = [open_adapter(opened, adapter)[1]] if adapter else []
    sharing = slots, parallel, speculate
    model = start(
        opened,
        prompts,
        sparsity,
        backend,
        reserve_memory,
        settings,
        *sharing,
        adapters=adapters,
        adapter_pool=adapter_pool,
    )
    model.on_overflow = on_overflow
    model.adapter = adapter
    return model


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
    adapters: Collection[Adapter] = (),
    adapter_pool: int | None = None,
) -> Model:
    """Starts a bundle that is already open, for callers that check a prompt first.

    With no number of `conversations`, it keeps 2 if they fit. No governor goes under `rate_floor`. The pool has room
    for the `adapters` from the start.
    """
    places = choose_places(adapter_pool, parallel)
    speculate = choose_speculate(speculate, bundle.manifest.architecture)
    with ExitStack() as stack:
        steering = Steering.of_bundle(power, bundle.manifest, sparsity, rate_floor) if power else None
        if steering:
            stack.callback(steering.close)
        beside = pool_bytes(bundle.graph, adapters, places)
        running = open_with_slots(backend, bundle, prompts.context, reserve + beside, conversations, parallel)
        stack.callback(running.close)
        running.adapters.reserve = reserve
        running.adapters.most_places = places
        running.adapters.make_room(adapters)
        if parallel > 1 or speculate != "off":
            running.warm_up(parallel, speculate != "off")
        model = Model(bundle, prompts, sparsity, running, steering, parallel, speculate)
        stack.pop_all()
    return model
