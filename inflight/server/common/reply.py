"""Splits a model's text, as it arrives, into thinking, content and tool calls.

The parser is written as if it had the whole text. Each step is a generator, which yields while it needs more.
"""

import functools
import itertools
import json
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import regex

from inflight.engine.frontend.formats import CallFormat, Tags, Thinking
from inflight.errors import RequestError
from inflight.server.common.bodies import parse_json
from inflight.server.common.tools import ALL_TYPES, Calling, Parameter

T = TypeVar("T")
Kind = Literal["reasoning", "content", "call", "arguments"]
Reading = Generator[None, None, T]
Give = Callable[[str], object]
LOOKAHEAD = 2048  # characters: what is undecided is read again with each token
_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates print values as Python does
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_SCALAR = regex.compile(f"(?P<null>null)|(?P<boolean>true|false)|(?P<number>{_NUMBER})")
_compiled = functools.cache(lambda pattern: regex.compile(pattern, regex.ASCII | regex.DOTALL))
_quoted = functools.partial(json.dumps, ensure_ascii=False)


class Part(NamedTuple):
    kind: Kind
    text: str  # of a call, the function's name; its arguments follow, as JSON


class ReplyParser:
    """The parts, joined, do not depend on how the text was cut. What turns out to be no call is content."""

    def __init__(self, thinking: Thinking, calling: Calling | None, opening: str = "", hidden: bool = False) -> None:
        """`opening` is the start of the text, which the prompt holds. `hidden`: give no thinking."""
        self.calls = 0
        self.in_call = False
        self.is_verbatim = False  # whether all that follows is content
        self._thinking, self._calling, self._hidden = thinking, calling, hidden
        self._text, self._at, self._ended = opening, 0, False
        self._parts: list[Part] = []
        self._steps = self._reply()

    def feed(self, text: str, ended: bool) -> list[Part]:
        self._text, self._at, self._ended, self._parts = self._text[self._at :] + text, 0, ended, []
        next(self._steps, None)
        runs = itertools.groupby(self._parts, lambda part: part.kind)
        return [Part(kind, "".join(part.text for part in run)) for kind, run in runs]

    def find_answer(self, piece: bytes) -> tuple[bool, int]:
        """A `FindAnswer`, for a parser without calls. Thinking's markers are ASCII, so a byte can be a character."""
        answer = sum(len(text) for kind, text in self.feed(piece.decode("latin-1"), False) if kind == "content")
        return self.is_verbatim, answer + len(self._text) - self._at

    def _reply(self) -> Reading[None]:
        style, calling = self._thinking, self._calling
        while True:  # once, but in Harmony for each message
            if (yield from self._take(r"\n?" + _any_of(style.open))):
                yield from self._skip_space()
                yield from self._until([style.close], self._giving("reasoning", not self._hidden), trim=True)
                yield from self._take(r"\s*+" + _any_of(style.close))
                yield from self._skip_space()
            if style.headers:
                yield from self._take(_any_of(*style.headers))
            if calling is None or not (yield from self._answer(calling)):
                break
        self.is_verbatim = True
        while True:
            self._giving("content")(self._text[self._at :])
            self._at = len(self._text)
            yield

    def _answer(self, calling: Calling) -> Reading[bool]:
        """Returns whether another message follows. Otherwise the rest is content."""
        openers, close = calling.format.openers, [self._thinking.close] if self._thinking.headers else []
        if not (calling.amid_text and openers):
            # An instance of a schema may hold what looks like a call, so only one at the start is read as one.
            if calling.amid_text or (yield from self._begins(calling.starts)):
                yield from self._calls(calling)
            return False
        while (yield from self._until([*openers, *close], self._giving("content"), trim=True)):
            if close and (yield from self._take(r"\s*+" + _any_of(*close))):
                return True
            yield from self._calls(calling)
        return False

    def _calls(self, calling: Calling) -> Reading[None]:
        form, seen = calling.format, 0
        while True:
            glue, head = _patterns(form)
            lead = yield from self._take(f"(?={glue}{head})")
            if lead and (name := lead["name"].strip()) in calling.functions:
                self._at = lead.end("head")
                give, seen = self._begin_call(calling, name), seen + 1
                if not (yield from self._arguments(calling, name, give)):
                    break
            elif form.is_object and (lead := (yield from self._take(glue + r"(?=\{)"))):
                # A call in the usual order is passed on as it comes. Any other object is judged once it is whole.
                pieces: list[str] = []
                whole = yield from self._json(pieces.append)
                name, arguments = _read_call("".join(pieces)) if whole else ("", "")
                if name not in calling.functions:
                    self._giving("content", not calling.forced)(("" if seen else lead[0]) + "".join(pieces))
                    break
                self._begin_call(calling, name)(arguments)
                seen += 1
            else:
                lead = yield from self._take(glue if seen else rf"\s*+{_any_of(*form.openers, '')}")
                self._giving("content", not seen and not calling.forced)(lead[0])
                break
            self.in_call = False
        while calling.forced or self.in_call:  # what follows a call that was cut short or broken is no answer
            self._at = len(self._text)
            yield

    def _begin_call(self, calling: Calling, name: str) -> Give:
        wanted = self.in_call = calling.several or not self.calls
        self.calls += wanted
        self._giving("call", wanted)(name)
        return self._giving("arguments", wanted)

    def _arguments(self, calling: Calling, name: str, give: Give) -> Reading[bool]:
        """Returns whether they were whole."""
        form = calling.format
        if not (tags := form.tags):
            whole = yield from self._json(give)
            if form.is_object:  # Mistral puts an id here
                yield from self._until("}<", lambda _: None)
                yield from self._take("}")
            return whole
        give("{")
        for number in itertools.count():
            if not (key := (yield from self._take(_key_pattern(form)))):
                break
            give(f"{', ' * bool(number)}{_quoted(key[1].strip())}: ")
            parameter = Parameter.of(calling.functions[name].parameters, key[1].strip())
            if not (yield from self._value(tags, parameter, parameter.is_text(calling.enforced), give)):
                return False
        if closed := (yield from self._take(r"[\s,]*+" + _any_of(form.close.split("\n")[0]))):
            give("}")
        return bool(closed)

    def _value(self, tags: Tags, parameter: Parameter, is_text: bool, give: Give) -> Reading[bool]:
        as_text = yield from self._take(_loose(tags.text[0]))
        if not as_text and not (yield from self._take(_loose(tags.json[0]))):
            return False
        if tags.text[0].endswith("\n"):
            yield from self._take("\n")
        is_marked, end = tags.text != tags.json, (tags.text if as_text else tags.json)[1].rstrip()
        ends = [end, end.lstrip()] if end else [tags.between, "}"]
        types = ALL_TYPES if is_marked else parameter.types
        if is_marked:
            is_text = bool(as_text)
        elif is_text and "null" in types and (yield from self._take("(?:null|None)" + _any_of(*ends))):
            give("null")
            return True
        if is_text:
            return (yield from self._string(ends, give))
        assert self._calling
        starts = "[" * ("array" in types) + "{" * ("object" in types) + '"' * (self._calling.enforced or is_marked)
        pieces: list[str] = []
        if (yield from self._take(f"(?={_any_of(*starts)})")):
            whole = (yield from self._json(give, tags)) and (yield from self._until(ends, pieces.append))
        elif whole := (yield from self._until(ends, pieces.append)):
            word = "".join(pieces).strip()
            scalar = _SCALAR.fullmatch(_WORDS.get(word, word))
            give(scalar[0] if scalar and scalar.lastgroup in types else _quoted("".join(pieces)))
        if end:
            yield from self._take(_any_of(*ends))
        return whole

    def _string(self, ends: Sequence[str], give: Give) -> Reading[bool]:
        give('"')
        yield from self._until(ends, lambda text: give(_quoted(text)[1:-1]))
        if closed := (yield from self._take(_any_of(*ends))):
            give('"')
        return bool(closed)

    def _json(self, give: Give, tags: Tags | None = None) -> Reading[bool]:
        """Pass on an object, an array or a string. Among `tags`, it may be in Gemma's or Python's notation."""
        depth, in_string = 0, False
        while True:
            if in_string:
                if not (found := (yield from self._take(r'[^"\\]+|\\.|"'))):
                    return False
                give(found[0])
                in_string = found[0] != '"'
            elif tags and tags.quote and (yield from self._take(_any_of(tags.quote))):
                yield from self._string([tags.quote], give)
            elif tags and (found := (yield from self._take(r"'((?:[^'\\]++|\\.)*+)'"))):
                give(_quoted(found[1].encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")))
            elif tags and (found := (yield from self._take(r'[^\s"<{}\[\]:,][^"<{}\[\]:,]*+(?=(.))'))):
                give(_quoted(found[0].strip()) if found[1] == ":" else _WORDS.get(found[0], found[0]))
            elif found := (yield from self._take("." if tags else r'[^"{}\[\]]+|.')):
                give(found[0])
                in_string = found[0] == '"'
                depth += (found[0] in ("{", "[")) - (found[0] in ("}", "]"))
            else:
                return False
            if not depth and not in_string:
                return True

    def _take(self, pattern: str) -> Reading[Any]:
        """The match at this place, if any. A pattern must end with something that has to be there."""
        while True:
            end = self._at + LOOKAHEAD
            found = _compiled(pattern).match(
                self._text, self._at, end, partial=not self._ended and len(self._text) < end
            )
            if not (found and found.partial):
                break
            yield
        self._at = found.end() if found else self._at
        return found

    def _begins(self, starts: Sequence[str]) -> Reading[bool]:
        while not self._text.startswith(tuple(starts), self._at):
            rest = self._text[self._at :]
            if self._ended or not any(each.startswith(rest) for each in starts):
                return False
            yield
        return True

    def _skip_space(self) -> Reading[None]:
        while (yield from self._take(r"\s+")):
            pass

    def _until(self, markers: Sequence[str], give: Give, trim: bool = False) -> Reading[bool]:
        """Pass on what precedes a marker, or with `trim` the space before it. Returns whether one came."""
        search = _compiled(_any_of(*markers)).search
        while True:
            found = search(self._text, self._at, partial=not self._ended)
            before = self._text[self._at : found.start() if found else None]
            if trim and (found or not self._ended):
                before = before[: max(len(before.rstrip(" \t\r\n")), len(before) - LOOKAHEAD // 2)]
            give(before)
            self._at += len(before)
            if self._ended or (found and not found.partial):
                return bool(found)
            yield

    def _giving(self, kind: Kind, wanted: bool = True) -> Give:
        return lambda text: self._parts.append(Part(kind, text)) if text and wanted else None


@functools.cache
def _any_of(*texts: str) -> str:
    return f"(?:{'|'.join(map(regex.escape, texts))})" if texts else "(?!)"


@functools.cache
def _loose(text: str) -> str:
    """`text`, with any white space before its words and signs."""
    return "".join(r"\s*+" + regex.escape(piece) for piece in regex.findall(r"\w+|\S", text))


@functools.cache
def _patterns(form: CallFormat) -> tuple[str, str]:
    """For what may precede a call, and for its head."""
    name = rf"(?P<name>[^{regex.escape(form.name_ends)}]{{1,256}}+)"
    arguments = r"(?=.)" if form.tags else r"\s*+(?=\{)"
    after = f"(?:{_loose(form.head[1])}|{form.after_name})"
    return rf"(?:\s|{_any_of(*form.glue)})*+", f"(?P<head>{_loose(form.head[0])}{name}{after}{arguments})"


@functools.cache
def _key_pattern(form: CallFormat) -> str:
    assert form.tags
    return rf"[\s,]*+{_loose(form.tags.key)}([^{form.key_ends}]{{1,256}}+)(?={regex.escape(form.tags.text[0][0])})"


def _read_call(text: str) -> tuple[str, str]:
    try:
        call = parse_json(text.encode())
    except RequestError:
        return "", ""
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    if not isinstance(call.get("name"), str) or not isinstance(arguments, str | dict):
        return "", ""
    return call["name"], (arguments or "{}") if isinstance(arguments, str) else _quoted(arguments)
