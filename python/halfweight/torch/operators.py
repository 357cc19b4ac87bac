"""The operators `torch.ops.halfweight.*`. A handle is `PackedWeights.handle`; the sizes beside it are for tracing."""

from typing import Any

import torch
from torch import Tensor

from halfweight.errors import Error
from halfweight.torch.weights import PackedWeights

_library = torch.library.Library("halfweight", "DEF")
_library.define("linear(Tensor x, Tensor handle, int rows) -> Tensor")
_library.define("unpack(Tensor handle, int rows, int columns) -> Tensor")
_library.define("linear_backward(Tensor gradient, SymInt columns) -> Tensor")


def _linear(x: Tensor, handle: Tensor, rows: int) -> Tensor:
    return PackedWeights.of(handle).multiply(x)


def _unpack(handle: Tensor, rows: int, columns: int) -> Tensor:
    return PackedWeights.of(handle).unpack()


def _linear_backward(gradient: Tensor, columns: int) -> Tensor:
    """An operator of its own, because the compiler traces a backward pass even if none ever runs."""
    raise Error("a packed layer has no backward pass; call unpack_linears before training")


def _remember_columns(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.columns = inputs[0].shape[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return torch.ops.halfweight.linear_backward(gradient, ctx.columns), None, None


for _name, _kernel, _fake in [
    ("linear", _linear, lambda x, handle, rows: x.new_empty((*x.shape[:-1], rows))),
    ("unpack", _unpack, lambda handle, rows, columns: handle.new_empty((rows, columns))),
    ("linear_backward", _linear_backward, lambda y, columns: y.new_empty((*y.shape[:-1], columns))),
]:
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"halfweight::{_name}", _fake, lib=_library)
torch.library.register_autograd("halfweight::linear", _backward, setup_context=_remember_columns, lib=_library)

linear = torch.ops.halfweight.linear.default
unpack = torch.ops.halfweight.unpack.default


def is_observed(x: Tensor) -> bool:
    """Whether a compiler, a tracer or autograd must see the call. If none does, the dispatcher would only take time."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or (x.requires_grad and torch.is_grad_enabled())
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
