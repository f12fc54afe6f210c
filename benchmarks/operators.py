"""Times every operator beside torch, and gives its share of the card's limit.

    python benchmarks/operators.py [--only linear moe] [--match 19456] [--compile] [--json FILE]

The limit is the larger of a case's bytes at the speed of a plain copy, and its arithmetic at the
speed of a large cuBLAS product; both are measured first. A kernel that only reads can pass it a little.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path

import torch
from operators_cases import FAMILIES, Case, Result, copy_case, product_case
from operators_timing import time_calls

from minimoe.kernels.runtime import jit

CUDA = torch.device("cuda", 0)
FRESH_BYTES = 1 << 30  # a case takes turns among input sets until it has moved this much
LINE = "{:13}{:37}{:>8}{:>6}{:>8}{:>6}{:>8}{:>8}{:>8}{:>6}  {}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="families to time"
    )
    parser.add_argument("--match", type=re.compile, default="", help="only 'operator shape' lines that match")
    parser.add_argument(
        "--compile", action="store_true", help="time torch.compile too, which is slow to start"
    )
    parser.add_argument("--no-torch", action="store_true", help="time minimoe alone")
    parser.add_argument("--json", type=Path, help="also write the results here, for operators_chart.py")
    return parser.parse_args()


def compile_kernels(cases: list[Case], arch: str) -> None:
    """Side by side and beforehand, rather than one at a time as the cases come."""
    with jit.collecting(arch) as launched:
        for case in cases:
            case.build(torch.device("meta"), 0)["minimoe"]()
    jit.build(launched, arch, progress=sys.stderr.isatty())


def measure(case: Case, contenders: list[str]) -> dict[str, float]:
    """Microseconds a call, for those of the contenders that the case has."""
    torch.cuda.empty_cache()
    time.sleep(0.1)  # the driver wipes freed memory, which would take bandwidth from the first contender
    sets = [case.build(CUDA, turn) for turn in range(max(2, min(48, FRESH_BYTES // case.bytes)))]
    return {name: time_calls([calls[name] for calls in sets]) for name in contenders if name in sets[0]}


def describe(case: Case, result: Result) -> str:
    def shown(name: str) -> str:
        value = result.times.get(name)
        return "-" if value is None else f"{value:.{2 if value < 10 else 1}f}"

    ours = result.times["minimoe"]
    verdict = ""
    if case.goal and "torch" in result.times:
        verdict = f"{'met' if case.goal.met(result) else 'MISSED'}: {case.goal.text}"
    return LINE.format(
        case.operator,
        case.shape,
        shown("minimoe"),
        f"{case.bytes / ours / 1e6:.2f}",
        f"{case.flops / ours / 1e6:.1f}" if case.flops else "-",
        f"{result.limit / ours:.0%}",
        shown("torch"),
        shown("compile"),
        f"{result.speedup:.2f}" if len(result.times) > 1 else "-",
        case.peers or "-",
        verdict,
    ).rstrip()


def main() -> None:
    options = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    cases = [case for family in options.only for case in FAMILIES[family]()]
    cases = [case for case in cases if options.match.search(f"{case.operator} {case.shape}")]
    contenders = ["minimoe"] + ["torch"] * (not options.no_torch) + ["compile"] * options.compile
    compile_kernels(cases, jit.target(CUDA).arch)

    copy, product = copy_case((19_456, 2880), torch.bfloat16), product_case(8192, 8192, 8192)
    bytes_a_us = copy.bytes / measure(copy, ["torch"])["torch"]
    flops_a_us = product.flops / measure(product, ["torch"])["torch"]
    card = f"{torch.cuda.get_device_name(CUDA)}, torch {torch.__version__}"
    print(f"{card}: a copy moves {bytes_a_us / 1e6:.2f} TB/s, cuBLAS does {flops_a_us / 1e6:.0f} TFLOP/s")
    print("Times in microseconds. Peers: the best published for vLLM, SGLang and TensorRT-LLM on an H100.")
    print(
        LINE.format(
            "operator",
            "shape",
            "time",
            "TB/s",
            "TFLOP/s",
            "limit",
            "torch",
            "compile",
            "speedup",
            "peers",
            "goal",
        )
    )

    rows: list[dict[str, object]] = []
    for case in cases:
        result = Result(measure(case, contenders), max(case.bytes / bytes_a_us, case.flops / flops_a_us))
        print(describe(case, result), flush=True)
        facts = {name: getattr(case, name) for name in ("operator", "shape", "bytes", "flops", "peers")}
        rows.append(facts | result._asdict())
        if options.json:  # after each case, so that an interrupted run leaves its results
            options.json.write_text(json.dumps({"card": card, "results": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
