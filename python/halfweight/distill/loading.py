"""Reads and writes models through transformers. A checkpoint's own code is never run."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from halfweight import _native, hub
from halfweight.base.files import read_json_object
from halfweight.distill.workspace import flush
from halfweight.errors import Error, first_line

_SHARD_SIZE = "5GB"


def is_plain(folder: Path) -> bool:
    """Whether the checkpoint is neither packed nor quantized."""
    config = read_json_object(folder / "config.json")
    has_config_file = any((folder / name).exists() for name in hub.QUANTIZATION_SETTINGS)
    return not (config.get("quantization_config") or config.get("compression_config") or has_config_file)


def require_plain(folder: Path) -> None:
    if not is_plain(folder):
        raise Error(
            f"{folder} is packed or quantized, and distill trains plain weights: "
            "give the original model, or the plain copy that `halfweight unpack MODEL OUT` writes"
        )


@contextlib.contextmanager
def _through_transformers(folder: Path) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A config, a shard or a model class can fail in any way.
        raise Error(f"transformers cannot load {folder} as a causal language model: {first_line(error)}") from error


def skeleton(folder: Path) -> PreTrainedModel:
    """The model without its weights, which takes no memory."""
    with _through_transformers(folder), torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    return model


def load(folder: Path, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Loads the model on the CPU, frozen and without dropout. With no `dtype`, its tensors keep their stored type."""
    require_plain(folder)
    with _through_transformers(folder):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True
        )
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):  # transformers would fill these with random numbers.
        raise Error(
            f"{folder} lacks the tensor {missing[0]}: download it again, or if it has masks, run `halfweight unpack`"
        )
    model.requires_grad_(False).eval()
    return model


def stored_dtype(folder: Path) -> torch.dtype:
    """The type that the config declares, or else float32, so that an estimate of sizes errs on the safe side."""
    config = read_json_object(folder / "config.json")
    name = config.get("dtype") or config.get("torch_dtype")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(name), torch.float32)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """For writing a checkpoint with a config.json, in place of what an earlier attempt may have left in `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield
    except Exception as error:  # safetensors has an exception of its own for a full disk.
        raise Error(f"cannot write {folder}: {first_line(error)}; repeat the command to resume") from error
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)  # safetensors makes its files private.
        flush(path)


def save(model: PreTrainedModel, folder: Path, *, source: Path, tokenizer: Path | None, module_names: bool) -> None:
    """Writes a whole checkpoint of `model`, with the source's config, tokenizer and licence.

    With `module_names`, tensors are named after their modules, even if transformers renamed them on loading.
    """
    with writing(folder):
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE, save_original_format=not module_names)
    config, written = read_json_object(source / "config.json"), read_json_object(folder / "config.json")
    # Keep the source's config, since older engines misread what a newer transformers writes. The exception is where
    # `model_type` differs: then only the language model of a multimodal checkpoint was loaded.
    if config.get("model_type") == written["model_type"]:
        shutil.copyfile(source / "config.json", folder / "config.json")
    _native.copy_companions(source, tokenizer or source, folder)
