import asyncio
import gc
import json
import re
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from minimoe import LLM, SamplingParams, StructuredOutputsParams
from minimoe.engine.engine import Engine
from minimoe.text.replies.harmony import HarmonyFormat
from tests.checkpoints import load_reference, reference_logprobs
from tests.talking_model import END, OTHER_END, dictate, write_talking_model
from tests.text.vocabularies import write_byte_level

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
LONG = replace(GREEDY, max_tokens=200)
ROOMY = SamplingParams(max_tokens=200)
WITH_STOP = {"include_stop_str_in_output": True}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
OPTIONS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 4096}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_talking_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def shared_llm(folder):
    with LLM(folder, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert load(shared_llm) == (0, 0, 0)


def load(llm):
    stats = llm._session._engine.stats()
    return stats.running, stats.waiting, stats.pages_used


def answer(llm, prompt, params, **options):
    """The one choice, after checking that a stream gives the same."""
    call = llm.chat if isinstance(prompt, list) and isinstance(prompt[0], dict) else llm.generate
    [whole] = call(prompt, params, use_tqdm=False, **options)[0].outputs
    *pieces, last = llm.stream(prompt, params, **options)
    assert not any(piece.finish_reason or piece.tool_calls for piece in pieces)
    for piece in reversed(pieces):
        last.text, last.reasoning = piece.text + last.text, piece.reasoning + last.reasoning
        last.token_ids = piece.token_ids + last.token_ids
    assert last == whole
    return whole


def test_tokens_text_and_logprobs_match_transformers(llm, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    [result] = llm.generate("The quick brown fox", replace(GREEDY, logprobs=2, prompt_logprobs=0))
    [output], prompt = result.outputs, result.prompt_token_ids
    assert (result.prompt, prompt) == ("The quick brown fox", tokenizer.encode("The quick brown fox"))
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert output.finish_reason == "length"
    ids = prompt + output.token_ids
    expected = reference_logprobs(load_reference(folder), ids)
    assert output.token_ids == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert result.prompt_logprobs[0] is None
    assert {len(entries) for entries in output.logprobs} == {2}
    scored = result.prompt_logprobs[1:] + output.logprobs
    for row, token, entries in zip(expected[:-1], ids[1:], scored, strict=True):
        assert token in entries
        for other, entry in entries.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=1e-4)
            assert entry.rank == 1 + (row > row[other]).sum()
            assert entry.decoded_token == tokenizer.decode([other])


def test_a_batch_keeps_its_order_and_each_prompts_settings(llm):
    ids = [5, 6, 7]
    prompts = [
        "dog",
        {"prompt": "fox"},
        *({"prompt_token_ids": f(ids)} for f in (list, np.array, torch.tensor)),
        ids,
    ]
    settings = [replace(GREEDY, max_tokens=n) for n in (9, 1, 5, 5, 5, 5)]
    results = llm.generate(prompts, settings)
    assert [r.outputs[0] for r in results] == [
        answer(llm, *pair) for pair in zip(prompts, settings, strict=True)
    ]
    assert [len(r.outputs[0].token_ids) for r in results] == [9, 1, 5, 5, 5, 5]
    assert results[-1].prompt_token_ids == ids and llm.generate(ids, settings[-1]) == results[-1:]
    assert llm.generate([]) == []


def test_chat_ids_equal_those_of_the_template(llm, folder):
    conversations = [HELLO, [{"role": "system", "content": "Be brief"}, *HELLO]]
    results = llm.chat(conversations, GREEDY, chat_template_kwargs={"opening": "So"})
    template = AutoTokenizer.from_pretrained(folder).apply_chat_template
    expected = template(conversations, add_generation_prompt=True, opening="So")["input_ids"]
    assert [result.prompt_token_ids for result in results] == expected


def test_seeded_choices_differ_and_repeat(llm):
    params = SamplingParams(n=3, seed=1, temperature=2.0, ignore_eos=True)
    choices = [output.token_ids for output in llm.generate("dog", params)[0].outputs]
    assert len(set(map(tuple, choices))) == 3
    pieces = list(llm.stream("dog", params))
    assert [[t for piece in pieces if piece.index == i for t in piece.token_ids] for i in range(3)] == choices
    assert sorted(piece.index for piece in pieces if piece.finish_reason) == [0, 1, 2]


def test_the_checkpoints_defaults_apply_when_none_are_given(llm):
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1)
    assert answer(llm, "dog", None) == answer(llm, "dog", SamplingParams(temperature=0))


