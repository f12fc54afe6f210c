"""The routes."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from minimoe.server import openapi, schemas, tokens
from minimoe.server.auth import RequireKey
from minimoe.server.delivery import deliver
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
    dispatcher, intake = Dispatcher(engine, model.limits), Intake()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await dispatcher.connect()
        yield

    routes = [
        Route(path, _Post(dispatcher, intake, schema, partial(prepare, model)), methods=["POST"], name=name)
        for path, name, schema, prepare in _POST_ROUTES
    ]
    routes += _get_routes(model, dispatcher)
    routes.append(openapi.route(routes, {path: schema for path, _, schema, _ in _POST_ROUTES}))
    app = FastAPI(lifespan=lifespan, openapi_url=None)  # its own pages load scripts from another site
    app.routes.extend(routes)
    app.state.dispatcher = dispatcher
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    if allowed_origins:  # outermost, since a browser's preflight has no key
        app.add_middleware(CORSMiddleware, allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _Post:
    """Plain ASGI, since all that runs before the engine has the request delays its first token."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        intake: Intake,
        schema: type[BaseModel],
        prepare: Callable[[Any], Writer | bytes],
    ) -> None:
        self._dispatcher, self._intake, self._schema, self._prepare = dispatcher, intake, schema, prepare
        self._generates = issubclass(schema, schemas.Sampled)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        if self._generates:
            self._dispatcher.check_room()
        reply = await self._intake.read(scope, receive, self._schema, self._prepare)
        if isinstance(reply, bytes):
            return await Response(reply, media_type="application/json")(scope, receive, send)
        build = reply.job.build_grammar
        grammar = await self._intake.build_grammar(build) if build else None
        await deliver(self._dispatcher, reply, grammar, arrived, scope, receive, send)


def _get_routes(model: ServedModel, dispatcher: Dispatcher) -> list[Route]:
    page = files("minimoe.server").joinpath("chat.html").read_bytes()
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "minimoe"}
    card["max_model_len"] = model.limits.max_model_len

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def retrieve_model(request: Request) -> Response:
        model.check_name(request.path_params["name"])
        return JSONResponse(card)

    async def health(request: Request) -> Response:
        if dispatcher.failure:
            raise ApiError(503, dispatcher.failure)
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def chat_page(request: Request) -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", retrieve_model),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/", chat_page),
    ]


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
