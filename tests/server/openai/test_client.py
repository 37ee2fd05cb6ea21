"""The openai package, unmodified, on the real model."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.support import CHAT, HELLO, RESPONSES

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris", "Oslo"]
    in_europe: bool


@pytest.fixture
def greedy(real):
    return {"model": real.model, "temperature": 0}


def test_chat_and_its_stream_helper(real, greedy):
    answer = real.openai.chat.completions.create(messages=CAPITAL, max_tokens=12, **greedy)
    assert "Paris" in answer.choices[0].message.content
    with real.openai.chat.completions.stream(messages=CAPITAL, max_tokens=12, **greedy) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == answer.choices[0].message.content
    ChatCompletion.model_validate(real.post(CHAT, messages=HELLO, max_tokens=2, logprobs=True, top_logprobs=2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(real, greedy):
    stream = real.openai.completions.create(prompt="One, two, three,", max_tokens=2, stream=True, **greedy)
    assert "".join(chunk.choices[0].text for chunk in stream) == " four,"


def test_parse(real, greedy):
    chat = real.openai.chat.completions.parse(messages=CAPITAL, response_format=Capital, **greedy)
    response = real.openai.responses.parse(input=CAPITAL, text_format=Capital, **greedy)
    assert chat.choices[0].message.parsed.city == "Paris" and response.output_parsed == chat.choices[0].message.parsed


def test_a_tool_conversation_through_the_chat_stream_helper(real, greedy):
    tools = [openai.pydantic_function_tool(Capital)]
    with real.openai.chat.completions.stream(messages=CAPITAL, tools=tools, tool_choice="required", **greedy) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)
    history = [*CAPITAL, message, {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
    assert real.openai.chat.completions.create(
        messages=history, tools=tools, max_tokens=3, **greedy
    ).usage.completion_tokens


def test_a_tool_conversation_through_the_responses_stream_helper(real, greedy):
    tools = [openai.pydantic_function_tool(Capital)]
    with real.openai.responses.stream(input=CAPITAL, tools=tools, tool_choice="required", **greedy) as stream:
        arguments = "".join(event.delta for event in stream if event.type == "response.function_call_arguments.delta")
        first = stream.get_final_response()
    (call,) = first.output
    assert call.parsed_arguments == Capital.model_validate_json(arguments)
    history = [*CAPITAL, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Noted."}]
    second = real.openai.responses.parse(input=history, tools=tools, max_output_tokens=3, **greedy)
    assert second.usage.input_tokens > first.usage.input_tokens


def test_an_earlier_output_is_part_of_the_next_prompt(real, greedy):
    first = real.openai.responses.create(input=CAPITAL, instructions="Be brief.", max_output_tokens=8, **greedy)
    again = {"role": "user", "content": "Again"}
    second = real.openai.responses.create(input=[*CAPITAL, *first.output, again], max_output_tokens=8, **greedy)
    messages = [*CAPITAL, {"role": "assistant", "content": first.output_text}, again]
    chat = real.openai.chat.completions.create(messages=messages, max_tokens=8, **greedy)
    assert (second.output_text, second.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


def test_every_responses_event_fits_the_clients_types(paced):
    said = '<think>Hm</think>Wait.<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    script = paced.saying_despite_tools(said, messages=HELLO, tools=[{"function": {"name": "f"}}])
    body = {"input": HELLO, "tools": [{"type": "function", "name": "f"}], **script}
    events = paced.stream(RESPONSES, **body)
    for number, event in enumerate(events):
        assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event).sequence_number == number
    assert [item["type"] for item in events[-1]["response"]["output"]] == ["reasoning", "message", "function_call"]
    assert Response.model_validate(paced.post(RESPONSES, **body)).output_text == "Wait."


def test_errors_become_the_clients_exceptions(real):
    with pytest.raises(openai.NotFoundError):
        real.openai.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        real.openai.chat.completions.create(model=real.model, messages=HELLO, temperature=-1, stream=True)
    # LiteLLM and LangChain tell this one by the exception's text.
    with pytest.raises(
        openai.BadRequestError, match=r"This model's maximum context length is.*context_length_exceeded"
    ):
        real.openai.responses.create(model=real.model, input="a " * 9000)
