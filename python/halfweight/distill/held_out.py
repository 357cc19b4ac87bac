"""Averages a figure over the held-out documents."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from halfweight.writing import Document


def means_by_kind(
    documents: Sequence[Document],
    score: Callable[[Tensor], Iterable[Tensor]],
    tokens_at_once: int,
    device: torch.device,
    *,
    reach: int = 1,
) -> dict[str, float]:
    """For each kind of document, the mean figure of the positions that predict tokens which the source wrote.

    `score` takes rows of token ids, and gives each row's figure for every position. A position's figure may depend on
    the `reach` tokens after it, so the last positions of a document do not count.
    """
    parts: dict[str, list[Tensor]] = {}
    count = max(1, tokens_at_once // max(len(document.token_ids) for document in documents))
    for first in range(0, len(documents), count):
        batch = documents[first : first + count]
        # Padding comes after a document, so it changes none of its logits.
        padded = nn.utils.rnn.pad_sequence([torch.tensor(each.token_ids) for each in batch], batch_first=True)
        for document, figures in zip(batch, score(padded.to(device)), strict=True):
            scored = slice(document.first_scored - 1, max(len(document.token_ids) - reach, 0))
            parts.setdefault(document.kind, []).append(figures[scored])
    scores = {kind: torch.cat(each) for kind, each in parts.items()}
    return {kind: figures.mean().item() for kind, figures in scores.items() if len(figures)}
