"""The routes."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from minimoe.server import schemas, tokens
from minimoe.server.auth import RequireKey
from minimoe.server.delivery import Delivery
from minimoe.server.dispatch import Dispatcher
from minimoe.server.errors import ApiError
from minimoe.server.intake import Intake
from minimoe.server.jobs import ServedModel
from minimoe.server.wire import EngineLink
from minimoe.server.writers.chat import ChatWriter
from minimoe.server.writers.completions import CompletionWriter
from minimoe.server.writers.responses import ResponsesWriter
from minimoe.server.writers.writer import Writer

# Path, name, body, and what makes of that body either the reply or the writer of one.
_POST_ROUTES: Sequence[tuple[str, str, type[BaseModel], Callable[[ServedModel, Any], Writer | bytes]]] = (
    ("/v1/chat/completions", "chat_completion", schemas.ChatRequest, ChatWriter),
    ("/v1/completions", "completion", schemas.CompletionRequest, CompletionWriter),
    ("/v1/responses", "response", schemas.ResponsesRequest, ResponsesWriter),
    ("/tokenize", "tokenize", schemas.TokenizeRequest, tokens.tokenize),
    ("/detokenize", "detokenize", schemas.DetokenizeRequest, tokens.detokenize),
)
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def create_app(
    model: ServedModel, engine: EngineLink, api_key: str | None = None, allowed_origins: Sequence[str] = ()
) -> FastAPI:
    dispatcher = Dispatcher(engine, model.limits)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await dispatcher.connect()
        yield

    # FastAPI's documentation pages load their scripts from another site.
    app = FastAPI(title="minimoe", version="1", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.dispatcher = dispatcher
    _add_post_routes(app, model, dispatcher)
    _add_get_routes(app, model, dispatcher)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    if allowed_origins:  # outermost, since a browser's preflight has no key
        app.add_middleware(CORSMiddleware, allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _add_post_routes(app: FastAPI, model: ServedModel, dispatcher: Dispatcher) -> None:
    """FastAPI would parse bodies on the event loop, so `Intake` does, and the schemas are added by hand."""
    intake = Intake()
    definitions: dict[str, Any] = {}

    def add(path: str, name: str, schema: type[BaseModel], prepare: Callable[[Any], Writer | bytes]) -> None:
        async def route(request: Request) -> Response:
            arrived = time.monotonic()
            if issubclass(schema, schemas.Sampled):
                dispatcher.check_room()
            reply = await intake.read(request, schema, prepare)
            if isinstance(reply, bytes):
                return Response(reply, media_type="application/json")
            build = reply.job.build_grammar
            return Delivery(dispatcher, reply, await intake.check_grammar(build) if build else None, arrived)

        described = schema.model_json_schema(ref_template="#/components/schemas/{model}")
        definitions.update(described.pop("$defs", {}))
        body = {"required": True, "content": {"application/json": {"schema": described}}}
        app.post(path, name=name, operation_id=name, openapi_extra={"requestBody": body})(route)

    for path, name, schema, prepare in _POST_ROUTES:
        add(path, name, schema, partial(prepare, model))
    describe = app.openapi

    def openapi() -> dict[str, Any]:
        document = describe()
        document.setdefault("components", {}).setdefault("schemas", {}).update(definitions)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_get_routes(app: FastAPI, model: ServedModel, dispatcher: Dispatcher) -> None:
    page = files("minimoe.server").joinpath("chat.html").read_bytes()
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "minimoe"}
    card["max_model_len"] = model.limits.max_model_len

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        model.check_name(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        if dispatcher.failure:
            raise ApiError(503, dispatcher.failure)
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", response_class=HTMLResponse)
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):
        return ApiError(500, "the server failed on this request: its log has the cause").response()
    response = ApiError(
        error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"
    ).response()
    response.headers.update(error.headers or {})
    return response
