from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inflight.engine.frontend.choice import Choice, Stops
from inflight.engine.frontend.tokenizer import Tokenizer
from inflight.scheduler.request import Request, Update


@pytest.fixture(scope="module")
def tokenizer(tiny_chat_model):
    return Tokenizer(Path(tiny_chat_model))


def absorbed(tokenizer, tokens, stops=()):
    choice = Choice(0, Request(id="", prompt=[100], max_tokens=99), tokenizer, Stops(stops) if stops else None)
    updates = [*(Update("", [token]) for token in tokens), Update("", [], finish_reason="length")]
    return [choice.absorb(update) for update in updates]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49151)))
def test_any_tokens_give_the_text_that_transformers_decodes(tokenizer, tokens):
    expected = tokenizer.pretrained.decode(tokens, skip_special_tokens=True)
    assert "".join(each.text for each in absorbed(tokenizer, tokens)) == expected


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(text=st.text("ab é🦜"), stops=st.lists(st.text("ab é🦜", min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_text_ends_before_the_first_stop_that_a_token_completes(tokenizer, text, stops):
    tokens = tokenizer.encode(text)
    count, expected = len(tokens), text
    for end in range(len(tokens), 0, -1):
        so_far = tokenizer.pretrained.decode(tokens[:end])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            count, expected = end, so_far[: min(found)]
    delta = absorbed(tokenizer, tokens, stops)
    assert "".join(each.text for each in delta) == expected
    assert [token for each in delta for token in each.token_ids] == tokens[:count]
