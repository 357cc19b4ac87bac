"""Puts the models of transformers on a run's devices, and compiles what is worth compiling."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from halfweight.distill.anatomy import blocks_of, matrices_of
from halfweight.distill.ranks import Ranks


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    compiles: bool

    def compiled(self, function: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Any]:
        return torch.compile(function, dynamic=dynamic) if self.compiles else function

    def place(self, model: nn.Module, *, recomputes: bool) -> None:
        """Moves a model to its device, or shards it among those of all processes."""
        blocks = blocks_of(model)
        for block in blocks:  # They share their compiled code, so a deep model compiles as fast as a shallow one.
            block.forward = self.compiled(block.forward)
            if recomputes:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if self.ranks.count == 1:
            nn.Module.to(model, self.ranks.device)
            return
        mesh = init_device_mesh(self.ranks.device.type, (self.ranks.count,))
        # A process holds all inputs of some outputs, and so whole groups (N:M or int4) and a part of every expert.
        dimensions = {id(matrix.weight): matrix.output_dimension for matrix in matrices_of(model)}
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, shard_placement_fn=lambda weight: Shard(dimensions.get(id(weight), 0)))

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """For forward passes of other shapes than training's, which are not worth compiling, with no backward pass."""
        with torch.compiler.set_stance("force_eager") if self.compiles else contextlib.nullcontext():
            yield
        if isinstance(model, FSDPModule):
            model.reshard()  # FSDP keeps the root's weights gathered for a backward pass.
