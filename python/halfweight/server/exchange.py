"""What the API needs of an HTTP library."""

from collections.abc import AsyncIterator, Mapping
from typing import Protocol


class Exchange(Protocol):
    """One request and its response. The task that handles it is cancelled if the client leaves."""

    method: str
    path: str
    headers: Mapping[str, str]
    """Names match in any case."""

    def body(self) -> AsyncIterator[bytes]: ...

    async def start(self, status: int, headers: Mapping[str, str]) -> None: ...

    async def write(self, data: bytes) -> None:
        """May wait for a slow client, and raises `ConnectionError` if it is gone."""
