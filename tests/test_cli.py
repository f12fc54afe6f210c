import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from minimoe import LLM, SamplingParams, __version__
from minimoe.cli import main
from minimoe.cli.arguments import parse
from minimoe.engine.engine import Engine
from minimoe.engine.options import EngineOptions
from minimoe.jobs.source import ModelSource
from minimoe.text.tokenizer import Tokenizer
from tests.talking_model import dictate, write_talking_model

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_talking_model(tmp_path_factory.mktemp("modèle one"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", dtype="float32", kv_cache_tokens=2048) as llm:
        yield llm


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(command, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        options = ["--device", "cpu", "--dtype", "float32", "--kv-cache-tokens", "2048"]
        capsys.readouterr()
        status = main([command, "--model", str(folder), *options, *arguments])
        return status, *capsys.readouterr()

    return run


def record_prompts(monkeypatch, folder):
    """The text of each prompt that reaches the engine."""
    seen, add, tokenizer = [], Engine.add, Tokenizer(folder)
    monkeypatch.setattr(Engine, "add", lambda *a, **k: seen.append(tokenizer.decode(a[2])) or add(*a, **k))
    return seen


def user(text):
    return [{"role": "user", "content": text}]


def test_generate_gives_what_the_python_api_gives(run, llm):
    params = SamplingParams(max_tokens=8, temperature=2.0, top_k=50, seed=3, ignore_eos=True)
    flags = ["--max-tokens=8", "--temperature=2", "--top-k=50", "--seed=3", "--ignore-eos"]
    status, out, err = run("generate", "dog", *flags)
    assert (status, out) == (0, llm.chat(user("dog"), params)[0].outputs[0].text + "\n")
    assert "8 generated at" in err and "cut off" in err
    _, out, _ = run("generate", "-", "--raw", *flags, stdin="dog")
    assert out == llm.generate("dog", params)[0].outputs[0].text + "\n"


def test_speculation_reports_tokens_a_step_and_stops_within_one(run):
    """The penalties make the model repeat itself, and the stop string is most of its own answer."""
    answer = [
        "generate",
        "dog",
        "--raw",
        "--temperature=0",
        "--frequency-penalty=-2",
        "--presence-penalty=-2",
    ]
    answer += ["--ignore-eos", "--max-tokens=30"]
    text = run(*answer)[1]
    answer += [f"--stop={text[: len(text) * 4 // 5]}"]
    _, plain, plain_note = run(*answer)
    status, out, note = run(*answer, "--speculative-config", '{"method": "ngram"}')
    assert (status, out) == (0, plain) and "tokens a step" not in plain_note and "cut off" not in note
    assert re.findall(r"\d+ generated", note) == re.findall(r"\d+ generated", plain_note)
    assert float(re.search(r"([\d.]+) tokens a step", note)[1]) > 1.2


def test_reasoning_stays_out_of_stdout(run, folder, monkeypatch):
    dictate(monkeypatch, folder, "<think>\nHm.\n</think>\n\nFour 😀. More</s>")
    status, out, err = run("generate", "dog", "--stop", ".", "--stop", "?")
    assert (status, out) == (0, "Four 😀\n")
    assert "Reasoning: Hm.\n" in err


def test_system_and_effort_reach_the_template(run, folder, monkeypatch):
    prompts = record_prompts(monkeypatch, folder)
    run("generate", "dog", "--system", "Be brief", "--reasoning-effort", "none", "--max-tokens", "1")
    assert prompts == ["system: Be briefuser: dogassistant: !"]


def test_a_file_gives_a_row_for_each_line_and_bad_lines_fail_alone(run, llm, tmp_path):
    records = [
        {"id": 7, "prompt": "dog", "max_tokens": 9},
        {"messages": user("日本"), "prompt": None},
        {"promt": "dog"},
        {"prompt": "X" * 600},
        {"prompt": "dog", "temperature": "hot"},
        {"prompt": "dog", "n": 2},
        {"prompt": ""},
        {"messages": "dog"},
        {"prompt": "dog", "tools": 3},
    ]
    lines = [*map(json.dumps, records), "", "{oops", '"fox"']
    (tmp_path / "in.jsonl").write_text("\n".join(lines), encoding="utf-16", newline="\r\n")
    status, out, err = run("generate", "--input", str(tmp_path / "in.jsonl"), "--max-tokens", "3")
    rows = [json.loads(line) for line in out.split("\n")[:-1]]
    assert [row["line"] for row in rows] == [*range(1, 10), 11, 12]
    assert [row["input"] for row in rows[:9]] == records
    for row, prompt, length in (rows[0], "dog", 9), (rows[1], "日本", 3), (rows[-1], "fox", 3):
        [expected] = llm.chat(user(prompt), SamplingParams(temperature=0, max_tokens=length))[0].outputs
        assert (row["text"], row["completion_tokens"]) == (expected.text, len(expected.token_ids))
    causes = ['"prompt" or "messages"', "512", "temperature", '"n"', "empty", "list", "tools", "JSON"]
    for row, cause in zip(rows[2:-1], causes, strict=True):
        assert cause in row["error"] and f"line {row['line']}: {row['error']}" in err
    assert status == 1 and "8 of 11 prompts failed" in err


def rows_of(run, path, content, *flags):
    path.write_text(content, "utf-8")
    _, out, _ = run("generate", "--input", str(path), "--ignore-eos", *flags)
    return [json.loads(line) for line in out.split("\n")[:-1]]


def test_a_files_other_spellings_are_honoured(run, folder, monkeypatch, tmp_path):
    prompts = record_prompts(monkeypatch, folder)
    records = [
        {"prompt": "a", "system": "Own", "max_new_tokens": 1},
        {"prompt": "b", "max_output_tokens": 2.0, "max_tokens": 2},
        {"prompt": "X" * 460, "max_completion_tokens": 600},
        {"prompt": "d", "max_tokens": 1, "max_new_tokens": 2},
        {"prompt": "e", "max_tokens": 2.5},
    ]
    rows = rows_of(run, tmp_path / "in.json", json.dumps(records), "--system", "Flag")
    assert prompts[:2] == ["system: Ownuser: aassistant: ", "system: Flaguser: bassistant: "]
    assert [row["completion_tokens"] for row in rows[:3]] == [1, 2, 512 - rows[2]["prompt_tokens"]]
    assert "disagrees" in rows[3]["error"] and "2.5" in rows[4]["error"]


def test_a_tables_settings_are_numbers_and_its_other_cells_stay_text(run, tmp_path):
    table = "id;Prompt;Max tokens;temperature\n007;42;2;0\n008;dog;;\n009;dog;1;0,5\n010;dog;1.000;\n"
    first, second, third, fourth = rows_of(run, tmp_path / "in.csv", table, "--max-tokens", "3")
    assert first["input"] == {"id": "007", "prompt": "42", "max_tokens": "2", "temperature": "0"}
    assert (first["completion_tokens"], second["completion_tokens"]) == (2, 3)
    assert "temperature" in third["error"] and "0,5" in third["error"]
    assert "max_tokens is 1.000" in fourth["error"]


def test_openais_batch_lines_get_the_servers_replies(run, llm, tmp_path):
    bodies = [
        ("/v1/chat/completions", {"messages": user("dog"), "max_completion_tokens": 4, "n": 2}),
        (
            "/v1/completions",
            {
                "prompt": "dog",
                "structured_outputs": {"choice": ["日本"]},
                "ignore_eos": False,
                "max_tokens": 9,
            },
        ),
        ("/v1/responses", {"input": "dog"}),
        ("/v1/embeddings", {"input": "dog"}),
        ("/v1/chat/completions", {"messages": user("dog"), "top_k": "many"}),
    ]
    lines = (
        json.dumps({"custom_id": f"r{i}", "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}})
        for i, (url, body) in enumerate(bodies)
    )
    rows = rows_of(run, tmp_path / "batch.jsonl", "\n".join(lines), "--max-tokens", "3")
    assert [row["custom_id"] for row in rows] == [f"r{i}" for i in range(5)]
    chat, completion, response = (row["response"]["body"] for row in rows[:3])
    [expected] = llm.chat(user("dog"), SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))[
        0
    ].outputs
    assert [choice["message"]["content"] for choice in chat["choices"]] == [expected.text] * 2
    assert rows[0]["text"] == expected.text
    assert (completion["choices"][0]["text"], response["usage"]["output_tokens"]) == ("日本", 3)
    assert (rows[2]["text"], rows[2]["completion_tokens"]) == (response["output"][0]["content"][0]["text"], 3)
    assert "/v1/embeddings" in rows[3]["error"] and "top_k" in rows[4]["error"]


def test_a_flag_that_a_batch_line_cannot_take_is_refused_and_a_body_beside_messages_is_the_users(
    run, tmp_path
):
    records = [
        {"url": "/v1/messages", "body": {"messages": user("dog")}},
        {"url": "/v1/completions", "body": {"prompt": "dog"}},
        {"messages": user("dog"), "body": {"mine": 1}},
    ]
    path = tmp_path / "batch.json"
    refused, *served = rows_of(run, path, json.dumps(records), "--max-tokens", "2")
    assert refused["error"] == "--ignore-eos does not apply to a line for /v1/messages"
    assert [(row["completion_tokens"], "response" in row) for row in served] == [(2, True), (2, False)]
    del records[0]["url"]
    refused, served = rows_of(run, path, json.dumps(records[:2]), "--max-tokens", "2", "--raw")
    assert "--raw does not apply" in refused["error"] and served["completion_tokens"] == 2


def test_chat_remembers_clears_and_survives_a_turn_that_is_too_long(run, folder, monkeypatch):
    dictate(monkeypatch, folder, "<think>Hm</think>Yes</s>")
    seen = record_prompts(monkeypatch, folder)
    status, out, err = run("chat", stdin=f"one\n\n{'X' * 600}\ntwo\n/clear\nthree\n")
    assert (status, out) == (0, "Yes\n" * 3)
    assert seen == [
        "user: oneassistant: ",
        "user: oneassistant: Yesuser: twoassistant: ",
        "user: threeassistant: ",
    ]
    assert "context limit is 512" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dog", "--model", "./no such folder"], "no such folder"),
        (["dog", "--top-p", "2"], "top_p"),
        (["dog", "--device", "tpu"], "tpu"),
        (["X" * 600], "context limit is 512"),
        ([""], "empty"),
        (["--input", "missing.txt"], "missing.txt"),
    ],
)
def test_an_error_is_one_line(run, arguments, cause):
    status, out, err = run("generate", *arguments)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("minimoe: error: ") and cause in err and "Traceback" not in err


@pytest.mark.parametrize("arguments", [[], ["dog", "--input", "x"], ["dog", "--raw", "--system", "x"]])
def test_flags_that_do_not_go_together_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *arguments])


