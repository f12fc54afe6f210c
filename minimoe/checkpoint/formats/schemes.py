"""Which format each matrix has, by a checkpoint's `quantization_config`. Whatever cannot run is refused."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from minimoe.checkpoint.config import Config
from minimoe.checkpoint.files import read_json
from minimoe.checkpoint.formats.base import PLAIN, Format
from minimoe.checkpoint.formats.fp4 import Mxfp4, Nvfp4
from minimoe.checkpoint.formats.fp8 import Fp8Blocks, Fp8Rows
from minimoe.checkpoint.formats.int4 import KERNEL_COLUMNS, WHOLE_ROW, Awq, Gptq, Int4

# Scales for quantised activations and caches, and what a format's other tensors imply.
_SPARES = r".*[._](input_scale|input_global_scale|input_zero_point|[qkv]_scale|kv_scale|weight_shape)"
_MODELOPT = {
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
    "FP8": Fp8Rows(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Rows(),
}


class Rule:
    """The format of the modules that `targets` name: by a run of their dotted name, a glob or "re:..."."""

    def __init__(self, format: Format, targets: Sequence[str] = ("Linear",)) -> None:
        self.format = format
        self.everywhere = "Linear" in targets
        self._names = set(targets)
        self._patterns = [re.compile(x[3:]) for x in targets if x.startswith("re:")]
        self._patterns += [re.compile(fnmatch.translate(x)) for x in targets if "*" in x and x[:3] != "re:"]

    def covers(self, module: str, runs: set[str]) -> bool:
        return self.everywhere or bool(runs & self._names) or any(p.match(module) for p in self._patterns)


class Quantization:
    """Rules, of which the first that covers a module gives its format."""

    def __init__(self, rules: Sequence[Rule] = (), spares: str = _SPARES) -> None:
        self._rules = sorted(rules, key=lambda rule: rule.everywhere)
        self._known: dict[str, Format] = {}
        self.formats = list(dict.fromkeys(rule.format for rule in rules))
        self.spares = spares  # a pattern for the tensors that are not needed

    def format(self, name: str) -> Format:
        """The format of the matrix whose plain tensor is `name`. A layer's first expert speaks for all."""
        module = re.sub(r"\.experts\.\d+\.", ".experts.0.", name).removesuffix(".weight")
        if module not in self._known:
            words = module.split(".")
            runs = {".".join(words[i:j]) for i, j in itertools.combinations(range(len(words) + 1), 2)}
            self._known[module] = next((r.format for r in self._rules if r.covers(module, runs)), PLAIN)
        return self._known[module]


def read_quantization(config: Config, folder: Path) -> Quantization:
    if "quantization_config" in config:
        section = config.section("quantization_config")
        default = "modelopt" if "quant_algo" in section else None
        method = section.choice("quant_method", sorted(_METHODS), default)
    elif (path := folder / "hf_quant_config.json").is_file():  # where older ModelOpt releases have it
        section = Config(read_json(path), path).section("quantization")
        method = "modelopt"
    else:
        return Quantization()
    if method == "mxfp4" and config.text("model_type") != "gpt_oss":
        raise section.error("quant_method", "only gpt_oss is supported in MXFP4")
    try:
        rules = list(_METHODS[method](section))
    except re.error as error:
        raise section.error("quant_method", f"its pattern {error.pattern!r} is faulty: {error}") from None
    # AutoGPTQ writes a bias of zeros for a module that has none.
    return Quantization(rules, rf"{_SPARES}|.*\.bias" if method == "gptq" else _SPARES)


def _unquantized(section: Config, *keys: str) -> Rule:
    """The modules that `keys` list, and the head unless the config says that it is quantised."""
    head = [] if section.flag("lm_head") else ["lm_head"]
    return Rule(PLAIN, [*head, *(name for key in keys for name in section.items(key, str))])


def _block(section: Config, key: str = "group_size", default: int | None = None) -> int:
    size = section.size(key, default, least=-1)
    if size != -1 and (size == 0 or size % KERNEL_COLUMNS):
        raise section.error(key, f"it must be a multiple of {KERNEL_COLUMNS}, or -1 for whole rows")
    return WHOLE_ROW if size == -1 else size


def _mxfp4(section: Config) -> Iterator[Rule]:
    yield Rule(Mxfp4(), ["experts"])


