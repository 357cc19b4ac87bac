"""The learning rate and the sparsity as functions of a run's progress, which goes from 0 to 1."""

from dataclasses import dataclass

from halfweight.distill.settings import TUNED_STEP_TOKENS, TUNED_WIDTH, Pattern, Recipe, Settings

# However small the budget, the sparsity is reached over this many steps and not in one.
LEAST_STEPS = 32
_WARM_UP_STEPS = 20
# A student that equals its teacher has no gradient, so this share of the zeros is made before the first step.
_FIRST_SHARE = 0.05


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    hidden_size: int
    first_sparsity: float
    """The sparsity of the model that training starts from."""

    def rate(self, progress: float, steps_since_start: int, step_tokens: int, back_offs: int) -> float:
        # The learning rate is lower in a wider model, where more weights add their changes to each output. It is also
        # lower for a step of fewer tokens, whose gradient is noisier.
        caution = TUNED_WIDTH / self.hidden_size * min(1.0, step_tokens / TUNED_STEP_TOKENS)
        rate = self._recipe.rate if self.settings.prunes else self._recipe.quantizing_rate
        peak: float = rate * caution**0.5 / 2**back_offs
        decay = max(1 - progress, 1e-3) / (1 - self._recipe.cooling_starts)
        return peak * min((steps_since_start + 1) / _WARM_UP_STEPS, 1, decay)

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


def advanced(progress: float, used: float, left: float) -> float:
    """The progress after a step that used this much of the budget, in seconds or tokens, and left this much."""
    share = (1 - progress) * used / (used + left) if left > 0 else 1.0
    after = progress + min(share, 1 / LEAST_STEPS)
    return 1.0 if after > 1 - 1e-9 else after
