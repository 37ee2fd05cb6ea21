"""What a model's chat template can do, found by trying it, and how a conversation is fitted to that."""

import contextlib
import hashlib
import inspect
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence

from inflight.engine.frontend.formats import FORMATS, HERMES, THINK, THINKINGS, CallFormat
from inflight.engine.frontend.frontend import Frontend
from inflight.engine.frontend.turns import Messages, as_user, merged
from inflight.errors import RequestError
from inflight.server.common.bodies import object_so_far, parse_json
from inflight.server.common.messages import Function, Message, ToolCall, text_of
from inflight.server.http import Json

TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON between tags, like this:
{example}"""
FREE_VARIABLES = {"add_generation_prompt", "continue_final_message", "documents"}
MAX_INDENTATION = 1 << 22  # levels of nesting, summed over all values
MANY_TURNS, MAX_RENDER_SECONDS = 2000, 10  # watching the time triples it, so a shorter conversation goes unwatched
_USER = {"role": "user", "content": "Hi"}


class Template:
    """If it has no place for tools, or for their calls and results, those become text in other turns."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        tools = [_tool(Function(name="a_probe", description="A probe."))]
        self._shows_tools = "a_probe" in self._probe([_USER], tools=tools)
        source = (frontend.chat_template(with_tools=True) or "") if self._shows_tools or self._probe([_USER]) else ""
        sample = self._probe(_exchange({"a_key": 1}), tools=tools)
        self._takes_objects = bool(sample)  # DeepSeek's first templates take arguments only as text
        sample = sample or self._probe(_exchange("{}"), tools=tools)
        written = (each for each in FORMATS.values() if each.begin and each.begin + each.named("a_probe") in sample)
        signed = (each for each in FORMATS.values() if self._shows_tools and each.sign and each.sign in source)
        self.native_format = next(itertools.chain(written, signed), None)
        self._drops_calls = self.native_format is HERMES and self._takes_objects and "a_key" not in sample
        beside = self._probe(_exchange({} if self._takes_objects else "{}", "a_remark", "a_thought"), tools=tools)
        self._loses_remarks = bool(sample) and not 0 <= beside.find("a_remark") < beside.find("a_result")
        self.thinking = next((each for each in THINKINGS if each.open in source or each.close in source), None)
        # Mistral's first templates for thinking have no field for it, and show what the content holds.
        self._thinks_in_content = "[THINK]" in source and "a_thought" not in beside and not self._loses_remarks
        efforts = self.thinking.efforts if self.thinking else ()
        self._efforts = [each for each in efforts if self._probe([_USER], reasoning_effort=each)]
        off, on = (self._probe([_USER], **self.switch(thinks, "low")) for thinks in (False, True))
        self.has_switch = off != on

    def _probe(self, messages: Messages, **variables: object) -> str:
        try:
            return self._frontend.render(messages, variables)
        except RequestError:
            return ""

    def switch(self, thinks: bool, effort: str | None) -> Json:
        """Thinking on or off, in each family's variable, with the nearest effort that the template takes."""
        variables: Json = {"enable_thinking": thinks, "thinking": thinks}
        known = [each for each in self._efforts if each != "none" or not thinks]
        wanted = (effort or (known[0] if len(known) == 1 else None)) if thinks else "none"
        if wanted and known:
            rank = THINK.efforts.index
            variables["reasoning_effort"] = min(reversed(known), key=lambda each: abs(rank(each) - rank(wanted)))
        return variables

    def render(self, messages: Sequence[Message], tools: Sequence[Function], variables: Json) -> str:
        apply = self._frontend.tokenizer.pretrained.apply_chat_template
        if variables and (taken := variables.keys() & (inspect.signature(apply).parameters.keys() - FREE_VARIABLES)):
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
        turns: Messages
        if (form := self.native_format) and not self._drops_calls:
            turns = [self._native(each, form) for each in (_singly(messages) if form.again is None else messages)]
        else:
            turns = _spelt_out(messages)
        if form and self._shows_tools:
            variables = variables | {"tools": [_tool(each) for each in tools] or None}
        elif tools:
            example = _written(form or HERMES, "the function's name", {"a parameter": "its value"})
            text = TOOLS_PROMPT.format(tools="\n".join(_dumps(_tool(each)) for each in tools), example=example)
            place = int(turns[0]["role"] == "system")
            turns = [*merged([*turns[:place], {"role": "system", "content": text}], "system"), *turns[place:]]
        _check_bulk([turns, variables])
        is_long = len(turns) + sum(len(each.tool_calls) for each in messages) > MANY_TURNS
        with _within_time() if is_long else contextlib.nullcontext():
            return self._frontend.render(turns, variables)

    def _native(self, message: Message, form: CallFormat) -> Json:
        def known_as(call_id: str) -> str:  # Mistral's templates insist on nine characters
            return hashlib.sha256(call_id.encode()).hexdigest()[:9] if "[TOOL_CALLS]" in form.openers else call_id

        def called(call: ToolCall) -> Json:
            arguments = _arguments(call)
            if isinstance(arguments, str) and form.tags:
                arguments = object_so_far(arguments)
            function = {
                "name": call.function.name,
                "arguments": arguments if self._takes_objects else _dumps(arguments),
            }
            return {"id": known_as(call.id), "type": "function", "function": function}

        turn = _plain(message)
        if message.role == "tool":
            turn["tool_call_id"] = known_as(message.tool_call_id)
        if message.tool_calls:
            turn["tool_calls"] = list(map(called, message.tool_calls))
            if self._loses_remarks and turn["content"]:  # such a template refuses it, or ends the turn with it
                thought = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
                turn |= {"content": "", "reasoning_content": thought}
        if not self.thinking:
            turn.pop("reasoning_content", None)
        elif self.thinking.headers and "reasoning_content" in turn:
            turn["thinking"] = turn["reasoning_content"]
        elif self._thinks_in_content and "reasoning_content" in turn:
            turn["content"] = self.thinking.open + turn.pop("reasoning_content") + self.thinking.close + turn["content"]
        return turn


