"""The training loop: steps within the budget, reports, checkpoints, and rolling back when it diverges."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from halfweight.base.progress import Progress
from halfweight.distill.compression import Compression
from halfweight.distill.draft.training import HeadTraining
from halfweight.distill.guard import DivergenceGuard
from halfweight.distill.ranks import Ranks
from halfweight.distill.resources import RunPlan
from halfweight.distill.schedule import advanced, passes_in_a_step
from halfweight.distill.settings import Settings
from halfweight.distill.text import TrainingData
from halfweight.distill.trainee import Trainee
from halfweight.distill.workspace import Workspace
from halfweight.errors import Error

_MOST_BACK_OFFS = 3
_REPORTS = 10
# Checkpoints take about a twentieth of the time, but are at least and at most this many seconds apart.
CHECKPOINT_SECONDS = (30.0, 240.0)
_TRAINING_A_SECOND_SAVED = 20
# The seconds of a time budget that are reserved to save and measure the output: a fixed part, and one for each weight.
_CLOSING_SECONDS, _CLOSING_SECONDS_A_WEIGHT = 8, 6e-9


class Outcome(NamedTuple):
    held_out: dict[str, float]
    """What `Trainee.measure` gave at the end."""
    zeros: int


class Trainer:
    def __init__(
        self,
        settings: Settings,
        workspace: Workspace,
        plan: RunPlan,
        text: TrainingData,
        ranks: Ranks,
        progress: Progress,
        tell: Callable[[str], None],
    ) -> None:
        self._settings, self._workspace, self._plan, self._text, self._ranks = settings, workspace, plan, text, ranks
        self._show, self._tell = progress, tell
        self._trainee: Trainee = (
            HeadTraining(settings, workspace, plan, text, ranks)
            if settings.draft
            else Compression(settings, plan, text.held_out, ranks)
        )
        self.state = dataclasses.replace(workspace.state)
        self._checkpoint_interval = CHECKPOINT_SECONDS[0]
        self._passes = 1

    def train(self) -> Outcome:
        """Runs to the end of the budget, and leaves the result as the workspace's checkpoint."""
        if self._workspace.checkpoint is not None:
            self._trainee.restore(self._workspace.checkpoint)
        while (figures := self._attempt()) is None:
            self._back_off()
        self._save()
        return Outcome(figures, self._trainee.zero_count())

    def _attempt(self) -> dict[str, float] | None:
        """Trains from the last checkpoint to the end. None if it diverges."""
        state, guard, saved = self.state, DivergenceGuard(self.state.usual_loss, self._sparsity), time.monotonic()
        self.begin()
        while state.progress < 1:
            report = int(state.progress * _REPORTS)
            guard.note(self.step(), self._sparsity)
            if guard.has_diverged:
                return None
            state.usual_loss = guard.usual_loss
            if self._trainee.steps == 1:  # The first step is mostly compiling, so it does not make a checkpoint due.
                saved = time.monotonic()
            self._show("Training", int(1000 * state.progress), 1000)
            (since_saved,) = self._ranks.mean([time.monotonic() - saved])
            is_due = since_saved > self._checkpoint_interval and guard.is_calm
            if state.progress < 1 and (is_due or int(state.progress * _REPORTS) > report):
                if self._report() is None:
                    return None
                if is_due:
                    self._save()
                    saved = time.monotonic()
        return self._report()

    def begin(self) -> None:
        self._trainee.begin(self.state, self._workspace.checkpoint)

    @property
    def _sparsity(self) -> float:
        return self._trainee.sparsity(self.state.progress)

    def step(self) -> float:
        """Takes one optimizer step, and returns the mean KL divergence on its rows."""
        state, plan, ranks, began = self.state, self._plan, self._ranks, time.monotonic()
        kl, tokens = torch.zeros((), device=ranks.device), state.tokens
        for _ in range(self._passes):
            rows = self._text.rows(state.tokens // plan.window + ranks.rank * plan.rows, plan.rows)
            kl += self._trainee.learn(rows.to(ranks.device), 1 / self._passes) / self._passes
            state.tokens += ranks.count * rows.numel()
        self._trainee.update(state, state.tokens - tokens)
        loss, seconds, elapsed = ranks.mean([kl.item(), time.monotonic() - began, self._workspace.seconds])

        if (budget := self._settings.seconds) is None:
            used, left = float(state.tokens - tokens), float((self._settings.tokens or 0) - state.tokens)
        else:
            # The first step mostly compiles kernels. Its time shortens the budget, but counts as no progress.
            used, left = seconds if self._trainee.steps > 1 else 0.0, self._deadline(budget) - elapsed
        before, state.progress = state.progress, advanced(state.progress, used, left)
        self._trainee.advance(before, state.progress)
        state.steps += 1
        state.training_seconds += seconds
        if state.progress > before:
            pass_tokens = ranks.count * plan.rows * plan.window
            self._passes = passes_in_a_step(self._passes, pass_tokens, self._passes / (state.progress - before))
        return loss

    def _deadline(self, budget: float) -> float:
        closing = _CLOSING_SECONDS + _CLOSING_SECONDS_A_WEIGHT * self._plan.trained_weights
        return max(budget - closing, 0.8 * budget)

    def _report(self) -> dict[str, float] | None:
        """Prints a status line. Returns the figures on the held-out text, or None if they are not finite."""
        state, figures = self.state, self._trainee.measure()
        figures = dict(zip(figures, self._ranks.mean(list(figures.values())), strict=True))
        left = state.training_seconds * (1 - state.progress) / max(state.progress, 1e-9)
        if (budget := self._settings.seconds) is not None and state.progress < 1:
            left = max(budget - self._workspace.seconds, 0)
        status = self._trainee.status(" and ".join(f"{value:.3f} on {kind}" for kind, value in figures.items()))
        self._tell(
            f"{state.progress:4.0%}: {status}, "
            f"{state.tokens / state.training_seconds:,.0f} tokens/s, {int(left) // 60}:{int(left) % 60:02} left"
        )
        return figures if all(map(math.isfinite, figures.values())) else None

    def _save(self) -> None:
        workspace, state, began = self._workspace, self.state, time.monotonic()
        if workspace.checkpoint is not None and workspace.state.steps == state.steps:
            return  # A finished run was resumed.
        state.checkpoint = f"checkpoint-{state.steps}"
        self._trainee.save(workspace.folder / state.checkpoint)
        workspace.state = dataclasses.replace(state)
        if self._ranks.is_first:
            workspace.save()
        (seconds,) = self._ranks.mean([time.monotonic() - began])
        least, most = CHECKPOINT_SECONDS
        self._checkpoint_interval = min(max(_TRAINING_A_SECOND_SAVED * seconds, least), most)

    def _back_off(self) -> None:
        workspace, settings = self._workspace, self._settings
        if workspace.state.back_offs >= _MOST_BACK_OFFS:
            raise Error(
                f"training diverged {_MOST_BACK_OFFS + 1} times, at ever lower rates, so no model was written: "
                f"delete {workspace.folder}, and {settings.remedy}"
            )
        workspace.state.back_offs += 1
        if self._ranks.is_first:
            workspace.save()
        self._tell(f"training diverged, so it goes back to {workspace.state.progress:.0%} with half the rate")
        self.state = dataclasses.replace(workspace.state)
        self._trainee.restore(workspace.checkpoint)
