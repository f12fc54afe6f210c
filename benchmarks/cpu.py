"""Time minimoe's defaults against transformers on the CPU: first token, decoding and peak memory.

    python benchmarks/cpu.py [--model M] [--prompts 32 128] [--rounds 15]

Each engine has a process of its own. They take turns on each prompt, so that a busy moment does not fall on
one alone, and times are medians. For a CPU without bf16 instructions, set
ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from minimoe.checkpoint.files import resolve, weight_files

ENGINES = ("minimoe", "transformers bfloat16", "transformers float32")
Generate = Callable[[list[int], int], object]  # a prompt, and how many tokens to add greedily


@functools.cache
def start(engine: str, folder: Path) -> Generate:
    if engine == "minimoe":
        from minimoe import LLM, SamplingParams

        llm = LLM(str(folder), device="cpu")
        return lambda ids, count: llm.generate(
            {"prompt_token_ids": ids},
            SamplingParams(temperature=0, max_tokens=count, ignore_eos=True),
            use_tqdm=False,
        )
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=engine.split()[1])
    return lambda ids, count: model.generate(
        torch.tensor([ids]), do_sample=False, min_new_tokens=count, max_new_tokens=count
    )


def seconds(engine: str, folder: Path, prompt: list[int], count: int) -> float:
    generate = start(engine, folder)
    began = time.perf_counter()
    generate(prompt, count)
    return time.perf_counter() - began


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def sample_text(folder: Path) -> list[int]:
    """Real text, which favours some experts as random tokens do not: Python's own language reference."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    text = " ".join(" ".join(topics.values()).split())
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 128], help="their lengths")
    parser.add_argument("--tokens", type=int, default=16, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    folder = resolve(args.model)
    text = sample_text(folder)
    trials = [*((length, 1) for length in args.prompts), (1, args.tokens)]  # every step of the last decodes
    if min(*args.prompts, args.tokens, args.rounds) < 1:
        parser.error("counts must be positive")
    if (args.rounds + 1) * (sum(args.prompts) + 1) > len(text):
        parser.error(f"all rounds' prompts, and a warm-up's, must fit in {len(text)} tokens")

    times: dict[str, list[float]] = {engine: [] for engine in ENGINES}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        children = {engine: stack.enter_context(ProcessPoolExecutor(1, spawn)) for engine in ENGINES}
        for length, count in trials * (1 + args.rounds):
            prompt, text = text[:length], text[length:]  # never the same twice: no prefix cache helps
            for engine, child in children.items():
                times[engine].append(child.submit(seconds, engine, folder, prompt, count).result() / count)
        peaks = {engine: child.submit(peak_bytes).result() for engine, child in children.items()}

    stored = sum((folder / file).stat().st_size for file in weight_files(folder))
    columns = ["Engine", *(f"First token after {n:,}" for n in args.prompts), "Decoding", "Peak memory"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for engine, peak in peaks.items():
        warm = times[engine][len(trials) :]
        *first, decode = (statistics.median(warm[i :: len(trials)]) for i in range(len(trials)))
        cells = [engine, *(f"{s:.2f} s" for s in first), f"{1 / decode:.2f} tokens/s"]
        print("|", " | ".join(cells), f"| {peak / 1e9:.2f} GB ({peak / stored:.2f} x the checkpoint) |")


if __name__ == "__main__":
    main()
