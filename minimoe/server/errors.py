"""Failures in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from minimoe.engine.limits import ContextLengthError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_MESSAGE = 1000  # a message may quote the input


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


def bad_request(error: ValueError) -> ApiError:
    if isinstance(error, ValidationError):
        # Of a union's branches, the one that got furthest says best what is wrong.
        worst = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
        path = [str(step) for step in worst["loc"] if not _names_branch(step)]
        message = worst["msg"].removeprefix("Value error, ")
        param = ".".join(path) or None
        return ApiError(400, f"{param}: {message}" if param else message, param=param)
    return ApiError(
        400, str(error), "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    )


def _names_branch(step: int | str) -> bool:
    return isinstance(step, str) and (step in ("str", "constrained-str") or "[" in step or step[:1].isupper())
