"""Wraps the C++ layer, which takes raw addresses, in an interface of tensors that are checked first."""

import math
import weakref
from typing import NoReturn, Self

import torch
from torch import Tensor

from halfweight import _native
from halfweight.errors import Error, InvalidArgument
from halfweight.torch.stored import QuantizedWeight

_DTYPES = {torch.bfloat16: _native.DType.bfloat16, torch.float16: _native.DType.float16}
_DEVICES = {"cpu": _native.Device.cpu, "cuda": _native.Device.cuda}
_ALIGNMENT = _native.PackedLinear.alignment

_by_handle: "weakref.WeakValueDictionary[int, PackedWeights]" = weakref.WeakValueDictionary()
# Handles are never freed. If an address were reused, `torch.compile` could replay an old layer's graph for a new one.
_handles: list[Tensor] = []


def obstacle(weight: Tensor) -> str | None:
    """Why a matrix cannot be packed, with a remedy. It completes "the weight ..."."""
    if weight.is_meta:
        return "is on the meta device; load it first"
    if weight.device.type not in _DEVICES:
        return f"is on {weight.device}; move it to the CPU or to a CUDA device"
    if weight.dtype not in _DTYPES:
        return f"is {weight.dtype}; convert it to torch.bfloat16 or torch.float16"
    if max(weight.shape) > _native.PackedLinear.max_features:
        return f"has a side of {max(weight.shape):,}; split it into at most {_native.PackedLinear.max_features:,}"
    if not isinstance(weight, QuantizedWeight) and not all(map(math.isfinite, torch.aminmax(weight.detach()))):
        return "holds a NaN or an infinity; use finite weights"
    return None


class PackedWeights:
    """A packed matrix and its bias. They never change, so layers and their copies can share them."""

    def __init__(self, weight: Tensor, bias: Tensor | None, format: _native.Format, values: _native.Values) -> None:
        """The caller has checked `weight` with `obstacle`. A `QuantizedWeight` ignores `format` and `values`."""
        self.rows, self.columns = weight.shape
        self.dtype, self.device, self.format, self.values = weight.dtype, weight.device, format, values
        self.bias = None if bias is None else bias.detach().clone()
        self._gpu = weight.device.index if weight.is_cuda else None
        self._row_pitch, self._column_pitch = map(_native.PackedLinear.pitch, weight.shape)
        self._quantized = weight if isinstance(weight, QuantizedWeight) else None
        common = [] if bias is None else bias.tolist(), _DEVICES[self.device.type], self._gpu or 0, _DTYPES[self.dtype]
        if isinstance(weight, QuantizedWeight):
            self.native = weight.checkpoint.load_layer(weight.stored.name, *common, self._stream())
        else:
            weight = weight.detach().contiguous()
            self.native = _native.PackedLinear(
                weight.data_ptr(), self.rows, self.columns, *common, format, values, self._stream()
            )
        # Operators know the weights by this tensor's address. A number would be compiled in as a constant, so that
        # the blocks of a model could not share their code.
        self.handle = torch.zeros(1, dtype=self.dtype, device=self.device)
        _handles.append(self.handle)
        _by_handle[self.handle.data_ptr()] = self
        self._conversions: weakref.WeakValueDictionary[object, PackedWeights] = weakref.WeakValueDictionary()

    @staticmethod
    def of(handle: Tensor) -> "PackedWeights":
        try:
            return _by_handle[handle.data_ptr()]
        except KeyError:
            raise Error("this program's packed layer is gone; keep the model, and compile it in this process") from None

    def multiply(self, x: Tensor) -> Tensor:
        shape = x.shape
        if x.dtype is not self.dtype or x.device != self.device or not shape or shape[-1] != self.columns:
            raise InvalidArgument(
                f"a packed layer got {x.dtype} {list(shape)} on {x.device}; "
                f"give it {self.dtype} [..., {self.columns}] on {self.device}"
            )
        if self._column_pitch != self.columns:
            x = torch.nn.functional.pad(x, (0, self._column_pitch - self.columns))
        if not x.is_contiguous() or x.data_ptr() % _ALIGNMENT:
            x = x.clone(memory_format=torch.contiguous_format)
        out = x.new_empty((*shape[:-1], self._row_pitch))
        self.native.multiply(x.data_ptr(), x.numel() // self._column_pitch, out.data_ptr(), self._stream())
        return out if self._row_pitch == self.rows else _trimmed(out, self.rows)

    def unpack(self) -> Tensor:
        out = self.handle.new_empty((self.rows, self._column_pitch))
        self.native.unpack(out.data_ptr(), self._stream())
        return out if self._column_pitch == self.columns else _trimmed(out, self.columns)

    def to(self, device: torch.device, dtype: torch.dtype) -> "PackedWeights":
        """Packs the weights again for another device or type. Layers that share them also share the result.

        A checkpoint's levels are read again from its files, since rounding the unpacked weights would change them.
        """
        if (device, dtype) == (self.device, self.dtype):
            return self
        if (converted := self._conversions.get((device, dtype))) is None:
            quantized = self._quantized
            weight = self.unpack().to(device, dtype) if quantized is None else quantized.placed(device, dtype)
            if obstacle(weight):
                raise InvalidArgument(f"cannot pack these weights as {dtype} on {device}; call unpack_linears first")
            bias = None if self.bias is None else self.bias.to(device, dtype)
            converted = self._conversions[device, dtype] = PackedWeights(weight, bias, self.format, self.values)
        return converted

    def _stream(self) -> int:
        # The public `current_stream` builds an object, which takes longer than the launch.
        return 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise Error("cannot pickle a packed layer; save the model's state_dict(), or call unpack_linears first")


def _trimmed(padded: Tensor, width: int) -> Tensor:
    return padded[..., :width].clone(memory_format=torch.contiguous_format)
