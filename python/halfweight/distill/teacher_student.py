"""The teacher, which is the frozen source model, the student, which is being compressed, and the loss between them."""

import gc
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from halfweight.distill import loading
from halfweight.distill.anatomy import matrices_of
from halfweight.distill.held_out import means_by_kind
from halfweight.distill.placement import Placement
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
        self._settings, self._ranks = settings, ranks
        self.placement = placement = Placement(ranks, plan.compiles)
        self._teacher = loading.load(settings.source, ranks.dtype)
        self.student = loading.load(settings.start or settings.source, ranks.dtype)
        for matrix in matrices_of(self.student):
            matrix.weight.requires_grad_()
        # The first block's input then needs a gradient as the others' do, so one compiled block serves for all.
        self.student.enable_input_require_grads()
        placement.place(self.student, recomputes=plan.recomputes)
        placement.place(self._teacher, recomputes=False)
        self._mean_kl, self._state_error = placement.compiled(_mean_kl), placement.compiled(state_error)
        gc.collect()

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

        def divergences(token_ids: Tensor) -> Iterable[Tensor]:
            with self.placement.evaluating(self.student):
                logits = [model(token_ids, use_cache=False).logits for model in (self.student, self._teacher)]
            return map(kl_divergence, *logits)

        return means_by_kind(documents, divergences, tokens_at_once, self._ranks.device)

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
