"""Responses as Codex uses it."""

import json
import re
from unittest.mock import Mock

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from inflight.engine.outputs import Output
from inflight.server.openai.items import ResponsesBody
from inflight.server.openai.responses import ResponsesView, fitting_turn
from tests.server.common.families import FAMILIES, Speaker
from tests.server.support import CITY, RESPONSES

PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}
FORECAST = {"type": "function", "name": "get", "parameters": CITY}
TOOLS = [PATCH, {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": [FORECAST]}]
CODEX = {
    "instructions": "Be brief.",
    "tools": TOOLS,
    "tool_choice": "auto",
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"a": "b"},
}
INPUT = '*** Begin\n+"é" \\ 🦜\n*** End'
ASKED = [
    {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
    {"role": "user", "content": "Go"},
]
ANSWERS = {
    "hermes": f"<think>Hm</think><tool_call>{json.dumps({'name': 'patch', 'arguments': {'input': INPUT}})}</tool_call>"
    '<tool_call>{"name": "mcp__sky__get", "arguments": {"days": 2}}</tool_call>',
    "glm-4.7": f"Hm</think><tool_call>patch<arg_key>input</arg_key><arg_value>{INPUT}</arg_value></tool_call>"
    "<tool_call>mcp__sky__get<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
}


@pytest.mark.parametrize("family", ANSWERS)
def test_custom_and_namespaced_calls_stream_and_can_be_sent_back_with_the_thinking(tmp_path, family):
    chat = Speaker(tmp_path, FAMILIES[family].template()).chat
    view = ResponsesView(ResponsesBody.model_validate(CODEX | {"input": ASKED}), "m", chat)
    deltas = [*(Output(0, (), letter) for letter in ANSWERS[family]), Output(0, (), finish_reason="stop")]
    lines = re.findall(rb"data: (.*)", b"".join(map(view.events, deltas)))
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_json, lines))
    pieces = [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"]
    thought, custom, function = events[-1].response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", INPUT) and pieces == list(INPUT)
    assert (function.namespace, function.name, function.arguments) == ("mcp__sky", "get", '{"days": 2}')
    results = [
        {"type": f"{each.type}_output", "call_id": each.call_id, "output": "Done"} for each in (custom, function)
    ]
    sent = [*ASKED, *(each.model_dump() for each in (thought, custom, function)), *results]
    text = fitting_turn(chat, ResponsesBody.model_validate(CODEX | {"input": sent})).text
    assert all(each in text for each in ("The sky.", "Lark", "<think>Hm</think>", "*** Begin", "[tool]Done"))
    assert text.count("mcp__sky__get") == 2


def test_a_custom_tools_regex_is_enforced(paced):
    tool = {"type": "custom", "name": "dial", "format": {"type": "grammar", "syntax": "regex", "definition": "1|22"}}
    answer = paced.post(RESPONSES, input="Go", tools=[tool, PATCH], tool_choice={"type": "custom", "name": "dial"})
    assert Response.model_validate(answer).output[0].input in ("1", "22")


def test_allowed_tools_may_name_one_in_a_namespace(paced):
    allowed = [{"type": "function", "name": "get", "namespace": "mcp__sky"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    (call,) = Response.model_validate(paced.post(RESPONSES, input="Go", tools=TOOLS, tool_choice=choice)).output
    assert (call.namespace, call.name) == ("mcp__sky", "get")
    clash = [*TOOLS, FORECAST | {"name": "mcp__sky__get"}]
    assert "taken" in paced.refusal(RESPONSES, input="Go", tools=clash)["message"]
    nested = {"type": "namespace", "name": "outer", "tools": TOOLS}
    assert "another" in paced.refusal(RESPONSES, input="Go", tools=[nested])["message"]


def test_input_tokens_are_counted_as_the_answer_counts_them_and_past_the_context(paced):
    body = CODEX | {"input": ASKED}
    counted = paced.openai.responses.input_tokens.count(extra_body=body).input_tokens
    assert counted == paced.post(RESPONSES, **body, max_output_tokens=1)["usage"]["input_tokens"]
    assert paced.post(RESPONSES + "/input_tokens", input="word " * 9000)["input_tokens"] > 9000


def test_truncation_drops_the_oldest_turns_but_not_the_instructions_or_the_question(paced, tmp_path):
    def step(number):
        call = {"type": "function_call", "call_id": f"c{number}", "name": "get", "arguments": "{}"}
        return [
            call,
            {"type": "function_call_output", "call_id": f"c{number}", "output": f"r{number}." + " word" * 500},
        ]

    items = [{"role": "user", "content": "Old"}, *step(0), *ASKED, *(item for at in range(1, 40) for item in step(at))]
    body = {"instructions": "Be brief.", "input": items, "max_output_tokens": 100}
    assert paced.refusal(RESPONSES, **body)["code"] == "context_length_exceeded"
    usage = paced.post(RESPONSES, **body, truncation="auto")["usage"]
    assert 8192 - 700 < usage["input_tokens"] <= 8192 - 100 and usage["output_tokens"] == 100
    assert paced.refusal(RESPONSES, input="word " * 9000, truncation="auto")["code"] == "context_length_exceeded"
    speaker = Speaker(tmp_path, FAMILIES["hermes"].template())
    speaker.frontend._status = lambda: Mock(limits=Mock(max_seq_len=8000))
    text = fitting_turn(speaker.chat, ResponsesBody.model_validate(body | {"truncation": "auto"})).text
    assert re.findall(r"Be \w+|Old|Go|r\d+", text) == ["Be brief", "Be kind", "Go", "r37", "r38", "r39"]
