"""Builds the next-token layer (MTP) that Qwen's hybrids, DeepSeek-V3 and GLM store beside the model."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from minimoe import kernels
from minimoe.checkpoint.formats.base import PLAIN, Matrix
from minimoe.checkpoint.formats.source import Part
from minimoe.kernels.types import PackedWeights
from minimoe.models.builder import Builder
from minimoe.models.decoder import Decoder
from minimoe.models.layer import Layer
from minimoe.models.parts import Linear
from minimoe.models.predictor import Predictor

_BLOCK = 32  # columns of the cheap head that share a scale
_ROWS = 4096  # of it that are rounded at a time, which bounds the scratch memory


class Names(NamedTuple):
    layer: str
    token_norm: str
    hidden_norm: str
    join: str
    norm: str


QWEN = Names("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def after_last_layer(builder: Builder) -> Names:
    """DeepSeek's layout. The layer's `embed_tokens` and `shared_head.head` repeat the model's."""
    name = f"{builder.trunk}.layers.{builder.depth}"
    return Names(name, f"{name}.enorm", f"{name}.hnorm", f"{name}.eh_proj", f"{name}.shared_head.norm")


def with_predictor(
    builder: Builder, model: Decoder, names: Names, layer: Callable[[int, str], Layer]
) -> Decoder:
    """`model` with its next-token layer, if that was asked for and is stored."""
    join = Part(f"{names.join}.weight", builder.hidden, 2 * builder.hidden)
    checkpoint = builder.checkpoint
    absent = checkpoint.has(f"{builder.trunk}.norm.weight") and not checkpoint.has(
        f"{names.token_norm}.weight"
    )
    if absent or not builder.predicts:
        return model
    predictor = Predictor(
        token_norm=builder.norm(names.token_norm),
        hidden_norm=builder.norm(names.hidden_norm),
        join=Linear(builder.weights.dense(Matrix(PLAIN, builder.weights.plain([join])))),
        layer=layer(builder.depth, names.layer),
        norm=builder.norm(names.norm),
        head=_cheap_head(model.head, builder.weights.survey),
    )
    return replace(model, predictor=predictor)


def round_to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales for `pack_weights`. A block's largest weight becomes -8, so all 16 codes serve."""
    rows, columns = weight.shape
    codes = weight.new_empty(1, rows, columns // 2, dtype=torch.uint8)
    scales = weight.new_empty(1, rows, columns // _BLOCK, dtype=torch.float32)
    for first in range(0, 0 if weight.is_meta else rows, _ROWS):
        blocks = weight[first : first + _ROWS].float().nan_to_num(0, 0, 0).unflatten(1, (-1, _BLOCK))
        scale = (blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -8).bfloat16()
        levels = ((blocks / scale).nan_to_num().round().clamp(-8, 7) + 8).flatten(1).to(torch.uint8)
        codes[0, first : first + _ROWS] = levels[:, ::2] | levels[:, 1::2] << 4
        scales[0, first : first + _ROWS] = scale[..., 0]
    return codes, scales


def _cheap_head(head: Tensor | PackedWeights, survey: bool) -> Tensor | PackedWeights:
    """Every draft reads the head, so a GPU gets a 4-bit copy. The CPU would take longer to unpack one."""
    if isinstance(head, PackedWeights) or head.is_cpu or head.shape[1] % _BLOCK:
        return head
    codes, scales = round_to_int4(head)
    if survey:
        return PackedWeights("int4", (1, len(head), head.shape[1]), None, codes, scales)
    return kernels.pack_weights(codes, scales, block=(1, _BLOCK))
