"""The `nn.Module` that replaces an `nn.Linear`."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from halfweight.torch import operators
from halfweight.torch.read_only import ReadOnlyTensor, refuse_change
from halfweight.torch.weights import PackedWeights

_PARAMETERS = ("weight", "bias")


class PackedLinear(nn.Module):
    """What `pack_linears` and `load_quantized` turn an `nn.Linear` into. It is for inference only."""

    in_features: int
    out_features: int
    _packed: PackedWeights
    _handle: Tensor

    def __init__(self) -> None:
        raise TypeError("make a PackedLinear by calling pack_linears on an nn.Linear")

    def forward(self, input: Tensor) -> Tensor:
        packed = self._packed
        if input.dtype != packed.dtype and torch.is_autocast_enabled(input.device.type):
            input = input.to(packed.dtype)
        if operators.is_observed(input):
            return cast(Tensor, operators.linear(input, self._handle, self.out_features))
        return packed.multiply(input)

    @property
    def weight(self) -> Tensor:
        """Read-only. Its shape, type and device cost nothing; its values are unpacked each time that they are used."""
        if torch.compiler.is_compiling():
            return cast(Tensor, operators.unpack(self._handle, self.out_features, self.in_features))
        return ReadOnlyTensor.of(self._packed.unpack, self._packed.handle, (self.out_features, self.in_features))

    @property
    def bias(self) -> Tensor | None:
        """Read-only."""
        bias = self._packed.bias
        return bias if bias is None or torch.compiler.is_compiling() else ReadOnlyTensor.guarding(bias)

    @property
    def layout(self) -> str:
        """The name of the packed format, such as "bitmap12"."""
        return self._packed.native.layout

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, layout={self.layout}"

    def _hold(self, packed: PackedWeights) -> None:
        self._packed = packed
        self.register_buffer("_handle", packed.handle, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch calls this for `to`, `cuda`, `half` and similar conversions."""
        target = fn(self._packed.handle.clone())
        self._hold(self._packed.to(target.device, target.dtype))
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._packed.unpack()
        if self._packed.bias is not None:
            destination[f"{prefix}bias"] = self._packed.bias.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if any(prefix + name in state_dict for name in _PARAMETERS):
            refuse_change()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PARAMETERS:
            refuse_change()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._hold(self._packed)  # A copied handle has a new address, which identifies no weights.


def become_packed(layer: nn.Module, packed: PackedWeights) -> None:
    """Converts the layer in place, so that its hooks remain, and no reference to it keeps the dense weight alive."""
    del layer.weight, layer.bias
    layer.__class__ = PackedLinear
    cast(PackedLinear, layer)._hold(packed)


def become_dense(layer: nn.Module, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
    del layer._packed, layer._handle
    layer.__class__ = nn.Linear
    layer.register_parameter("weight", weight)
    layer.register_parameter("bias", bias)
