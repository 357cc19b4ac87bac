"""Prometheus metrics, under vLLM's names with another prefix. No label comes from a request."""

import functools
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from halfweight import AsyncLLM, Delta
from halfweight.server.sharing import Admission

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "halfweight:"
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics:
    """A Prometheus collector. The engine's figures are read at each scrape."""

    def __init__(self, llm: AsyncLLM, admission: Admission, labels: Mapping[str, str]) -> None:
        self._llm, self._admission, self._labels = llm, admission, labels
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(_PREFIX + name, text, labels, registry=registry, buckets=_SECONDS).labels(**labels)

        def counter(name: str, text: str, *more_labels: str) -> Counter:
            return Counter(_PREFIX + name, text, [*labels, *more_labels], registry=registry)

        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to a first token.")
        self.inter_token = histogram("inter_token_latency_seconds", "Between the tokens of a completion.")
        self.end_to_end = histogram("e2e_request_latency_seconds", "From a request's arrival to a completion's end.")
        self._finished = counter("request_success", "Completions that ended.", "finished_reason")
        self._responses = counter("http_requests", "Responses begun.", "route", "status")
        # The library takes longer to find a counter by its labels than to count.
        self._counter = functools.cache(lambda family, *values: family.labels(*labels.values(), *values))

    def count_finished(self, reason: str, count: int = 1) -> None:
        self._counter(self._finished, reason).inc(count)

    def count_response(self, route: str, status: int) -> None:
        self._counter(self._responses, route, status).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now = self._llm.metrics()
        gauges = [
            ("num_requests_running", "Completions in the engine's batch.", now.running),
            ("num_requests_waiting", "Completions that wait for it.", now.waiting + self._admission.waiting),
            ("kv_cache_usage_perc", "The share of KV pages in use, 0 to 1.", now.used_pages / max(now.total_pages, 1)),
            ("kv_cache_pages", "All KV pages.", now.total_pages),
            ("kv_cache_cached_pages", "Free pages that still hold a prefix.", now.cached_pages),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens.", now.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens that were found in the prefix cache.", now.cached_prompt_tokens),
            ("generation_tokens", "Output tokens.", now.generated_tokens),
            ("num_preemptions", "Times that a completion gave up its pages.", now.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens that speculative decoding guessed.", now.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "The guesses that were right.", now.accepted_tokens),
        ]
        for family, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, text, value in rows:
                metric = family(_PREFIX + name, text, labels=list(self._labels))
                metric.add_metric(list(self._labels.values()), value)
                yield metric


class Stopwatch:
    """Times the completions of one request."""

    def __init__(self, metrics: Metrics, arrival: float, choices: int) -> None:
        self._metrics, self._arrival, self._unfinished = metrics, arrival, choices
        self._latest: dict[tuple[int, int], float] = {}

    def note(self, delta: Delta) -> None:
        metrics, now, key = self._metrics, time.monotonic(), (delta.prompt_index, delta.index)
        if count := len(delta.token_ids):
            if key not in self._latest:
                metrics.first_token.observe(now - self._arrival)
                count -= 1  # Further tokens in the first delta count as having no delay.
            for _ in range(count):
                metrics.inter_token.observe((now - self._latest.get(key, now)) / count)
            self._latest[key] = now
        if delta.finish_reason:
            self._unfinished -= 1
            metrics.end_to_end.observe(now - self._arrival)
            metrics.count_finished(delta.finish_reason)

    def stop(self) -> None:
        if self._unfinished:
            self._metrics.count_finished("abort", self._unfinished)
