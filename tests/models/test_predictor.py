"""Each next-token layer (MTP) against transformers' own, as the engine runs it."""

import pytest
import torch
from transformers.modeling_layers import MtpModel

from minimoe import kernels
from minimoe.engine.params import SamplingParams
from minimoe.kernels.runtime.dispatch import intercepting
from minimoe.models.families.mtp import round_to_int4
from tests.checkpoints import load_reference
from tests.engine.drive import run, start
from tests.engine.speculating import always_draft, guessable_checkpoint
from tests.models.driver import IDS


def reference_layer(folder):
    """The model, and its next-token layer as transformers finds it in the files."""
    model = load_reference(folder)
    config, depth = model.config, model.config.num_hidden_layers
    config.name_or_path, config.num_mtp_layers = str(folder), 1
    config.mtp_layer_types, config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{depth}\."]
    return model, MtpModel.from_pretrained(model).float()


@torch.inference_mode()
def reference_drafts(model, mtp, ids, drafts):
    """The logits that each of `drafts` is drawn from, after `ids`. No cache is used."""
    hidden = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
    following = ids[1:]
    for draft in drafts:
        positions = torch.arange(len(following))[None]
        out = mtp.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([following]))
        yield model.lm_head(out[0, -1])
        hidden, following = torch.cat([hidden, out[:, -1:]], 1), [*following, draft]


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite"]
)
def test_drafts_are_those_of_transformers_after_chunks_and_rejections(family, tmp_path):
    kinds = ["linear_attention", "full_attention"]  # transformers takes its norms' class from the last layer
    changes = {"layer_types": kinds, "num_hidden_layers": 2} if "qwen" in family else {}
    folder = guessable_checkpoint(tmp_path, family, mtp=True, **changes)
    options = {"dtype": "float32", "kv_cache_tokens": 128, "max_num_batched_tokens": 12}
    engine = always_draft(start(folder, speculative_config={"method": "mtp"}, **options))
    passes = []

    def note(operator, *args, **kwargs):
        result = operator(*args, **kwargs)
        if operator is kernels.sample and not kwargs:
            passes.append((int(args[-1][0]), args[0][0], int(result[0])))
        return result

    with intercepting(note):
        [answer] = run(engine, [(IDS[:29], SamplingParams(max_tokens=20, seed=1, temperature=1.5))])
    model, mtp = reference_layer(folder)
    for first in range(0, 15, 3):
        positions, logits, drafts = zip(*passes[first : first + 3], strict=True)
        wanted = reference_drafts(model, mtp, (answer.prompt + answer.tokens)[: positions[0]], drafts)
        torch.testing.assert_close(torch.stack(logits), torch.stack(list(wanted)), atol=2e-4, rtol=0)
    assert 0 < passes[12][0] - passes[0][0] - 4 < 12  # drafts were accepted, and drafts were rejected


def test_the_cheap_head_is_within_half_a_step_of_the_models():
    head = torch.randn(4100, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    head[-3:] = 0  # padding
    codes, scales = round_to_int4(head)
    rounded = kernels.linear(torch.eye(64), kernels.pack_weights(codes, scales, block=(1, 32))).T
    steps = scales[0].repeat_interleave(32, 1)
    clipped = head / steps > 7.5  # the codes reach 8 steps one way, and 7 the other
    assert ((rounded - head).abs() <= steps.abs() * torch.where(clipped, 1.05, 0.501)).all()
