"""Time the host's share of a step: the scheduler and the making of inputs, with no model and no GPU.

python benchmarks/host_step.py

The cache is paged as gpt-oss's is. Launches, and the work of `LLM` or the server, come on top.
The times are this thread's CPU time, so other programs on its core count for little.
"""

import gc
import json
import random
import time
from collections.abc import Callable

import torch

from minimoe.engine.device.inputs import Inputs
from minimoe.engine.device.layout import CacheLayout
from minimoe.engine.device.sizes import StepSizes
from minimoe.engine.limits import Limits
from minimoe.engine.params import SamplingParams
from minimoe.engine.scheduling.cache import Cache
from minimoe.engine.scheduling.cache.paging import Paging
from minimoe.engine.scheduling.loop import Loop
from minimoe.engine.scheduling.request import RequestFactory
from minimoe.engine.scheduling.scheduler import Scheduler
from minimoe.engine.scheduling.step import Edits, Result, Step
from minimoe.kernels.types import PAGE_SIZE
from minimoe.models.batch import CacheSpec

LIMITS = Limits(200_000, 32_768)
SIZES = StepSizes(1792, 16384)
CPU = torch.device("cpu")
LAYOUT = CacheLayout([CacheSpec((PAGE_SIZE,), window) for window in (128, None)], torch.bfloat16, CPU)


class NoModel:
    def __init__(self) -> None:
        self.inputs = Inputs(SIZES, LAYOUT, LIMITS.max_model_len, CPU)
        self.sent = 0.0

    def forward(self, step: Step) -> None:
        self.inputs.send(
            step, SIZES.of(sum(step.counts), len(step.counts)), SIZES.pad(step.sampled, SIZES.rows)
        )
        self.sent = time.thread_time()

    def sample(self, step: Step, edits: Edits | None) -> Callable[[], Result]:
        return lambda: Result(self.inputs.last_tokens.numpy()[step.slots[: step.sampled]].tolist(), {}, [])


def main() -> None:
    cache = Cache(Paging(LAYOUT.tables, SIZES.budget), 150_000)
    factory = RequestFactory(LIMITS)
    scheduler, runner = Scheduler(cache, SIZES.slots, 2048, LIMITS.vocab_size), NoModel()
    loop = Loop(scheduler, runner, overlap=True)

    def run(requests: int, prompt: int, new: int) -> tuple[float, float]:
        """Microseconds until the first step is sent, and for each later turn."""
        prompts = [random.choices(range(LIMITS.vocab_size), k=prompt) for _ in range(requests)]
        params, turns = SamplingParams(max_tokens=new), 0
        start = time.thread_time()
        for number, ids in enumerate(prompts):
            scheduler.add(factory.make(number, ids, params))
        loop.turn()
        first, second = runner.sent, time.thread_time()
        while scheduler.busy:
            loop.turn()
            turns += 1
        return 1e6 * (first - start), 1e6 * (time.thread_time() - second) / turns

    gc.disable()  # as it is while `LLM` steps
    for rows in (1, 64, 1792):
        print(json.dumps({f"decode_{rows}_us": round(min(run(rows, 8, 128)[1] for _ in range(5)))}))
    for tokens in (128, 1024, 16384):
        print(json.dumps({f"prefill_{tokens}_us": round(min(run(1, tokens, 1)[0] for _ in range(20)))}))


if __name__ == "__main__":
    main()
