"""Measures what serving costs, and prints one JSON object. The defaults are for an H100.

  throughput   tokens a second over HTTP, against `LLM.generate` with the same requests, at one stream and at many
  prefix       the time to the first token of a prompt, with and without its prefix in the cache
  long-prompt  the longest wait between the tokens of running streams while a long prompt is admitted
  structured   tokens a second of many streams that follow a JSON schema, against the same streams without it

Usage: python benchmarks/serving.py [--shape llama-3.1-8b | --model FOLDER | --url URL] [--parts PART...]
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

from halfweight import LLM, SamplingParams, SyntheticModel
from halfweight.bench.load_generator import Client, LoadReport, Trace, random_prompt
from halfweight.bench.server_process import own_server
from halfweight.bench.synthetic_text import with_tokenizer
from halfweight.bench.traffic import Lengths
from halfweight.cli.display import say

WARM_UP_TOKENS = 8
BYSTANDERS = 8
SUFFIX_TOKENS = 16
TIMEOUT_SECONDS = 120
PARTS = ("throughput", "prefix", "long-prompt", "structured")
FIELDS = {
    "id": {"type": "integer", "minimum": 0, "maximum": 999},
    "kind": {"enum": ["person", "place", "event"]},
    "checked": {"type": "boolean"},
    "text": {"type": "string"},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def in_process(options: argparse.Namespace) -> dict[int, float]:
    """Tokens a second, by the number of streams. As over HTTP, they are detokenized, and the prompts' time counts."""
    source = options.model or SyntheticModel(options.shape, options.sparsity)
    with with_tokenizer(source, {"device": options.device}) as engine_options:
        llm = LLM(source, **engine_options)

    def rate(streams: int, new_tokens: int) -> float:
        prompts = [{"prompt_token_ids": random_prompt(options.prompt_tokens)} for _ in range(streams)]
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True))
        return streams * new_tokens / (time.perf_counter() - start)

    rates = {}
    for streams in (1, options.streams):
        rate(streams, WARM_UP_TOKENS)
        rates[streams] = statistics.median(rate(streams, options.new_tokens) for _ in range(options.repeats))
    return rates


async def busy_streams(
    client: Client, options: argparse.Namespace, streams: int, fields: dict[str, Any] | None = None
) -> LoadReport:
    """The median run of that many requests at once, after a warm-up."""
    reports: list[LoadReport] = []
    for new_tokens in (WARM_UP_TOKENS, *[options.new_tokens] * options.repeats):
        report = await client.keep_busy(streams, [Lengths(options.prompt_tokens, new_tokens)] * streams, fields=fields)
        if report.failed:
            raise RuntimeError(report.first_error)
        reports.append(report)
    timed = sorted(reports[1:], key=lambda report: report.tokens_per_second)
    return timed[len(timed) // 2]


async def structured(client: Client, options: argparse.Namespace) -> dict[str, Any]:
    schema = {"type": "array", "items": RECORD, "minItems": options.new_tokens}  # So that no output ends early.
    response_format = {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}
    free = await busy_streams(client, options, options.streams)
    bound = await busy_streams(client, options, options.streams, {"response_format": response_format})
    return {
        "cost": 1 - bound.tokens_per_second / free.tokens_per_second,
        "free": free,
        "structured": bound,
    }


async def throughput(client: Client, options: argparse.Namespace, streams: int, baseline: float) -> dict[str, Any]:
    middle = await busy_streams(client, options, streams)
    return {
        "streams": streams,
        "in_process_tokens_per_second": baseline,
        "http_tokens_per_second": middle.tokens_per_second,
        "http_share": middle.tokens_per_second / baseline,
        "first_token_ms": middle.first_token_ms,
        "between_tokens_ms": middle.between_tokens_ms,
    }


async def first_token(client: Client, prompt: list[int]) -> Trace:
    trace = await client.complete(prompt, 1)
    if trace.error:
        raise RuntimeError(trace.error)
    return trace


def milliseconds(trace: Trace) -> float:
    return 1e3 * (trace.chunks[0] - trace.sent)


async def long_prompt(client: Client, options: argparse.Namespace, tokens: int) -> dict[str, Any]:
    """Measures the gaps between other streams' tokens, from sending a long prompt until its first token."""
    traces = [Trace() for _ in range(BYSTANDERS)]
    streams = [
        asyncio.create_task(client.complete(random_prompt(options.prompt_tokens), tokens, trace)) for trace in traces
    ]

    async def until_all_pass(moment: float) -> None:
        for stream, trace in zip(streams, traces, strict=True):
            while not stream.done() and not (trace.chunks and trace.chunks[-1] > moment):
                await asyncio.sleep(0.001)

    await until_all_pass(0)
    long = await first_token(client, random_prompt(tokens))
    await until_all_pass(long.chunks[0])
    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)
    if cause := next((trace.error for trace in traces if trace.error), None):
        raise RuntimeError(cause)
    pairs = (pair for trace in traces for pair in itertools.pairwise(trace.chunks))
    waits = [1e3 * (end - start) for start, end in pairs if end > long.sent and start < long.chunks[0]]
    return {
        "tokens": tokens,
        "other_streams": BYSTANDERS,
        "first_token_ms": milliseconds(long),
        "median_wait_ms": statistics.median(waits),
        "longest_wait_ms": max(waits),
    }


