"""Whatever is wrong with a checkpoint's files, loading gives a model or one clear message."""

import json
import random

import pytest

from minimoe.checkpoint.files import CheckpointError
from tests.checkpoints import write_checkpoint
from tests.models.driver import load, shard
from tests.models.test_formats import write_case

STRANGE = [None, True, 0, -1, 1, 3, 0.5, 1e308, 2**31, 10**30, float("inf"), float("nan")]
STRANGE += ["", "re:(", "\0", "\ud800", [], [1], [[]], ["x"], {}, {"a": 1}, {"a": {}}]
TRIALS = 60


def places(value):
    """Every container and key within a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def with_strange_value(content, draw):
    value = json.loads(content)
    container, key = draw.choice(list(places(value)))
    if draw.random() < 0.1:
        del container[key]
    else:
        container[key] = draw.choice(STRANGE)
    return json.dumps(value).encode()


def with_strange_bytes(content, draw):
    at = draw.randrange(len(content))
    return content[:at] + draw.choice([b"", b"[" * 5000, draw.randbytes(1) + content[at + 1 :]])


def damaged(content, draw):
    return draw.choice([with_strange_value] * 4 + [with_strange_bytes])(content, draw)


def damaged_header(content, draw):
    end = 8 + int.from_bytes(content[:8], "little")
    if draw.random() < 0.1:
        return with_strange_bytes(content[:12], draw) + content[12:]
    header = damaged(content[8:end], draw)
    return len(header).to_bytes(8, "little") + header + content[end:]


def assert_model_or_message(path, damage):
    clean, draw, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(TRIALS):
        path.write_bytes(damage(clean, draw))
        try:
            load(path.parent)
        except CheckpointError as error:
            refused += 1
            assert "\n" not in str(error)
            assert str(path.parent) in str(error) or "config.json" in str(error) or "not fit" in str(error)
    assert refused > TRIALS // 4


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v2", "qwen3_next", "gemma4_text"])
def test_config(tmp_path, family):
    assert_model_or_message(write_checkpoint(tmp_path, family) / "config.json", damaged)


@pytest.mark.parametrize("case", ["fp8-rows", "gptq-v2-dynamic"])
def test_quantized(tmp_path, case):
    folder = write_case(tmp_path, case)
    assert_model_or_message(folder / "config.json", damaged)


def test_header_and_index(tmp_path):
    first, *_ = shard(write_checkpoint(tmp_path, "granitemoe"))
    clean = first.read_bytes()
    assert_model_or_message(first, damaged_header)
    first.write_bytes(clean)
    assert_model_or_message(tmp_path / "model.safetensors.index.json", damaged)
