"""What the daemon reports to Prometheus."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from dsa_edge.runtime.engine.request_state import Request
from dsa_edge.runtime.engine.slots import MAX_PARALLEL
from dsa_edge.serve.request_policy.selection import SparsitySelector
from dsa_edge.version import BuildInfo

_MOST_PRIORITIES = 16  # that get a label of their own, since clients choose them
_STATUSES = (200, 400, 401, 403, 404, 405, 408, 413, 415, 429, 499, 500, 503)
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OF_AN_ANSWER = {
    "tokens_per_s": ("tokens_per_second", "Decode speed of the latest answer"),
    "activation_rate": ("activation_rate", "Counted over the latest answer"),
    "bits_per_weight": ("bits_per_weight", "Of the layers' codes that were read, over the latest answer"),
    "tokens_per_step": ("tokens_per_step", "Over the latest answer. Drafts raise it above 1"),
    "bytes_per_token": ("bytes_per_token", "That the GPU kernels read, over the latest answer"),
    "joules_per_token": ("joules_per_token", "The whole board's, over the latest answer"),
}
LIVE_READINGS = {
    "queue": ("queue_requests", "Requests that wait for the model"),
    "busy": ("busy", "1 while the model works"),
    "gpu_mhz": ("gpu_clock_mhz", "The GPU's clock"),
    "watts": ("power_watts", "The board's total"),
    "temperature_c": ("temperature_celsius", "The hottest zone"),
}
_DRIFT = {
    "counted_rate": "Over the latest 512 tokens",
    "calibrated_rate": "What those tokens' rungs were calibrated to give",
    "rate_gap": "Counted less calibrated, as a share of what should be skipped",
    "mean_distance": "Of the activations' mean from the stored one, in their own spread",
    "active": "1 while the drift is past its limits",
}

Readings = Mapping[str, float | None]


class Metrics:
    def __init__(self, build: BuildInfo) -> None:
        self.build = build
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="dsa_edge", registry=registry)
        gauge = partial(Gauge, namespace="dsa_edge", registry=registry)
        histogram = partial(Histogram, namespace="dsa_edge", registry=registry, buckets=_SECONDS)
        Info("dsa_edge_build", "The software's version and the bundle's id", registry=registry).info(asdict(build))
        ProcessCollector(registry=registry)
        self._requests = counter("requests", "POST requests, by status", ["status"])
        self._tokens = counter("tokens", "Of prompts and of completions", ["kind"])
        self._cached = counter("cached_tokens", "Those of the prompts' that were cached")
        self._joules = counter("joules", "The whole board's, while it answered")
        self._preemptions = counter("preemptions", "For more urgent requests")
        self._rules = counter("rule_requests", "By the rule that decided", ["rule"])
        self._first_token = histogram("time_to_first_token_seconds", "The queue included")
        self._waits = histogram("queue_seconds", "Until a request began", ["priority"])
        self._batches = histogram("batch_size", "Answers in a decode step", buckets=range(1, MAX_PARALLEL + 1))
        self._hits = gauge("cache_hit_rate", "Cached share of all prompt tokens")
        self._hits.set(math.nan)
        self._gauges = {key: gauge(name, text) for key, (name, text) in (LIVE_READINGS | _OF_AN_ANSWER).items()}
        self._set(dict.fromkeys(self._gauges))
        self._drift = {key: gauge(f"drift_{key}", text, ["profile"]) for key, text in _DRIFT.items()}
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._priorities: set[int] = set()
        # A series that first appears at 1 has no increase, so each begins at 0.
        for status in _STATUSES:
            self._requests.labels(status)
        for kind in ("prompt", "completion"):
            self._tokens.labels(kind)
        self._waits.labels("other")
        self._waits_of(0)

    def count(self, status: int) -> None:
        self._requests.labels(status).inc()

    def observe_turn(self, served: Sequence[Request]) -> None:
        if served and served[0].position > len(served[0].prompt):
            self._batches.observe(len(served))

    def observe(self, request: Request) -> None:
        usage = request.usage
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("completion").inc(len(usage.tokens))
        self._cached.inc(usage.cached_tokens)
        self._prompt_tokens += usage.prompt_tokens
        self._cached_tokens += usage.cached_tokens
        self._hits.set(self._cached_tokens / max(self._prompt_tokens, 1))
        self._preemptions.inc(usage.preemptions)
        self._waits_of(request.priority).observe(request.waited_s)
        self._joules.inc(usage.joules or 0)
        if rule := request.selection.rule:
            self._rules.labels(rule).inc()
        if usage.first_token_s:
            self._first_token.observe(request.waited_s + usage.first_token_s)
        if usage.rates:
            self._set({key: getattr(usage, key) for key in _OF_AN_ANSWER})

    def text(self, readings: Readings, selector: SparsitySelector) -> bytes:
        for rule in selector.rules:
            self._rules.labels(rule.name)
            self._waits_of(rule.priority or 0)
        for key, gauge in self._drift.items():
            gauge.clear()  # of profiles that are gone
            for profile, drift in selector.drifts.items():
                gauge.labels(profile).set({**drift.figures, "active": drift.drifting}.get(key, math.nan))
        self._set({key: readings[key] for key in LIVE_READINGS})
        return generate_latest(self._registry)

    def _waits_of(self, priority: int) -> Histogram:
        if len(self._priorities) < _MOST_PRIORITIES:
            self._priorities.add(priority)
        return self._waits.labels(priority if priority in self._priorities else "other")

    def _set(self, values: Readings) -> None:
        """Sets gauges, with NaN for a missing value."""
        for key, value in values.items():
            self._gauges[key].set(math.nan if value is None else value)
