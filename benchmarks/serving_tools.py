"""What the server's benchmarks and tests share: a real server process, and a stand-in tokenizer."""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

CHAT = "/v1/chat/completions"
_TEMPLATE_TOKENS = 17  # around one message
_MARKS = ["return", "start", "channel", "constrain", "message", "end", "call"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{# <|channel|> tools tool_calls #}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


class ServerProcess:
    """`minimoe serve` on a free loopback port."""

    def __init__(self, model: str | Path, *flags: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [sys.executable, "-m", "minimoe", "serve", str(model), "--port", "0", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=Path(__file__).parent.parent)
        self.url = ""

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_until_ready(self, seconds: float = 600) -> None:
        deadline = time.monotonic() + seconds
        while not (found := re.search(r"Serving .* at (http\S+)\n", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
        self.url = found[1]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


@contextmanager
def serving(model: str | Path, *flags: str, wait: bool = True) -> Iterator[ServerProcess]:
    server = ServerProcess(model, *flags)
    try:
        if wait:
            server.wait_until_ready()
        yield server
    finally:
        server.close()


def read_metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        samples = [line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#"]
    return {name.removeprefix("minimoe_"): float(value) for name, value in samples}


def client_session(url: str | None = None, **options: Any) -> Any:
    """An `aiohttp` session that posts JSON, on any number of connections."""
    import aiohttp

    headers = {"Content-Type": "application/json"}
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), headers=headers, **options)


def chat_body(words: list[str], prompt_tokens: int, new_tokens: int) -> bytes:
    """A streamed chat of exactly these lengths, for the stand-in tokenizer."""
    content = "".join(random.choices(words, k=prompt_tokens - _TEMPLATE_TOKENS))
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    fields |= {"messages": [{"role": "user", "content": content}], "stream_options": {"include_usage": True}}
    return json.dumps(fields).encode()


def add_stand_in_tokenizer(checkpoint: Path, out: Path) -> list[str]:
    """Make `out` the checkpoint plus a tokenizer of its size with gpt-oss's control tokens.

    Every other id is a byte or a short word, so any token gives text. Returns the words: each is one token.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    for file in checkpoint.iterdir():
        if "safetensors" in file.name:
            (out / file.name).symlink_to(file.resolve())
    model = json.loads((checkpoint / "config.json").read_text())
    size = model["vocab_size"]
    (out / "config.json").write_text(json.dumps(model | {"eos_token_id": size - len(_MARKS)}))
    spellings = chain.from_iterable(product(ascii_lowercase, repeat=n) for n in range(1, 6))
    words = ["Ġ" + "".join(letters) for letters in islice(spellings, size - 256 - len(_MARKS))]
    vocabulary = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{mark}|>" for mark in _MARKS])
    tokenizer.save(str(out / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|return|>", "chat_template": _TEMPLATE}
    (out / "tokenizer_config.json").write_text(json.dumps(config))
    return [" " + word[1:] for word in words]
