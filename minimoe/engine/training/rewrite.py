"""Writes new weights into a model, in place.

The family builds each layer that changes once more, from the new tensors, so every format, cut, reordering
and fold is that of start-up. What was not given is read as NaN, and keeps its old value.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimoe.checkpoint.formats.base import PLAIN, Matrix
from minimoe.checkpoint.spans import Dim, Span, held
from minimoe.checkpoint.tensors import Checkpoint
from minimoe.checkpoint.weights import Weights, cache_scale_names, largest_scale
from minimoe.engine.training.names import Names, layer_of
from minimoe.kernels.cpu.product import to_blocked
from minimoe.kernels.types import PackedWeights
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.layer import Layer
from minimoe.models.loader import Blueprint
from minimoe.models.split import Split

_ONES = 0xFF  # bytes of this make a NaN in every floating type, MXFP4's scales included
_SOME_SCALE = 0x29  # bytes of this make a scale that has no zero byte in any packed form


def rewrite(model: Decoder, blueprint: Blueprint, names: Names, tensors: Mapping[str, Tensor]) -> bool:
    """Write `tensors`, by key. Return whether a number changed that graphs hold by value."""
    start = blueprint.builder(_Given(blueprint, names, tensors, model.device), Split(model.communicator))
    builder = _Rewriter(start, names, model, {layer_of(key) for key in tensors})
    builder.write(model, blueprint.family(builder))
    return builder.numbers_changed


class _Given(Checkpoint):
    """The layout of the checkpoint that was loaded, with the values of `tensors`."""

    def __init__(
        self, blueprint: Blueprint, names: Names, tensors: Mapping[str, Tensor], device: torch.device
    ) -> None:
        super().__init__(blueprint.folder, None, device)
        self._headers = blueprint.headers
        self._scratch_stream = None  # all of it is scratch
        self._wide = names.stored(key for key in tensors if tensors[key].dtype != torch.bfloat16)
        self.names = names
        self.tensors = tensors

    def dtype(self, name: str) -> torch.dtype | None:
        """A float32 engine keeps a checkpoint's bf16 narrow, but must not round float32 to it."""
        stored = super().dtype(name)
        return torch.float32 if stored == torch.bfloat16 and name in self._wide else stored

    def fill(self, out: Tensor, shapes: Sequence[tuple[str, tuple[Dim, ...]]]) -> None:
        pieces = [piece for name, dims in shapes for piece in self.names.split(name, dims)]
        sizes = [math.prod(map(held, dims)) for _, dims in pieces]
        used = out.view(-1)[: sum(sizes)]
        if any(key not in self.tensors for key, _ in pieces):
            used.view(torch.uint8).fill_(_ONES)
        for (key, dims), target in zip(pieces, used.split_with_sizes(sizes), strict=True):
            if key in self.tensors:
                own = self.tensors[key][tuple(slice(span.start, span.stop) for span in map(Span.of, dims))]
                target.view(own.shape).copy_(own)


class _Unpacked(NamedTuple):
    matrix: Matrix
    bias: Tensor | None
    pack: Callable[[Matrix], PackedWeights]


class _GivenWeights(Weights):
    checkpoint: _Given

    def cache_scale(self, attention: str, kind: str) -> float:
        keys = (self.checkpoint.names.key(name) for name in cache_scale_names(attention, kind))
        given = [self.checkpoint.tensors[key] for key in keys if key in self.checkpoint.tensors]
        return largest_scale(given[0]) if given else math.nan

    def pack(self, matrix: Matrix, count: int = 1, bias: Tensor | None = None, activation: Any = None) -> Any:
        """Put off until the old matrices are at hand."""
        return _Unpacked(matrix, bias, partial(super().pack, count=count, bias=bias, activation=activation))


