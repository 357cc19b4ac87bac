"""Decides which workers exist, and which completions each one serves. It runs on the pool's event loop.

A worker holds one grammar, so whatever ends it fails only the completions of that grammar. It lives while a submission
waits for it to compile or a completion uses it, and after that as part of a cache. A completion joins a worker with its
first token: one that still waits in the engine's queue costs no process.
"""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from halfweight.base.fair_semaphore import FairSemaphore
from halfweight.errors import EngineDeadError, Error, InvalidArgument, first_line
from halfweight.grammar import messages
from halfweight.grammar.limits import Limits
from halfweight.grammar.processes import Connection, ProcessDiedError, Spawner
from halfweight.grammar.spec import GrammarSpec
from halfweight.vocabulary.interface import Vocabulary

_SLOW_MASKS_IN_A_TURN = 4


class MaskRequest(NamedTuple):
    """A completion has drawn a token, and waits for its next mask."""

    request: int
    spec: GrammarSpec
    token: int
    is_first: bool


Compiled = dict[GrammarSpec, bytes | Error]
"""The first mask of each grammar. After an error, the grammars that were not yet compiled are missing."""
Masks = list[tuple[int, bytes | Error]]
"""Requests, each with its next mask: a bit for each token."""
OnCompiled = Callable[[Compiled], object]
OnMasks = Callable[[Masks], object]


class _Worker:
    def __init__(self, spec: GrammarSpec) -> None:
        self.spec = spec
        self.task: asyncio.Task[None]
        self.connection: Connection | None = None
        self.compiled: asyncio.Future[bytes | Error] = asyncio.get_running_loop().create_future()
        self.private_bytes = 0
        self.overtime = 0.0
        """The seconds by which its recent masks have exceeded `Limits.quick_mask_seconds`, in total."""
        self.waiting_submissions = 0
        self.completions: set[int] = set()
        self.is_working = True
        self.unsent = messages.Advance([], [])
        self.has_unsent = asyncio.Event()

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiting_submissions or self.completions)


