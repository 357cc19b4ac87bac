import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from halfweight import InvalidArgument, OutOfMemory, _native, hub, writing
from halfweight.base.native_options import fields_of, fill
from halfweight.base.progress import Progress, progress_bars
from halfweight.base.signals import unwinding_on_termination
from halfweight.base.units import size_text
from halfweight.cli.display import print_json, say, say_all
from halfweight.cli.options import EngineFlags, Json, Model, Out
from halfweight.cli.quality_report import report_quality
from halfweight.corpus.calibration import sample_windows
from halfweight.quality import cause_of
from halfweight.quality.model_card import Card
from halfweight.tokenizer import Tokenizer, find_tokenizer, require

_METHODS = {
    "admm": "gradual ADMM (Boža, arXiv 2401.02938), which also updated the weights that it kept",
    "wanda": "Wanda (Sun et al., arXiv 2306.11695)",
    "ria": "RIA (Zhang et al., ICLR 2024)",
    "sparsegpt": "SparseGPT (Frantar and Alistarh, arXiv 2301.00774), which also updated the weights that it kept",
    "magnitude": "their magnitude",
}


@unwinding_on_termination()
def prune(
    model: Model,
    out: Out,
    *,
    method: Annotated[
        Literal["admm", "sparsegpt", "wanda", "ria", "magnitude"] | None,
        Option(help="How the weights to drop are chosen.  [default: admm]"),
    ] = None,
    sparsity: Annotated[
        str,
        Option(metavar="S|N:M", help="The share of each block matrix that becomes zero, or N:M to keep N of every M."),
    ] = "0.5",
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE", help="The text or chats to calibrate on. Without it, the model writes its own."),
    ] = None,
    samples: Annotated[int | None, Option(min=1, help="The number of calibration windows.")] = None,
    window: Annotated[int | None, Option(min=2, help="The tokens in each window.")] = None,
    seed: Annotated[int, Option(help="Seeds the text that the model writes.")] = 0,
    measure: Annotated[bool, Option(help="Report how far the output is from its source.")] = True,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Write a copy of a model with its least useful weights zeroed."""
    amount = parse_sparsity(sparsity)
    folder = hub.model_folder(model, engine.revision)
    tokenizer_folder = None if engine.tokenizer is None else hub.tokenizer_folder(engine.tokenizer)
    tokenizer = find_tokenizer(folder, tokenizer_folder)
    options = fill(
        _native.PruneOptions(),
        method=method,
        device=engine.device,
        dtype=engine.dtype,
        tokenizer=tokenizer_folder,
        samples=samples,
        window=window,
        seed=seed,
        token_count=tokenizer.token_count if tokenizer else None,
        prompt_start=tokenizer.encode("") if tokenizer else None,
        **amount,
    )
    running = {"device": engine.device, "dtype": engine.dtype}
    # The device decides the calibration's size, so a GPU that was passed over is named before the work.
    early_notices = [] if method == "magnitude" else _native.device_notices(options.device)
    say_all(early_notices)
    if calibration is not None:
        options.calibration = _read_calibration(calibration, folder, require(tokenizer), options)

    with progress_bars() as progress:
        write = partial(_write_calibration, folder, tokenizer, running, seed, progress) if tokenizer else None
        report = _native.prune(folder, out, options, progress, write)
    # Report the finished output and write its card now, in case measuring is interrupted.
    say_all(notice for notice in report.notices if notice not in early_notices)
    say_all(hub.license_notices(folder))
    if not json:
        _print_report(report, out)
    card = _card(folder, report, options, from_file=calibration is not None)
    card.write(out)

    fields = fields_of(report)
    if measure:
        remedy = "use `halfweight distill`, which trains the model as it prunes and wins back most of the loss, or "
        remedy += "lower --sparsity" if options.pattern is None else "give --sparsity a share, such as 0.4"
        fields |= report_quality(out, folder, tokenizer, running, card, remedy=remedy, json=json)
    if json:
        print_json(fields)


def _read_calibration(path: Path, folder: Path, tokenizer: Tokenizer, options: _native.PruneOptions) -> list[list[int]]:
    size = _native.text_calibration_size(folder, options)
    with progress_bars() as progress:
        windows = sample_windows(path, tokenizer, size.samples, size.window, size.least_window, progress)
    count, length = len(windows), len(windows[0])
    if count < size.samples or length < size.window:
        say(f"{path} fills only {count} of {size.samples} windows, of {length} tokens; using those")
    return list(map(list, windows))


def _write_calibration(
    folder: Path,
    tokenizer: Tokenizer,
    engine_options: Mapping[str, object],
    seed: int,
    progress: Progress,
    samples: int,
    window: int,
) -> list[list[int]]:
    try:
        written = writing.calibration_text(
            folder, tokenizer, engine_options, samples=samples, window=window, seed=seed, progress=progress
        )
    except OutOfMemory as error:
        raise OutOfMemory(
            f"the model cannot write its own calibration text: {cause_of(error)}; "
            "give --calibration FILE, with which only one block is loaded at a time"
        ) from None
    return [document.token_ids for document in written]


def _card(source: Path, report: _native.PruneReport, options: _native.PruneOptions, *, from_file: bool) -> Card:
    settings: dict[str, object] = {
        "Method": report.method.name,
        "Sparsity": f"{options.pattern.kept}:{options.pattern.group}" if options.pattern else options.sparsity,
    }
    if report.calibration_windows:
        settings |= {
            "Calibration text": "a local file" if from_file else f"written by the source, with seed {options.seed}",
            "Calibration size": f"{report.calibration_tokens:,} tokens in {report.calibration_windows:,} windows",
            "Device": report.device.name,
            "Type in calibration": None if options.dtype is _native.DType.auto else options.dtype.name,
        }
    method = (
        f"{report.zeros / report.weights:.1%} of the weights in this model's blocks are zero. They were chosen in one "
        f"pass, without training, by {_METHODS[report.method.name]}. The embedding and the head are unchanged."
    )
    return Card(source, "prune", method, settings)


def parse_sparsity(value: str) -> dict[str, object]:
    """The field of the options that `--sparsity` sets."""
    if match := re.fullmatch(r"(\d{1,9}):(\d{1,9})", value.strip()):
        return {"pattern": fill(_native.Pattern(), kept=int(match[1]), group=int(match[2]))}
    try:
        return {"sparsity": float(value)}
    except ValueError:
        raise InvalidArgument(f"--sparsity is {value!r}: give a share such as 0.5, or a pattern such as 2:4") from None


def _print_report(report: _native.PruneReport, out: Path) -> None:
    share = report.zeros / report.weights
    print(f"Pruned {report.matrices} matrices to {share:.1%} zeros by {report.method.name} in {report.seconds:.1f} s")
    if report.calibration_windows:
        windows = f"{report.calibration_windows:,} window{'s' * (report.calibration_windows > 1)}"
        print(f"Calibrated on {report.calibration_tokens:,} tokens in {windows}")
    print(f"Wrote {size_text(report.bytes)} to {out}", flush=True)
