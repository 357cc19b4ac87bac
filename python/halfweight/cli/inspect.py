"""`inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from halfweight import _native
from halfweight.cli import charts, inspect_chart
from halfweight.cli.display import print_json, print_table, say_all, size_text
from halfweight.cli.options import EngineFlags, Json, SourceFlags
from halfweight.progress import progress_bars


def inspect(
    *,
    source: SourceFlags,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw sparsity and bits a weight by layer.")] = None,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Show each matrix's sparsity and format, and the memory needed."""
    if plot is not None:
        charts.check(plot)
    options = engine.native()
    weights = source.resolve()
    with progress_bars() as progress:
        report = _native.inspect(weights, options, progress)
    say_all(report.notices)
    if plot is not None:
        inspect_chart.draw(plot, source.model or f"{source.shape}, generated weights", report)
    if json:
        print_json(report)
        return

    rows = [[m.name, f"{m.rows}x{m.columns}", m.format, *_figures(m.summary)] for m in report.matrices]
    rows += [["all blocks", "", "", *_figures(report.blocks)], ["all", "", "", *_figures(report.total)]]
    print_table(["matrix", "shape", "format", "sparsity", "bits/weight", "residual", "size"], rows)
    context = engine.kv_cache_tokens or engine.max_model_len or report.max_model_len
    print(f"\n{report.family}, {report.layers} layers, {report.dtype.name}")
    print(
        f"Weights: {size_text(report.total.bytes)} on the GPU, {size_text(report.cpu_bytes)} on the CPU, "
        f"{size_text(report.dense_bytes)} dense"
    )
    print(
        f"KV cache: {size_text(report.kv_bytes_per_token)} a token, "
        f"{size_text(report.kv_bytes_per_token * context)} for {context:,} tokens"
    )


def _figures(summary: _native.WeightSummary) -> list[str]:
    return [
        f"{summary.sparsity:.1%}",
        f"{summary.bits_per_weight:.2f}",
        f"{summary.residual_share:.3%}",
        size_text(summary.bytes),
    ]
