"""Measures and reports the quality that compression cost, by comparing a model with the source it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfweight import _native
from halfweight._native import Comparison, Verdict
from halfweight.base.native_options import fields_of, fill
from halfweight.base.progress import Progress, no_progress
from halfweight.base.units import size_text
from halfweight.errors import Error
from halfweight.quality.scoring import ScoredText
from halfweight.tokenizer import Tokenizer

_VERDICTS = {
    Verdict.intact: "intact: it predicts almost exactly what its source does",
    Verdict.close: "close to its source: expect small differences in its answers",
    Verdict.degraded: "degraded: expect it to know fewer facts than its source, and to make more mistakes",
    Verdict.hurt: "hurt: expect clearly worse answers than its source gives",
    Verdict.badly_hurt: "badly hurt: expect wrong, repetitive or empty answers",
}
COLUMNS = ("Text", "Tokens", "KL", "Top-1 agreement", "Source's perplexity", "Perplexity")


@dataclass(frozen=True)
class Quality:
    comparison: Comparison | None = None
    not_measured: str | None = None
    """Why there is no comparison, if there is none."""

    def fields(self) -> dict[str, object]:
        """The fields of a JSON report. Without a comparison, the figures are null."""
        figures = fields_of(self.comparison) if self.comparison else {}
        shared = ("kl", "top1_agreement", "kinds", "verdict", "weight_bytes", "source_weight_bytes")
        return {name: figures.get(name) for name in shared} | {
            "perplexity_before": figures.get("source_perplexity"),
            "perplexity_after": figures.get("perplexity"),
            "held_out_tokens": figures.get("tokens", 0),
            "badly_hurt": figures.get("verdict") is Verdict.badly_hurt,
            "not_measured": self.not_measured,
        }


def measure(
    model: Path,
    source: Path,
    tokenizer: Tokenizer | None,
    engine_options: Mapping[str, Any],
    progress: Progress = no_progress,
) -> Quality:
    """Compares `model` with `source` on held-out prose and chats, or on prose alone without a tokenizer.

    `engine_options` are fields of `EngineOptions`. The source takes only the device and the type from them. A failure,
    such as too little memory to load a whole model, is not raised but given in `not_measured`.
    """
    shared = {name: engine_options.get(name) for name in ("device", "dtype")}
    if tokenizer is None:
        quality = _native.measure_pruning(source, model, fill(_native.PruneOptions(), **shared), progress)
        return Quality(quality.comparison, quality.not_measured)
    text = ScoredText(progress)
    try:
        options = fill(_native.CompareOptions(), source_dtype=shared["dtype"])
        engine = fill(_native.EngineOptions(), **engine_options)
        passages = text.written_by(source, tokenizer, shared)
        return Quality(_native.compare(model, source, passages, options, engine, text.progress))
    except (Error, MemoryError) as error:
        return Quality(not_measured=cause_of(error))


def cause_of(error: Exception) -> str:
    """The library's message without its remedy, for a command that lacks the options which the remedy names."""
    return str(error).rsplit("; ", 1)[0] or "there is not enough memory"


def rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """A table's cells under `COLUMNS`: each kind of text, and all of it if there are several."""
    parts: dict[str, _native.Divergence | Comparison] = {**comparison.kinds}
    if len(parts) > 1:
        parts["all"] = comparison
    return [
        (
            kind,
            f"{part.tokens:,}",
            f"{part.kl:.4f}",
            f"{part.top1_agreement:.1%}",
            f"{part.source_perplexity:,.2f}",
            f"{part.perplexity:,.2f}",
        )
        for kind, part in parts.items()
    ]


def verdict_sentence(comparison: Comparison) -> str:
    return f"The model is {_VERDICTS[comparison.verdict]}."


def size_sentence(comparison: Comparison) -> str:
    device = "GPU" if comparison.device is _native.Device.cuda else "CPU"
    ours, theirs = comparison.weight_bytes, comparison.source_weight_bytes
    return (
        f"Loaded on the {device}, its weights take {size_text(ours)}: "
        f"{ours / theirs:.0%} of the source's {size_text(theirs)}."
    )
