"""No system prompt and no tool result is lost to a template, through LLM or the server."""

import pytest

from inflight import LLM, RequestError
from inflight.server.common.messages import Function, Message
from inflight.server.common.template import Template
from tests.server.models import MISTRAL_TEMPLATE, NEMO_TEMPLATE, save_sentencepiece_model

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
CALL = {"role": "assistant", "tool_calls": [{"id": "123456789", "function": {"name": "f", "arguments": {}}}]}
RESULT = {"role": "tool", "tool_call_id": "123456789", "content": '{"sky": "clear"}'}
# Each is put before a template, and refuses what some real template refuses.
REFUSAL = "{%% for m in messages if %s %%}{{ raise_exception('refused') }}{%% endfor %%}"
NO_TEXT_BESIDE_CALLS = REFUSAL % "m.tool_calls and m.content"
ONLY_JSON_RESULTS = REFUSAL % "m.role == 'tool' and m.content[0] != '{'"
ONE_SYSTEM_TURN = REFUSAL % "m.role == 'system' and m is not sameas messages[0]"


def llm_with(template, folder):
    save_sentencepiece_model(folder, template)
    return LLM(folder, step_time=0.001)


def served(llm, *turns):
    return Template(llm.front).render([Message(**each) for each in turns], [Function(name="f")], {})


@pytest.mark.parametrize("rule", [NO_TEXT_BESIDE_CALLS, ONLY_JSON_RESULTS], ids=["calls", "results"])
def test_a_template_that_checks_contents_still_takes_a_tool_result(rule, tmp_path):
    assert "clear" in served(llm_with(rule + MISTRAL_TEMPLATE, tmp_path), SYSTEM, USER, CALL, RESULT)


def test_llm_chat_loses_neither_a_system_prompt_nor_a_result(tmp_path):
    llm = llm_with(NEMO_TEMPLATE, tmp_path)
    assert "Be brief.\n\nHello" in llm.front.tokenizer.decode(llm.chat_prompt([SYSTEM, USER, CALL, RESULT]))
    with pytest.raises(RequestError, match="leave out a tool's result"):
        llm.chat([USER, CALL, RESULT, USER])


def test_system_and_developer_turns_are_joined_for_a_template_that_takes_one(tmp_path):
    llm = llm_with(ONE_SYSTEM_TURN + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}", tmp_path)
    developer = {"role": "developer", "content": "Be kind."}
    turns = [Message(**each) for each in (SYSTEM, developer, USER, developer)]
    assert Template(llm.front).render(turns, [], {}) == "[system]Be brief.\n\nBe kind.[user]Hello\n\nBe kind."
