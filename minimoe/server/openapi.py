"""/openapi.json."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


def route(described: Sequence[Route], bodies: Mapping[str, type[BaseModel]]) -> Route:
    """Describes these routes. Those whose path has a body are POST, and the others GET."""
    paths: dict[str, Any] = {}
    definitions: dict[str, Any] = {}
    for each in described:
        operation: dict[str, Any] = {"operationId": each.name, "responses": {"200": {"description": "OK"}}}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in each.param_convertors
        ]
        if body := bodies.get(each.path):
            schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
            definitions |= schema.pop("$defs", {})
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[each.path_format] = {"post" if body else "get": operation}
    info = {"title": "minimoe", "version": "1"}
    document = {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": definitions}}

    async def describe(request: Request) -> Response:
        return JSONResponse(document)

    return Route("/openapi.json", describe)
