"""Routes a request, admits it, and runs it on the engine. It knows no HTTP library."""

import asyncio
import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from halfweight import AsyncStream, Error
from halfweight.server import limits, metrics
from halfweight.server.access import Access
from halfweight.server.chat_reply import ChatReply
from halfweight.server.chat_request import read_chat
from halfweight.server.completions import CompletionReply, read_completion
from halfweight.server.errors import ApiError
from halfweight.server.exchange import Exchange
from halfweight.server.fields import Fields, parse_json
from halfweight.server.job import Job
from halfweight.server.model import ServedModel
from halfweight.server.reply import DONE, Reply, event, to_json
from halfweight.server.settings import Settings

_log = logging.getLogger("halfweight.server")

_LARGE_BODY = 64 << 10
_CARD = "/v1/models/"
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class _Response:
    """Adds the headers that all of an exchange's possible responses have, and counts the one that it gets."""

    def __init__(self, exchange: Exchange, count: Callable[[int], None]) -> None:
        self.exchange, self._count = exchange, count
        self.headers = {"X-Content-Type-Options": "nosniff"}
        self.started = False

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        self._count(status)
        await self.exchange.start(status, {**self.headers, **headers})

    async def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        await self.start(status, {"Content-Type": content_type, "Content-Length": str(len(body))})
        if body and self.exchange.method != "HEAD":
            await self.exchange.write(body)

    async def fail(self, error: ApiError) -> None:
        if self.started:
            await self.exchange.write(event(error.body()) + DONE)
        else:
            self.headers |= _ERROR_HEADERS.get(error.status, {})
            await self.send(to_json(error.body()).encode(), error.status)


class _Budget:
    """A quantity that the requests in progress share."""

    def __init__(self, size: int, name: str) -> None:
        self.size, self._name, self._used = size, name, 0

    @contextlib.contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes some more, or refuses the request. All returns at the end of the block."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            if self._used + amount > self.size:
                message = f"the server is full, with its limit of {self.size:,} {self._name}: try again shortly"
                raise ApiError(message, status=429, code="server_full")
            self._used += amount
            held += amount

        try:
            yield take
        finally:
            self._used -= held


