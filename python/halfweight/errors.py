"""The exceptions of the package. The native module raises them too."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfweight.outputs import RequestOutput


class Error(RuntimeError):
    """Every failure that halfweight reports. The message is one line that names the cause and the remedy."""


class InvalidArgument(Error, ValueError):  # noqa: N818 - the C++ class has this name
    """A bad option or request. The model is unchanged and can be used further."""


class GenerationError(Error):
    """A request failed while it ran. The others of its batch were finished, and `outputs` holds them all."""

    def __init__(self, message: str, outputs: "list[RequestOutput]") -> None:
        super().__init__(message)
        self.outputs = outputs
