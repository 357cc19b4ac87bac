"""The trainee that is a copy of the source: its mask and its int4 grids follow the schedule while it learns."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from halfweight.distill import quantized_checkpoint
from halfweight.distill.anatomy import matrices_of
from halfweight.distill.optimizer import LatentOptimizer
from halfweight.distill.quantization import Grids
from halfweight.distill.ranks import Ranks
from halfweight.distill.resources import RunPlan
from halfweight.distill.schedule import Schedule
from halfweight.distill.settings import Pattern, Settings
from halfweight.distill.teacher_student import TeacherStudent
from halfweight.distill.workspace import State
from halfweight.writing import Document

# The threshold of the mask and the grids of int4 are brought up to date this often.
_STEPS_BETWEEN_FITS = 8


class Compression:
    def __init__(self, settings: Settings, plan: RunPlan, held_out: Sequence[Document], ranks: Ranks) -> None:
        self._settings, self._plan, self._held_out, self._ranks = settings, plan, held_out, ranks
        self._models = TeacherStudent(settings, plan, ranks)
        pattern = settings.sparsity if isinstance(settings.sparsity, Pattern) else None
        matrices = matrices_of(self._models.student)
        self._optimizer = LatentOptimizer(
            matrices, settings.recipe, pattern, ranks, self._models.placement.compiled, plan.group_size
        )
        self._weights = [matrix.weight for matrix in matrices]
        self._schedule = Schedule(settings, plan.hidden_size, plan.first_sparsity)

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    def begin(self, state: State, checkpoint: Path | None) -> None:
        """Makes the first few zeros, unless the student has been trained already. If quantizing, rounds it."""
        if self._settings.quantizes and checkpoint:
            quantized_checkpoint.restore_grids(checkpoint, self._weights, self._grids)
        elif self._settings.quantizes:
            self._optimizer.fit_grids()
        if state.steps == 0 and self._schedule.mask_moves(0):
            self._optimizer.aim_at(self._schedule.quantile(0))
            self._optimizer.step(0)
        elif self._settings.quantizes:
            self._optimizer.step(0)

    def learn(self, token_ids: Tensor, share: float) -> Tensor:
        return self._models.learn(token_ids, share)

    def update(self, state: State, step_tokens: int) -> None:
        optimizer, schedule, progress = self._optimizer, self._schedule, state.progress
        # A short run moves far in each step, so it needs a new threshold and new grids for each.
        every = max(1, min(_STEPS_BETWEEN_FITS, int(state.steps / max(progress, 1e-9)) // 100))
        if optimizer.steps >= 2 and optimizer.steps % every == 0:
            if schedule.mask_moves(progress):
                optimizer.aim_at(schedule.quantile(progress))
            if schedule.grids_move(progress):
                optimizer.fit_grids()
        run_tokens = self._settings.tokens or state.tokens / max(progress, 1e-9)
        rate = schedule.rate(
            progress, optimizer.steps, step_tokens=step_tokens, run_tokens=run_tokens, back_offs=state.back_offs
        )
        optimizer.step(rate)

    def advance(self, before: float, after: float) -> None:
        """If the mask freezes at this step, first brings it to the target sparsity."""
        if self._schedule.mask_moves(before) and not self._schedule.mask_moves(after):
            self._optimizer.aim_at(self._schedule.quantile(1))
            self._optimizer.step(0)
            self._optimizer.freeze_mask()

    def sparsity(self, progress: float) -> float:
        return self._schedule.quantile(progress) if self._settings.sparsity else 0

    def zero_count(self) -> int:
        return self._optimizer.zero_count()

    def measure(self) -> dict[str, float]:
        return self._models.held_out_kl(self._held_out, self._plan.rows * self._plan.window)

    def status(self, figures: str) -> str:
        zeros = f"{self.zero_count() / self._plan.trained_weights:.1%} zeros, " if self._settings.prunes else ""
        return f"{zeros}held-out KL {figures}"

    def save(self, folder: Path) -> None:
        if self._settings.quantizes:
            self._models.save(folder, self._optimizer.storable_latent)
            quantized_checkpoint.save_grids(folder, self._weights, self._grids, self._ranks)
        else:
            self._models.save(folder)

    def restore(self, checkpoint: Path | None) -> None:
        self._models.restore(checkpoint or self._settings.start or self._settings.source)
        self._optimizer.reset()

    @property
    def _grids(self) -> list[Grids]:
        return [self._optimizer.grids_of(weight) for weight in self._weights]
