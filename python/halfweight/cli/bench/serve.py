import contextlib
from typing import TYPE_CHECKING, Annotated

from typer import Option

from halfweight import Error, InvalidArgument
from halfweight.base.progress import progress_bars
from halfweight.bench.server_process import own_server
from halfweight.cli.bench.common import figure, sizes
from halfweight.cli.display import print_json, print_table, say, say_all
from halfweight.cli.options import EngineFlags, Json, SourceFlags
from halfweight.engine.options import BatchingOptions

if TYPE_CHECKING:
    from halfweight.bench.load_generator import LoadReport

_MOST_STREAMS = 4096
_MOST_TOKENS = 1 << 20
_REQUESTS_A_STREAM = 4


def serve(
    *,
    source: SourceFlags,
    url: Annotated[str | None, Option(help="Load this server, in place of starting one.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help="For the server at --url.")] = None,
    concurrency: Annotated[
        list[str] | None, Option(metavar="N,...", help="The numbers of streams to time.  [default: 1,16]")
    ] = None,
    requests: Annotated[
        int | None, Option(min=1, max=1_000_000, help=f"For each of them.  [default: {_REQUESTS_A_STREAM} a stream]")
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, max=_MOST_TOKENS, help="The length of each prompt.")] = 128,
    new_tokens: Annotated[int, Option(min=1, max=_MOST_TOKENS, help="The tokens to generate for each.")] = 128,
    max_seconds: Annotated[float, Option(min=0.001, help="Send no more requests after this long.")] = 60,
    timeout: Annotated[float, Option(min=0.001, help="The seconds after which a request counts as failed.")] = 300,
    batching: BatchingOptions,
    engine: EngineFlags,
    json: Json = False,
) -> None:
    """Time streamed completions over HTTP."""
    import asyncio

    from halfweight.bench.load_generator import Client, random_prompt
    from halfweight.server.process import allow_many_connections

    counts = sizes("--concurrency", concurrency) or [1, 16]
    if not all(1 <= count <= _MOST_STREAMS for count in counts):
        raise InvalidArgument(f"--concurrency is {counts}: give 1 to {_MOST_STREAMS} streams")
    if (url is None) == (source.model is None and source.shape is None):
        raise InvalidArgument("give one of a MODEL, --shape and --url")

    async def measure(address: str, key: str | None) -> "tuple[str, list[LoadReport]]":
        async with Client(address, key, timeout) as client:
            if cause := (await client.complete(random_prompt(prompt_tokens), new_tokens)).error:
                raise Error(f"the request that warms the server up failed: {cause}")
            reports = []
            with progress_bars() as progress:
                for count in counts:
                    report = await client.measure(
                        concurrency=count,
                        requests=requests or _REQUESTS_A_STREAM * count,
                        prompt_tokens=prompt_tokens,
                        new_tokens=new_tokens,
                        max_seconds=max_seconds,
                        progress=progress,
                    )
                    reports.append(report)
            return client.model, reports

    allow_many_connections()
    flags = vars(source) | vars(engine) | vars(batching)
    with own_server(flags, say) if url is None else contextlib.nullcontext((url, api_key)) as (address, key):
        model, reports = asyncio.run(measure(address, key))
    say_all(f"{r.failed} of {r.requests} requests failed, the first with: {r.first_error}" for r in reports if r.failed)
    if json:
        print_json({"model": model, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "runs": reports})
    else:
        print(f"Each request: {prompt_tokens} prompt + {new_tokens} new tokens. Times are in ms: p50 / p90 / p99.\n")
        _print(reports)


def _print(reports: "list[LoadReport]") -> None:
    rows = [
        [
            *map(str, (report.concurrency, report.requests, report.failed)),
            figure(report.tokens_per_second),
            *(
                " / ".join(map(figure, (latency.p50, latency.p90, latency.p99))) if latency else "-"
                for latency in (report.first_token_ms, report.between_tokens_ms, report.request_ms)
            ),
        ]
        for report in reports
    ]
    print_table(["streams", "requests", "failed", "tokens/s", "first token", "between tokens", "request"], rows)
