"""Decides which weights are kept, given their scores and one threshold for the whole model."""

import torch

from halfweight.distill.settings import Pattern


def kept_weights(
    scores: torch.Tensor, threshold: torch.Tensor, pattern: Pattern | None, transposed: bool
) -> torch.Tensor:
    """True where the score is above the threshold.

    With a pattern, the best weights of each group stay whatever their scores, so an infinite threshold gives exactly
    the pattern. Its groups run along the rows of `scores`, or along the columns if they are `transposed`.
    """
    if pattern is None:
        return scores > threshold
    return (scores > threshold) | (_is_best(scores.mT, pattern).mT if transposed else _is_best(scores, pattern))


def _is_best(scores: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    inputs = scores.shape[-1]
    padded = torch.nn.functional.pad(scores, (0, -inputs % pattern.group), value=-1.0)
    groups, place = padded.unflatten(-1, (-1, pattern.group)), torch.arange(pattern.group, device=scores.device)
    # Comparing all pairs compiles into one pass over memory, which sorting does not. Ties go to the earlier weight.
    own, other = groups[..., :, None], groups[..., None, :]
    beaten_by: torch.Tensor = ((other > own) | ((other == own) & (place[None, :] < place[:, None]))).sum(-1)
    return (beaten_by < pattern.kept).flatten(-2)[..., :inputs]
