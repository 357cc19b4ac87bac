"""Trains weights, chooses their zeros and rounds them, with 6 bytes of memory for each weight.

The model holds the masked and rounded weights, so its code needs no change. Behind each is a latent weight, which the
gradient moves as if the model held that (a straight-through estimator). The optimizer adds two tensors of its size:

- `remainder` is the latent weight minus the model's. For a kept weight, that is mostly its rounding error.
- `momentum` is also the weight's `.grad`. Autograd adds each gradient to it, so no gradient is stored separately.

A step divides the momentum by its running RMS (see `step_size`). That RMS also tells how much the loss depends on a
weight, and gives its importance. A weight's score is its square times its importance, and one global threshold on the
scores shares the zeros among the matrices.

In a run that quantizes, a weight that is kept may round to 0. There, the frozen mask is the latent weights that are 0.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from halfweight.distill import quantization, step_size
from halfweight.distill.anatomy import Matrix
from halfweight.distill.masking import kept_weights
from halfweight.distill.quantization import Grids
from halfweight.distill.ranks import Ranks
from halfweight.distill.rounding import rounded_to
from halfweight.distill.settings import Pattern, Recipe
from halfweight.distill.stacks import stacks_of
from halfweight.distill.step_size import TINY, Scale

# The threshold is a quantile of this many scores, which puts the share of zeros within about 0.05% of its target.
_SAMPLE_SIZE = 1 << 22
# Weights that no training text reaches, such as a rare expert's, still get this share of the median importance.
_LEAST_IMPORTANCE = 1e-3
# The fractions of this number's multiples cover the range from 0 to 1 more evenly than any others do.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def _update(
    weights: Tensor,
    remainder: Tensor,
    momentum: Tensor,
    scale: Scale,
    steps: Tensor,
    importance: tuple[Tensor, Tensor] | None,
    scalars: Tensor,
    pattern: Pattern | None,
    transposed: bool,
    grids: Grids | None,
) -> None:
    """Moves each matrix of a stack by about its entry of `steps`, in place.

    Without `importance`, the zeros stay where they are. With `grids`, the weights are rounded to them.
    """
    momentum_decay, decay, threshold, dither = scalars.unbind()
    direction = step_size.normalized(momentum, scale)
    latent = weights.float() + remainder.float() - direction * steps
    if importance is not None:
        latent = torch.where(weights == 0, latent * decay, latent)
        scores = latent.square() * importance[0] * importance[1]
        visible = torch.where(kept_weights(scores, threshold, pattern, transposed), latent, 0)
    else:
        is_pruned = weights == 0 if grids is None else (weights == 0) & (remainder == 0)
        visible = latent = torch.where(is_pruned, 0, latent)
    rounded = (
        rounded_to(visible, weights.dtype) if grids is None else quantization.rounded(visible, grids, weights.dtype)
    )
    rest = latent - rounded
    remainder.copy_(quantization.dithered(rest, dither) if remainder.dtype == torch.float16 else rest)
    weights.copy_(rounded)
    momentum.copy_(direction * momentum_decay / (scale.rows * scale.columns))  # Stores the clipped momentum.


class LatentOptimizer:
    def __init__(
        self,
        matrices: Iterable[Matrix],
        recipe: Recipe,
        pattern: Pattern | None,
        ranks: Ranks,
        compiled: Callable[..., Callable[..., Any]],
        group_size: int | None = None,
    ) -> None:
        """With a `group_size` it quantizes, and its grids must be fitted or restored before the first step."""
        self._recipe, self._pattern, self._ranks = recipe, pattern, ranks
        self._stacks = stacks_of(matrices, group_size)
        self._places = {id(weight): (stack, i) for stack in self._stacks for i, weight in enumerate(stack.members)}
        self._squared_errors = compiled(quantization.squared_errors, dynamic=True)
        self._correct, self._update = compiled(step_size.correct, dynamic=True), compiled(_update, dynamic=True)
        self._threshold: Tensor | None = None
        self.steps = 0
        """The steps taken since the optimizer was created or reset."""
        self.weight_count = sum(stack.whole_count for stack in self._stacks)
        for stack in self._stacks:
            stack.choose_sample(min(1, _SAMPLE_SIZE / self.weight_count) / ranks.count)

    def reset(self) -> None:
        """Clears the optimizer's state, after the caller has replaced the model's weights."""
        self._threshold, self.steps = None, 0
        for stack in self._stacks:
            stack.reset()

    def zero_count(self) -> int:
        zeros = sum(stack.weights.numel() - stack.weights.count_nonzero() for stack in self._stacks)
        return round(self._ranks.mean([float(zeros)])[0] * self._ranks.count)

    def aim_at(self, quantile: float) -> None:
        """From the next step on, prunes the weights whose scores are below this quantile of all scores."""
        if self.steps:
            self._weigh_importance()
        scores = self._ranks.gather(torch.cat([stack.sampled_scores() for stack in self._stacks])).flatten()
        threshold = scores.sort().values[max(0, round(quantile * len(scores)) - 1)]
        self._threshold = threshold if quantile < 1 else torch.full_like(threshold, torch.inf)

    def freeze_mask(self) -> None:
        self._threshold = None
        for stack in self._stacks:
            if stack.grids is not None:
                stack.remainder.masked_fill_(stack.weights == 0, 0)

    @torch.no_grad()
    def fit_grids(self) -> None:
        """From the next step on, rounds to grids that suit the latent weights as they are now."""
        for stack in self._stacks:
            assert stack.grids is not None
            kept = torch.where(stack.weights == 0, 0, stack.weights.float() + stack.remainder)
            costs = (stack.rows if stack.transposed else stack.columns) ** self._recipe.error_cost_power
            quantization.fit(kept, costs, stack.grids, self._recipe.clipping, self._squared_errors)

    def grids_of(self, weight: Tensor) -> Grids:
        """A view of the grids of this process's shard of a matrix."""
        stack, index = self._places[id(weight)]
        assert stack.grids is not None
        return stack.grids._replace(scales=stack.share_of(index, stack.grids.scales))

    def storable_latent(self, weight: Tensor) -> Tensor:
        """What a checkpoint keeps of this process's shard of a quantized matrix."""
        stack, index = self._places[id(weight)]
        weights, remainder = (stack.share_of(index, whole) for whole in (stack.weights, stack.remainder))
        return quantization.storable_latent(weights, remainder, self.grids_of(weight))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Applies the gradients accumulated since the last step. A learning `rate` of 0 only masks and rounds."""
        self.steps += rate > 0
        share = 1 / min(self.steps, step_size.MEMORY_STEPS) if rate > 0 else 0.0
        decay = max(0.0, 1 - rate * self._recipe.pruned_decay)
        scalars = torch.tensor(
            [self._recipe.momentum, decay, 0, self.steps * _GOLDEN_RATIO % 1], device=self._ranks.device
        )
        if self._threshold is not None:
            scalars[2] = self._threshold
        correction = scalars.new_full((), share)
        for stack in self._stacks:
            if share == 1:
                step_size.estimate(stack.momentum, stack.rows, stack.columns)
            self._update(
                stack.weights,
                stack.remainder,
                stack.momentum,
                self._correct(stack.momentum, stack.rows, stack.columns, correction),
                stack.size * rate,
                stack.importance if self._threshold is not None else None,
                scalars,
                self._pattern,
                stack.transposed,
                stack.grids,
            )

    def _weigh_importance(self) -> None:
        """Recomputes the importances. They are relative to medians, which outliers do not distort."""
        medians = [
            [each.flatten(1).median(1).values[:, None, None] for each in (s.rows, s.columns)] for s in self._stacks
        ]
        usual = self._ranks.gather(torch.cat([row * column for row, column in medians]).median()).mean() + TINY
        power = self._recipe.importance_power
        for stack, (row, column) in zip(self._stacks, medians, strict=True):
            matrices = (row * column / usual).clamp_min(_LEAST_IMPORTANCE)
            rows, columns = (stack.rows / row).clamp_min(_LEAST_IMPORTANCE), stack.columns / column
            stack.importance = ((rows * matrices) ** power, columns.clamp_min(_LEAST_IMPORTANCE) ** power)
