"""What the commands with `--plot` share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from halfweight import InvalidArgument
from halfweight.base.packages import require_packages

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check(path: Path) -> None:
    """Refuses a plot that could not be written, before any time is spent."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidArgument(f"--plot is {path}: give a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise InvalidArgument(f"--plot is {path}, but there is no folder {path.parent}: create it")
    require_packages("--plot", "matplotlib")


@contextlib.contextmanager
def drawing(path: Path, title: str, *, height: float) -> "Iterator[Figure]":
    """Yields an empty figure, `height` inches high, and saves it with the legend of its first axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    yield figure
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=150)
