"""Packed linear layers inside any PyTorch model."""

from halfweight.torch.linear import PackedLinear
from halfweight.torch.loading import load_quantized
from halfweight.torch.swap import PackReport, pack_linears, unpack_linears

__all__ = ["PackReport", "PackedLinear", "load_quantized", "pack_linears", "unpack_linears"]
