import re
from typing import Annotated, Literal

from typer import Option

from halfweight import InvalidArgument, _native, hub
from halfweight.base.native_options import fields_of, fill
from halfweight.base.progress import progress_bars
from halfweight.base.signals import unwinding_on_termination
from halfweight.cli.calibration import Calibration, CalibrationFlags, print_report
from halfweight.cli.display import print_json, say
from halfweight.cli.options import EngineFlags, Json, Model, Out
from halfweight.cli.quality_report import Measure, report_quality
from halfweight.quality.model_card import Card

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
    flags: CalibrationFlags,
    measure: Measure = True,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Write a copy of a model with its least useful weights zeroed."""
    amount = parse_sparsity(sparsity)
    if engine.values != "exact":
        say(
            f"prune writes exact values, so --values {engine.values} has no effect here: give it when you run the "
            "output, or use `halfweight quantize` on that"
        )
    folder = hub.model_folder(model, engine.revision)
    calibration = Calibration(
        folder,
        flags,
        device=engine.device,
        dtype=engine.dtype,
        tokenizer=engine.tokenizer,
        is_used=method != "magnitude",
    )
    options = fill(
        _native.PruneOptions(),
        method=method,
        tokenizer=calibration.tokenizer_folder,
        calibration=calibration.options.windows,
        **calibration.fields,
        **amount,
    )
    with progress_bars() as progress:
        report = _native.prune(folder, out, options, progress, calibration.writer(progress))
    # Report the finished output and write its card now, in case measuring is interrupted.
    calibration.say_notices(report)
    zeros, name = f"{report.zeros / report.weights:.1%}", report.method.name
    if not json:
        print_report(f"Pruned {report.matrices} matrices to {zeros} zeros by {name}", report, out)
    description = (
        f"{zeros} of the weights in this model's blocks are zero. They were chosen in one pass, without training, by "
        f"{_METHODS[name]}. The embedding and the head are unchanged."
    )
    target = f"{options.pattern.kept}:{options.pattern.group}" if options.pattern else options.sparsity
    card = Card(folder, "prune", description, {"Method": name, "Sparsity": target, **calibration.card_settings(report)})
    card.write(out)

    fields = fields_of(report)
    if measure:
        remedy = "use `halfweight distill`, which trains the model as it prunes and wins back much of the loss, or "
        remedy += "lower --sparsity" if options.pattern is None else "give --sparsity a share, such as 0.4"
        fields |= report_quality(
            out, folder, calibration.tokenizer, calibration.engine_options, card, remedy=remedy, json=json
        )
    if json:
        print_json(fields)


def parse_sparsity(value: str) -> dict[str, object]:
    """The field of the options that `--sparsity` sets."""
    if match := re.fullmatch(r"(\d{1,9}):(\d{1,9})", value.strip()):
        return {"pattern": fill(_native.Pattern(), kept=int(match[1]), group=int(match[2]))}
    try:
        return {"sparsity": float(value)}
    except ValueError:
        raise InvalidArgument(f"--sparsity is {value!r}: give a share such as 0.5, or a pattern such as 2:4") from None
