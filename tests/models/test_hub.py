"""Hub names, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api, snapshot_download

from minimoe.checkpoint.files import CheckpointError, resolve
from minimoe.models.loader import check_config
from tests.checkpoints import write_checkpoint
from tests.models.driver import edit_config, load, shard

NAME, COMMIT = "someone/model", "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.folder` as NAME, and lists in `hub.fetched` the files that were downloaded."""
    state = SimpleNamespace(folder=write_checkpoint(tmp_path / "repo", "olmoe"), fetched=[], asked=[])
    state.gated = False
    (state.folder / "tokenizer_config.json").write_text("{}")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, files = self.path.partition("?")[0], sorted(state.folder.iterdir())
            state.asked.append(path)
            if "no-such-tag" in path:
                self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            elif NAME not in path:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name} for f in files
                ]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith("/api/"):
                info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": f.name} for f in files]}
                self.reply(200, json.dumps(info).encode())
            elif state.gated:
                self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
            else:
                file = state.folder / path.rpartition("/")[2]
                state.fetched += [file.name] if self.command == "GET" else []
                body = file.read_bytes()
                self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for header in ((headers or {}) | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        for key, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, key, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def test_only_needed_files_are_downloaded_and_the_cache_works_offline(hub, monkeypatch):
    shards = [path.name for path in shard(hub.folder)]
    for stray in "consolidated.safetensors", "pytorch_model.bin", "modeling_olmoe.py", "README.md":
        (hub.folder / stray).write_text(stray)
    small = ["config.json", "model.safetensors.index.json", "tokenizer_config.json"]
    resolve(NAME, weights=False)
    assert sorted(hub.fetched) == small
    folder = resolve(NAME)
    assert sorted(hub.fetched) == sorted(small + shards)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load(resolve(NAME)).vocab_size == 515
    (folder / "tokenizer_config.json").unlink()
    assert resolve(NAME) == folder
    (folder / shards[0]).unlink()
    with pytest.raises(CheckpointError, match="not fully cached"):
        resolve(NAME)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.folder, rope_scaling={"rope_type": "longrope"})
    with pytest.raises(CheckpointError, match="longrope"):
        resolve(NAME, check=check_config)
    assert "model.safetensors" not in hub.fetched


def test_unknown_gated_and_gguf_names(hub):
    with pytest.raises(CheckpointError, match="nobody/nothing is neither a folder nor a model on the Hub"):
        resolve("nobody/nothing")
    hub.gated = True
    with pytest.raises(CheckpointError, match=f"{NAME} is gated"):
        resolve(NAME)
    (hub.folder / "model.safetensors").rename(hub.folder / "model.gguf")
    with pytest.raises(CheckpointError, match="GGUF"):
        resolve(NAME)


@pytest.mark.parametrize("lost", ["tokenizer.json", "chat_template.jinja", "generation_config.json"])
@pytest.mark.parametrize("weights", [False, True])
def test_a_partial_cache_is_completed_and_then_needs_no_network(hub, lost, weights):
    for name in "tokenizer.json", "chat_template.jinja", "generation_config.json":
        (hub.folder / name).write_text(json.dumps({"name": name}))
    snapshot_download(NAME, ignore_patterns=[lost])
    hub.fetched.clear()
    assert (resolve(NAME, weights=weights) / lost).is_file()
    assert hub.fetched == [lost]
    hub.asked.clear()
    resolve(NAME)
    assert not hub.asked


def test_a_partial_cache_that_cannot_be_completed_is_used_with_a_warning(hub, monkeypatch, caplog):
    folder = snapshot_download(NAME, ignore_patterns=["generation_config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(resolve(NAME)) == folder
    assert "has no generation_config.json" in caplog.text


def test_a_revision_is_fetched_into_the_folder_that_was_named(hub, tmp_path):
    folder = resolve(NAME, revision="v2", cache=str(tmp_path / "elsewhere"))
    assert folder.is_relative_to(tmp_path / "elsewhere") and not (tmp_path / "cache").exists()
    assert hub.asked[0].endswith("/revision/v2")
    with pytest.raises(CheckpointError, match="no such revision"):
        resolve(NAME, revision="no-such-tag")
