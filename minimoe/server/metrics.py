"""Prometheus metrics."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from minimoe.engine.outputs import Stats

_BUCKETS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 5)]  # 1 ms to 500 s


class Durations:
    """A histogram cheap enough to observe every token: the library's own takes locks."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS, seconds)] += 1
        self._sum += seconds

    def family(self) -> Metric:
        buckets = list(zip([*map(str, _BUCKETS), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"minimoe_{self._name}_seconds", self._meaning, buckets, self._sum)


class Metrics(Collector):
    def __init__(self) -> None:
        self.stats = Stats()
        self.finished: Counter[str] = Counter()
        self.first_token = Durations("time_to_first_token", "From a request's arrival to its first token")
        self.between_tokens = Durations("time_between_tokens", "From one token of a sequence to its next")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        for name, meaning, value in (
            ("sequences_running", "Sequences that hold a slot", stats.running),
            ("sequences_waiting", "Sequences in the queue", stats.waiting),
            ("cache_pages_used", "Cache pages that sequences hold", stats.pages_used),
            ("cache_usage_ratio", "Their share of all pages", stats.pages_used / (stats.pages_total or 1)),
            (
                "cache_hit_ratio",
                "Cached over prompt tokens",
                stats.cached_tokens / (stats.prompt_tokens or 1),
            ),
        ):
            yield GaugeMetricFamily(f"minimoe_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens taken", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the prefix cache", stats.cached_tokens),
            ("generated_tokens", "Tokens generated", stats.generated_tokens),
            ("preemptions", "Times that a sequence gave up its pages", stats.preemptions),
        ):
            yield CounterMetricFamily(f"minimoe_{name}", meaning, value)
        finished = CounterMetricFamily("minimoe_sequences_finished", "Sequences ended", labels=["reason"])
        for reason, count in self.finished.items():
            finished.add_metric([reason], count)
        yield from (finished, self.first_token.family(), self.between_tokens.family())
