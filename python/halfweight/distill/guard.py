"""Tells a run that diverges from one whose loss only rises because its sparsity does."""

import math

# A loss is a spike if it exceeds this multiple of the running mean, plus a margin since the first losses are near 0.
_SPIKE_FACTOR = 2.0
_SPIKE_MARGIN = 0.5
# New zeros raise the loss too, so the margin grows by this times the sparsity added since the last calm step.
_MARGIN_FOR_SPARSITY = 10.0
# The running mean, `usual_loss`, covers about this many steps, and leaves out the spikes.
_MEMORY_STEPS = 8
_SPIKES_TO_DIVERGE = 10


class DivergenceGuard:
    def __init__(self, usual_loss: float | None, sparsity: float = 0.0) -> None:
        """These are of the checkpoint from which training goes on. At the start of a run there is no `usual_loss`."""
        self.usual_loss, self._spikes, self._calm_sparsity = usual_loss, 0, sparsity

    def note(self, loss: float, sparsity: float = 0.0) -> None:
        usual = loss if self.usual_loss is None else self.usual_loss
        added = sparsity - self._calm_sparsity
        if not math.isfinite(loss):
            self._spikes = _SPIKES_TO_DIVERGE
        elif loss > _SPIKE_FACTOR * usual + _SPIKE_MARGIN + _MARGIN_FOR_SPARSITY * added:
            self._spikes += 1
        else:
            self.usual_loss, self._spikes = usual + (loss - usual) / _MEMORY_STEPS, 0
            self._calm_sparsity = sparsity

    @property
    def is_calm(self) -> bool:
        """Whether the last loss was no spike, so that the weights are safe to keep as a checkpoint."""
        return self._spikes == 0

    @property
    def has_diverged(self) -> bool:
        return self._spikes >= _SPIKES_TO_DIVERGE
