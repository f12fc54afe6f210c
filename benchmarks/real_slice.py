"""Check the kernels on real values, which are far from normal: a slice of a late Granite layer.

    python benchmarks/real_slice.py capture FILE    # needs the model, and no GPU; writes about 21 MB
    python benchmarks/real_slice.py check FILE      # needs the file and a GPU

The slice holds the layer's attention, its router, its busiest experts, and its input on real text.
`check` prints the kernels' errors against float32 beside those of plain torch in bf16, and fails
if a mean error is more than 1.5 times as large.
"""

import argparse
import itertools
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parent.parent))

from minimoe import kernels
from minimoe.checkpoint.files import resolve
from minimoe.models.batch import Batch
from minimoe.models.mixers.attention import GQA
from minimoe.models.parts import Linear

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER, TOKENS, EXPERTS, DECODED = 20, 768, 4, 64
HEADS, KV_HEADS, TOP_K, EPS, ATTENTION_SCALE, RESIDUAL_SCALE = 16, 8, 8, 1e-6, 1 / 64, 0.22  # the model's
Tensors = dict[str, Tensor]


@torch.inference_mode()
def capture(path: Path) -> None:
    import transformers

    folder = resolve(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
    ids = transformers.AutoTokenizer.from_pretrained(folder)(topics["for"] + topics["try"]).input_ids[:TOKENS]
    layer, seen = model.layers[LAYER], {}
    attention, moe = layer.self_attn, layer.block_sparse_moe
    layer.input_layernorm.register_forward_pre_hook(lambda _, args: seen.update(input=args[0][0]))
    attention.register_forward_hook(lambda _, args, out: seen.update(attended=out[0][0]))
    moe.register_forward_pre_hook(lambda _, args: seen.update(routed=args[0][0]))
    model(torch.tensor([ids]), use_cache=False)

    choices = (seen["routed"] @ moe.router.weight.T).topk(TOP_K).indices
    busiest = choices.flatten().bincount(minlength=len(moe.router.weight)).argsort(descending=True)
    cos, sin = model.rotary_emb(seen["input"], torch.arange(len(ids))[None])
    tensors = {
        "input": seen["input"],
        "attention_norm": layer.input_layernorm.weight,
        "qkv": torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        "out": attention.o_proj.weight,
        "experts_norm": layer.post_attention_layernorm.weight,
        "router": moe.router.weight[busiest],
        "gate_up": moe.experts.gate_up_proj[busiest[:EXPERTS]],
        "down": moe.experts.down_proj[busiest[:EXPERTS]],
        "next_norm": model.layers[LAYER + 1].input_layernorm.weight,
    }
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    tensors["cos_sin"] = torch.cat([cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0]], 1)
    drift = errors(plain(tensors, torch.float32)["attention"], seen["attended"]).mean()
    if drift > 0.01:
        sys.exit(f"this script's float32 layer is {drift:.1%} away from transformers'")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    print(f"{path}: {path.stat().st_size:,} bytes; the input reaches {seen['input'].abs().max():,.0f}")


