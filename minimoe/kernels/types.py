"""The small records that operators take and return."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 16  # tokens in one page of the KV cache
HEAD_DIMS = (64, 128, 256, 512)  # of grouped heads, on the GPU
DELTA_CHUNK = 64  # tokens that DeltaNet's prefill takes at a time


@dataclass(frozen=True)
class Gating:
    """How `route` turns a token's router logits into experts and weights."""

    k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # divide the chosen scores by their sum
    bias: Tensor | None = None  # [experts] float32, added to the scores for choosing only
    groups: int = 1  # experts form this many equal, consecutive groups
    top_groups: int = 1  # only experts of this many best groups can be chosen
    group_top: int = 1  # a group ranks by the sum of its best 1 or 2 biased scores
    scale: float = 1.0  # multiplies the weights, after renormalising
    shared: int = 0  # further experts, numbered after the routed ones, that all tokens take at weight 1
    gated_shared: bool = False  # or else at the sigmoid of one more logit, the last
    expert_scales: Tensor | None = None  # [experts] float32, multiplies each expert's weight last


@dataclass(frozen=True)
class Router:
    """A router's weights, for `add_norm_route`. One stream at a time may use it."""

    weight: Tensor  # [logits, width]
    bias: Tensor | None  # [logits], of the weight's type, added to the logits
    gating: Gating
    held: range  # the experts, shared ones included, whose weights are on this device
    norm: Tensor | None = None  # the weight of a norm of its own, in place of the experts'
    invariant: bool = False  # whether a token's choices must have the same bits among any others
    _arrivals: Tensor = field(init=False, repr=False)  # block counters, zero between launches

    # A shared gate makes the rows odd, for which cuBLAS is seven times slower: `weight` then lies in this.
    _padded: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        rows = len(self.weight)
        padded = self.weight
        if self.gating.gated_shared:
            padded = torch.nn.functional.pad(padded, (0, 0, 0, -rows % 8))
            object.__setattr__(self, "weight", padded[:rows])
        object.__setattr__(self, "_padded", padded)
        object.__setattr__(self, "_arrivals", torch.zeros(257, dtype=torch.int32, device=self.weight.device))

    @property
    def experts(self) -> int:
        """The routed ones."""
        return len(self.weight) - self.gating.gated_shared


class RowOrder(NamedTuple):
    """Each token's choices as rows sorted by expert, and within an expert by token. All int32."""

    offsets: Tensor  # [experts + 1]: expert e owns rows offsets[e] to offsets[e + 1]
    source: Tensor  # [tokens * k]: each row's token; undefined from offsets[-1] on
    rows: Tensor  # [tokens, k]: each choice's row, or -1 where it was skipped


@dataclass(frozen=True)
class SwiGLU:
    """`g * sigmoid(alpha * g + cubic * g**3) * (u + shift)`.

    Here `g = min(gate, limit)` and `u = clamp(up, ±limit)`.
    """

    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    cubic: float = 0.0


# GELU in its tanh form, as (1 + tanh(x)) / 2 is sigmoid(2x).
GEGLU = SwiGLU(alpha=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
Format = Literal["plain", "mxfp4", "fp8", "fp8_rows", "nvfp4", "int4", "int4_zeros"]


@dataclass(frozen=True)
class PackedWeights:
    """A stack of matrices as `pack_weights` lays them out for `grouped_linear`.

    The layout depends on the device and may change between releases: do not store it.
    """

    format: Format
    shape: tuple[int, int, int]  # groups, rows (gate and up together), columns
    activation: SwiGLU | None
    data: Tensor
    scales: Tensor | None = None  # on the CPU; on the GPU they lie inside `data`
    bias: Tensor | None = None
    block: tuple[int, int] = (128, 128)  # rows and columns that share a scale
    factor: float = 1.0  # a power of two taken out of the stored scales
    fp8_activations: bool = False
    zeros: Tensor | None = None  # like `scales`
    row_scales: Tensor | None = None
    pool: Tensor | None = None  # uint8: if given, products read copies in here, and `data` may lie anywhere
    places: Tensor | None = None  # [groups] int64: the byte of `pool` at which each copy starts
    invariant: bool = False  # whether a row's product must have the same bits among any others

    @property
    def memory(self) -> Tensor:
        """What products read the matrices from."""
        return self.data if self.pool is None else self.pool

    def rounds_tokens(self, rows: int) -> bool:
        """Whether a product of that many rows runs in FP8: only once arithmetic bounds it."""
        return self.fp8_activations and rows >= max(1024, 128 * self.shape[0])

    @property
    def outputs(self) -> int:
        return self.shape[1] // (2 if self.activation else 1)

    @property
    def nbytes(self) -> int:
        parts = (self.data, self.scales, self.bias, self.zeros, self.row_scales)
        return sum(part.nbytes for part in parts if part is not None)


@dataclass(frozen=True)
class CoarseWeights:
    """An output matrix, and what `coarsen` made of it: 3/8 of its size again."""

    MOST_TOKENS: ClassVar[int] = 4

    weight: Tensor
    codes: Tensor | None = None  # on the GPU
    facts: Tensor | None = None  # each row's scale, and its error
    pause: Tensor | None = None  # counts the calls that do without the codes, after one that gained nothing

    @staticmethod
    def takes(columns: int) -> bool:
        return columns % 64 == 0 < columns <= 4096


@dataclass(frozen=True)
class AttentionPlan:
    """One step's rows and pages, as `plan_attention` deals them out. Layers of one window share it."""

    starts: Tensor  # [rows + 1] int32: row r owns tokens starts[r] to starts[r + 1]
    lengths: Tensor  # [rows] int32: cached tokens of the row, this step's included
    slots: Tensor  # [rows] int32: the row's line of the page table
    page_table: Tensor  # [slots, pages] int32
    window: int | None
    heads: int
    kv_heads: int
    tokens: int
    latent: bool = False
    decode_work: Tensor | None = None  # work lists for the GPU's blocks
    prefill_work: Tensor | None = None
    merge_work: Tensor | None = None
    head_dim: int | None = None
    prefix_work: Tensor | None = None
    prefix_parts: int = 0  # the most partial results that it leaves
    row_tokens: int = 1
    invariant: bool = False


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet layer's weights, but for its projections. Adjacent value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [taps, channels], of the activations' type; the last tap meets the current token
    gates: Tensor  # [2 * value_heads, hidden]: the rows of each head's write strength, then of its decay
    a_log: Tensor  # [value_heads] float32
    dt_bias: Tensor  # [value_heads] float32
    norm: Tensor  # [value_dim] float32
    eps: float

    @property
    def channels(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        """The float32 values that hold one request's matrices and convolution history."""
        return self.value_heads * self.value_dim * self.key_dim + -(-self.conv.nbytes // 4)

    @property
    def draft_size(self) -> int:
        """The further float32 values that a state needs for each draft."""
        return 2 * self.value_heads * (self.key_dim + self.value_dim)


@dataclass(frozen=True)
class DeltaPlan:
    """One step's rows and states, as `plan_delta` lists them. All DeltaNet layers share it."""

    starts: Tensor
    lengths: Tensor
    sources: Tensor
    targets: Tensor
    snapshots: Tensor
    single_work: Tensor | None = None  # for the GPU's blocks: rows taken by token, by chunk, and the chunks
    row_work: Tensor | None = None
    chunk_work: Tensor | None = None
    accepted: Tensor | None = None
    row_tokens: int = 1
    long_singles: bool = False  # whether `single_work` may hold whole prompts
