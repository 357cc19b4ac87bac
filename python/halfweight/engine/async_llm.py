"""Generation for asyncio programs. The engine steps on a thread of its own, so Python never delays the device."""

import asyncio
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from halfweight import _native
from halfweight.engine.base_llm import BaseLLM, Batch, Params
from halfweight.engine.output_processor import OutputProcessor
from halfweight.engine.prompts import Prompt
from halfweight.engine.submission import Submission
from halfweight.errors import EngineDeadError, InvalidArgument
from halfweight.grammar.pool import GrammarPool
from halfweight.grammar.spec import GrammarSpec
from halfweight.grammar.supervisor import Compiled, Masks
from halfweight.outputs import Delta, RequestOutput
from halfweight.sampling_params import SamplingParams
from halfweight.vocabulary.interface import Vocabulary

# These bound the work that is done on the event loop in one go to a few milliseconds.
_TAKEN_AT_ONCE = 1000  # Counts the engine's outputs, their tokens and their log-probabilities together.
_FIRST_MASKS_AT_ONCE = 256
_SMALL_CHARACTERS, _SMALL_TOKENS, _SMALL_COMPLETIONS = 8192, 32768, 256

_PREPARING_THREADS = 4


class AsyncStream:
    """The `Delta`s of one submission, as they arrive. Each completion's last has a `finish_reason`.

    What is unfinished is cancelled, queued or running, when the `async with` block ends, when the task that awaits the
    stream is cancelled, when the stream is dropped, or on `cancel()`.
    """

    def __init__(self, llm: "AsyncLLM", submission: Submission) -> None:
        self._llm = llm
        self._submission = submission
        self._updated = asyncio.Event()
        submission.on_update = self._updated.set

    @property
    def results(self) -> list[RequestOutput]:
        """One result for each prompt. It starts with `prompt_token_ids`, and grows as soon as tokens arrive."""
        return self._submission.results

    async def collect(self) -> list[RequestOutput]:
        """Waits for the whole results. Raises `GenerationError` if a completion failed."""
        async for _ in self:
            pass
        return self._submission.checked_results()

    def cancel(self) -> None:
        """Aborts the unfinished completions, and ends the iteration. Calling it twice is harmless."""
        if self._submission.unfinished:
            self._llm._bridge.processor.cancel(self._submission)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        submission = self._submission
        while not submission.unread:
            if not submission.unfinished:
                raise StopAsyncIteration
            self._updated.clear()
            try:
                await self._updated.wait()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return submission.read()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if self._submission.unfinished:
            self._llm._bridge.on_loop(self._llm._bridge.processor.cancel, self._submission)


