"""The queue in which requests wait to be read, and grammars to be compiled."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable


class _Line:
    """The waiters of one client."""

    def __init__(self) -> None:
        self.waiters = OrderedDict[asyncio.Future[None], None]()
        self.serves_newest = True


class FairSemaphore:
    """A semaphore under which a flood of waiters does not hold up a newcomer.

    The clients take turns. Clients cannot always be told apart, so within one the newest waiter and the oldest
    alternate: a newcomer passes the flood, and nobody waits for more than twice the number that were ahead of it.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._lines: dict[Hashable, _Line] = {}  # The client whose turn is next comes first.

    @contextlib.asynccontextmanager
    async def slot(self, client: Hashable) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(client, _Line())
        line.waiters[turn] = None
        self._hand_out()
        try:
            await asyncio.shield(turn)
            yield
        finally:
            if turn.done():
                self._free += 1
                self._hand_out()
            else:
                del line.waiters[turn]
                if not line.waiters:
                    del self._lines[client]

    def _hand_out(self) -> None:
        while self._free and self._lines:
            line = self._lines.pop(client := next(iter(self._lines)))
            turn, _ = line.waiters.popitem(last=line.serves_newest)
            line.serves_newest = not line.serves_newest
            if line.waiters:
                self._lines[client] = line
            self._free -= 1
            turn.set_result(None)
