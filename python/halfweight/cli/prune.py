"""`prune`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from halfweight import _native, hub
from halfweight.calibration import calibration_windows
from halfweight.cli.display import print_json, say, say_all, size_text
from halfweight.cli.options import EngineFlags, Json, Model
from halfweight.convert import fill
from halfweight.progress import progress_bars
from halfweight.tokenizer import find_tokenizer, require


@contextlib.contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Makes the signals that ask a process to end raise, as Ctrl-C does, so that the partial output is removed."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@unwinding_on_termination()
def prune(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to create.")],
    *,
    method: Annotated[Literal["wanda", "magnitude"], Option(help="How weights are scored.")] = "wanda",
    sparsity: Annotated[float, Option(help="The share of each block matrix that becomes zero.")] = 0.5,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text to calibrate on. Without it, the model writes its own.")
    ] = None,
    samples: Annotated[int | None, Option(min=1, help="The number of calibration windows.")] = None,
    window: Annotated[int | None, Option(min=2, help="The tokens in each window.")] = None,
    seed: Annotated[int, Option(help="Seeds the text that the model writes.")] = 0,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Write a copy of a model with its least useful weights zeroed."""
    folder = hub.model_folder(model)
    tokenizer_folder = None if engine.tokenizer is None else hub.tokenizer_folder(engine.tokenizer)
    tokenizer = find_tokenizer(folder, tokenizer_folder)
    options = fill(
        _native.PruneOptions(),
        method=method,
        sparsity=sparsity,
        device=engine.device,
        dtype=engine.dtype,
        tokenizer=tokenizer_folder,
        samples=samples,
        window=window,
        seed=seed,
        token_count=tokenizer.token_count if tokenizer else None,
        prompt_start=tokenizer.encode("") if tokenizer else None,
    )
    if calibration is not None and method == "magnitude":
        options.calibration = [[]]  # The file need not be read for the library to say that it is not used.
    elif calibration is not None:
        size = _native.text_calibration_size(folder, options)
        windows = calibration_windows(calibration, require(tokenizer), size.samples, size.window, size.least_window)
        options.calibration = windows
        count, length = len(windows), len(windows[0])
        if count < size.samples or length < size.window:
            say(f"{calibration} fills only {count} of {size.samples} windows, of {length} tokens; using those")

    with progress_bars() as progress:
        report = _native.prune(folder, out, options, progress)
    say_all(report.notices)
    if json:
        print_json(report)
        return
    print(f"Pruned {report.matrices} matrices to {report.zeros / report.weights:.1%} zeros in {report.seconds:.1f} s")
    if report.calibration_windows:
        print(f"Calibrated on {report.calibration_tokens:,} tokens in {report.calibration_windows} windows")
    print(f"Wrote {size_text(report.bytes)} to {out}")
