from typing import Annotated, Literal

from typer import Option

from halfweight import _native, hub
from halfweight.base.native_options import fields_of, fill
from halfweight.base.progress import progress_bars
from halfweight.base.signals import unwinding_on_termination
from halfweight.cli.calibration import Calibration, CalibrationFlags, print_report
from halfweight.cli.display import print_json
from halfweight.cli.options import Json, Model, Out, Revision
from halfweight.cli.quality_report import Measure, report_quality
from halfweight.engine.options import Device, OtherTokenizer
from halfweight.quality.model_card import Card

GroupSize = Annotated[
    int | None,
    Option(
        min=1,
        metavar="128|64|32",
        help="How many int4 weights share a scale.  [default: the largest that divides the model's widths]",
    ),
]


@unwinding_on_termination()
def quantize(
    model: Model,
    out: Out,
    *,
    values: Annotated[
        Literal["int4", "fp8"], Option(help="int4 is a quarter of the size; fp8 is half, and loses less.")
    ],
    group_size: GroupSize = None,
    flags: CalibrationFlags,
    measure: Measure = True,
    device: Device = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16"],
        Option(help="The type that calibration runs in. auto: the checkpoint's."),
    ] = "auto",
    tokenizer: OtherTokenizer = None,
    revision: Revision = None,
    json: Json = False,
) -> None:
    """Write a copy of a model with its weights rounded to 4 or 8 bits, by GPTQ."""
    folder = hub.model_folder(model, revision)
    calibration = Calibration(folder, flags, device=device, dtype=dtype, tokenizer=tokenizer)
    options = fill(
        _native.QuantizeOptions(),
        values=values,
        group_size=group_size,
        calibration=calibration.options,
        tokenizer=calibration.tokenizer_folder,
    )
    with progress_bars() as progress:
        report = _native.quantize(folder, out, options, progress, calibration.writer(progress))
    # Report the finished output and write its card now, in case measuring is interrupted.
    calibration.say_notices(report)
    kind = values_text(report.group_size)
    if not json:
        print_report(f"Quantized {report.matrices} matrices to {kind}", report, out)
    method = (
        f"The weights in this model's blocks are {kind}. They were rounded in one pass, without training, by GPTQ "
        "(Frantar et al., arXiv 2210.17323). The embedding and the head are unchanged."
    )
    settings = {"Method": "GPTQ", "Values": kind, **calibration.card_settings(report)}
    card = Card(folder, "quantize", method, settings, changes=("quantized",))
    card.write(out)

    fields = fields_of(report)
    if measure:
        remedy = "give --calibration FILE, with text like that which the model will see"
        if values == "int4":
            remedy = "use `halfweight distill --values int4`, which trains the quantized model, or give --values fp8"
        fields |= report_quality(
            out, folder, calibration.tokenizer, calibration.engine_options, card, remedy=remedy, json=json
        )
    if json:
        print_json(fields)


def values_text(group_size: int) -> str:
    """Names the values of a quantized model. Only int4 has groups."""
    return f"int4 in groups of {group_size}" if group_size else "FP8 with a scale for each row"
