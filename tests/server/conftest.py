from functools import cache

import pytest

from benchmarks.serving_tools import serving
from minimoe.text.tokenizer import Tokenizer
from tests.checkpoints import write_checkpoint
from tests.text.reply_families import END, VOCAB_SIZE, write_tokenizer

for package in ("fastapi", "llguidance", "openai", "anthropic"):
    pytest.importorskip(package)

from tests.server.scripted import ScriptedServer  # noqa: E402


@pytest.fixture(scope="session")
def tokenizer_of(tmp_path_factory):
    return cache(lambda family: Tokenizer(write_tokenizer(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="module")
def _shared_servers():
    servers = {}
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture
def scripted(tokenizer_of, _shared_servers):
    """A family's server, saying `text`. One with options of its own lasts for this test only."""
    own = []

    def get(family="plain", text="Hello", **options):
        if options:
            own.append(server := ScriptedServer(tokenizer_of(family), **options))
        elif not (server := _shared_servers.get(family)):
            server = _shared_servers[family] = ScriptedServer(tokenizer_of(family))
        server.engine.reset()
        server.say(text)
        return server

    yield get
    for server in own:
        server.close()


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return write_tokenizer(
        write_checkpoint(folder, "gpt_oss", vocab_size=VOCAB_SIZE, eos_token_id=END), "harmony"
    )


@pytest.fixture(scope="session")
def small_server(small_model):
    """A random gpt-oss behind the real command, engine process and all."""
    flags = ["--device", "cpu", "--dtype", "float32", "--served-model-name", "model", "--max-num-seqs", "4"]
    with serving(small_model, *flags, "--enable-return-routed-experts") as server:
        yield server
