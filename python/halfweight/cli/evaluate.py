from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from halfweight import InvalidArgument, _native, hub
from halfweight._native import EVAL_WINDOW
from halfweight.base.native_options import fill
from halfweight.base.progress import progress_bars
from halfweight.cli.display import print_json, say_all
from halfweight.cli.options import EngineFlags, Json, Model
from halfweight.cli.quality_report import print_comparison
from halfweight.quality.scoring import ScoredText, check_same_vocabulary
from halfweight.tokenizer import find_tokenizer, require


def evaluate(
    model: Model,
    *,
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="The text or chats to score. Without it, the source of --against writes its own."),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="SOURCE", help="Also measure KL and top-1 agreement with this model, run exactly.")
    ] = None,
    source_revision: Annotated[str | None, Option(metavar="REV", help="SOURCE's branch, tag or commit.")] = None,
    source_dtype: Annotated[Literal["auto", "bfloat16", "float16"], Option(help="SOURCE's --dtype.")] = "auto",
    window: Annotated[int | None, Option(min=2, help=f"The tokens in each window.  [default: {EVAL_WINDOW}]")] = None,
    max_windows: Annotated[int | None, Option(min=1, help="Score only the first windows.")] = None,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Measure a model's perplexity on a text, or how far it is from its source."""
    if against is None:
        if text is None:
            raise InvalidArgument("there is nothing to score: give --text FILE, --against SOURCE, or both")
        if source_revision is not None or source_dtype != "auto":
            raise InvalidArgument("--source-revision and --source-dtype go with --against: name the source with it")
        _perplexity(model, text, fill(_native.EvalOptions(), window=window, max_windows=max_windows), engine, json)
        return

    folder = hub.model_folder(model, engine.revision)
    source = folder if against == model and source_revision is None else hub.model_folder(against, source_revision)
    tokenizer = find_tokenizer(source, engine.tokenizer)
    if engine.tokenizer is None and source != folder and (own := find_tokenizer(folder, None)):
        if tokenizer:
            check_same_vocabulary(own, tokenizer, model, against)
        tokenizer = tokenizer or own
    options = fill(_native.CompareOptions(), window=window, max_windows=max_windows, source_dtype=source_dtype)
    with progress_bars() as progress:
        scored = ScoredText(progress)
        if text is None:
            writer = {"device": engine.device, "dtype": source_dtype, "max_model_len": engine.max_model_len}
            passages = scored.written_by(source, require(tokenizer), writer, max_windows, window)
        else:
            passages = scored.from_file(text, require(tokenizer), window)
        comparison = _native.compare(folder, source, passages, options, engine.native(), scored.progress)
    say_all(comparison.notices)
    if json:
        print_json(comparison)
    else:
        print_comparison(comparison)


def _perplexity(model: str, text: Path, options: _native.EvalOptions, engine: EngineFlags, json: bool) -> None:
    folder = hub.model_folder(model, engine.revision)
    tokenizer = require(find_tokenizer(folder, engine.tokenizer))
    with progress_bars() as progress:
        scored = ScoredText(progress)
        passages = scored.from_file(text, tokenizer, options.window)
        report = _native.evaluate(folder, passages, options, engine.native(), scored.progress)
    say_all(report.notices)
    if json:
        print_json(report)
        return
    windows = f"{report.windows:,} window{'s' * (report.windows > 1)} of {report.window:,}"
    print(f"Perplexity {report.perplexity:,.2f} on {report.tokens:,} scored tokens, in {windows}")
