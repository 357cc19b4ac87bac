"""The teacher, which is the frozen source model, the student, which is being compressed, and the loss between them."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from halfweight.distill import loading
from halfweight.distill.anatomy import blocks_of, matrices_of
from halfweight.distill.ranks import Ranks
from halfweight.distill.resources import RunPlan
from halfweight.distill.settings import Settings
from halfweight.distill.shards import gathered, local, shard_of
from halfweight.writing import Document

# The hidden states that the loss compares: the last, which the head reads, and every third one before it.
_COMPARED_STATES = slice(None, 0, -3)
# Added to each channel's mean square, which is 1 on average, so that no nearly unused channel dominates the error.
_LEAST_CHANNEL_SIZE = 1e-2


def kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """The KL divergence from the teacher's distribution to the student's at each position, given their logits."""
    ours, theirs = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1)


def _mean_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return kl_divergence(student, teacher).mean()


def state_error(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared error of hidden states, relative to the size of each token's state and of each channel.

    A few tokens and channels are thousands of times the rest, and a plain mean would measure those alone.
    """
    ours, theirs = student.flatten(0, -2).float(), teacher.flatten(0, -2).float()
    by_token = (theirs.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
    by_channel = 1 / ((theirs * by_token).square().mean(0) + _LEAST_CHANNEL_SIZE)
    return (((ours - theirs) * by_token).square() * by_channel).mean(-1).mean()


def _predict(model: PreTrainedModel, token_ids: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    output = model(token_ids, use_cache=False, output_hidden_states=True)
    return output.logits, output.hidden_states[_COMPARED_STATES]


class TeacherStudent:
    def __init__(self, settings: Settings, plan: RunPlan, ranks: Ranks) -> None:
        self._settings, self._ranks, self._compiles = settings, ranks, plan.compiles
        self._teacher = loading.load(settings.source, ranks.dtype)
        self.student = loading.load(settings.start or settings.source, ranks.dtype)
        for matrix in matrices_of(self.student):
            matrix.weight.requires_grad_()
        # The first block's input then needs a gradient as the others' do, so one compiled block serves for all.
        self.student.enable_input_require_grads()
        self._place(self.student, recomputes=plan.recomputes)
        self._place(self._teacher, recomputes=False)
        self._mean_kl, self._state_error = self.compiled(_mean_kl), self.compiled(state_error)
        gc.collect()

    def compiled(self, function: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Any]:
        return torch.compile(function, dynamic=dynamic) if self._compiles else function

    def learn(self, token_ids: Tensor, share: float) -> Tensor:
        """Returns the mean KL divergence, and adds this share of the loss's gradient to the student's matrices."""
        with torch.no_grad():
            their_logits, their_states = _predict(self._teacher, token_ids)
        logits, states = _predict(self.student, token_ids)
        kl: Tensor = self._mean_kl(logits, their_logits)
        error = torch.stack([self._state_error(*pair) for pair in zip(states, their_states, strict=True)]).mean()
        del logits, states, their_logits, their_states  # The backward pass frees each once it is done with it.
        ((kl + self._settings.recipe.state_weight * error) * share).backward()
        return kl.detach()

    @torch.no_grad()
    def held_out_kl(self, documents: Sequence[Document], tokens_at_once: int) -> dict[str, float]:
        """For each kind of document, the mean KL divergence over the tokens that the teacher wrote."""
        sums: dict[str, list[Tensor]] = {}
        count = max(1, tokens_at_once // max(len(document.token_ids) for document in documents))
        for first in range(0, len(documents), count):
            batch = documents[first : first + count]
            # Padding comes after a document, so it changes none of its logits.
            padded = nn.utils.rnn.pad_sequence([torch.tensor(each.token_ids) for each in batch], batch_first=True)
            with self._uncompiled():
                logits = [
                    m(padded.to(self._ranks.device), use_cache=False).logits for m in (self.student, self._teacher)
                ]
            for document, ours, theirs in zip(batch, *logits, strict=True):
                scored = slice(document.first_scored - 1, len(document.token_ids) - 1)
                sums.setdefault(document.kind, []).append(kl_divergence(ours[scored], theirs[scored]))
        return {kind: torch.cat(parts).mean().item() for kind, parts in sums.items()}

    @torch.no_grad()
    def save(self, folder: Path, values_of: Callable[[Tensor], Tensor] = local) -> None:
        """Writes the student as a checkpoint. Every process calls it, and the first writes.

        The matrices go into a fresh copy of the stored model, so that all other tensors keep their types and bits.
        `values_of` gives what is stored for this process's shard of a matrix.
        """
        settings = self._settings
        stored = loading.load(settings.start or settings.source) if self._ranks.is_first else None
        targets = matrices_of(stored) if stored is not None else []
        for number, matrix in enumerate(matrices_of(self.student)):
            whole = gathered(values_of(matrix.weight), matrix.weight)
            if targets:
                target = targets[number].weight
                target.data = whole.to("cpu", target.dtype, copy=True)
        if stored is not None:
            loading.save(
                stored, folder, source=settings.source, tokenizer=settings.tokenizer, module_names=settings.quantizes
            )

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """Gives the student the matrices of a checkpoint."""
        for matrix, saved in zip(matrices_of(self.student), matrices_of(loading.load(folder)), strict=True):
            local(matrix.weight).copy_(shard_of(saved.weight.detach(), matrix.weight))

    def _place(self, model: PreTrainedModel, *, recomputes: bool) -> None:
        """Moves a model to its device, or shards it among those of all processes."""
        blocks = blocks_of(model)
        for block in blocks:  # They share their compiled code, so a deep model compiles as fast as a shallow one.
            block.forward = self.compiled(block.forward)
            if recomputes:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if self._ranks.count == 1:
            nn.Module.to(model, self._ranks.device)
            return
        mesh = init_device_mesh(self._ranks.device.type, (self._ranks.count,))
        # A process holds all inputs of some outputs, and so whole groups (N:M or int4) and a part of every expert.
        dimensions = {id(matrix.weight): matrix.output_dimension for matrix in matrices_of(model)}
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, shard_placement_fn=lambda weight: Shard(dimensions.get(id(weight), 0)))

    @contextlib.contextmanager
    def _uncompiled(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager") if self._compiles else contextlib.nullcontext():
            yield
        if isinstance(self.student, FSDPModule):
            self.student.reshard()  # FSDP keeps the root's weights gathered for a backward pass, and none follows.
