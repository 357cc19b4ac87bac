import contextlib
import dataclasses
import itertools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from halfweight import Error, InvalidArgument
from halfweight.base.progress import progress_bars
from halfweight.bench.server_process import own_server
from halfweight.bench.traffic import Lengths, chat_lengths
from halfweight.cli import charts
from halfweight.cli.bench import load_chart
from halfweight.cli.bench.common import figure, sizes
from halfweight.cli.display import print_json, print_table, say, say_all
from halfweight.cli.options import EngineFlags, Json, SourceFlags
from halfweight.engine.options import BatchingOptions

if TYPE_CHECKING:
    from halfweight.bench.load_generator import LoadReport

_MOST_RATE = 10_000
_MOST_TOKENS = 1 << 20
_REQUESTS_A_STREAM = 4
_SECONDS_OF_A_RATE = 30
_FIXED_LENGTH = 128


def serve(
    *,
    source: SourceFlags,
    url: Annotated[str | None, Option(help="Load this server, in place of starting one.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help="For the server at --url.")] = None,
    concurrency: Annotated[
        list[str] | None, Option(metavar="N,...", help="The numbers of streams to time.  [default: 1,16]")
    ] = None,
    rate: Annotated[
        list[str] | None, Option(metavar="R,...", help="Or the requests a second to time, arriving at random.")
    ] = None,
    requests: Annotated[
        int | None,
        Option(
            min=1,
            max=1_000_000,
            help=f"For each of them.  [default: {_REQUESTS_A_STREAM} a stream, or {_SECONDS_OF_A_RATE} s of a rate]",
        ),
    ] = None,
    lengths: Annotated[
        Literal["fixed", "chat"], Option(help="Those of chats vary, around 300 prompt and 230 new tokens.")
    ] = "fixed",
    prompt_tokens: Annotated[
        int | None,
        Option(min=1, max=_MOST_TOKENS, help=f"The fixed length of each prompt.  [default: {_FIXED_LENGTH}]"),
    ] = None,
    new_tokens: Annotated[
        int | None,
        Option(min=1, max=_MOST_TOKENS, help=f"The tokens to generate for each.  [default: {_FIXED_LENGTH}]"),
    ] = None,
    max_seconds: Annotated[float, Option(min=0.001, help="Send no more requests after this long.")] = 60,
    timeout: Annotated[float, Option(min=0.001, help="The seconds after which a request counts as failed.")] = 300,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw latency against throughput, as .png, .svg or .pdf.")
    ] = None,
    against: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Also draw the saved --json output of another run.")
    ] = None,
    batching: BatchingOptions,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time streamed completions over HTTP."""
    import asyncio

    from halfweight.bench.load_generator import MOST_STREAMS, Client, random_prompt
    from halfweight.server.process import allow_many_connections

    rates = _rates(rate)
    counts = sizes("--concurrency", concurrency) or ([] if rates else [1, 16])
    if not all(1 <= count <= MOST_STREAMS for count in counts):
        raise InvalidArgument(f"--concurrency is {counts}: give 1 to {MOST_STREAMS} streams")
    if rates and counts:
        raise InvalidArgument("give one of --concurrency and --rate")
    if (url is None) == (source.model is None and source.shape is None):
        raise InvalidArgument("give one of a MODEL, --shape and --url")
    if lengths == "chat" and (prompt_tokens or new_tokens):
        raise InvalidArgument(
            "--lengths chat chooses each request's lengths: leave out --prompt-tokens and --new-tokens"
        )
    if against and not plot:
        raise InvalidArgument("--against adds to a chart: give --plot too")
    if plot:
        charts.check(plot)
    curves = [(path.stem, load_chart.read_saved(path)) for path in against or []]
    fixed = Lengths(prompt_tokens or _FIXED_LENGTH, new_tokens or _FIXED_LENGTH)

    def first(count: int) -> list[Lengths]:
        return list(itertools.islice(chat_lengths(), count)) if lengths == "chat" else [fixed] * count

    async def measure(address: str, key: str | None) -> "tuple[str, list[LoadReport]]":
        async with Client(address, key, timeout) as client:
            if cause := (await client.complete(random_prompt(fixed.prompt), fixed.output)).error:
                raise Error(f"the request that warms the server up failed: {cause}")
            reports = []
            with progress_bars() as progress:
                for count in counts:
                    load = first(requests or _REQUESTS_A_STREAM * count)
                    reports.append(await client.keep_busy(count, load, max_seconds, progress))
                for each in rates:
                    load = first(requests or math.ceil(_SECONDS_OF_A_RATE * each))
                    reports.append(await client.offer(each, load, max_seconds, progress))
            return client.model, reports

    allow_many_connections()
    flags = vars(source) | vars(engine) | vars(batching)
    with own_server(flags, say) if url is None else contextlib.nullcontext((url, api_key)) as (address, key):
        model, reports = asyncio.run(measure(address, key))
    say_all(f"{r.failed} of {r.requests} requests failed, the first with: {r.first_error}" for r in reports if r.failed)
    request = "the lengths of a chat" if lengths == "chat" else f"{fixed.prompt} prompt + {fixed.output} new tokens"
    if json:
        tokens = (None, None) if lengths == "chat" else fixed
        print_json(
            {"model": model, "lengths": lengths, "prompt_tokens": tokens[0], "new_tokens": tokens[1], "runs": reports}
        )
    else:
        print(f"Each request: {request}. Times are in ms: p50 / p90 / p99.\n")
        _print(reports)
    if plot:
        measured = load_chart.Point.all_of([dataclasses.asdict(report) for report in reports])
        load_chart.draw(plot, f"{model}\nEach request: {request}", [(url or "halfweight", measured), *curves])


def _rates(values: list[str] | None) -> list[float]:
    if not values:
        return []
    joined = ",".join(values)
    with contextlib.suppress(ValueError):
        rates = [float(rate) for rate in joined.split(",")]
        if all(0 < rate <= _MOST_RATE for rate in rates):
            return rates
    raise InvalidArgument(f"--rate is {joined!r}: give numbers above 0 and up to {_MOST_RATE}, such as 0.5,10,40")


def _print(reports: "list[LoadReport]") -> None:
    rows = [
        [
            f"{report.concurrency or report.rate:g}",
            *map(str, (report.requests, report.failed)),
            figure(report.tokens_per_second),
            *(
                " / ".join(map(figure, (latency.p50, latency.p90, latency.p99))) if latency else "-"
                for latency in (report.first_token_ms, report.between_tokens_ms, report.request_ms)
            ),
        ]
        for report in reports
    ]
    load = "requests/s" if reports[0].rate else "streams"
    print_table([load, "requests", "failed", "tokens/s", "first token", "between tokens", "request"], rows)
