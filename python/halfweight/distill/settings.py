"""What a user asks of a run, and the recipe that it follows."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from halfweight.errors import InvalidArgument

DEFAULT_MINUTES = 30.0
_LARGEST_GROUP = 64


class Pattern(NamedTuple):
    """N:M sparsity: `kept` of every `group` consecutive weights of a row stay."""

    kept: int
    group: int

    def __str__(self) -> str:
        return f"{self.kept}:{self.group}"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters, which benchmarks/distill_recipe.py tunes. A point in a run is its progress, from 0 to 1."""

    rate: float = 5e-4
    """The peak learning rate, relative to the RMS of each matrix, in a run of the `TUNED_` sizes below."""
    quantizing_rate: float = 3e-4
    """The same for a run that only quantizes. Its weights need to move no further than to the next level."""
    momentum: float = 0.9
    head_rate: float = 2e-3
    """The peak learning rate of a draft head of the `TUNED_WIDTH`, as AdamW would count it."""
    state_weight: float = 1.0
    """How much the error of the hidden states counts in the loss, beside the KL (SquareHead, arXiv 2310.06927)."""
    pruning_ends: float = 0.5
    """The sparsity grows until this point, quickly at first (Zhu and Gupta, arXiv 1710.01878)."""
    mask_freezes: float = 0.85
    """Until this point, a pruned weight can return in place of a kept one."""
    cooling_starts: float = 0.3
    """From this point, the learning rate decays linearly to 0."""
    pruned_decay: float = 3.0
    """Pulls pruned weights towards 0, so that only a lasting gradient brings one back (SR-STE, arXiv 2102.04010)."""
    importance_power: float = 0.5
    """A weight's score is its square, times the running mean square of its momentum to this power."""
    clipping: float = 0.25
    """The search for a group's grid tries scales that clip its largest weight by up to this share."""
    error_cost_power: float = 0.5
    """In that search, a squared error counts by the running mean square of its column's momentum, to this power."""
    grids_freeze: float = 0.85
    """Until this point, and as long as the mask moves, the grids are fitted to the latent weights every few steps."""
    writing_share: float = 0.3
    """The share of a budget in minutes that the model spends on writing its training text."""
    epochs: int = 3
    """With a budget in tokens, how often each written token is trained on."""


TUNED_WIDTH, TUNED_STEP_TOKENS, TUNED_RUN_TOKENS = 576, 16384, 4_000_000
"""The hidden size of the model that the recipe was tuned on, and the tokens in each step and in the whole run."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    source: Path
    out: Path
    sparsity: float | Pattern | None = 0.5
    """None keeps the zeros of `start`, or else of `source`, where they are."""
    quantizes: bool = False
    """Whether the output's values are int4."""
    group_size: int | None = None
    """None is the largest that suits the model."""
    draft: bool = False
    """Whether the output is a draft head for the source, which then stays as it is."""
    start: Path | None = None
    """A pruned copy of the source to train, in place of the source itself."""
    minutes: float | None = None
    tokens: int | None = None
    calibration: Path | None = None
    tokenizer: Path | None = None
    window: int | None = None
    seed: int = 0
    device: str = "auto"
    recipe: Recipe = Recipe()

    def __post_init__(self) -> None:
        if self.minutes is not None and self.tokens is not None:
            raise InvalidArgument("there are two budgets: give either --minutes or --tokens")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise InvalidArgument(f"--minutes is {self.minutes}: give a number above 0")
        if self.draft and (self.prunes or self.quantizes):
            raise InvalidArgument(
                "--draft leaves the model as it is, so it takes no --sparsity, --values or --start: "
                "shrink the model first, and then train a head for the result"
            )
        if self.group_size is not None and not self.quantizes:
            raise InvalidArgument(f"--group-size is {self.group_size}, but nothing is quantized: give --values int4")
        if isinstance(self.sparsity, Pattern):
            if not 0 < self.sparsity.kept < self.sparsity.group <= _LARGEST_GROUP:
                raise InvalidArgument(f"--sparsity is {self.sparsity}: give N:M with 0 < N < M <= {_LARGEST_GROUP}")
        elif self.sparsity is not None and not 0 < self.sparsity < 1:
            raise InvalidArgument(f"--sparsity is {self.sparsity}: give a share between 0 and 1, such as 0.5")

    @property
    def seconds(self) -> float | None:
        """The time budget, or None if the budget is in tokens."""
        return None if self.tokens is not None else 60 * (self.minutes or DEFAULT_MINUTES)

    @property
    def prunes(self) -> bool:
        """Whether the run makes zeros, or wins back what those of `start` cost."""
        return self.sparsity is not None or self.start is not None

    @property
    def remedy(self) -> str:
        """How to get a better model."""
        return "give distill a larger budget" + ", or ask for less sparsity" * self.prunes

    @property
    def share_of_zeros(self) -> float | None:
        return 1 - self.sparsity.kept / self.sparsity.group if isinstance(self.sparsity, Pattern) else self.sparsity

    def identity(self) -> dict[str, object]:
        """What must be the same for a run to be resumed. The budget and the devices may change."""
        paths = {"MODEL": self.source, "--start": self.start, "--calibration": self.calibration}
        return {
            **{name: path and str(path.resolve()) for name, path in (paths | {"--tokenizer": self.tokenizer}).items()},
            "--sparsity": self.sparsity and str(self.sparsity),
            "--values": "int4" if self.quantizes else None,
            "--group-size": self.group_size,
            "--draft": self.draft or None,
            "--window": self.window,
            "--seed": self.seed,
        }
