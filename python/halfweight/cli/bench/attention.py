from typing import TYPE_CHECKING, Annotated

from typer import Option

from halfweight import _native
from halfweight.base.native_options import fields_of, fill
from halfweight.base.packages import require_packages
from halfweight.base.progress import progress_bars
from halfweight.cli.bench.common import device_line, figure, sizes
from halfweight.cli.display import print_json, print_table, say_all
from halfweight.cli.options import EngineFlags, Json, SourceFlags

if TYPE_CHECKING:
    from halfweight.bench.peer_attention import Timing


def attention(
    *,
    source: SourceFlags,
    heads: Annotated[int | None, Option(help="The query heads.  [default: the model's, or 32]")] = None,
    kv_heads: Annotated[int | None, Option(help="The KV heads.  [default: the model's, or 8]")] = None,
    head_dim: Annotated[int | None, Option(help="The size of a head.  [default: the model's, or 128]")] = None,
    batch: Annotated[list[str] | None, Option(metavar="N,...", help="The batch sizes to time.")] = None,
    context: Annotated[list[str] | None, Option(metavar="N,...", help="The lengths of context to time.")] = None,
    prefill: Annotated[bool, Option("--prefill", help="Time the whole context's causal attention.")] = False,
    peers: Annotated[bool, Option("--peers", help="Also time FlashAttention-2 and cuDNN, through PyTorch.")] = False,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time one layer's attention on the GPU.

    It needs no model. Without --batch and --context, it times a standard set of cases.
    """
    workload = fill(
        _native.AttentionWorkload(),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        batches=sizes("--batch", batch),
        contexts=sizes("--context", context),
        prefill=prefill,
    )
    if peers:
        require_packages("--peers", "torch")
    options, model = engine.native(), None if source == SourceFlags() else source.resolve()
    with progress_bars() as progress:
        report = _native.bench_attention(model, workload, options, progress)
    others: list[list[Timing]] = [[] for _ in report.cases]
    if peers:
        from halfweight.bench.peer_attention import time_kernels

        others = [time_kernels(case.size, report.dtype, prefill=prefill) for case in report.cases]
    say_all(dict.fromkeys(f"{peer.name} could not run: {peer.error}" for row in others for peer in row if peer.error))
    cases = list(zip(report.cases, others, strict=True))
    if json:
        print_json(fields_of(report) | {"cases": [fields_of(case) | {"peers": row} for case, row in cases]})
        return

    print(device_line(report.device_name, report.bytes_per_second))
    kind = "Causal prefill" if prefill else "Decode"
    print(f"{kind} attention, {report.dtype.name}, head size {report.cases[0].size.head_dim}\n")
    rows = [_cells(case, row, prefill=prefill) for case, row in cases]
    print_table(list(rows[0]), [list(row.values()) for row in rows])


def _cells(case: _native.AttentionTiming, others: "list[Timing]", *, prefill: bool) -> dict[str, str]:
    """The cells of one row of the table, keyed by column name."""
    size = case.size
    times = {"ours": case.microseconds, "synchronized": case.synchronized_microseconds}
    times |= {peer.name: peer.microseconds for peer in others}
    if prefill:
        del times["synchronized"]
    cells = {"heads": f"{size.heads}/{size.kv_heads}", "batch x context": f"{size.batch} x {size.context}"}
    cells |= {f"{name} (us)": figure(time) for name, time in times.items()}
    if not prefill:
        return cells | {"floor (us)": figure(case.floor_microseconds)}
    return cells | {f"{name} (TFLOP/s)": figure(time and case.operations / time / 1e6) for name, time in times.items()}
