"""Small random checkpoints of every family, and transformers as the reference for any checkpoint.

    folder = write_checkpoint(tmp_path, "gpt_oss")               # gpu=True: shapes that the kernels take
    expected = reference_logprobs(load_reference(folder), ids)   # [len(ids), vocab]

They have no tokenizer, and no end token unless `eos_token_id=` gives one.
"""

import json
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
    "deepseek_v3": _DEEPSEEK
    | {
        "q_lora_rank": 48,
        "n_routed_experts": 16,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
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
}


def small_config(family, *, gpu=False, fp8=False, **changes):
    """A family's small config. `gpu` gives shapes that the kernels take; `changes` replace keys."""
    config = {"model_type": family} | _COMMON | FAMILIES[family]
    if gpu:
        config |= {key: value for key, value in _GPU_SHAPES.items() if key in config}
        if family == "qwen3_moe":
            config["head_dim"] = 128
        if family.startswith("deepseek"):
            config |= {"num_attention_heads": 16, "num_key_value_heads": 16}
        if config.get("q_lora_rank"):
            config["q_lora_rank"] = 192
    return config | ({"quantization_config": FP8} if fp8 else {}) | changes


def write_checkpoint(folder, family, *, gpu=False, fp8=False, seed=0, **changes):
    """Write `small_config`'s model, in its family's published layout, as one file. Return the folder."""
    config = small_config(family, gpu=gpu, fp8=fp8, **changes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        tensors = {name: t.cpu() for shard in synth_checkpoint.shards(config) for name, t in shard.items()}
    for name, tensor in tensors.items():  # let the context, not the last token alone, decide the next token
        if name.endswith("o_proj.weight_scale_inv" if fp8 else "o_proj.weight"):
            tensor *= 8
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _dequantized(folder, dtype, device):
    """Every tensor, decoded without any of minimoe's code."""
    tensors = {
        name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()
    }
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    e2m1 = torch.tensor(magnitudes + [-x for x in magnitudes], device=device)
    for name in list(tensors):
        if name.endswith("_scale_inv"):
            scales, stem = tensors.pop(name).to(device).float(), name.removesuffix("_scale_inv")
            values = tensors[stem].to(device).float()
            rows, columns = (torch.arange(size, device=device) // 128 for size in values.shape[-2:])
            tensors[stem] = (values * scales[..., rows[:, None], columns]).to(dtype).cpu()
        elif name.endswith("_blocks"):
            stem, experts = name.removesuffix("_blocks"), []
            for blocks, scales in zip(tensors.pop(name), tensors.pop(f"{stem}_scales"), strict=True):
                blocks, exponents = blocks.to(device).long(), scales.to(device).float() - 127
                values = (
                    e2m1[torch.stack([blocks % 16, blocks // 16], -1).flatten(2)] * 2 ** exponents[..., None]
                )
                experts.append(values.flatten(1).T.bfloat16())  # exact: a code has two significant bits
            tensors[stem] = torch.stack(experts).cpu()
    return tensors


def load_reference(folder, dtype=torch.float32, device="cpu"):
    """The checkpoint as a transformers model, with MXFP4 and FP8 weights decoded to `dtype`."""
    import transformers

    folder = Path(folder)
    values = json.loads((folder / "config.json").read_bytes())
    values.pop("quantization_config", None)
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=_dequantized(folder, dtype, device),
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
