"""`--rehearse`: finds without a GPU what would waste a run on one.

Each operator runs on meta tensors, which takes it through its checks and its choice of kernels,
and then as its oracle, which gives the test its result. The chosen kernels are compiled into the cache.
"""

import contextlib
import dataclasses
import functools

import torch

from minimoe import kernels
from minimoe.kernels import reference
from minimoe.kernels.runtime import jit
from minimoe.kernels.types import AttentionPlan, DeltaNet, DeltaPlan, Gating, PackedWeights, Router
from tests.kernels.meta_calls import OPERATORS


@contextlib.contextmanager
def rehearse(arch, monkeypatch):
    stand_ins = {}  # by id: a record made on the CPU, kept alive, and its meta counterpart

    def on_meta(value):
        if isinstance(value, torch.Tensor):
            size = value.untyped_storage().nbytes() // value.element_size()
            storage = torch.empty(size, dtype=value.dtype, device="meta")
            return storage.as_strided(value.shape, value.stride(), value.storage_offset())
        if isinstance(value, Gating | Router | DeltaNet):
            fields = (field.name for field in dataclasses.fields(value) if field.init)
            return type(value)(**{name: on_meta(getattr(value, name)) for name in fields})
        return stand_ins[id(value)][1] if id(value) in stand_ins else value

    def run_twice(operator, *args, **kwargs):
        dry = operator(*map(on_meta, args), **{name: on_meta(value) for name, value in kwargs.items()})
        kwargs.pop("prefetch", None)
        result = getattr(reference, operator.__name__)(*args, **kwargs)  # the CPU's tuned twins round more
        if isinstance(result, PackedWeights | kernels.CoarseWeights | AttentionPlan | DeltaPlan):
            stand_ins[id(result)] = result, dry
        else:
            assert outline(dry) == outline(result)
        return result

    for name in OPERATORS:
        monkeypatch.setattr(kernels, name, functools.partial(run_twice, getattr(kernels, name)))
    with jit.collecting(arch) as launched:
        yield
    jit.build(launched, arch, progress=False)


def outline(result):
    if isinstance(result, tuple):
        return [outline(part) for part in result]
    return None if result is None else (result.shape, result.dtype)
