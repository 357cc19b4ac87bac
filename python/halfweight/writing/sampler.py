"""Runs many documents' requests at once, on the engine or on anything else that can continue a prompt."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from halfweight import _native
from halfweight.base.native_options import fill
from halfweight.base.progress import Progress
from halfweight.errors import Error
from halfweight.tokenizer import Tokenizer, end_token_ids
from halfweight.writing.documents import Document


@dataclass(frozen=True)
class Request:
    """Asks for a continuation of `prompt`, which ends at the model's end of text or after `max_tokens`."""

    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int
    min_tokens: int = 0


Script = Generator[Request, list[int], Document]
"""Writes one document: it yields requests, is sent each one's continuation, and returns the document."""


class Sampler(Protocol):
    width: int
    """The number of concurrent requests that keeps the device busy."""
    context: int
    """The longest prompt plus continuation."""
    end_token_ids: frozenset[int]

    def submit(self, requests: Sequence[Request]) -> Sequence[int]:
        """Queues the requests, and returns an id for each."""

    def advance(self) -> Iterable[tuple[int, list[int]]]:
        """Does some work, and gives the id and the continuation of each request that it finished."""


class EngineSampler:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        options: Mapping[str, Any],
        *,
        width: int,
        context: int,
        progress: Progress,
    ) -> None:
        """`options` are fields of `EngineOptions`. The model's own context may make `context` shorter."""
        context = min(context, _native.context_length(folder))
        settings = fill(_native.EngineOptions(), **{**options, "max_num_seqs": width, "max_model_len": context})
        self._engine = _native.Engine(folder, settings, tokenizer.token_count, progress)
        self._written: dict[int, list[int]] = {}
        info = self._engine.info
        # Allow 512 tokens of cache for each document, as most are shorter at any moment. More would be preempted.
        self.width = max(1, min(width, info.kv_cache_tokens // min(context, 512)))
        self.context = info.max_model_len
        self.end_token_ids = frozenset(end_token_ids(tokenizer, info))

    def submit(self, requests: Sequence[Request]) -> Sequence[int]:
        first = self._engine.add([self._native_request(request) for request in requests])
        ids = range(first, first + len(requests))
        self._written.update((request_id, []) for request_id in ids)
        return ids

    def advance(self) -> Iterator[tuple[int, list[int]]]:
        written, unfinished = self._written, _native.FinishReason.none
        for output in self._engine.step():
            written[output.request] += output.tokens
            if output.finish_reason is not unfinished:
                if output.error:
                    raise Error(f"the model cannot write text: {output.error}")
                yield output.request, written.pop(output.request)

    def _native_request(self, request: Request) -> _native.Request:
        params = _native.SamplingParams()
        params.max_tokens, params.min_tokens = request.max_tokens, request.min_tokens
        params.temperature, params.seed = request.temperature, request.seed
        params.stop_token_ids = sorted(self.end_token_ids)
        return _native.Request(request.prompt, params, 1)


def run_scripts(sampler: Sampler, scripts: Iterable[Script]) -> Iterator[tuple[int, Document]]:
    """Keeps the sampler full, and gives each script's number and document as it is finished."""
    waiting = enumerate(scripts)
    running: dict[int, tuple[int, Script]] = {}
    ready: list[tuple[int, Script, Request]] = []
    while True:
        for number, script in itertools.islice(waiting, sampler.width - len(running) - len(ready)):
            ready.append((number, script, next(script)))
        if ready:
            ids = sampler.submit([request for _, _, request in ready])
            running.update(zip(ids, (entry[:2] for entry in ready), strict=True))
            ready.clear()
        if not running:
            return
        for request_id, continuation in sampler.advance():
            number, script = running.pop(request_id)
            try:
                ready.append((number, script, script.send(continuation)))
            except StopIteration as end:
                yield number, end.value
