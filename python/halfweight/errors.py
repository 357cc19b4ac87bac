"""The exceptions of the package. The native module raises them too."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfweight.outputs import RequestOutput


class Error(RuntimeError):
    """Every failure that halfweight reports. The message is one line that names the cause and the remedy."""


class InvalidArgument(Error, ValueError):  # noqa: N818 - the C++ class has this name
    """A bad option or request. The model is unchanged and can be used further."""


class OutOfMemory(Error):  # noqa: N818 - the C++ class has this name
    """The host or the GPU has too little free memory."""


class EngineDeadError(Error):
    """The device failed or the engine was shut down, so it takes no more requests."""


class GenerationError(Error):
    """A request failed while it ran. The others of its batch were finished, and `outputs` holds them all."""

    def __init__(self, message: str, outputs: "list[RequestOutput]") -> None:
        super().__init__(message)
        self.outputs = outputs


def first_line(error: Exception) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def about_prompt(number: int, count: int, cause: object) -> str:
    return f"{cause}" if count == 1 else f"prompt {number}: {cause}"


@contextlib.contextmanager
def naming_prompt(number: int, count: int) -> Iterator[None]:
    """Adds the prompt's number to an `InvalidArgument` raised in the block, if the batch has several prompts."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(about_prompt(number, count, error)) from error.__cause__
