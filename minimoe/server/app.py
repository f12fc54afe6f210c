"""The routes."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, cast

from fastapi import FastAPI
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from minimoe import __version__
from minimoe.server import page
from minimoe.server.access import JOB, Access
from minimoe.server.apis import tokens
from minimoe.server.apis.messages.schema import CountRequest, MessagesRequest
from minimoe.server.apis.messages.translation import count_tokens
from minimoe.server.apis.messages.writer import MessageWriter
from minimoe.server.apis.model import ServedModel
from minimoe.server.apis.openai.schema import ChatRequest, CompletionRequest
from minimoe.server.apis.openai.writer import ChatWriter, CompletionWriter
from minimoe.server.apis.responses.schema import ResponsesRequest
from minimoe.server.apis.responses.writer import ResponsesWriter
from minimoe.server.apis.schema import Schema
from minimoe.server.apis.writer import Writer
from minimoe.server.auth import RequireKey
from minimoe.server.delivery import deliver
from minimoe.server.dispatch import Dispatcher
from minimoe.server.errors import ApiError
from minimoe.server.intake import Client, Intake
from minimoe.server.process.link import EngineProcess

Prepare = Callable[[ServedModel, Any], Writer | bytes]  # makes of a body the reply, or the writer of one

POST_ROUTES: Sequence[tuple[str, str, type[Schema], Prepare]] = (
    ("/v1/chat/completions", "chat_completion", ChatRequest, ChatWriter),
    ("/v1/completions", "completion", CompletionRequest, CompletionWriter),
    ("/v1/responses", "response", ResponsesRequest, ResponsesWriter),
    ("/v1/messages", "message", MessagesRequest, MessageWriter),
    ("/v1/messages/count_tokens", "count_tokens", CountRequest, count_tokens),
    ("/tokenize", "tokenize", tokens.TokenizeRequest, tokens.tokenize),
    ("/detokenize", "detokenize", tokens.DetokenizeRequest, tokens.detokenize),
)


def create_app(
    model: ServedModel,
    engine: EngineProcess,
    api_key: str | Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    public_metrics: bool = False,
    logs_requests: bool = True,
) -> FastAPI:
    dispatcher = Dispatcher(engine)
    dispatcher.metrics.model_name = model.name
    intake = Intake()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await dispatcher.connect()
        yield

    async def post(body: type[Schema], prepare: Prepare, scope: Scope, receive: Receive, send: Send) -> None:
        """Plain ASGI, since FastAPI would read a body of any size, and check it on the event loop."""
        arrived = time.monotonic()
        if isinstance(prepare, type):  # a writer, which will need the engine
            dispatcher.check_room()
        client = Client(receive)
        reply = await intake.read(scope, client, lambda fields: prepare(model, body.model_validate(fields)))
        if isinstance(reply, bytes):
            return await Response(reply, media_type="application/json")(scope, receive, send)
        scope[JOB] = reply.job
        build = reply.job.build_grammar
        grammar = await intake.build_grammar(client, build) if build else None
        generation = dispatcher.start(reply.job, grammar, reply.streams, arrived, client.weight)
        await deliver(dispatcher, generation, reply, client, send)

    app = FastAPI(
        title="minimoe",
        version="1",
        lifespan=lifespan,
        openapi_url=None,  # its own pages load scripts from another site
        responses={"4XX": {"description": "Refused: the body says why"}},
        generate_unique_id_function=lambda route: route.name,
    )
    for path, name, schema, prepare in POST_ROUTES:
        app.add_api_route(path, _taking(schema), methods=["POST"], name=name)
        cast(APIRoute, app.routes[-1]).app = partial(post, schema, prepare)
    _add_get_routes(app, model, dispatcher)
    app.state.dispatcher = dispatcher
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if api_key:
        app.add_middleware(RequireKey, keys=api_key, also_open=["/metrics"] if public_metrics else [])
    if allowed_origins:  # outside the key's check, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id"],
        )
    paths = {route.path for route in app.routes if isinstance(route, Route)}
    app.middleware_stack = Access(app.build_middleware_stack(), dispatcher.metrics, paths, logs_requests)
    return app


def _taking(schema: type[Schema]) -> Callable[..., None]:
    """An endpoint from which FastAPI describes a route in /openapi.json. It is never called."""

    def endpoint(body: schema) -> None: ...  # type: ignore[valid-type]

    return endpoint


def _add_get_routes(app: FastAPI, model: ServedModel, dispatcher: Dispatcher) -> None:
    card = {"object": "model", "created": int(time.time()), "owned_by": "minimoe"}
    card["max_model_len"] = model.limits.max_model_len

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [{"id": name, **card} for name in (model.name, *model.aliases)]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse({"id": name or model.name, **card})

    @app.get("/openapi.json", include_in_schema=False)
    def describe() -> Response:  # not async, so on a thread: the first call takes a second
        return JSONResponse(app.openapi())

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/health")
    async def health() -> Response:
        if dispatcher.failure:
            raise ApiError(503, dispatcher.failure)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def chat_page() -> Response:
        return page.response("index.html")

    app.routes.extend(page.file_routes())

    for route in list(app.routes):  # health checks often ask with HEAD, which FastAPI does not add
        if isinstance(route, APIRoute) and route.methods == {"GET"}:
            app.head(route.path, include_in_schema=False)(route.endpoint)


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error.response(path)
    if not isinstance(error, HTTPException):
        return ApiError(500, "the server failed on this request: its log has the cause").response(path)
    message = f"{error.detail}: {request.method} {path}"
    response = ApiError(error.status_code, message).response(path)
    response.headers.update(error.headers or {})
    return response
