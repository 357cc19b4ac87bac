"""Moves between a whole tensor and the shard of it that this process holds. Without FSDP, the two are the same."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def local(weight: Tensor) -> Tensor:
    """This process's shard of the weight."""
    return (weight.to_local() if isinstance(weight, DTensor) else weight).detach()


def shard_of(whole: Tensor, weight: Tensor) -> Tensor:
    """This process's shard of a tensor that is divided among the processes as `weight` is."""
    if not isinstance(weight, DTensor):
        return whole
    return local(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))


def gathered(shard: Tensor, weight: Tensor) -> Tensor:
    """The whole of a tensor that is divided among the processes as `weight` is. Every process must call it."""
    if not isinstance(weight, DTensor):
        return shard
    shape = list(shard.shape)
    for dimension, size in enumerate(weight.shape):
        if weight.placements[0].is_shard(dimension):
            shape[dimension] = size
    whole = torch.empty(shape, device="meta")
    mesh, placements = weight.device_mesh, weight.placements
    return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride()).full_tensor()
