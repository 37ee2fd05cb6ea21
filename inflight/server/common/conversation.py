"""A conversation becomes a prompt, and a grammar for its answer."""

import contextlib
import hashlib
import inspect
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from inflight.engine.frontend.frontend import Frontend
from inflight.engine.frontend.turns import Messages, as_user, merged
from inflight.engine.grammars.rules import text_rule
from inflight.errors import RequestError
from inflight.server.common.bodies import parse_json
from inflight.server.common.messages import Function, Message, ToolCall, ToolChoice, text_of
from inflight.server.common.reply import ReplyParser
from inflight.server.common.tools import HERMES, MISTRAL, CallFormat, Calling, GrammarWriter, format_of
from inflight.server.http import Json

TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON between tags, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
FREE_VARIABLES = {"add_generation_prompt", "continue_final_message", "documents"}
MAX_INDENTATION = 1 << 22  # levels of nesting, summed over all values


@dataclass(frozen=True)
class Turn:
    """What the model is asked, and how to read its answer."""

    prompt: list[int]
    constraint: Json  # arguments of SamplingParams
    calling: Calling | None
    opening: str  # the start of the answer, which the prompt already holds

    def parser(self) -> ReplyParser:
        return ReplyParser(self.calling, self.opening)


class Chat:
    """The model's chat template. If it has no place for tools or a system prompt, they go into other turns."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        user, tool = {"role": "user", "content": "Hi"}, _tool(Function(name="a_probe", description="A probe."))
        shows_tools = "a_probe" in self._probe([user], {"tools": [tool]})
        self._native_format = format_of(frontend.chat_template(with_tools=True) or "") if shows_tools else None

    def _probe(self, messages: list[Json], variables: Json) -> str:
        try:
            return self.frontend.render(messages, variables)
        except RequestError:
            return ""

    def render(self, messages: Sequence[Message], tools: Sequence[Function], variables: Json) -> str:
        own = inspect.signature(self.frontend.tokenizer.pretrained.apply_chat_template).parameters if variables else {}
        if taken := variables.keys() & (own.keys() - FREE_VARIABLES):
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        turns: Messages
        if form := self._native_format:
            turns = [_native(message, form) for message in messages]
            variables = variables | {"tools": [_tool(each) for each in tools] or None}
        else:
            turns = _spelt_out(messages, tools)
        _check_bulk([turns, variables])
        return self.frontend.render(turns, variables)

    def turn(
        self,
        messages: Sequence[Message],
        tools: Sequence[Function],
        choice: ToolChoice,
        parallel: bool,
        constraint: Json,
        variables: Json,
    ) -> Turn:
        text = self.render(messages, tools, variables)
        # A model that was not trained to call tools, once forced to, would repeat its call without end.
        parallel = parallel and (self._native_format is not None or choice.type == "auto")
        calling = Calling.of(self._native_format or HERMES, tools, choice, parallel)
        thinking = self.thinking(text)
        opening = calling.opening if calling and calling.forced and not thinking else ""
        if calling and (calling.enforced or "json_schema" in constraint):
            constraint, calling = calling.beside(constraint)
        if (calling and calling.enforced) or (constraint and (calling or thinking)):
            writer = GrammarWriter(self.frontend.tokenizer.markers)
            constraint = {"grammar": writer.write(text_rule(**constraint), calling, bool(opening), thinking)}
        prompt = self.frontend.encode(text + opening, special_tokens=False)
        return Turn(prompt, constraint, calling, "<think>" if thinking == "open" else opening)

    def thinking(self, prompt: str) -> str | None:
        """Gives "open" if the prompt has begun the model's thinking, and "optional" if the model may begin it."""
        ending = prompt[-32:].rstrip()
        if ending.endswith("<think>"):
            return "open"
        can_think = "</think>" in (self.frontend.chat_template() or "")
        return "optional" if can_think and not ending.endswith("</think>") else None


def _check_bulk(value: object) -> None:
    """Templates print JSON with indentation, under which a few deep megabytes become gigabytes."""
    level, total = [value], 0
    for depth in itertools.count(1):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := list(itertools.chain.from_iterable(nested))):
            return
        if (total := total + depth * len(level)) > MAX_INDENTATION:
            message = f"The depths of all values in tools, calls and variables add up to over {MAX_INDENTATION}."
            raise RequestError(message, "tools", "limit_exceeded")


def _tool(function: Function) -> Json:
    return {"type": "function", "function": function.model_dump(exclude={"strict"})}


def _plain(message: Message) -> Json:
    extras = {"name": message.name, "reasoning_content": message.reasoning_content or message.reasoning}
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": text_of(message.content)} | {key: text for key, text in extras.items() if text}


def _called(call: ToolCall) -> Json:
    """Templates expect arguments as an object. Those of a call that was cut short stay text."""
    arguments = call.function.arguments or {}
    with contextlib.suppress(RequestError):
        arguments = parse_json(arguments.encode()) if isinstance(arguments, str) else arguments
    return {"name": call.function.name, "arguments": arguments}


def _native(message: Message, form: CallFormat) -> Json:
    def known_as(call_id: str) -> str:  # Mistral's templates insist on nine characters
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if form is MISTRAL else call_id

    turn = _plain(message)
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": known_as(call.id), "type": "function", "function": _called(call)} for call in message.tool_calls
        ]
    if message.role == "tool":
        turn["tool_call_id"] = known_as(message.tool_call_id)
    return turn


def _spelt_out(messages: Sequence[Message], tools: Sequence[Function]) -> Messages:
    """For a template that knows nothing of tools: they, their calls and the results become text, in Hermes's format."""
    turns = [_plain(message) for message in messages]
    for turn, message in zip(turns, messages, strict=True):
        calls = [HERMES.begin + _dumps(_called(call)) + HERMES.close for call in message.tool_calls]
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if message.role == "tool":
            turn["content"] = f"<tool_response>\n{turn['content']}\n</tool_response>"
    spelt = as_user(turns, "tool") if any(message.role == "tool" for message in messages) else turns
    if not tools:
        return spelt
    described = {"role": "system", "content": TOOLS_PROMPT.format(tools="\n".join(_dumps(_tool(it)) for it in tools))}
    place = int(turns[0]["role"] == "system")
    return [*merged([*spelt[:place], described], "system"), *spelt[place:]]


def _dumps(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
