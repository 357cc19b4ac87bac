"""The chart of `bench decode`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from halfweight import _native
from halfweight.cli.charts import drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from halfweight.bench.peer_decode import Timing

_COLOURS = {"transformers-eager": "#b8bec6", "transformers-compiled": "#77828f", "halfweight": "#1668c1"}
_FLOORS = {"dense 16-bit weights at the memory floor": ":", "halfweight's weights at the memory floor": "--"}


def draw(path: Path, title: str, report: _native.DecodeReport, others: "Sequence[Timing]") -> None:
    """A row for each batch size, with its own scales: decoding on the left, and the first token on the right."""
    engines = 1 + len({other.name for other in others})
    with drawing(path, title, height=1.1 + len(report.batches) * (0.75 + 0.35 * engines)) as figure:
        rows = figure.subplots(len(report.batches), 2, squeeze=False, sharey="row", width_ratios=[3, 2])
        for ours, (decoding, waiting) in zip(report.batches, rows, strict=True):
            results: dict[str, _native.DecodeBatch | Timing] = {"halfweight": ours}
            results |= {other.name: other for other in others if other.batch == ours.batch and other.error is None}
            _bars(decoding, {name: result.tokens_per_second or math.nan for name, result in results.items()})
            _bars(waiting, {name: 1e3 * (result.first_token_seconds or math.nan) for name, result in results.items()})
            floors = ours.baseline_tokens_per_second, ours.floor_tokens_per_second
            for (label, style), floor in zip(_FLOORS.items(), floors, strict=True):
                decoding.axvline(floor, color="#c2410c", linestyle=style, label=label)
            decoding.set_title(f"Batch {ours.batch}: tokens/s (more is better)", loc="left", fontsize=10)
            waiting.set_title("First token, ms (less is better)", loc="left", fontsize=10)
            decoding.invert_yaxis()


def _bars(axes: "Axes", values: dict[str, float]) -> None:
    bars = axes.barh(list(values), list(values.values()), height=0.65, color=[_COLOURS[name] for name in values])
    axes.bar_label(bars, fmt="{:,.1f}", padding=4, bbox={"color": "white", "pad": 0.5})
    axes.margins(x=0.18)
    axes.tick_params(axis="y", length=0)
