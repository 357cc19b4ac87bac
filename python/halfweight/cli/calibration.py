"""The calibration of `prune` and `quantize`: its options, its text, and what their reports and cards say of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from halfweight import OutOfMemory, _native, hub, writing
from halfweight.base.native_options import fill
from halfweight.base.progress import Progress, progress_bars
from halfweight.base.units import size_text
from halfweight.cli.display import say, say_all
from halfweight.corpus.calibration import sample_windows
from halfweight.quality import cause_of
from halfweight.tokenizer import Tokenizer, find_tokenizer, require


@dataclass(kw_only=True)
class CalibrationFlags:
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE", help="The text or chats to calibrate on. Without it, the model writes its own."),
    ] = None
    samples: Annotated[int | None, Option(min=1, help="The number of calibration windows.")] = None
    window: Annotated[int | None, Option(min=2, help="The tokens in each window.")] = None
    seed: Annotated[int, Option(help="Seeds the text that the model writes.")] = 0


class Calibration:
    def __init__(
        self,
        folder: Path,
        flags: CalibrationFlags,
        *,
        device: str,
        dtype: str,
        tokenizer: str | None,
        is_used: bool = True,
    ) -> None:
        """Reads the user's text, if there is one. `tokenizer` is a folder or Hub id to use in place of the model's."""
        self._folder, self._flags = folder, flags
        self.tokenizer_folder = None if tokenizer is None else hub.tokenizer_folder(tokenizer)
        self.tokenizer = find_tokenizer(folder, self.tokenizer_folder)
        self.engine_options = {"device": device, "dtype": dtype}
        self.fields = {
            **self.engine_options,
            "samples": flags.samples,
            "window": flags.window,
            "seed": flags.seed,
            "token_count": self.tokenizer.token_count if self.tokenizer else None,
            "prompt_start": self.tokenizer.encode("") if self.tokenizer else None,
        }
        """The fields that `CalibrationOptions` and `PruneOptions` have under the same names."""
        self.options = fill(_native.CalibrationOptions(), **self.fields)
        # The device decides the calibration's size, so a GPU that was passed over is named before the work.
        self._early_notices = _native.device_notices(self.options.device) if is_used else []
        say_all(self._early_notices)
        if flags.calibration is not None:
            self.options.windows = self._read(flags.calibration, require(self.tokenizer))

    def writer(self, progress: Progress) -> Callable[[int, int], list[list[int]]] | None:
        """Lets the model write prose and chats. Without a tokenizer there is none, and the library writes prose."""
        return partial(self._write, self.tokenizer, progress) if self.tokenizer else None

    def say_notices(self, report: _native.CompressionReport) -> None:
        say_all(notice for notice in report.notices if notice not in self._early_notices)
        say_all(hub.license_notices(self._folder))

    def card_settings(self, report: _native.CompressionReport) -> dict[str, object]:
        if not report.calibration_windows:
            return {}
        written = f"written by the source, with seed {self._flags.seed}"
        return {
            "Calibration text": self._flags.calibration or written,
            "Calibration size": f"{report.calibration_tokens:,} tokens in {report.calibration_windows:,} windows",
            "Experts that it seldom reached": (
                f"{report.seldom_reached_experts:,} of {report.calibrated_experts:,}"
                if report.calibrated_experts
                else None
            ),
            "Device": report.device.name,
            "Type in calibration": None if self.options.dtype is _native.DType.auto else self.options.dtype.name,
        }

    def _read(self, path: Path, tokenizer: Tokenizer) -> list[list[int]]:
        size = _native.calibration_size(self._folder, self.options)
        with progress_bars() as progress:
            windows = sample_windows(path, tokenizer, size.samples, size.window, size.least_window, progress)
        count, length = len(windows), len(windows[0])
        if count < size.samples or length < size.window:
            say(f"{path} fills only {count} of {size.samples} windows, of {length} tokens; using those")
        return list(map(list, windows))

    def _write(self, tokenizer: Tokenizer, progress: Progress, samples: int, window: int) -> list[list[int]]:
        try:
            written = writing.calibration_text(
                self._folder,
                tokenizer,
                self.engine_options,
                samples=samples,
                window=window,
                seed=self._flags.seed,
                progress=progress,
            )
        except OutOfMemory as error:
            raise OutOfMemory(
                f"the model cannot write its own calibration text: {cause_of(error)}; "
                "give --calibration FILE, with which only one block is loaded at a time"
            ) from None
        return [document.token_ids for document in written]


def print_report(summary: str, report: _native.CompressionReport, out: Path) -> None:
    """`summary` says what was done to the matrices."""
    print(f"{summary} in {report.seconds:.1f} s")
    if report.calibration_windows:
        windows = f"{report.calibration_windows:,} window{'s' * (report.calibration_windows > 1)}"
        print(f"Calibrated on {report.calibration_tokens:,} tokens in {windows}")
    print(f"Wrote {size_text(report.bytes)} to {out}", flush=True)