class AsyncLLM(BaseLLM[_native.EngineLoop]):
    """A model that serves any number of tasks of one event loop at once. It takes `LLM`'s options, and loads at once.

    Close it with `shutdown`, or use it in a `with` block. Dropping it and its streams closes it too.
    """

    _engine_type = _native.EngineLoop
    _compact_logprobs = True

    def _set_up(self, vocabulary: Vocabulary | None) -> None:
        self._bridge = _LoopBridge(self._engine, vocabulary, self._end_token_ids)
        self._preparers = ThreadPoolExecutor(_PREPARING_THREADS, thread_name_prefix="halfweight-prompts")
        weakref.finalize(self, self._bridge.close)  # Also at exit, before the device's runtime is unloaded.

    async def submit(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        client: Hashable = None,
    ) -> AsyncStream:
        """Queues the prompts, all or none, with one set of parameters for all or one for each.

        Raises `InvalidArgument` for a bad prompt, parameter or schema, and `EngineDeadError` if the engine has stopped.
        A small submission never waits for a large one or for a grammar. Cancelling the call stops its work.
        `client` identifies the submitter: different clients' grammars are queued fairly, and share no process.
        """
        self.check_health()
        submission = await self._prepared(self._batch(prompts, sampling_params), client)
        if grammars := submission.distinct_grammars():
            submission.set_first_masks(await self._bridge.compile(grammars))
        self.check_health()
        self._bridge.watch()
        stream, processor = AsyncStream(self, submission), self._bridge.processor
        try:
            processor.start(submission)
            masks = processor.first_masks(submission)
            while some := list(itertools.islice(masks, _FIRST_MASKS_AT_ONCE)):
                processor.fail(processor.allow(some))
                await asyncio.sleep(0)
        except BaseException:
            stream.cancel()
            raise
        return stream

    async def _prepared(self, batch: Batch, client: Hashable) -> Submission:
        if _is_small(batch):
            return self._prepare(batch, client)
        is_over = threading.Event()
        try:
            return await asyncio.wrap_future(self._preparers.submit(self._prepare, batch, client, is_over.is_set))
        finally:
            is_over.set()

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncIterator[RequestOutput]:
        """As in vLLM: yields the result so far whenever it grows. Raises `GenerationError` if a completion fails."""
        async with await self.submit([prompt], sampling_params) as stream:
            (result,) = stream.results
            result.request_id = request_id or result.request_id
            async for _ in stream:
                if not stream._submission.unread:
                    yield stream._submission.checked_results()[0].snapshot()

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
        """Fails the unfinished requests and frees the device. Calling it twice is harmless.

        It waits for the step in progress unless that is stuck, and never for a grammar. Call it on the event loop's
        thread, or after the loop has ended.
        """
        self._bridge.close()
        self._bridge.end_streams()
        self._preparers.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class _LoopBridge:
    """Carries the engine's outputs to the event loop, and the grammars' masks to the engine.

    The event loop refers to this and not to the `AsyncLLM`, which is therefore freed when the program drops it.
    """

    def __init__(self, engine: _native.EngineLoop, vocabulary: Vocabulary | None, end_token_ids: list[int]) -> None:
        self._engine = engine
        self._grammars = GrammarPool(vocabulary, end_token_ids, self._on_masks)
        self.processor = OutputProcessor(engine, self._grammars)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._process = os.getpid()

    def watch(self) -> None:
        """Registers with the running event loop, which then calls `_deliver` whenever the engine has outputs."""
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop is not None and self._loop.is_running():
            raise InvalidArgument("the AsyncLLM serves another event loop: submit from that one")
        self._unwatch()
        loop.add_reader(self._engine.fileno(), self._deliver)
        self._loop = loop

    def on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls the function on the event loop, from any thread, or at once if there is no loop to disturb."""
        if os.getpid() != self._process:  # A fork shares the loop's descriptors with its parent.
            return
        if (loop := self._loop) is not None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(function, *arguments)
                return
        function(*arguments)

    async def compile(self, grammars: list[GrammarSpec]) -> Compiled:
        loop = asyncio.get_running_loop()
        answer: asyncio.Queue[Compiled] = asyncio.Queue()

        def on_compiled(compiled: Compiled) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(answer.put_nowait, compiled)

        cancel = self._grammars.compile(grammars, on_compiled)
        try:
            return await answer.get()
        finally:
            cancel()

    def close(self) -> None:
        """Stops the engine and the grammar workers. Any thread may call it."""
        self._grammars.close()
        self._engine.close()
        self.on_loop(self.end_streams)

    def end_streams(self) -> None:
        """After `close`, ends every stream."""
        if os.getpid() == self._process:
            self._unwatch()
            while outputs := self._engine.take(_TAKEN_AT_ONCE):
                self.processor.deliver(outputs)
            self.processor.fail_all(self._engine.failure())

    def _unwatch(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._engine.fileno())
        self._loop = None

    def _deliver(self) -> None:
        """Delivers some outputs. Any that are left keep the descriptor readable, so the loop calls this again."""
        try:
            self.processor.deliver(self._engine.take(_TAKEN_AT_ONCE))
        except BaseException:  # Ctrl-C. Outputs may be lost, and their streams would wait for them forever.
            self.processor.fail_all("the delivery of a step was interrupted; submit it again")
            raise

    def _on_masks(self, masks: Masks) -> None:
        if errors := self.processor.allow(masks):
            self.on_loop(self.processor.fail, errors)


def _is_small(batch: Batch) -> bool:
    """Whether the batch is quick enough to prepare on the event loop, where it need not queue behind large ones."""
    if len(batch) > _SMALL_COMPLETIONS or sum(params.n for _, params in batch) > _SMALL_COMPLETIONS:
        return False
    share = 0.0
    for prompt, params in batch:
        if params.filters_tokens:
            return False
        content = prompt.get("prompt_token_ids", prompt.get("prompt"))
        most = _SMALL_CHARACTERS if isinstance(content, str) else _SMALL_TOKENS
        share += len(content) / most if isinstance(content, Sized) else 1
    return share <= 1
