"""`prune`."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from halfweight import InvalidArgument, _native, hub
from halfweight.calibration import cut_windows
from halfweight.cli.display import fields_of, print_json, say, say_all, size_text
from halfweight.cli.options import EngineFlags, Json, Model, Out
from halfweight.cli.signals import unwinding_on_termination
from halfweight.convert import fill
from halfweight.progress import progress_bars
from halfweight.tokenizer import find_tokenizer, require


@unwinding_on_termination()
def prune(
    model: Model,
    out: Out,
    *,
    method: Annotated[
        Literal["wanda", "ria", "sparsegpt", "magnitude"] | None,
        Option(help="How weights are scored.  [default: sparsegpt on a GPU, wanda on the CPU]"),
    ] = None,
    sparsity: Annotated[
        str,
        Option(metavar="S|N:M", help="The share of each block matrix that becomes zero, or N:M to keep N of every M."),
    ] = "0.5",
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE", help="UTF-8 text or JSON Lines to calibrate on. Without it, the model writes its own."),
    ] = None,
    samples: Annotated[int | None, Option(min=1, help="The number of calibration windows.")] = None,
    window: Annotated[int | None, Option(min=2, help="The tokens in each window.")] = None,
    seed: Annotated[int, Option(help="Seeds the text that the model writes.")] = 0,
    measure: Annotated[bool, Option(help="Report the perplexity before and after.")] = True,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Write a copy of a model with its least useful weights zeroed."""
    amount = parse_sparsity(sparsity)
    folder = hub.model_folder(model)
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
    if calibration is not None:
        size = _native.text_calibration_size(folder, options)
        windows, options.held_out = cut_windows(
            calibration,
            require(tokenizer),
            size.samples,
            size.window,
            size.least_window,
            held_out=(size.held_out.samples, size.held_out.window),
        )
        options.calibration = windows
        count, length = len(windows), len(windows[0])
        if count < size.samples or length < size.window:
            say(f"{calibration} fills only {count} of {size.samples} windows, of {length} tokens; using those")

    with progress_bars() as progress:
        report = _native.prune(folder, out, options, progress)
    say_all(report.notices)
    if not json:  # The output is whole by now, and that is said even if measuring is interrupted.
        _print_report(report, out)
    quality = None
    if measure:
        with progress_bars() as progress:
            quality = _native.measure_pruning(folder, out, options, progress)
    if json:
        print_json(fields_of(report) | (fields_of(quality) if quality else {}))
    elif quality and not quality.not_measured:
        origin = f"held out from {calibration}" if options.held_out else "that the source model wrote"
        print(
            f"Perplexity {quality.perplexity_before:,.2f} before and {quality.perplexity_after:,.2f} after, "
            f"on {quality.held_out_tokens:,} tokens {origin}",
            flush=True,
        )
    if quality and quality.not_measured:
        say(f"the model is pruned, but its perplexity was not measured: {quality.not_measured}")
    if quality and quality.badly_hurt:
        remedy = "lower --sparsity" if options.pattern is None else "give --sparsity a share, such as 0.4"
        remedy += "" if report.method.name == "sparsegpt" else ", or use --method sparsegpt with more calibration text"
        say(f"warning: the model is badly hurt: pruning more than doubled its perplexity; {remedy}")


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