async def cached_prefix(client: Client, options: argparse.Namespace) -> dict[str, Any]:
    cold, warm = [], []
    for _ in range(options.repeats):
        prefix = random_prompt(options.prefix_tokens)
        cold.append(await first_token(client, prefix + random_prompt(SUFFIX_TOKENS)))
        warm.append(await first_token(client, prefix + random_prompt(SUFFIX_TOKENS)))
    cold_ms, warm_ms = (statistics.median(map(milliseconds, traces)) for traces in (cold, warm))
    cached_tokens = min(trace.cached_tokens for trace in warm)
    return {"cached_tokens": cached_tokens, "cold_ms": cold_ms, "cached_ms": warm_ms, "speed_up": cold_ms / warm_ms}


async def over_http(
    url: str, key: str | None, options: argparse.Namespace, baselines: dict[int, float]
) -> dict[str, Any]:
    report: dict[str, Any] = {}
    async with Client(url, key, TIMEOUT_SECONDS) as client:
        if "throughput" in options.parts:
            report["throughput"] = [await throughput(client, options, *baseline) for baseline in baselines.items()]
        if "prefix" in options.parts:
            report["prefix"] = await cached_prefix(client, options)
        if "long-prompt" in options.parts:
            report["long_prompts"] = [await long_prompt(client, options, tokens) for tokens in options.long_tokens]
        if "structured" in options.parts:
            report["structured"] = await structured(client, options)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-mixed-tokens", type=int)
    parser.add_argument("--url", help="time this server, in place of starting one")
    parser.add_argument("--api-key")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--long-tokens", type=int, nargs="+", default=[16000])
    sizes = {"streams": 64, "prompt-tokens": 128, "new-tokens": 384, "prefix-tokens": 4000, "repeats": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.url and "throughput" in options.parts:
        parser.error("the part throughput loads the model itself: with --url, name the other --parts")

    baselines = in_process(options) if "throughput" in options.parts else {}
    gc.collect()  # The server needs the device's memory.
    source = {"model": options.model} if options.model else {"shape": options.shape, "sparsity": options.sparsity}
    flags = source | {"device": options.device, "max_mixed_tokens": options.max_mixed_tokens}
    server = contextlib.nullcontext((options.url, options.api_key)) if options.url else own_server(flags, say)
    with server as (url, key):
        print(json.dumps(asyncio.run(over_http(url, key, options, baselines)), indent=2, default=vars))


if __name__ == "__main__":
    main()