class _OutOfTime(BaseException):
    """No Exception, so that nothing takes it for the template's refusal and tries again."""


@contextlib.contextmanager
def _within_time() -> Iterator[None]:
    """For some templates, such as Gemma 4's, time grows with the square of the turns. Jinja has no limit of its own."""
    deadline, before = time.thread_time() + MAX_RENDER_SECONDS, sys.gettrace()

    def on_each_call(*_: object) -> None:
        if time.thread_time() > deadline:
            raise _OutOfTime

    sys.settrace(on_each_call)
    try:
        yield
    except _OutOfTime:
        message = f"The chat template takes over {MAX_RENDER_SECONDS} s for this conversation: send fewer turns."
        raise RequestError(message, "messages", "context_length_exceeded") from None
    finally:
        sys.settrace(before)


def _exchange(arguments: Json | str, remark: str = "", thought: str = "") -> Messages:
    call = {"id": "123456789", "type": "function", "function": {"name": "a_probe", "arguments": arguments}}
    said = {"content": remark} | (dict.fromkeys(("reasoning_content", "thinking"), thought) if thought else {})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "a_result"}
    return [_USER, {"role": "assistant", "tool_calls": [call], **said}, result]


def _singly(messages: Sequence[Message]) -> Iterator[Message]:
    """For a format with one call a turn: each further call becomes a turn, after the result of the one before."""
    later: list[ToolCall] = []
    results: list[Message] = []
    for message in [*messages, None]:
        if later and message and message.role == "tool":
            results.append(message)
            continue
        places = {call.id: place for place, call in enumerate(later)}
        results.sort(key=lambda result: places.get(result.tool_call_id, -1))
        for result, call in itertools.zip_longest(results, later):
            yield from filter(None, [result, call and Message(role="assistant", tool_calls=[call])])
        if message:
            later, results = message.tool_calls[1:], []
            yield message.model_copy(update={"tool_calls": message.tool_calls[:1]}) if later else message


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


def _arguments(call: ToolCall) -> Json | str:
    """Those of a call that was cut short stay text."""
    given = call.function.arguments or {}
    try:
        parsed = parse_json(given.encode()) if isinstance(given, str) else given
    except RequestError:
        return given
    return parsed if isinstance(parsed, dict) else given


def _written(form: CallFormat, name: str, arguments: Json | str) -> str:
    return form.begin + form.named(name) + _dumps(arguments) + form.close + form.end


def _spelt_out(messages: Sequence[Message]) -> Messages:
    """For a template that knows nothing of calls: they and their results become text, in Hermes's format."""
    turns = [_plain(message) for message in messages]
    for turn, message in zip(turns, messages, strict=True):
        calls = [_written(HERMES, call.function.name, _arguments(call)) for call in message.tool_calls]
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if message.role == "tool":
            turn["content"] = f"<tool_response>\n{turn['content']}\n</tool_response>"
    return as_user(turns, "tool") if any(message.role == "tool" for message in messages) else turns


def _dumps(value: Json | str) -> str:
    return json.dumps(value, ensure_ascii=False)
