"""Prometheus metrics: our own, and beside them those that vLLM's dashboards and routers read."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import Metric, ProcessCollector
from prometheus_client.registry import Collector

from minimoe.engine.outputs import Output, Stats
from minimoe.jobs.choice import Choice

Labels = dict[str, str]

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 5)]  # 1 ms to 500 s
_TOKENS = [float(step * 10**power) for power in range(6) for step in (1, 2, 5)]
_PAGE_TOKENS = 16  # `kernels.PAGE_SIZE`, which would import torch
_VLLM_ENDINGS = ("stop", "length", "abort", "error")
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

    def add_to(self, family: Metric, labels: Labels) -> None:
        for bound, count in zip([*self._bounds, "+Inf"], accumulate(self._counts), strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": str(bound)}, count)
        family.add_sample(f"{family.name}_count", labels, sum(self._counts))
        family.add_sample(f"{family.name}_sum", labels, self._sum)


class Timing:
    """When things happened to one request's choices. It is made as they go to the engine."""

    def __init__(self, arrived: float, choices: int) -> None:
        self.arrived = arrived
        self.submitted = time.monotonic()
        self.latest = [arrived] * choices  # of each one's tokens
        self.starts: dict[int, tuple[float, float]] = {}  # each one's first step and first token


class Metrics(Collector):
    def __init__(self, model_name: str) -> None:
        self._vllm_labels = {"model_name": model_name, "engine": "0"}
        self.stats = Stats()
        self.finished: Counter[str] = Counter()
        self.responses: Counter[tuple[str, str, int]] = Counter()  # by method, route and status
        self._first_token = Histogram(_SECONDS)
        self._between_tokens = Histogram(_SECONDS)
        self._sequences = {
            name: Histogram(_SECONDS if "seconds" in name else _TOKENS) for name in _PER_SEQUENCE
        }
        self._reported = time.monotonic(), self.stats
        self._process = ProcessCollector(registry=None)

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

    def collect(self) -> Iterator[Metric]:
        vllm = self._vllm_labels
        for name, meaning, value, *vllm_names in self._series():
            yield _family(f"minimoe_{name}", meaning, [({}, value)])
            yield from (_family(f"vllm:{other}", meaning, [(vllm, value)]) for other in vllm_names)
        for name, histogram in self._sequences.items():
            yield _family(f"vllm:{name}", _PER_SEQUENCE[name], [(vllm, histogram)])
        sizes = {"block_size": str(_PAGE_TOKENS), "num_gpu_blocks": str(self.stats.pages_total)}
        yield _family("vllm:cache_config_info", "The cache's size", [(vllm | sizes, 1)])

        ended = [({"reason": reason}, count) for reason, count in self.finished.items()]
        yield _family("minimoe_sequences_finished_total", "Sequences ended", ended)
        counts = self.finished + Counter(stop=self.finished["tool_calls"])
        ended = [(vllm | {"finished_reason": each}, counts[each]) for each in _VLLM_ENDINGS]
        yield _family("vllm:request_success_total", "Sequences ended", ended)
        answered = [
            ({"method": method, "handler": route, "status": f"{code // 100}xx", "code": str(code)}, count)
            for (method, route, code), count in self.responses.items()
        ]
        yield _family("http_requests_total", "Requests answered", answered)
        yield from self._process.collect()

    def _series(self) -> Iterator[tuple[Any, ...]]:
        """Our name, the meaning, the value, and vLLM's names: its present one, and any that routers read."""
        stats = self.stats
        usage = stats.pages_used / (stats.pages_total or 1)
        prompt = stats.prompt_tokens
        cached = stats.cached_tokens
        yield "sequences_running", "Sequences that hold a slot", stats.running, "num_requests_running"
        yield "sequences_waiting", "Sequences in the queue", stats.waiting, "num_requests_waiting"
        yield "cache_pages_used", "Cache pages that sequences hold", stats.pages_used
        yield "cache_usage_ratio", "Pages held, of all", usage, "kv_cache_usage_perc", "gpu_cache_usage_perc"
        yield "cache_hit_ratio", "Cached over prompt", cached / (prompt or 1), "gpu_prefix_cache_hit_rate"
        queries = "prompt_tokens_total", "prefix_cache_queries_total"
        yield "prompt_tokens_total", "Prompt tokens taken", prompt, *queries
        hits = "prefix_cache_hits_total", "prompt_tokens_cached_total"
        yield "cached_tokens_total", "Prompt tokens found in the prefix cache", cached, *hits
        yield "generated_tokens_total", "Tokens generated", stats.generated_tokens, "generation_tokens_total"
        yield "preemptions_total", "Sequences that gave up pages", stats.preemptions, "num_preemptions_total"
        first = "time_to_first_token_seconds"
        yield first, "From a request's arrival to its first token", self._first_token, first
        between = "inter_token_latency_seconds", "time_per_output_token_seconds"
        yield "time_between_tokens_seconds", "From one token to the next", self._between_tokens, *between
        drafted = "spec_decode_num_draft_tokens_total"
        yield drafted, "Drafts that steps verified", stats.draft_tokens, drafted
        accepted = "spec_decode_num_accepted_tokens_total"
        yield accepted, "Drafts that became tokens", stats.accepted_tokens, accepted
        needed = stats.expert_hits + stats.expert_misses
        yield "expert_hits_total", "Host experts that a step found on the GPU", stats.expert_hits
        yield "expert_misses_total", "Host experts that a step fetched", stats.expert_misses
        yield "expert_hit_ratio", "Hits over host experts needed", stats.expert_hits / (needed or 1)


def _family(name: str, meaning: str, samples: Iterable[tuple[Labels, float | Histogram]]) -> Metric:
    """A name that ends in `_total` is a counter's."""
    family = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
    for labels, value in samples:
        if isinstance(value, Histogram):
            family.type = "histogram"
            value.add_to(family, labels)
        else:
            family.add_sample(name, labels, value)
    return family
