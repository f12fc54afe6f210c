"""Times calls as the engine makes them: back to back in a CUDA graph, on data that is not in the L2 cache."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

LEAST_CALLS = 6  # in a graph, so that its own launch counts for little
REPLAYS = 7


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _ballast() -> torch.Tensor:
    return torch.ones(2 * torch.cuda.get_device_properties().L2_cache_size, device="cuda")


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """The median microseconds a call. The calls do the same work, each on inputs of its own."""
    calls = [*calls] * -(-LEAST_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    _stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_stream()):
        calls[0]()  # loads kernels and makes workspaces
        torch.cuda.synchronize()
        graph.capture_begin()
        outputs = [call() for call in calls]  # kept, so that each call writes to memory of its own
        graph.capture_end()
    graph.replay()

    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    for start, end in events:
        _ballast().sum()  # empties the L2 cache, and keeps the card busy while the host launches the graph
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3 / len(outputs)
