"""What a packed layer shows as its `weight` and its `bias`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from halfweight.errors import Error


def refuse_change() -> NoReturn:
    raise Error("cannot change the weight or the bias of a packed layer; call unpack_linears first")


class ReadOnlyTensor(Tensor):
    """Knows its shape, type and device, and fetches its values for each operation. A write, which would be lost, is
    refused, also through a view."""

    fetch: Callable[[], Tensor]

    @classmethod
    def of(cls, fetch: Callable[[], Tensor], like: Tensor, shape: Sequence[int] | None = None) -> Self:
        """A tensor with the type, device and layout of `like`, or a contiguous one of `shape` if that is given."""
        layout: dict[str, Any] = {} if shape else {"strides": like.stride(), "storage_offset": like.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, shape or like.shape, dtype=like.dtype, device=like.device, **layout)
        tensor.fetch = fetch
        return tensor

    @staticmethod
    def guarding(values: Tensor) -> "ReadOnlyTensor":
        return ReadOnlyTensor.of(lambda: values, values)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            refuse_change()
        if func in _AROUND_THE_DISPATCHER:
            return func(args[0].fetch().clone(), *args[1:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for i, argument in enumerate(func._schema.arguments):
            given = args[i] if i < len(args) else (kwargs or {}).get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                refuse_change()
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.fetch(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls.guarding, result) if func.is_view else result


_AROUND_THE_DISPATCHER = (Tensor.__repr__, Tensor.tolist, Tensor.numpy, Tensor.__deepcopy__, Tensor.__reduce_ex__)
