"""Small random checkpoints of every family, and transformers as the reference for any checkpoint.

    folder = write_checkpoint(tmp_path, "gpt_oss")               # gpu=True: shapes that the kernels take
    expected = reference_logprobs(load_reference(folder), ids)   # [len(ids), vocab]

They have no tokenizer, and no end token unless `eos_token_id=` gives one.
"""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import synth_checkpoint

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}

_COMMON = {
    "vocab_size": 515,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "torch_dtype": "bfloat16",
}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
_DEEPSEEK_V3 = _DEEPSEEK | {
    "q_lora_rank": 48,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "num_experts": 6,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
FAMILIES = {
    "granitemoe": {
        "num_local_experts": 6,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "gpt_oss": {
        "num_local_experts": 6,
        "head_dim": 16,
        "attention_bias": True,
        "sliding_window": 24,
        "swiglu_limit": 2.0,
        "rope_scaling": YARN | {"truncate": False},
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3_moe": {"num_experts": 6, "head_dim": 32, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 6},
    "deepseek_v2": _DEEPSEEK
    | {
        "q_lora_rank": None,
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe_lite": _DEEPSEEK_V3 | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8},
    "glm4_moe": {
        "head_dim": 24,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 6,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
    },
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "gemma4_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 24,
        "head_dim": 12,
        "global_head_dim": 40,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
        "final_logit_softcapping": 6.0,
        "tie_word_embeddings": True,
    },
}
_GPU_SHAPES = {
    "hidden_size": 256,
    "intermediate_size": 320,
    "moe_intermediate_size": 128,
    "head_dim": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 128,
    "global_head_dim": 512,
}
_GPU_HEADS = {
    "qwen3_moe": 128,
    "glm4_moe": 128,
    "qwen3_5_moe_text": 256,
    "qwen3_next": 256,
    "gemma4_text": 256,
}


def small_config(family, *, gpu=False, fp8=False, wrapped=False, **changes):
    """A family's small config. `gpu` gives shapes that the kernels take; `changes` replace keys.

    `wrapped` puts it under `text_config`, as a release with a vision tower does.
    """
    config = {"model_type": family} | _COMMON | FAMILIES[family]
    if gpu:
        config |= {key: value for key, value in _GPU_SHAPES.items() if key in config}
        if family in _GPU_HEADS:
            config["head_dim"] = _GPU_HEADS[family]
        if "kv_lora_rank" in config:
            config |= {"num_attention_heads": 16, "num_key_value_heads": 16}
        if config.get("q_lora_rank"):
            config["q_lora_rank"] = 192
    config |= ({"quantization_config": FP8} if fp8 else {}) | changes
    if not wrapped:
        return config
    scheme = config.pop("quantization_config", None)
    outer = {"model_type": family.removesuffix("_text"), "text_config": config}
    return outer | ({"quantization_config": scheme} if scheme else {})


def write_checkpoint(folder, family, *, gpu=False, fp8=False, seed=0, mtp=False, **changes):
    """Write `small_config`'s model, in its family's published layout, as one file. Return the folder."""
    config = small_config(family, gpu=gpu, fp8=fp8, **changes)
    if mtp and "n_routed_experts" in config:
        config["num_nextn_predict_layers"] = 1
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        tensors = {
            name: t.cpu().clone()
            for shard in synth_checkpoint.shards(config, mtp)
            for name, t in shard.items()
        }
    for name, tensor in tensors.items():  # let the context, not the last token alone, decide the next token
        if (
            re.search(r"\.(o|out)_proj\.weight" + ("_scale_inv$" if fp8 else "$"), name)
            and tensor.itemsize > 1
        ):
            tensor *= 8
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _nibbles(packed):
    packed = packed.view(torch.uint8).int()
    return torch.stack([packed % 16, packed // 16], -1).flatten(-2)


def _dequantized(folder, dtype, device):
    """Every tensor, in the formats that `synth_checkpoint` writes, decoded without any of minimoe's code."""
    tensors = {
        name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()
    }
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    e2m1 = torch.tensor(magnitudes + [-x for x in magnitudes], device=device)

    def take(name):
        return tensors.pop(name).to(device)

    def scaled(values, scales):
        return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)

    for name in list(tensors):
        if name.endswith("_scale_inv"):
            scales, stem = take(name).float(), name.removesuffix("_scale_inv")
            values = take(stem).float()
            rows, columns = (torch.arange(size, device=device) // 128 for size in values.shape[-2:])
            tensors[stem] = (values * scales[..., rows[:, None], columns]).to(dtype).cpu()
        elif name.endswith("_blocks"):
            stem, experts = name.removesuffix("_blocks"), []
            for blocks, scales in zip(take(name), take(f"{stem}_scales"), strict=True):
                values = scaled(e2m1[_nibbles(blocks.flatten(1))], 2 ** (scales.float() - 127))
                experts.append(values.T.bfloat16())  # exact: a code has two significant bits
            tensors[stem] = torch.stack(experts).cpu()
        elif name.endswith(".weight_scale"):
            stem = name.removesuffix("_scale")
            if f"{stem}_packed" in tensors:
                values = scaled(_nibbles(take(f"{stem}_packed")) - 8, take(name))
            elif f"{name}_2" in tensors:
                values = scaled(e2m1[_nibbles(take(stem))], take(name)) * take(f"{name}_2")
            else:
                values = take(stem).float() * take(name)
            tensors[stem] = values.to(dtype).cpu()
    return {name: t for name, t in tensors.items() if not name.endswith(("input_scale", "weight_shape"))}


def _fuse_experts(tensors):
    """transformers does not fuse them by itself in the families that it publishes fused."""
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        stem = first.removesuffix(".0.down_proj.weight")
        count = sum(name.startswith(f"{stem}.") for name in tensors) // 3
        for fused, parts in ("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"]):
            rows = torch.cat(
                [tensors.pop(f"{stem}.{e}.{x}_proj.weight") for e in range(count) for x in parts]
            )
            tensors[f"{stem}.{fused}"] = rows.unflatten(0, (count, -1))


def load_reference(folder, dtype=torch.float32, device="cpu"):
    """The checkpoint's language model in transformers, with quantised weights decoded to `dtype`."""
    import transformers

    folder = Path(folder)
    values = json.loads((folder / "config.json").read_bytes())
    values = values.get("text_config", values)
    values.pop("quantization_config", None)
    if values["model_type"] == "kimi_k2":
        values["model_type"] = "deepseek_v3"
    tensors = {
        name.replace(".language_model", ""): t for name, t in _dequantized(folder, dtype, device).items()
    }
    next_layer = ("mtp.", f"model.layers.{values['num_hidden_layers']}.")
    tensors = {name: t for name, t in tensors.items() if not name.startswith(next_layer)}
    if values["model_type"].endswith(("_text", "granitemoe")):
        _fuse_experts(tensors)
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    if "swiglu_limit" in values:  # transformers 5.17 clamps at 7 whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = values["swiglu_limit"]
    return model.to(device).eval()


@torch.inference_mode()
def reference_logprobs(model, ids):
    """[len(ids), vocab] float32 on the CPU: row i is the distribution of the token after ids[i]."""
    logits = model(torch.tensor([list(ids)], device=model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()
