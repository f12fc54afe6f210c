"""The bf16 accuracy bound, over every way in which the engine can come to a token."""

import random
from dataclasses import replace

import torch

from minimoe.engine.params import SamplingParams
from minimoe.models.batch import StateSpec
from tests.checkpoints import load_reference
from tests.engine.drive import run, runner_of, start

BOUND = 1.5  # times the mean logprob error of transformers' own bf16
TOP = 8


def scenarios(folder, device, long):
    """Each scenario's answers. `long` is a prompt length that is run in one step."""
    engine = start(
        folder, device=device, max_num_seqs=32, max_num_batched_tokens=long + 8, kv_cache_tokens=3072
    )
    draw = random.Random(0)

    def text(length):
        return draw.choices(range(engine.limits.vocab_size), k=length)

    def ask(prompt, new, **more):
        seed = draw.getrandbits(32)
        return prompt, SamplingParams(max_tokens=new, seed=seed, logprobs=TOP, ignore_eos=True, **more)

    # A hybrid's hits end on a snapshot, and its few states let fewer requests compete for the pages.
    hybrid = any(isinstance(spec, StateSpec) for spec in runner_of(engine).model.cache_specs)
    shared = text(300)
    answers = {
        "scored prompt": run(engine, [ask(text(long + 100), 8, prompt_logprobs=TOP)]),
        "prefill": run(engine, [ask(text(n), 1) for n in (128, 500, *(2 + i % 30 for i in range(126)))]),
        "lone decode": run(engine, [ask(shared, 200)]),
        "batch decode": run(engine, [ask(text(120), 3 * n) for n in range(1, 19)]),
        "mixed": run(engine, [ask(text(draw.randint(2, 200)), 16) for _ in range(20)], staggered=True),
        "prefix hit": run(engine, [ask(shared, 1)])
        + run(engine, [ask(shared + text(n), 24) for n in range(10)]),
    }
    assert all(answer.cached == (256 if hybrid else 288) for answer in answers["prefix hit"][1:])
    before = engine.stats().preemptions
    answers["preempted"] = run(engine, [ask(text(150 if hybrid else 60), 90) for _ in range(32)])
    assert engine.stats().preemptions > before
    assert engine.stats().pages_used == 0
    engine.close()
    return answers


@torch.inference_mode()
def reference_values(model, answers):
    """The model's logprobs for each token that the answers report, flat and in their order."""
    values, pending = [], list(answers)
    while pending:
        batch = [pending.pop(0)]
        while pending and (len(batch) + 1) * max(map(length, [*batch, pending[0]])) <= 2048:
            batch.append(pending.pop(0))
        width = max(map(length, batch))
        ids = [answer.prompt + answer.tokens + [0] * (width - length(answer)) for answer in batch]
        logits = model(torch.tensor(ids, device=model.device), use_cache=False).logits
        for row, answer in zip(logits, batch, strict=True):
            tokens = torch.tensor([[e.token_id, *e.top_ids] for e in entries(answer)], device=model.device)
            end = length(answer) - 1
            values.append(row[end - len(tokens) : end].float().log_softmax(-1).gather(1, tokens).flatten())
    return torch.cat(values).cpu()


def length(answer):
    return len(answer.prompt) + len(answer.tokens)


def entries(answer):
    return (answer.prompt_logprobs or [None])[1:] + answer.logprobs


def check_accuracy(folder, device, long):
    check_answers(folder, device, scenarios(folder, device, long))


def check_long_prompt(folder, device, length):
    """A prompt in one step and in chunks that end off the multiples of 64, and the decoding after it."""
    answers = {}
    for name, budget in ("one step", length), ("chunks", length // 8):
        engine = start(
            folder, device=device, max_num_seqs=1, max_num_batched_tokens=budget, kv_cache_tokens=2 * length
        )
        prompt = random.Random(0).choices(range(engine.limits.vocab_size), k=length)
        params = SamplingParams(max_tokens=200, seed=0, logprobs=TOP, prompt_logprobs=TOP, ignore_eos=True)
        [answer] = run(engine, [(prompt, params)])
        engine.close()
        answers |= {name: [answer], f"after {name}": [replace(answer, prompt_logprobs=None)]}
    check_answers(folder, device, answers)


def check_answers(folder, device, answers):
    """`answers` is a list for each scenario's name."""
    model = load_reference(folder, torch.float32, device)
    exact = {name: reference_values(model, own) for name, own in answers.items()}
    for name, parameter in model.named_parameters():  # as a load in bf16 does: RoPE's buffers stay float32
        if not any(kept in name for kept in model._keep_in_fp32_modules_strict or ()):
            parameter.data = parameter.data.bfloat16()
    ratios = {}
    for name, own in answers.items():
        ours = torch.tensor([[e.logprob, *e.top_logprobs] for answer in own for e in entries(answer)])
        error = (ours.flatten() - exact[name]).abs().mean().item()
        theirs = (reference_values(model, own) - exact[name]).abs().mean().item()
        ratios[name] = error / theirs
        print(
            f"{name:>14}: {len(ours):4} tokens, error {error:.4f}, in bf16 {theirs:.4f}: {ratios[name]:.2f}"
        )
    assert all(ratio <= BOUND for ratio in ratios.values()), ratios
