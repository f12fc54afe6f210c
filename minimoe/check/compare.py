"""Runs each operator's twin beside it, and keeps the score."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import Tensor

from minimoe.kernels import reference
from minimoe.kernels.reference.deltanet import unpack_state
from minimoe.kernels.types import DeltaNet, DeltaPlan, RowOrder

# Rounding to bf16 leaves a relative error of about 0.002, and attention's and FP8's sums add as much again.
_ROUNDING = torch.finfo(torch.bfloat16).eps
_WHOLE_ERROR = 0.01  # of a whole output
_WORST_ERROR = 0.05  # of one value beyond its own rounding, as a share of its row's root mean square
# A near tie between experts or tokens may fall either way. Choices are wrong only past both of these.
_TIES = 2
_TIE_SHARE = 0.05


@dataclass
class Score:
    calls: int = 0
    worst_allowed: float = _WORST_ERROR
    whole: float = 0.0  # the largest errors seen
    worst: float = 0.0
    choices: Counter[int] = field(default_factory=Counter)  # by the rows of the call
    other_choices: Counter[int] = field(default_factory=Counter)
    fault: str | None = None  # the first

    def fail(self, fault: str) -> None:
        self.fault = self.fault or fault

    def values(self, got: Tensor, want: Tensor) -> None:
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not got.is_floating_point():
            if got.dtype != want.dtype or not torch.equal(got, want):
                self.fail(f"an output of {list(want.shape)} differs")
        elif got.numel():
            rounding = max(_ROUNDING, torch.finfo(want.dtype).eps)
            got, want = (torch.atleast_2d(x).flatten(1).float() for x in (got, want))
            same = (got == want) | (got.isnan() & want.isnan())  # a NaN that came in is not this one's fault
            error = (got - want).abs().nan_to_num(torch.inf).masked_fill(same, 0)
            size = want.nan_to_num(0, 0, 0).abs()
            row_size = size.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
            whole = float((error / row_size).square().mean().sqrt())
            worst = float(((error - rounding * size) / row_size).max())
            self.whole = max(self.whole, whole)
            self.worst = max(self.worst, worst)
            if not (whole <= _WHOLE_ERROR and worst <= self.worst_allowed):
                self.fail(f"an output of {list(want.shape)} is off by {whole:.2g}, and at worst {worst:.2g}")

    def chosen(self, got: Tensor, want: Tensor) -> Tensor:
        """Count the rows that chose otherwise, and return which chose alike."""
        rows = len(want)
        alike = (got == want).view(rows, -1).all(1)
        self.choices[rows] += rows
        self.other_choices[rows] += rows - int(alike.sum())
        if self.other_choices[rows] > max(_TIES, _TIE_SHARE * self.choices[rows]):
            self.fail(
                f"{self.other_choices[rows]} of {self.choices[rows]} choices differ, in steps of {rows}"
            )
        return alike

    def routing(self, weights: Tensor, order: RowOrder, want_weights: Tensor, want_order: RowOrder) -> None:
        """The order must be exactly that of the experts that were chosen, whichever those are."""
        experts, wanted = _experts(order), _experts(want_order)
        exact = reference.order_rows(experts, len(order.offsets) - 1)
        used = int(exact.offsets[-1])
        self.values(order.rows, exact.rows)
        self.values(order.source[:used], exact.source[:used])
        own, twin = experts.sort(), wanted.sort()
        alike = self.chosen(own.values, twin.values)
        self.values(weights.gather(1, own.indices)[alike], want_weights.gather(1, twin.indices)[alike])


def _experts(order: RowOrder) -> Tensor:
    return torch.bucketize(order.rows.contiguous(), order.offsets, out_int32=True, right=True) - 1


class Comparison:
    """A handler for `intercepting`. Until it has `started`, it only makes the twins of packed weights."""

    def __init__(self) -> None:
        self.started = False
        self.scores: dict[str, Score] = defaultdict(Score)
        self._twins: dict[int, tuple[Any, Any]] = {}  # by id: a record in the device's layout, and the twin's

    def __call__(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = operator.__name__
        given = inspect.signature(operator).bind(*args, **kwargs).arguments
        given.pop("prefetch", None)
        if not (self.started or name in ("pack_weights", "coarsen")):
            return operator(*args, **kwargs)
        before = {key: value.clone() for key, value in given.items() if isinstance(value, Tensor)}
        copies = {key: self._twins.get(id(value), (None, value))[1] for key, value in given.items()}
        copies |= {key: value.clone() for key, value in before.items()}
        got = operator(*args, **kwargs)
        want = getattr(reference, name)(**copies)
        if is_dataclass(got):  # what it holds is checked by the operator that uses it
            self._twins[id(got)] = got, want
            return got
        score = self.scores[name]
        score.calls += 1
        if name == "gated_delta":  # its norm magnifies a lone rounding, where a query is square to its key
            score.worst_allowed = math.inf
        _score_results(score, name, given, got, want)
        if name == "gated_delta":
            del before["states"]
            _score_states(score, given["states"], copies["states"], given["net"], copies["plan"])
        for key, old in before.items():  # whatever either wrote in place
            if not torch.equal(_bits(given[key]), _bits(copies[key])):
                written = (_bits(given[key]) != _bits(old)) | (_bits(copies[key]) != _bits(old))
                score.values(*(_bits(x)[written].view(old.dtype) for x in (given[key], copies[key])))
        return got

    @property
    def passed(self) -> bool:
        return not any(score.fault for score in self.scores.values())

    def report(self) -> Iterator[str]:
        yield f"{'Operator':<24}{'Calls':>6}{'Error':>9}{'Worst':>9}"
        for name, score in sorted(self.scores.items()):
            verdict = f"WRONG: {score.fault}" if score.fault else "ok"
            yield f"{name:<24}{score.calls:>6}{score.whole:>9.1e}{score.worst:>9.1e}  {verdict}"
        yield "Passed" if self.passed else "FAILED: please paste this report into a bug report"


def _score_results(score: Score, name: str, given: dict[str, Any], got: Any, want: Any) -> None:
    got, want = ([] if x is None else list(x) if isinstance(x, tuple) else [x] for x in (got, want))
    if name in ("sample", "sample_head"):
        score.chosen(got.pop(), want.pop())
    elif want and isinstance(want[-1], RowOrder):
        score.routing(*got[-2:], *want[-2:])
        del got[-2:], want[-2:]
    if name == "logprobs":  # one may be all but zero, where only an absolute error has meaning
        got, want = ([x - 1 if x.is_floating_point() else x for x in results] for results in (got, want))
        if (counts := given.get("counts")) is not None:  # what lies past a row's count is undefined
            past = torch.arange(given["n"], device=counts.device) >= counts[:, None]
            for result in *got, *want:
                result[past if result.dim() == 2 else counts < 0] = 0
    bounds = given["plan"].starts if "plan" in given else given.get("offsets")
    for own, twin in zip(got, want, strict=True):
        if bounds is not None and given.get("out") is None:  # other rows are undefined: zeros upset nothing
            for result in own, twin:
                result[: bounds[0]] = result[bounds[-1] :] = 0
        score.values(own, twin)


def _score_states(score: Score, got: Tensor, want: Tensor, net: DeltaNet, plan: DeltaPlan) -> None:
    """Of a state's history, only the rows that the next token needs are defined."""
    rows = zip(plan.starts.diff().tolist(), plan.lengths.tolist(), plan.targets.tolist(), strict=False)
    for tokens, length, target in rows:
        if tokens and target >= 0:
            matrix, history = unpack_state(got[target], net)
            twin_matrix, twin_history = unpack_state(want[target], net)
            taps = len(history)
            needed = [position % taps for position in range(max(length - taps + 1, 0), length)]
            score.values(matrix, twin_matrix)
            score.values(history[needed], twin_history[needed])


def _bits(x: Tensor) -> Tensor:
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
