"""The API key."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from minimoe.server import page
from minimoe.server.errors import ApiError

_OPEN_PATHS = ("/", "/health", *page.FILES)


class RequireKey:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides that a client has left."""

    def __init__(self, app: ASGIApp, keys: str | Sequence[str], also_open: Sequence[str]) -> None:
        self._app = app
        self._digests = [
            hashlib.sha256(key.encode()).digest() for key in ([keys] if isinstance(keys, str) else keys)
        ]
        self._open_paths = {*_OPEN_PATHS, *also_open}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            message = (
                "this server needs its API key, in the header Authorization: Bearer KEY, or x-api-key: KEY"
            )
            await ApiError(401, message, "invalid_api_key").response(scope["path"])(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        given = [bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        # Digests are compared, so that the time tells nothing of the key's length.
        digests = [hashlib.sha256(key.strip()).digest() for key in given]
        return any(hmac.compare_digest(digest, each) for digest in digests for each in self._digests)
