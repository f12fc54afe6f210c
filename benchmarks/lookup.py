"""What the n-gram drafter gains on real Granite, on the CPU: one JSON line a task.

    python benchmarks/lookup.py [--drafts N] [--dtype float32]

Each answer is greedy, and is compared with that of plain decoding. Speed is by this process's CPU time,
without the prompt. The last line says how often the 4-bit head that MTP drafts with picks the model's token.
"""

import argparse
import json
import time

import torch

from minimoe import LLM, SamplingParams, kernels
from minimoe.cli.arguments import DEFAULT_MODEL
from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.models.families.mtp import round_to_int4

CODE = '''def summarize(orders):
    """Return the total and the mean price of the orders that were paid."""
    paid = [order for order in orders if order["status"] == "paid"]
    total = sum(order["price"] * order["quantity"] for order in paid)
    mean = total / len(paid) if paid else 0.0
    return {"count": len(paid), "total": total, "mean": mean}'''
NOTICE = (
    "The library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve books "
    "at a time, and each loan lasts three weeks. A book that is returned late costs twenty cents for each "
    "day, up to the price of the book, and no new loan is made until the fee has been paid. The reading "
    "room on the second floor is kept silent."
)
TASKS = {  # asked to quote several sentences, Granite rewords them
    "code edit": "Rename `total` to `revenue`. Reply with the whole function only."
    f"\n\n```python\n{CODE}\n```",
    "quoted answer": f'Text: "{NOTICE}"\n\nWhat happens if a book is late? '
    "Extract the exact sentence from the text.",
    "paraphrase": f"{NOTICE}\n\nQuote, word for word, the sentences about borrowing and about late books.",
    "free prose": "Write a short story about a lighthouse keeper.",
}
GREEDY = SamplingParams(temperature=0, max_tokens=110)


def compare(engines: list[Engine], prompt: list[int], hidden: list[torch.Tensor]) -> dict[str, object]:
    """The plain engine and the other take turns, so that a busy machine slows both alike."""
    answers, seconds, steps = [[], []], [0.0, 0.0], [0, 0]
    drafted = engines[1].stats().draft_tokens
    for engine in engines:
        engine.reset_prefix_cache()  # a hit in one alone would round its prompt otherwise
        engine.add(0, prompt, GREEDY)
    while busy := [n for n in (0, 1) if engines[n].busy]:
        n = min(busy, key=lambda n: len(answers[n]))
        start = time.process_time()
        [output] = engines[n].step()
        seconds[n] += time.process_time() - start if answers[n] else 0
        steps[n] += 1
        answers[n] += output.token_ids
        if n == 0:
            hidden.append(engines[0]._loop.runner.sampler.hidden[0].clone())
    return {
        "tokens": len(answers[1]),
        "same": answers[0] == answers[1],
        "drafts": engines[1].stats().draft_tokens - drafted,
        "tokens_a_step": round(len(answers[1]) / steps[1], 2),
        "speed": round(seconds[0] / seconds[1], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()
    options = {"device": "cpu", "dtype": args.dtype, "kv_cache_tokens": 1024}
    llm = LLM(DEFAULT_MODEL, **options)
    plain = llm._session._engine
    model = plain._loop.runner.model
    config = {"method": "ngram", "num_speculative_tokens": args.drafts}
    drafting = Engine(DEFAULT_MODEL, EngineOptions(**options, speculative_config=config), decoder=model)
    hidden: list[torch.Tensor] = []
    for name, task in TASKS.items():
        [result] = llm.chat([{"role": "user", "content": task}], SamplingParams(max_tokens=1), use_tqdm=False)
        figures = compare([plain, drafting], list(result.prompt_token_ids), hidden)
        print(json.dumps({"task": name} | figures), flush=True)

    cheap = kernels.pack_weights(*round_to_int4(model.head), block=(1, 32))
    exact, rounded = (
        kernels.linear(torch.stack(hidden), w, out_dtype=torch.float32).argmax(1) for w in (model.head, cheap)
    )
    print(
        json.dumps(
            {"steps": len(exact), "cheap_head_agrees": round(float((exact == rounded).float().mean()), 3)}
        )
    )


if __name__ == "__main__":
    main()
