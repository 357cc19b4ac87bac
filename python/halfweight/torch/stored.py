"""The tensors of a checkpoint, as the engine's readers give them."""

from typing import Any, cast

import torch
from torch import Tensor

from halfweight import _native
from halfweight.errors import Error
from halfweight.hub.bin_file import ELEMENT_TYPES
from halfweight.torch.read_only import ReadOnlyTensor

_TORCH_TYPES = {stored: getattr(torch, name.removeprefix("torch.")) for name, stored in ELEMENT_TYPES.items()}


class QuantizedWeight(ReadOnlyTensor):
    """Stands for a quantized tensor that is still in its checkpoint. An operation on it gets the dequantized values.

    It stays a `QuantizedWeight` when it is made a parameter. So after transformers has loaded a model, each one that is
    left shows which of the checkpoint's tensors a parameter is, however the names were changed on the way.
    """

    checkpoint: _native.Checkpoint
    stored: _native.StoredTensor

    @staticmethod
    def in_checkpoint(checkpoint: _native.Checkpoint, stored: _native.StoredTensor, like: Tensor) -> "QuantizedWeight":
        """It has the type and the device of `like`."""
        *experts, rows, columns = stored.shape
        shape = (*experts, columns, rows) if stored.is_transposed else stored.shape
        weight = QuantizedWeight.of(lambda: read(checkpoint, stored).to(like), like, shape)
        weight.checkpoint, weight.stored = checkpoint, stored
        return weight

    def placed(self, device: torch.device, dtype: torch.dtype) -> "QuantizedWeight":
        """The same tensor on another device or in another type, still unread."""
        return self.in_checkpoint(self.checkpoint, self.stored, torch.empty(0, device=device, dtype=dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.alias.default, torch.ops.aten.detach.default):
            return args[0].placed(args[0].device, args[0].dtype)
        return super().__torch_dispatch__(func, types, args, kwargs)


def dtype_of(stored: _native.StoredTensor) -> torch.dtype:
    """For a quantized tensor, it is the type of the checkpoint's unquantized ones."""
    if stored.type not in _TORCH_TYPES:
        raise Error(f"tensor {stored.name!r} has the type {stored.type}; save it as bfloat16, float16 or float32")
    return cast(torch.dtype, _TORCH_TYPES[stored.type])


def read(checkpoint: _native.Checkpoint, stored: _native.StoredTensor) -> Tensor:
    """The tensor on the CPU, as a checkpoint that is neither packed nor quantized would have it."""
    values = torch.empty(stored.shape, dtype=dtype_of(stored), device="cpu")
    checkpoint.read(stored.name, values.data_ptr())
    return values.mT.contiguous() if stored.is_transposed else values
