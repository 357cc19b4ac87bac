"""OpenAI's error objects."""

from typing import Any

from halfweight.errors import EngineDeadError, Error, InvalidArgument

_LONGEST_MESSAGE = 2000  # Another library's error may quote all of a schema or a message.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        if len(message := str(self)) > _LONGEST_MESSAGE:  # The cause is at the start, and the remedy at the end.
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
