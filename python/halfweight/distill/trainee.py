"""What the training loop needs from the thing that it trains."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from halfweight.distill.workspace import State


class Trainee(Protocol):
    """A compressed copy of the source, or a draft head for it. Every process of a run makes the same calls."""

    @property
    def steps(self) -> int:
        """The optimizer's steps since the trainee was made or restored."""

    def begin(self, state: State, checkpoint: Path | None) -> None:
        """Prepares to train from `checkpoint`, whose weights it has, or from the start."""

    def learn(self, token_ids: Tensor, share: float) -> Tensor:
        """Returns the mean KL divergence on these rows, and adds this share of the loss's gradient."""

    def update(self, state: State, step_tokens: int) -> None:
        """Takes an optimizer step with the gradient of this many tokens."""

    def advance(self, before: float, after: float) -> None:
        """Notes that a step has moved the run's progress."""

    def sparsity(self, progress: float) -> float:
        """The sparsity that the schedule has reached, or 0 in a run that adds no zeros."""

    def zero_count(self) -> int: ...

    def measure(self) -> dict[str, float]:
        """The figure that the run is judged by, for each kind of held-out text."""

    def status(self, figures: str) -> str:
        """The part of a status line that says how good the trainee is, given `measure`'s figures as text."""

    def save(self, folder: Path) -> None: ...

    def restore(self, checkpoint: Path | None) -> None:
        """Goes back to a checkpoint's weights, or to those of the start, with a fresh optimizer."""
