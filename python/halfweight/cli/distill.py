import contextlib
import importlib.util
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from halfweight import Error, _native, hub
from halfweight.base.native_options import fields_of
from halfweight.base.progress import progress_bars
from halfweight.base.signals import unwinding_on_termination
from halfweight.base.units import size_text
from halfweight.cli.display import print_json, say, say_all
from halfweight.cli.options import Json, Model, Out
from halfweight.cli.prune import parse_sparsity
from halfweight.cli.quality_report import Measure, report_quality
from halfweight.cli.quantize import GroupSize, values_text
from halfweight.distill.settings import DEFAULT_MINUTES, Pattern, Settings
from halfweight.engine.options import Device, OtherTokenizer
from halfweight.quality.model_card import Card
from halfweight.tokenizer import find_tokenizer

if TYPE_CHECKING:
    from halfweight.distill.run import Report


@unwinding_on_termination()
def distill(
    model: Model,
    out: Out,
    *,
    sparsity: Annotated[
        str | None,
        Option(
            metavar="S|N:M",
            help="The share of the blocks' weights that becomes zero, or N:M to keep N of every M.  "
            "[default: 0.5, or with --start or --values the zeros that are there]",
        ),
    ] = None,
    values: Annotated[
        Literal["exact", "int4"], Option(help="int4: quantize the blocks' weights. exact: keep their type.")
    ] = "exact",
    group_size: GroupSize = None,
    draft: Annotated[
        bool, Option("--draft", help="Train an EAGLE-3 head that drafts MODEL's tokens, and leave MODEL as it is.")
    ] = False,
    minutes: Annotated[
        float | None, Option(help=f"The time that the whole run takes.  [default: {DEFAULT_MINUTES:g}]")
    ] = None,
    tokens: Annotated[int | None, Option(min=1, help="The tokens to train on, in place of --minutes.")] = None,
    start: Annotated[
        str | None, Option(metavar="PRUNED", help="A pruned copy of MODEL to improve, in place of pruning MODEL.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Text or chats to train on, beside those that the model writes.")
    ] = None,
    window: Annotated[
        int | None, Option(help="The tokens in each row of training text.  [default: 2048 on a GPU, 256 on the CPU]")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the text that the model writes, and its order.")] = 0,
    device: Device = "auto",
    tokenizer: OtherTokenizer = None,
    revision: Annotated[str | None, Option(metavar="REV", help="MODEL's branch, tag or commit on the Hub.")] = None,
    measure: Measure = True,
    json: Json = False,
) -> None:
    """Prune or quantize a model while training it to answer as before. Repeat the command to resume it."""
    amount = _amount(sparsity or "0.5") if sparsity or not (start or draft or values != "exact") else None
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise Error(f"distill trains with {package}, which is not installed: pip install 'halfweight[distill]'")
    settings = Settings(
        source=_folder(model, revision),
        out=out,
        sparsity=amount,
        quantizes=values == "int4",
        group_size=group_size,
        draft=draft,
        start=None if start is None else _folder(start),
        minutes=minutes,
        tokens=tokens,
        calibration=calibration,
        tokenizer=None if tokenizer is None else hub.tokenizer_folder(tokenizer),
        window=window,
        seed=seed,
        device=device,
    )
    started = time.monotonic()  # After the downloads, and before PyTorch is imported.
    from halfweight.distill import run

    with progress_bars() as progress:
        report = run.distill(settings, started, progress, say, lambda done, folder: _card(settings, done).write(folder))
    if report is None:
        return
    say_all(hub.license_notices(settings.source))
    if not json:
        _print_report(settings, report, out)
    fields = fields_of(report)
    if measure and not draft:
        vocabulary, engine = find_tokenizer(settings.source, settings.tokenizer), {"device": device}
        fields |= report_quality(
            out, settings.source, vocabulary, engine, _card(settings, report), remedy=settings.remedy, json=json
        )
    if json:
        print_json(fields)


def _folder(model: str, revision: str | None = None) -> Path:
    """The model's folder, converted for the engine if that supports the architecture. transformers reads either."""
    folder = hub.checkpoint_folder(model, revision)
    with contextlib.suppress(Error):
        return hub.model_folder(folder)
    return folder


def _amount(sparsity: str) -> float | Pattern:
    (value,) = parse_sparsity(sparsity).values()
    if isinstance(value, _native.Pattern):
        return Pattern(value.kept, value.group)
    assert isinstance(value, float)
    return value


def _card(settings: Settings, report: "Report") -> Card:
    sentences = []
    if settings.prunes:
        zeros = "were there before training" if settings.sparsity is None else "were made gradually"
        sentences.append(
            f"{report.zeros / report.weights:.1%} of the weights in this model's blocks are zero. The zeros {zeros}."
        )
    values = values_text(report.group_size) if report.group_size else None
    if values:
        sentences.append(f"The weights in this model's blocks are {values}.")
    sentences.append(
        "This EAGLE-3 head was trained to predict the next tokens of its source, on text that the source wrote."
        if settings.draft
        else "The blocks were trained to give the predictions and hidden states of the source, on text that it wrote."
    )
    return Card(
        settings.source,
        "distill",
        " ".join(sentences),
        {
            "Sparsity": settings.sparsity and str(settings.sparsity),
            "Values": values,
            "Started from": settings.start and (hub.origin(settings.start).repository or settings.start),
            "Text written by the source": f"{report.written_tokens:,} tokens, with seed {settings.seed}",
            "Other text": settings.calibration and f"{report.calibration_tokens:,} tokens of a local file",
            "Training": f"{report.trained_tokens:,} tokens in {report.steps:,} steps, in rows of {report.window:,}",
            "Time": f"{report.seconds / 60:.1f} minutes on {report.processes} x {report.device_name}",
            "Held-out KL in training": _by_kind(report.held_out_kl),
            "Tokens for each round of drafts, estimated in training": _by_kind(report.held_out_tokens_a_round),
        },
        changes=(*["pruned"] * settings.prunes, *["quantized"] * settings.quantizes, "distilled"),
        is_draft_head=settings.draft,
    )


def _by_kind(figures: dict[str, float] | None) -> str | None:
    return None if figures is None else ", ".join(f"{value:.3f} on {kind}" for kind, value in figures.items())


def _print_report(settings: Settings, report: "Report", out: Path) -> None:
    results = [f"{report.zeros / report.weights:.1%} zeros"] if settings.prunes else []
    if report.group_size:
        results.append(values_text(report.group_size))
    made = "a draft head" if settings.draft else f"{report.matrices} matrices to {' and '.join(results)}"
    print(f"Distilled {made} in {report.seconds:.0f} s")
    print(f"Trained on {report.trained_tokens:,} tokens in {report.steps:,} steps")
    print(f"Wrote {size_text(report.bytes)} to {out}", flush=True)
