"""Finding a model's files, in a folder or on the Hugging Face Hub. This module imports no torch."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    _INDEX,
    *_TOKENIZERS,
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_NO_GGUF = "which is not supported: use the model's safetensors release"


class CheckpointError(ValueError):
    """A model cannot be found, read or run. The message names the file, tensor or key."""


def check_content(path: Path, start: bytes) -> None:
    """Refuse, from its first bytes, a file that only stands in for the real one."""
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{path} is a GGUF file, {_NO_GGUF}")


def read_json(path: str | Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    check_content(Path(path), content)
    try:
        value = json.loads(content)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not Unicode text at byte {error.start}: save it as UTF-8") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path) -> dict[str, list[str] | None]:
    """The files that should hold the weights, each with the tensors to take from it (None: all)."""
    if not (folder / _INDEX).is_file():
        return {_SINGLE: None}
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / _INDEX} has no weight_map")
    shards: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        shards.setdefault(str(file), []).append(name)
    for file in shards:
        if Path(file).anchor or ".." in Path(file).parts or not file.endswith(".safetensors"):
            raise CheckpointError(f"{folder / _INDEX} names {file!r}, not a safetensors file in its folder")
    if (folder / _SINGLE).is_file() and not any((folder / file).exists() for file in shards):
        return {_SINGLE: None}  # saving over a sharded checkpoint removes its shards but can leave the index
    return dict(shards)


def _missing_weights(folder: Path) -> list[str]:
    return [file for file in weight_files(folder) if not (folder / file).is_file()]


def require_weights(folder: Path) -> None:
    """Raise unless every weight file is there, saying what was found instead."""
    if not (missing := _missing_weights(folder)):
        return
    if missing != [_SINGLE]:
        raise CheckpointError(f"{folder / missing[0]} is missing, but {_INDEX} lists it: download it again")
    if found := next(folder.glob("*.gguf"), None):
        raise CheckpointError(f"{found} is a GGUF file, {_NO_GGUF}")
    raise CheckpointError(f"{folder} has neither {_SINGLE} nor {_INDEX}; only safetensors weights are read")


def resolve(model: str, *, weights: bool = True, check: Callable[[Path], None] | None = None) -> Path:
    """Return the local folder of a folder or Hub name, downloading what is not cached yet.

    With `weights=False`, only the config, generation config and tokenizer files are needed. `check`
    is given the folder once those are there, so that it can refuse a model before gigabytes are fetched.
    """
    folder = Path(model).expanduser()
    if folder.suffix.lower() == ".gguf" and not folder.is_dir():
        raise CheckpointError(f"{model} is a GGUF file, {_NO_GGUF}")
    if folder.is_file():
        raise CheckpointError(f"{model} is a file: give the folder that holds config.json and the weights")
    if not model or not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII):
            raise CheckpointError(f"{model!r} is neither a folder nor a Hub name such as owner/model")
        folder = _from_hub(model, weights, check)
    if not (folder / "config.json").is_file():
        if found := next(folder.glob("*.gguf"), None):
            raise CheckpointError(f"{found} is a GGUF file, {_NO_GGUF}")
        raise CheckpointError(f"{folder} has no config.json")
    if weights:
        require_weights(folder)
    return folder


def _from_hub(model: str, weights: bool, check: Callable[[Path], None] | None) -> Path:
    """A complete cached copy is used as it is, so starting needs no network."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    usable = None
    try:
        config = hub.try_to_load_from_cache(model, "config.json")
        if isinstance(config, str) and not (weights and _missing_weights(Path(config).parent)):
            usable = Path(config).parent
            if any((usable / file).is_file() for file in _TOKENIZERS):
                return usable
        return _download(model, weights, check)
    except CheckpointError:
        raise
    except Exception as error:  # the Hub's client lets through the errors of whichever HTTP library it uses
        if usable:
            return usable
        if isinstance(error, errors.GatedRepoError):
            reason = f"is gated: accept its terms at https://huggingface.co/{model}, then run `hf auth login`"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            reason = "is neither a folder nor a model on the Hub (for a private one, run `hf auth login`)"
        else:
            cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
            reason = f"is not a folder, is not fully cached, and could not be downloaded: {cause}"
        raise CheckpointError(f"{model} {reason}") from None


def _download(model: str, weights: bool, check: Callable[[Path], None] | None) -> Path:
    import huggingface_hub as hub

    info = hub.model_info(model, timeout=30)
    files = {sibling.rfilename for sibling in info.siblings or ()}
    if not files & {_SINGLE, _INDEX} and any(file.endswith(".gguf") for file in files):
        raise CheckpointError(f"{model} holds GGUF, {_NO_GGUF}")
    if "config.json" not in files:
        raise CheckpointError(f"{model} has no config.json")
    folder = Path(hub.snapshot_download(model, allow_patterns=list(_SMALL_FILES)))
    if weights:
        if check:
            check(folder)
        hub.snapshot_download(model, revision=folder.name, allow_patterns=list(weight_files(folder)))
    return folder
