import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inflight.server.common.messages import Function
from inflight.server.common.reply import ReplyParser
from inflight.server.common.tools import HERMES, LLAMA, MISTRAL, Calling

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<tool", "[TOOL"),
    *('{"name": "f", "arguments": {"a": "}"}}', '{"name": "f", "arguments": ', '{"arguments": {}, "name": "f"}'),
    *('{"name": "g"}', "word", *' \n{}[],;"\\'),
]


def parse(pieces, form, several=True, forced=False):
    parser = ReplyParser(form and Calling(form, {"f": Function(name="f")}, forced, several))
    parts = [part for piece in pieces for part in parser.feed(piece, False)] + parser.feed("", True)
    runs = itertools.groupby(parts, lambda part: part.kind)
    return [(kind, "".join(part.text for part in run)) for kind, run in runs]


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS)), st.sampled_from([HERMES, MISTRAL, LLAMA, None]), st.booleans())
def test_the_parts_do_not_depend_on_the_cuts_and_text_without_calls_is_kept(fragments, form, several):
    text = "".join(fragments)
    parts = parse([text], form, several)
    assert parse(text, form, several) == parse(fragments, form, several) == parts
    if not text.startswith("<think>") and all(kind == "content" for kind, _ in parts):
        assert "".join(each for _, each in parts) == text


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": [1]}, "id": "abcdefghi"}, {"name": "f"}]'),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": [1]}}; {"name": "f"}'),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a": [1]}</tool_call><tool_call>{"name": "f", "arguments": "{}"}',
        ),
    ],
)
def test_calls_are_read_as_models_really_write_them(form, text):
    assert parse(text, form) == [("call", "f"), ("arguments", '{"a": [1]}'), ("call", "f"), ("arguments", "{}")]
