"""Rounds weights to int4 for training.

A group of consecutive weights in a row has a grid: its scale times the integers from -8 to 7. A scale may
be negative, so that the longer side of the grid points to the group's largest weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from halfweight.distill.rounding import rounded_to

_LOWEST_STEP, _HIGHEST_STEP = -8, 7
# As in `halfweight quantize`, the search for a scale tries this many multiples of the one that puts the group's largest
# weight at -8, from this multiple down.
_CANDIDATES, _LARGEST_MULTIPLE = 16, 1.125
# The least positive float16, and the largest that is also a bfloat16.
_LEAST_SCALE, _LARGEST_STORED = 2.0**-24, 65280.0
# Rounding a weight to bfloat16 moves it by less than a tenth of its grid's scale, so from here it keeps its level.
_SAFE_DISTANCE = 0.4
_BITS_THAT_FLOAT16_DROPS = 13


class Grids(NamedTuple):
    """The grids of a matrix or a stack of them."""

    scales: Tensor
    """In float32, of ... x outputs x groups x 1."""
    group_size: int
    transposed: bool = False
    """Whether the weights are held as inputs x outputs, so that a group is part of a column."""

    def grouped(self, weights: Tensor) -> Tensor:
        """A view of the weights as ... x outputs x groups x `group_size`."""
        groups: Tensor = (weights.mT if self.transposed else weights).unflatten(-1, (-1, self.group_size))
        return groups

    def ungrouped(self, groups: Tensor) -> Tensor:
        return groups.flatten(-2).mT if self.transposed else groups.flatten(-2)


def _steps(weights: Tensor, grids: Grids) -> Tensor:
    """For each weight, the integer of its nearest grid value. The result has a dimension for the groups."""
    exact = grids.grouped(weights.float()) / grids.scales
    steps: Tensor = exact.round().clamp(_LOWEST_STEP, _HIGHEST_STEP)
    return steps


def levels(weights: Tensor, grids: Grids) -> Tensor:
    """Each weight's place in its grid, from 0 to 15, which is what a checkpoint stores."""
    return grids.ungrouped(_steps(weights, grids) - _LOWEST_STEP).to(torch.uint8)


def rounded(weights: Tensor, grids: Grids, dtype: torch.dtype) -> Tensor:
    """The nearest value of each weight's grid, as `dtype` holds it, which is float32 or bfloat16. It is a float32."""
    return rounded_to(grids.ungrouped(_steps(weights, grids) * grids.scales), dtype)


def dithered(values: Tensor, dither: Tensor) -> Tensor:
    """Rounds float32 values to float16's precision, away from 0 if that is nearer than `dither` of the gap.

    As `dither` takes all values from 0 to 1 in turn, changes that are smaller than the gap add up and are not lost.
    """
    gap = 1 << _BITS_THAT_FLOAT16_DROPS
    return ((values.view(torch.int32) + (dither * (gap - 1)).int()) & -gap).view(torch.float32)


def squared_errors(weights: Tensor, costs: Tensor, grids: Grids) -> Tensor:
    """For each group, the sum of its squared rounding errors, each times the cost of its input."""
    errors = grids.grouped(weights) - _steps(weights, grids) * grids.scales
    weighted: Tensor = errors.square() * grids.grouped(costs)
    return weighted.sum(-1, keepdim=True)


def fit(weights: Tensor, costs: Tensor, grids: Grids, clipping: float, errors_of: Callable[..., Tensor]) -> None:
    """Sets each scale to the candidate that rounds its group best. `errors_of` is `squared_errors`, perhaps compiled.

    The finest candidate spans only `1 - clipping` of the group's largest weight.
    """
    lowest, highest = grids.grouped(weights).aminmax(dim=-1, keepdim=True)
    spanning = torch.where(highest > -lowest, highest, lowest) / _LOWEST_STEP
    least = torch.full_like(spanning, torch.inf)
    for multiple in torch.linspace(_LARGEST_MULTIPLE, 1 - clipping, _CANDIDATES).tolist():
        scales = _storable(spanning * multiple)
        scales = torch.where(scales == 0, _LEAST_SCALE, scales)
        errors = errors_of(weights, costs, grids._replace(scales=scales))
        torch.where(errors < least, scales, grids.scales, out=grids.scales)
        least = torch.minimum(errors, least)


def storable_latent(weights: Tensor, remainder: Tensor, grids: Grids) -> Tensor:
    """The latent weights in 16 bits. One that would then round to another level than the model's is moved nearer."""
    reach = grids.ungrouped((_SAFE_DISTANCE * grids.scales.abs()).repeat_interleave(grids.group_size, -1))
    exact, wanted = rounded(weights, grids, torch.float32), levels(weights, grids)
    result = _storable(exact)
    for better in (exact + remainder.float().clamp(-reach, reach), weights.float() + remainder):
        stored = _storable(better)
        result = torch.where(levels(stored, grids) == wanted, stored, result)
    return result


def _storable(values: Tensor) -> Tensor:
    """Rounds to numbers that bfloat16 and float16 both hold, so that no checkpoint or engine rounds them again."""
    return values.clamp(-_LARGEST_STORED, _LARGEST_STORED).bfloat16().half().float()
