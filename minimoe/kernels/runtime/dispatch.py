"""The one place where an operator's call goes either to its CUDA kernel or to the CPU.

An operator reads from the top: the checks that hold on any device, `divert_cpu`, and then the GPU's launch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from minimoe.kernels import cpu, reference

_P = ParamSpec("_P")
_R = TypeVar("_R")
_handler: ContextVar[Callable[..., Any] | None] = ContextVar("handler", default=None)


class _OnCpu(Exception):
    """The operator's checks have passed, and its tensors are on the CPU."""


def divert_cpu(x: Tensor) -> None:
    """Go on only if `x` is not on the CPU. Otherwise the operator's twin finishes the call."""
    if x.is_cpu:
        raise _OnCpu


def operator(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Pair an operator with its twin of the same name: a tuned one in `cpu`, or else the oracle itself."""
    name = function.__name__
    twin = getattr(cpu if name in cpu.__all__ else reference, name)

    @functools.wraps(function)
    def dispatch(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if handler := _handler.get():
            with intercepting(None):
                return handler(dispatch, *args, **kwargs)
        try:
            return function(*args, **kwargs)
        except _OnCpu:
            kwargs.pop("prefetch", None)
        return twin(*args, **kwargs)

    return dispatch


@contextlib.contextmanager
def intercepting(handler: Callable[..., Any] | None) -> Iterator[None]:
    """Turn each call of an operator into `handler(operator, *args, **kwargs)`, but for the handler's own."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
