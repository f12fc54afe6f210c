"""Prometheus metrics: our own, and beside them those that vLLM's dashboards and routers read."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from minimoe.engine.outputs import Output, Stats
from minimoe.jobs.choice import Choice

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 5)]  # 1 ms to 500 s
_TOKENS = [float(step * 10**power) for power in range(6) for step in (1, 2, 5)]
_PAGE_TOKENS = 16  # `kernels.PAGE_SIZE`, which would import torch
# For each of our series, vLLM's names. Two names are its present one and the one that older routers read.
_VLLM_NAMES = {
    "sequences_running": ["num_requests_running"],
    "sequences_waiting": ["num_requests_waiting"],
    "cache_usage_ratio": ["kv_cache_usage_perc", "gpu_cache_usage_perc"],
    "cache_hit_ratio": ["gpu_prefix_cache_hit_rate"],
    "prompt_tokens": ["prompt_tokens", "prefix_cache_queries"],
    "cached_tokens": ["prefix_cache_hits", "prompt_tokens_cached"],
    "generated_tokens": ["generation_tokens"],
    "preemptions": ["num_preemptions"],
    "time_to_first_token_seconds": ["time_to_first_token_seconds"],
    "time_between_tokens_seconds": ["inter_token_latency_seconds", "time_per_output_token_seconds"],
}
_PER_SEQUENCE = {  # these have only vLLM's names
    "e2e_request_latency_seconds": "From a request's arrival to a sequence's end",
    "request_queue_time_seconds": "From reaching the engine to the first step",
    "request_inference_time_seconds": "From the first step to the end",
    "request_prefill_time_seconds": "From the first step to the first token",
    "request_decode_time_seconds": "From the first token to the end",
    "request_time_per_output_token_seconds": "A sequence's mean time between tokens",
    "request_prompt_tokens": "A sequence's prompt tokens",
    "request_generation_tokens": "A sequence's generated tokens",
    "request_max_num_generation_tokens": "The same, since each choice counts by itself",
}


class Histogram:
    """Cheap enough to observe every token: the library's own takes locks."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, name: str, meaning: str, labels: dict[str, str]) -> Metric:
        family = HistogramMetricFamily(name, meaning, labels=list(labels))
        buckets = list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))
        family.add_metric(list(labels.values()), buckets, self._sum)
        return family


class Timing:
    """When things happened to one request's choices. It is made as they go to the engine."""

    def __init__(self, arrived: float, choices: int) -> None:
        self.arrived = arrived
        self.submitted = time.monotonic()
        self.latest = [arrived] * choices  # of each one's tokens
        self.starts: dict[int, tuple[float, float]] = {}  # each one's first step and first token


