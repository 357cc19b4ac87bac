"""`prune`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from halfweight import InvalidArgument, _native, cuda_available, hub
from halfweight.calibration import calibration_windows
from halfweight.cli.display import print_json, say, say_all, size_text
from halfweight.cli.options import EngineFlags, Json, Model
from halfweight.convert import fill
from halfweight.files import read_json_object
from halfweight.progress import progress_bars
from halfweight.tokenizer import find_tokenizer, require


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
    if calibration is not None and method == "magnitude":
        raise InvalidArgument("--method magnitude needs no calibration: leave out --calibration, or use wanda")
    folder = hub.model_folder(model)
    tokenizer = find_tokenizer(folder, engine.tokenizer)
    options = fill(
        _native.PruneOptions(),
        method=method,
        sparsity=sparsity,
        device=engine.device,
        dtype=engine.dtype,
        samples=samples,
        window=window,
        seed=seed,
        token_count=tokenizer.token_count if tokenizer else None,
        prompt_start=tokenizer.encode("") if tokenizer else None,
    )
    if calibration is not None:
        default_samples, default_window = _default_size(folder, engine.device)
        samples, window = samples or default_samples, window or default_window
        options.calibration = windows = calibration_windows(calibration, require(tokenizer), samples, window)
        if len(windows) < samples:
            say(f"{calibration} fills only {len(windows)} of {samples} windows of {window} tokens; using those")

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


def _default_size(folder: Path, device: str) -> tuple[int, int]:
    """The windows to take from a file, and their length: the papers' on a GPU, and far less on a CPU."""
    samples, window = (128, 2048) if device != "cpu" and cuda_available() else (16, 256)
    config = read_json_object(folder / "config.json")
    context = config.get("max_position_embeddings", config.get("seq_length"))
    return samples, min(window, context) if isinstance(context, int) and context > 0 else window
