"""GET /metrics, for Prometheus."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from inflight.engine.async_engine import AsyncEngine
from inflight.engine.frontend.choice import Choice
from inflight.engine.outputs import Output
from inflight.scheduler.request import WaitCause
from inflight.scheduler.stats import Stats

SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 3, 5, 7.5)]
COUNTS = [0, *(2**power for power in range(17))]
STEPS_COUNTED_TOGETHER = 64  # a step leaves the processor's caches cold, so counting each by itself costs more
# Fields of Stats.
GAUGES = {
    "blocks": ("kv_cache_blocks", "Blocks in the KV cache."),
    "blocks_used": ("kv_cache_blocks_used", "Blocks that sequences hold."),
    "blocks_cached": ("kv_cache_blocks_cached", "Free blocks that keep a prefix."),
}
COUNTERS = {
    "steps": ("steps", "Steps run."),
    "prompt_tokens": ("prefix_cache_queried_tokens", "Prompt tokens of the sequences that have started."),
    "cached_tokens": ("prefix_cache_hit_tokens", "Those of them that the prefix cache held."),
    "pauses": ("pauses", "Times that a sequence lost its blocks."),
    "draft_tokens": ("draft_tokens", "Tokens guessed by speculation."),
    "accepted_draft_tokens": ("accepted_draft_tokens", "Those of them that were right."),
}


class Metrics:
    media_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, engine: AsyncEngine, model: str) -> None:
        self._engine, self._model = engine, model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._ttft = self._histogram("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self._tpot = self._histogram("time_per_output_token_seconds", "A sequence's mean gap between tokens.", SECONDS)
        self._latency = self._histogram("request_latency_seconds", "From arrival to the last token.", SECONDS)
        self._queue = self._histogram("queue_time_seconds", "A sequence's time spent waiting.", SECONDS)
        self._step = self._histogram("step_seconds", "A step's duration.", SECONDS)
        self._batch = self._histogram("batch_size", "Sequences in a step.", COUNTS)
        tokens = self._histogram("step_tokens", "Tokens in a step.", COUNTS, ["phase"])
        self._context, self._generation = tokens.labels("context"), tokens.labels("generation")
        self._finished = Counter("inflight_sequences", "Sequences answered.", ["reason"], registry=self._registry)
        self._output = Counter("inflight_output_tokens", "Their tokens.", registry=self._registry)
        self._responses = Counter("inflight_http_responses", "Responses begun.", ["status"], registry=self._registry)
        # For the dashboard: each answer's end, TTFT, TPOT and waits.
        self.recent: deque[tuple[float, float, float | None, Mapping[WaitCause, float]]] = deque(maxlen=256)
        self.refused = 0  # requests that found the queue full
        self._uncounted: list[Stats] = []
        engine.watchers.append(self._stepped)

    def text(self) -> bytes:
        self._count_steps()
        return generate_latest(self._registry)

    def responded(self, status: int) -> None:
        self._responses.labels(status).inc()
        self.refused += status == 429

    def finished(self, arrival: float, choice: Choice, last: Output) -> None:
        assert choice.first_token_time and last.timings
        now, ttft = time.monotonic(), choice.first_token_time - arrival
        tpot = (now - choice.first_token_time) / (choice.tokens_taken - 1) if choice.tokens_taken > 1 else None
        self.recent.append((now, ttft, tpot, last.timings.waited_for))
        self._ttft.observe(ttft)
        self._latency.observe(now - arrival)
        self._queue.observe(last.timings.queue_ms / 1000)
        if tpot is not None:
            self._tpot.observe(tpot)
        self._finished.labels(last.finish_reason).inc()
        self._output.inc(choice.tokens_taken)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        used = stats.blocks_used / max(stats.blocks, 1)
        # Kubernetes inference gateways route on these three, under vLLM's names.
        for name, text, value in (
            ("num_requests_running", "Sequences running.", stats.running),
            ("num_requests_waiting", "Sequences waiting.", stats.waiting),
            ("kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", used),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name"])
            gauge.add_metric([self._model], value)
            yield gauge
        for family, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            yield from (family(f"inflight_{name}", text, getattr(stats, key)) for key, (name, text) in table.items())
        waited = CounterMetricFamily("inflight_waited_seconds", "Time that ended sequences waited.", labels=["cause"])
        for cause in get_args(WaitCause):
            waited.add_metric([cause], stats.waited_ms.get(cause, 0) / 1000)
        yield waited

    def _histogram(self, name: str, text: str, buckets: Sequence[float], labels: Sequence[str] = ()) -> Histogram:
        bounds = [round(bound, 4) for bound in buckets]
        return Histogram(f"inflight_{name}", text, labels, buckets=bounds, registry=self._registry)

    def _stepped(self, stats: Stats) -> None:
        self._uncounted.append(stats)
        if len(self._uncounted) >= STEPS_COUNTED_TOGETHER:
            self._count_steps()

    def _count_steps(self) -> None:
        for stats in self._uncounted:
            self._step.observe(stats.step_seconds)
            self._batch.observe(stats.step_sequences)
            self._context.observe(stats.step_context_tokens)
            self._generation.observe(stats.step_generation_tokens)
        self._uncounted.clear()
