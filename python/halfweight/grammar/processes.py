"""The main process's handles on the spawner and the workers. Everything here runs on the pool's event loop."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from halfweight.errors import Error, InvalidArgument
from halfweight.grammar import messages

_START = "import sys; sys.path[:] = sys.argv[1:]; from halfweight.grammar.spawner import main; main()"
_EXIT_SECONDS = 0.5
_RETRY_SECONDS = 0.01


class ProcessDiedError(Exception):
    """A process ended in place of a reply. `status` is that of `messages.Died`, or None if it is not known."""

    def __init__(self, status: int | None = None) -> None:
        self.status = status

    def by(self, number: signal.Signals) -> bool:
        return self.status == -number


class Connection:
    """A socket on which each request gets one reply. Closing it ends the process on the other side."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._owner = os.getpid()
        end.setblocking(False)

    async def ask(self, request: object) -> Any:
        try:
            with contextlib.suppress(ConnectionError):  # The reason may be waiting to be read.
                await asyncio.get_running_loop().sock_sendall(self.socket, messages.encode(request))
            (length,) = messages.LENGTH.unpack(await self._receive(messages.LENGTH.size))
            reply = pickle.loads(await self._receive(length))
        except (OSError, pickle.UnpicklingError):
            raise ProcessDiedError from None
        if isinstance(reply, messages.Died):
            raise ProcessDiedError(reply.status)
        return reply

    def has_ended(self) -> bool:
        """Whether the process has died. Only ask between requests, when nothing else can be waiting to be read."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        """Ends the process on the other side, unless the caller is a forked child that only inherited the socket."""
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    async def _receive(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self.socket, rest)):
                raise ProcessDiedError
            rest = rest[count:]
        return data


class Spawner:
    """Starts the process of `halfweight.grammar.spawner`, which is ready once `load` has returned."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *sys.path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C at the terminal is for the program alone.
            )

    async def load(self, *settings: object) -> None:
        try:
            problem = await self._connection.ask(settings)
        except ProcessDiedError:
            raise Error(
                f"the process for structured outputs did not start: see why with `{sys.executable} -c "
                "'import halfweight.grammar.spawner'`"
            ) from None
        if problem is not None:
            raise InvalidArgument(f"structured outputs cannot use this tokenizer ({problem}): name another")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def fork(self) -> Connection:
        """A connection to a new worker."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            while True:
                try:
                    socket.send_fds(self._connection.socket, [b"+"], [theirs.fileno()])
                    break
                except BlockingIOError:
                    await asyncio.sleep(_RETRY_SECONDS)
            on_error.pop_all()
        return Connection(ours)

    def close(self, *, is_ready: bool) -> None:
        """A spawner that is ready ends its workers and itself at once. One that still loads has to be killed."""
        self._connection.close()
        try:
            self._process.wait(_EXIT_SECONDS if is_ready else 0)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
