"""The trainee that is a draft head. It learns the source's predictions, for several drafts in a row."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfweight import _native
from halfweight.distill import loading
from halfweight.distill.draft import checkpoint as head_files
from halfweight.distill.draft.head import UNROLLED_DRAFTS, Head, HeadShape
from halfweight.distill.held_out import means_by_kind
from halfweight.distill.placement import Placement
from halfweight.distill.ranks import Ranks
from halfweight.distill.resources import RunPlan
from halfweight.distill.schedule import share_of_peak
from halfweight.distill.settings import TUNED_STEP_TOKENS, TUNED_WIDTH, Settings
from halfweight.distill.teacher_student import kl_divergence
from halfweight.distill.text import TrainingData
from halfweight.distill.workspace import State, Workspace

# Each draft counts this much less in the loss than the one before it, without which it is of no use.
_DECAY_OF_LATER_DRAFTS = 0.8
_LARGEST_GRADIENT_NORM = 1.0


def _unit_scales(states: Tensor) -> Tensor:
    """For each channel, a power of two that brings its usual values to about 1.

    A source's channels differ in size by thousands of times, so the head is trained on scaled states. Its files hold
    the scales as part of `fc`.
    """
    sizes = states.flatten(0, -2).float().abs().median(0).values
    return (-(sizes + 1e-2 * sizes.median()).clamp_min(1e-6).log2().round()).exp2()


def _mean_kls(head: Head, states: Tensor, embeddings: Tensor, their_logits: Tensor) -> Tensor:
    """The mean KL divergence from the source of each draft, over the positions where the text is long enough for it."""
    drafts = enumerate(head.drafts(states, embeddings, UNROLLED_DRAFTS), start=1)
    return torch.stack([kl_divergence(ours[:, :-ahead], their_logits[:, ahead:]).mean() for ahead, ours in drafts])


class HeadTraining:
    def __init__(
        self, settings: Settings, workspace: Workspace, plan: RunPlan, text: TrainingData, ranks: Ranks
    ) -> None:
        self._settings, self._plan, self._held_out, self._ranks = settings, plan, text.held_out, ranks
        folder = settings.source if loading.is_plain(settings.source) else workspace.plain_source
        self._source = loading.load(folder, ranks.dtype)
        shape = HeadShape.for_model(self._source)
        by_count = text.token_counts(shape.vocab_size).argsort(descending=True, stable=True)
        vocabulary = by_count[: shape.draft_vocab_size].sort().values
        self._vocabulary = vocabulary.to(ranks.device)
        self._embedding = self._source.get_input_embeddings().get_parameter("weight").to(ranks.device, copy=True)
        self._first_lm_head = self._source.get_output_embeddings().weight[vocabulary].float()
        self._placement = Placement(ranks, plan.compiles)
        self._placement.place(self._source, recomputes=False)
        self._mean_kls = self._placement.compiled(_mean_kls)
        self._head = Head(shape).to(ranks.device)
        with self._placement.evaluating(self._source):
            self._state_scales = _unit_scales(self._run_source(text.rows(0, 1).to(ranks.device))[0])
        self.restore(None)

    def begin(self, state: State, checkpoint: Path | None) -> None:
        """A head needs no preparation."""

    def learn(self, token_ids: Tensor, share: float) -> Tensor:
        states, logits = self._run_source(token_ids)
        with self._mixed_precision():
            kls: Tensor = self._mean_kls(
                self._head, states * self._state_scales, self._embedding[token_ids], logits[..., self._vocabulary]
            )
        weights = _DECAY_OF_LATER_DRAFTS ** torch.arange(len(kls), device=kls.device)
        loss = (kls * weights).sum() / weights.sum()
        (loss * share).backward()
        return loss.detach()

    def update(self, state: State, step_tokens: int) -> None:
        if self._ranks.count > 1:  # Each process has the whole head, and has learned from rows of its own.
            for weight in self._head.parameters():
                assert weight.grad is not None
                dist.all_reduce(weight.grad.div_(self._ranks.count))
        nn.utils.clip_grad_norm_(self._head.parameters(), _LARGEST_GRADIENT_NORM)
        recipe = self._settings.recipe
        by_sizes = (min(step_tokens / TUNED_STEP_TOKENS, 1) * TUNED_WIDTH / self._plan.hidden_size) ** 0.5
        rate = recipe.head_rate * by_sizes * share_of_peak(state.progress, self.steps, recipe) / 2**state.back_offs
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        self._head.zero_grad()
        self.steps += 1

    def advance(self, before: float, after: float) -> None:
        """Nothing of a head follows the run's progress but its learning rate."""

    def sparsity(self, progress: float) -> float:
        return 0

    def zero_count(self) -> int:
        return 0

    @torch.no_grad()
    def measure(self) -> dict[str, float]:
        """Estimates the tokens that a round of greedy decoding yields: its right drafts in a row, and one more.

        It is an estimate because each draft goes on from the text's own token, which the source sampled.
        """

        def tokens_a_round(token_ids: Tensor) -> Tensor:
            with self._placement.evaluating(self._source):
                states, logits = self._run_source(token_ids)
            with self._mixed_precision():
                drafts = self._head.drafts(states * self._state_scales, self._embedding[token_ids], UNROLLED_DRAFTS)
                guesses = [self._vocabulary[ours.argmax(-1)] for ours in drafts]
            chosen = logits.argmax(-1)
            are_right = torch.stack([guess == chosen.roll(-ahead, 1) for ahead, guess in enumerate(guesses, start=1)])
            return 1 + are_right.float().cumprod(0).sum(0)

        at_once = self._plan.rows * self._plan.window
        return means_by_kind(self._held_out, tokens_a_round, at_once, self._ranks.device, reach=UNROLLED_DRAFTS)

    def status(self, figures: str) -> str:
        return f"held-out tokens a round {figures}"

    def save(self, folder: Path) -> None:
        if self._ranks.is_first:
            weights = self._head.state_dict()
            weights["fc.weight"] = weights["fc.weight"] * self._state_scales
            head_files.save(folder, self._head.shape, weights, self._vocabulary)
            # The head starts from the source's own, so the source's licence goes with it.
            _native.copy_companions(self._settings.source, self._settings.tokenizer or self._settings.source, folder)

    def restore(self, checkpoint: Path | None) -> None:
        head = self._head
        head.load_state_dict(self._first_weights() if checkpoint is None else head_files.load_weights(checkpoint))
        if checkpoint is not None:
            head.fc.weight.detach().div_(self._state_scales)
        head.zero_grad()
        # Muon (Jordan et al., 2024) takes the inner matrices, and AdamW what it does not suit.
        inner = [weight for weight in head.matrices() if weight is not head.lm_head.weight]
        rest = [head.lm_head.weight, *(weight for weight in head.parameters() if weight.ndim == 1)]
        self._optimizers: tuple[torch.optim.Optimizer, ...] = (
            torch.optim.Muon(inner, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0),
        )
        self.steps = 0

    def _first_weights(self) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):  # Every process starts from the same weights.
            torch.default_generator.manual_seed(self._settings.seed % 2**64)
            weights = Head(self._head.shape).state_dict()
        weights["lm_head.weight"] = self._first_lm_head
        # The first logits are about 1 in size, so that the first guesses are unsure and not wildly wrong.
        weights["norm.weight"] /= self._first_lm_head.norm(dim=1).mean()
        return weights

    @torch.no_grad()
    def _run_source(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The three hidden states that the head reads, side by side, and the logits."""
        output = self._source(token_ids, use_cache=False, output_hidden_states=True)
        layers = self._head.shape.eagle_aux_hidden_state_layer_ids
        return torch.cat([output.hidden_states[layer] for layer in layers], -1), output.logits

    def _mixed_precision(self) -> torch.autocast:
        return torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=self._ranks.dtype == torch.bfloat16)
