"""The routes. FastAPI serves those that only read, and describes them all."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from minimoe import __version__
from minimoe.server import page
from minimoe.server.access import JOB, Access, check_key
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
from minimoe.server.delivery import deliver
from minimoe.server.dispatch import Dispatcher
from minimoe.server.errors import ApiError
from minimoe.server.intake import Client, Intake

Prepare = Callable[[ServedModel, Any], Writer | bytes]  # makes of a body the reply, or the writer of one

POST_ROUTES: dict[str, tuple[str, type[Schema], Prepare]] = {
    "/v1/chat/completions": ("chat_completion", ChatRequest, ChatWriter),
    "/v1/completions": ("completion", CompletionRequest, CompletionWriter),
    "/v1/responses": ("response", ResponsesRequest, ResponsesWriter),
    "/v1/messages": ("message", MessagesRequest, MessageWriter),
    "/v1/messages/count_tokens": ("count_tokens", CountRequest, count_tokens),
    "/tokenize": ("tokenize", tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": ("detokenize", tokens.DetokenizeRequest, tokens.detokenize),
}


def create_app(
    model: ServedModel,
    dispatcher: Dispatcher,
    api_key: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    public_metrics: bool = False,
    logs_requests: bool = True,
) -> ASGIApp:
    intake = Intake()
    api = _fastapi_app(model, dispatcher)
    open_paths = {"/health", *page.FILES} | ({"/metrics"} if public_metrics else set())

    async def post(scope: Scope, receive: Receive, send: Send) -> None:
        """Plain ASGI, since FastAPI would read a body of any size, and check it on the event loop."""
        arrived = time.monotonic()
        _, schema, prepare = POST_ROUTES[scope["path"]]
        if isinstance(prepare, type):  # a writer, which will need the engine
            dispatcher.check_room()
        client = Client(receive)
        reply = await intake.read(scope, client, lambda fields: prepare(model, schema.model_validate(fields)))
        if isinstance(reply, bytes):
            return await Response(reply, media_type="application/json")(scope, receive, send)
        scope[JOB] = reply.job
        build = reply.job.build_grammar
        grammar = await intake.build_grammar(client, build) if build else None
        generation = dispatcher.start(reply.job, grammar, reply.streams, arrived, client.weight)
        await deliver(dispatcher, generation, reply, client, send)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            if api_key and path not in open_paths:
                check_key(dict(scope["headers"]), api_key)
            await (post if scope["method"] == "POST" and path in POST_ROUTES else api)(scope, receive, send)
        except ApiError as error:
            await error.response(path)(scope, receive, send)

    app: ASGIApp = route
    if allowed_origins:  # outside the key's check, since a browser's preflight has no key
        app = CORSMiddleware(app, allowed_origins, ["*"], ["*"], expose_headers=["X-Request-Id"])
    paths = {route.path for route in api.routes if isinstance(route, Route)}
    return Access(ServerErrorMiddleware(app, _error_response), dispatcher.metrics, paths, logs_requests)


def _fastapi_app(model: ServedModel, dispatcher: Dispatcher) -> FastAPI:
    app = FastAPI(
        title="minimoe",
        version="1",
        openapi_url=None,  # its own pages load scripts from another site
        responses={"4XX": {"description": "Refused: the body says why"}},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
    )
    for path, (name, schema, _) in POST_ROUTES.items():

        def described(body: schema) -> None: ...  # type: ignore[valid-type]

        app.post(path, name=name)(described)

    def get(path: str, listed: bool = True) -> Callable[[Any], Any]:
        """Health checks often ask with HEAD, which FastAPI does not add."""
        head = app.head(path, include_in_schema=False)
        return lambda endpoint: head(app.get(path, include_in_schema=listed)(endpoint))

    card = {"object": "model", "created": int(time.time()), "owned_by": "minimoe"}
    card["max_model_len"] = model.limits.max_model_len

    @get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in model.names]})

    @get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse({"id": name or model.name, **card})

    @get("/openapi.json", listed=False)
    def describe() -> Response:  # not async, so on a thread: the first call takes a second
        return JSONResponse(app.openapi())

    @get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @get("/health")
    async def health() -> Response:
        if dispatcher.failure:
            raise ApiError(503, dispatcher.failure)
        return JSONResponse({"status": "ok"})

    @get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics), media_type=CONTENT_TYPE_LATEST)

    for path in page.FILES:
        get(path, listed=path == "/")(page.chat_page)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error.response(path)
    if not isinstance(error, HTTPException):
        return ApiError(500, "the server failed on this request: its log has the cause").response(path)
    response = ApiError(error.status_code, f"{error.detail}: {request.method} {path}").response(path)
    response.headers.update(error.headers or {})
    return response