class Api:
    def __init__(self, model: ServedModel, settings: Settings, labels: Mapping[str, str] | None = None) -> None:
        """`labels` are added to every metric."""
        self._model, self._llm = model, model.llm
        self._access = Access(settings)
        self._metrics = metrics.Metrics(model.llm, {"model_name": model.names[0], **(labels or {})})
        self._places = _Budget(model.llm.info.max_num_seqs + settings.max_queue, "completions running or queued")
        self._body_bytes = _Budget(limits.ALL_BODY_BYTES, "bytes of requests")
        # Large work has threads of its own, so that small requests never queue behind it.
        self._small_work = ThreadPoolExecutor(2, "halfweight-small")
        self._large_work = ThreadPoolExecutor(2, "halfweight-large")
        self._failure_logged = False
        self._routes: dict[str, tuple[str, Callable[[_Response], Awaitable[None]]]] = {
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._scrape),
            "/v1/models": ("GET", self._models),
            _CARD: ("GET", self._models),
            "/v1/completions": ("POST", functools.partial(self._generate, read_completion, CompletionReply)),
            "/v1/chat/completions": ("POST", functools.partial(self._generate, read_chat, ChatReply)),
        }

    def close(self) -> None:
        """Fails the requests that are left, and frees the device."""
        self._failure_logged = True
        self._llm.shutdown()

    async def handle(self, exchange: Exchange) -> None:
        route = _CARD if exchange.path.startswith(_CARD) else exchange.path.rstrip("/")
        label = route if route in self._routes else "other"
        response = _Response(exchange, functools.partial(self._metrics.count_response, label))
        with contextlib.suppress(ConnectionError):
            try:
                await self._route(route, response)
            except ConnectionError:
                raise
            except Exception as error:
                self._log_failure(error)
                await response.fail(ApiError.of(error))

    async def _route(self, route: str, response: _Response) -> None:
        exchange = response.exchange
        if route != "/health":
            response.headers |= self._access.check_browser(exchange)
        if exchange.method == "OPTIONS":
            return await response.send(b"")
        if route not in ("/health", "/metrics"):
            self._access.check_key(exchange)
        if route not in self._routes:
            known = ", ".join(name for name in self._routes if name != _CARD)
            raise ApiError(f"there is no {exchange.path!r:.100} here: use {known}", status=404)
        method, handler = self._routes[route]
        if exchange.method.replace("HEAD", "GET") != method:
            response.headers["Allow"] = method
            raise ApiError(f"{route} does not take {exchange.method:.20}: use {method}", status=405)
        return await handler(response)

    def _log_failure(self, error: Exception) -> None:
        """Without the exception's message, which may quote a prompt."""
        if not isinstance(error, Error):
            place = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with a %s at:\n%s", type(error).__name__, place)
        elif self._llm.errored and not self._failure_logged:
            self._failure_logged = True
            try:
                self._llm.check_health()
            except Error as failure:
                _log.error("the engine has stopped, so restart the server: %s", failure)

    async def _health(self, response: _Response) -> None:
        self._llm.check_health()
        await response.send(b'{"status":"ok"}')

    async def _scrape(self, response: _Response) -> None:
        await response.send(self._metrics.text(), content_type=metrics.CONTENT_TYPE)

    async def _models(self, response: _Response) -> None:
        model, name = self._model, response.exchange.path[len(_CARD) :]
        answer = model.card(name) if name else {"object": "list", "data": list(map(model.card, model.names))}
        await response.send(to_json(answer).encode())

    async def _generate(
        self, read: Callable[[Fields, ServedModel], Job], reply_type: type[Reply], response: _Response
    ) -> None:
        arrival = time.monotonic()
        self._llm.check_health()
        with self._body_bytes.share() as take_bytes, self._places.share() as take_places:
            body = await _read_body(response.exchange, take_bytes)
            take_places(1)
            job = await asyncio.get_running_loop().run_in_executor(
                self._large_work if len(body) > _LARGE_BODY else self._small_work,
                lambda: read(Fields(parse_json(body, "the body")), self._model),
            )
            if job.choices > self._places.size:
                raise ApiError(f"{job.choices} completions would never fit the queue: ask for {self._places.size}", "n")
            take_places(job.choices - 1)
            async with await self._llm.submit(job.prompts, job.params) as stream:
                stopwatch = metrics.Stopwatch(self._metrics, arrival, job.choices)
                try:
                    reply = reply_type(job, stream.results, self._model)
                    await self._answer(job, stream, reply, response, stopwatch)
                finally:
                    stopwatch.stop()

    async def _answer(
        self, job: Job, stream: AsyncStream, reply: Reply, response: _Response, stopwatch: metrics.Stopwatch
    ) -> None:
        write = response.exchange.write
        off_loop = functools.partial(asyncio.get_running_loop().run_in_executor, self._large_work)
        if job.stream:
            await response.start(200, _STREAM_HEADERS)
            await write(reply.opening())
        async for delta in stream:
            stopwatch.note(delta)
            if delta.finish_reason == "error":
                raise ApiError(delta.error or "the request failed", status=503 if self._llm.errored else 500)
            if job.stream:
                chunk = await off_loop(reply.chunk, delta) if delta.prompt_logprobs else reply.chunk(delta)
                if chunk:
                    await write(chunk)
        if job.stream:
            await write(reply.closing())
        elif job.params.logprobs is None and job.params.prompt_logprobs is None and not job.echo:
            await response.send(reply.whole())
        else:
            await response.send(await off_loop(reply.whole))


async def _read_body(exchange: Exchange, take_bytes: Callable[[int], None]) -> bytes:
    headers = exchange.headers
    media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if media_type != "application/json" or headers.get("content-encoding", "identity") != "identity":
        raise ApiError("the body must be uncompressed JSON: send `Content-Type: application/json`", status=415)
    too_large = ApiError(f"the body is over the limit of {limits.BODY_BYTES:,} bytes: send less at once", status=413)
    if int(headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in exchange.body():
                if len(body) + len(piece) > limits.BODY_BYTES:
                    raise too_large
                take_bytes(len(piece))
                body += piece
    except TimeoutError:
        raise ApiError(f"the body took over {limits.BODY_SECONDS:g} s to arrive: send it again", status=408) from None
    return bytes(body)
