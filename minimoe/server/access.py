"""Each request's key, its id, its line in the log, and its count. None of its text is logged."""

import hmac
import logging
import re
import time
from collections.abc import Awaitable, Sequence
from hashlib import sha256

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minimoe.jobs.job import Job
from minimoe.server.apis.writer import new_id
from minimoe.server.errors import ApiError
from minimoe.server.metrics import Metrics

JOB = "minimoe.job"  # the key in a request's scope under which its route leaves the job
_log = logging.getLogger("minimoe.requests")
_POLLED = ("/health", "/metrics")  # logged only when they fail
_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_PLAIN_ID = re.compile(rb"[!-~]{1,128}")
_CLIENT_LEFT = 499  # as nginx has it


class Access:
    """The outermost layer, so that it sees refusals and failures too."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: set[str], logs: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._paths = paths
        self._logs = logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        request_id = given if _PLAIN_ID.fullmatch(given) else new_id("req_").encode()
        status = _CLIENT_LEFT

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # A client may make up any path or method, and each would be a new series.
            path = scope["path"]
            if path not in self._paths:
                path = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._metrics.responses[method, path, status] += 1
            if self._logs and not (path in _POLLED and status == 200):
                timing = f"{method} {path} {status} in {time.monotonic() - start:.2f} s"
                _log.info("%s, id %s%s", timing, request_id.decode(), _summary(scope.get(JOB)))


def _summary(job: Job | None) -> str:
    if job is None:
        return ""
    prompt, cached, generated, _ = job.token_counts()
    ends = ", ".join(sorted({choice.finish_reason or "abort" for choice in job.choices}))
    return f": {prompt} prompt tokens ({cached} cached), {generated} generated, {ends}"


def check_key(headers: dict[bytes, bytes], keys: Sequence[str]) -> None:
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    for given in bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""):
        digest = sha256(given.strip()).digest()  # so that the time tells nothing of the key's length
        if any(hmac.compare_digest(digest, sha256(key.encode()).digest()) for key in keys):
            return
    message = "this server needs its API key, in the header Authorization: Bearer KEY, or x-api-key: KEY"
    raise ApiError(401, message, "invalid_api_key")
