"""POST /v1/responses, without stored state."""

import itertools
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from inflight.engine.outputs import Output
from inflight.errors import InflightError, RequestError
from inflight.server.common.bodies import Body, LongList, ShortList, or_text
from inflight.server.common.conversation import Chat
from inflight.server.common.fields import STATELESS
from inflight.server.common.messages import (
    AnyToolChoice,
    Content,
    Function,
    FunctionCall,
    Message,
    Role,
    TemplateVariables,
    ToolCall,
    ToolChoice,
    text_of,
)
from inflight.server.common.reply import Part
from inflight.server.common.view import View
from inflight.server.http import Json, encode, new_id
from inflight.server.openai.bodies import JsonSchema, OpenAIBody, ResponseFormat
from inflight.server.openai.errors import error_body

ECHOED = {"instructions", "max_output_tokens", "tools", "parallel_tool_calls", "metadata", "temperature", "top_p"}


class Item(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    role: Role | None = None
    content: Content = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = []


class _ToolKind(Body):
    type: Literal["function"] = "function"


class FunctionTool(Function, _ToolKind):
    """Its type is checked first, so that a built-in tool is refused by name."""


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Body):
    unsupported = {"verbosity": "say so in the prompt"}
    format: TextFormat = TextFormat()


class ResponsesBody(OpenAIBody):
    unsupported = {**OpenAIBody.unsupported, "prompt": STATELESS}
    input: Annotated[ShortList[Item], or_text(lambda text: [{"role": "user", "content": text}], str | list[Item])]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: ShortList[FunctionTool] = []
    tool_choice: AnyToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    metadata: Json = {}
    include: LongList[str] = []
    chat_template_kwargs: TemplateVariables = {}
    n: Literal[1] = 1

    def messages(self) -> list[Message]:
        system = {"role": "system", "content": self.instructions}
        messages = [Message.model_validate(system)] if self.instructions else []
        thought = None
        for item in self.input:
            if item.type == "reasoning":
                thought = text_of(item.content)
                continue
            if item.type == "function_call":
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant", reasoning=thought))
                called = FunctionCall(name=item.name, arguments=item.arguments)
                messages[-1].tool_calls.append(ToolCall(id=item.call_id, function=called))
            elif item.type == "function_call_output":
                messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
            elif item.role:
                messages.append(Message(role=item.role, content=item.content, reasoning=thought))
            else:
                raise RequestError(f"An item with no role is an item_reference, and {STATELESS}.", "input")
            thought = None
        if not messages:
            raise RequestError("input has no message.", "input")
        return messages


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
        tools = [Function.model_validate(tool.model_dump()) for tool in body.tools]
        turn = chat.turn(
            body.messages(),
            tools,
            body.tool_choice,
            body.parallel_tool_calls,
            body.constraint(ResponseFormat(type=body.text.format.type, json_schema=body.text.format)),
            body.chat_template_kwargs,
        )
        self.prompts = [turn.prompt]
        self.params = turn.constraint | {"max_tokens": body.max_output_tokens}
        self._parser = turn.parser()
        text_format = {"type": "text"} | body.text.format.model_dump(by_alias=True, exclude_unset=True)
        self._echoed = body.model_dump(include=ECHOED) | {"text": {"format": text_format}}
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

    def _begin(self, part: Part) -> None:
        self._open = part.kind
        if kind := TEXT_KINDS.get(part.kind):
            item: Json = kind.item | {"id": new_id(kind.id_prefix), "content": []}
        else:
            item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_")}
            item |= {"name": part.text, "arguments": ""}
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
        else:
            self._emit_within("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        item["status"], self._open = status, None
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _emit_within(self, kind: str, /, **fields: Any) -> None:
        self._emit(f"response.{kind}", item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, kind: str, /, **fields: Any) -> None:
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), encode(event)))

    def _response(self) -> Json:
        choice, prompt_tokens = self.body.tool_choice, len(self.prompts[0])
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
            "tool_choice": {"type": "function", "name": choice.function.name} if choice.function else choice.type,
            **self._echoed,
        }