def test_a_prompt_is_scored_alone_and_found_in_the_cache(llm):
    prompt = {"prompt_token_ids": list(range(100, 300))}
    [scored] = llm.generate(prompt, SamplingParams(n=2, max_tokens=0, prompt_logprobs=1))
    assert len(scored.prompt_logprobs) == 200 and scored.num_cached_tokens == 0
    assert [(o.text, o.token_ids, o.finish_reason) for o in scored.outputs] == [("", [], "length")] * 2
    assert 128 <= llm.generate(prompt, replace(GREEDY, detokenize=False))[0].num_cached_tokens < 200


@pytest.mark.parametrize(
    ("script", "settings", "text", "stop_reason"),
    [
        ("one 😀 two XYZ three", {"stop": ["XYZ", "never"]}, "one 😀 two ", "XYZ"),
        ("one XY</s>", {"stop": "XYZ"}, "one XY", None),
        ("XYXYXY", {"stop": "Y", "min_tokens": 2}, "XYX", "Y"),
        ("one<|turn|>", {"skip_special_tokens": False}, "one", None),
        ("X<s>Y</s>", {"skip_special_tokens": False}, "X<s>Y", None),
        ("X</s>Y<|turn|>Z!", {"ignore_eos": True, "stop": "!"}, "XYZ", "!"),
        ("X</think>Y", {"stop_token_ids": [317]}, "X", 317),
        ("X</think>Y", {"stop_token_ids": [317], **WITH_STOP}, "X</think>", 317),
        ("X</s>", {"skip_special_tokens": False, **WITH_STOP}, "X</s>", None),
        ("X</s>", WITH_STOP, "X", None),
    ],
)
def test_where_an_answer_stops(llm, folder, monkeypatch, script, settings, text, stop_reason):
    ids = dictate(monkeypatch, folder, script)
    output = answer(llm, "dog", replace(ROOMY, **settings))
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", stop_reason)
    assert output.token_ids == ids[: len(output.token_ids)]
    assert stop_reason or output.token_ids[-1] in (END, OTHER_END)


def test_reasoning_and_calls_come_apart_and_stop_strings_skip_the_reasoning(llm, folder, monkeypatch):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    dictate(monkeypatch, folder, f"<think>\nXYZ\n</think>\n\nLooking.\n{call}</s>")
    output = answer(llm, HELLO, replace(ROOMY, stop="XYZ"), tools=TOOLS)
    assert (output.reasoning, output.text, output.stop_reason) == ("XYZ", "Looking.", None)
    assert [c["function"] for c in output.tool_calls] == [
        {"name": "weather", "arguments": '{"city": "Oslo"}'}
    ]


def test_a_custom_tool_gets_its_input_as_text(llm, folder, monkeypatch):
    dictate(monkeypatch, folder, '<tool_call>{"name": "sh", "arguments": {"input": "a\\nb"}}</tool_call></s>')
    output = answer(llm, HELLO, ROOMY, tools=[{"type": "custom", "custom": {"name": "sh"}}])
    assert output.tool_calls == [
        {"id": "call_0", "type": "custom", "custom": {"name": "sh", "input": "a\nb"}}
    ]


def test_no_stop_string_spans_a_call(llm, folder, monkeypatch):
    dictate(monkeypatch, folder, 'X<tool_call>{"name": "weather"}</tool_call>YXYZ</s>')
    output = answer(llm, HELLO, replace(ROOMY, stop="XY"), tools=TOOLS)
    assert (output.text, len(output.tool_calls), output.stop_reason) == ("XY", 1, "XY")


def test_a_gpt_oss_reply_ends_at_its_call(tmp_path, monkeypatch):
    write_byte_level(write_talking_model(tmp_path), added=HarmonyFormat.TOKENS)
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    dictate(
        monkeypatch, tmp_path, thought + "<|channel|>commentary to=functions.weather<|message|>{}<|call|>"
    )
    with LLM(tmp_path, **OPTIONS) as llm:
        output = answer(llm, HELLO, ROOMY, tools=TOOLS)
    assert (output.reasoning, output.text, output.finish_reason) == ("Hm", "", "stop")
    assert [c["function"] for c in output.tool_calls] == [{"name": "weather", "arguments": "{}"}]


