"""POST /v1/chat/completions."""

from pydantic import Field

from inflight.engine.outputs import Output, TokenLogprob
from inflight.params import MAX_LOGPROBS
from inflight.server.common.bodies import ShortList
from inflight.server.common.conversation import Chat, ConversationBody
from inflight.server.common.messages import Function, Message, Tool
from inflight.server.common.reply import Part, ReplyParser
from inflight.server.http import Json, new_id
from inflight.server.openai.choices import ChoicesBody, ChoicesView, finite, token_name


class ChatConversation(ConversationBody):
    messages: ShortList[Message]
    tools: ShortList[Tool] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def turns(self) -> list[Message]:
        return self.messages

    def functions(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    def variables(self) -> Json:
        own = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return self.chat_template_kwargs | own


class ChatBody(ChoicesBody, ChatConversation):
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class ChatView(ChoicesView):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    object_names = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, model: str, chat: Chat) -> None:
        super().__init__(body, model, chat)
        self._turn = self.ask(chat.turn(body), body.max_completion_tokens or body.max_tokens)
        self.params |= {
            "logprobs": body.top_logprobs if body.logprobs or body.top_logprobs else None,
            "prompt_logprobs": body.prompt_logprobs,
        }
        self._parsers: dict[int, ReplyParser] = {}

    def choice(self, delta: Output, streamed: bool) -> Json:
        message: Json = {}
        if (parser := self._parsers.get(delta.index)) is None:
            parser = self._parsers[delta.index] = self._turn.parser()
            message = {"role": "assistant", "content": None if self._turn.calling else ""}
        calls_before = parser.calls
        for part in parser.feed(delta.text, delta.finish_reason is not None):
            calls_before += part.kind == "call"
            _add(message, part, calls_before - 1)
        reason: str | None = delta.finish_reason
        if reason == "stop" and parser.calls and not parser.in_call:
            reason = "tool_calls"
        if not streamed:
            for call in message.get("tool_calls", ()):
                del call["index"]
        if reason and not parser.calls and not message.get("content") and self._turn.calling:
            message["content"] = ""
        logprobs = None if self.params["logprobs"] is None else {"content": map(self._logprob, delta.logprobs)}
        key = "delta" if streamed else "message"
        return {"index": delta.index, key: message, "logprobs": logprobs, "finish_reason": reason} | self._ids(delta)

    def about_prompt(self, delta: Output) -> Json:
        return self._prompt_report(delta)

    def is_verbatim(self, index: int) -> bool:
        return self._parsers[index].is_verbatim

    def _logprob(self, chosen: TokenLogprob) -> Json:
        def entry(token: int, value: float) -> Json:
            spelling = self.frontend.tokenizer.spelling(token)
            return {"token": token_name(spelling), "logprob": finite(value), "bytes": list(spelling)}

        top = [entry(*each) for each in chosen.top]
        return entry(chosen.token, chosen.value) | {"bytes": list(chosen.text), "top_logprobs": top}


def _add(message: Json, part: Part, call_index: int) -> None:
    if part.kind == "content":
        message["content"] = (message.get("content") or "") + part.text
    elif part.kind == "reasoning":  # clients differ on its name
        message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + part.text
    elif part.kind == "call":
        call = {"index": call_index, "id": new_id("call_"), "type": "function"}
        message.setdefault("tool_calls", []).append(call | {"function": {"name": part.text, "arguments": ""}})
    else:
        calls = message.setdefault("tool_calls", [{"index": call_index, "function": {"arguments": ""}}])
        calls[-1]["function"]["arguments"] += part.text
