"""The chart of `bench serve`, and the saved results that it can show beside the new ones."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from halfweight import InvalidArgument
from halfweight.cli.charts import drawing
from halfweight.errors import first_line

_LATENCIES = {"between_tokens_ms": "Between tokens, ms", "first_token_ms": "First token, ms"}
_PERCENTILES = {"p50": ("median", "-"), "p99": ("99th percentile", ":")}


class Point(NamedTuple):
    tokens_per_second: float
    milliseconds: dict[tuple[str, str], float]
    """By latency and percentile."""

    @classmethod
    def all_of(cls, runs: Sequence[Mapping[str, Any]]) -> list[Self]:
        """One for each run, as `--json` prints it, that has both latencies."""
        keys = [(latency, percentile) for latency in _LATENCIES for percentile in _PERCENTILES]
        timed = (run for run in runs if all(run[latency] for latency in _LATENCIES))
        return [
            cls(float(run["tokens_per_second"]), {key: float(run[key[0]][key[1]]) for key in keys}) for run in timed
        ]


def read_saved(path: Path) -> list[Point]:
    try:
        return Point.all_of(json.loads(path.read_bytes())["runs"])
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"--against is {path}, which cannot be read ({first_line(error)}): save what `bench serve --json` prints"
        ) from None


def draw(path: Path, title: str, curves: Sequence[tuple[str, Sequence[Point]]]) -> None:
    """Each latency against the throughput, with one colour for each server."""
    from matplotlib.ticker import LogLocator

    with drawing(path, title, height=4.6) as figure:
        for axes, (latency, label) in zip(figure.subplots(1, 2), _LATENCIES.items(), strict=True):
            for index, (name, points) in enumerate(curves):
                for percentile, (words, style) in _PERCENTILES.items():
                    axes.plot(
                        [point.tokens_per_second for point in points],
                        [point.milliseconds[latency, percentile] for point in points],
                        f"C{index}o{style}",
                        label=f"{name}: {words}".replace("$", r"\$").lstrip("_"),  # Matplotlib gives both a meaning.
                    )
            axes.set(xlabel="Output tokens/s", yscale="log")
            axes.set_xlim(left=0)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
            axes.set_title(f"{label} (less is better)", loc="left", fontsize=10)
