"""A load generator for any server of OpenAI's completions API."""

import asyncio
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp

from halfweight.base.progress import Progress, no_progress
from halfweight.bench.traffic import Lengths, poisson_arrivals
from halfweight.errors import Error, first_line

MOST_STREAMS = 4096
_TOKEN_IDS = range(10, 256)  # Ids that every vocabulary has.


@dataclass
class Trace:
    """When one request was sent, and when each of its chunks came."""

    sent: float = field(default_factory=time.perf_counter)
    chunks: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None

    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.chunks)]


@dataclass
class Latency:
    """The mean and percentiles of some durations, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self | None:
        if not seconds:
            return None
        ordered = sorted(1e3 * value for value in seconds)
        ranks = (ordered[math.ceil(percent * len(ordered) / 100) - 1] for percent in (50, 90, 99, 100))
        return cls(statistics.fmean(ordered), *ranks)


@dataclass
class LoadReport:
    concurrency: int | None
    rate: float | None
    """Requests a second that were offered. A run has either this or a `concurrency`."""
    requests: int
    failed: int
    first_error: str | None
    seconds: float
    output_tokens: int
    tokens_per_second: float
    requests_per_second: float
    first_token_ms: Latency | None
    between_tokens_ms: Latency | None
    request_ms: Latency | None

    @classmethod
    def of(
        cls, traces: Sequence[Trace], seconds: float, *, concurrency: int | None = None, rate: float | None = None
    ) -> Self:
        good = [trace for trace in traces if trace.error is None]
        tokens = sum(trace.output_tokens for trace in good)
        return cls(
            concurrency=concurrency,
            rate=rate,
            requests=len(traces),
            failed=len(traces) - len(good),
            first_error=next((trace.error for trace in traces if trace.error), None),
            seconds=seconds,
            output_tokens=tokens,
            tokens_per_second=tokens / seconds,
            requests_per_second=len(good) / seconds,
            first_token_ms=Latency.of([trace.chunks[0] - trace.sent for trace in good]),
            between_tokens_ms=Latency.of([gap for trace in good for gap in trace.gaps()]),
            request_ms=Latency.of([trace.chunks[-1] - trace.sent for trace in good]),
        )


def random_prompt(length: int) -> list[int]:
    """Unseeded, so that a server's prefix cache never helps, even across runs."""
    return random.choices(_TOKEN_IDS, k=length)


class Client:
    def __init__(self, url: str, api_key: str | None, timeout_seconds: float) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
        )
        self.model = ""

    async def __aenter__(self) -> Self:
        try:
            async with self._session.get(f"{self._url}/models", allow_redirects=False) as response:
                await _check(response)
                self.model = (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, Error, LookupError, TimeoutError, TypeError, ValueError) as error:
            await self._session.close()
            raise Error(f"{self._url}/models names no model ({first_line(error)}): check the URL and the key") from None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def complete(
        self,
        prompt: Sequence[int],
        new_tokens: int,
        trace: Trace | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> Trace:
        """Streams one greedy completion of exactly that length. A `trace` that is given fills as it runs.

        `fields` are added to the request.
        """
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(fields or {}),
        }
        trace = trace or Trace()
        try:
            async with self._session.post(f"{self._url}/completions", json=body, allow_redirects=False) as response:
                await _check(response)
                partial = b""
                async for piece in response.content.iter_any():
                    *lines, partial = (partial + piece).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                            _note(json.loads(line[len(b"data:") :]), trace)
            if not trace.chunks or not trace.output_tokens:
                raise Error("the stream ended without its tokens or its usage")
        except (aiohttp.ClientError, Error, LookupError, TimeoutError, ValueError) as error:
            trace.error = first_line(error)
        return trace

    async def keep_busy(
        self,
        concurrency: int,
        requests: Sequence[Lengths],
        max_seconds: float = math.inf,
        progress: Progress = no_progress,
        fields: Mapping[str, Any] | None = None,
    ) -> LoadReport:
        """Keeps `concurrency` requests in flight, until all were sent or `max_seconds` have passed."""
        traces: list[Trace] = []
        unsent = iter(requests)
        start = time.perf_counter()

        async def user() -> None:
            while time.perf_counter() - start < max_seconds and (lengths := next(unsent, None)):
                traces.append(await self.complete(random_prompt(lengths.prompt), lengths.output, fields=fields))
                progress(f"{concurrency} streams", len(traces), len(requests))

        await asyncio.gather(*(user() for _ in range(concurrency)))
        return LoadReport.of(traces, time.perf_counter() - start, concurrency=concurrency)

    async def offer(
        self, rate: float, requests: Sequence[Lengths], max_seconds: float = math.inf, progress: Progress = no_progress
    ) -> LoadReport:
        """Sends requests as a Poisson process, however slowly they are answered, for at most `max_seconds`.

        A request's latency counts from when it was due, so a client that falls behind cannot flatter the server.
        """
        traces: list[Trace] = []
        streams = asyncio.Semaphore(MOST_STREAMS)
        start = time.perf_counter()

        async def send(lengths: Lengths, due: float) -> None:
            traces.append(await self.complete(random_prompt(lengths.prompt), lengths.output, Trace(sent=due)))
            streams.release()
            progress(f"{rate:g} requests/s", len(traces), len(requests))

        async with asyncio.TaskGroup() as tasks:
            for lengths, arrival in zip(requests, poisson_arrivals(rate), strict=False):
                if max(arrival, time.perf_counter() - start) > max_seconds:
                    break
                await asyncio.sleep(start + arrival - time.perf_counter())
                await streams.acquire()
                tasks.create_task(send(lengths, start + arrival))
        return LoadReport.of(traces, time.perf_counter() - start, rate=rate)


def _note(chunk: dict[str, Any], trace: Trace) -> None:
    if "error" in chunk:
        raise Error(f"the stream failed: {chunk['error']!r:.300}")
    if chunk["choices"]:
        trace.chunks.append(time.perf_counter())
    if usage := chunk.get("usage"):
        trace.output_tokens = usage["completion_tokens"]
        trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise Error(f"status {response.status}, {(await response.content.read(300)).decode(errors='replace')!r}")
