"""Splits a model's text, as it arrives, into thinking, content and tool calls."""

import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from inflight.errors import RequestError
from inflight.server.common.bodies import parse_json
from inflight.server.common.tools import Calling

Kind = Literal["reasoning", "content", "call", "arguments"]
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


class Part(NamedTuple):
    kind: Kind
    text: str  # of a call, the function's name; its arguments follow


class ObjectScanner:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.seen = 0
        self._depth = 0
        self._in_string = self._escaped = False

    def scan(self, text: str) -> bool:
        """Whether the object ends in `text`. `seen` counts its characters so far."""
        for letter in text:
            self.seen += 1
            if self._escaped:
                self._escaped = False
            elif letter == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = letter == "\\"
            elif letter in "{}":
                self._depth += 1 if letter == "{" else -1
                if self._depth == 0:
                    return True
        return False


State = Callable[[], "State | None"]  # consumes what it can of the buffer; None waits for more


class ReplyParser:
    """The parts, joined, do not depend on how the text was cut. What turns out to be no call is content."""

    def __init__(self, calling: Calling | None, opening: str = "") -> None:
        self.calls = 0
        self._calling = calling
        self._buffer = opening
        self._state: State = self._start
        self._ended = False
        self._parts: list[Part] = []
        self._scanner = ObjectScanner()
        self._lead = ""  # what came before the object that may be a call
        self._after_call = self._muted = False

    def feed(self, text: str, ended: bool) -> list[Part]:
        self._buffer += text
        self._ended, self._parts = ended, []
        while following := self._state():
            self._state = following
        return self._parts

    @property
    def in_call(self) -> bool:
        return self._state == self._arguments and not self._muted

    @property
    def is_verbatim(self) -> bool:
        """Whether all that follows is content."""
        return self._state == self._plain

    def _start(self) -> State | None:
        if self._buffer.startswith("<think>"):
            self._buffer = self._buffer.removeprefix("<think>")
            return self._skipping_space(self._thinking)
        return None if "<think>".startswith(self._buffer) and not self._ended else self._answer

    def _skipping_space(self, following: State) -> State:
        def skip() -> State | None:
            self._buffer = self._buffer.lstrip()
            return following if self._buffer else None

        return skip

    def _thinking(self) -> State | None:
        if not self._give_until("reasoning", "</think>"):
            return None
        self._buffer = self._buffer.partition("</think>")[2]
        return self._skipping_space(self._answer)

    def _answer(self) -> State | None:
        if self._calling is None:
            return self._plain
        form = self._calling.format
        if self._calling.amid_text:
            return self._content if form.opener else self._between_calls
        # An instance of a schema may hold what looks like a call, so only an answer that begins as one is read as one.
        starts = self._calling.starts
        if self._buffer.startswith(starts):
            return self._between_calls
        return None if not self._ended and any(each.startswith(self._buffer) for each in starts) else self._plain

    def _plain(self) -> None:
        self._give("content", len(self._buffer))

    def _content(self) -> State | None:
        assert self._calling
        if not self._calling.format.opener:
            return self._plain
        return self._between_calls if self._give_until("content", self._calling.format.opener) else None

    def _between_calls(self) -> State | None:
        assert self._calling
        glue = self._calling.format.glue
        rest = re.sub(rf"\A(?:\s|{'|'.join(map(re.escape, glue))})+", "", self._buffer)
        if not self._ended and (not rest or _overlap(self._buffer, *glue) >= len(rest)):
            return None
        self._lead, self._buffer = self._buffer[: len(self._buffer) - len(rest)], rest
        if rest.startswith("{"):
            self._scanner = ObjectScanner()
            return self._object
        return self._no_call(0)

    def _object(self) -> State | None:
        """A call in the usual order is passed on as it comes. Any other object is judged once it is whole."""
        assert self._calling
        if (head := _HEAD.match(self._buffer)) and head[1] in self._calling.functions:
            self._begin_call(head[1])
            self._buffer, self._scanner = self._buffer[head.end() :], ObjectScanner()
            return self._arguments
        if not self._scanner.scan(self._buffer[self._scanner.seen :]):
            return self._no_call(len(self._buffer)) if self._ended else None
        name, arguments = _read_call(self._buffer[: self._scanner.seen])
        if name not in self._calling.functions:
            return self._no_call(self._scanner.seen)
        self._begin_call(name)
        self._buffer = arguments + self._buffer[self._scanner.seen :]
        self._give("arguments", len(arguments))
        return self._between_calls

    def _arguments(self) -> State | None:
        before = self._scanner.seen
        closed = self._scanner.scan(self._buffer)
        self._give("arguments", self._scanner.seen - before)
        return self._end_of_call if closed else None

    def _end_of_call(self) -> State | None:
        self._buffer = re.sub(r"\A[^}<]*", "", self._buffer)  # Mistral puts an id here
        if not self._buffer:
            return None
        self._buffer = self._buffer.removeprefix("}")
        return self._between_calls

    def _begin_call(self, name: str) -> None:
        assert self._calling
        self._after_call, self._muted = True, self.calls > 0 and not self._calling.several
        if not self._muted:
            self.calls += 1
            self._parts.append(Part("call", name))

    def _no_call(self, length: int) -> State:
        assert self._calling
        if self._calling.forced:  # its grammar admits only calls, so this one was cut short
            self._buffer = ""
        else:
            lead = "" if self._after_call else self._lead
            self._buffer = lead + self._buffer
            self._give("content", len(lead) + length)
        self._after_call = False
        return self._content

    def _give(self, kind: Kind, length: int) -> None:
        if length and not (kind == "arguments" and self._muted):
            self._parts.append(Part(kind, self._buffer[:length]))
        self._buffer = self._buffer[length:]

    def _give_until(self, kind: Kind, marker: str) -> bool:
        """Pass on what surely precedes `marker` and the space before it. Says whether the marker has come."""
        before, found, _ = self._buffer.partition(marker)
        if found:
            before = before.rstrip()
        elif not self._ended:
            before = before[: len(before) - _overlap(before, marker)].rstrip()
        self._give(kind, len(before))
        return bool(found)


def _overlap(text: str, *markers: str) -> int:
    """The length of the longest end of `text` that is an unfinished marker."""
    return max((size for each in markers for size in range(1, len(each)) if text.endswith(each[:size])), default=0)


def _read_call(text: str) -> tuple[str, str]:
    try:
        call = parse_json(text.encode())
    except RequestError:
        return "", ""
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    if not isinstance(call.get("name"), str) or not isinstance(arguments, str | dict):
        return "", ""
    return call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
