"""Programs as vLLM's users write them, with only the package's name changed."""

import asyncio
import logging
import math
import shutil
from enum import StrEnum

import pytest
import torch
from pydantic import BaseModel, ConfigDict

from minimoe import LLM, AsyncEngineArgs, AsyncLLMEngine, RequestOutput, SamplingParams, TokensPrompt
from minimoe.inputs import TextPrompt
from minimoe.outputs import CompletionOutput
from minimoe.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests.talking_model import TAGS, dictate
from tests.text.vocabularies import write_byte_level

PROMPTS = ["The quick brown fox", "A lazy dog", "Once upon a time"]
QUESTION = [{"role": "user", "content": "Hello"}]
FIXED = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model=model, dtype="float") as llm:
        yield llm


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_quickstart(llm):
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95))
    assert [output.prompt for output in outputs] == PROMPTS
    assert all(isinstance(output, RequestOutput) and output.finished for output in outputs)
    assert all(isinstance(o.outputs[0], CompletionOutput) and o.outputs[0].finished() for o in outputs)
    assert sorted(outputs, key=lambda output: int(output.request_id)) == outputs
    assert len({output.request_id for output in outputs}) == 3


def test_vllms_variable_for_invariance(model, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="batch_invariant needs a GPU"):
        LLM(model=model, device="cpu")


def test_a_model_cards_snippet(model, llm, caplog):
    with caplog.at_level(logging.INFO, "minimoe"):
        card = LLM(
            model=model,
            tensor_parallel_size=1,
            max_model_len=256,
            trust_remote_code=True,
            enforce_eager=True,
            gpu_memory_utilization=0.9,
            swap_space=4,
            dtype=torch.float32,
        )
    tokenizer = card.get_tokenizer()
    text = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text, add_special_tokens=False, truncation=True, max_length=200).input_ids
    params = SamplingParams(**FIXED)
    [output] = card.generate(TokensPrompt(prompt_token_ids=ids), sampling_params=params)
    [chatted] = llm.chat(QUESTION, params)
    assert (chatted.prompt, chatted.outputs) == (text, output.outputs)
    assert "not needed by minimoe: trust_remote_code, swap_space" in caplog.text
    assert card.llm_engine.model_config.max_model_len == 256
    with pytest.raises(ValueError, match="context limit is 256"):  # the borrower's truncation stayed its own
        card.generate("X" * 300)


def test_editing_the_default_settings(llm):
    params = llm.get_default_sampling_params()
    before = params.clone()
    params.min_tokens = 20
    params.max_tokens = 20
    params.stop = "never"
    assert len(tokens(llm.generate("dog", params))[0]) == 20
    assert before.max_tokens == 16 and len({before, before.clone(), params}) == 2
    assert hash(SamplingParams(logit_bias={1: 2})) == hash(SamplingParams(logit_bias={1: 2.0}))
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("dog", params)
    before.max_new_tokens = 3
    with pytest.raises(TypeError, match="max_new_tokens"):
        llm.generate("dog", before)


def test_a_seeded_engine_repeats_its_run(model):
    def run(seed):
        return tokens(LLM(model=model, seed=seed).generate(["dog"] * 2, SamplingParams(temperature=2)))

    first = run(42)
    assert first == run(42) != run(43) and first[0] != first[1]


