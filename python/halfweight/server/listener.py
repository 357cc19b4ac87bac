"""Serves the API with aiohttp, in this process."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from halfweight.errors import Error
from halfweight.server import limits, process
from halfweight.server.api import Api
from halfweight.server.errors import ApiError

_BACKLOG = 2048
_FAREWELL_SECONDS = 2.0  # The time that the requests cut short by a shutdown get to send their errors.


def _without_request(record: logging.LogRecord) -> bool:
    """Strips aiohttp's exceptions from the log. They quote unparsable bytes, which may be a key or a prompt."""
    if record.exc_info and (error := record.exc_info[1]):
        record.msg, record.args, record.exc_info = "a connection failed with a %s", (type(error).__name__,), None
        return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
    return True


_log = logging.getLogger("halfweight.server.http")
_log.addFilter(_without_request)


class _Exchange:
    def __init__(self, request: web.BaseRequest) -> None:
        self.method, self.path = request.method, request.path
        self.headers: Mapping[str, str] = request.headers
        self.response = web.StreamResponse()
        self._request, self._transport = request, request.transport
        self._written = 0
        self._watchdog: asyncio.TimerHandle | None = None

    async def body(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._request.content.iter_any():
                yield piece
        except (HttpProcessingError, web.RequestPayloadError):
            raise ApiError("the body's chunks are malformed: send it again") from None

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        self.response.set_status(status)
        self.response.headers.update(headers)
        self._watch(None)
        # aiohttp waits for the client only within a long response. Short ones to pipelined requests would pile up.
        await self._request.writer.drain()
        await self.response.prepare(self._request)

    async def write(self, data: bytes) -> None:
        self._written += len(data)
        await self.response.write(data)

    def end(self) -> None:
        if self._watchdog and not self._unsent():
            self._watchdog.cancel()
        self._written = -1

    def _unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def _watch(self, before: tuple[int, int] | None) -> None:
        """Drops a client that has stopped reading. One timer for a response costs far less than one for each write."""
        now = self._written, self._unsent()
        if self._transport and self._unsent() and now == before:
            self._transport.abort()
        elif self._written >= 0 or self._unsent():
            self._watchdog = asyncio.get_running_loop().call_later(limits.STALL_SECONDS, self._watch, now)


def bind(host: str, port: int) -> socket.socket:
    """Binds a socket without listening yet, so that a port in use is reported before the model loads."""
    try:
        # IPv4 first: every client of "localhost" tries 127.0.0.1, and not all try ::1.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with contextlib.ExitStack() as on_failure:
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host!r}, port {port} ({error}): choose another --host or --port") from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"http://{host}:{port}"


class Listener:
    """Accepts connections on a bound socket, from `start` to `drain`."""

    def __init__(self, api: Api, bound: socket.socket) -> None:
        self._api = api
        self._active = 0
        self._idle = asyncio.Event()
        self._idle.set()
        application = web.Application()
        application.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        self._runner = web.AppRunner(
            application,
            handler_cancellation=True,
            keepalive_timeout=limits.IDLE_SECONDS,
            shutdown_timeout=_FAREWELL_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_log,
        )
        self._bound = bound
        self._draining = False
        # Timers that close connections that never send a request. aiohttp before 3.14.5 would keep those open.
        self._newcomers: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    async def start(self) -> None:
        await self._runner.setup()
        self._server = await asyncio.get_running_loop().create_server(self._accept, sock=self._bound, backlog=_BACKLOG)

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and waits for those in progress, until `seconds` have passed or `hurry` is called."""
        self._draining = True
        self._server.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    async def close(self) -> None:
        """Fails the requests that are left after `drain`, and closes their connections."""
        self._api.close()
        await self._runner.cleanup()

    def hurry(self) -> None:
        self._idle.set()

    def _accept(self) -> web.RequestHandler:
        def drop() -> None:
            del self._newcomers[connection]
            connection.force_close()

        connection = cast(web.Server, self._runner.server)()
        self._newcomers[connection] = asyncio.get_running_loop().call_later(limits.IDLE_SECONDS, drop)
        return connection

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if deadline := self._newcomers.pop(request.protocol, None):
            deadline.cancel()
        if self._draining:  # A connection that was already open can still bring requests.
            refusal = ApiError.shutting_down()
            return web.json_response(refusal.body(request.path), status=refusal.status, headers={"Connection": "close"})
        exchange = _Exchange(request)
        self._active += 1
        self._idle.clear()
        try:
            await self._api.handle(exchange)
        finally:
            exchange.end()
            self._active -= 1
            if not self._active:
                self._idle.set()
        return exchange.response


def run(api: Api, bound: socket.socket, drain_seconds: float, on_ready: Callable[[], None]) -> None:
    """Serves until SIGTERM or SIGINT, and drains. A second signal cuts that short."""

    async def serve() -> None:
        listener, stop = Listener(api, bound), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: listener.hurry() if stop.is_set() else stop.set()
            )
        await listener.start()
        on_ready()
        await stop.wait()
        await listener.drain(drain_seconds)
        process.exit_within(limits.EXIT_SECONDS)
        await listener.close()

    process.allow_many_connections()
    process.favour_event_loop()
    asyncio.run(serve())