def test_structured_outputs(llm):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}

    def texts(**form):
        params = replace(ROOMY, n=2, seed=0, structured_outputs=StructuredOutputsParams(**form))
        outputs = llm.generate("dog", params)[0].outputs
        assert {output.finish_reason for output in outputs} == {"stop"}
        return [output.text for output in outputs]

    assert set(texts(choice=["naïve", "日本"])) <= {"naïve", "日本"}
    assert all(re.fullmatch(r"[0-9]{3}-[a-c]", text) for text in texts(regex=r"[0-9]{3}-[a-c]"))
    assert all(isinstance(json.loads(text)["ok"], bool) for text in texts(json={"type": "object", **schema}))


def test_a_strict_function_binds_its_arguments(llm, folder):
    schema = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    function = {"name": "weather", "parameters": schema | {"additionalProperties": False}, "strict": True}
    opening = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<tool_call>")
    params = replace(ROOMY, logit_bias={opening: 100, END: 50})
    [output] = llm.chat(HELLO, params, tools=[{"type": "function", "function": function}])[0].outputs
    assert json.loads(output.tool_calls[0]["function"]["arguments"]) == {"city": "Oslo"}


def test_a_request_that_fails_midway_keeps_its_text_and_says_why(llm, folder, monkeypatch):
    dictate(monkeypatch, folder, "XYZ")
    short, failed = llm.generate(["dog"] * 2, [SamplingParams(max_tokens=2), ROOMY])
    assert (short.outputs[0].text, short.outputs[0].error) == ("XY", None)
    assert (failed.outputs[0].text, failed.outputs[0].finish_reason) == ("XYZ", "error")
    assert "constraint failed" in failed.outputs[0].error


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("", GREEDY, "empty"),
        ({"prompt_token_ids": []}, GREEDY, "empty"),
        ({"prompt_token_ids": [320]}, GREEDY, "320 .* 0 to 319"),
        ({"prompt_token_ids": [-1]}, GREEDY, "-1"),
        ({"prompt_token_ids": [1.5]}, GREEDY, "integers"),
        ({"prompt_token_ids": "12"}, GREEDY, "list of integers"),
        ({"prompt_token_ids": [5] * 512}, GREEDY, "prompt's 512 .* limit is 512"),
        ({"text": "dog"}, GREEDY, "a prompt is a string or"),
        ("\ud83d", GREEDY, "Unicode"),
        ("dog", {"temperature": 0}, "must be SamplingParams"),
        ("dog", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")), "cannot be enforced"),
    ],
)
def test_one_bad_prompt_is_named_and_nothing_stays_queued(llm, prompt, params, cause):
    with pytest.raises(ValueError, match=f"prompt 1: .*{cause}"):
        llm.generate(["dog", prompt, "fox"], [GREEDY, params, GREEDY])


def test_a_batch_starts_while_its_later_prompts_are_read(llm, monkeypatch):
    prompts = [[7] * 40 + [token] for token in range(10, 15)]
    plain = llm.generate(prompts, GREEDY, use_tqdm=False)
    engine = llm._session._engine
    loads, step = [], engine.step
    monkeypatch.setattr(engine, "step", lambda: loads.append(sum(load(llm)[:2])) or step())
    monkeypatch.setattr(llm._session, "_head_start", 1)
    llm.reset_prefix_cache()
    early = llm.generate(prompts, GREEDY)
    assert loads[:2] == [2, 5]
    assert [result.outputs for result in early] == [result.outputs for result in plain]
    assert [result.num_cached_tokens for result in early] == [0, 32, 32, 32, 32]
    with pytest.raises(ValueError, match=r"prompt 5: .*320"):
        llm.generate([*prompts, [320]], GREEDY)
    prompts[0].clear()
    assert early[0].prompt_token_ids == [7] * 40 + [10]


def test_options_that_cannot_be_honoured_are_refused_at_the_call(llm):
    with pytest.raises(ValueError, match="2 prompts but 1 SamplingParams"):
        llm.generate(["dog", "fox"], [GREEDY])
    with pytest.raises(ValueError, match="prompt_logprobs"):
        llm.stream("dog", SamplingParams(prompt_logprobs=1))
    with pytest.raises(ValueError, match="need a list of messages"):
        llm.stream("dog", tools=TOOLS)
    with pytest.raises(ValueError, match="output_kind"):
        SamplingParams(output_kind="delta")


