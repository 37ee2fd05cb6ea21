"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response

from inflight.errors import RequestError
from inflight.server.common.bodies import LongList, ModelBody, ShortList
from inflight.server.common.fields import REFUSED
from inflight.server.common.messages import Message
from inflight.server.common.service import Service
from inflight.server.http import Json, JsonResponse, Route
from inflight.server.openai.chat import ConversationBody

# Evaluations tokenize documents longer than the context, and then cut them.
MAX_CHARACTERS = 500_000


class TokenizeBody(ModelBody, ConversationBody):
    unsupported = {name: REFUSED[name] for name in ("chat_template", "documents")} | {
        "return_token_strs": "send the tokens to /detokenize"
    }
    prompt: str | None = None
    messages: ShortList[Message] = []
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages


class DetokenizeBody(ModelBody):
    unsupported = {"skip_special_tokens": "leave those tokens out"}
    tokens: LongList[int] = []


def routes(service: Service) -> list[Route]:
    def route(path: str, body: type[ModelBody], work: Callable[[Service, bytes], Json]) -> Route:
        async def convert(request: Request) -> Response:
            raw = await request.body()
            return await service.engine.off_loop(len(raw), lambda: JsonResponse(work(service, raw)))

        return Route("POST", path, convert, body)

    async def tokenizer_info(request: Request) -> Json:
        return _tokenizer_info(service)

    return [
        route("/tokenize", TokenizeBody, _tokenize),
        route("/detokenize", DetokenizeBody, _detokenize),
        Route("GET", "/tokenizer_info", tokenizer_info),
    ]


def _tokenize(service: Service, raw: bytes) -> Json:
    body, frontend = service.parse(TokenizeBody, raw), service.engine.frontend
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    text = body.prompt
    if text is None:
        text = service.chat.render(body.messages, [tool.function for tool in body.tools], body.variables())
    _check_length(service, len(text), "characters")
    if frontend.tokenizer.surely_longer(text, limit := max(MAX_CHARACTERS, frontend.limits.max_seq_len)):
        raise RequestError(f"The input passes the limit of {limit} tokens.", "prompt", "limit_exceeded")
    special_tokens = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    tokens = frontend.tokenizer.encode(text, special_tokens)
    return {"count": len(tokens), "max_model_len": frontend.limits.max_seq_len, "tokens": tokens}


def _detokenize(service: Service, raw: bytes) -> Json:
    body, frontend = service.parse(DetokenizeBody, raw), service.engine.frontend
    _check_length(service, len(body.tokens), "tokens")
    return {"prompt": frontend.tokenizer.decode(frontend.checked_tokens(body.tokens, "tokens"))}


def _tokenizer_info(service: Service) -> Json:
    frontend = service.engine.frontend
    pretrained = frontend.tokenizer.pretrained
    return {
        "tokenizer_class": type(pretrained).__name__,
        "model_max_length": frontend.limits.max_seq_len,
        "chat_template": frontend.chat_template(),
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **pretrained.special_tokens_map,
    }


def _check_length(service: Service, length: int, unit: str) -> None:
    frontend = service.engine.frontend
    if length > (limit := max(MAX_CHARACTERS, frontend.limits.max_seq_len * frontend.tokenizer.longest_token)):
        raise RequestError(f"The input has {length} {unit}, and the limit is {limit}.", "prompt", "limit_exceeded")