def test_chat_with_a_template_of_ones_own(llm, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    (tmp_path / "own.jinja").write_text(template, encoding="utf-8-sig")
    conversations = [QUESTION] * 2
    outputs = llm.chat(messages=conversations, use_tqdm=False, chat_template=template)
    assert [output.prompt for output in outputs] == ["[Hello]>"] * 2
    [output] = llm.chat(QUESTION, chat_template=str(tmp_path / "own.jinja"), add_generation_prompt=False)
    assert output.prompt == "[Hello]"
    assert llm.chat(QUESTION, chat_template_content_format="string")[0].prompt.endswith("assistant: ")


def test_starting_the_answer_for_the_model(llm):
    messages = [*QUESTION, {"role": "assistant", "content": "Well"}]
    [output] = llm.chat(messages, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt.endswith("assistant: Well")


def test_best_of_n_by_logprob(llm):
    params = SamplingParams(n=4, temperature=1.5, logprobs=1, seed=0, ignore_eos=True)
    [output] = llm.generate(TextPrompt(prompt="dog"), params)
    for choice in output.outputs:
        each = [entry[token].logprob for entry, token in zip(choice.logprobs, choice.token_ids, strict=True)]
        assert choice.cumulative_logprob == pytest.approx(math.fsum(each))
    assert llm.generate("dog")[0].outputs[0].cumulative_logprob is None


def test_an_evaluation_harness(model, llm):
    unset = dict.fromkeys(("revision", "tokenizer", "tokenizer_revision", "quantization", "max_num_seqs"))
    harness = LLM(
        model=model, dtype="float32", tokenizer_mode="auto", enable_lora=False, max_lora_rank=16, **unset
    )
    scoring = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    [scored] = harness.generate([TokensPrompt(prompt_token_ids=[5, 6, 7])], [scoring], lora_request=None)
    assert scored.prompt_logprobs[2][7].logprob < 0
    writing = SamplingParams(**FIXED, skip_special_tokens=False, spaces_between_special_tokens=False)
    assert tokens(harness.generate(PROMPTS, writing)) == tokens(
        llm.generate(PROMPTS, SamplingParams(**FIXED))
    )


def test_classifying_with_allowed_tokens(llm):
    labels = llm.get_tokenizer().convert_tokens_to_ids(["A", "B"])
    params = SamplingParams(allowed_token_ids=labels, max_tokens=12, temperature=100, seed=0)
    assert set(llm.generate("dog", params)[0].outputs[0].text) == {"A", "B"}


def test_banning_words(llm):
    letters = llm.get_tokenizer().convert_tokens_to_ids(["X", "Y"])
    params = SamplingParams(allowed_token_ids=letters, max_tokens=40, temperature=100, seed=0)
    assert "XX" in llm.generate("dog", params)[0].outputs[0].text
    params.bad_words = ["XX"]
    text = llm.generate("dog", params)[0].outputs[0].text
    assert "X" in text and "XX" not in text


def test_keeping_the_closing_tag(llm, model, monkeypatch):
    dictate(monkeypatch, model, "<a>4</a> and more")
    params = SamplingParams(stop=["</a>"], include_stop_str_in_output=True, max_tokens=64)
    [choice] = llm.generate("dog", params)[0].outputs
    assert (choice.text, choice.stop_reason) == ("<a>4</a>", "</a>")


def test_long_prompts_and_a_generous_limit(llm):
    ids = [5 + i % 300 for i in range(600)]
    generous = SamplingParams(max_tokens=32768, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": ids[:n]} for n in (505, 511)], generous)
    assert [(len(o.outputs[0].token_ids), o.outputs[0].finish_reason) for o in outputs] == [
        (7, "length"),
        (1, "length"),
    ]
    for keep, kept in (100, 100), (-1, 504):
        [output] = llm.generate(
            {"prompt_token_ids": ids}, SamplingParams(**FIXED, truncate_prompt_tokens=keep)
        )
        assert output.prompt_token_ids == ids[-kept:]


def test_json_from_a_pydantic_model(llm):
    class Colour(StrEnum):
        RED = "red"
        BLUE = "blue"

    class Car(BaseModel):
        model_config = ConfigDict(extra="forbid")
        colour: Colour

    form = StructuredOutputsParams(json=Car.model_json_schema())
    [output] = llm.generate("A car:", SamplingParams(structured_outputs=form, max_tokens=200, seed=0))
    assert Car.model_validate_json(output.outputs[0].text).colour in Colour


def test_prefix_caching_with_salts(llm):
    def cached(**salt):
        return llm.generate({"prompt_token_ids": list(range(50, 150)), **salt})[0].num_cached_tokens > 0

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [False, True, False, True]
    assert llm.reset_prefix_cache() and not cached()


def test_a_longer_context_by_yarn(model):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    llm = LLM(model=model, hf_overrides={"rope_parameters": rope, "max_model_len": 1024})
    [output] = llm.generate({"prompt_token_ids": [7] * 600}, SamplingParams(**FIXED))
    assert len(output.outputs[0].token_ids) == 8


def test_a_tokenizer_from_elsewhere(model, llm, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    converted = write_byte_level(tmp_path, added=TAGS)
    other = LLM(model=bare, tokenizer=converted, dtype="fp32", revision="main", download_dir=tmp_path)
    assert other.generate("dog", SamplingParams(**FIXED)) == llm.generate("dog", SamplingParams(**FIXED))


def test_half_precision(model, caplog):
    half, brain = (LLM(model=model, dtype=dtype) for dtype in ("half", "bfloat16"))
    assert half.generate("dog", SamplingParams(**FIXED)) == brain.generate("dog", SamplingParams(**FIXED))
    assert "half runs as bfloat16" in caplog.text


def test_streaming_with_asyncio(model, llm):
    engine = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model=model, dtype="float32", disable_log_stats=True)
    )

    async def ask(kind):
        params = SamplingParams(**FIXED, logprobs=0, output_kind=kind)
        results = engine.generate(request_id=kind.name, prompt="dog", sampling_params=params)
        return [output async for output in results]

    async def give_up():
        count = 0
        async for _ in engine.generate("dog", SamplingParams(max_tokens=400, ignore_eos=True), "long"):
            count += 1
            await engine.abort("long")
        return count

    async def main():
        return await asyncio.gather(*map(ask, RequestOutputKind), give_up())

    growing, deltas, [final], seen = asyncio.run(main())
    engine.shutdown()
    [expected] = llm.generate("dog", SamplingParams(**FIXED))[0].outputs
    for whole in growing[-1], final:
        assert (whole.outputs[0].text, whole.outputs[0].token_ids) == (expected.text, expected.token_ids)
        assert len(whole.outputs[0].logprobs) == 8 and whole.prompt == "dog"
    assert "".join(output.outputs[0].text for output in deltas) == expected.text
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    assert (len(growing) > 1, final.request_id, seen) == (True, "FINAL_ONLY", 1)


@pytest.mark.parametrize("kind", [RequestOutputKind.CUMULATIVE, RequestOutputKind.DELTA])
def test_async_results_wait_for_the_choice_that_scores_the_prompt(model, kind):
    """One request's first choice waits for the other request's scores, while its second has a hit."""
    engine = AsyncLLMEngine(LLM(model, dtype="float32", max_num_batched_tokens=32))
    prompt = list(range(30, 300))

    async def ask(name, **fields):
        params = SamplingParams(**FIXED, **fields, output_kind=kind)
        return [result async for result in engine.generate(prompt, params, name)]

    async def main():
        await ask("fills the cache")
        return await asyncio.gather(*(ask(name, n=2, prompt_logprobs=0) for name in "ab"))

    answers = asyncio.run(main())
    engine.shutdown()
    for results in answers:
        assert all(len(result.prompt_logprobs or ()) == len(prompt) for result in results)
        counted = results if kind is RequestOutputKind.DELTA else results[-1:]
        assert sum(len(output.token_ids) for result in counted for output in result.outputs) == 2 * 8


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"enable_lora": True}, ValueError, "no LoRA"),
        ({"quantization": "fp8"}, ValueError, "does not quantise"),
        ({"pipeline_parallel_size": 2}, ValueError, "tensor_parallel_size"),
        ({"hf_token": "hf_secret"}, ValueError, "^hf_token is not"),
        ({"max_model_len": "many"}, ValueError, "max_model_len"),
        ({"chat_template": "missing.jinja"}, ValueError, "missing.jinja"),
        ({"override_generation_config": {"max_new_tokens": 5}}, ValueError, "max_new_tokens"),
        ({"max_model_length": 5}, TypeError, "max_model_length"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, options, error, cause):
    with pytest.raises(error, match=cause):
        LLM(model, **options)