class _Rewriter(Builder):
    """Builds only the `layers` that change, and holds one at a time. None stands for the other tensors."""

    def __init__(self, start: Builder, names: Names, model: Decoder, layers: set[int | None]) -> None:
        vars(self).update(vars(start))
        self.weights = _GivenWeights(**vars(start.weights))
        self.numbers_changed = False
        self._ropes = names.builder._ropes  # on the meta device
        self._model = model
        self._layers = layers
        self.predicts &= bool(layers - set(range(self.depth)))

    def decoder(self, layer: Callable[[int, str], Layer], **settings: Any) -> Decoder:
        def rewritten(index: int, name: str) -> Layer:
            old = self._model.layers[index]
            return self.write(old, layer(index, name)) if index in self._layers else old

        return self.write(self._model, super().decoder(rewritten, **settings))

    def _token_matrices(self, vocab: int) -> tuple[Tensor, Tensor | PackedWeights]:
        if None in self._layers:
            return super()._token_matrices(vocab)
        return self._model.embedding, self._model.head

    def write(self, old: Any, new: Any) -> Any:
        """Give `old` what is known of `new`. Return it, or what must take its place."""
        if new is old:
            return old
        if isinstance(new, _Unpacked):
            return self._write_packed(old, new)
        if isinstance(new, Tensor):
            return old if new.is_meta else _write_tensor(old, new)
        if is_dataclass(new):
            for name, part in vars(new).items():
                object.__setattr__(old, name, self.write(getattr(old, name), part))
        elif isinstance(new, list | tuple):
            return getattr(old, "_make", type(old))(map(self.write, old, new))
        elif isinstance(new, float) and new != old and not math.isnan(new):
            self.numbers_changed = True
            return new
        return old

    def _write_packed(self, old: PackedWeights, new: _Unpacked) -> PackedWeights:
        matrix = new.matrix
        mark = next(x for x in (matrix.scales, matrix.row_scales, matrix.values) if x is not None)[:, :1]
        absent = mark == _ONES if mark.dtype == torch.uint8 else mark.float().isnan()  # [rows, 1]
        if absent.all():
            return self.write(old, replace(old, bias=new.bias))
        if old.data.device != self._model.device:  # experts in host memory are written on the device
            staged = self._write_packed(replace(old, data=old.data.to(self._model.device)), new)
            old.data.copy_(staged.data)
            vars(old).update(vars(staged), data=old.data)
            return old
        if matrix.format == PLAIN:
            packed = new.pack(matrix)
            if packed.data.dtype == torch.uint8:  # a GPU's layout only moves the values
                _write_tensor(old.data.view(torch.bfloat16), packed.data.view(torch.bfloat16))
                packed = replace(packed, data=old.data)
            return self.write(old, packed)
        packed = _pack_some_rows(old, new, absent) if absent.any() else new.pack(matrix)
        object.__setattr__(old, "block", packed.block)
        return self.write(old, packed)


def _write_tensor(old: Tensor, new: Tensor) -> Tensor:
    """Only on the CPU, which has no graphs, does a tensor get a new type or layout."""
    if new.is_mkldnn:
        return to_blocked(_write_tensor(old.to_dense(), new.to_dense())[None])[0]
    if new.shape != old.shape:
        return new
    if new.itemsize > old.itemsize:
        old = old.to(new.dtype)
    if new.is_floating_point() and new.itemsize > 1:
        return torch.where(new.isnan(), old, new.to(old.dtype), out=old)
    return old.copy_(new)


def _pack_some_rows(old: PackedWeights, new: _Unpacked, absent: Tensor) -> PackedWeights:
    """Quantised rows share bytes. Packing the `absent` ones with other values shows which bits are theirs."""

    def pack_with(codes: int, scales: int) -> PackedWeights:
        def filled(x: Tensor, byte: int = scales) -> Tensor:
            return x.view(torch.uint8).masked_fill(absent, byte).view(x.dtype)

        return new.pack(replace(new.matrix.map(filled), values=filled(new.matrix.values, codes)))

    packed = pack_with(0, _SOME_SCALE)
    if packed.factor != old.factor:
        raise ValueError("scales of 128 or more need all the matrices of their product in the same call")
    versions = old, packed, pack_with(_ONES, _SOME_SCALE), pack_with(0, 0)
    for name in ("data", "scales", "zeros", "row_scales"):
        if getattr(old, name) is not None:
            kept, own, other_codes, other_scales = (getattr(x, name).view(torch.uint8) for x in versions)
            theirs = (own ^ other_codes).masked_fill_(own != other_scales, _ONES)
            own ^= (own ^ kept) & theirs
    return packed
