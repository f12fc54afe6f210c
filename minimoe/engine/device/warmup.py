"""Start-up runs, which leave nothing to compile, load or capture once requests are taken."""

from array import array
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from minimoe.engine.device.graphs import capture
from minimoe.engine.device.runner import Runner
from minimoe.engine.device.sampler import SLICE, SLICE_SIZES
from minimoe.engine.device.shapes import Shape
from minimoe.engine.scheduling.step import Edits, Score, Step

# One token on page 0. A step's kernels and memory depend only on the shape that it is padded to.
_STEP = Step([0], [1], [1], array("I", [0]), sampled=1, page_runs=[(0, 0, 0, 1)], pages=[0])


def rehearse(runner: Runner) -> None:
    """Call every kernel that any step can, for `jit.collecting` to note."""
    for shape in (*runner.shapes.eager(), *runner.shapes.graphed()):
        hidden = _run_model(runner, shape)
    for rows in runner.shapes.rows:
        runner.sampler.sample(rows, _edits(runner, rows, top=0))
    for count in SLICE_SIZES:
        runner.sampler.score(hidden.new_empty(count, hidden.shape[1]), Score(0, [0] * count, 1))


def run_largest_graph_step(runner: Runner) -> None:
    """Run, without a graph, what takes the most memory of all that is captured."""
    _run_model(runner, runner.shapes.graphed()[0])
    runner.sampler.sample(runner.shapes.slots)


def run_largest_step(runner: Runner, max_logprobs: int) -> None:
    """Run what takes the most memory of all: the whole budget, every slot, every kind of logprobs."""
    slots, budget = runner.shapes.slots, runner.shapes.budget
    hidden = _run_model(runner, Shape(budget, True))
    runner.sampler.score(hidden, Score(0, [0] * min(budget, SLICE), max_logprobs))
    del hidden
    runner.sampler.sample(slots, _edits(runner, slots, max_logprobs))


def capture_graphs(runner: Runner) -> None:
    """Capture every graph, on the cache that the runner will keep, and replay it once to load it."""
    shapes, row_counts = runner.shapes.graphed(), runner.shapes.rows[::-1]
    functions: dict[Hashable, Callable[[], object]] = {
        n: partial(runner.sampler.sample, n) for n in row_counts
    }
    functions |= {shape: partial(runner.run_model, shape) for shape in shapes}
    runner.graphs = capture(functions)
    for shape in shapes:
        runner.inputs.send(_STEP, shape, 1)
        runner.graphs[shape].replay()
    for rows in row_counts:
        runner.inputs.send(_STEP, shapes[-1], rows)
        runner.graphs[rows].replay()
    torch.cuda.synchronize()


def _run_model(runner: Runner, shape: Shape) -> Tensor:
    runner.inputs.send(_STEP, shape, runner.shapes.slots)
    return runner.run_model(shape)


def _edits(runner: Runner, count: int, top: int) -> Edits:
    """Edits that change nothing, on every row of the first slice."""
    rows = np.arange(min(count, SLICE), dtype=np.int32)
    ones = np.ones(len(rows), np.float32)
    masks = np.full((len(rows), -(-runner.model.vocab_size // 32)), -1, np.int32)
    return Edits(rows, np.zeros_like(rows), ones, 0 * ones, rows, masks, rows, top)
