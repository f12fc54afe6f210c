"""Time minimoe's defaults against transformers on the CPU: first token, decoding and peak memory.

    python benchmarks/cpu.py [--model M] [--prompts 32 128 1024] [--rounds 3]

Each engine runs in a process of its own, in turns, so that a busy moment does not fall on one alone.
Times are the best seen, after a warm-up. For a CPU without bf16 instructions, set
ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from minimoe.models.files import resolve, weight_files

ENGINES = ("minimoe", "transformers bfloat16", "transformers float32")
Generate = Callable[[list[int], int], object]  # a prompt, and how many tokens to add greedily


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


def measure(engine: str, folder: Path, text: list[int], prompts: list[int], tokens: int) -> list[float]:
    """Seconds to each prompt's first token, seconds for a decoded token, and peak bytes."""
    generate = start(engine, folder)

    def seconds(length: int, count: int) -> float:
        ids, text[:] = text[:length], text[length:]  # never the same prompt twice: no prefix cache helps
        began = time.perf_counter()
        generate(ids, count)
        return time.perf_counter() - began

    seconds(64, 2)
    first = [min(seconds(length, 1) for _ in range(2)) for length in prompts]
    decode = (seconds(4, 1 + tokens) - seconds(4, 1)) / tokens
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [*first, decode, peak]


def sample_text(folder: Path) -> list[int]:
    """Real text, which favours some experts as random tokens do not: Python's own language reference."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    text = " ".join(" ".join(topics.values()).split())
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 128, 1024], help="their lengths")
    parser.add_argument("--tokens", type=int, default=48, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = resolve(args.model)
    text = sample_text(folder)
    if min(*args.prompts, args.tokens, args.rounds) < 1 or 2 * sum(args.prompts) + 72 > len(text):
        parser.error(f"counts must be positive, and the prompts at most {len(text) // 2 - 36} tokens in all")

    runs: dict[str, list[list[float]]] = {engine: [] for engine in ENGINES}
    for _ in range(args.rounds):
        for engine in ENGINES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                runs[engine].append(
                    child.submit(measure, engine, folder, text, args.prompts, args.tokens).result()
                )

    stored = sum((folder / file).stat().st_size for file in weight_files(folder))
    columns = ["Engine", *(f"First token after {n:,}" for n in args.prompts), "Decoding", "Peak memory"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for engine, results in runs.items():
        *times, peaks = zip(*results, strict=True)
        *first, decode = map(min, times)
        memory = f"{max(peaks) / 1e9:.2f} GB ({max(peaks) / stored:.2f} x the checkpoint)"
        print(
            "|",
            " | ".join([engine, *(f"{s:.2f} s" for s in first), f"{1 / decode:.1f} tokens/s", memory]),
            "|",
        )


if __name__ == "__main__":
    main()
