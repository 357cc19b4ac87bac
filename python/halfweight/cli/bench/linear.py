import re
from typing import Annotated

from typer import Option

from halfweight import SyntheticModel, _native
from halfweight.base.native_options import fill
from halfweight.base.progress import progress_bars
from halfweight.cli.bench.common import Batches, batch_sizes, device_line, figure
from halfweight.cli.display import print_json, print_table
from halfweight.cli.options import EngineFlags, Json, SourceFlags

_PATHS = ["gemv", "flat", "expand"]


def linear(
    *,
    source: SourceFlags,
    batch: Batches = None,
    paths: Annotated[bool, Option("--paths", help="Also time each of the GPU's paths that can take a batch.")] = False,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time the matrices of a block.

    --shape also takes the size of one matrix, outputs by inputs, such as 28672x7168.
    """
    batches, options, weights = batch_sizes(batch), engine.native(), source.resolve()
    if isinstance(weights, SyntheticModel) and (size := re.fullmatch(r"(\d{1,20})[xX](\d{1,20})", weights.shape)):
        matrix = fill(
            _native.MatrixShape(), rows=int(size[1]), columns=int(size[2]), sparsity=weights.sparsity, mask=weights.mask
        )
        reports = [_native.bench_matrix(matrix, batches, options, paths)]
    else:
        with progress_bars() as progress:
            reports = _native.bench_block(weights, batches, options, progress, paths)
    if json:
        print_json({"matrices": reports})
        return

    print(f"{device_line(reports[0].device_name, reports[0].bytes_per_second)}\nBaseline: {reports[0].baseline}")
    header = ["batch", "ours (us)", "baseline (us)", "speed-up", "floor (us)", "error"]
    if paths:
        header += [*(f"{path} (us)" for path in _PATHS), "taken", "over the best"]
    for report in reports:
        print(
            f"\n{report.name}, {report.rows}x{report.columns}: {report.format}, "
            f"{report.bits_per_weight:.2f} bits a weight, outliers {report.residual_share:.3%}"
        )
        print_table(header, map(_cells, report.batches))


def _cells(row: _native.LinearBatch) -> list[str]:
    cells = [
        str(row.batch),
        figure(row.microseconds),
        figure(row.baseline_microseconds),
        f"{row.baseline_microseconds / row.microseconds:.2f}x",
        figure(row.floor_microseconds),
        f"{row.error:.1e}",
    ]
    if times := {each.path: each.microseconds for each in row.paths}:
        cells += [*(figure(times.get(path)) for path in _PATHS), row.path]
        cells.append(f"{times[row.path] / min(times.values()) - 1:.1%}")
    return cells
