"""The checkpoints and the output of a run that quantizes.

Its checkpoint is a plain model that holds the latent weights, with a file of their grids. Rounding those weights to
those grids gives exactly the model that was trained. That is how a run is resumed, and how its output is written.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from halfweight import _native
from halfweight.distill import loading, quantization
from halfweight.distill.anatomy import matrices_of
from halfweight.distill.quantization import Grids
from halfweight.distill.ranks import Ranks
from halfweight.distill.shards import gathered, shard_of
from halfweight.distill.workspace import flush
from halfweight.errors import Error, InvalidArgument, first_line

_GRIDS = "grids.safetensors"


def group_size_for(model: nn.Module, asked: int | None) -> int:
    """Chooses the size of the groups, and refuses a model whose quantized form other engines would not load."""
    matrices = matrices_of(model)
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for matrix in matrices:
        if not isinstance(matrix.module, nn.Linear) or uses.count(id(matrix.weight)) > 1:
            raise InvalidArgument(
                f"--values takes blocks that have linear layers of their own, but {type(model).__name__} has "
                f"weights in {type(matrix.module).__name__}, or shares them: leave --values out, to prune it"
            )
    return _native.int4_group_size(asked or 0, [matrix.weight.shape[1] for matrix in matrices])


def save_grids(folder: Path, weights: Sequence[Tensor], grids: Sequence[Grids], ranks: Ranks) -> None:
    """Every process calls it with its part of each matrix's grids, and the first writes them."""
    whole = {
        str(number): gathered(own.scales, weight).to("cpu", copy=True)
        for number, (weight, own) in enumerate(zip(weights, grids, strict=True))
    }
    if ranks.is_first:
        try:
            safetensors.torch.save_file(whole, folder / _GRIDS)
        except safetensors.SafetensorError as error:
            raise Error(f"cannot write {folder}: {first_line(error)}; repeat the command to resume") from error
        flush(folder / _GRIDS)


def restore_grids(folder: Path, weights: Sequence[Tensor], grids: Sequence[Grids]) -> None:
    saved = safetensors.torch.load_file(folder / _GRIDS)
    for number, (weight, own) in enumerate(zip(weights, grids, strict=True)):
        own.scales.copy_(shard_of(saved[str(number)], weight))


def write_output(checkpoint: Path, folder: Path, group_size: int, device: torch.device) -> None:
    """Writes the checkpoint's model in the format of compressed-tensors, in place of any earlier attempt."""
    model, saved = loading.load(checkpoint), safetensors.torch.load_file(checkpoint / _GRIDS)
    numbers = {matrix.module: number for number, matrix in enumerate(matrices_of(model))}
    linear = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    quantized = {f"{path}.weight": module for path, module in linear.items() if module in numbers}

    def levels_of(name: str) -> tuple[Tensor, Tensor]:
        module = quantized[name]
        scales = saved[str(numbers[module])]
        return quantization.levels(module.weight.to(device), Grids(scales.to(device), group_size)).cpu(), scales

    for earlier in folder.parent.glob(f"{folder.name}*"):
        shutil.rmtree(earlier)
    plain = [path for path, module in linear.items() if module not in numbers]
    _native.write_int4_copy(checkpoint, folder, group_size, list(quantized), plain, levels_of)
