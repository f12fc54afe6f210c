"""Valid calls of every operator on meta tensors, at real models' shapes. Use under `jit.collecting`."""

from dataclasses import replace

import torch

from minimoe import kernels
from minimoe.kernels.runtime import jit
from minimoe.kernels.types import PAGE_SIZE, DeltaNet, Gating, Router, SwiGLU
from tests.kernels.inputs import FP8

OPERATORS = sorted(name for name in kernels.__all__ if name.islower())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def f32(*shape):
    return meta(*shape, dtype=torch.float32)


def i32(*shape):
    return meta(*shape, dtype=torch.int32)


def u8(*shape):
    return meta(*shape, dtype=torch.uint8)


def call(operator, **arguments):
    return operator, arguments


def calls(tokens):
    """Each operator's name and arguments. The first tensor is the one whose device the others must share."""
    for family in row_calls, product_calls, attention_calls, wide_calls, delta_calls, logit_calls, copy_calls:
        yield from family(tokens)


def row_calls(t):
    x = meta(t, 2880)
    norm = {"weight": meta(2880), "eps": 1e-5}
    rows = {"rows": meta(4 * t, 2880), "index": i32(t, 4), "weights": f32(t, 4)}
    router = Router(meta(128, 2880), meta(128), Gating(4), range(128))
    deepseek = Gating(8, "sigmoid", bias=f32(256), groups=8, top_groups=4, group_top=2, shared=1)
    yield call("rms_norm", x=x, **norm)
    yield call("add_rms_norm", x=x, residual=x, **norm)
    yield call("unpermute", **rows)
    yield call("unpermute_add_rms_norm", **rows, residual=x, **norm)
    yield call("route", logits=f32(t, 256), gating=deepseek, live=i32(1))
    yield call("order_rows", experts=i32(t, 4), num_experts=128)
    yield call("permute", x=x, experts=i32(t, 4), num_experts=128)
    yield call("add_norm_route", x=x, residual=x, **norm, router=router, live=i32(1))
    yield call("add_norm_route", x=x, residual=x, **norm, router=replace(router, invariant=True))
    yield call("add_rms_norm", x=x, residual=x, **norm, pre_norm=meta(2880))
    yield call("join_branches", **rows, dense=x, residual=x, norms=meta(3, 2880), **norm)
    gating = Gating(8, shared=1, gated_shared=True, expert_scales=f32(256))
    yield call(
        "add_norm_route",
        x=x,
        residual=x,
        **norm,
        router=Router(meta(257, 2880), None, gating, range(257), meta(2880)),
    )


def product_calls(t):
    stacks = [
        {
            "weight": u8(32, 5760, 1440),
            "scales": u8(32, 5760, 90),
            "bias": meta(32, 5760),
            "activation": SwiGLU(),
        },
        {"weight": u8(32, 2880, 1440), "scales": u8(32, 2880, 90), "bias": meta(32, 2880)},
        {"weight": meta(32, 1024, 1024), "activation": SwiGLU()},
        {"weight": meta(32, 1536, 2048, dtype=FP8), "scales": f32(32, 12, 16), "activation": SwiGLU()},
    ]
    for stack in stacks:
        yield call("pack_weights", **stack)
        weights = kernels.pack_weights(**stack)
        x = meta(t, weights.shape[2])
        yield call("grouped_linear", x=x, weights=weights, offsets=i32(33), source=i32(4 * t))
    gate_up, down = (kernels.pack_weights(**stack) for stack in stacks[:2])
    yield call("grouped_mlp", x=meta(t, 2880), gate_up=gate_up, down=down, offsets=i32(33), source=i32(4 * t))
    fp8 = {"weight": meta(1, 2048, 4096, dtype=FP8), "scales": f32(1, 16, 32)}
    for rounds in {False, jit.target(torch.device("meta")).hopper}:
        yield call(
            "grouped_linear", x=meta(t, 4096), weights=kernels.pack_weights(**fp8, fp8_activations=rounds)
        )
    for scaled in (
        {"weight": u8(1, 4096, 1024), "scales": meta(1, 4096, 128, dtype=FP8), "row_scales": f32(1, 4096)},
        {"weight": u8(1, 4096, 1024), "scales": f32(1, 4096, 64), "zeros": u8(1, 4096, 64), "block": (1, 32)},
        {"weight": meta(1, 4096, 2048, dtype=FP8), "row_scales": f32(1, 4096)},
    ):
        yield call("pack_weights", **scaled)
        if t in (1, 8192):
            yield call(
                "linear", x=meta(t, 2048), weight=kernels.pack_weights(**scaled), out_dtype=torch.float32
            )
    if t == 256:  # the longest kernel, whose parts the compiler would rather call than inline
        head = u8(1, 248_320, 1024), meta(1, 248_320, 128, dtype=FP8)
        packed = kernels.pack_weights(*head, row_scales=f32(1, 248_320))
        yield call("linear", x=meta(t, 2048), weight=packed, out_dtype=torch.float32)
    yield call("head_linear", x=meta(t, 20, 512), weight=meta(20, 256, 512))
    yield call("linear", x=meta(t, 2880), weight=meta(5120, 2880), bias=meta(5120))
    yield call("linear", x=meta(t, 7168), weight=meta(129_280, 7168), out_dtype=torch.float32)


