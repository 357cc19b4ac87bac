from pathlib import Path
from typing import Annotated

from typer import Option

from halfweight import _native, hub
from halfweight.base.native_options import fill
from halfweight.base.progress import progress_bars
from halfweight.base.signals import unwinding_on_termination
from halfweight.base.units import size_text
from halfweight.cli.display import print_json, say_all
from halfweight.cli.options import Json, Model, Out, Revision


@unwinding_on_termination()
def pack(
    model: Model,
    out: Out,
    *,
    drop_negative_zeros: Annotated[
        bool, Option("--drop-negative-zeros", help="Pack -0.0 as 0.0, which takes no room but loses its sign.")
    ] = False,
    revision: Revision = None,
    json: Json = False,
) -> None:
    """Write a copy of a pruned model that does not store its zeros."""
    folder = hub.model_folder(model, revision)
    options = fill(_native.PackOptions(), drop_negative_zeros=drop_negative_zeros)
    with progress_bars() as progress:
        report = _native.pack(folder, out, options, progress)
    share = report.packed_bytes / report.dense_bytes
    _print(report, f"Packed {report.matrices} matrices to {share:.1%} of their size", folder, out, json=json)


@unwinding_on_termination()
def unpack(model: Model, out: Out, *, revision: Revision = None, json: Json = False) -> None:
    """Write a copy of a packed, masked or quantized model with plain tensors."""
    folder = hub.model_folder(hub.checkpoint_folder(model, revision))  # It takes any architecture.
    with progress_bars() as progress:
        report = _native.unpack(folder, out, progress)
    _print(report, f"Unpacked {report.matrices} matrices", folder, out, json=json)


def _print(report: _native.PackReport, summary: str, source: Path, out: Path, *, json: bool) -> None:
    say_all([*report.notices, *hub.license_notices(source)])
    if json:
        print_json(report)
        return
    print(f"{summary} in {report.seconds:.1f} s")
    print(f"Wrote {size_text(report.bytes)} to {out}")
