"""The protocol's routes."""

from starlette.requests import Request

from inflight.server.common.answer import converting_route, generation_route
from inflight.server.common.service import Service
from inflight.server.common.view import View
from inflight.server.http import Json, Route
from inflight.server.openai import encoders, tokens
from inflight.server.openai.chat import ChatView
from inflight.server.openai.completions import CompletionView
from inflight.server.openai.items import ResponsesBody
from inflight.server.openai.responses import ResponsesView, fitting_turn

VIEWS: dict[str, type[View]] = {
    "/v1/chat/completions": ChatView,
    "/v1/completions": CompletionView,
    "/v1/responses": ResponsesView,
}


def routes(service: Service) -> list[Route]:
    def described(name: str) -> Json:
        settings = service.settings
        facts: Json = {"max_model_len": service.engine.frontend.limits.max_seq_len}
        path = settings.adapter_paths.get(name)
        facts |= {"root": path, "parent": settings.model_names[0]} if path else {"root": settings.model}
        return {"id": name, "object": "model", "created": service.started, "owned_by": "inflight", **facts}

    async def models(request: Request) -> Json:
        return {"object": "list", "data": [described(name) for name in service.settings.model_names]}

    async def model(request: Request) -> Json:
        service.check_model(name := request.path_params["name"])
        return described(name)

    return [
        *(generation_route(service, path, view) for path, view in VIEWS.items()),
        converting_route(service, "/v1/responses/input_tokens", ResponsesBody, _input_tokens),
        *encoders.routes(service),
        *tokens.routes(service),
        Route("GET", "/v1/models", models),
        Route("GET", "/v1/models/{name:path}", model),
    ]


def _input_tokens(service: Service, body: ResponsesBody) -> Json:
    tokens = service.tokenize(fitting_turn(service.chat(body), body).text)
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}
