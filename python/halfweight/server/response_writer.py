"""Sends a response, sharing the event loop with other responses, and no faster than its client reads."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from halfweight.server import limits
from halfweight.server.errors import ApiError, StreamedError
from halfweight.server.exchange import Exchange
from halfweight.server.json_pieces import to_json
from halfweight.server.response_builder import DONE
from halfweight.server.sharing import TimeSlice

_WRITE_BYTES = 256 << 10
_JSON = "application/json"
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def _error_then_done(error: ApiError) -> str:
    return f"data: {to_json({'error': error.as_openai()})}\n\n{DONE}"


class ResponseWriter:
    """Writes one exchange's response, adds the common headers, and reports the status to `count`."""

    def __init__(self, exchange: Exchange, time_slice: TimeSlice, count: Callable[[int], None]) -> None:
        self.exchange, self.time_slice, self._count = exchange, time_slice, count
        self.headers = {"X-Content-Type-Options": "nosniff"}
        self.failure_events: Callable[[ApiError], str] = _error_then_done
        """Makes the end of a stream that fails after it began."""
        self.is_idle = False
        """Whether a stream is between two events, with nothing that waits for the client."""
        self._started = False

    async def send(self, body: bytes, status: int = 200, content_type: str = _JSON) -> None:
        await self._start(status, {"Content-Type": content_type, "Content-Length": str(len(body))})
        if body and self.exchange.method != "HEAD":
            await self.exchange.write(body)

    async def send_json(self, pieces: Iterable[str]) -> None:
        """A long text is sent while it is made, without a `Content-Length`, so it is never in memory as a whole."""
        rest = iter(pieces)
        start = await self._gather(rest)
        if len(start) < _WRITE_BYTES:
            await self.send(start)
        else:
            await self._start(200, {"Content-Type": _JSON})
            await self.exchange.write(start)
            await self.write(rest)

    async def start_stream(self) -> None:
        await self._start(200, _STREAM_HEADERS)

    async def write(self, pieces: Iterable[str]) -> None:
        rest = iter(pieces)
        while data := await self._gather(rest):
            await self.exchange.write(data)
            if len(data) < _WRITE_BYTES:
                break

    async def keep_alive(self, next_event: Callable[[], bytes]) -> None:
        """Offers `next_event` a turn now and then while the stream is idle. It runs until it is cancelled."""
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(limits.KEEP_ALIVE_SECONDS)
                if self.is_idle and (event := next_event()):
                    await self.exchange.write(event)

    async def fail(self, error: ApiError) -> None:
        if self._started:
            await self.exchange.write(self.failure_events(error).encode())
        elif isinstance(error, StreamedError):
            await self.start_stream()
            await self.exchange.write(error.events.encode())
        else:
            self.headers |= _ERROR_HEADERS.get(error.status, {})
            await self.send(to_json(error.body(self.exchange.path)).encode(), error.status)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self._started = True
        self._count(status)
        await self.exchange.start(status, {**self.headers, **headers})

    async def _gather(self, pieces: Iterator[str]) -> bytes:
        """Joins pieces until there is enough for one write, or until they run out."""
        gathered, size = [], 0
        for piece in pieces:
            gathered.append(piece)
            size += len(piece)
            if self.time_slice.is_over():
                await self.time_slice.wait_for_next()
            if size >= _WRITE_BYTES:
                break
        return "".join(gathered).encode()
