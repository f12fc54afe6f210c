"""`vllm serve` lines as model cards and recipes write them, with only the command's name changed.

Each starts the real app on a real engine, both in this process, and gets an answer.
"""

import asyncio
import gc
import logging
import re
import shlex
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from minimoe.cli import main
from minimoe.cli.arguments import DEFAULT_MODEL, parse
from minimoe.compat.table import HONOURED, NOT_NEEDED, REFUSED, by_name
from minimoe.engine.engine import Engine
from minimoe.engine.limits import Limits
from minimoe.server import main as server_main

YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}'
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"


class LocalEngine:
    """Stands where the engine's process does."""

    failure = None

    def __init__(self, model, options, timeout):
        self.options = options
        self._engine = Engine(model, options)
        self.close = self._engine.close

    def wait_until_ready(self, tokenizer):
        return self._engine.limits

    async def connect(self, on_step, on_failure):
        self._on_step = on_step

    def send(self, submit):
        for request_id in submit.request_ids:
            submit.add_to(self._engine, request_id, None)
        asyncio.get_running_loop().call_soon(self._finish)

    def _finish(self):
        while self._engine.busy:
            self._on_step(self._engine.step(), self._engine.stats())


@pytest.fixture
def launch(model, monkeypatch, tmp_path, caplog):
    """Run a line, and return what a client and the operator saw."""
    monkeypatch.chdir(tmp_path)
    Path("brackets.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    for name in "MINIMOE_API_KEY", "VLLM_API_KEY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(server_main, "keep_releasing_memory", lambda: None)
    monkeypatch.setattr(server_main, "EngineProcess", LocalEngine)
    bind = server_main._bind
    seen = SimpleNamespace()

    def bind_loopback(host, port):
        seen.address = host, port
        return bind("127.0.0.1", 0)

    def visit(server, sockets):
        asyncio.run(server._dispatcher.connect())
        with closing(TestClient(server.config.app)) as http:
            seen.keyless = http.get("/v1/models").status_code, http.get("/metrics").status_code
            http.headers.update({"Authorization": "Bearer 0123", "Origin": "https://a.example"})
            models = http.get("/v1/models")
            seen.origin = models.headers.get("access-control-allow-origin")
            seen.names = [card["id"] for card in models.json()["data"]]
            seen.context = models.json()["data"][0]["max_model_len"]
            body = {"model": seen.names[-1], "messages": HELLO, "max_tokens": 6, "ignore_eos": True}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": True}
            reply = http.post("/v1/chat/completions", json=body).json()
            [choice] = reply["choices"]
            seen.tokens = choice["token_ids"]
            assert len(seen.tokens) == 6 and reply["model"] == seen.names[0]
            names = {entry["token"] for entry in choice["logprobs"]["content"]}
            assert names and names <= {f"token_id:{token}" for token in seen.tokens}
            seen.prompt = http.post("/detokenize", json={"tokens": reply["prompt_token_ids"]}).json()[
                "prompt"
            ]

    monkeypatch.setattr(server_main, "_bind", bind_loopback)
    monkeypatch.setattr(server_main.Server, "run", visit)

    def launch(line):
        words = shlex.split(line.replace("MODEL", model))
        while "=" in words[0]:
            monkeypatch.setenv(*words.pop(0).split("="))
        assert words.pop(0) == "minimoe"
        with caplog.at_level(logging.INFO, "minimoe"):
            assert main(words) == 0
        seen.needless = "".join(re.findall(r"not needed by minimoe: (.*)", caplog.text))
        seen.logged = "POST /v1/chat/completions 200" in caplog.text
        return vars(seen).copy()

    return launch


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MODEL", {"needless": "", "keyless": (200, 200), "logged": True}),
        ("MODEL --async-scheduling", {"needless": "async_scheduling"}),
        (f"MODEL {TOOLS}", {"needless": "enable_auto_tool_choice, tool_call_parser"}),
        (
            "MODEL --enable-reasoning --reasoning-parser deepseek_r1",
            {"needless": "enable_reasoning, reasoning_parser"},
        ),
        (
            "MODEL --port 8001 --tensor-parallel-size 1 --max-model-len 256 --reasoning-parser qwen3",
            {"context": 256},
        ),
        (
            "MODEL -tp 1 -pp 1 -dp 1 --enable-expert-parallel --trust-remote-code --dtype auto",
            {"context": 512},
        ),
        ("--model MODEL --host 0.0.0.0 --port 30000 --dtype half", {"address": ("0.0.0.0", 30000)}),
        ("MODEL --max_model_len 0.3k --gpu_memory_utilization=0.95 --max_num_seqs 8", {"context": 300}),
        ("MODEL --max-model-len auto --max-num-batched-tokens 2K --enforce-eager", {"context": 512}),
        ("MODEL --max-model-len -1 --kv-cache-dtype auto --swap-space 16 --block-size 32", {"context": 512}),
        (f"MODEL --rope-scaling '{YARN}' --max-model-len 2K", {"context": 2048}),
        (f"""MODEL --hf-overrides '{{"rope_parameters": {YARN}}}' --max-model-len 2k""", {"context": 2000}),
        (
            "MODEL --hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=2",
            {"context": 1024},
        ),
        ("MODEL --served-model-name small default --seed 7", {"names": ["small", "default"]}),
        ("--served-model-name small --trust-remote-code MODEL", {"names": ["small"]}),
        ("--api-key 0123 MODEL", {"keyless": (401, 401)}),
        ("MODEL --api-key other 0123 --public-metrics", {"keyless": (401, 200)}),
        ("""MODEL --allowed-origins '["*"]' --allowed-methods '["*"]'""", {"origin": "*"}),
        ("""MODEL --allowed-origins '["https://a.example"]'""", {"origin": "https://a.example"}),
        (
            "MODEL --chat-template ./brackets.jinja --chat-template-content-format string",
            {"prompt": "[Hello]"},
        ),
        (
            """MODEL --default-chat-template-kwargs '{"enable_thinking": false}'""",
            {"prompt": "<s><|turn|>user: Hello</s><|turn|>assistant: !"},
        ),
        ("MODEL --disable-log-requests --disable-log-stats --uvicorn-log-level warning", {"logged": False}),
        (
            "MODEL --no-enable-prefix-caching --enable-chunked-prefill -O3 -cc.cudagraph_mode=NONE",
            {"context": 512},
        ),
        (
            """MODEL --language-model-only --limit-mm-per-prompt '{"image": 0}' --load-format auto""",
            {"context": 512},
        ),
        (
            "MODEL --tokenizer MODEL --tokenizer-mode auto --structured-outputs-config.backend guidance",
            {"context": 512},
        ),
    ],
)
def test_a_line_starts_a_server_that_answers(launch, line, expected):
    seen = launch(f"minimoe serve {line}")
    assert {key: seen[key] for key in expected} == expected