class Metrics(Collector):
    def __init__(self) -> None:
        self.model_name = ""
        self.stats = Stats()
        self.finished: Counter[str] = Counter()
        self.responses: Counter[tuple[str, str, int]] = Counter()  # by method, route and status
        self._first_token = Histogram(_SECONDS)
        self._between_tokens = Histogram(_SECONDS)
        self._sequences = {
            name: Histogram(_SECONDS if "seconds" in name else _TOKENS) for name in _PER_SEQUENCE
        }
        self._reported = time.monotonic(), self.stats
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def token(self, timing: Timing, choice: Choice, output: Output, now: float) -> None:
        """Time an output, before the choice takes it."""
        if choice.started:
            self._between_tokens.observe(now - timing.latest[choice.index])
        else:
            self._first_token.observe(now - timing.arrived)
            timing.starts[choice.index] = timing.submitted + output.queue_seconds, now
        timing.latest[choice.index] = now

    def finish(self, timing: Timing, choice: Choice, now: float) -> None:
        began, first = timing.starts[choice.index]
        self.finished[choice.finish_reason or "abort"] += 1
        values = {
            "e2e_request_latency_seconds": now - timing.arrived,
            "request_queue_time_seconds": began - timing.submitted,
            "request_inference_time_seconds": now - began,
            "request_prefill_time_seconds": first - began,
            "request_decode_time_seconds": now - first,
            "request_prompt_tokens": len(choice.prompt.ids),
            "request_generation_tokens": choice.generated,
            "request_max_num_generation_tokens": choice.generated,
        }
        if choice.generated > 1:
            values["request_time_per_output_token_seconds"] = (now - first) / (choice.generated - 1)
        for name, value in values.items():
            self._sequences[name].observe(value)

    def throughput(self) -> str | None:
        """A line about the time since the last call, unless it was idle."""
        then, before = self._reported
        now, stats = self._reported = time.monotonic(), self.stats
        prompt = (stats.prompt_tokens - before.prompt_tokens) / (now - then)
        generated = (stats.generated_tokens - before.generated_tokens) / (now - then)
        if not (prompt or generated or stats.running or stats.waiting):
            return None
        return (
            f"Throughput: {prompt:,.1f} prompt and {generated:,.1f} generated tokens/s; "
            f"{stats.running} running, {stats.waiting} waiting; "
            f"cache {stats.pages_used / (stats.pages_total or 1):.0%} full"
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        vllm = {"model_name": self.model_name, "engine": "0"}
        for name, meaning, kind, value in self._series():
            yield _family(f"minimoe_{name}", meaning, kind, {}, value)
            for other in _VLLM_NAMES.get(name, ()):
                yield _family(f"vllm:{other}", meaning, kind, vllm, value)
        for name, histogram in self._sequences.items():
            yield histogram.family(f"vllm:{name}", _PER_SEQUENCE[name], vllm)
        sizes = {"block_size": str(_PAGE_TOKENS), "num_gpu_blocks": str(self.stats.pages_total)}
        yield _family("vllm:cache_config_info", "The cache's size", GaugeMetricFamily, vllm | sizes, 1)
        yield from self._endings(vllm)

    def _series(self) -> Iterator[tuple[str, str, type, float | Histogram]]:
        stats = self.stats
        gauge, counter, histogram = GaugeMetricFamily, CounterMetricFamily, HistogramMetricFamily
        yield "sequences_running", "Sequences that hold a slot", gauge, stats.running
        yield "sequences_waiting", "Sequences in the queue", gauge, stats.waiting
        yield "cache_pages_used", "Cache pages that sequences hold", gauge, stats.pages_used
        yield (
            "cache_usage_ratio",
            "The share of pages held",
            gauge,
            stats.pages_used / (stats.pages_total or 1),
        )
        yield (
            "cache_hit_ratio",
            "Cached over prompt tokens",
            gauge,
            stats.cached_tokens / (stats.prompt_tokens or 1),
        )
        yield "prompt_tokens", "Prompt tokens taken", counter, stats.prompt_tokens
        yield "cached_tokens", "Prompt tokens found in the prefix cache", counter, stats.cached_tokens
        yield "generated_tokens", "Tokens generated", counter, stats.generated_tokens
        yield "preemptions", "Times that a sequence gave up its pages", counter, stats.preemptions
        needed = stats.expert_hits + stats.expert_misses
        yield "expert_hits", "Host experts that a step found on the GPU", counter, stats.expert_hits
        yield "expert_misses", "Host experts that a step fetched", counter, stats.expert_misses
        yield "expert_hit_ratio", "Hits over host experts needed", gauge, stats.expert_hits / (needed or 1)
        yield (
            "time_to_first_token_seconds",
            "From a request's arrival to its first token",
            histogram,
            self._first_token,
        )
        yield (
            "time_between_tokens_seconds",
            "From one token of a sequence to its next",
            histogram,
            self._between_tokens,
        )

    def _endings(self, vllm: dict[str, str]) -> Iterator[Metric]:
        own = CounterMetricFamily("minimoe_sequences_finished", "Sequences ended", labels=["reason"])
        for reason, count in self.finished.items():
            own.add_metric([reason], count)
        success = CounterMetricFamily(
            "vllm:request_success", "Sequences ended", labels=[*vllm, "finished_reason"]
        )
        for reason in "stop", "length", "abort", "error":
            count = self.finished[reason] + (self.finished["tool_calls"] if reason == "stop" else 0)
            success.add_metric([*vllm.values(), reason], count)
        http = CounterMetricFamily(
            "http_requests", "Requests answered", labels=["method", "handler", "status", "code"]
        )
        for (method, route, code), count in self.responses.items():
            http.add_metric([method, route, f"{code // 100}xx", str(code)], count)
        yield from (own, success, http)


def _family(name: str, meaning: str, kind: type, labels: dict[str, str], value: float | Histogram) -> Metric:
    if isinstance(value, Histogram):
        return value.family(name, meaning, labels)
    family = kind(name, meaning, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
