"""Each request's id, its line in the log, and its count. None of its text is logged."""

import logging
import re
import time
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minimoe.jobs.job import Job
from minimoe.server.apis.writer import new_id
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
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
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
            path = (
                scope["path"]
                if scope["path"] in self._paths
                else getattr(scope.get("route"), "path", "other")
            )
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._metrics.responses[method, path, status] += 1
            if self._logs and not (path in _POLLED and status == 200):
                line = (
                    f"{method} {path} {status} in {time.monotonic() - start:.2f} s, id {request_id.decode()}"
                )
                _log.info("%s%s", line, _summary(scope[JOB]) if JOB in scope else "")


def _summary(job: Job) -> str:
    prompt = sum(len(prompt.ids) for prompt in job.prompts)
    cached = sum(prompt.cached_tokens for prompt in job.prompts)
    generated = sum(choice.generated for choice in job.choices)
    ends = ", ".join(sorted({choice.finish_reason or "abort" for choice in job.choices}))
    return f": {prompt} prompt tokens ({cached} cached), {generated} generated, {ends}"
