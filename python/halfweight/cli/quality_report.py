"""The report on a model against its source, which `prune`, `quantize`, `distill` and `eval --against` print."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from halfweight import quality
from halfweight._native import Comparison, Verdict
from halfweight.base.progress import progress_bars
from halfweight.cli.display import print_table, say
from halfweight.quality.model_card import Card
from halfweight.tokenizer import Tokenizer

Measure = Annotated[bool, Option(help="Report how far the output is from its source.")]
_WARNINGS = {Verdict.hurt: "warning: the model is hurt", Verdict.badly_hurt: "warning: the model is badly hurt"}


def report_quality(
    model: Path,
    source: Path,
    tokenizer: Tokenizer | None,
    engine_options: Mapping[str, Any],
    card: Card,
    *,
    remedy: str,
    json: bool,
) -> dict[str, object]:
    """Measures a new model, puts the figures in its card, and returns them for a JSON report.

    It prints them unless `json` is set. `remedy` says how to get a better model, and is shown if this one lost much.
    """
    with progress_bars() as progress:
        measured = quality.measure(model, source, tokenizer, engine_options, progress)
    comparison = measured.comparison
    if comparison is None:
        say(f"the model is written, but its quality was not measured: {measured.not_measured}")
        return measured.fields()
    if not json:
        print("\nAgainst the source, on held-out text that it wrote:")
        print_comparison(comparison)
    if comparison.verdict in _WARNINGS:
        say(f"{_WARNINGS[comparison.verdict]}: {remedy}")
    elif comparison.verdict is Verdict.degraded:
        say(f"for a better model, {remedy}")
    card.write(model, measured)
    return measured.fields()


def print_comparison(comparison: Comparison) -> None:
    print_table(quality.COLUMNS, quality.rows(comparison))
    print(quality.size_sentence(comparison))
    print(quality.verdict_sentence(comparison), flush=True)
