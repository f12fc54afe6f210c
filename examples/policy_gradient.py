"""REINFORCE on a tiny random Qwen3-MoE: minimoe samples, transformers learns, and the weights flow back.

The reward is the share of a reply's tokens that are token 7. It runs on the CPU in seconds.
"""

import tempfile

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from minimoe import LLM, SamplingParams

CONFIG = Qwen3MoeConfig(
    vocab_size=8,
    hidden_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=64,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    max_position_embeddings=64,
)
PROMPTS = [[0, token] for token in range(4)]
PARAMS = SamplingParams(n=8, max_tokens=3, temperature=0.8, logprobs=0)


def train(steps=8):
    """Return each step's mean reward."""
    torch.manual_seed(0)
    policy = Qwen3MoeForCausalLM(CONFIG)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)
        llm = LLM(folder, skip_tokenizer_init=True, logprobs_mode="processed_logprobs", seed=0)

    history = []
    for step in range(steps):
        results = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
        llm.sleep(level=2)  # on a GPU, the trainer now has the memory

        choices = [choice for result in results for choice in result.outputs]
        prompts = torch.tensor(PROMPTS).repeat_interleave(PARAMS.n, 0)
        replies = torch.tensor([choice.token_ids for choice in choices])
        sampled = torch.tensor([choice.cumulative_logprob for choice in choices])
        rewards = (replies == 7).float().mean(1).view(len(PROMPTS), PARAMS.n)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()

        logits = policy(torch.cat([prompts, replies], 1)).logits[:, -PARAMS.max_tokens - 1 : -1]
        scored = (logits / PARAMS.temperature).log_softmax(-1).gather(2, replies[..., None]).sum((1, 2))
        ratios = (scored - sampled).exp()  # near 1: it corrects for the engine's bf16
        optimizer.zero_grad()
        (-ratios * advantages).mean().backward()
        optimizer.step()

        llm.wake_up(tags=["weights"])
        llm.load_weights(policy.named_parameters())
        llm.wake_up(tags=["kv_cache"])
        history.append(rewards.mean().item())
        print(f"step {step}: reward {history[-1]:.2f}, mean ratio {ratios.mean().item():.3f}")
    llm.close()
    return history


if __name__ == "__main__":
    train()
