"""Divides the momentum by its running RMS, as Adam does, in a way that is robust to outliers and spikes.

An element's mean square is estimated as a factor for its row times one for its column, as in Adafactor (arXiv
1804.04235). Adafactor takes the factors from plain means. But a few activations of a language model are thousands of
times the rest, and one element that dominates the means distorts every other element's step. Here each step instead
corrects the factors a little, by the mean squares of the normalized momentum after it has been clipped.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The factors are running averages over about this many steps.
MEMORY_STEPS = 50
# The normalized momentum is clipped to these limits: each element, and then the RMS of each matrix.
_ELEMENT_LIMIT = 5.0
_MATRIX_LIMIT = 1.5
_FIRST_CORRECTIONS = 4
TINY = 1e-30


class Scale(NamedTuple):
    """For a stack of matrices: what one step multiplies each row, each column and each whole matrix by."""

    rows: Tensor
    columns: Tensor
    matrices: Tensor


def normalized(momentum: Tensor, scale: Scale) -> Tensor:
    """The momentum divided by its running RMS, and clipped. Its elements are about 1 in size."""
    return (momentum.float() * scale.rows * scale.columns).clamp(-_ELEMENT_LIMIT, _ELEMENT_LIMIT) * scale.matrices


def correct(momentum: Tensor, rows: Tensor, columns: Tensor, share: Tensor) -> Scale:
    """Returns this step's scale, and moves the factors by this share of the way towards the momentum's size."""
    scale = Scale(rows.rsqrt(), columns.rsqrt(), torch.ones_like(share))
    squares = normalized(momentum, scale).square()
    by_row, by_column = squares.mean(2, keepdim=True), squares.mean(1, keepdim=True)
    whole = by_row.mean(1, keepdim=True) + TINY
    rows.copy_((rows * (1 - share + share * by_row)).clamp_min(TINY))
    columns.copy_((columns * (1 - share + share * (by_column + TINY) / whole)).clamp(1e-10, 1e10))
    return Scale(scale.rows, scale.columns, (_MATRIX_LIMIT * whole.rsqrt()).clamp_max(1))


def estimate(momentum: Tensor, rows: Tensor, columns: Tensor) -> None:
    """Sets the factors from the first gradient alone."""
    rows.copy_(momentum.float().square().mean(2, keepdim=True) + TINY)
    columns.fill_(1)
    for _ in range(_FIRST_CORRECTIONS):
        correct(momentum, rows, columns, rows.new_ones(()))
