"""The one way in. Every request passes the guard, reaches its route, and has any error turned into a response."""

import re
import time
from collections.abc import Awaitable, Sequence
from functools import cache

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inflight.server import admin, dashboard
from inflight.server.anthropic import routes as anthropic
from inflight.server.common.service import Service
from inflight.server.errors import HttpError, for_client
from inflight.server.guard import Guard
from inflight.server.http import Caller, Json, JsonResponse, Route, new_id
from inflight.server.openai import routes as openai
from inflight.server.openai.errors import openai_error

_REQUEST_ID = re.compile(r"[\x20-\x7e]{1,256}")
Matches = list[tuple[Route, re.Match[str]]]
_PATH_PARAMETER = {"in": "path", "required": True, "schema": {"type": "string"}}


def build_app(service: Service, on_loopback: bool) -> ASGIApp:
    routes = [route for part in (openai, anthropic, admin, dashboard) for route in part.routes(service)]
    document = cache(lambda: openapi_document(routes))

    async def openapi(request: Request) -> Json:
        return document()

    app = App([*routes, Route("GET", "/openapi.json", openapi)], service, on_loopback)
    if origins := service.settings.allowed_origin:
        return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"])
    return app


class App:
    """Plain ASGI, since each token would have to wake its stream through all the layers of a web framework."""

    def __init__(self, routes: Sequence[Route], service: Service, on_loopback: bool) -> None:
        self._routes = [(compile_path(route.path)[0], route) for route in routes]
        self._guard = Guard(service.settings, on_loopback)
        self._metrics = service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, self._guard.bounded(receive))
        given_id = request.headers.get("x-request-id", "")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else new_id("req_")
        at_path = self._routes_at(scope["path"])

        def send_with_id(message: Message) -> Awaitable[None]:  # no coroutine of its own: every token passes here
            if "status" in message:
                self._metrics.responded(message["status"])
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            return send(message)

        try:
            scope["caller"] = Caller(request_id, self._guard.admit(request), time.monotonic())
            result = await self._dispatch(request, at_path)
            await (JsonResponse(result) if isinstance(result, dict) else result)(scope, receive, send_with_id)
        except Exception as error:
            await _error_response(error, at_path)(scope, receive, send_with_id)

    def _routes_at(self, path: str) -> Matches:
        return [(route, found) for pattern, route in self._routes if (found := pattern.fullmatch(path))]

    async def _dispatch(self, request: Request, at_path: Matches) -> Response | Json:
        for route, found in at_path:
            if request.method in route.methods:
                request.scope["path_params"] = found.groupdict()
                return await route.handler(request)
        if at_path:
            refusal = _error_response(HttpError(405, "Method Not Allowed. /openapi.json lists the routes."), at_path)
            refusal.headers["allow"] = ", ".join(method for route, _ in at_path for method in route.methods)
            return refusal
        if self._routes_at(path := request.scope["path"].rstrip("/")):
            return RedirectResponse(request.url.replace(path=path))
        raise HttpError(404, "Not Found. /openapi.json lists the routes.")


def _error_response(error: Exception, at_path: Matches) -> Response:
    return next((route.on_error for route, _ in at_path if route.on_error), openai_error)(for_client(error))


def openapi_document(routes: Sequence[Route]) -> Json:
    paths: Json = {}
    schemas: Json = {}
    for route in routes:
        _, path, parameters = compile_path(route.path)
        name = route.body.__name__.removesuffix("Body") if route.body else route.handler.__name__
        operation = paths.setdefault(path, {})[route.method.lower()] = {
            "summary": name.replace("_", " ").title(),
            "operationId": re.sub(r"\W", "_", f"{name}{path}_{route.method.lower()}"),
            "parameters": [{"name": each, **_PATH_PARAMETER} for each in parameters],
            "responses": {"200": {"description": "Successful Response"}},
        }
        if route.body:
            schema = route.body.model_json_schema(ref_template="#/components/schemas/{model}")
            schemas |= schema.pop("$defs", {})
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    info = {"title": "inflight", "version": "0.1.0"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}