class Supervisor:
    def __init__(self, vocabulary: Vocabulary, end_token_ids: Sequence[int], limits: Limits, on_masks: OnMasks) -> None:
        self._vocabulary, self._end_token_ids = vocabulary, end_token_ids
        self._limits, self._on_masks = limits, on_masks
        self.closing = asyncio.Event()
        self._spawner: asyncio.Task[Spawner] | None = None
        self._quick_queue = FairSemaphore(limits.quick_compilers)
        self._slow_queue = FairSemaphore(limits.slow_compilers)
        self._slow_mask_queue = FairSemaphore(limits.slow_maskers)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._submissions: dict[OnCompiled, asyncio.Task[None]] = {}
        self._workers: dict[GrammarSpec, list[_Worker]] = {}
        self._cache: dict[_Worker, None] = {}  # The idle workers, least recently used first.
        self._by_request: dict[int, _Worker] = {}
        self._all_bytes = 0

    async def run(self) -> None:
        await self.closing.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if spawner := self._ready_spawner():
            spawner.close(is_ready=True)

    def compile(self, specs: Sequence[GrammarSpec], on_compiled: OnCompiled) -> None:
        def finish(task: asyncio.Task[Any]) -> None:
            if self._submissions.pop(on_compiled, None):
                is_closed = task.cancelled()
                on_compiled({specs[0]: EngineDeadError("the engine was shut down")} if is_closed else compiled)

        compiled: Compiled = {}
        self._submissions[on_compiled] = task = self._start(self._compile_all(specs, compiled))
        task.add_done_callback(finish)

    def cancel(self, on_compiled: OnCompiled) -> None:
        if task := self._submissions.pop(on_compiled, None):
            task.cancel()

    def advance(self, mask_requests: Sequence[MaskRequest]) -> None:
        for request, spec, token, is_first in mask_requests:
            if is_first:
                self._by_request[request] = self._worker_for(spec)
                self._by_request[request].completions.add(request)
            if worker := self._by_request.get(request):
                worker.unsent.tokens.append((request, token))
                worker.has_unsent.set()
            else:
                self._on_masks([(request, Error(f"the process for {spec.label} has ended: submit the request again"))])

    def release(self, requests: Sequence[int]) -> None:
        for request in requests:
            if worker := self._by_request.pop(request, None):
                worker.completions.remove(request)
                worker.unsent.ended.append(request)
                self._let_go(worker)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _compile_all(self, specs: Sequence[GrammarSpec], compiled: Compiled) -> None:
        """Compiles a few at a time, so that a batch of many grammars does not queue ahead of other submissions."""
        remaining = iter(specs)

        async def compile_next() -> None:
            for spec in remaining:
                worker = self._worker_for(spec, needs_room=False)
                worker.waiting_submissions += 1
                try:
                    compiled[spec] = result = await asyncio.shield(worker.compiled)
                finally:
                    worker.waiting_submissions -= 1
                    self._let_go(worker)
                if isinstance(result, Error):
                    for task in tasks:
                        task.cancel()
                    return

        tasks = [self._start(compile_next()) for _ in range(min(len(specs), self._limits.quick_compilers))]
        await asyncio.gather(*tasks, return_exceptions=True)

    def _worker_for(self, spec: GrammarSpec, *, needs_room: bool = True) -> _Worker:
        for worker in list(self._workers.get(spec, ())):
            if worker in self._cache and worker.connection and worker.connection.has_ended():
                self._end(worker)
            elif not needs_room or len(worker.completions) < self._limits.completions_per_worker:
                self._cache.pop(worker, None)
                return worker
        worker = _Worker(spec)
        worker.task = self._start(self._run_worker(worker))
        self._workers.setdefault(spec, []).append(worker)
        return worker

    def _let_go(self, worker: _Worker) -> None:
        """Once nobody uses the worker, moves it to the cache, or kills it if it is busy or too large."""
        if worker.is_wanted or worker not in self._workers.get(worker.spec, ()):
            return
        limits = self._limits
        if worker.is_working or worker.unsent.tokens or worker.private_bytes > limits.cache_bytes:
            self._end(worker)
            return
        self._cache[worker] = None
        while len(self._cache) > limits.cache_workers or sum(w.private_bytes for w in self._cache) > limits.cache_bytes:
            self._end(next(iter(self._cache)))

    def _end(self, worker: _Worker, error: Error | None = None) -> None:
        """Kills the worker. Any submissions and completions that still use it get `error`."""
        siblings = self._workers[worker.spec]
        siblings.remove(worker)
        if not siblings:
            del self._workers[worker.spec]
        self._cache.pop(worker, None)
        self._all_bytes -= worker.private_bytes
        worker.task.cancel()
        if error is None:
            return
        if not worker.compiled.done():
            worker.compiled.set_result(error)
        for request in worker.completions:
            del self._by_request[request]
        self._on_masks([(request, error) for request in worker.completions])

    async def _run_worker(self, worker: _Worker) -> None:
        label = worker.spec.label
        try:
            worker.compiled.set_result(await self._compile(worker))
            while True:
                worker.is_working = False
                await worker.has_unsent.wait()
                worker.has_unsent.clear()
                worker.is_working = True
                while worker.unsent.tokens:
                    if worker.overtime > self._limits.mask_grace_seconds:
                        async with self._slow_mask_queue.slot(worker.spec.client):
                            await self._advance(worker, _SLOW_MASKS_IN_A_TURN)
                    else:
                        await self._advance(worker, len(worker.unsent.tokens))
        except ProcessDiedError as death:
            self._end(worker, self._explain(death, label, is_compiling=not worker.compiled.done()))
        except Error as error:
            self._end(worker, error)
        except Exception as error:  # For example, too many open files. The waiting requests must still be told.
            self._end(worker, Error(f"the process for {label} could not be run ({first_line(error)}): try again"))
        finally:
            if worker.connection:
                worker.connection.close()

    async def _advance(self, worker: _Worker, most_tokens: int) -> None:
        tokens, ended = worker.unsent
        wanted = [(request, token) for request, token in tokens if request in worker.completions]
        now, worker.unsent = wanted[:most_tokens], messages.Advance(wanted[most_tokens:], [])
        reply = await self._ask(worker, messages.Advance(now, ended))
        worker.overtime = max(0.0, worker.overtime + reply.seconds - len(now) * self._limits.quick_mask_seconds)
        masks = zip(now, reply.value, strict=True)
        self._on_masks([(request, _mask_or_error(mask, worker.spec.label)) for (request, _), mask in masks])

    async def _compile(self, worker: _Worker) -> bytes:
        async def attempt(queue: FairSemaphore) -> bytes:
            async with queue.slot(worker.spec.client):
                if worker.connection:
                    worker.connection.close()
                worker.connection = await (await self._running_spawner()).fork()
                reply = await self._ask(worker, messages.Compile(worker.spec.data, queue is self._slow_queue))
            if isinstance(reply.value, str):
                raise InvalidArgument(reply.value)
            return bytes(reply.value)

        try:
            return await attempt(self._quick_queue)
        except ProcessDiedError as death:
            if not death.by(signal.SIGPROF):
                raise
        return await attempt(self._slow_queue)

    async def _ask(self, worker: _Worker, request: object) -> messages.Reply:
        assert worker.connection
        reply: messages.Reply = await worker.connection.ask(request)
        self._all_bytes += reply.private_bytes - worker.private_bytes
        worker.private_bytes = reply.private_bytes
        while self._all_bytes > self._limits.all_bytes:
            everyone = (other for siblings in self._workers.values() for other in siblings)
            largest = next(iter(self._cache), None) or max(everyone, key=lambda other: other.private_bytes)
            error = Error(f"{largest.spec.label} is the largest of more grammars than fit at once: try again later")
            if largest is worker:
                raise error
            self._end(largest, error)
        return reply

    def _explain(self, death: ProcessDiedError, label: str, *, is_compiling: bool) -> Error:
        limits = self._limits
        if death.by(signal.SIGPROF):
            cost = (
                f"{limits.compile_seconds:g} s to compile" if is_compiling else f"{limits.mask_seconds:g} s for a token"
            )
            return InvalidArgument(f"{label} takes over {cost}: simplify it")
        if death.by(signal.SIGABRT):
            return InvalidArgument(f"{label} takes over {limits.worker_bytes >> 20} MiB of memory: simplify it")
        if death.by(signal.SIGSEGV):
            return InvalidArgument(f"{label} is nested too deeply, or has too long a chain of references: simplify it")
        status = "" if death.status is None else f" with status {death.status}"
        return Error(f"the process for {label} ended{status}: submit the request again")

    def _ready_spawner(self) -> Spawner | None:
        task = self._spawner
        return task.result() if task and task.done() and not task.cancelled() and not task.exception() else None

    async def _running_spawner(self) -> Spawner:
        """Starts a spawner if there is none, or if the last one failed or was killed."""
        if spawner := self._ready_spawner():
            if spawner.is_alive():
                return spawner
            spawner.close(is_ready=True)
        if self._spawner is None or self._spawner.done():
            self._spawner = self._start(self._start_spawner())
        return await asyncio.shield(self._spawner)

    async def _start_spawner(self) -> Spawner:
        spawner, vocabulary = Spawner(), self._vocabulary
        with contextlib.ExitStack() as on_error:
            on_error.callback(spawner.close, is_ready=False)
            await spawner.load(vocabulary.grammar_source(), vocabulary.token_count, self._end_token_ids, self._limits)
            on_error.pop_all()
        return spawner


def _mask_or_error(answer: bytes | str, label: str) -> bytes | Error:
    if isinstance(answer, str):
        return InvalidArgument(f"{label} could not be followed ({answer}): simplify it")
    return answer
