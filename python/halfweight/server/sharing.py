"""How the requests in progress share the server, so that large ones never shut out small ones."""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from halfweight.base.fair_semaphore import FairSemaphore
from halfweight.server.errors import ApiError

T = TypeVar("T")

_RESERVE_DIVISOR = 16
_SLICE_SECONDS = 0.001
_READERS = {8 << 10: 2, 256 << 10: 2, math.inf: 1}
"""For each size of body, in bytes at most, the threads that read it. More would only compete for the GIL."""


class Budget:
    """A quantity that the requests in progress share. Its last sixteenth is a reserve.

    The reserve is closed to large requests, and to a client that holds over half of the budget. A request that is
    alone may take everything.
    """

    def __init__(self, size: int, name: str, *, small: int) -> None:
        """A request that holds more than `small` is large."""
        self.size, self._name, self._small = size, name, small
        self._used = 0
        self._used_by = collections.Counter[int | None]()

    @contextlib.contextmanager
    def share(self, client: int | None, *, large: bool = False) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes some more, or refuses the request. All returns at the end of the block.

        `client` is None if the server cannot tell its clients apart.
        """
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            is_greedy = client is not None and self._used_by[client] > self.size // 2
            is_modest = not (large or held + amount > self._small or is_greedy)
            reserve = 0 if is_modest or self._used == held else self.size // _RESERVE_DIVISOR
            if amount and self._used + amount > self.size - reserve:
                message = f"the server is full, with its limit of {self.size:,} {self._name}: try again shortly"
                raise ApiError(message, status=429, code="server_full")
            self._used += amount
            self._used_by[client] += amount
            held += amount

        try:
            yield take
        finally:
            self._used -= held
            self._used_by[client] -= held


class Admission:
    """Caps each client's requests in the engine, so that no client can fill its first-come, first-served queue."""

    def __init__(self, most_requests: int) -> None:
        self._gates = collections.defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(most_requests))
        self.waiting = 0
        """The number of completions whose requests wait for admission."""

    async def enter(self, client: int, completions: int) -> Callable[[], None]:
        """Waits for a slot, and returns the function that releases it."""
        self.waiting += completions
        try:
            await self._gates[client].acquire()
        finally:
            self.waiting -= completions
        return self._gates[client].release


class Readers:
    """The threads that parse and tokenize requests.

    A request waits only for others of about its own size, and among those in a `FairSemaphore`.
    """

    def __init__(self) -> None:
        self._pools = {size: ThreadPoolExecutor(threads, "halfweight-reader") for size, threads in _READERS.items()}
        self._queues = {size: FairSemaphore(threads) for size, threads in _READERS.items()}
        self._closed = False

    def close(self) -> None:
        """Work that has not begun fails at once, so that the process need not wait for it to exit."""
        self._closed = True

    async def run(self, work: Callable[[], T], body_bytes: int, client: int | None = None) -> T:
        """Runs `work` on a thread. If the caller is cancelled before the work has begun, the work is dropped."""

        def unless_closed() -> T:
            if self._closed:
                raise ApiError.shutting_down()
            return work()

        size_class = next(size for size in _READERS if body_bytes <= size)
        async with self._queues[size_class].slot(client):
            return await asyncio.get_running_loop().run_in_executor(self._pools[size_class], unless_closed)


class LoopIterations:
    """Numbers the event loop's iterations, and holds the queue of the tasks that have used up their `TimeSlice`."""

    def __init__(self) -> None:
        self.queue = asyncio.Lock()
        self._number, self._is_counted = 0, False

    def current(self) -> int:
        if not self._is_counted:
            self._number, self._is_counted = self._number + 1, True
            asyncio.get_running_loop().call_soon(self._end)
        return self._number

    def _end(self) -> None:
        self._is_counted = False


class TimeSlice:
    """One task's time on the event loop: about a millisecond, and then it queues behind the other busy tasks.

    The queue releases one task in each iteration of the loop, so an iteration stays short however many tasks are busy.
    """

    def __init__(self, iterations: LoopIterations) -> None:
        self._iterations = iterations
        self._iteration, self._end = 0, 0.0

    def is_over(self) -> bool:
        """Whether the slice is used up. A new one starts with the task's first call in each iteration of the loop."""
        if (current := self._iterations.current()) == self._iteration:
            return time.monotonic() > self._end
        self._iteration, self._end = current, time.monotonic() + _SLICE_SECONDS
        return False

    async def wait_for_next(self) -> None:
        async with self._iterations.queue:
            await asyncio.sleep(0)
