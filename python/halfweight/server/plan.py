"""What reading a request to generate gives: the job, and the way to build its response."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from halfweight.outputs import Delta, RequestOutput
from halfweight.server.job import Job
from halfweight.server.model import ServedModel


class Builder(Protocol):
    """Builds one job's response: call `whole`, or for a stream `opening`, `chunk` for each delta, and `closing`."""

    def whole(self) -> Iterable[str]: ...

    def opening(self) -> bytes: ...

    def chunk(self, delta: Delta) -> bytes | Iterable[str]: ...

    def closing(self) -> Iterable[str]: ...


NewBuilder = Callable[[Job, Sequence[RequestOutput], ServedModel], Builder]


class Plan(NamedTuple):
    job: Job
    new_builder: NewBuilder
