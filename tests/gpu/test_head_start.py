"""A process that has not imported torch reads its files meanwhile."""

import subprocess
import sys

import pytest

from tests.checkpoints import write_checkpoint

pytestmark = pytest.mark.gpu

SCRIPT = """
import sys
from minimoe import LLM, SamplingParams
from minimoe.checkpoint import ahead

fetch, fetched = ahead.fetch, []
ahead.fetch = lambda *arguments: (fetched.append(1), fetch(*arguments))
answers = []
for first in (True, False):
    with LLM(sys.argv[1], skip_tokenizer_init=True, max_num_seqs=2, max_num_batched_tokens=16) as llm:
        answers.append(llm.generate([3, 1, 4], SamplingParams(seed=0, logprobs=1))[0].outputs)
    assert bool(fetched) == first and not ahead.copies
    fetched.clear()
assert answers[0] == answers[1]
"""


def test_files_that_were_read_ahead_give_the_same_model(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt_oss", gpu=True, vocab_size=2**16)  # several chunks
    run = subprocess.run([sys.executable, "-c", SCRIPT, folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
