"""POST /v1/messages and /v1/messages/count_tokens."""

from json.encoder import encode_basestring_ascii

from starlette.responses import Response

from inflight.engine.outputs import Output
from inflight.errors import InflightError, RequestError
from inflight.server.anthropic.bodies import CountTokensBody, MessagesBody
from inflight.server.common.answer import converting_route, generation_route
from inflight.server.common.bodies import object_so_far
from inflight.server.common.conversation import Chat
from inflight.server.common.reply import Part
from inflight.server.common.service import Service
from inflight.server.common.view import View
from inflight.server.errors import status_of
from inflight.server.http import Json, Route, error_response, event, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# For each kind of part that has text: its delta's type, and the field that holds it.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessagesView(View):
    body_type = MessagesBody
    id_prefix = "msg_"

    def __init__(self, body: MessagesBody, model: str, chat: Chat) -> None:
        super().__init__(body, model, chat)
        self._parser = self.ask(chat.turn(body), body.max_tokens).parser()
        self._blocks = 0
        self._open: str | None = None  # the kind of the last block's deltas
        self._frame: list[bytes] = []  # the bytes before and after the text in such a delta
        self._started = False

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        blocks: list[Json] = []
        for part in self._parser.feed(output.text, True):
            if part.kind == "arguments":
                blocks[-1]["input"] = object_so_far(part.text)
            else:
                blocks.append(_block(part))
        return self._message(output) | {"content": blocks, "timings": self.timings} | self._ending(output)

    def events(self, delta: Output) -> bytes:
        if self._parser.is_verbatim and self._open == "content" and not delta.finish_reason:  # the path of most tokens
            return encode_basestring_ascii(delta.text).encode().join(self._frame)
        events = [] if self._started else [event("message_start", message=self._message(delta))]
        self._started = True
        for part in self._parser.feed(delta.text, delta.finish_reason is not None):
            if part.kind != self._open:
                events += [self._end_block(), self._begin_block(part)]
            if part.kind != "call":
                events.append(encode_basestring_ascii(part.text).encode().join(self._frame))
        if delta.finish_reason:
            ending = event("message_delta", delta=self._ending(delta), usage=self._usage(delta), timings=self.timings)
            events += [self._end_block(), ending, event("message_stop")]
        return b"".join(events)

    def failure(self, error: InflightError) -> bytes:
        return event("error", error=_error(error))

    def _begin_block(self, part: Part) -> bytes:
        index, is_call = self._blocks, part.kind == "call"
        self._blocks, self._open = index + 1, "arguments" if is_call else part.kind
        kind, field = _DELTAS[self._open]
        self._frame = event("content_block_delta", index=index, delta={"type": kind, field: ""}).split(b'""')
        return event("content_block_start", index=index, content_block=_block(part if is_call else Part(part.kind, "")))

    def _end_block(self) -> bytes:
        return event("content_block_stop", index=self._blocks - 1) if self._open else b""

    def _message(self, delta: Output) -> Json:
        about = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return about | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(delta)}

    def _ending(self, delta: Output) -> Json:
        reason = "tool_use" if self._parser.calls and not self._parser.in_call else "end_turn"
        if delta.finish_reason == "length":
            reason = "max_tokens" if self.generated >= self.body.max_tokens else "model_context_window_exceeded"
        elif delta.stop_string and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, delta: Output) -> Json:
        """Unlike OpenAI's, `input_tokens` leaves out the cache hits."""
        return {
            "input_tokens": len(self.prompts[0]) - delta.cached_tokens,
            "cache_read_input_tokens": delta.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated,
        }


def _block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": part.text, "input": {}}
    if part.kind == "reasoning":  # nothing checks the signature, but some clients send back only thinking that has one
        return {"type": "thinking", "thinking": part.text, "signature": "unsigned"}
    return {"type": "text", "text": part.text}


def _error(error: InflightError) -> Json:
    status = status_of(error)
    # Claude Code shortens its conversation when it reads these words.
    too_long = isinstance(error, RequestError) and error.code == "context_length_exceeded"
    kind = "api_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": kind, "message": f"prompt is too long: {error}" if too_long else str(error)}


def _refusal(error: InflightError) -> Response:
    return error_response(error, {"type": "error", "error": _error(error)})


def _count_tokens(service: Service, body: CountTokensBody) -> Json:
    return {"input_tokens": len(service.tokenize(service.chat(body).turn(body).text))}


def routes(service: Service) -> list[Route]:
    generate = generation_route(service, "/v1/messages", MessagesView)
    count = converting_route(service, "/v1/messages/count_tokens", CountTokensBody, _count_tokens)
    return [each._replace(on_error=_refusal) for each in (generate, count)]
