"""Rewrites one PyTorch `.bin` file as safetensors, and runs none of its code."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from halfweight import _native
from halfweight.base.progress import Progress
from halfweight.errors import Error, first_line

if TYPE_CHECKING:
    from torch import Tensor

# Earlier releases have known ways for a crafted file to get past `weights_only`.
_OLDEST_TORCH = "2.10"
ELEMENT_TYPES = {
    "torch.bfloat16": "BF16",
    "torch.float16": "F16",
    "torch.float32": "F32",
    "torch.float64": "F64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.bool": "BOOL",
    "torch.uint8": "U8",
    "torch.int8": "I8",
    "torch.int16": "I16",
    "torch.int32": "I32",
    "torch.int64": "I64",
}


def convert_file(shard: Path, output: Path, progress: Progress) -> list[str]:
    """Writes the tensors of `shard` to `output`, and returns their names."""
    # If a mapped file is truncated meanwhile, a system call that reads it fails cleanly, but a copy gets SIGBUS.
    # So tensors that have to be copied are loaded without mapping.
    tensors = _load(shard, mapped=True)
    if not all(tensor.is_contiguous() for tensor in tensors.values()):
        tensors = _load(shard, mapped=False)
    import torch

    entries = [(name, ELEMENT_TYPES[str(tensor.dtype)], list(tensor.shape)) for name, tensor in tensors.items()]
    writer = _native.SafetensorsWriter(output, entries)
    for done, (name, tensor) in enumerate(tensors.items(), 1):
        values = tensor.detach().contiguous().as_strided([tensor.numel()], [1])  # A lone value may have any stride.
        writer.write(name, values.view(torch.uint8))
        progress(f"Converting {shard.name}", done, len(tensors))
    writer.finish()
    return list(tensors)


def _load(shard: Path, *, mapped: bool) -> "dict[str, Tensor]":
    """Loads and checks the tensors. With `mapped`, the file is memory-mapped instead of read."""
    remedy = f"pip install 'torch>={_OLDEST_TORCH}', or use the model's safetensors release"
    try:
        import torch
    except ImportError:
        raise Error(f"reading {shard} takes PyTorch, which is not installed: {remedy}") from None
    if torch.__version__ < _OLDEST_TORCH:  # `__version__` is a string subclass that compares as a version.
        raise Error(f"PyTorch {torch.__version__} cannot read {shard} safely: {remedy}")

    if not zipfile.is_zipfile(shard):
        raise Error(
            f"{shard} is unreadable, cut short, a Git LFS pointer, or in the unsafe format from before PyTorch 1.6: "
            "download it again, or save it with a newer PyTorch"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(shard, map_location="cpu", weights_only=True, mmap=mapped)
    except MemoryError:
        raise
    except pickle.UnpicklingError:
        raise Error(
            f"{shard} holds more than tensors, and halfweight never runs code: save only the model's state_dict"
        ) from None
    except Exception as error:  # A damaged file can fail in any way.
        cause = first_line(error).partition(". ")[0]
        raise Error(f"PyTorch cannot read {shard} ({cause!r:.120}): download it again") from None

    if not isinstance(content, dict) or not content:
        raise Error(f"{shard} does not hold tensors by name: save the model's state_dict")
    for name, tensor in content.items():
        is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        if not (isinstance(name, str) and name.isprintable() and is_plain and str(tensor.dtype) in ELEMENT_TYPES):
            raise Error(f"{name!r:.80} in {shard} is not a dense, unquantized tensor: save the model's state_dict")
        # A saved view can repeat a few values without bound. Real ones, such as position ids, are tiny.
        if tensor.nbytes > max(tensor.untyped_storage().nbytes(), 1 << 20):
            raise Error(f"{name!r:.80} in {shard} is larger than its data: download the file again")
    return content
