"""POST /v1/responses, without stored state."""

import bisect
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from inflight.engine.outputs import Output
from inflight.errors import InflightError, RequestError
from inflight.server.common.bodies import object_so_far
from inflight.server.common.conversation import Chat, Turn
from inflight.server.common.messages import Message
from inflight.server.common.reply import Part
from inflight.server.common.template import MAX_RENDER_SECONDS
from inflight.server.common.view import View
from inflight.server.http import Json, event, new_id
from inflight.server.openai.errors import error_body
from inflight.server.openai.items import ResponsesBody

ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "metadata", "temperature", "top_p", "truncation"}


def fitting_turn(chat: Chat, body: ResponsesBody) -> Turn:
    """With `truncation`, a conversation that is too long loses its oldest turns, until there is room for an answer."""
    messages, limit = body.turns(), chat.frontend.limits.max_seq_len
    deadline = time.thread_time() + 2 * MAX_RENDER_SECONDS

    def since(cut: int) -> Sequence[Message]:
        """Instructions stay, and so does the user's turn that the rest answers."""
        asking = max((place for place in range(cut + 1) if messages[place].role == "user"), default=cut)
        stays = ("system", "developer")
        return [each for place, each in enumerate(messages) if place >= cut or place == asking or each.role in stays]

    def length(cut: int) -> float:
        if time.thread_time() > deadline:
            raise RequestError("The input takes too long to truncate: send fewer items.", "input", "limit_exceeded")
        try:
            return len(chat.frontend.encode(chat.turn(body, since(cut)).text, special_tokens=False))
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return math.inf

    if body.truncation == "disabled" or length(0) < limit:
        return chat.turn(body, messages)
    room = limit - min(body.max_output_tokens or limit, limit // 4)
    cuts = [place for place, each in enumerate(messages) if each.role in ("user", "assistant")] or [0]
    first = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: length(cut) <= room)
    return chat.turn(body, since(cuts[first]))


class TextKind(NamedTuple):
    """How text of one kind is laid out."""

    id_prefix: str
    item: Json
    part: Json
    event_extras: Json


TEXT_KINDS = {
    "content": TextKind(
        "msg_", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}
    ),
    "reasoning": TextKind("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {}),
}


class ResponsesView(View):
    """An unstreamed answer is built by the same events as a stream, which are then not sent."""

    body_type = ResponsesBody
    id_prefix = "resp_"

    def __init__(self, body: ResponsesBody, model: str, chat: Chat) -> None:
        super().__init__(body, model, chat)
        if "message.output_text.logprobs" in body.include:
            raise RequestError("logprobs are not supported here: use /v1/chat/completions.", "include")
        turn = fitting_turn(chat, body)
        self._parser = self.ask(turn, body.max_output_tokens).parser()
        text_format = {"type": "text"} | body.text.format.model_dump(by_alias=True, exclude_unset=True)
        self._echoed = body.model_dump(include=ECHOED) | {"text": {"format": text_format}}
        self._echoed |= body.model_dump(include={"tools", "tool_choice", "reasoning"}, exclude_unset=True)
        if body.tool_choice.names is None:
            self._echoed["tool_choice"] = body.tool_choice.type
        self._arguments = ""  # of a custom tool's call, whose input is their one value
        self._numbers = itertools.count()
        self._events: list[bytes] = []
        self._items: list[Json] = []
        self._open: str | None = None  # the kind of the last item, until it is done
        self._status = "queued"
        self._reasoning_tokens = 0

    def whole(self, outputs: list[Output]) -> Json:
        self.events(outputs[0])
        return self._response()

    def events(self, delta: Output) -> bytes:
        self._events = []
        if self._status == "queued":
            self._status = "in_progress"
            self._emit("response.created", response=self._response())
            self._emit("response.in_progress", response=self._response())
        for part in self._parser.feed(delta.text, delta.finish_reason is not None):
            self._add(part)
        if delta.finish_reason:
            if not self._items:
                self._begin(Part("content", ""))
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            self._end(self._status)
            self._emit(f"response.{self._status}", response=self._response(), timings=self.timings)
        return b"".join(self._events)

    def failure(self, error: InflightError) -> bytes:
        self._events, self._status, cause = [], "failed", error_body(error)["error"]
        self._emit("error", code=cause["code"], message=cause["message"], param=cause["param"], error=cause)
        code = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        failed = {"error": {"code": code, "message": cause["message"]}}
        self._emit("response.failed", response=self._response() | failed)
        return b"".join(self._events)

    def _add(self, part: Part) -> None:
        if part.kind == "arguments" and "input" in (item := self._items[-1]):
            self._arguments += part.text
            if new := self._input("")[len(item["input"]) :]:
                item["input"] += new
                self._emit_within("custom_tool_call_input.delta", delta=new)
            return
        if part.kind == "arguments":
            self._items[-1]["arguments"] += part.text
            self._emit_within("function_call_arguments.delta", delta=part.text)
            return
        if part.kind == "call" or part.kind != self._open:
            self._end("completed")
            self._begin(part)
        if kind := TEXT_KINDS.get(part.kind):
            self._items[-1]["content"][0]["text"] += part.text
            self._emit_within(f"{kind.part['type']}.delta", content_index=0, delta=part.text, **kind.event_extras)

    def _input(self, default: str) -> str:
        return next((each for each in object_so_far(self._arguments).values() if isinstance(each, str)), default)

    def _begin(self, part: Part) -> None:
        self._open = part.kind
        if kind := TEXT_KINDS.get(part.kind):
            item: Json = kind.item | {"id": new_id(kind.id_prefix), "content": []}
        else:
            namespace, tool = self.body.tools_by_name[part.text]
            item = {"type": "function_call", "id": new_id("fc_"), "arguments": ""}
            if tool.type == "custom":
                item, self._arguments = {"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}, ""
            item |= {"call_id": new_id("call_"), "name": tool.name} | ({"namespace": namespace} if namespace else {})
        item["status"] = "in_progress"
        self._items.append(item)
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=item)
        if kind:
            item["content"].append(kind.part | {"text": ""})
            self._emit_within("content_part.added", content_index=0, part=item["content"][0])

    def _end(self, status: str) -> None:
        if self._open is None:
            return
        item = self._items[-1]
        if kind := TEXT_KINDS.get(self._open):
            (part,) = item["content"]
            self._emit_within(f"{part['type']}.done", content_index=0, text=part["text"], **kind.event_extras)
            self._emit_within("content_part.done", content_index=0, part=part)
            if self._open == "reasoning":
                self._reasoning_tokens = len(self.frontend.tokenizer.encode(part["text"], special_tokens=False))
        elif "input" in item:
            item["input"] = self._input(self._arguments)  # if they are broken, let the tool say so
            self._emit_within("custom_tool_call_input.done", input=item["input"])
        else:
            self._emit_within("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        item["status"], self._open = status, None
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _emit_within(self, kind: str, /, **fields: Any) -> None:
        self._emit(f"response.{kind}", item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, kind: str, /, **fields: Any) -> None:
        self._events.append(event(kind, sequence_number=next(self._numbers), **fields))

    def _response(self) -> Json:
        prompt_tokens = len(self.prompts[0])
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt_tokens + self.generated,
        }
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._items,
            "usage": usage if self.finished else None,
            "timings": self.timings,
            "store": False,
            "tools": [],
            **self._echoed,
        }
