import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inflight.engine.frontend.formats import FORMATS, THINK, THINKINGS
from inflight.server.common.messages import Function
from inflight.server.common.reply import LOOKAHEAD, ReplyParser
from inflight.server.common.tools import Calling

FUNCTION = Function(name="f", parameters={"properties": {"a": {"type": "array"}, "s": {"type": ["string", "null"]}}})
FRAGMENTS = [
    *("<think>", "</think>", "<|python_tag|>", "<tool", "[TOOL", "[CALL_ID]1", "to=functions.", '<|"|>'),
    *('{"name": "f", "arguments": {"a": "}"}}', '{"name": "f", "arguments": ', '{"arguments": {}, "name": "f"}'),
    *('{"name": "g"}', "word", "None", "1", *' \n{}[],;:"\\'),
]


def thinking_of(name):
    return THINKINGS[0] if name == "harmony" else THINK


def parse(pieces, name, several=True):
    parser = ReplyParser(thinking_of(name), name and Calling(FORMATS[name], {"f": FUNCTION}, False, several))
    parts = [part for piece in pieces for part in parser.feed(piece, False)] + parser.feed("", True)
    runs = itertools.groupby(parts, lambda part: part.kind)
    return [(kind, "".join(part.text for part in run)) for kind, run in runs]


@pytest.mark.parametrize("name", [*FORMATS, None])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(data=st.data(), several=st.booleans())
def test_the_parts_do_not_depend_on_the_cuts_and_text_without_calls_is_kept(name, data, several):
    form, style = FORMATS[name or "hermes"], thinking_of(name)
    own = [*form.glue, form.begin + form.named("f"), form.named("f"), form.named("g"), form.close, *style[:2]]
    if tags := form.tags:
        own += [*(tags.key + key + mark for key in "as" for mark in (tags.text[0], tags.json[0])), tags.text[1]]
    fragments = data.draw(st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from([*own, *style.headers]), min_size=3))
    text = "".join(fragments)
    parts = parse([text], name, several)
    assert parse(text, name, several) == parse(fragments, name, several) == parts
    if not any(each in text for each in (*style[:2], *style.headers)) and all(kind == "content" for kind, _ in parts):
        assert "".join(each for _, each in parts) == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral-list", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": [1]}, "id": "abcdefghi"}, {"name": "f"}]'),
        ("llama-3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": [1]}}; {"name": "f"}'),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": [1]}</tool_call><tool_call>{"name": "f", "arguments": "{}"}',
        ),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": [1]}[TOOL_CALLS]f[ARGS] {}'),
        ("qwen-xml", "<function=f><parameter=a>[1]</parameter></function></tool_call> <function=f></function>"),
        (
            "harmony",
            ' to=functions.f<|channel|>commentary json<|message|>{"a": [1]}<|end|><|start|>assistant'
            "<|channel|>analysis to=functions.f code<|message|>{}",
        ),
    ],
)
def test_calls_are_read_as_models_really_write_them(name, text):
    assert parse(text, name) == [("call", "f"), ("arguments", '{"a": [1]}'), ("call", "f"), ("arguments", "{}")]


def test_a_list_may_be_written_as_python_prints_it():
    text = f"<function=f><parameter=a>{[{'k': None}, 'é🦜' + chr(10), chr(34) + chr(39)]}</parameter></function>"
    assert json.loads(parse(text, "qwen-xml")[1][1]) == {"a": [{"k": None}, "é🦜\n", "\"'"]}


@pytest.mark.parametrize("start", ["", "<think>a", "<tool_call>", "<function=f>", "<function=f><parameter=a>['"])
def test_endless_white_space_is_not_held_back_for_ever(start):
    text = start + " " * 9000 + "</think><function=f></function>"
    assert parse([text[at : at + 100] for at in range(0, len(text), 100)], "qwen-xml") == parse([text], "qwen-xml")
    parser = ReplyParser(THINK, Calling(FORMATS["qwen-xml"], {"f": FUNCTION}, False, True))
    parser.feed(start + " " * 9000, False)
    assert len(parser._text) - parser._at <= LOOKAHEAD


def test_harmony_may_remark_and_think_again_before_it_calls():
    bodies = ["analysis<|message|>A", "commentary<|message|>B", "analysis<|message|>C"]
    bodies.append("commentary to=functions.f <|constrain|>json<|message|>{}")
    text = "<|end|><|start|>assistant".join("<|channel|>" + each for each in bodies)
    thoughts = [("reasoning", "A"), ("content", "B"), ("reasoning", "C")]
    assert parse(text, "harmony") == [*thoughts, ("call", "f"), ("arguments", "{}")]
