"""The API key."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from minimoe.server.errors import ApiError

_OPEN_PATHS = ("/", "/health")


class RequireKey:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides that a client has left."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            message = "this server needs its API key, in the header Authorization: Bearer KEY"
            await ApiError(401, message, "invalid_api_key").response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()  # so that the time tells nothing of the key's length
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == b"bearer"
