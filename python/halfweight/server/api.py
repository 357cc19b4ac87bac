"""Routes a request, admits it, and runs it on the engine. It is independent of the HTTP library."""

import asyncio
import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from halfweight import AsyncStream, EngineDeadError, Error, InvalidArgument
from halfweight.server import limits, metrics
from halfweight.server.access import Access, cache_salt
from halfweight.server.body import parse_json, receive
from halfweight.server.chat_request import read_chat
from halfweight.server.chat_response import ChatResponseBuilder
from halfweight.server.completions import CompletionResponseBuilder, read_completion
from halfweight.server.errors import ApiError
from halfweight.server.exchange import Exchange
from halfweight.server.fields import Fields
from halfweight.server.job import Job
from halfweight.server.json_pieces import pieces
from halfweight.server.model import ServedModel
from halfweight.server.plan import Builder, Plan
from halfweight.server.response_writer import ResponseWriter
from halfweight.server.settings import Settings
from halfweight.server.sharing import Admission, Budget, LoopIterations, Readers, TimeSlice
from halfweight.server.tokens import detokenize, tokenize
from halfweight.server.translation.block_builder import BlockBuilder
from halfweight.server.translation.messages_request import count_message_tokens, read_message
from halfweight.server.translation.responses_request import count_response_tokens, read_response

T = TypeVar("T")
_Reader = Callable[[Fields, ServedModel], T]

_log = logging.getLogger("halfweight.server")

_CARD = "/v1/models/"


def _plan_completion(fields: Fields, model: ServedModel) -> Plan:
    return Plan(read_completion(fields, model), CompletionResponseBuilder)


def _plan_chat(fields: Fields, model: ServedModel) -> Plan:
    return Plan(read_chat(fields, model), ChatResponseBuilder)