def attention_calls(t):
    rows = min(t, 64)
    step = {"starts": i32(rows + 1), "lengths": i32(rows), "slots": i32(rows), "page_table": i32(64, 512)}
    for heads, kv_heads, size in (64, 8, 64), (32, 4, 128), (16, 1, 576):
        latent = size == 576
        shape = {"tokens": t, "heads": heads, "kv_heads": kv_heads, "prefill": t > rows, "latent": latent}
        shape["common_prefixes"] = True
        yield call("plan_attention", **step, **shape)
        cache = meta(9, PAGE_SIZE, size) if latent else meta(9, 2, kv_heads, PAGE_SIZE, size)
        store = {
            "positions": i32(t),
            "cos_sin": f32(99, 64 if latent else size),
            "cache": cache,
            "locations": i32(t),
        }
        if latent:
            inputs = {"kv": meta(t, size), "q_latent": meta(t, heads, 512), "q_rope": meta(t, heads, 64)}
            yield call("rope_and_store_latent", **inputs, **store, norm=meta(512), eps=1e-6)
        else:
            norms = {"q_norm": meta(size), "k_norm": meta(size)} if size == 128 else {}
            yield call("rope_and_store", qkv=meta(t, (heads + 2 * kv_heads) * size), **store, **norms)
        plan = kernels.plan_attention(**step, **shape)
        options = {"value_dim": 512} if latent else {"sinks": f32(heads)}
        yield call("attention", q=meta(t, heads, size), cache=cache, plan=plan, scale=0.1, **options)
        if t == 128:
            plan = kernels.plan_attention(**step, **shape, head_dim=size, row_tokens=4, invariant=size > 64)
            yield call("attention", q=meta(t, heads, size), cache=cache, plan=plan, scale=0.1, **options)
        if size > 64:
            narrow = meta(*cache.shape, dtype=FP8)
            yield call("attention", q=meta(t, heads, size), cache=narrow, plan=plan, scale=0.1, **options)


def wide_calls(t):
    rows = min(t, 64)
    step = {"starts": i32(rows + 1), "lengths": i32(rows), "slots": i32(rows), "page_table": i32(64, 512)}
    for size, options in (256, {"rotary_dim": 64}), (512, {"rotary_dim": 512, "norm_values": True}):
        cache = meta(9, 2, 2, PAGE_SIZE, size)
        store = {"positions": i32(t), "cos_sin": f32(99, size // 4), "cache": cache, "locations": i32(t)}
        yield call(
            "rope_and_store", qkv=meta(t, 20 * size), **store, q_norm=f32(size), k_norm=f32(size), **options
        )
        plan = kernels.plan_attention(
            **step, tokens=t, heads=16, kv_heads=2, prefill=t > rows, head_dim=size, common_prefixes=True
        )
        yield call(
            "attention", q=meta(t, 16, size), cache=cache, plan=plan, scale=0.1, gate=meta(t, 16 * size)
        )


def delta_calls(t):
    rows = min(t, 64)
    step = {"starts": i32(rows + 1), "lengths": i32(rows), "sources": i32(rows), "targets": i32(rows)}
    yield call("plan_delta", **step, snapshots=i32(t))
    plan = kernels.plan_delta(**step, snapshots=i32(t), prefill=t > rows)
    net = DeltaNet(16, 32, 128, 128, meta(4, 8192), meta(64, 2048), f32(32), f32(32), f32(128), 1e-6)
    yield call(
        "gated_delta", x=meta(t, 2048), qkvz=meta(t, 12288), net=net, states=f32(9, net.state_size), plan=plan
    )
    plan = kernels.plan_delta(**step, snapshots=i32(t), prefill=t > rows, recurrent=True, accepted=i32(rows))
    yield call(
        "gated_delta", x=meta(t, 2048), qkvz=meta(t, 12288), net=net, states=f32(9, net.state_size), plan=plan
    )


def logit_calls(t):
    logits, seeds = f32(t, 201_088), meta(t, dtype=torch.int64)
    cuts = {"top_k": i32(t), "top_p": f32(t), "min_p": f32(t)}
    yield call("sample", logits=logits, temperature=f32(t), **cuts, seeds=seeds, positions=i32(t))
    yield call("process_logits", logits=logits, temperature=f32(t), **cuts)
    few = min(t, 4)
    draws = {"temperature": f32(few), "top_k": i32(few), "top_p": f32(few), "min_p": f32(few)}
    draws |= {"seeds": seeds[:few], "positions": i32(few)}
    yield call("coarsen", weight=meta(201_088, 2880))
    yield call("sample_head", x=meta(few, 2880), head=kernels.coarsen(meta(201_088, 2880)), **draws)
    yield call("cap_logits", logits=logits, cap=30.0)
    yield call("logprobs", logits=logits, tokens=i32(t), n=5)
    yield call("adjust_logits", logits=logits, rows=i32(7), tokens=i32(7), penalty=f32(7), offset=f32(7))
    yield call("mask_logits", logits=logits, rows=i32(t), allowed=i32(t, 6284))


def copy_calls(t):
    x = meta(t, 2880)
    yield call("gather_rows", x=meta(201_088, 2880), index=i32(t))
    yield call("scatter_rows", out=i32(1792), index=i32(t), rows=i32(t))
    tables = {"queue": i32(32), "places": meta(32, dtype=torch.int64), "counts": meta(3, dtype=torch.int64)}
    cache = {"pool": u8(32 * 4096), "home": u8(32, 4096), **tables}
    yield call("fetch_experts", **cache, offsets=i32(33), slots=8, overflow=8 * 4096)
    yield call("last_tokens", x=x, starts=i32(t + 1))
    yield call("copy", src=meta(2880, t).T, dst=x)
    yield call("fold", x=meta(2, t, 2880), tile=(16, 64), dtype=torch.float32)
    yield call("unfold", tiles=meta(2, 1, 45, t, 64), heights=[t], widths=[2880])
