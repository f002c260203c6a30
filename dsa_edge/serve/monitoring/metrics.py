"""What the daemon reports of itself: to Prometheus, and to its own page."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from dsa_edge.power.hardware.sensors import total_watts
from dsa_edge.runtime.engine.request_state import Request, Status
from dsa_edge.runtime.engine.slots import MAX_PARALLEL
from dsa_edge.runtime.options import Json
from dsa_edge.serve.model_manager import ModelManager
from dsa_edge.serve.request_policy.selection import SparsitySelector
from dsa_edge.version import BuildInfo

_RECENT_TOKENS = 16
_MOST_PRIORITIES = 16  # that get a label of their own, since clients choose them
_STATUSES = (200, 400, 401, 403, 404, 405, 408, 413, 415, 429, 499, 500, 503)
_PHASES = {Status.ENCODING: "encode", Status.DECODING: "decode"}
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OF_AN_ANSWER = {
    "tokens_per_s": ("tokens_per_second", "Decode speed of the latest answer"),
    "activation_rate": ("activation_rate", "Counted over the latest answer"),
    "tokens_per_step": ("tokens_per_step", "Over the latest answer. Drafts raise it above 1"),
    "bytes_per_token": ("bytes_per_token", "That the GPU kernels read, over the latest answer"),
    "joules_per_token": ("joules_per_token", "The whole board's, over the latest answer"),
}
_LIVE = {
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


def live_readings(manager: ModelManager) -> Readings:
    """None for what there is no sensor for, or while nothing is decoded. It reads sysfs, so it may block."""
    job, steering = manager.current, manager.model.steering if manager.model else None
    rates = job.usage.rates[-_RECENT_TOKENS:] if job else []
    readings = {
        **dict.fromkeys(_LIVE),
        "queue": manager.waiting,
        "busy": int(job is not None),
        "activation_rate": fmean(rates) if rates else None,
        "tokens_per_s": job.usage.tokens_per_s if job else None,
    }
    if steering:
        jetson = steering.governor.jetson
        readings["gpu_mhz"] = jetson.clock.mhz()
        readings["watts"] = total_watts(jetson.sensors.watts(jetson.total_rails), jetson.total_rails)
        readings["temperature_c"] = max(jetson.sensors.temperatures().values(), default=None)
    return readings


def queue_of(manager: ModelManager) -> list[Json]:
    """Each request that has not ended, the most urgent first. It holds no text of theirs."""
    running, now = manager.running, time.monotonic()

    def state(job: Request) -> str:
        if job in running:
            return _PHASES.get(job.status, "prefill")
        return "waiting" if job.status is Status.WAITING else "preempted"

    return [
        {
            "id": job.id,
            "state": state(job),
            "priority": job.priority,
            "prompt_tokens": len(job.prompt),
            "prefilled_tokens": min(job.position, len(job.prompt)),
            "completion_tokens": len(job.usage.tokens),
            "age_s": now - job.arrived,
        }
        for job in sorted(manager.jobs, key=lambda job: job.priority)
        if not job.cancelled
    ]


class Metrics:
    def __init__(self, build: BuildInfo | None = None) -> None:
        self._registry = registry = CollectorRegistry()
        self.build, self.versions = build, asdict(build) if build else {}
        Info("dsa_edge_build", "The software's version and the bundle's id", registry=registry).info(self.versions)
        ProcessCollector(registry=registry)
        self._requests = Counter("dsa_edge_requests", "POST requests, by status", ["status"], registry=registry)
        self._tokens = Counter("dsa_edge_tokens", "Of prompts and of completions", ["kind"], registry=registry)
        self._cached = Counter("dsa_edge_cached_tokens", "Those of the prompts' that were cached", registry=registry)
        self._joules = Counter("dsa_edge_joules", "The whole board's, while it answered", registry=registry)
        self._first_token = Histogram(
            "dsa_edge_time_to_first_token_seconds", "The queue included", buckets=_SECONDS, registry=registry
        )
        self._waits = Histogram(
            "dsa_edge_queue_seconds", "Until a request began", ["priority"], buckets=_SECONDS, registry=registry
        )
        self._batches = Histogram(
            "dsa_edge_batch_size", "Answers in a decode step", buckets=range(1, MAX_PARALLEL + 1), registry=registry
        )
        self._preemptions = Counter("dsa_edge_preemptions", "For more urgent requests", registry=registry)
        self._hits = Gauge("dsa_edge_cache_hit_rate", "Cached share of all prompt tokens", registry=registry)
        self._hits.set(float("nan"))
        self._prompt_tokens, self._cached_tokens, self._priorities = 0, 0, set[int]()
        self._gauges = {key: Gauge(f"dsa_edge_{name}", text, registry=registry) for key, (name, text) in _LIVE.items()}
        for key, (name, text) in _OF_AN_ANSWER.items():
            self._gauges[key] = Gauge(f"dsa_edge_{name}", text, registry=registry)
        self._set(dict.fromkeys(self._gauges))
        self._rules = Counter("dsa_edge_rule_requests", "By the rule that decided", ["rule"], registry=registry)
        self._drift = {
            k: Gauge(f"dsa_edge_drift_{k}", text, ["profile"], registry=registry) for k, text in _DRIFT.items()
        }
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

    def observe(self, job: Request) -> None:
        usage = job.usage
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("completion").inc(len(usage.tokens))
        self._cached.inc(usage.cached_tokens)
        self._prompt_tokens += usage.prompt_tokens
        self._cached_tokens += usage.cached_tokens
        self._hits.set(self._cached_tokens / max(self._prompt_tokens, 1))
        self._preemptions.inc(usage.preemptions)
        self._waits_of(job.priority).observe(job.waited_s)
        self._joules.inc(usage.joules or 0)
        if rule := job.selection.rule:
            self._rules.labels(rule).inc()
        if usage.first_token_s:
            self._first_token.observe(job.waited_s + usage.first_token_s)
        if usage.rates:
            self._set({key: getattr(usage, key) for key in _OF_AN_ANSWER})

    def text(self, readings: Readings, selector: SparsitySelector) -> bytes:
        for rule in selector.rules:
            self._rules.labels(rule.name)
            self._waits_of(rule.priority or 0)
        for key, gauge in self._drift.items():
            gauge.clear()  # of profiles that are gone
            for profile, drift in selector.drifts.items():
                gauge.labels(profile).set({**drift.figures, "active": drift.drifting}.get(key, float("nan")))
        self._set({key: readings[key] for key in _LIVE})
        return generate_latest(self._registry)

    def _waits_of(self, priority: int) -> Histogram:
        if len(self._priorities) < _MOST_PRIORITIES:
            self._priorities.add(priority)
        return self._waits.labels(priority if priority in self._priorities else "other")

    def _set(self, values: Readings) -> None:
        """Missing is not zero."""
        for key, value in values.items():
            self._gauges[key].set(float("nan") if value is None else value)
