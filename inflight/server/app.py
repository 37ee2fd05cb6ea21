"""The routes."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from inflight.errors import InflightError
from inflight.server.bodies import SchedulerBody
from inflight.server.dashboard import add_dashboard
from inflight.server.errors import HttpError, Json, as_told
from inflight.server.guard import Guard
from inflight.server.http import AnswerResponse, JsonResponse, error_response, read_body
from inflight.server.openai import encoders, tokens
from inflight.server.openai.chat import ChatView
from inflight.server.openai.completions import CompletionView
from inflight.server.openai.responses import ResponsesView
from inflight.server.service import Service
from inflight.server.view import View

Handler = Callable[[Request], Awaitable[Response]]
VIEWS: dict[str, type[View]] = {
    "/v1/chat/completions": ChatView,
    "/v1/completions": CompletionView,
    "/v1/responses": ResponsesView,
}


class App(FastAPI):
    """Handlers read their own bodies, so that a large one is parsed off the event loop."""

    def __init__(self) -> None:
        # The documentation pages would load scripts from elsewhere.
        super().__init__(title="inflight", docs_url=None, redoc_url=None, default_response_class=JsonResponse)
        self._schemas: Json = {}
        self._direct: dict[tuple[str, str], Handler] = {}
        self.add_exception_handler(InflightError, _refusal)
        self.add_exception_handler(HTTPException, _refusal)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Those handlers need nothing of the framework, through whose dozen layers each token would wake its stream."""
        if (handler := self._direct.get((scope["method"], scope["path"]))) is None:
            await super().__call__(scope, receive, send)
            return
        try:
            response = await handler(Request(scope, receive))
            await response(scope, receive, send)
        except Exception as error:
            await error_response(as_told(error))(scope, receive, send)

    def add_with_body(self, method: str, path: str, body: type[BaseModel], handler: Handler) -> None:
        self._direct[method, path] = handler
        schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
        self._schemas |= schema.pop("$defs", {})
        described = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
        name = body.__name__.removesuffix("Body")
        self.add_api_route(path, handler, methods=[method], name=name, response_model=None, openapi_extra=described)

    def openapi(self) -> Json:
        document = super().openapi()
        return document | {"components": {"schemas": document["components"]["schemas"] | self._schemas}}


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = error_response(HttpError(error.status_code, f"{error.detail}. /openapi.json lists the routes."))
        refusal.headers.update(error.headers or {})
        return refusal
    assert isinstance(error, InflightError)
    return error_response(error)


def build_app(service: Service, on_loopback: bool) -> ASGIApp:
    app = App()
    for add_routes in (_add_generation, _add_encoders, _add_tokens, _add_status, _add_admin, add_dashboard):
        add_routes(app, service)
    guarded = Guard(app, service, on_loopback)
    if origins := service.settings.allowed_origin:
        return CORSMiddleware(
            guarded, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
        )
    return guarded


def _add_generation(app: App, service: Service) -> None:
    def handler(view: type[View]) -> Handler:
        async def generate(request: Request) -> Response:
            return AnswerResponse(await service.answer(view, await read_body(request), request.scope["caller"]))

        return generate

    for path, view in VIEWS.items():
        app.add_with_body("POST", path, view.body_type, handler(view))


def _add_encoders(app: App, service: Service) -> None:
    for path, body in encoders.BODIES.items():
        app.add_with_body("POST", path, body, encoders.handler(service, body))


def _add_tokens(app: App, service: Service) -> None:
    def handler(work: Callable[[Service, bytes], Json]) -> Handler:
        async def convert(request: Request) -> Response:
            raw = await read_body(request)
            return await service.engine.off_loop(len(raw), lambda: JsonResponse(work(service, raw)))

        return convert

    app.add_with_body("POST", "/tokenize", tokens.TokenizeBody, handler(tokens.tokenize))
    app.add_with_body("POST", "/detokenize", tokens.DetokenizeBody, handler(tokens.detokenize))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return tokens.tokenizer_info(service)


def _add_status(app: App, service: Service) -> None:
    def card(name: str) -> Json:
        facts = {"root": service.settings.model, "max_model_len": service.engine.frontend.limits.max_seq_len}
        return {"id": name, "object": "model", "created": service.started, "owned_by": "inflight", **facts}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card(name) for name in service.settings.model_names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        service.check_model(name)
        return card(name)

    @app.get("/health")
    async def health() -> Json:
        service.engine.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=service.metrics.media_type)


def _add_admin(app: App, service: Service) -> None:
    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Json:
        await service.engine.reset_prefix_cache()
        return {"success": True}

    @app.get("/admin/scheduler")
    async def scheduler() -> Json:
        return await service.engine.reconfigure({})

    async def reconfigure(request: Request) -> Response:
        body = SchedulerBody.parse(await read_body(request))
        return JsonResponse(await service.engine.reconfigure(body.model_dump(exclude_unset=True)))

    app.add_with_body("PUT", "/admin/scheduler", SchedulerBody, reconfigure)
