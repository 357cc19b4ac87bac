"""The learning rate, the batch size and the sparsity as functions of a run's progress, which goes from 0 to 1."""

from dataclasses import dataclass

from halfweight.distill.settings import TUNED_RUN_TOKENS, TUNED_STEP_TOKENS, TUNED_WIDTH, Pattern, Recipe, Settings

# However small the budget, a run takes this many steps, so that the sparsity grows gradually.
LEAST_STEPS = 32
_WARM_UP_STEPS = 20
# A step accumulates the gradients of as many passes as make `TUNED_STEP_TOKENS`, or of fewer or more if that keeps the
# run's steps in this range.
_USUAL_STEPS = range(500, 3000)
_MOST_PASSES = 32
# The best learning rate falls with this power of a run's tokens (Bjorck et al., arXiv 2409.19913). A run shorter than
# those that the recipe was tuned on gains at most this factor.
_LENGTH_POWER, _MOST_FOR_SHORT_RUNS = 0.3, 1.5
# A student that equals its teacher has no gradient, so this share of the zeros is made before the first step.
_FIRST_SHARE = 0.05


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    hidden_size: int
    first_sparsity: float
    """The sparsity of the model that training starts from."""

    def rate(
        self, progress: float, steps_since_start: int, *, step_tokens: int, run_tokens: float, back_offs: int
    ) -> float:
        # The learning rate is lower for a step of fewer tokens, whose gradient is noisier, and for a longer run, which
        # adds up more of that noise. It is also lower in a wider model, where more weights change each output.
        by_length = min((TUNED_RUN_TOKENS / run_tokens) ** _LENGTH_POWER, _MOST_FOR_SHORT_RUNS)
        by_tokens = min((step_tokens / TUNED_STEP_TOKENS) ** 0.5 * by_length, 1)
        rate = self._recipe.rate if self.settings.prunes else self._recipe.quantizing_rate
        peak: float = rate * by_tokens * (TUNED_WIDTH / self.hidden_size) ** 0.5 / 2**back_offs
        return peak * share_of_peak(progress, steps_since_start, self._recipe)

    def mask_moves(self, progress: float) -> bool:
        return self.settings.sparsity is not None and progress < self._recipe.mask_freezes

    def grids_move(self, progress: float) -> bool:
        return self.settings.quantizes and (progress < self._recipe.grids_freeze or self.mask_moves(progress))

    def quantile(self, progress: float) -> float:
        """The quantile of the scores below which weights are pruned, on a cubic schedule."""
        target = self.settings.share_of_zeros
        assert target is not None
        share = 1 - (1 - _FIRST_SHARE) * max(0.0, 1 - progress / self._recipe.pruning_ends) ** 3
        if isinstance(self.settings.sparsity, Pattern):
            # A pattern protects the best weights of each group, so it is whole only once the quantile reaches 1.
            target += (1 - target) * share**4
        return self.first_sparsity + (target - self.first_sparsity) * share

    @property
    def _recipe(self) -> Recipe:
        return self.settings.recipe


def share_of_peak(progress: float, steps_since_start: int, recipe: Recipe) -> float:
    """The learning rate over its peak: it warms up, holds, and then decays linearly to 0."""
    decay = max(1 - progress, 1e-3) / (1 - recipe.cooling_starts)
    return min((steps_since_start + 1) / _WARM_UP_STEPS, 1, decay)


def passes_in_a_step(present: int, pass_tokens: int, run_passes: float) -> int:
    """How many passes the next step accumulates, if the last had `present` and the whole run will have `run_passes`."""
    wanted = max(min(TUNED_STEP_TOKENS / pass_tokens, run_passes / _USUAL_STEPS.start), run_passes / _USUAL_STEPS.stop)
    if abs(wanted - present) <= 0.75:  # More than half, so that the count does not flip back and forth.
        return present
    return min(max(round(wanted), 1), _MOST_PASSES)


def advanced(progress: float, used: float, left: float) -> float:
    """The progress after a step that used this much of the budget, in seconds or tokens, and left this much."""
    share = (1 - progress) * used / (used + left) if left > 0 else 1.0
    after = progress + min(share, 1 / LEAST_STEPS)
    return 1.0 if after > 1 - 1e-9 else after
