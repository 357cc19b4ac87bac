"""The optimizer's state, which it holds for stacks of matrices of one shape."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from halfweight.distill.anatomy import Matrix
from halfweight.distill.quantization import Grids
from halfweight.distill.shards import local
from halfweight.distill.step_size import TINY

# Small matrices of one shape are updated together, since launching a kernel takes longer than updating one of them.
# On the CPU, a stack's intermediate results have to stay in the cache.
_STACK_WEIGHTS = {"cuda": 1 << 26, "cpu": 1 << 19}


class Stack:
    """Weights of one shape, as one tensor of matrices x rows x columns."""

    def __init__(self, members: Sequence[Matrix], group_size: int | None) -> None:
        self.transposed, self.members = members[0].transposed, [member.weight for member in members]
        if len(members) > 1:
            self._joined = torch.stack([weight.detach() for weight in self.members])
            for weight, place in zip(self.members, self._joined, strict=True):
                weight.data = place
        # A quantized weight's remainder is hundreds of steps large, so it needs the three more bits that float16 has.
        is_coarse = group_size is not None and self.weights.dtype == torch.bfloat16
        self.remainder = torch.zeros_like(self.weights, dtype=torch.float16 if is_coarse else None)
        self.momentum = torch.zeros_like(self.weights)
        for weight, part in zip(self.members, self.momentum.chunk(len(members)), strict=True):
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
        self.grids: Grids | None = None
        if group_size is not None:
            outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
            self.grids = Grids(self.size.new_ones(count, outputs, inputs // group_size, 1), group_size, self.transposed)
        self.sample = (torch.empty(0),) * 3
        self.reset()

    def reset(self) -> None:
        self.remainder.zero_()
        self.momentum.zero_()
        # Until there are gradients, weights are compared by their size within their matrix.
        self.importance = (self.rows.fill_(1) / (self.size.square() + TINY), self.columns.fill_(1).clone())

    @property
    def weights(self) -> Tensor:
        whole = self._joined if len(self.members) > 1 else local(self.members[0])
        *_, rows, columns = local(self.members[0]).shape
        return whole.view(-1, rows, columns)

    @property
    def whole_count(self) -> int:
        """The number of its weights, summed over all processes."""
        return sum(weight.numel() for weight in self.members)

    def share_of(self, index: int, whole: Tensor) -> Tensor:
        """One member's view of a tensor that has an entry for each matrix. A member may be a stack of experts."""
        share = whole.chunk(len(self.members))[index]
        return share if self.members[index].ndim == 3 else share[0]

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


def stacks_of(matrices: Iterable[Matrix], group_size: int | None) -> list[Stack]:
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
            stacks.append(Stack(batch, group_size))
    return stacks