def _fp8(section: Config) -> Iterator[Rule]:
    section.choice("fmt", ["e4m3"], "e4m3")
    section.choice("activation_scheme", ["dynamic", "static"], "dynamic")
    yield _unquantized(section, "modules_to_not_convert", "ignored_layers")
    if "weight_block_size" in section:
        section.choice("weight_block_size", [[Fp8Blocks.block] * 2])
    yield Rule(Fp8Blocks() if "weight_block_size" in section else Fp8Rows())


def _modelopt(section: Config) -> Iterator[Rule]:
    def scheme(section: Config) -> Format:
        format = _MODELOPT[section.choice("quant_algo", _MODELOPT)]
        if isinstance(format, Nvfp4):
            section.choice("group_size", [format.block], format.block)
        return format

    yield Rule(PLAIN, section.items(section.pick("ignore", "exclude_modules"), str))
    if section.choice("quant_algo", [*_MODELOPT, "MIXED_PRECISION"]) != "MIXED_PRECISION":
        yield Rule(scheme(section))
        return
    modules = {name: scheme(own) for name, own in section.sections("quantized_layers").items()}
    for format in dict.fromkeys(modules.values()):
        yield Rule(format, [name for name in modules if modules[name] == format])


def _compressed_tensors(section: Config) -> Iterator[Rule]:
    section.section("sparsity_config").choice("format", ["dense"], "dense")
    if section.section("transform_config").sections("config_groups"):
        raise section.error("transform_config", "rotated weights are not supported")
    layouts = ["pack-quantized", "nvfp4-pack-quantized", "float-quantized", "naive-quantized", "dense"]
    section.choice("format", [*layouts, "mixed-precision"], "dense")
    yield Rule(PLAIN, section.items("ignore", str))
    for scheme in section.sections("config_groups").values():
        if "weights" in scheme:
            scheme.choice("format", layouts, "dense")
            yield Rule(_compressed_format(scheme.section("weights")), scheme.items("targets", str))


def _compressed_format(weights: Config) -> Format:
    weights.choice("actorder", [False, "weight", "static"], False)  # the others reorder the columns
    if weights.choice("type", ["int", "float"], "int") == "int":
        weights.choice("num_bits", [4])
        by_row = weights.choice("strategy", ["group", "channel"], "group") == "channel"
        return Int4(block=WHOLE_ROW if by_row else _block(weights), symmetric=weights.flag("symmetric", True))
    if weights.choice("num_bits", [4, 8]) == 4:
        weights.choice("group_size", [Nvfp4.block])
        return Nvfp4(key="weight_packed", scalar_key="weight_global_scale", divides=True)
    if weights.choice("strategy", ["tensor", "channel", "block"], "tensor") != "block":
        return Fp8Rows()
    weights.choice("block_structure", [[Fp8Blocks.block] * 2])
    return Fp8Blocks(scale_key="weight_scale")


def _awq(section: Config) -> Iterator[Rule]:
    section.choice(section.pick("bits", "w_bit"), [4])
    section.choice(section.pick("version", "format"), ["gemm", "GEMM"], "gemm")
    section.choice("zero_point", [True], True)
    yield _unquantized(section, "modules_to_not_convert")
    yield Rule(Awq(block=_block(section, section.pick("group_size", "q_group_size"), 128)))


def _gptq(section: Config) -> Iterator[Rule]:
    version = section.choice(section.pick("checkpoint_format", "format"), ["gptq", "gptq_v2"], "gptq")
    section.choice("pack_dtype", ["int32"], "int32")

    def scheme(own: Config) -> Format:
        own.setdefaults(group_size=section.size("group_size", 128, least=-1))
        own.choice("bits", [4], section.size("bits"))
        if own.flag("desc_act") and not own.flag("static_groups") and _block(own) != WHOLE_ROW:
            raise own.error("desc_act", "a g_idx that reorders the columns is not supported")
        return Gptq(block=_block(own), zeros_less_one=version == "gptq")

    yield _unquantized(section, "modules_to_not_convert")
    for pattern, own in section.sections("dynamic").items():  # "-:" exempts modules, and "+:" varies them
        exempt = pattern.startswith("-:")
        yield Rule(PLAIN if exempt else scheme(own), [f"re:{pattern.removeprefix('-:').removeprefix('+:')}"])
    yield Rule(scheme(section))


_METHODS: dict[str, Callable[[Config], Iterator[Rule]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
