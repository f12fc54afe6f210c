"""`load_weights`, `sleep` and `wake_up`, as a training loop calls them."""

import gc
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minimoe import LLM, SamplingParams
from minimoe.engine.training import names, rewrite
from tests.checkpoints import write_checkpoint
from tests.engine.drive import runner_of

PROMPTS = [list(range(5, 45)), [3, 1, 4]]
PARAMS = SamplingParams(max_tokens=4, seed=0, logprobs=1)
SMALL = {"skip_tokenizer_init": True, "kv_cache_tokens": 512, "max_num_seqs": 2, "max_num_batched_tokens": 16}
NORM = "model.norm.weight"
QUERIES = "model.layers.0.self_attn.q_proj.weight"
SCALES = "model.layers.1.mlp.experts.down_proj_scales"


def answers(llm):
    return [result.outputs for result in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


class Two:
    """An engine on one checkpoint, the tensors of another, and what fresh engines answer on each."""

    def __init__(self, root, place, family="gpt_oss", **options):
        old, new = (write_checkpoint(root / str(n), family, seed=n, gpu=place == "cuda") for n in range(2))
        self.tensors = load_file(new / "model.safetensors")
        with LLM(new, device=place, **SMALL | options) as fresh:
            self.after = answers(fresh)
        self.llm = LLM(old, device=place, **SMALL | options)
        self.before = answers(self.llm)
        assert self.before != self.after


@pytest.fixture
def two(tmp_path, place):
    made = Two(tmp_path, place)
    with made.llm:
        yield made


def test_new_weights_answer_as_a_fresh_engine_and_keep_the_graphs(two, tmp_path):
    (tmp_path / "0/model.safetensors").unlink()  # the checkpoint is not read again
    graphs = runner_of(two.llm._session._engine).graphs
    two.llm.load_weights((name, tensor) for name, tensor in two.tensors.items())
    assert answers(two.llm) == two.after
    assert runner_of(two.llm._session._engine).graphs is graphs


def test_a_bad_tensor_is_named_and_changes_nothing(two):
    queries = two.tensors[QUERIES]
    for name, tensor, message in [
        ("model.layers.9.mlp.router.weight", queries, "has no tensor model.layers.9.mlp.router.weight"),
        (QUERIES, queries[1:], f"{QUERIES} has shape"),
        (QUERIES, queries.to(torch.int8), f"{QUERIES} is torch.int8"),
        (QUERIES, queries * torch.nan, f"{QUERIES} holds NaN"),
        (QUERIES, queries.to("meta"), "has none"),
        (QUERIES, None, "has none"),
        (NORM, 2 * two.tensors[NORM], "differs from an earlier tensor"),
        (SCALES, two.tensors[SCALES], "give model.layers.1.mlp.experts.down_proj_blocks"),
        (SCALES.removesuffix("_scales"), torch.zeros(6, 96, 64), "in its own format only"),
    ]:
        with pytest.raises(ValueError, match=message):
            two.llm.load_weights([(NORM, two.tensors[NORM]), (name, tensor)])
    two.llm.reset_prefix_cache()
    assert answers(two.llm) == two.before


def test_a_half_written_model_is_not_served(two, monkeypatch):
    monkeypatch.setattr(names, "_BATCH_BYTES", 0)
    with pytest.raises(ValueError, match="no tensor other"):
        two.llm.load_weights(iter([*two.tensors.items(), ("other", torch.zeros(1))]))
    with pytest.raises(RuntimeError, match=r"not whole.*load lm_head.weight and \d+ more"):
        answers(two.llm)
    two.llm.load_weights(two.tensors)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(rewrite, "_write_tensor", lambda old, new: 1 / 0)
        two.llm.load_weights({NORM: two.tensors[NORM]})
    two.llm.load_weights({QUERIES: two.tensors[QUERIES]})
    with pytest.raises(RuntimeError, match=f"load {NORM}$"):
        answers(two.llm)
    two.llm.load_weights({NORM: two.tensors[NORM]})
    assert answers(two.llm) == two.after


def test_sleeping_and_waking(two):
    llm = two.llm
    stream = llm.stream(PROMPTS[0], SamplingParams(max_tokens=50, ignore_eos=True))
    next(stream)
    for call in llm.sleep, lambda: llm.load_weights({}):
        with pytest.raises(RuntimeError, match="needs an idle engine"):
            call()
    stream.close()
    with pytest.raises(ValueError, match="level must be"):
        llm.sleep(3)
    llm.sleep()
    with pytest.raises(RuntimeError, match="weights are asleep"):
        llm.load_weights(two.tensors)
    with pytest.raises(ValueError, match="tags must be"):
        llm.wake_up("weights")
    llm.wake_up(tags=["kv_cache"])
    with pytest.raises(RuntimeError, match=r"asleep \(weights\)"):
        answers(llm)
    assert llm.is_sleeping()
    llm.wake_up()
    assert not llm.llm_engine.is_sleeping()
    assert answers(llm) == two.before

    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(RuntimeError, match="not whole"):
        answers(llm)
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    for prefix in "model.layers.", ("model.embed", "model.norm", "lm_head"):
        llm.load_weights({name: t for name, t in two.tensors.items() if name.startswith(prefix)})
    llm.wake_up(tags=["kv_cache"])
    assert answers(llm) == two.after


def test_a_fused_stack_of_the_wrong_size_is_named(tmp_path):
    with LLM(write_checkpoint(tmp_path, "mixtral"), device="cpu", **SMALL) as llm:
        name = "model.layers.0.mlp.experts.gate_up_proj"
        with pytest.raises(ValueError, match=rf"{name} has shape \[3, 192, 64\].* \[4, 192, 64\]"):
            llm.load_weights({name: torch.zeros(3, 192, 64)})


def test_two_ranks(tmp_path):
    old, new = (write_checkpoint(tmp_path / str(n), "deepseek_v2", seed=n) for n in range(2))
    options = SMALL | {"device": "cpu", "dtype": "float32", "enable_return_routed_experts": True}
    with LLM(old, tensor_parallel_size=2, **options) as llm, LLM(new, **options) as fresh:
        with pytest.raises(ValueError, match="no tensor"):
            llm.load_weights({"other": torch.zeros(1)})
        llm.sleep(level=2)
        llm.wake_up()
        llm.load_weights(load_file(new / "model.safetensors"))
        for [own], [wanted] in zip(answers(llm), answers(fresh), strict=True):
            assert own.token_ids == wanted.token_ids
            assert own.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-4)
            assert (own.routed_experts == wanted.routed_experts).all()


