"""What the n-gram drafter gains on real Granite, on the CPU: one JSON line a task.

    python benchmarks/lookup.py [--drafts N]

Each answer is greedy, in float32, and must equal that of plain decoding. Seconds are this process's CPU time,
without the prompt. The last line says how often the 4-bit head that MTP drafts with picks the model's token.
"""

import argparse
import json
import time

import torch

from minimoe import LLM, SamplingParams, kernels
from minimoe.cli.arguments import DEFAULT_MODEL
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
TASKS = {
    "code edit": "Rename `total` to `revenue`. Reply with the whole function only."
    f"\n\n```python\n{CODE}\n```",
    "quoted answer": f"{NOTICE}\n\nQuote, word for word, the sentences about borrowing and about late books.",
    "free prose": "Write a short story about a lighthouse keeper.",
}
GREEDY = SamplingParams(temperature=0, max_tokens=110)


def answers(llm: LLM, hidden: list[torch.Tensor]) -> dict[str, tuple[list[int], int, float]]:
    """Each task's tokens, its steps and its seconds. `hidden` gets the states that were sampled from."""
    results = {}
    for name, task in TASKS.items():
        tokens, times = [], []
        for piece in llm.stream([{"role": "user", "content": task}], GREEDY):
            tokens += piece.token_ids
            times.append(time.process_time())
            hidden.append(llm._session._engine._loop.runner.sampler.hidden[0].clone())
        results[name] = tokens, len(times), times[-1] - times[0]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--drafts", type=int, default=3)
    config = {"method": "ngram", "num_speculative_tokens": parser.parse_args().drafts}
    options = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 1024}
    hidden: list[torch.Tensor] = []
    with LLM(DEFAULT_MODEL, **options) as llm:
        plain = answers(llm, hidden)
        head = llm._session._engine._loop.runner.model.head
    with LLM(DEFAULT_MODEL, speculative_config=config, **options) as llm:
        for name, (tokens, steps, seconds) in answers(llm, []).items():
            figures = {"task": name, "tokens": len(tokens), "same": tokens == plain[name][0]}
            figures |= {
                "tokens_a_step": round(len(tokens) / steps, 2),
                "speed": round(plain[name][2] / seconds, 2),
            }
            print(json.dumps(figures), flush=True)

    cheap = kernels.pack_weights(*round_to_int4(head), block=(1, 32))
    exact, rounded = (kernels.linear(torch.stack(hidden), weight).argmax(1) for weight in (head, cheap))
    print(
        json.dumps(
            {"steps": len(exact), "cheap_head_agrees": round(float((exact == rounded).float().mean()), 3)}
        )
    )


if __name__ == "__main__":
    main()
