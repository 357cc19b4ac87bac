"""The operators `torch.ops.halfweight.*`. A handle is `PackedWeights.handle`; the sizes beside it are for tracing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfweight.errors import Error
from halfweight.torch.weights import PackedWeights

_library = torch.library.Library("halfweight", "DEF")


def _define(name: str, arguments: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"halfweight::{name}", fake, lib=_library)
    return getattr(torch.ops.halfweight, name).default


def _linear(x: Tensor, handle: Tensor, rows: int) -> Tensor:
    return PackedWeights.of(handle).multiply(x)


def _unpack(handle: Tensor, rows: int, columns: int) -> Tensor:
    return PackedWeights.of(handle).unpack()


def _linear_backward(gradient: Tensor, columns: int) -> Tensor:
    """An operator of its own, because the compiler traces a backward pass even if none ever runs."""
    raise Error("a packed layer has no backward pass; call unpack_linears before training")


def _with_width(like: Tensor, width: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], width))


def _remember_columns(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.columns = inputs[0].shape[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return linear_backward(gradient, ctx.columns), None, None


linear = _define("linear", "Tensor x, Tensor handle, int rows", _linear, lambda x, _, rows: _with_width(x, rows))
linear_backward = _define("linear_backward", "Tensor gradient, SymInt columns", _linear_backward, _with_width)
unpack = _define("unpack", "Tensor handle, int rows, int columns", _unpack, lambda like, *shape: like.new_empty(shape))
torch.library.register_autograd("halfweight::linear", _backward, setup_context=_remember_columns, lib=_library)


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
