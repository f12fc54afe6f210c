"""What `operators.py` times. Bytes count each input and output once."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from minimoe import kernels
from minimoe.kernels.types import PAGE_SIZE, DeltaNet, Gating, PackedWeights, SwiGLU

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
PREFILL, DECODE = 19_456, 1792  # tokens in a full step of each kind
WIDTH, EXPERTS, TOP_K, VOCAB = 2880, 128, 4, 201_088  # gpt-oss-120b

Calls = dict[str, Callable[[], object]]  # by contender: "minimoe", "torch", "compile"


class Result(NamedTuple):
    times: dict[str, float]  # microseconds, by contender
    limit: float  # the microseconds that the card's bandwidth and arithmetic allow

    @property
    def speedup(self) -> float:
        """Over the fastest other contender."""
        return min(time for name, time in self.times.items() if name != "minimoe") / self.times["minimoe"]


class Goal(NamedTuple):
    text: str
    met: Callable[[Result], bool]


@dataclass(frozen=True)
class Case:
    operator: str
    shape: str
    build: Callable[[torch.device, int], Calls]  # makes the given one of several sets of inputs
    bytes: int
    flops: int = 0
    goal: Goal | None = None
    peers: float | None = None  # microseconds on an H100, from NVIDIA's tables in ai-dynamo/aiconfigurator


def speedup(factor: float) -> Goal:
    return Goal(f"{factor}x torch", lambda result: result.speedup >= factor)


NEAR_A_COPY = Goal("1x torch, 92%", lambda r: r.speedup >= 1 and r.limit / r.times["minimoe"] >= 0.92)
AS_A_COPY = Goal("0.97x torch", lambda r: r.speedup >= 0.97 or r.times["minimoe"] <= r.times["torch"] + 0.5)


def randn(*shape: int, device: torch.device, dtype: torch.dtype = BF16, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device=device, dtype=dtype).normal_(std=scale)


def random_bits(*shape: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.empty(size, dtype=torch.uint8, device=device).random_().view(dtype)


def on(*arguments: object, **contenders: Callable[..., object]) -> Calls:
    return {name: partial(function, *arguments) for name, function in contenders.items()}


# Norms, routing and permutes


def torch_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def torch_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch_rms_norm(total, weight, eps), total


def torch_permute(x: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    ordered, order = experts.flatten().sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(count + 1, device=x.device), out_int32=True)
    index = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return x.index_select(0, order // experts.shape[1]), offsets, index.view(experts.shape)


def torch_unpermute(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return (rows[index] * weights[..., None]).sum(1).to(rows.dtype)


@functools.cache
def compiled(function: Callable[..., object]) -> Callable[..., object]:
    return torch.compile(function, dynamic=False)


def row_case(operator: str, tokens: int, rows_moved: int, eager: Callable[..., object]) -> Case:
    def build(device: torch.device, turn: int) -> Calls:
        x, weight = randn(tokens, WIDTH, device=device), randn(WIDTH, device=device)
        arguments: tuple[object, ...] = (x, weight, 1e-5)
        if operator == "add_rms_norm":
            arguments = (x, randn(tokens, WIDTH, device=device), weight, 1e-5)
        elif operator != "rms_norm":
            weights, experts = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
            arguments = (x, experts.int(), EXPERTS)
            if operator == "unpermute":
                rows, _, index = torch_permute(x, experts, EXPERTS)
                arguments = (rows, index.int(), weights)
        ours = getattr(kernels, operator)
        return on(*arguments, minimoe=ours, torch=eager, compile=lambda *inputs: compiled(eager)(*inputs))

    goal = NEAR_A_COPY if tokens == PREFILL else speedup(1)
    return Case(operator, f"{tokens} x {WIDTH}", build, rows_moved * tokens * WIDTH * 2, goal=goal)


def norms() -> Iterator[Case]:
    for operator, rows, eager in ("rms_norm", 2, torch_rms_norm), ("add_rms_norm", 4, torch_add_rms_norm):
        yield from (row_case(operator, tokens, rows, eager) for tokens in (1, DECODE, PREFILL))


def permutes() -> Iterator[Case]:
    for operator, eager in ("permute", torch_permute), ("unpermute", torch_unpermute):
        yield from (row_case(operator, tokens, 1 + TOP_K, eager) for tokens in (1, DECODE, PREFILL))


def routes() -> Iterator[Case]:
    def build(tokens: int, device: torch.device, turn: int) -> Calls:
        logits = randn(tokens, EXPERTS, device=device, dtype=F32)
        return on(
            logits,
            minimoe=lambda x: kernels.route(x, Gating(TOP_K)),
            torch=lambda x: x.softmax(1).topk(TOP_K),
        )

    for tokens in 1, DECODE, PREFILL:
        size = tokens * (EXPERTS + 2 * TOP_K) * 4
        yield Case("route", f"{tokens} x {EXPERTS}", partial(build, tokens), size, goal=speedup(3))


# Copies


def copy_case(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    view: Callable[[Tensor], Tensor] | None = None,
    label: str = "",
) -> Case:
    """From a tensor, or a view of it, into a contiguous one."""

    def build(device: torch.device, turn: int) -> Calls:
        src = random_bits(*shape, device=device, dtype=dtype)
        src = view(src) if view else src
        return on(src.new_empty(src.shape), src, minimoe=kernels.copy, torch=Tensor.copy_)

    whole = torch.empty(shape, dtype=dtype, device="meta")
    text = f"{' x '.join(map(str, shape))} {str(dtype).removeprefix('torch.')} {label}".strip()
    size = 2 * (view(whole) if view else whole).nbytes
    return Case("copy", text, build, size, goal=speedup(1.2) if view else AS_A_COPY)


def copies() -> Iterator[Case]:
    """The tensors of gpt-oss-120b over two GPUs."""
    shapes: list[tuple[tuple[int, ...], torch.dtype]] = [((2880,), BF16), ((2560,), BF16)]
    for tokens in PREFILL, DECODE:
        shapes += [((tokens, width), BF16) for width in (2880, 2560, 2048, 128)]
        shapes += [((tokens, 4), torch.int32), ((tokens, 4), F32)]
    shapes += [((rows, 2880), dtype) for rows in (39_152, 3584) for dtype in (BF16, torch.uint8)]
    shapes += [((n,), dtype) for n in (156_608, 14_336, 1792, 20) for dtype in (torch.int32, torch.int64)]
    shapes += [((20, VOCAB), F32), ((DECODE, VOCAB), F32), ((131_072, 32), torch.int64)]
    yield from (copy_case(shape, dtype) for shape, dtype in shapes)
    yield copy_case((PREFILL, 2560), BF16, lambda x: x[:, :2048], "Q columns")
    yield copy_case((PREFILL, 2560), BF16, lambda x: x[:, 2048:2304], "K columns")
    yield copy_case((PREFILL, 2560), BF16, lambda x: x[:, 2304:], "V columns")
    yield copy_case((PREFILL, 2560), BF16, lambda x: x.T, "transposed")


def gathers() -> Iterator[Case]:
    def build(tokens: int, device: torch.device, turn: int) -> Calls:
        index = torch.rand(2 * tokens, device=device).argsort()[:tokens].int()
        table = randn(2 * tokens, WIDTH, device=device)
        return on(table, index, minimoe=kernels.gather_rows, torch=lambda x, i: x.index_select(0, i))

    for tokens in 1, DECODE, PREFILL:
        yield Case("gather_rows", f"{tokens} x {WIDTH}", partial(build, tokens), 4 * tokens * WIDTH)


# Products


def product_case(m: int, n: int, k: int, goal: Goal | None = None, *, operator: str = "one group") -> Case:
    def build(device: torch.device, turn: int) -> Calls:
        x, weight = randn(m, k, device=device), randn(n, k, device=device, scale=k**-0.5)
        if operator == "linear":
            return on(x, weight, minimoe=partial(kernels.linear, prefetch=True), torch=functional.linear)
        packed = kernels.pack_weights(weight[None])
        ours = partial(kernels.grouped_linear, x, packed, prefetch=True)
        return {"minimoe": ours, "torch": partial(functional.linear, x, weight)}

    return Case(operator, f"M {m}, N {n}, K {k}", build, 2 * (m * k + n * k + m * n), 2 * m * n * k, goal)


def linears() -> Iterator[Case]:
    for n, k in (5120, WIDTH), (WIDTH, 4096), (VOCAB, WIDTH):
        yield from (product_case(m, n, k, speedup(1), operator="linear") for m in (1, 4, 8, 16))


def large_products() -> Iterator[Case]:
    yield from (
        product_case(n, n, n, speedup(0.9) if n == 2048 else None) for n in (128, 256, 512, 1024, 2048)
    )
    yield product_case(512, 4072, 7168)  # 4,068, padded to a multiple of 8
    yield product_case(512, 7168, 2304)
    yield from (product_case(512, 512, k) for k in (1024, 2048, 4096, 8192))


class Experts(NamedTuple):
    name: str
    count: int
    k: int
    width: int
    inner: int
    format: str
    peers: tuple[int, ...]  # at each of LAYER_TOKENS


LAYER_TOKENS = (1, 64, 256, 1024, 8192)
LAYERS = [
    Experts("gpt-oss-20b", 32, 4, 2880, 2880, "mxfp4", (61, 201, 236, 400, 2894)),
    Experts("gpt-oss-120b", 128, 4, 2880, 2880, "mxfp4", (63, 689, 701, 856, 2931)),
    Experts("qwen3-30b bf16", 128, 8, 2048, 768, "plain", (45, 424, 446, 506, 1305)),
    Experts("qwen3-30b fp8", 128, 8, 2048, 768, "fp8", (31, 237, 253, 301, 1325)),
]
WEIGHT_BYTES = {"plain": 2, "fp8": 1, "mxfp4": 17 / 32}


@functools.lru_cache(maxsize=4)
def stack(layer: Experts, gate_up: bool, device: torch.device, copy: int) -> tuple[PackedWeights, Tensor]:
    """One of a layer's two stacks for minimoe, and in bf16 for torch, which has no product for the rest."""
    count, rows, columns = layer.count, layer.width, layer.inner
    if gate_up:
        rows, columns = 2 * layer.inner, layer.width
    plain = randn(count, rows, columns, device=device, scale=columns**-0.5)
    activation = SwiGLU() if gate_up else None
    if layer.format == "plain":
        return kernels.pack_weights(plain, activation=activation), plain
    if layer.format == "fp8":
        scales = torch.full((count, rows // 128, columns // 128), 2.0**-10, device=device)
        return kernels.pack_weights((plain * 2**10).to(FP8), scales, activation=activation), plain
    codes = random_bits(count, rows, columns // 2, device=device, dtype=torch.uint8)
    scales = torch.randint(118, 122, (count, rows, columns // 32), device=device, dtype=torch.uint8)
    activation = SwiGLU(1.702, 7.0, 1.0) if gate_up else None
    return kernels.pack_weights(
        codes, scales, randn(count, rows, device=device), activation=activation
    ), plain


def even_routing(layer: Experts, tokens: int, device: torch.device, turn: int) -> Tensor:
    """Deals out the experts in a circle, going on from turn to turn."""
    choices = torch.arange(tokens * layer.k, device=device) + turn * tokens * layer.k
    return (choices % layer.count).view(tokens, layer.k)


def skewed_routing(layer: Experts, tokens: int, device: torch.device, turn: int) -> Tensor:
    """Draws by Zipf's law: the n-th expert is 1 / n times as likely as the first."""
    odds = (1 / torch.arange(1, layer.count + 1, device=device)).roll(turn * layer.k)
    return (odds / torch.empty(tokens, layer.count, device=device).exponential_()).topk(layer.k).indices


def layer_calls(
    layer: Experts, tokens: int, routing: Callable[..., Tensor], device: torch.device, turn: int
) -> Calls:
    """From the router's logits to the weighted sum, which is what the peers' figures cover."""
    (gate_up, plain_gate_up), (down, plain_down) = (
        stack(layer, up, device, turn % 2) for up in (True, False)
    )
    logits = torch.rand(tokens, layer.count, device=device) - 2
    logits.scatter_(1, routing(layer, tokens, device, turn), 0.0)

    def ours(x: Tensor) -> Tensor:
        weights, experts = kernels.route(logits, Gating(layer.k))
        order = kernels.order_rows(experts, layer.count)
        rows = kernels.grouped_mlp(x, gate_up, down, order.offsets, order.source)
        return kernels.unpermute(rows, order.rows, weights)

    def eager(x: Tensor) -> Tensor:
        best, experts = logits.topk(layer.k)
        rows, offsets, index = torch_permute(x, experts, layer.count)
        ends = offsets[1:].clone()
        gate, up = functional.grouped_mm(rows, plain_gate_up.mT, offs=ends).chunk(2, dim=1)
        rows = functional.grouped_mm(functional.silu(gate) * up, plain_down.mT, offs=ends)
        return torch_unpermute(rows, index, best.softmax(1))

    return on(randn(tokens, layer.width, device=device), minimoe=ours, torch=eager)


def expert_work(layer: Experts, tokens: int, matrices: int) -> tuple[int, int]:
    """The bytes and arithmetic of that many of an expert's three matrices."""
    weights = matrices * layer.width * layer.inner
    read = min(layer.count, tokens * layer.k) * weights * WEIGHT_BYTES[layer.format]
    return int(read) + 4 * tokens * layer.width, 2 * tokens * layer.k * weights


def moe_layers() -> Iterator[Case]:
    for layer in LAYERS:
        for tokens, peers in zip(LAYER_TOKENS, layer.peers, strict=True):
            build = partial(layer_calls, layer, tokens, even_routing)
            yield Case(
                "moe layer",
                f"{layer.name}, {tokens} tokens",
                build,
                *expert_work(layer, tokens, 3),
                peers=peers,
            )
    for tokens in LAYER_TOKENS[1:]:
        layer, build = LAYERS[0], partial(layer_calls, LAYERS[0], tokens, skewed_routing)
        yield Case("skewed layer", f"{layer.name}, {tokens} tokens", build, *expert_work(layer, tokens, 3))


def expert_products() -> Iterator[Case]:
    """A layer's two products, each alone."""

    def build(layer: Experts, tokens: int, gate_up: bool, device: torch.device, turn: int) -> Calls:
        weights, _ = stack(layer, gate_up, device, turn % 2)
        order = kernels.order_rows(even_routing(layer, tokens, device, turn).int(), layer.count)
        if gate_up:
            x = randn(tokens, layer.width, device=device)
            return on(x, weights, order.offsets, order.source, minimoe=kernels.grouped_linear)
        x = randn(tokens * layer.k, layer.inner, device=device)
        return on(x, weights, order.offsets, minimoe=partial(kernels.grouped_linear, prefetch=True))

    for layer in LAYERS[0], LAYERS[3]:
        for operator, matrices in ("gate-up", 2), ("down", 1):
            for tokens in LAYER_TOKENS:
                calls = partial(build, layer, tokens, matrices == 2)
                yield Case(
                    operator, f"{layer.name}, {tokens} tokens", calls, *expert_work(layer, tokens, matrices)
                )


# Attention and sampling


def attention_case(
    heads: tuple[int, int, int], rows: int, new: int, length: int, window: int = 0, peers: float | None = None
) -> Case:
    """`heads` is the query heads, KV heads and their size. Torch gets an unpaged cache, and no sinks."""
    query_heads, kv_heads, size = heads
    latent, tokens, pages = size == 576, rows * new, length // PAGE_SIZE
    value_size = 512 if latent else size

    def build(device: torch.device, turn: int) -> Calls:
        q = randn(tokens, query_heads, size, device=device)
        cache = randn(rows * pages, *(() if latent else (2, kv_heads)), PAGE_SIZE, size, device=device)
        table = torch.rand(rows * pages, device=device).argsort().int().view(rows, pages)
        slots = torch.arange(rows + 1, dtype=torch.int32, device=device)
        step = (slots * new, torch.full_like(slots[:-1], length), slots[:-1], table)
        shape = {"tokens": tokens, "heads": query_heads, "kv_heads": kv_heads, "head_dim": size}
        plan = kernels.plan_attention(*step, **shape, window=window or None, prefill=new > 1, latent=latent)
        options = {"value_dim": 512} if latent else {"sinks": randn(query_heads, device=device, dtype=F32)}
        calls = on(
            q, cache, plan, minimoe=partial(kernels.attention, scale=size**-0.5, prefetch=True, **options)
        )
        if not window and not latent:
            queries = q.view(rows, new, query_heads, size).transpose(1, 2)
            eager = partial(functional.scaled_dot_product_attention, is_causal=new > 1, enable_gqa=True)
            calls |= on(queries, *cache.view(2, rows, kv_heads, length, size), torch=eager)
        return calls

    seen = sum(min(position + 1, window or length) for position in range(length - new, length))
    entry = size if latent else 2 * kv_heads * size
    read = rows * min(length, window + new if window else length) * entry
    moved = 2 * (read + tokens * query_heads * (size + value_size))
    flops = 2 * rows * seen * query_heads * (size + value_size)
    text = f"{query_heads}/{kv_heads} x {size}, {rows} x {length}" + (f", window {window}" if window else "")
    return Case("prefill" if new > 1 else "decode", text, build, moved, flops, peers=peers)


def attentions() -> Iterator[Case]:
    gpt_oss, qwen3, deepseek = (64, 8, 64), (32, 4, 128), (16, 1, 576)
    yield attention_case(gpt_oss, 1, 1, 1024, peers=10.7)
    yield attention_case(gpt_oss, 1, 1, 1024, window=128)
    yield attention_case(gpt_oss, 1, 1, 32_768)
    yield attention_case(gpt_oss, 64, 1, 8192, peers=356)
    yield attention_case(gpt_oss, DECODE, 1, 256)
    yield attention_case(qwen3, 64, 1, 8192)
    yield attention_case(deepseek, 64, 1, 8192)
    yield attention_case(gpt_oss, 1, 1024, 1024)
    yield attention_case(gpt_oss, 1, 8192, 8192, peers=1135)
    yield attention_case(gpt_oss, 1, 8192, 8192, window=128, peers=196)
    yield attention_case(qwen3, 1, 8192, 8192)
    yield attention_case(deepseek, 1, 8192, 8192)
    for wide in (16, 2, 256), (16, 2, 512):  # Qwen3.5, and Gemma 4's global layers
        yield attention_case(wide, 64, 1, 8192)
        yield attention_case(wide, 1, 8192, 8192)


def deltanets() -> Iterator[Case]:
    """Qwen3.5-35B's layer."""

    def build(rows: int, new: int, device: torch.device, turn: int) -> Calls:
        vectors = (randn(size, device=device, dtype=F32) for size in (32, 32, 128))
        conv, gates = randn(4, 8192, device=device), randn(64, 2048, device=device, scale=0.02)
        net = DeltaNet(16, 32, 128, 128, conv, gates, *vectors, 1e-6)
        index = torch.arange(rows + 1, dtype=torch.int32, device=device)
        own, none = index[:-1], index.new_full((rows * new,), -1)
        plan = kernels.plan_delta(
            index * new, torch.full_like(own, new + 64), own, own, none, prefill=new > 1
        )
        x, qkvz = (randn(rows * new, width, device=device) for width in (2048, 12_288))
        states = torch.zeros(rows, net.state_size, device=device)
        return on(x, qkvz, net, states, plan, minimoe=partial(kernels.gated_delta, prefetch=True))

    for rows, new in (1, 1), (64, 1), (256, 1), (1, 1024), (1, 16_384), (16, 1024):
        moved = rows * (2 * 32 * 128 * 128 * 4 + new * (2048 + 12_288 + 4096) * 2)
        yield Case("gated_delta", f"16/32 x 128, {rows} x {new}", partial(build, rows, new), moved)


def torch_sample(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    tokens = None
    if top_k or top_p < 1:
        logits, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    chances = (logits / temperature).softmax(1)
    if top_p < 1:
        chances = chances.masked_fill(chances.cumsum(1) - chances >= top_p, 0)
    drawn = (chances / torch.empty_like(chances).exponential_()).argmax(1, keepdim=True)
    return drawn if tokens is None else tokens.gather(1, drawn)


def samplings() -> Iterator[Case]:
    def build(rows: int, setting: tuple[float, int, float], device: torch.device, turn: int) -> Calls:
        logits = randn(rows, VOCAB, device=device, dtype=F32, scale=3.0)
        values = zip((*setting, 0.0), (F32, torch.int32, F32, F32), strict=True)
        settings = [torch.full((rows,), value, dtype=dtype, device=device) for value, dtype in values]
        seeds = torch.arange(rows, device=device)
        ours = partial(kernels.sample, logits, *settings, seeds, seeds.int())
        return {"minimoe": ours, "torch": partial(torch_sample, logits, *setting)}

    settings = {
        "greedy": (0.0, 0, 1.0),
        "temperature": (0.8, 0, 1.0),
        "top-k and top-p": (0.8, 50, 0.95),
        "top-p": (0.8, 0, 0.95),
    }
    for name, setting in settings.items():
        for rows in 1, 256:
            yield Case("sample", f"{rows} x {VOCAB}, {name}", partial(build, rows, setting), 4 * rows * VOCAB)


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {
    "norm": norms,
    "route": routes,
    "permute": permutes,
    "copy": copies,
    "gather": gathers,
    "linear": linears,
    "large": large_products,
    "moe": moe_layers,
    "experts": expert_products,
    "attention": attentions,
    "deltanet": deltanets,
    "sample": samplings,
}
