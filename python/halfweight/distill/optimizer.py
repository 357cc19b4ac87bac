"""Trains weights and chooses their zeros, with 6 bytes of memory for each weight.

The model holds the masked weights, so its code needs no change. Behind each is a latent weight, which the gradient
moves even while it is pruned (a straight-through estimator). The optimizer adds two tensors of the model's own type:

- `remainder` is the latent weight minus the model's. For a kept weight, that is mostly its rounding error.
- `momentum` is also the weight's `.grad`. Autograd adds each gradient to it, so no gradient is stored separately.

A step divides the momentum by its running RMS (see `step_size`). That RMS also tells how much the loss depends on a
weight, and gives its importance. A weight's score is its square times its importance, and one global threshold on the
scores shares the zeros among the matrices.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from halfweight.distill import step_size
from halfweight.distill.anatomy import Matrix
from halfweight.distill.masking import kept_weights
from halfweight.distill.ranks import Ranks
from halfweight.distill.rounding import rounded_to
from halfweight.distill.settings import Pattern, Recipe
from halfweight.distill.step_size import TINY, Scale

# Small matrices of one shape are updated together, since launching a kernel takes longer than updating one of them.
# On the CPU, a stack's intermediate results have to stay in the cache.
_STACK_WEIGHTS = {"cuda": 1 << 26, "cpu": 1 << 19}
# The threshold is a quantile of this many scores, which puts the share of zeros within about 0.05% of its target.
_SAMPLE_SIZE = 1 << 22
# Weights that no training text reaches, such as a rare expert's, still get this share of the median importance.
_LEAST_IMPORTANCE = 1e-3


def local(weight: Tensor) -> Tensor:
    """This process's shard of the weight."""
    return (weight.to_local() if isinstance(weight, DTensor) else weight).detach()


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
) -> None:
    """Moves each matrix of a stack by about its entry of `steps`, in place.

    Without `importance`, the zeros stay where they are.
    """
    momentum_decay, decay, threshold = scalars.unbind()
    direction = step_size.normalized(momentum, scale)
    latent = weights.float() + remainder.float() - direction * steps
    if importance is not None:
        latent = torch.where(weights == 0, latent * decay, latent)
        scores = latent.square() * importance[0] * importance[1]
        visible = torch.where(kept_weights(scores, threshold, pattern, transposed), latent, 0)
    else:
        visible = latent = torch.where(weights == 0, 0, latent)
    rounded = rounded_to(visible, weights.dtype)
    remainder.copy_(latent - rounded)
    weights.copy_(rounded)
    momentum.copy_(direction * momentum_decay / (scale.rows * scale.columns))  # Stores the clipped momentum.


class _Stack:
    """Weights of one shape, as one tensor of matrices x rows x columns."""

    def __init__(self, members: Sequence[Matrix]) -> None:
        self.transposed, self._members = members[0].transposed, [member.weight for member in members]
        if len(members) > 1:
            self._joined = torch.stack([weight.detach() for weight in self._members])
            for weight, place in zip(self._members, self._joined, strict=True):
                weight.data = place
        self.remainder, self.momentum = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        for weight, part in zip(self._members, self.momentum.chunk(len(members)), strict=True):
            gradient = part.view_as(local(weight))
            if isinstance(weight, DTensor):
                mesh, placements = weight.device_mesh, weight.placements
                gradient = DTensor.from_local(gradient, mesh, placements, shape=weight.shape, stride=weight.stride())
            weight.grad = gradient
        count, rows, columns = self.weights.shape
        norms = torch.linalg.vector_norm(self.weights, dim=(1, 2), keepdim=True, dtype=torch.float32)
        self.size: Tensor = norms / (rows * columns) ** 0.5
        """The root mean square of each matrix."""
        self.rows, self.columns = self.size.new_ones(count, rows, 1), self.size.new_ones(count, 1, columns)
        """The row and column factors of the momentum's running mean square, as in Adafactor."""
        self.sample = (torch.empty(0),) * 3
        self.reset()

    def reset(self) -> None:
        self.remainder.zero_()
        self.momentum.zero_()
        # Until there are gradients, weights are compared by their size within their matrix.
        self.importance = (self.rows.fill_(1) / (self.size.square() + TINY), self.columns.fill_(1).clone())

    @property
    def weights(self) -> Tensor:
        whole = self._joined if len(self._members) > 1 else local(self._members[0])
        *_, rows, columns = local(self._members[0]).shape
        return whole.view(-1, rows, columns)

    @property
    def whole_count(self) -> int:
        """The number of its weights, summed over all processes."""
        return sum(weight.numel() for weight in self._members)

    def choose_sample(self, share: float) -> None:
        """Picks a stratified random sample of the weights, to estimate quantiles. All processes pick equally many."""
        held, count = self.weights, max(1, round(self.whole_count * share))
        offsets = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
        places = ((torch.arange(count) + offsets) * (held.numel() / count)).long().clamp_max(held.numel() - 1)
        _, rows, columns = held.shape
        row, column = places // columns, places // (rows * columns) * columns + places % columns
        self.sample = (places.to(held.device), row.to(held.device), column.to(held.device))

    def sampled_scores(self) -> Tensor:
        place, row, column = self.sample
        latent: Tensor = self.weights.take(place).float() + self.remainder.take(place)
        importance: Tensor = self.importance[0].take(row) * self.importance[1].take(column)
        return latent.square() * importance


def _stacks(matrices: Iterable[Matrix]) -> list[_Stack]:
    alike: dict[object, list[Matrix]] = {}
    for member in matrices:
        weight = member.weight
        kind = id(weight) if isinstance(weight, DTensor) else (weight.shape, member.transposed)  # FSDP owns its memory.
        alike.setdefault(kind, []).append(member)
    stacks = []
    for members in alike.values():
        weight = members[0].weight
        remaining, most = iter(members), max(1, _STACK_WEIGHTS[weight.device.type] // weight.numel())
        while batch := list(itertools.islice(remaining, most)):
            stacks.append(_Stack(batch))
    return stacks


class PruningOptimizer:
    def __init__(
        self,
        matrices: Iterable[Matrix],
        recipe: Recipe,
        pattern: Pattern | None,
        ranks: Ranks,
        compiled: Callable[..., Callable[..., Any]],
    ) -> None:
        self._recipe, self._pattern, self._ranks = recipe, pattern, ranks
        self._stacks = _stacks(matrices)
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

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Applies the gradients accumulated since the last step. A learning `rate` of 0 only applies the threshold."""
        self.steps += rate > 0
        share = 1 / min(self.steps, step_size.MEMORY_STEPS) if rate > 0 else 0.0
        decay = max(0.0, 1 - rate * self._recipe.pruned_decay)
        scalars = torch.tensor([self._recipe.momentum, decay, 0], device=self._ranks.device)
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
