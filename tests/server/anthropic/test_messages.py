"""Anthropic's protocol, through its own SDK."""

import json
import re
from typing import Literal

import anthropic
import jsonschema
import pytest
from pydantic import BaseModel, TypeAdapter

from inflight.engine.outputs import Output
from inflight.errors import EngineError
from inflight.server.anthropic.bodies import MessagesBody
from inflight.server.anthropic.routes import MessagesView
from tests.server.common.families import FAMILIES, Speaker
from tests.server.support import CHAT, CITY, HELLO, MESSAGES, joined

WEATHER = {"name": "get_weather", "description": "A forecast.", "input_schema": CITY}
GREEDY = {"extra_body": {"temperature": 0}}


def client_of(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def ask(server, **body):
    """The answer, once it is seen that streaming gives the same."""
    body = {"model": server.model, "max_tokens": 100, "messages": HELLO} | GREEDY | body
    with client_of(server) as client:
        whole = client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            streamed = stream.get_final_message()
    same = {"content": {"__all__": {"type", "text", "thinking", "name", "input"}}, "stop_reason": True}
    assert streamed.model_dump(include=same) == whole.model_dump(include=same)
    assert (streamed.stop_sequence, streamed.usage.output_tokens) == (whole.stop_sequence, whole.usage.output_tokens)
    return anthropic.types.Message.model_validate(whole.model_dump())


def test_a_conversation_with_a_tool_takes_two_turns(real):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = ask(real, messages=messages, tools=[WEATHER], tool_choice={"type": "any"})
    (call,) = first.content
    jsonschema.validate(call.input, CITY)
    assert (first.stop_reason, call.name) == ("tool_use", "get_weather")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "It is sunny."}]}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(real, messages=messages, tools=[WEATHER])
    assert second.stop_reason == "end_turn" and "sunny" in second.content[0].text


def test_the_answer_is_that_of_a_chat_and_ends_for_the_right_reason(real):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    chat = real.post(CHAT, messages=[{"role": "system", "content": "Be brief."}, *HELLO], temperature=0, max_tokens=6)
    text = joined([chat])[0]["text"]
    cut = ask(real, system=[{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, *system], max_tokens=6)
    assert (cut.content[0].text, cut.stop_reason) == (text, "max_tokens")
    stopped = ask(real, system=system, stop_sequences=["never", text[-4:]])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        text[:-4],
        "stop_sequence",
        text[-4:],
    )
    begun = [{"role": "user", "content": "Name a city."}, {"role": "assistant", "content": "I like New"}]
    assert ask(real, messages=begun, max_tokens=1).content[0].text == " York"


def test_output_can_follow_a_schema(paced):
    class Choice(BaseModel):
        city: Literal["Rome", "Oslo"]

    with client_of(paced) as client:
        answer = client.messages.parse(model=paced.model, max_tokens=99, messages=HELLO, output_format=Choice)
    assert answer.parsed_output.city in ("Rome", "Oslo")


def test_usage_splits_the_counted_tokens_into_new_and_cached(paced):
    body = {"model": paced.model, "system": "Count these words. " * 50, "messages": HELLO, "tools": [WEATHER]}
    with client_of(paced) as client:
        counted = client.messages.count_tokens(**body).input_tokens
        cold = client.messages.create(**body, max_tokens=1).usage
        warm = next(iter(list(client.messages.create(**body, max_tokens=9, stream=True)))).message.usage
    assert warm.cache_read_input_tokens > 200 > cold.cache_read_input_tokens
    assert [each.input_tokens + each.cache_read_input_tokens for each in (cold, warm)] == [counted, counted]


def test_a_model_thinks_only_when_asked_and_within_its_budget(thinker):
    opened = {"extra_body": {"chat_template_kwargs": {"open_thought": True}, "seed": 0}, "max_tokens": 12}
    assert [each.type for each in ask(thinker, **opened).content] == ["text"]
    thinking = {"type": "enabled", "budget_tokens": 5}
    assert [each.type for each in ask(thinker, thinking=thinking, **opened).content] == ["thinking", "text"]
    assert [each.type for each in ask(thinker, thinking=thinking | {"display": "omitted"}, **opened).content] == [
        "text"
    ]
    assert ask(thinker, max_tokens=600).stop_reason == "model_context_window_exceeded"


def test_blocks_stream_in_order_and_can_be_sent_back(tmp_path):
    chat = Speaker(tmp_path, FAMILIES["qwen-xml"].template()).chat
    body = {"messages": HELLO, "max_tokens": 9, "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    call = "<tool_call>\n<function=get_weather>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    text = f'Hm\n</think>\n\nSay "".\n{call}\n{call}'
    view = MessagesView(MessagesBody.model_validate(body), "m", chat)
    deltas = [*(Output(0, (), letter) for letter in text), Output(0, (), finish_reason="stop")]
    named = re.findall(rb"event: (.*)\ndata: (.*)", b"".join(map(view.events, deltas)))
    events = [TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_json(data) for _, data in named]
    order = " ".join(name.decode().removeprefix("content_block_") for name, _ in named)
    assert re.fullmatch(r"message_start (start (delta )+stop ){4}message_delta message_stop", order)
    assert [each.index for each in events if each.type == "content_block_stop"] == [0, 1, 2, 3]
    assert json.loads(view.failure(EngineError("Gone")).partition(b"data:")[2])["error"]["type"] == "api_error"

    blocks = MessagesView(view.body, "m", chat).whole([Output(0, (), text, finish_reason="stop")])["content"]
    results = [
        {"type": "tool_result", "tool_use_id": each["id"], "content": "No", "is_error": True} for each in blocks[2:]
    ]
    turns = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
    ]
    prompt = chat.turn(MessagesBody.model_validate(body | {"messages": [*HELLO, *turns]})).text
    assert f'<think>\nHm\n</think>\n\nSay "".{call}\n{call}' in prompt
    assert re.findall(r"\[(tool|user)\]([^<]*)", prompt)[1:] == [
        *[("tool", "The call failed:\nNo")] * 2,
        ("user", "So?"),
    ]


def test_keys_and_errors_are_as_the_sdk_expects(keyed):
    def refusal(kind, key="secret-two", **body):
        with client_of(keyed, key) as client, pytest.raises(kind) as raised:
            client.messages.create(**{"model": "first", "max_tokens": 1, "messages": HELLO} | body)
        return anthropic.types.ErrorResponse.model_validate(raised.value.body).error

    assert refusal(anthropic.AuthenticationError, "wrong").type == "authentication_error"
    assert refusal(anthropic.NotFoundError, model="claude").type == "not_found_error"
    long = refusal(anthropic.BadRequestError, system="word " * 600)
    assert long.type == "invalid_request_error" and long.message.startswith("prompt is too long")


NESTED = [{"role": "user", "content": [{"type": "tool_result", "content": [{}] * 100}] * 1000}]


@pytest.mark.parametrize("path", [MESSAGES, MESSAGES + "/count_tokens"])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [WEATHER | {"name": 'a"b'}]}, "name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "content": "Lost"}]}]}, "needs the key text"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use", "name": "f"}]}]}, "assistant's"),
        ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [{}]}]}, "tool_use"),
        ({"response_format": {"type": "json_object"}}, "output_config.format"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"title": "a" * 300_000}}}}, "--max-schema"),
        ({"messages": []}, "empty"),
        ({"messages": NESTED}, "50000"),
    ],
)
def test_a_bad_request_is_refused_by_name(paced, path, body, named):
    assert named in paced.refusal(path, **{"messages": HELLO, "max_tokens": 1} | body)["message"]
