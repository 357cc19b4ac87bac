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
from transformers import PreTrainedModel

from halfweight import _native
from halfweight.distill import loading, quantization
from halfweight.distill.anatomy import matrices_of
from halfweight.distill.quantization import Grids
from halfweight.distill.ranks import Ranks
from halfweight.distill.shards import gathered, shard_of
from halfweight.distill.workspace import flush
from halfweight.errors import Error, InvalidArgument, first_line

_GRIDS = "grids.safetensors"


def group_size_for(model: PreTrainedModel, asked: int | None) -> int:
    """Chooses the size of the groups, and refuses a model whose quantized form other engines would not load."""
    matrices = matrices_of(model)
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for matrix in matrices:
        is_experts = matrix.weight.ndim == 3
        if not (isinstance(matrix.module, nn.Linear) or is_experts) or uses.count(id(matrix.weight)) > 1:
            raise InvalidArgument(
                f"--values takes blocks that have linear layers or experts of their own, but {type(model).__name__} "
                f"has weights in {type(matrix.module).__name__}, or shares them: leave --values out, to prune it"
            )
    if any(matrix.weight.ndim == 3 for matrix in matrices):
        _require_known_experts(Path(str(model.name_or_path)))
    widths = [matrix.weight.shape[-2 if matrix.transposed else -1] for matrix in matrices]
    return _native.int4_group_size(asked or 0, widths)


def _require_known_experts(folder: Path) -> None:
    """Quantized experts are written one by one, under names that only the engine's description of a family has."""
    try:
        _native.context_length(folder)
    except Error as error:
        raise InvalidArgument(
            f"--values takes only the mixtures of experts that the engine runs ({first_line(error)}): "
            "leave --values out, to prune it"
        ) from None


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
    matrices, paths = matrices_of(model), {module: path for path, module in model.named_modules()}
    numbers = {f"{paths[matrix.module]}.{matrix.attribute}": number for number, matrix in enumerate(matrices)}

    def levels_of(name: str) -> tuple[Tensor, Tensor]:
        matrix, scales = matrices[numbers[name]], saved[str(numbers[name])]
        levels = quantization.levels(matrix.weight.to(device), Grids(scales.to(device), group_size, matrix.transposed))
        return (levels.mT if matrix.transposed else levels).contiguous().cpu(), scales

    for earlier in folder.parent.glob(f"{folder.name}*"):
        shutil.rmtree(earlier)
    plain = [
        path for module, path in paths.items() if isinstance(module, nn.Linear) and f"{path}.weight" not in numbers
    ]
    _native.write_int4_copy(checkpoint, folder, group_size, list(numbers), plain, levels_of)