@pytest.mark.parametrize("prompt", ["--no_such.flag=1 is what?", "-tp 2 is what?"])
def test_a_prompt_that_looks_like_a_flag_stays_text(prompt):
    assert parse(["generate", prompt, "--max_tokens=1"]).prompt == prompt


def test_ctrl_c_ends_an_answer_quietly(run, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: signal.raise_signal(signal.SIGINT) or step(engine))
    assert run("generate", "dog", "--ignore-eos")[0] == 130
    assert run("chat", "--ignore-eos", stdin="one\ntwo\n")[:2] == (0, "\n\n")


def test_serve_and_compile_get_their_flags(folder, monkeypatch):
    calls = []
    monkeypatch.setattr("minimoe.server.main.serve", lambda *a, **k: calls.append((a, k)) or 3)
    monkeypatch.setattr("minimoe.engine.precompile.compile_model", lambda *a: calls.append(a))
    monkeypatch.setenv("MINIMOE_API_KEY", "key")
    assert main(["serve", "a/b", "--port", "0", "--max-num-seqs", "4", "--no-enable-prefix-caching"]) == 3
    assert main(["compile", str(folder), "--arch", "sm_89", "--tensor-parallel-size", "2"]) == 0
    (served, flags), compiled = calls
    assert served == (ModelSource("a/b"), EngineOptions(max_num_seqs=4, enable_prefix_caching=False))
    assert flags.items() >= {"host": "127.0.0.1", "port": 0, "api_key": "key"}.items()
    assert compiled == (str(folder), "sm_89", EngineOptions(tensor_parallel_size=2))


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"minimoe {__version__}\n"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "minimoe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "generate" in done.stdout
    assert not any(package in done.stderr for package in ("torch", "numpy", "transformers", "fastapi"))


def test_real_granite_answers_through_generate_py():
    command = [sys.executable, "generate.py", "What is the capital of France?", "--temperature=0", "--stop=."]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=900)
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris\n"), done.stderr
    assert "tokens/s" in done.stderr