def test_the_policy_gradient_examples_reward_rises(capsys):
    with torch.random.fork_rng():
        rewards = runpy.run_path(str(Path(__file__).parents[2] / "examples/policy_gradient.py"))["train"]()
    assert rewards[0] < 0.3 and rewards[-1] > 0.8


@pytest.mark.gpu
def test_new_numbers_are_captured_anew(tmp_path):
    two = Two(tmp_path, "cuda", "gemma4_text")
    two.llm.load_weights(two.tensors)
    assert runner_of(two.llm._session._engine).graphs
    assert answers(two.llm) == two.after


@pytest.mark.gpu
def test_a_rank_updates_and_sleeps_with_nccl(tmp_path):
    from tests.engine.drive import run, start

    old, new = (write_checkpoint(tmp_path / str(n), "gpt_oss", seed=n, gpu=True) for n in range(2))
    options = {key: SMALL[key] for key in SMALL if key != "skip_tokenizer_init"}
    engines = [start(folder, device="cuda", as_rank=True, **options) for folder in (old, new)]
    engines[0].training.sleep(2)
    engines[0].training.wake_up(None)
    engines[0].training.load_weights(load_file(new / "model.safetensors"))
    own, wanted = (run(engine, [(prompt, PARAMS) for prompt in PROMPTS]) for engine in engines)
    for engine in engines:
        engine.close()
    assert own == wanted


@pytest.mark.gpu
def test_sleeping_frees_the_memory_each_time(tmp_path):
    folder = write_checkpoint(tmp_path, "gpt_oss", gpu=True, vocab_size=2**18)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with LLM(folder, device="cuda", **SMALL | {"kv_cache_tokens": 2**22, "max_num_seqs": 2}) as llm:
        expected = answers(llm)
        held = torch.cuda.memory_reserved() - before
        for _ in range(3):
            llm.sleep()
            assert torch.cuda.memory_reserved() - before < 0.05 * held
            llm.wake_up()
            assert answers(llm) == expected
