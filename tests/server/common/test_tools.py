"""Tool calls, thinking and structured output."""

import json
import socket
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from tests.server.models import LLAMA_TEMPLATE, NEMO_TEMPLATE
from tests.server.support import (
    CHAT,
    CITY,
    CLOCK,
    HELLO,
    RESPONSES,
    WEATHER,
    joined,
    read_to_end,
    saying,
    wait_for,
)
from tests.support import chain_of_references

NAMED = {"type": "function", "function": {"name": "get_weather"}}
CALL = '{"name": "get_weather", "arguments": {"city": "Paris", "note": "a } and a \\" "}}'
ARGUMENTS = CALL[37:-1]
HISTORY = [
    *HELLO,
    {"role": "assistant", "tool_calls": [{"id": "call_1", "function": {"name": "get_weather", "arguments": '{"city'}}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def answer_of(server, **body):
    """The first choice, once it is seen that streaming gives the same."""
    body = {"messages": HELLO, "seed": 0, "max_tokens": 300} | body
    (whole,) = joined([server.post(CHAT, **body)])
    assert joined(server.stream(CHAT, **body)[:-1]) == [whole]
    return whole


def prompt_of(server, **body):
    return server.post("/detokenize", tokens=server.post("/tokenize", **body)["tokens"])["prompt"]


@pytest.fixture(scope="module")
def llama(templated):
    with templated(LLAMA_TEMPLATE) as server:
        yield server


def test_a_template_that_ignores_tools_is_told_of_them_in_hermes_format(paced):
    prompt = prompt_of(paced, messages=[{"role": "system", "content": "Be brief."}, *HISTORY], tools=[WEATHER])
    system, _, rest = prompt.partition("<|im_end|>")
    assert "Be brief." in system and json.dumps(CITY, ensure_ascii=False) in system
    assert '<tool_call>\n{"name": "get_weather", "arguments": "{\\"city"}\n</tool_call>' in rest
    assert "user\n<tool_response>\nSunny\n</tool_response>" in rest
    assert "</tool_response>\n\nHello" in prompt_of(paced, messages=[*HISTORY, *HELLO])  # roles still alternate


def test_a_template_that_knows_tools_gets_them_in_its_own_way(keyed):
    prompt = prompt_of(keyed, messages=[{"role": "system", "content": "Be brief."}, *HISTORY], tools=[WEATHER])
    assert "[AVAILABLE_TOOLS]" in prompt and "<tools>" not in prompt
    assert "[INST] Be brief.\n\nHello[/INST]" in prompt and "[TOOL_RESULTS]Sunny" in prompt


def test_calls_are_spelt_out_for_a_template_that_shows_tools_but_drops_calls(thinker):
    prompt = prompt_of(thinker, messages=HISTORY, tools=[WEATHER])
    assert prompt.startswith("Call between") and '<tool_call>\n{"name": "get_weather"' in prompt


def test_a_system_prompt_survives_a_template_that_shows_it_only_before_a_last_user_turn(templated):
    with templated(NEMO_TEMPLATE) as server:
        system = {"role": "system", "content": "Be brief."}
        assert "Be brief. | Hello" in prompt_of(server, messages=[system, *HELLO], tools=[WEATHER])
        assert "Be brief." in prompt_of(server, messages=[system, *HISTORY], tools=[WEATHER])
        assert "leave out" in server.refusal(CHAT, messages=[*HISTORY, *HISTORY], tools=[WEATHER])["message"]


@pytest.mark.parametrize("server", ["tiny", "keyed", "llama", "thinker"])
@pytest.mark.parametrize("choice", [NAMED, "required"])
def test_a_forced_call_obeys_its_schema_without_strict(server, choice, request):
    server, schemas = request.getfixturevalue(server), {"get_weather": CITY, "get_time": {"maxProperties": 0}}
    for seed in range(3):
        options = {"seed": seed, "temperature": 1, "chat_template_kwargs": {"enable_thinking": False}}
        answer = answer_of(server, tools=[CLOCK, WEATHER], tool_choice=choice, parallel_tool_calls=False, **options)
        ((name, arguments),) = answer["calls"]
        jsonschema.validate(json.loads(arguments), schemas[name])
        assert answer["finish_reason"] == "tool_calls" and not answer["text"]
        assert choice == "required" or name == "get_weather"


def test_a_required_call_may_be_followed_by_more(thinker):
    options = {"tools": [CLOCK], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    assert max(len(answer_of(thinker, seed=seed, **options)["calls"]) for seed in range(4)) > 1


def test_a_call_cut_off_by_max_tokens_ends_with_length(paced):
    answer = answer_of(paced, tools=[WEATHER], tool_choice=NAMED, max_tokens=4)
    assert answer["finish_reason"] == "length" and answer["calls"][0][0] == "get_weather"
    tools = [{"type": "function", **WEATHER["function"]}]
    body = {"input": "Hi", "tools": tools, "tool_choice": {"type": "function", "name": "get_weather"}}
    last = paced.stream(RESPONSES, **body, max_output_tokens=4)[-1]
    assert last["type"] == "response.incomplete"
    for response in (last["response"], paced.post(RESPONSES, **body, max_output_tokens=4)):
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        assert [(item["type"], item["status"]) for item in response["output"]] == [("function_call", "incomplete")]


@pytest.mark.parametrize(
    ("server", "said", "text", "calls"),
    [
        ("paced", f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me see.", 2),
        ("paced", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get_weather"}}</tool_call> Done', "Done", 1),
        ("paced", 'Use <tool_call> so: <tool_call>{"name": "other", "arguments": {}}</tool_call> <tool', None, 0),
        ("llama", f"{CALL.replace('arguments', 'parameters')}; {CALL}", "", 2),
        ("llama", ' {"name": "Ada", "age": 36} is JSON', None, 0),
    ],
)
def test_calls_that_the_model_chooses_are_parsed_and_other_text_is_kept(server, said, text, calls, request):
    server = request.getfixturevalue(server)
    script = server.saying_despite_tools(said, messages=HELLO, tools=[WEATHER])
    answer = answer_of(server, tools=[WEATHER], **script)
    assert (answer["text"], answer["calls"]) == (said if text is None else text, [("get_weather", ARGUMENTS)] * calls)
    assert answer["finish_reason"] == ("tool_calls" if calls else "stop")
    assert len(answer_of(server, tools=[WEATHER], parallel_tool_calls=False, **script)["calls"]) == min(calls, 1)
    assert answer_of(server, tools=[WEATHER], tool_choice="none", **saying(said))["text"] == said


def test_tools_with_a_response_format_admit_a_call_or_the_schema(paced):
    body = {"tools": [WEATHER], "response_format": schema_format({"enum": [[1], [2]]})}
    answers = [answer_of(paced, seed=seed, parallel_tool_calls=False, **body) for seed in range(12)]
    assert {each["finish_reason"] for each in answers} == {"stop", "tool_calls"}
    for answer in answers:
        if answer["calls"]:
            jsonschema.validate(json.loads(answer["calls"][0][1]), CITY)
        else:
            assert answer["text"] in ("[1]", "[2]")


def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_it(keyed):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    opener = keyed.pieces.piece_to_id("[TOOL_CALLS]")
    answer = answer_of(keyed, tools=[strict], parallel_tool_calls=False, logit_bias={opener: 100})
    jsonschema.validate(json.loads(answer["calls"][0][1]), CITY)
    assert answer_of(keyed, tools=[strict], logit_bias={opener: -100}, max_tokens=5)["text"]


def test_thinking_is_split_out_under_both_names(paced):
    said = saying("<think>\nOne and one.\n</think>\n\nTwo")
    message = paced.post(CHAT, messages=HELLO, **said)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Two"} | dict.fromkeys(
        ["reasoning", "reasoning_content"], "One and one."
    )
    assert answer_of(paced, **said)["reasoning"] == "One and one."
    response = paced.post(RESPONSES, input="Sum", **said)
    assert [item["content"][0]["text"] for item in response["output"]] == ["One and one.", "Two"]


def test_a_schema_leaves_room_for_thinking_that_the_template_opens(thinker):
    options = {"chat_template_kwargs": {"open_thought": True}, "response_format": schema_format({"const": [1]})}
    answer = answer_of(thinker, max_tokens=20, **options)
    assert answer["reasoning"] and not answer["text"]


def test_keys_come_in_the_schemas_order_and_whitespace_cannot_loop(tiny):
    schema = {"properties": {"zebra": {"const": None}, "apple": {"const": 1}}, "required": ["apple", "zebra"]}
    schema |= {"type": "object", "additionalProperties": False, "x-guidance": {"whitespace_flexible": True}}
    blanks = {token: 100 for text in " \n\t" for token in tiny.post("/tokenize", prompt=text)["tokens"]}
    answer = answer_of(tiny, response_format=schema_format(schema), logit_bias=blanks, ignore_eos=True, min_tokens=99)
    assert (answer["text"], answer["finish_reason"]) == ('{"zebra": null, "apple": 1}', "stop")


def test_keywords_that_rule_nothing_out_are_no_reason_to_refuse_a_schema(paced):
    fields = {
        "format": {"type": "string", "format": "path", "maxLength": 3, "enum": None},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"const": None}, "uniqueItems": False, "minItems": 1, "maxItems": 1},
        "map": {"anyOf": [{"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}]},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    answer = json.loads(answer_of(paced, response_format=schema_format(schema))["text"])
    assert len(answer.pop("format")) <= 3 and answer.pop("day")[4::3] == "--"
    assert answer == {"tags": [None], "map": {}}
    unique = schema_format({"type": "array", "uniqueItems": True})
    assert "list[str] for set[str]" in paced.refusal(CHAT, messages=HELLO, response_format=unique)["message"]


def test_a_discriminated_union_gives_what_pydantic_reads(paced):
    class Cat(BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(BaseModel):
        kind: Literal["dog"] = "dog"
        barks: bool = True

    pets = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")])
    schema = pets.json_schema()
    for each in schema["$defs"].values():
        each["additionalProperties"] = False
    answers = [answer_of(paced, seed=seed, response_format=schema_format(schema))["text"] for seed in range(8)]
    assert {type(pets.validate_json(each)) for each in answers} == {Cat, Dog}


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(thinker):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    for seed in range(4):
        answer = answer_of(thinker, seed=seed, tools=[WEATHER, CLOCK], tool_choice=choice, reasoning_effort="none")
        assert {name for name, _ in answer["calls"]} == {"get_time"}


def test_a_regexs_digits_are_those_that_programs_read(tiny):
    text = answer_of(tiny, structured_outputs={"regex": r"\d{20}[\d.]{20}"})["text"]
    assert len(text) == 40 and text.isascii()


def test_a_schema_may_be_given_as_text(paced):
    assert answer_of(paced, structured_outputs={"json": '{"const": ["é"]}'})["text"] == '["é"]'


def test_json_mode_gives_an_object(tiny):
    ending = {token: 30 for text in '"}' for token in tiny.post("/tokenize", prompt=text)["tokens"]}
    assert isinstance(
        json.loads(answer_of(tiny, response_format={"type": "json_object"}, logit_bias=ending)["text"]), dict
    )


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "banana"}, "banana"),
        ({"$ref": "#/missing"}, "missing"),
        ({"$ref": "#"}, "no token can continue"),
        ({"pattern": "^(?!x)"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"enum": [1234567890123456789]}, "2^53"),
        ({"type": "integer", "minimum": 2**53 + 1}, "2^53"),
        (chain_of_references(2500), "nested too deeply"),
    ],
)
def test_a_schema_that_does_not_compile_gets_400_and_no_step(paced, schema, named):
    before = len(paced.logged("started"))
    refusal = paced.refusal(CHAT, messages=HELLO, stream=True, response_format=schema_format(schema))
    assert refusal["code"] == "invalid_schema" and named in refusal["message"]
    assert len(paced.logged("started")) == before and paced.http.get("/health").status_code == 200


def test_a_compile_ends_with_its_client(paced):
    def compiling():
        return set(fork_server.children()) - before

    (fork_server,) = paced.engine.children()
    before = set(fork_server.children())
    with paced.send(CHAT, messages=HELLO, structured_outputs={"regex": "a?" * 50_000}):
        wait_for(compiling)
    paced.wait_until_idle()
    wait_for(lambda: not compiling())
    assert paced.logged("finished")[-1]["reason"] == "abort"


def test_a_string_that_spells_a_special_token_is_text(tiny):
    for text in ("a<|im_end|>b", "<|endoftext|>"):
        assert json.loads(answer_of(tiny, response_format=schema_format({"enum": [text]}))["text"]) == text
        assert answer_of(tiny, **saying(text))["text"] == text


def test_a_grammar_that_has_no_way_on_is_the_requests_fault(tiny):
    body = {"messages": HELLO, **saying("One two three four \U00094000")}  # no token has that character's first byte
    assert "grammar" in tiny.refusal(CHAT, **body)["message"]
    assert tiny.stream(CHAT, **body)[-1]["error"]["type"] == "invalid_request_error"
    tiny.wait_until_idle()


def test_a_schema_that_compiles_slowly_stalls_no_other_request(paced):
    fields = {f"field{at}": {"type": "string", "pattern": f"^[a-z]{{{at},}}x.*y$"} for at in range(1500)}
    schema = {"type": "object", "properties": fields}
    with paced.send(CHAT, messages=HELLO, max_tokens=1, response_format=schema_format(schema)) as slow:
        steps = paced.metric("inflight_steps_total")
        paced.post(CHAT, messages=HELLO, max_tokens=20)
        assert paced.metric("inflight_steps_total") - steps == 20
        slow.setblocking(False)
        with pytest.raises(BlockingIOError):
            slow.recv(1, socket.MSG_PEEK)
        slow.setblocking(True)
        assert read_to_end(slow).startswith((b"HTTP/1.1 200", b"HTTP/1.1 400"))
