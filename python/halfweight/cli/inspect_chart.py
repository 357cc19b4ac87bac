"""The chart of `inspect`."""

import itertools
import re
from pathlib import Path

from halfweight import _native
from halfweight.cli.charts import drawing

# Series often coincide, so their markers are hollow and differ in shape.
_STYLES = [("#1668c1", "o"), ("#c2410c", "s"), ("#15803d", "^"), ("#77828f", "x"), ("#7e22ce", "D"), ("#0e7490", "v")]
_DENSE_BITS = 16


def draw(path: Path, title: str, report: _native.ModelReport) -> None:
    """Sparsity above and bits a weight below, by layer, with a line for each matrix of a block but a router."""
    series: dict[str, dict[int, _native.WeightSummary]] = {}
    for matrix in report.matrices:
        if match := re.fullmatch(r"layers\.(\d+)\.(?!router$)(.+)", matrix.name):
            series.setdefault(match[2], {})[int(match[1])] = matrix.summary

    with drawing(path, title, height=6) as figure:
        zeros, bits = figure.subplots(2, sharex=True)
        for (name, layers), (colour, marker) in zip(series.items(), itertools.cycle(_STYLES)):
            style = {"label": name, "color": colour, "marker": marker, "fillstyle": "none", "clip_on": False}
            zeros.plot(list(layers), [100 * summary.sparsity for summary in layers.values()], **style)
            bits.plot(list(layers), [summary.bits_per_weight for summary in layers.values()], **style)
        zeros.set_title(f"Sparsity, % (all blocks: {100 * report.blocks.sparsity:.1f})", loc="left", fontsize=10)
        zeros.set_ylim(0, 100)
        bits.set_title(f"Bits a weight (all blocks: {report.blocks.bits_per_weight:.2f})", loc="left", fontsize=10)
        bits.axhline(_DENSE_BITS, color="#77828f", linestyle=":")
        bits.text(0.995, _DENSE_BITS - 0.3, "dense 16-bit", transform=bits.get_yaxis_transform(), ha="right", va="top")
        bits.set_ylim(0, max(_DENSE_BITS + 1, bits.get_ylim()[1]))
        bits.set_xlabel("Layer")
        bits.locator_params(axis="x", integer=True)
