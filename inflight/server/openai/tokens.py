"""POST /tokenize and /detokenize, and GET /tokenizer_info, as vLLM has them."""

from starlette.requests import Request

from inflight.errors import RequestError
from inflight.server.common.answer import converting_route
from inflight.server.common.bodies import LongList, ModelBody, ShortList
from inflight.server.common.fields import REFUSED
from inflight.server.common.messages import Message
from inflight.server.common.service import Service
from inflight.server.http import Json, Route
from inflight.server.openai.chat import ChatConversation


class TokenizeBody(ModelBody, ChatConversation):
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
    async def tokenizer_info(request: Request) -> Json:
        return _tokenizer_info(service)

    return [
        converting_route(service, "/tokenize", TokenizeBody, _tokenize),
        converting_route(service, "/detokenize", DetokenizeBody, _detokenize),
        Route("GET", "/tokenizer_info", tokenizer_info),
    ]


def _tokenize(service: Service, body: TokenizeBody) -> Json:
    frontend = service.engine.frontend
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Give either prompt or messages.", "prompt")
    text = body.prompt
    if text is None:
        text, _ = service.chat(body).prompt(body, body.messages)
    special_tokens = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    tokens = service.tokenize(text, special_tokens)
    return {"count": len(tokens), "max_model_len": frontend.limits.max_seq_len, "tokens": tokens}


def _detokenize(service: Service, body: DetokenizeBody) -> Json:
    frontend = service.engine.frontend
    service.check_length(len(body.tokens), "tokens")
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
