"""Progress bars on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Progress = Callable[[str, int, int], None]
"""Called with a stage, the work done and the total."""


def no_progress(_stage: str, _done: int, _total: int) -> None:
    pass


@contextlib.contextmanager
def progress_bars(*, enabled: bool = True) -> Iterator[Progress]:
    """Yields a `Progress` function that draws one bar for each stage."""
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        yield no_progress
        return

    from rich import console, progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        speed_estimate_period=3600,  # The default forgets a step that takes over 30 s, and then shows no time left.
        transient=True,
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    with bars:
        yield report
