"""Packs the layers of a model, and unpacks them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from halfweight import _native
from halfweight.base.native_options import fill
from halfweight.errors import InvalidArgument
from halfweight.torch.linear import PackedLinear, become_dense, become_packed
from halfweight.torch.weights import PackedWeights, obstacle

_Names = dict[nn.Linear, list[str]]
# The names under which the libraries behind transformers' quantized layers hold their levels or scales.
_QUANTIZED_PARTS = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}
_QUANTIZED = "it is quantized; to keep its levels, load the checkpoint with halfweight.torch.load_quantized"


@dataclass(frozen=True)
class PackReport:
    """The layers that were packed, the modules that were left dense with the reasons, and the packed weights' size.

    `skipped` has every module with a matrix among its parameters, other than an embedding.
    """

    packed: list[str]
    skipped: dict[str, str]
    dense_bytes: int
    packed_bytes: int


def pack_linears(
    model: nn.Module, *, format: str = "auto", values: str = "exact", exclude: str | Iterable[str] = ()
) -> PackReport:
    """Turns each `nn.Linear` of a model into a `PackedLinear`, in place, and by default without loss.

    `format` and `values` are as for `LLM`. `exclude` names layers to leave, with wildcards as in "*.gate". A layer
    whose behaviour packing would change is left too. Weights that cannot be packed are refused before anything changes.

    Unlike in `LLM`, int4 and fp8 also round a head that is not tied. To keep it exact, give `exclude="lm_head"`.
    """
    options = fill(_native.EngineOptions(), format=format, values=values)
    names: _Names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            names[module].append(name)
    skipped = dict.fromkeys(_excluded(names, [exclude] if isinstance(exclude, str) else exclude), "excluded")
    skipped |= {layer: reason for layer in names if layer not in skipped and (reason := _peculiarity(layer))}
    for layer in names:
        if layer not in skipped and (reason := obstacle(layer.weight)):
            raise InvalidArgument(f"the weight of layer {names[layer][0]!r} {reason}, or exclude the layer")
    skipped |= dict.fromkeys(_tied(model, {layer for layer in names if layer not in skipped}), "tied to a dense tensor")

    layers = [layer for layer in names if layer not in skipped]
    twins = defaultdict(list)
    for layer in layers:
        twins[_identity(layer.weight), _identity(layer.bias)].append(layer)
    dense_bytes = packed_bytes = 0
    for group in twins.values():
        # Packed weights are not in PyTorch's memory, so it must hand back what the dense ones took.
        torch.cuda.empty_cache()
        dense_bytes += group[0].weight.nbytes
        packed = PackedWeights(group[0].weight, group[0].bias, options.format, options.values)
        packed_bytes += packed.native.bytes
        for layer in group:
            become_packed(layer, packed)
    torch.cuda.empty_cache()
    return PackReport(
        packed=[names[layer][0] for layer in layers],
        skipped={names[layer][0]: skipped[layer] for layer in names if layer in skipped} | _other_matrices(model),
        dense_bytes=dense_bytes,
        packed_bytes=packed_bytes,
    )


def unpack_linears(model: nn.Module) -> None:
    """Turns each `PackedLinear` of a model back into an `nn.Linear`, in place. Its parameters require gradients."""
    twins = defaultdict(list)
    for module in model.modules():
        if isinstance(module, PackedLinear):
            twins[module._packed].append(module)
    while twins:
        packed, group = twins.popitem()
        weight = nn.Parameter(packed.unpack())
        bias = None if packed.bias is None else nn.Parameter(packed.bias.clone())
        for layer in group:
            become_dense(layer, weight, bias)


def _excluded(names: _Names, patterns: Iterable[str]) -> list[nn.Linear]:
    layers = []
    for pattern in patterns:
        matches = [layer for layer in names if any(fnmatchcase(name, pattern) for name in names[layer])]
        if not matches:
            raise InvalidArgument(f"exclude has {pattern!r}, which matches no nn.Linear; see model.named_modules()")
        layers += matches
    return layers


def _is_quantized(module: nn.Module) -> bool:
    return not _QUANTIZED_PARTS.isdisjoint([*module._parameters, *module._buffers])


def _peculiarity(layer: nn.Linear) -> str | None:
    """Why the layer might compute something other than a plain matrix multiplication, or None."""
    if _is_quantized(layer):
        return _QUANTIZED
    if type(layer) is not nn.Linear:
        return f"a subclass, {type(layer).__name__}"
    if "forward" in vars(layer):
        return "its forward was replaced"
    if set(layer._parameters) != {"weight", "bias"} or layer._buffers or layer._modules:
        return "it holds more than a weight and a bias, as it does before torch.nn.utils.prune.remove"
    if type(layer.weight) is not nn.Parameter or layer.weight.layout != torch.strided:
        return "its weight is no plain tensor"
    if layer.weight.numel() == 0 or layer.weight.shape != (layer.out_features, layer.in_features):
        return "its weight is empty, or not of the layer's size"
    return None


def _other_matrices(model: nn.Module) -> dict[str, str]:
    """The modules that hold matrices and are no `nn.Linear`, such as fused experts and GPT-2's `Conv1D`."""
    reasons = {}
    for name, module in model.named_modules():
        matrices = [key for key, tensor in module.named_parameters(recurse=False) if tensor.ndim > 1]
        if _is_quantized(module) and not isinstance(module, nn.Linear):
            reasons[name] = _QUANTIZED
        elif matrices and not isinstance(module, nn.Linear | PackedLinear | nn.Embedding | nn.EmbeddingBag):
            reasons[name] = f"a {type(module).__name__}, not an nn.Linear, holds {', '.join(matrices)}"
    return reasons


def _tied(model: nn.Module, layers: set[nn.Linear]) -> list[nn.Linear]:
    """The layers whose weight another kind of module needs too, so that packing would add a copy and cut the tie."""
    needed = {
        tensor.data_ptr()
        for module in model.modules()
        if module not in layers
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    }
    return [layer for layer in layers if layer.weight.data_ptr() in needed]


def _identity(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.data_ptr(), tensor.shape, tensor.stride())