def test_an_abandoned_stream_is_aborted(llm):
    for _ in llm.stream("dog", replace(LONG, n=2)):
        assert load(llm)[0] == 2
        break
    assert load(llm) == (0, 0, 0)


def test_a_stream_that_is_collected_during_a_step_is_aborted(llm, monkeypatch):
    streams, step = [llm.stream("dog", LONG)], Engine.step
    next(streams[0])
    monkeypatch.setattr(Engine, "step", lambda engine: streams.clear() or step(engine))
    assert len(llm.generate("fox", GREEDY)[0].outputs[0].token_ids) == 12


def test_ctrl_c_aborts_its_call_and_spares_an_open_stream(llm, monkeypatch):
    expected = answer(llm, "dog", GREEDY).token_ids
    stream, runner = llm.stream("dog", GREEDY), llm._session._engine._loop.runner
    ids, forward = next(stream).token_ids, runner.forward
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "forward", lambda step: signal.raise_signal(signal.SIGINT) or forward(step))
        llm.generate(["fox"] * 3, LONG)
    assert load(llm)[:2] == (1, 0)
    assert ids + [token for piece in stream for token in piece.token_ids] == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and gc.isenabled()


def test_threads_get_what_they_get_alone(llm):
    def work(length):
        return answer(llm, "fox " * length, GREEDY)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 9))) == [work(length) for length in range(1, 9)]


def test_a_stream_gets_its_tokens_while_another_thread_is_within_a_step(llm, monkeypatch):
    stream, runner = llm.stream("dog", GREEDY), llm._session._engine._loop.runner
    next(stream)
    forward, steps, within, go_on = runner.forward, [], threading.Event(), threading.Event()

    def slow(step):
        steps.append(step)
        if len(steps) == 2:
            within.set()
            assert go_on.wait(30)
        forward(step)

    monkeypatch.setattr(runner, "forward", slow)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(answer, llm, "fox", GREEDY)
        assert within.wait(30) and len(next(stream).token_ids) == 1
        go_on.set()
        call.result()
    stream.close()


def test_async_streams_share_steps_and_a_cancelled_one_is_aborted(llm, monkeypatch):
    prompts = ["dog", "fox", HELLO]
    expected = [answer(llm, prompt, replace(GREEDY, max_tokens=60)).token_ids for prompt in prompts]
    running, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: running.append(engine.stats().running) or step(engine))

    async def gather(prompt, tokens):
        pieces = llm.astream(prompt, replace(GREEDY, max_tokens=tokens))
        return [token async for piece in pieces for token in piece.token_ids]

    async def main():
        long = asyncio.create_task(gather("cat", 500))
        found = await asyncio.gather(*(gather(prompt, 60) for prompt in prompts))
        assert long.cancel()
        await asyncio.wait([long])
        return found

    assert asyncio.run(main()) == expected
    llm._session._async_thread.submit(int).result()  # the abort is ahead of this
    assert max(running) == 4 and len(running) < 180


def test_a_second_llm_without_a_tokenizer_runs_beside_the_first_and_closes_alone(llm, folder):
    prompt = {"prompt_token_ids": [5, 6, 7]}
    with LLM(folder, skip_tokenizer_init=True, **OPTIONS | {"dtype": torch.float32}) as other:
        output = answer(other, prompt, GREEDY)
        for bad, params in ("dog", GREEDY), (prompt, SamplingParams(stop="x")), (HELLO, GREEDY):
            with pytest.raises(ValueError, match="skip_tokenizer_init"):
                other.stream(bad, params)
        stream = other.stream(prompt, LONG)
        next(stream)
    assert (output.text, output.token_ids) == ("", answer(llm, prompt, GREEDY).token_ids)
    for use in (lambda: next(stream), lambda: other.generate(prompt)):
        with pytest.raises(RuntimeError, match="closed"):
            use()
    other.close()


def test_dropping_an_llm_frees_its_engine(folder):
    llm = LLM(folder, **OPTIONS)
    llm.generate("dog")
    engine = weakref.ref(llm._session._engine)
    del llm
    assert engine() is None


def test_importing_the_package_imports_no_torch():
    script = "import sys, minimoe; minimoe.SamplingParams(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent.parent)
