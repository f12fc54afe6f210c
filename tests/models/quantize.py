"""Quantises a checkpoint as each tool does: by the compressed-tensors package, or by the format's arithmetic.

A packer takes a float32 matrix. It returns the tensors to store, and the matrix that they stand for.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

PROJECTIONS = r".*(_proj|_proj_with_mqa|in_proj_(qkv|z|qkvz))"


def compressed(layout, **weights):
    """A packer, with the `weights` entry of its config."""

    @torch.compiler.set_stance("force_eager")  # compiling the package's packers takes minutes
    def pack(matrix):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        args = QuantizationArgs(**weights)
        blocks = matrix.reshape(1, 1, -1) if args.strategy == "tensor" else matrix[:, None]
        if args.group_size and args.group_size > 0:
            blocks = matrix.unflatten(1, (-1, args.group_size))
        if args.strategy == "block":
            blocks = matrix.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
        scalar = generate_gparam(matrix.min(), matrix.max()) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), args, scalar)
        if args.strategy == "tensor":
            scale, zero = scale.view(1), zero.view(1)
        state = {"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}
        if scalar is not None:
            state["weight_global_scale"] = scalar
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        stored = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        return stored, fake_quantize(matrix, scale, zero, args, global_scale=scalar)

    pack.scheme = {"format": layout, "weights": weights}
    return pack


def int4(size=32, symmetric=True):
    shape = {"strategy": "group", "group_size": size} if size > 0 else {"strategy": "channel"}
    return compressed("pack-quantized", type="int", num_bits=4, symmetric=symmetric, **shape)


def fp8(strategy):
    shape = {"block_structure": [128, 128]} if strategy == "block" else {}
    return compressed("float-quantized", type="float", num_bits=8, strategy=strategy, **shape)


nvfp4 = compressed(
    "nvfp4-pack-quantized",
    type="float",
    num_bits=4,
    strategy="tensor_group",
    group_size=16,
    scale_dtype="float8_e4m3fn",
    zp_dtype="float8_e4m3fn",
)


def modelopt_nvfp4(matrix):
    stored, values = nvfp4(matrix)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.tensor(0.01),
    }, values


def modelopt_fp8(matrix):
    stored, values = fp8("tensor")(matrix)
    scales = {"weight_scale": stored["weight_scale"][0], "input_scale": torch.tensor(0.01)}
    return {"weight": stored["weight"]} | scales, values


def _round_to_int4(matrix, size):
    """Codes, zeros and scales with the input's dimension first, each column's block, and the matrix."""
    index = torch.arange(matrix.shape[1]) // (size if size > 0 else matrix.shape[1])
    blocks = matrix.T.split(index.bincount().tolist())
    low = torch.stack([block.amin(0) for block in blocks]).clamp(max=0)
    scales = ((torch.stack([block.amax(0) for block in blocks]) - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (matrix.T / scales[index] + zeros[index]).round().clamp(0, 15)
    return codes, zeros, scales, index, ((codes - zeros[index]) * scales[index].float()).T


def _words(codes, order=range(8)):
    """Pack along the last dimension: nibble i of a word takes code `order[i]` of its eight."""
    return sum(codes[:, source::8].long() << 4 * nibble for nibble, source in enumerate(order)).int()


def awq(size):
    def pack(matrix):
        codes, zeros, scales, _, values = _round_to_int4(matrix, size)
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}, values

    return pack


def gptq(size, v2=False):
    def pack(matrix):
        codes, zeros, scales, index, values = _round_to_int4(matrix, size)
        stored = {
            "qweight": _words(codes.T).T,
            "qzeros": _words(zeros if v2 else zeros - 1),
            "scales": scales,
        }
        return stored | {"g_idx": index.int(), "bias": torch.zeros(len(matrix))}, values

    return pack


def compressed_config(packers):
    schemes = [{"targets": [f"re:{pattern}$"]} | packer.scheme for pattern, packer in packers.items()]
    return {
        "quant_method": "compressed-tensors",
        "format": schemes[0]["format"] if len(schemes) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": scheme for number, scheme in enumerate(schemes)},
    }


def _one_by_one(tensors):
    """Quantising tools store fused experts, Granite's among them, as modules of their own."""
    for name, tensor in tensors.items():
        name = name.replace("input_linear.weight", "experts.gate_up_proj")
        name = name.replace("output_linear.weight", "experts.down_proj")
        stem, _, product = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if product == "gate_up_proj" else [product]
        for expert, stack in enumerate(tensor):
            for part, matrix in zip(parts, stack.chunk(len(parts)), strict=True):
                yield f"{stem}.{expert}.{part}.weight", matrix


def quantize(source, folder, packers, config=None, twin=None):
    """Write `source` to `folder`, with each module packed by the first of `packers` that matches it.

    `twin` gets a plain float32 checkpoint of what the packed tensors stand for.
    """
    stored, plain = {}, {}
    tensors = {name: t for file in source.glob("*.safetensors") for name, t in load_file(file).items()}
    for name, tensor in _one_by_one(tensors):
        module = name.removesuffix(".weight")
        pack = next((pack for pattern, pack in packers.items() if re.fullmatch(pattern, module)), None)
        own, values = pack(tensor.float()) if pack else ({}, tensor)
        stored |= {f"{module}.{key}": t for key, t in own.items()} or {name: tensor}
        if twin:
            plain[name] = values
    values = json.loads((source / "config.json").read_text())
    scheme = {"quantization_config": config or compressed_config(packers)}
    for out, tensors, more in (folder, stored, scheme), (twin, plain, {}):
        if out:
            shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
            copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
            save_file(copies, out / "model.safetensors")
            (out / "config.json").write_text(json.dumps(values | more))
    return folder
