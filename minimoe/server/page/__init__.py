"""The chat page: static files, which hold no secret and so need no API key."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
_POLICY += "frame-ancestors 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}

FILES = {f"/page/{name}": name for name in ("style.css", "chat.js", "api.js", "markdown.js")}
FILES["/"] = "index.html"


def chat_page(request: Request) -> Response:
    name = FILES[request.scope["path"]]
    content = files(__name__).joinpath(name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])