class Api:
    def __init__(self, model: ServedModel, settings: Settings, labels: Mapping[str, str] | None = None) -> None:
        """`labels` are added to every metric."""
        self._model, self._llm = model, model.llm
        self._access = Access(settings)
        self._admission = Admission(model.llm.info.max_num_seqs)
        self._metrics = metrics.Metrics(model.llm, self._admission, {"model_name": model.names[0], **(labels or {})})
        slots = model.llm.info.max_num_seqs + settings.max_queue
        self._queue = Budget(slots, "completions running or queued", small=limits.SMALL_CHOICES)
        self._body_bytes = Budget(limits.ALL_BODY_BYTES, "bytes of requests", small=limits.SMALL_BODY_BYTES)
        self._tokens = Budget(limits.ALL_TOKENS, "tokens and log-probabilities", small=limits.SMALL_TOKENS)
        self._readers = Readers()
        self._iterations = LoopIterations()
        self._parsing_slice = TimeSlice(self._iterations)  # Shared by all requests parsed on the event loop.
        self._failure_logged = False
        self._routes: dict[str, tuple[str, Callable[[ResponseWriter, int | None], Awaitable[None]]]] = {
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._scrape),
            "/v1/models": ("GET", self._models),
            _CARD: ("GET", self._models),
            "/v1/completions": ("POST", functools.partial(self._generate, _plan_completion)),
            "/v1/chat/completions": ("POST", functools.partial(self._generate, _plan_chat)),
            "/v1/responses": ("POST", functools.partial(self._generate, read_response)),
            "/v1/responses/input_tokens": ("POST", functools.partial(self._convert, count_response_tokens)),
            "/v1/messages": ("POST", functools.partial(self._generate, read_message)),
            "/v1/messages/count_tokens": ("POST", functools.partial(self._convert, count_message_tokens)),
            "/tokenize": ("POST", functools.partial(self._convert, tokenize)),
            "/detokenize": ("POST", functools.partial(self._convert, detokenize)),
        }

    def close(self) -> None:
        """Fails the requests that are left, and frees the device."""
        self._failure_logged = True
        self._readers.close()
        self._llm.shutdown()

    async def handle(self, exchange: Exchange) -> None:
        route = _CARD if exchange.path.startswith(_CARD) else exchange.path.rstrip("/")
        label = route if route in self._routes else "other"
        response = ResponseWriter(
            exchange, TimeSlice(self._iterations), functools.partial(self._metrics.count_response, label)
        )
        with contextlib.suppress(ConnectionError):
            try:
                await self._route(route, response)
            except ConnectionError:
                raise
            except Exception as error:
                self._log_failure(error)
                await response.fail(ApiError.of(error))

    async def _route(self, route: str, response: ResponseWriter) -> None:
        exchange = response.exchange
        if route != "/health":
            response.headers |= self._access.check_browser(exchange)
        if exchange.method == "OPTIONS":
            return await response.send(b"")
        client = None if route in ("/health", "/metrics") else self._access.identify(exchange)
        if route not in self._routes:
            known = ", ".join(name for name in self._routes if name != _CARD)
            raise ApiError(f"there is no {exchange.path!r:.100} here: use {known}", status=404)
        method, handler = self._routes[route]
        if exchange.method.replace("HEAD", "GET") != method:
            response.headers["Allow"] = method
            raise ApiError(f"{route} does not take {exchange.method:.20}: use {method}", status=405)
        return await handler(response, client)

    def _log_failure(self, error: Exception) -> None:
        """Logs a bug, without its message, which may quote a prompt. Logs the engine's failure only once."""
        if not isinstance(error, Error):
            place = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with a %s at:\n%s", type(error).__name__, place)
        elif self._llm.errored and not self._failure_logged:
            self._failure_logged = True
            try:
                self._llm.check_health()
            except Error as failure:
                _log.error("the engine has stopped, so restart the server: %s", failure)

    async def _health(self, response: ResponseWriter, _client: int | None) -> None:
        self._llm.check_health()
        await response.send(b'{"status":"ok"}')

    async def _scrape(self, response: ResponseWriter, _client: int | None) -> None:
        await response.send(self._metrics.text(), content_type=metrics.CONTENT_TYPE)

    async def _models(self, response: ResponseWriter, _client: int | None) -> None:
        model, name = self._model, response.exchange.path[len(_CARD) :]
        answer = model.card(name) if name else {"object": "list", "data": list(map(model.card, model.names))}
        await response.send_json(pieces(answer))

    async def _read(
        self, read: _Reader[T], exchange: Exchange, client: int | None, held: contextlib.ExitStack
    ) -> tuple[T, Callable[[int], None]]:
        """Admits a request, and gives it one slot in the queue until `held` ends.

        Returns what `read` makes of the body, and a function that takes more slots.
        """
        body = await receive(exchange, held.enter_context(self._body_bytes.share(client)))
        take_slots = held.enter_context(self._queue.share(client, large=len(body) > limits.SMALL_BODY_BYTES))
        take_slots(1)

        def work() -> T:
            return read(Fields(parse_json(body)), self._model)

        is_tiny = len(body) <= limits.TINY_BODY_BYTES and read is _plan_completion  # A chat's template may be slow.
        if is_tiny and not self._parsing_slice.is_over():
            return work(), take_slots
        return await self._readers.run(work, len(body), client), take_slots

    async def _convert(self, convert: _Reader[dict[str, Any]], response: ResponseWriter, client: int | None) -> None:
        with contextlib.ExitStack() as held:
            answer, _ = await self._read(convert, response.exchange, client, held)
            await response.send_json(pieces(answer))

    async def _generate(self, read: _Reader[Plan], response: ResponseWriter, client: int | None) -> None:
        arrival = time.monotonic()
        self._llm.check_health()
        with contextlib.ExitStack() as held:
            (job, new_builder), take_slots = await self._read(read, response.exchange, client, held)
            if job.choices > self._queue.size:
                raise ApiError(f"{job.choices} completions would never fit the queue: ask for {self._queue.size}", "n")
            take_slots(job.choices - 1)
            take_tokens = held.enter_context(self._tokens.share(client))
            take_tokens(job.prompt_tokens + job.prompt_logprobs)
            if client is not None:
                held.callback(await self._admission.enter(client, job.choices))

            salt = cache_salt(client, job.cache_salt)
            for prompt in job.prompts:
                prompt["cache_salt"] = salt
            async with await self._llm.submit(job.prompts, job.params, client=client) as stream:
                stopwatch = metrics.Stopwatch(self._metrics, arrival, job.choices)
                held.callback(stopwatch.stop)
                meter = _OutputMeter(job, stream, take_tokens)
                held.callback(meter.stop)
                builder = new_builder(job, stream.results, self._model)
                if job.stream and isinstance(builder, BlockBuilder):
                    response.failure_events = builder.failure
                    held.callback(asyncio.create_task(response.keep_alive(builder.keep_alive)).cancel)
                await self._follow(job, stream, builder, response, stopwatch)
                if meter.refusal:
                    raise meter.refusal
                await (response.write(builder.closing()) if job.stream else response.send_json(builder.whole()))

    async def _follow(
        self,
        job: Job,
        stream: AsyncStream,
        builder: Builder,
        response: ResponseWriter,
        stopwatch: metrics.Stopwatch,
    ) -> None:
        """Takes the job's deltas until it ends, and sends them on if it streams."""
        if job.stream:
            await response.start_stream()
            if opening := builder.opening():
                await response.exchange.write(opening)
        response.is_idle = True
        async for delta in stream:
            response.is_idle = False
            stopwatch.note(delta)
            if delta.finish_reason == "error":
                kind = InvalidArgument if delta.is_invalid_argument else EngineDeadError if self._llm.errored else Error
                raise kind(delta.error or "the request failed")
            if response.time_slice.is_over():
                await response.time_slice.wait_for_next()
            if job.stream and (chunk := builder.chunk(delta)):
                await (response.exchange.write(chunk) if isinstance(chunk, bytes) else response.write(chunk))
            response.is_idle = True
        response.is_idle = False


class _OutputMeter:
    """Counts a job's output against the shared limit, and cancels the job if there is no room.

    It goes by a timer, because the output also grows while the job's task waits for a slow client.
    """

    def __init__(self, job: Job, stream: AsyncStream, take: Callable[[int], None]) -> None:
        self._stream, self._take = stream, take
        self._for_each_token = 1 if job.params.logprobs is None else 2 + job.params.logprobs
        self.refusal: ApiError | None = None
        self._count_later(0)

    def stop(self) -> None:
        self._timer.cancel()

    def _count_later(self, counted: int) -> None:
        self._timer = asyncio.get_running_loop().call_later(limits.COUNT_SECONDS, self._count, counted)

    def _count(self, counted: int) -> None:
        tokens = sum(len(output.token_ids) for result in self._stream.results for output in result.outputs)
        try:
            self._take(self._for_each_token * (tokens - counted))
        except ApiError as refusal:
            self.refusal = refusal
            self._stream.cancel()
        else:
            self._count_later(tokens)
