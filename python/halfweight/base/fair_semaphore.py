"""A semaphore that is fair between clients. Requests wait in one to be parsed, and grammars to be compiled."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable


class _Queue:
    """The waiters of one client."""

    def __init__(self) -> None:
        self.waiters = OrderedDict[asyncio.Future[None], None]()
        self.serves_newest = True


class FairSemaphore:
    """A semaphore under which a flood of waiters does not hold up a newcomer.

    The clients take turns. Clients cannot always be told apart, so within one the newest waiter and the oldest
    alternate: a newcomer passes the flood, and nobody waits for more than twice the number that were ahead of it.
    """

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._queues: dict[Hashable, _Queue] = {}  # The client whose turn is next comes first.

    @contextlib.asynccontextmanager
    async def slot(self, client: Hashable) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        queue = self._queues.setdefault(client, _Queue())
        queue.waiters[turn] = None
        self._hand_out()
        try:
            await asyncio.shield(turn)
            yield
        finally:
            if turn.done():
                self._free += 1
                self._hand_out()
            else:
                del queue.waiters[turn]
                if not queue.waiters:
                    del self._queues[client]

    def _hand_out(self) -> None:
        while self._free and self._queues:
            queue = self._queues.pop(client := next(iter(self._queues)))
            turn, _ = queue.waiters.popitem(last=queue.serves_newest)
            queue.serves_newest = not queue.serves_newest
            if queue.waiters:
                self._queues[client] = queue
            self._free -= 1
            turn.set_result(None)
