"""Builds a transformers model whose packed layers hold a quantized checkpoint's own levels."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from halfweight import _native, hub
from halfweight.base.packages import require_packages
from halfweight.errors import Error, InvalidArgument, first_line
from halfweight.hub.bin_weights import as_safetensors
from halfweight.torch.linear import become_packed
from halfweight.torch.read_only import ReadOnlyTensor
from halfweight.torch.stored import QuantizedWeight, dtype_of, read
from halfweight.torch.weights import PackedWeights, obstacle

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_log = logging.getLogger("halfweight")


def load_quantized(
    model: hub.Location,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    auto_class: Any = None,
) -> "PreTrainedModel":
    """Loads a quantized checkpoint, from a folder or the Hub, as a transformers model with packed layers.

    Each quantized `nn.Linear` becomes a `PackedLinear` with the checkpoint's own levels, scales and zero points. Any
    other quantized tensor is dequantized, with a warning. Unquantized layers are left for `pack_linears`.

    `dtype` is that of the activations: by default float16 if the unquantized tensors have it, and else bfloat16.
    `auto_class` is `transformers.AutoModelForCausalLM` unless you give another. The checkpoint's code is never run.
    """
    require_packages("load_quantized", "transformers")
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise InvalidArgument(f"dtype is {dtype!r}; give torch.bfloat16 or torch.float16")
    place = torch.empty(0, device=device).device  # Unlike "cuda", it has an index.
    folder = as_safetensors(hub.checkpoint_folder(model, revision))
    checkpoint = _native.Checkpoint(folder)
    tensors = checkpoint.tensors()
    quantized = [stored for stored in tensors if stored.is_quantized]
    if not quantized:
        raise InvalidArgument(f"{model} is not quantized; load it with transformers, and call pack_linears")
    dtype = dtype or (torch.float16 if dtype_of(quantized[0]) == torch.float16 else torch.bfloat16)

    with torch.inference_mode(False):  # transformers makes views of these tensors on threads that are not in that mode.
        like = torch.empty(0, dtype=dtype, device="cpu")
        state = {stored.name: read(checkpoint, stored) for stored in tensors if not stored.is_quantized}
        state |= {stored.name: QuantizedWeight.in_checkpoint(checkpoint, stored, like) for stored in quantized}
        built = _build(folder, state, dtype, auto_class)
        del state
        packed = _settle_weights(built, place)
        nn.Module.to(built, place)
    if dense := [stored.name for stored in quantized if stored.name not in packed]:
        _log.warning(
            "%s not packed, but dequantized to 16 bits if the model uses %s: a packed layer needs a plain nn.Linear "
            "with an untied weight, and groups of whole rows or of a multiple of 32 columns",
            *((f"{dense[0]} and {len(dense) - 1} more are", "them") if dense[1:] else (f"{dense[0]} is", "it")),
        )
    return built


def _build(folder: Path, state: dict[str, Tensor], dtype: torch.dtype, auto_class: Any) -> "PreTrainedModel":
    """Has transformers load `state` into the unquantized form of the folder's model."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for section in (config, config.get_text_config(decoder=True)):
            for key in _native.Checkpoint.quantization_keys:
                vars(section).pop(key, None)
        with torch.device("meta"):  # An auto class cannot load without a folder, but it chooses the class and config.
            empty = (auto_class or transformers.AutoModelForCausalLM).from_config(config, trust_remote_code=False)
        generation = getattr(empty, "generation_config", None)
        if (folder / "generation_config.json").exists():
            generation = transformers.GenerationConfig.from_pretrained(folder)
        loaded: Any = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (Error, MemoryError):
        raise
    except Exception as error:  # A config or a model class can fail in any way.
        raise Error(f"transformers cannot build the model in {folder}: {first_line(error)}") from error
    # transformers has filled both of these kinds with random numbers.
    if mismatched := sorted(loaded[1]["mismatched_keys"]):
        name, stored, expected = mismatched[0]
        raise Error(
            f"tensor {name} has shape {list(stored)}, but the model asks for {list(expected)}; "
            "check that config.json belongs to these weights"
        )
    if missing := sorted(loaded[1]["missing_keys"]):
        raise Error(f"{folder} lacks the tensor {missing[0]}; download it again, or give the auto_class that fits it")
    model: PreTrainedModel = loaded[0]
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _settle_weights(model: nn.Module, device: torch.device) -> set[str]:
    """Packs or dequantizes each parameter that is still unread. Returns the checkpoint's names for the packed ones."""
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for key, held in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(held, ReadOnlyTensor):
                users[held].append((module, key))
    packed = set()
    for parameter, uses in users.items():
        layers = [module for module, key in uses if type(module) is nn.Linear and key == "weight"]
        if isinstance(parameter, QuantizedWeight) and parameter.stored.is_packable and len(layers) == len(uses):
            weight = parameter.placed(device, parameter.dtype)
            if reason := obstacle(weight):
                raise InvalidArgument(f"cannot load onto {device}: the weight {weight.stored.name} {reason}")
            for layer in layers:
                bias = None if layer.bias is None else layer.bias.to(device)
                become_packed(layer, PackedWeights(weight, bias, _native.Format.auto, _native.Values.exact))
            packed.add(weight.stored.name)
        else:
            values = nn.Parameter(parameter.clone().detach().to(device))
            for module, key in uses:
                module.register_parameter(key, values)
    return packed
