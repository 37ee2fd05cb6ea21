"""Whatever is read as a tool call was held to the tool's schema."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from inflight.engine.frontend.frontend import Frontend
from inflight.engine.settings import EngineSettings
from inflight.server.common.conversation import Chat
from inflight.server.common.messages import Function, Message, ToolChoice
from tests.server.models import LLAMA_TEMPLATE, MISTRAL_TEMPLATE, THINKING_TEMPLATE, save_sentencepiece_model
from tests.server.support import CITY

STRICT = Function(name="f", parameters=CITY, strict=True)
TEMPLATES = {
    "llama": (LLAMA_TEMPLATE, '{"name": "f", "parameters": ARGUMENTS}'),
    "hermes": (THINKING_TEMPLATE, '<tool_call>\n{"name": "f", "arguments": ARGUMENTS}\n</tool_call>'),
    "mistral": (MISTRAL_TEMPLATE, '[TOOL_CALLS][{"name": "f", "arguments": ARGUMENTS}]'),
}
LEADS = ["", "\n\n", " ;", "\x1c", "<|python_tag|> ", "Well: ", "<think>a</think>", "<think>a</think>\n\n\n"]


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request, tmp_path_factory):
    template, call = TEMPLATES[request.param]
    folder = Path(tmp_path_factory.mktemp("held"))
    pieces = save_sentencepiece_model(folder, template)
    frontend = Frontend(EngineSettings(model=str(folder)), lambda: Mock(limits=Mock(max_seq_len=4000)))
    return SimpleNamespace(chat=Chat(frontend), call=call, pieces=pieces, tokenizer=LLTokenizer(*frontend.vocabulary()))


def calls_in(family, text, constraint):
    """The arguments read from `text`, spelt byte by byte, or None if the grammar forbids it."""
    hello = Message.model_validate({"role": "user", "content": "Hi"})
    turn = family.chat.turn([hello], [STRICT], ToolChoice(type="auto"), True, constraint, {})
    matcher = LLMatcher(family.tokenizer, turn.constraint["grammar"], log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    if not matcher.consume_tokens([family.pieces.piece_to_id(f"<0x{byte:02X}>") for byte in text.encode()]):
        return None
    return [json.loads(part.text) for part in turn.parser().feed(text, True) if part.kind == "arguments"]


@pytest.mark.parametrize("constraint", [{}, {"regex": "(?s:.*)"}, {"json_schema": {}}], ids=str)
def test_no_text_that_the_grammar_admits_is_read_as_a_call_that_breaks_the_schema(family, constraint):
    bad = family.call.replace("ARGUMENTS", '{"city": 1}')
    for text in [*(lead + bad for lead in LEADS), json.dumps(bad.replace("\n", ""))]:
        for arguments in calls_in(family, text, constraint) or ():
            jsonschema.validate(arguments, CITY)


def test_text_and_a_right_call_behind_blank_lines_are_admitted(family):
    assert calls_in(family, "\n\nNo {call} here", {}) == []
    good = {"city": "Paris", "days": 2}
    assert calls_in(family, "\n\n" + family.call.replace("ARGUMENTS", json.dumps(good)), {}) == [good]
