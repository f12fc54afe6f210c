"""Failures, in the shape of the API that was asked."""

from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from minimoe.engine.limits import ContextLengthError

_SHARED_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _SHARED_TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}
_LONGEST_MESSAGE = 1000  # a message may quote the input
_UNITS = {"too_long": "entries", "string_too_long": "characters"}  # by pydantic's name for the fault


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        self.message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        self.code = code
        self.param = param and param[:_LONGEST_MESSAGE]
        super().__init__(self.message)

    def fresh(self) -> "ApiError":
        """A copy to raise. A stored error would keep its traceback's frames, and the request, in a cycle."""
        return ApiError(self.status, self.message, self.code, self.param)

    def body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        return JSONResponse(body, self.status, headers)


def bad_request(error: ValueError) -> ApiError:
    if not isinstance(error, ValidationError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(400, str(error), code)
    # Of a union's branches, one that met a limit says best what is wrong, and else the one that got furthest.
    problems = error.errors(include_input=False, include_url=False)
    worst = max(problems, key=lambda problem: (problem["type"] in _UNITS, len(problem["loc"])))
    message = worst["msg"].removeprefix("Value error, ")
    if unit := _UNITS.get(worst["type"]):
        message = f"over the limit of {worst['ctx']['max_length']} {unit}"
    param = ".".join(str(step) for step in worst["loc"] if not _names_branch(step)) or None
    return ApiError(400, f"{param!s:.200}: {message}" if param else message, param=param)


def _names_branch(step: int | str) -> bool:
    return isinstance(step, str) and (step in ("str", "constrained-str") or "[" in step or step[:1].isupper())
