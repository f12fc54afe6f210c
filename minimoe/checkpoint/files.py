"""Finding a model's files, in a folder or on the Hugging Face Hub. This module imports no torch."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_USUAL_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
_SMALL_FILES = (
    "config.json",
    _INDEX,
    *_USUAL_FILES,
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "hf_quant_config.json",
)
_PATIENCE_SECONDS = 30
_PATIENCE_SECONDS_IF_CACHED = 3  # a machine with no network should still start promptly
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
    except (ValueError, RecursionError) as error:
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


def resolve(
    model: str,
    *,
    weights: bool = True,
    check: Callable[[Path], None] | None = None,
    revision: str | None = None,
    cache: str | None = None,
    needs: str = "config.json",
) -> Path:
    """Return the local folder of a folder or Hub name, downloading what is not cached yet.

    With `weights=False`, only the config, generation config and tokenizer files are fetched. `check`
    is given the folder once those are there, so that it can refuse a model before gigabytes are fetched.
    """
    folder = Path(model).expanduser()
    if folder.suffix.lower() == ".gguf" and not folder.is_dir():
        raise CheckpointError(f"{model} is a GGUF file, {_NO_GGUF}")
    if folder.is_file():
        raise CheckpointError(f"{model} is a file: give the folder that holds {needs}")
    if not model or not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII):
            raise CheckpointError(f"{model!r} is neither a folder nor a Hub name such as owner/model")
        folder = _from_hub(model, weights, check, revision, cache and str(Path(cache).expanduser()), needs)
    if not (folder / needs).is_file():
        if found := next(folder.glob("*.gguf"), None):
            raise CheckpointError(f"{found} is a GGUF file, {_NO_GGUF}")
        raise CheckpointError(f"{folder} has no {needs}")
    if weights:
        require_weights(folder)
    return folder


def _from_hub(
    model: str,
    weights: bool,
    check: Callable[[Path], None] | None,
    revision: str | None,
    cache: str | None,
    needs: str,
) -> Path:
    """A complete cached copy is used with no network. A partial one is completed, at its own commit."""
    import huggingface_hub as hub

    usable = None
    try:
        if isinstance(found := hub.try_to_load_from_cache(model, needs, cache, revision), str):
            folder = Path(found).parent
            revision = folder.name
            usable = None if weights and _missing_weights(folder) else folder
        if usable and not _unaccounted(usable):
            return usable
        patience = _PATIENCE_SECONDS_IF_CACHED if usable else _PATIENCE_SECONDS
        info = hub.model_info(model, revision=revision, timeout=patience)
        listed = {sibling.rfilename for sibling in info.siblings or ()}
        if not listed & {_SINGLE, _INDEX} and any(file.endswith(".gguf") for file in listed):
            raise CheckpointError(f"{model} holds GGUF, {_NO_GGUF}")
        if needs not in listed:
            raise CheckpointError(f"{model} has no {needs}")
        download = partial(hub.snapshot_download, model, cache_dir=cache)
        folder = Path(download(revision=revision, allow_patterns=list(_SMALL_FILES)))
        _note_absent(folder, set(_SMALL_FILES) - listed)
        if weights:
            if check:
                check(folder)
            download(revision=folder.name, allow_patterns=list(weight_files(folder)))
        return folder
    except CheckpointError:
        raise
    except Exception as error:  # the Hub's client lets through the errors of whichever HTTP library it uses
        if not usable:
            raise CheckpointError(f"{model} {_reason(model, error)}") from None
        if lacking := [name for name in _unaccounted(usable) if name in _USUAL_FILES]:
            note = "Warning: the cached %s has no %s, and the Hub could not be asked for more"
            logging.getLogger("minimoe").warning(note, model, " or ".join(lacking))
        return usable


def _absences(snapshot: Path) -> Path:
    """Where the Hub's cache keeps an empty file for each name that a commit is known not to have."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name


def _unaccounted(snapshot: Path) -> list[str]:
    places = (snapshot, _absences(snapshot))
    return [name for name in _SMALL_FILES if not any((place / name).is_file() for place in places)]


def _note_absent(snapshot: Path, names: set[str]) -> None:
    with suppress(OSError):  # a cache that is read-only is asked about again
        _absences(snapshot).mkdir(parents=True, exist_ok=True)
        for name in names:
            (_absences(snapshot) / name).touch()


def _reason(model: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated: accept its terms at https://huggingface.co/{model}, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision on the Hub"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "is neither a folder nor a model on the Hub (for a private one, run `hf auth login`)"
    cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
    return f"is not a folder, is not fully cached, and could not be downloaded: {cause}"
