"""Fits a conversation to a chat template, which may refuse some turns, or leave them out without a word."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from inflight.errors import RequestError

Messages = Sequence[Mapping[str, Any]]
Render = Callable[[Messages], str]


def render_whole(messages: Messages, render: Render) -> str:
    """A prompt with every system turn and tool result in it."""
    refusal = RequestError("The chat template would leave out a system prompt.", "messages")
    for turns in _arrangements(messages):
        try:
            text = render(turns)
        except RequestError as error:
            refusal = error
            continue
        if _drops(turns, "system", render):
            continue
        if _drops(turns, "tool", render):
            raise RequestError("The chat template would leave out a tool's result.", "messages")
        return text
    raise refusal


def _arrangements(messages: Messages) -> Iterator[Messages]:
    """As given; then with only one system turn, at the start; then with none."""
    yield messages
    system = [place for place, turn in enumerate(messages) if _role(turn) == "system"]
    leading = sum(place == number for number, place in enumerate(system))
    if leading and len(system) > 1:
        yield [*merged(messages[:leading], "system"), *as_user(messages[leading:], "system")]
    if system:
        yield as_user(messages, "system")


def _drops(turns: Messages, role: str, render: Render) -> bool:
    """With some templates that depends on the other turns, so those stay as they are."""
    marks = {place: f"a_probe_{place}_" for place, turn in enumerate(turns) if _role(turn) == role}
    marked = [{**turn, "content": marks[place]} if place in marks else turn for place, turn in enumerate(turns)]
    try:
        return bool(marks) and not set(marks.values()) <= set(re.findall(r"a_probe_\d+_", render(marked)))
    except RequestError:  # the template looked at the content, and wants it in another form
        return False


def as_user(turns: Messages, role: str) -> Messages:
    return merged([{**turn, "role": "user"} if _role(turn) == role else turn for turn in turns], "user")


def merged(turns: Messages, role: str) -> Messages:
    """`turns`, with each run of `role` as one turn: many templates insist that roles alternate."""
    result: list[Mapping[str, Any]] = []
    for same, group in itertools.groupby(turns, lambda turn: _role(turn) == role):
        run = list(group)
        result += [{**run[0], "content": "\n\n".join(map(_text, run))}] if same and len(run) > 1 else run
    return result


def _role(turn: object) -> object:
    return turn.get("role") if isinstance(turn, Mapping) else None  # anything else is the template's to refuse


def _text(turn: Mapping[str, Any]) -> str:
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