def plain(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """The slice as a torch user would write it, with none of minimoe's code."""
    t = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    cos, sin = t["cos_sin"].chunk(2, 1)

    def norm(x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[1:], t[name], EPS)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    heads = (norm(t["input"], "attention_norm") @ t["qkv"].T).unflatten(1, (HEADS + 2 * KV_HEADS, -1))
    q, k, v = heads.transpose(0, 1)[None].split([HEADS, KV_HEADS, KV_HEADS], 1)
    mixed = functional.scaled_dot_product_attention(
        rotate(q), rotate(k), v, is_causal=True, scale=ATTENTION_SCALE, enable_gqa=True
    )
    attended = mixed[0].transpose(0, 1).flatten(1) @ t["out"].T
    residual = t["input"] + RESIDUAL_SCALE * attended
    x = norm(residual, "experts_norm")
    logits, experts = (x @ t["router"].T).float().topk(TOP_K)
    mixture = torch.zeros_like(x)
    for expert in range(EXPERTS):
        gate, up = (x @ t["gate_up"][expert].T).chunk(2, 1)
        share = (logits.softmax(1) * (experts == expert)).sum(1, keepdim=True).to(dtype)
        mixture += share * ((functional.silu(gate) * up) @ t["down"][expert].T)
    residual = residual + RESIDUAL_SCALE * mixture
    return {
        "attention": attended,
        "experts": mixture,
        "residual": residual,
        "norm": norm(residual, "next_norm"),
    }


def ours(t: Tensors, cuts: list[int]) -> Tensors:
    """The slice on minimoe's kernels, in steps that end at `cuts`."""
    device, tokens = t["input"].device, len(t["input"])
    attention = GQA(
        Linear(t["qkv"]),
        Linear(t["out"]),
        t["cos_sin"],
        HEADS,
        KV_HEADS,
        t["cos_sin"].shape[1],
        ATTENTION_SCALE,
    )
    router = kernels.Router(t["router"], None, kernels.Gating(TOP_K), range(EXPERTS))
    gate_up = kernels.pack_weights(t["gate_up"], activation=kernels.SwiGLU())
    down = kernels.pack_weights(t["down"])
    pages = -(-tokens // kernels.PAGE_SIZE)
    cache = t["input"].new_full((pages, *attention.cache_spec.page_shape), torch.nan)

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    steps = []
    for start, end in itertools.pairwise([0, *cuts, tokens]):
        positions, live, table = ints(*range(start, end)), ints(end - start), ints(*range(pages))[None]
        rows = ints(0, end - start), ints(end), ints(0)
        plan = attention.plan(
            Batch(positions, positions, live, *rows, end - start > 1, [table], [positions], [0]), 0
        )
        x, residual = kernels.add_rms_norm(t["input"][start:end], None, t["attention_norm"], EPS)
        attended = attention(x, cache, plan)
        x, residual, weights, order = kernels.add_norm_route(
            attended, residual, t["experts_norm"], EPS, router, scale=RESIDUAL_SCALE, live=live
        )
        x = kernels.grouped_mlp(x, gate_up, down, order.offsets, order.source)
        normed, after = kernels.unpermute_add_rms_norm(
            x, order.rows, weights, residual, t["next_norm"], EPS, scale=RESIDUAL_SCALE
        )
        mixture = kernels.unpermute(x, order.rows, weights)  # by itself, since the residual would drown it
        steps.append({"attention": attended, "experts": mixture, "residual": after, "norm": normed})
    return {name: torch.cat([step[name] for step in steps]) for name in steps[0]}


def errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Each token's error, against the larger of its own length and the median token's."""
    lengths = exact.norm(dim=1)
    return (actual.float() - exact).norm(dim=1) / lengths.clamp(min=lengths.median())


@torch.inference_mode()
def check(path: Path, device: str) -> bool:
    tensors = load_file(path, device)
    exact, theirs = plain(tensors, torch.float32), plain(tensors, torch.bfloat16)
    tokens, peak = len(tensors["input"]), tensors["input"].abs().max()
    print(f"Relative error by token against float32, on {device}; the input reaches {peak:,.0f}")
    print("| Step | Output | minimoe: mean | worst | torch bf16: mean | worst |\n" + "|---" * 6 + "|")
    passed = True
    for step, cuts in ("prefill", []), ("decode", list(range(tokens - DECODED, tokens))):
        judged = slice(cuts[0] if cuts else 0, None)
        for name, result in ours(tensors, cuts).items():
            own, other = (errors(x, exact[name])[judged] for x in (result, theirs[name]))
            figures = (f"{figure:.2e}" for x in (own, other) for figure in (x.mean(), x.max()))
            print("|", " | ".join([step, name, *figures]), "|")
            passed &= bool(own.mean() <= 1.5 * other.mean())
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("capture").add_argument("file", type=Path)
    checking = commands.add_parser("check")
    checking.add_argument("file", type=Path)
    checking.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks the twins")
    args = parser.parse_args()
    if args.command == "capture":
        capture(args.file)
    elif not args.file.is_file():
        parser.error(f"{args.file} does not exist: write it with `capture`")
    elif args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU: --device cpu checks the kernels' twins")
    elif not check(args.file, args.device):
        sys.exit("a mean error is more than 1.5 times that of torch's bf16")
