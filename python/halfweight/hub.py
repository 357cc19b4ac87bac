"""Turns a folder or a Hub id into a local folder, downloading only what halfweight reads or carries along."""

import glob
import os
from pathlib import Path

from halfweight.bin_weights import BIN, BIN_INDEX, SAFETENSORS, SAFETENSORS_INDEX, as_safetensors, has_safetensors
from halfweight.errors import Error, first_line
from halfweight.files import read_json_object

Location = str | os.PathLike[str]

_TOKENIZER_FILES = [
    "config.json",  # It tells the kind of a tokenizer whose own files do not.
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "tokenization_*.py",
]
# `prune` carries these into its output. halfweight never runs a checkpoint's code, but transformers may need it.
_CODE_FILES = ["configuration_*.py", "modeling_*.py", "quantization.py"]
_LEGAL_FILES = [
    f"{case(start)}*"
    for start in ("licen", "model_licen", "notice", "copying", "use_policy")
    for case in (str.upper, str.lower, str.capitalize)
]
_MODEL_FILES = ["generation_config.json", SAFETENSORS, SAFETENSORS_INDEX, *_CODE_FILES, *_LEGAL_FILES]


def model_folder(model: Location) -> Path:
    """A folder that the native library can read."""
    return as_safetensors(_local_folder(model) or _download_model(str(model)))


def _download_model(repository: str) -> Path:
    folder, index = _download(repository, _MODEL_FILES + _TOKENIZER_FILES), SAFETENSORS_INDEX
    if not has_safetensors(folder):
        folder, index = _download(repository, [BIN, BIN_INDEX]), BIN_INDEX
    # Shards go by the index, since some repositories hold a second copy of the weights under other names.
    shards = read_json_object(folder / index).get("weight_map")
    if isinstance(shards, dict) and shards:
        return _download(repository, sorted({glob.escape(str(name)) for name in shards.values()}))
    return folder


def tokenizer_folder(tokenizer: Location) -> Path:
    path = Path(tokenizer).expanduser()
    if path.name in ("tokenizer.json", "tokenizer.model", "vocab.json") and path.is_file():
        return path.parent
    return _local_folder(tokenizer) or _download(str(tokenizer), _TOKENIZER_FILES)


def _local_folder(location: Location) -> Path | None:
    """The folder, or None if `location` may be a Hub id."""
    if location == "":
        raise Error("the model's name is empty: give a checkpoint folder or a Hub id")
    path = Path(location).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise Error(f"{path} is a file: give the folder of a Hugging Face checkpoint")
    if not isinstance(location, str) or location.startswith(("/", ".", "~")) or location.count("/") > 1:
        raise Error(f"there is no folder {path}: give a checkpoint folder or a Hub id such as org/model")
    return None


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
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
