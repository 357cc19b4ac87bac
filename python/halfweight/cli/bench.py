"""`bench linear` and `bench decode`."""

import re
from typing import Annotated

from typer import Option

from halfweight import InvalidArgument, SyntheticModel, _native
from halfweight.cli.display import print_json, print_table, say_all, size_text
from halfweight.cli.options import EngineFlags, Json, SourceFlags
from halfweight.convert import fill
from halfweight.progress import progress_bars

Batches = Annotated[list[str] | None, Option(metavar="N,...", help="The batch sizes to time.  [default: 1,16]")]
_WORKLOAD = _native.DecodeWorkload()


def linear(*, source: SourceFlags, batch: Batches = None, engine: EngineFlags, json: Json = False) -> None:
    """Time the matrices of a block.

    --shape also takes the size of one matrix, outputs by inputs, such as 28672x7168.
    """
    batches, options, weights = _batch_sizes(batch), engine.native(), source.resolve()
    if isinstance(weights, SyntheticModel) and (size := re.fullmatch(r"(\d{1,20})[xX](\d{1,20})", weights.shape)):
        matrix = fill(_native.MatrixShape(), rows=int(size[1]), columns=int(size[2]), sparsity=weights.sparsity)
        reports = [_native.bench_matrix(matrix, batches, options)]
    else:
        with progress_bars() as progress:
            reports = _native.bench_block(weights, batches, options, progress)
    if json:
        print_json({"matrices": reports})
        return

    print(f"{_device(reports[0].device_name, reports[0].bytes_per_second)}\nBaseline: {reports[0].baseline}")
    for report in reports:
        print(
            f"\n{report.name}, {report.rows}x{report.columns}: {report.format}, "
            f"{report.bits_per_weight:.2f} bits a weight, residual {report.residual_share:.3%}"
        )
        rows = [
            [
                str(row.batch),
                f"{row.microseconds:,.1f}",
                f"{row.baseline_microseconds:,.1f}",
                f"{row.baseline_microseconds / row.microseconds:.2f}x",
                f"{row.floor_microseconds:,.1f}",
                f"{row.error:.1e}",
            ]
            for row in report.batches
        ]
        print_table(["batch", "ours (us)", "baseline (us)", "speed-up", "floor (us)", "error"], rows)


def decode(
    *,
    source: SourceFlags,
    batch: Batches = None,
    prompt_tokens: Annotated[int, Option(help="The length of each prompt.")] = _WORKLOAD.prompt_tokens,
    new_tokens: Annotated[int, Option(help="The tokens to generate for each.")] = _WORKLOAD.new_tokens,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time greedy decoding through the engine."""
    workload = fill(
        _native.DecodeWorkload(), batches=_batch_sizes(batch), prompt_tokens=prompt_tokens, new_tokens=new_tokens
    )
    options, weights = engine.native(), source.resolve()
    with progress_bars() as progress:
        report = _native.bench_decode(weights, workload, options, progress)
    say_all(report.engine.notices)
    if json:
        print_json(report)
        return

    info = report.engine
    print(f"{_device(info.device_name, report.bytes_per_second)}\nBaseline: {report.baseline}")
    print(f"Weights: {size_text(info.weight_bytes)}, {info.dtype.name}, loaded in {report.load_seconds:.1f} s")
    print(f"Each request: {prompt_tokens} prompt + {new_tokens} new tokens\n")
    rows = [
        [
            str(row.batch),
            f"{row.tokens_per_second:,.1f}",
            f"{row.baseline_tokens_per_second:,.1f}",
            f"{row.floor_tokens_per_second:,.1f}",
            f"{row.step_microseconds / 1e3:.3f}",
            f"{row.first_token_seconds * 1e3:,.1f}",
        ]
        for row in report.batches
    ]
    print_table(["batch", "tokens/s", "baseline", "at the floor", "step (ms)", "first token (ms)"], rows)


def _batch_sizes(values: list[str] | None) -> list[int]:
    sizes = ",".join(values or ["1,16"])
    if not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", sizes):
        raise InvalidArgument(f"--batch is {sizes!r}: give sizes with commas between them, such as 1,16,64")
    return [int(size) for size in sizes.split(",")]


def _device(name: str, bytes_per_second: float) -> str:
    return f"Device: {name}, reading {bytes_per_second / 1e9:,.0f} GB/s"
