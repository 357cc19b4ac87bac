"""Follows submissions through an engine. `LLM` and `AsyncLLM` differ only in who steps it and how readers wait."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from halfweight import _native
from halfweight.completion import Completion
from halfweight.errors import GenerationError, about_prompt
from halfweight.outputs import Delta, RequestOutput
from halfweight.sampling_params import SamplingParams
from halfweight.tokenizer import Tokenizer

Offload = Callable[[Callable[[], None], Callable[[Exception], None]], None]
"""Runs the first function, at once or on another thread. The second gets its exception, on the caller's thread."""


class Masks(Protocol):
    """The tokens that one completion may draw next, as a bit for each."""

    first_mask: bytes

    def copy(self) -> "Masks": ...
    def mask_after(self, token_id: int, /) -> bytes: ...


class Generation:
    """One submission: its prompts, their results so far, and the deltas that its reader has yet to take."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.requests: list[_native.Request] = []
        self.completions: list[tuple[Completion, Masks | None]] = []
        self.results: list[RequestOutput] = []
        self.deltas: collections.deque[Delta] = collections.deque()
        self.on_news: Callable[[], None] = lambda: None
        self.request_ids = range(0)
        self.unfinished = 0
        self._failure: str | None = None
        # By prompt: deltas that came before the first completion had the prompt's log-probabilities.
        self._early: dict[int, list[Delta]] = {}

    def include(
        self, result: RequestOutput, params: SamplingParams, request: _native.Request, constraint: Masks | None
    ) -> None:
        number = len(self.results)
        if params.prompt_logprobs is not None:
            result.prompt_logprobs = [None]
            self._early[number] = []
        self.results.append(result)
        self.requests.append(request)
        for _ in range(params.n):
            completion = Completion(result, number, params, self._tokenizer)
            self.completions.append((completion, constraint and constraint.copy()))
        self.unfinished += params.n

    def emit(self, delta: Delta) -> None:
        if delta.finish_reason is not None:
            self.unfinished -= 1
            if delta.error is not None and self._failure is None:
                self._failure = about_prompt(delta.prompt_index, len(self.results), delta.error)
        if delta.prompt_index not in self._early:
            self.deltas.append(delta)
        elif delta.index == 0:
            self.deltas += (delta, *self._early.pop(delta.prompt_index))
        else:
            self._early[delta.prompt_index].append(delta)
        self.on_news()

    def checked_results(self) -> list[RequestOutput]:
        if self._failure is not None:
            raise GenerationError(self._failure, self.results)
        return self.results


class _Route(NamedTuple):
    generation: Generation
    completion: Completion
    constraint: Masks | None


class Router:
    """Hands an engine's outputs to the submissions that they belong to, and their masks to the engine."""

    def __init__(self, engine: _native.Engine | _native.EngineLoop, offload: Offload) -> None:
        self._engine = engine
        self._offload = offload
        self._routes: dict[int, _Route] = {}

    def start(self, generation: Generation) -> None:
        first = self._engine.add(generation.requests)
        generation.request_ids = range(first, first + len(generation.completions))
        for request, (completion, constraint) in enumerate(generation.completions, first):
            self._routes[request] = _Route(generation, completion, constraint)
            if constraint is not None:
                self._engine.allow(request, constraint.first_mask)

    def cancel(self, generation: Generation) -> None:
        for request in generation.request_ids:
            self._engine.abort(request)
            if route := self._routes.pop(request, None):
                route.completion.finish("abort")
        generation.unfinished = 0
        generation.on_news()

    def deliver(self, outputs: Iterable[_native.Output]) -> None:
        for output in outputs:
            request = output.request
            if (route := self._routes.get(request)) is None:
                continue
            try:
                delta = route.completion.update(output)
            except Exception as error:  # It must not cost the other requests their outputs.
                self._fail(request, error)
                continue
            if delta is None:
                continue
            if delta.finish_reason is not None:
                self._end(request)
            route.generation.emit(delta)
            if route.constraint is not None and delta.finish_reason is None:
                work = functools.partial(self._allow_next, request, route.constraint, delta.token_ids[0])
                self._offload(work, functools.partial(self._fail, request))

    def fail_all(self, cause: object) -> None:
        for request in list(self._routes):
            self._fail(request, cause)

    def _allow_next(self, request: int, constraint: Masks, token: int) -> None:
        self._engine.allow(request, constraint.mask_after(token))

    def _fail(self, request: int, cause: object) -> None:
        if route := self._end(request):
            route.generation.emit(route.completion.fail(str(cause)))

    def _end(self, request: int) -> _Route | None:
        self._engine.abort(request)  # The engine does not know of stop strings or grammars.
        return self._routes.pop(request, None)
