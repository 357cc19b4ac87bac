"""Turns a folder or a Hub id into a local folder, downloading only what halfweight reads or carries along."""

import contextlib
import fnmatch
import glob
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from halfweight import _native
from halfweight.base.files import read_json_object
from halfweight.errors import Error, first_line
from halfweight.hub.bin_weights import (
    BIN,
    BIN_INDEX,
    SAFETENSORS,
    SAFETENSORS_INDEX,
    as_safetensors,
    has_safetensors,
    source_of,
)

Location = str | os.PathLike[str]

_TOKENIZER_FILES = [
    "config.json",  # It names the tokenizer's class where the tokenizer's own files do not.
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenization_*.py",
]
# `prune` carries these into its output. halfweight never runs a checkpoint's code, but transformers may need it.
_CODE_FILES = ["configuration_*.py", "modeling_*.py", "quantization.py"]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_LEGAL_FILES = [
    f"{case(start)}*"
    for start in ("licen", "model_licen", "notice", "copying", "use_policy")
    for case in (str.upper, str.lower, str.capitalize)
]
_CARD = "README.md"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# Older releases of AutoGPTQ, AutoAWQ and ModelOpt describe their quantization in a file of their own.
_GPTQ_SETTINGS = "quantize_config.json"
QUANTIZATION_SETTINGS = [_GPTQ_SETTINGS, "quant_config.json", "hf_quant_config.json"]
_MODEL_SETTINGS = ["config.json", "generation_config.json", "adapter_config.json"]
# If the repository has these files, the cache must have them too, or text would silently be tokenized wrongly.
_TOKENIZER_SETTINGS = ["tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_log = logging.getLogger("halfweight")


class Origin(NamedTuple):
    """Where a checkpoint came from. A field is None where that is not known."""

    repository: str | None
    """The Hub id."""
    commit: str | None
    license: str | None
    """As the model card names it, such as `apache-2.0`."""


def model_folder(model: Location, revision: str | None = None) -> Path:
    """A folder that the native library can read. `revision` is a branch, tag or commit of a model on the Hub.

    A model that the engine cannot run is refused before its weights are downloaded.
    """
    folder = _local_folder(model, revision) or _download_model(str(model), revision, _native.check_config)
    _refuse_adapter(folder)
    return as_safetensors(folder)


def checkpoint_folder(model: Location, revision: str | None = None) -> Path:
    """The checkpoint as it was saved, for transformers to read: of any architecture, and perhaps with `.bin` files."""
    folder = _local_folder(model, revision) or _download_model(str(model), revision, _refuse_adapter)
    _refuse_adapter(folder)
    return folder


def tokenizer_folder(tokenizer: Location, revision: str | None = None) -> Path:
    path = Path(tokenizer).expanduser()
    if path.name in _VOCABULARY_FILES and path.is_file():
        return path.parent
    return _local_folder(tokenizer, revision) or _download(
        str(tokenizer), revision, _TOKENIZER_SETTINGS, optional=_TOKENIZER_FILES
    )


def origin(folder: Path) -> Origin:
    """Where a folder that this module returned came from. It reads only local files."""
    repository, commit = _snapshot(folder) or (None, None)
    match card_metadata(folder).get("license"):
        case str(name) | [name, *_]:
            return Origin(repository, commit, str(name))
    return Origin(repository, commit, None)


def license_notices(folder: Path) -> list[str]:
    """What to tell someone who writes a copy of the model, if the Hub's cache may lack its licence files."""
    if (snapshot := _snapshot(folder)) is None:
        return []
    remedy = f"before you share the output, copy the licence from {snapshot[0]} on the Hub"
    if missing := _missing_files(*snapshot, folder, _LEGAL_FILES):
        return [f"the licence was not carried along, as the cache lacks {', '.join(missing)}: {remedy}"]
    if missing is None and not any(any(folder.glob(pattern)) for pattern in _LEGAL_FILES):
        return [f"no licence was carried along, as the cache holds none and the Hub was not reached: {remedy}"]
    return []


def _missing_files(repository: str, commit: str, folder: Path, patterns: Sequence[str]) -> list[str] | None:
    """The commit's files that match and that the folder lacks. None if the cache has no list of the commit's files."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        listed = [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None
    return [name for pattern in patterns for name in fnmatch.filter(listed, pattern) if not (folder / name).exists()]


def _snapshot(folder: Path) -> tuple[str, str] | None:
    """The Hub id and commit of a folder in the Hub's cache, whose path ends `models--ORG--NAME/snapshots/COMMIT`."""
    match source_of(folder).resolve().parts:
        case (*_, name, "snapshots", commit) if name.startswith("models--"):
            return name.removeprefix("models--").replace("--", "/"), commit
    return None


def card_metadata(folder: Path) -> dict[str, Any]:
    """The YAML header of the folder's model card. It is empty if the card is absent or malformed."""
    from huggingface_hub import metadata_load

    with contextlib.suppress(Exception):
        return metadata_load(folder / _CARD) or {}
    return {}


def _refuse_adapter(folder: Path) -> None:
    if any(os.path.lexists(folder / name) for name in _ADAPTER_FILES):
        _native.check_config(folder)  # It raises an error that says how to merge the adapter.


def _download_model(repository: str, revision: str | None, check: Callable[[Path], None]) -> Path:
    """`check` sees the folder before any weights are downloaded."""
    optional = [_CARD, *QUANTIZATION_SETTINGS, *_TOKENIZER_FILES, *_CODE_FILES, *_PROCESSOR_FILES, *_LEGAL_FILES]
    folder = _download(repository, revision, _MODEL_SETTINGS, optional=optional)
    commit = folder.name  # Later downloads name the commit, since the branch may move meanwhile.
    check(folder)
    if any((folder / name).exists() for name in _VOCABULARY_FILES):
        _download(repository, commit, _TOKENIZER_SETTINGS)

    index, names = SAFETENSORS_INDEX, [SAFETENSORS, SAFETENSORS_INDEX]
    has_bin = (folder / BIN).exists() or (folder / BIN_INDEX).exists()  # Cached .bin files are enough offline.
    _download(repository, commit, [] if has_bin else names, optional=names)
    if not has_safetensors(folder):
        index = BIN_INDEX
        _download(repository, commit, [BIN, BIN_INDEX, *_autogptq_weights(folder)])
    # The index picks the shards, since some repositories hold a second copy of the weights under other names.
    shards = read_json_object(folder / index).get("weight_map")
    if isinstance(shards, dict) and shards:
        _download(repository, commit, sorted({glob.escape(str(name)) for name in shards.values()}))
    return folder


def _autogptq_weights(folder: Path) -> list[str]:
    """AutoGPTQ names its one file of weights after its settings. The list is empty for any other model."""
    if not (folder / _GPTQ_SETTINGS).exists():
        return []
    settings = read_json_object(folder / _GPTQ_SETTINGS)
    return [glob.escape(f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size', -1)}g.safetensors")]


def _local_folder(location: Location, revision: str | None) -> Path | None:
    """The folder, or None if `location` may be a Hub id."""
    if location == "":
        raise Error("the model's name is empty: give a checkpoint folder or a Hub id")
    path = Path(location).expanduser()
    if path.is_dir():
        if revision is not None:
            _log.warning("%s is a local folder, which is used as it is: revision %r has no effect", path, revision)
        return path
    if path.exists():
        raise Error(f"{path} is a file: give the folder of a Hugging Face checkpoint")
    if not isinstance(location, str) or location.startswith(("/", ".", "~")) or location.count("/") > 1:
        raise Error(f"there is no folder {path}: give a checkpoint folder or a Hub id such as org/model")
    return None


def _download(repository: str, revision: str | None, needed: list[str], optional: Sequence[str] = ()) -> Path:
    """Downloads the files that match the patterns. Offline, the cache must hold the `needed` ones that exist."""
    from huggingface_hub import errors, snapshot_download

    try:
        try:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=[*needed, *optional]))
        except errors.LocalEntryNotFoundError:
            if (folder := _cached_folder(repository, revision)) is None:
                raise
    except errors.RevisionNotFoundError as error:
        raise Error(f"{repository} has no revision {revision!r}: give one of its branches, tags or commits") from error
    except errors.GatedRepoError as error:
        raise Error(f"{repository} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Error(
            f"{repository} is neither a folder nor a model on the Hub: "
            "check the name, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # The HTTP library, and so its exceptions, differs between versions of the client.
        cause = first_line(error)
        raise Error(f"{repository} is not a folder, and downloading it from the Hub failed: {cause}") from error
    if missing := _missing_files(repository, folder.name, folder, needed):
        raise Error(f"the Hub cannot be reached, and the cache lacks {missing[0]} of {repository}: try again online")
    return folder


def _cached_folder(repository: str, revision: str | None) -> Path | None:
    """The cache's folder of a revision, whichever files it holds."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None
