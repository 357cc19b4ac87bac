from pathlib import Path
from typing import Annotated

from typer import Option

from halfweight import _native
from halfweight.base.progress import progress_bars
from halfweight.base.units import size_text
from halfweight.cli import charts, inspect_chart
from halfweight.cli.display import print_json, print_table, say_all
from halfweight.cli.options import EngineFlags, Json, SourceFlags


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

    _print_matrices(report)
    context = engine.kv_cache_tokens or engine.max_model_len or report.max_model_len
    print(f"\n{report.family}, {report.layers} layers, {report.dtype.name}")
    print(
        f"Weights: {size_text(report.total.bytes)} on the GPU, {size_text(report.cpu_bytes)} on the CPU, "
        f"{size_text(report.dense_bytes)} dense"
    )
    print(
        f"KV cache: {size_text(report.kv_bytes_per_token)} a token, "
        f"{size_text(report.kv_cache_bytes)} for {context:,} tokens"
    )


def _print_matrices(report: _native.ModelReport) -> None:
    header = ["matrix", "shape", "format", "sparsity", "bits/weight", "outliers", "size"]
    lines = [([m.name, f"{m.rows}x{m.columns}", m.format], m.summary) for m in report.matrices]
    lines += [(["all blocks", "", ""], report.blocks), (["all", "", ""], report.total)]
    if not report.total.three_layer.in_place:
        print_table(header, ([*names, *_figures(summary)] for names, summary in lines))
        return
    header += ["in place", "slot-filled", "in CSR", "dummies"]
    print_table(header, ([*names, *_figures(summary), *_shares(summary.three_layer)] for names, summary in lines))
    print("\nThe last four columns are shares of the non-zeros; `outliers` is a share of all weights.")


def _shares(layers: _native.LayerShares) -> list[str]:
    shares = [layers.in_place, layers.slot_filled, layers.residual, layers.dummies]
    return [f"{share:.2%}" if layers.in_place else "" for share in shares]


def _figures(summary: _native.WeightSummary) -> list[str]:
    return [
        f"{summary.sparsity:.1%}",
        f"{summary.bits_per_weight:.2f}",
        f"{summary.residual_share:.3%}",
        size_text(summary.bytes),
    ]
