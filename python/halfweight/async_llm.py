"""Generation for asyncio programs. The engine steps on a thread of its own, so Python never delays the device."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from halfweight import _native
from halfweight.base_llm import BaseLLM, Prompt
from halfweight.errors import EngineDeadError, InvalidArgument
from halfweight.generation import Generation, Router
from halfweight.outputs import Delta, RequestOutput
from halfweight.sampling_params import SamplingParams

_MASK_THREADS = 4


class AsyncStream:
    """The `Delta`s of one submission, as they arrive. Each completion's last has a `finish_reason`.

    What is unfinished is cancelled, queued or running, when the `async with` block ends, when the task that awaits the
    stream is cancelled, when the stream is dropped, or on `cancel()`.
    """

    def __init__(self, router: Router, generation: Generation) -> None:
        self._router = router
        self._generation = generation
        self._news = asyncio.Event()
        generation.on_news = self._news.set

    @property
    def results(self) -> list[RequestOutput]:
        """One for each prompt. `prompt_token_ids` is there at once; the rest fills in, at or ahead of the deltas."""
        return self._generation.results

    async def collect(self) -> list[RequestOutput]:
        """Waits for the whole results. Raises `GenerationError` if a completion failed."""
        async for _ in self:
            pass
        return self._generation.checked_results()

    def cancel(self) -> None:
        """Frees the engine of what is unfinished, and ends the iteration. It may be called again."""
        if self._generation.unfinished:
            self._router.cancel(self._generation)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        generation = self._generation
        while not generation.deltas:
            if not generation.unfinished:
                raise StopAsyncIteration
            self._news.clear()
            try:
                await self._news.wait()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return generation.deltas.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()


class AsyncLLM(BaseLLM[_native.EngineLoop]):
    """A model that serves any number of tasks of one event loop at once. It takes `LLM`'s options, and loads at once.

    Close it with `shutdown`, or use it in a `with` block.
    """

    _engine_type = _native.EngineLoop

    def _set_up(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._mask_workers = ThreadPoolExecutor(_MASK_THREADS, thread_name_prefix="halfweight-masks")
        self._router = Router(self._engine, functools.partial(_offload, self._mask_workers))
        weakref.finalize(self, self._engine.close)  # Also at exit, before the device's runtime is unloaded.

    async def submit(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> AsyncStream:
        """Queues the prompts, all or none, with one set of parameters for all or one for each.

        Raises `InvalidArgument` for a bad prompt, parameter or schema, and `EngineDeadError` if the engine has stopped.
        Text is tokenized and grammars are compiled off the event loop.
        """
        self.check_health()
        generation = await asyncio.to_thread(self._prepare, prompts, sampling_params)
        self.check_health()
        self._watch()
        stream = AsyncStream(self._router, generation)
        self._router.start(generation)
        return stream

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncIterator[RequestOutput]:
        """As in vLLM: yields the result so far whenever it grows. Raises `GenerationError` if a completion fails."""
        async with await self.submit([prompt], sampling_params) as stream:
            (result,) = stream.results
            result.request_id = request_id or result.request_id
            async for _ in stream:
                if not stream._generation.deltas:
                    yield stream._generation.checked_results()[0].snapshot()

    def metrics(self) -> _native.EngineMetrics:
        """The queue, the KV cache and the token counts as of the last step. It never waits for the device."""
        return self._engine.metrics()

    @property
    def errored(self) -> bool:
        """Whether the device failed or `shutdown` was called. All requests then fail, and later ones are refused."""
        return self._engine.failure() is not None

    def check_health(self) -> None:
        """Raises `EngineDeadError`, with the cause, if `errored`. It never waits for the device."""
        if (failure := self._engine.failure()) is not None:
            raise EngineDeadError(failure)

    def shutdown(self) -> None:
        """Fails the unfinished requests, waits for the step in progress and frees the device. It may be called again.

        Call it on the event loop's thread, or after the loop has ended.
        """
        self._engine.close()
        self._mask_workers.shutdown(wait=False, cancel_futures=True)
        self._unwatch()
        self._deliver()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _watch(self) -> None:
        """Has the running event loop take the engine's outputs."""
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop is not None and self._loop.is_running():
            raise InvalidArgument("the AsyncLLM serves another event loop: submit from that one")
        self._unwatch()
        loop.add_reader(self._engine.fileno(), self._deliver)
        self._loop = loop

    def _unwatch(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._engine.fileno())
        self._loop = None

    def _deliver(self) -> None:
        self._router.deliver(self._engine.take())


def _offload(workers: ThreadPoolExecutor, work: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
    loop = asyncio.get_running_loop()

    def guarded() -> None:
        try:
            work()
        except Exception as error:
            loop.call_soon_threadsafe(on_error, error)

    workers.submit(guarded)