def test_vllms_variable_for_the_key(launch):
    assert launch("VLLM_API_KEY=0123 minimoe serve MODEL")["keyless"] == (401, 401)
    assert launch("VLLM_API_KEY= minimoe serve MODEL")["keyless"] == (200, 200)


def test_sampling_defaults_can_be_dropped_and_overridden(launch):
    greedy = launch("minimoe serve MODEL")["tokens"]  # the checkpoint asks for a top_k of 1
    line = "minimoe serve MODEL --seed 1 --generation-config vllm --override-generation-config.temperature"
    assert launch(f"{line} 0")["tokens"] == greedy != launch(f"{line} 50")["tokens"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_the_command_line(launch, model, encoding):
    settings = f"""
        model: {model}
        port: 6379
        max_model_len: 128
        api-key: 0123
        served-model-name: [3.10, no]
        trust-remote-code: true
        async-scheduling: false
        enable-prefix-caching: false
        disable-log-requests: false
        hf-overrides: {{rope_scaling: {YARN}}}
    """
    Path("serve.yaml").write_text(settings, encoding, newline="\r\n")
    seen = launch("minimoe serve --config serve.yaml --max-model-len 1K")
    assert (seen["address"][1], seen["context"], seen["names"]) == (6379, 1024, ["3.10", "no"])
    assert seen["keyless"] == (401, 401) and seen["logged"]
    args = parse(["serve", "other/model", "--config", "serve.yaml", "-tp", "4"])
    assert (args.model, args.tensor_parallel_size, args.enable_prefix_caching) == ("other/model", 4, False)
    assert parse(["serve", "--api-key", '["a", "b"]']).model == DEFAULT_MODEL


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-lora --lora-modules a=b c=d", "enable_lora=True is not supported. There is no LoRA"),
        ("-dp 8 -ep", "data_parallel_size=8 is not supported"),
        ("--speculative-config.method eagle3", "not 'eagle3'"),
        ("--kv-cache-dtype fp8_e5m2", "kv_cache_dtype must be"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--batch-invariant --device cpu", "batch_invariant needs a GPU"),
        ("--batch-invariant -tp 2", "batch_invariant needs one rank"),
        ("--batch-invariant --fp8-activations", "batch_invariant excludes fp8_activations"),
        ("-q awq", "does not quantise"),
        (f"--max-logprobs {Limits.max_logprobs + 1}", f"The limit is {Limits.max_logprobs}"),
    ],
)
def test_a_refusal_gives_its_reason(model, capsys, flags, cause):
    assert main(["serve", model, "--port", "0", *shlex.split(flags)]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--allowed-origins [*]", "JSON strings"),
        ("--hf-overrides yarn", "JSON object"),
        ("--config missing.yaml", "cannot read missing.yaml"),
        ("--no-such-flag", "--no-such-flag"),
        ("--api-key one two --served-model-name small org/model", "put the model before"),
    ],
)
def test_a_flag_that_cannot_be_read_is_named(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        parse(["serve", *shlex.split(flags)])
    assert cause in capsys.readouterr().err


def test_the_docs_show_the_table_and_every_honoured_option_exists():
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    rows = (*HONOURED, *NOT_NEEDED, *REFUSED)
    for row in rows:
        assert f"| {', '.join(f'`{name}`' for name in row.names.split())} | {row.note} |" in page
    assert len(by_name(rows)) == sum(len(row.names.split()) for row in rows)
    unflagged = by_name(HONOURED).keys() - vars(parse(["serve"])).keys()
    assert unflagged == {"skip_tokenizer_init", "disable_uvicorn_access_log"}  # Python's alone, and an alias
