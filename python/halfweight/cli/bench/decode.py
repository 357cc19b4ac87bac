from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from halfweight import InvalidArgument, _native, cuda_available
from halfweight.base.native_options import fields_of, fill
from halfweight.base.packages import require_packages
from halfweight.base.progress import progress_bars
from halfweight.base.units import size_text
from halfweight.cli import charts
from halfweight.cli.bench import chart
from halfweight.cli.bench.common import (
    TECHNIQUES,
    Batches,
    Profile,
    Without,
    batch_sizes,
    device_line,
    figure,
    names,
    techniques_without,
)
from halfweight.cli.bench.phases import print_phases
from halfweight.cli.display import print_json, print_table, say_all
from halfweight.cli.options import EngineFlags, Json, SourceFlags

if TYPE_CHECKING:
    from halfweight.bench.peer_decode import Timing

_WORKLOAD = _native.DecodeWorkload()
_PEERS = ["transformers-eager", "transformers-compiled"]


def decode(
    *,
    source: SourceFlags,
    batch: Batches = None,
    prompt_tokens: Annotated[int, Option(help="The length of each prompt.")] = _WORKLOAD.prompt_tokens,
    new_tokens: Annotated[int, Option(help="The tokens to generate for each.")] = _WORKLOAD.new_tokens,
    top_p: Annotated[float | None, Option(help="Also time sampling with this top-p, at temperature 1.")] = None,
    logprobs: Annotated[int | None, Option(help="Also time with this many log-probabilities a token.")] = None,
    profile: Profile = False,
    without: Without = None,
    against: Annotated[list[str] | None, Option(metavar="NAME,...", help=f"Also time: {', '.join(_PEERS)}.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the results as .png, .svg or .pdf.")] = None,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time greedy decoding through the engine."""
    workload = fill(
        _native.DecodeWorkload(), batches=batch_sizes(batch), prompt_tokens=prompt_tokens, new_tokens=new_tokens
    )
    fill(workload, top_p=top_p, logprobs=logprobs, profile=profile)
    options = engine.native()
    without, against = names("--without", without, TECHNIQUES), names("--against", against, _PEERS)
    if against:
        require_packages("--against", "torch", "transformers")
    if "transformers-compiled" in against and (engine.device == "cpu" or not cuda_available()):
        raise InvalidArgument("transformers-compiled needs a GPU: on the CPU, use --against transformers-eager")
    if plot:
        charts.check(plot)

    techniques = techniques_without(without)
    weights = source.resolve()
    others: list[Timing] = []
    with progress_bars() as progress:
        report = _native.bench_decode(weights, workload, options, progress, techniques)
        if against:
            from halfweight.bench.peer_decode import time_transformers

            others = time_transformers(against, weights, workload, report.engine, progress)
    say_all(report.engine.notices)
    say_all(f"{peer.name} could not run a batch of {peer.batch}: {peer.error}" for peer in others if peer.error)

    request = f"{prompt_tokens} prompt + {new_tokens} new tokens" + "".join(f", without {name}" for name in without)
    if json:
        print_json(fields_of(report) | {"without": without, "peers": others})
    else:
        _print_ours(report, request)
        _print_sampled(report, {"top-p": top_p, "logprobs": logprobs})
        _print_peers(report, others)
        if profile:
            for row in report.batches:
                print_phases(f"at batch {row.batch}", row.phases)
    if plot:
        model = (
            weights.shape + f" at {weights.sparsity:.0%} sparsity" if not isinstance(weights, Path) else source.model
        )
        title = f"{model}, {report.engine.dtype.name}\n{report.engine.device_name}; {request}"
        chart.draw(plot, title, report, others)


def _print_ours(report: _native.DecodeReport, request: str) -> None:
    info, stats = report.engine, report.stats
    print(f"{device_line(info.device_name, report.bytes_per_second)}\nBaseline: {report.baseline}")
    print(f"Weights: {size_text(info.weight_bytes)}, {info.dtype.name}, loaded in {report.load_seconds:.1f} s")
    if report.peak_gpu_bytes is not None:
        print(
            f"Peak GPU memory: {size_text(report.peak_gpu_bytes)}, with a KV cache of {info.kv_cache_tokens:,} tokens"
        )
    if stats.attention_heads:
        share = stats.softmax_fallbacks / stats.attention_heads
        print(f"Softmax fallbacks: {stats.softmax_fallbacks:,} of {stats.attention_heads:,} heads ({share:.3%})")
    print(f"Each request: {request}\n")
    rows = [
        [
            str(row.batch),
            figure(row.tokens_per_second),
            figure(row.baseline_tokens_per_second),
            figure(row.floor_tokens_per_second),
            f"{row.step_microseconds / 1e3:.3f}",
            figure(row.first_token_seconds * 1e3),
        ]
        for row in report.batches
    ]
    print_table(["batch", "tokens/s", "baseline", "at the floor", "step (ms)", "first token (ms)"], rows)


def _print_sampled(report: _native.DecodeReport, settings: dict[str, float | None]) -> None:
    name = ", ".join(f"{key} {value}" for key, value in settings.items() if value is not None)
    rows = [
        [
            name,
            str(row.batch),
            figure(1e6 * row.batch / step),
            f"{step / 1e3:.3f}",
            f"{step / row.step_microseconds - 1:+.1%}",
        ]
        for row in report.batches
        if (step := row.sampled_step_microseconds) is not None
    ]
    if rows:
        print()
        print_table(["with", "batch", "tokens/s", "step (ms)", "over greedy"], rows)


def _print_peers(report: _native.DecodeReport, others: "list[Timing]") -> None:
    ours = {row.batch: row.tokens_per_second for row in report.batches}
    rows = [
        [
            peer.name,
            str(peer.batch),
            figure(peer.tokens_per_second),
            f"{ours[peer.batch] / peer.tokens_per_second:.2f}x",
            figure(peer.first_token_seconds * 1e3),
        ]
        for peer in others
        if peer.tokens_per_second and peer.first_token_seconds
    ]
    if rows:
        print()
        print_table(["against", "batch", "tokens/s", "our speed-up", "first token (ms)"], rows)
