"""The family that docs/models.md gives as a sample matches transformers."""

import re
from pathlib import Path

import torch

from minimoe.models.families import FAMILIES
from tests.checkpoints import reference_logprobs, small_config
from tests.models.driver import IDS, load, logprobs

PAGE = Path(__file__).parents[2] / "docs/models.md"


def test_the_sample_family(tmp_path, monkeypatch):
    import transformers

    [source] = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    sample = {}
    exec(source, sample)
    monkeypatch.setitem(FAMILIES, "dots1", sample["build"])

    values = small_config("deepseek_v3", model_type="dots1", num_key_value_heads=2, n_shared_experts=2)
    reference = transformers.Dots1ForCausalLM(transformers.Dots1Config.from_dict(values)).float().eval()
    torch.manual_seed(0)
    for name, tensor in reference.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.15)
    reference.save_pretrained(tmp_path)

    actual = logprobs(load(tmp_path), cuts=(21, 68, 69))
    torch.testing.assert_close(actual, reference_logprobs(reference, IDS), atol=2e-4, rtol=0)
