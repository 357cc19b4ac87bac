"""Errors for clients, as OpenAI's and Anthropic's error objects."""

from typing import Any

from halfweight.errors import EngineDeadError, Error, InvalidArgument

_LONGEST_MESSAGE = 2000  # Another library's error may quote all of a schema or a message.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_TYPES, 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ApiError(Error):
    """An error to send to the client. It may quote the request, so it is never logged."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case InvalidArgument():
                return cls(str(error))
            case EngineDeadError():
                return cls(str(error), status=503, code="engine_stopped")
            case Error():
                return cls(str(error), status=500)
        return cls(f"the server failed with a {type(error).__name__}: its log says where", status=500)

    @classmethod
    def shutting_down(cls) -> "ApiError":
        return cls("the server is shutting down: try another", status=503, code="shutting_down")

    def body(self, path: str) -> dict[str, Any]:
        """The response's JSON, in the form of the API that `path` belongs to."""
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": self.as_anthropic()}
        return {"error": self.as_openai()}

    def as_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"message": self._message(), "type": kind, "param": self.param, "code": self.code}

    def as_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": kind, "message": self._message()}

    def _message(self) -> str:
        if len(message := str(self)) > _LONGEST_MESSAGE:  # The cause is at the start, and the remedy at the end.
            return f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        return message


class ContextExceededError(ApiError):
    """A prompt that leaves no room for the output."""

    def __init__(self, message: str, param: str, length: str) -> None:
        super().__init__(message, param, code="context_length_exceeded")
        self.length = length
        """The prompt's tokens, as `PromptTooLong` words them."""


class StreamedError(ApiError):
    """A refusal that its API sends as a whole stream of `events`, with the status 200."""

    def __init__(self, cause: ApiError, events: str) -> None:
        super().__init__(str(cause), cause.param, status=cause.status, code=cause.code)
        self.events = events
