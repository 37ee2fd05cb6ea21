"""In each family's format: what the template writes is read back, and whatever is read as a call was held."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from inflight import RequestError
from inflight.engine.frontend.formats import FORMATS, markers_among
from inflight.server.common import template
from inflight.server.openai.chat import ChatBody
from tests.server.common.families import END, FAMILIES, Speaker
from tests.server.support import HELLO

PLACE = {"type": "object", "properties": {"x": {"type": "array", "items": {"enum": [1, "é", False]}}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "fast": {"type": "boolean"},
        "id": {"type": ["string", "null"], "maxLength": 4},
        "kind": {"$ref": "#/$defs/kind"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "size": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 10}]},
        "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days"],
    "$defs": {"place": PLACE | {"additionalProperties": False}, "kind": {"enum": ["1", "a b"]}},
}
OPEN = {"type": "object", "properties": {"a": {"const": "b"}}, "additionalProperties": {"type": "integer"}}
SCHEMAS = {"get": SCHEMA, "get_time": {"type": "object", "maxProperties": 0}, "get-any": OPEN}
TOOLS = [
    {"function": {"name": name, "strict": True, "parameters": {} if name == "get_time" else schema}}
    for name, schema in SCHEMAS.items()
]
SIMPLE = {"city": ' Pa"r\\is\n<b> {1} é\n', "days": 2, "fast": True, "id": "12", "kind": "1", "note": None}
NESTED = SIMPLE | {"place": {"x": [1, "é", False]}, "size": 12, "zip": "75"}


@pytest.fixture(scope="module", params=[(name, special) for name in FAMILIES for special in (True, False)], ids=str)
def speaker(request, tmp_path_factory):
    name, special = request.param
    speaker = Speaker(tmp_path_factory.mktemp("family"), FAMILIES[name].template(), special)
    speaker.name, speaker.family, speaker.several = name, FAMILIES[name], name not in ("harmony", "llama-3")
    return speaker


def turn_of(speaker, messages=HELLO, **body):
    return speaker.chat.turn(ChatBody.model_validate({"messages": messages, "tools": TOOLS} | body))


def within_reach(speaker, options):
    """A budget needs a special token to end the thinking."""
    return options if speaker.tokenizer.markers else options | {"thinking_token_budget": None}


def said(calls, content="", thought=""):
    listed = [
        {"id": f"c{at}", "function": {"name": name, "arguments": json.dumps(it)}} for at, (name, it) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": listed}


def written(speaker, message):
    """The assistant's turn as the template writes it, without what the prompt holds of it."""
    whole = turn_of(speaker, [*HELLO, message, *HELLO]).text
    return whole.removeprefix(turn_of(speaker).text).partition(END)[0]


def read(turn, pieces):
    parser, found = turn.parser(), {"reasoning": "", "content": "", "calls": []}
    for kind, text in [part for piece in pieces for part in parser.feed(piece, False)] + parser.feed("", True):
        if kind == "call":
            found["calls"].append([text, ""])
        elif kind == "arguments":
            found["calls"][-1][1] += text
        else:
            found[kind] += text
    return found


def parsed(found):
    return [(name, json.loads(arguments)) for name, arguments in found["calls"]]


def matcher_of(speaker, turn):
    matcher = LLMatcher(speaker.for_grammars, turn.constraint["grammar"], log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def test_a_turn_is_read_back_wherever_the_stream_is_cut(speaker):
    assert speaker.chat.template.native_format is FORMATS[speaker.name]
    calls = [("get", NESTED), ("get_time", {})][: 1 + speaker.several]
    thought, remark = "Let me think." * bool(speaker.family.thought), "One moment." * speaker.several
    turn = turn_of(speaker, tools=[{"function": each["function"] | {"strict": False}} for each in TOOLS])
    for message in said(calls, remark, thought), said([], "Use {x} < 3.", thought):
        tokens = speaker.tokenizer.encode(written(speaker, message), False)
        text = b"".join(speaker.tokenizer.pieces[each] for each in tokens).decode()  # as the client would see it
        found = read(turn, text)
        assert (found["reasoning"], found["content"]) == (thought, message["content"])
        assert parsed(found) == calls * bool(message["tool_calls"])
        assert all(read(turn, [text[:cut], text[cut:]]) == found for cut in range(len(text)))


def test_arguments_come_while_they_are_written(speaker):
    text = written(speaker, said([("get", {"city": "Paris is long", "days": 1})], thought="Hm"))
    parts = turn_of(speaker).parser().feed(text.partition("long")[0], False)
    assert parts[-1].kind == "arguments" and parts[-1].text.endswith("Paris is ")


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"thinking_token_budget": 99}], ids=str)
def test_the_grammar_admits_what_the_template_writes(speaker, options):
    arguments = SIMPLE | ({"fast": None} if speaker.name == "qwen-xml" else {})  # which writes True, as Python does
    calls = [("get", {key: it for key, it in arguments.items() if it is not None or key == "note"}), ("get_time", {})]
    calls, turn = calls[: 1 + speaker.several], turn_of(speaker, **within_reach(speaker, options))
    text = written(speaker, said(calls, thought="Hm"))
    text = text.removeprefix(turn.opening) if not speaker.family.thought else text
    matcher = matcher_of(speaker, turn)
    assert matcher.consume_tokens(speaker.tokenizer.encode(text, False)), matcher.get_error()
    assert matcher.is_accepting() and parsed(read(turn, text)) == calls


def wander(speaker, turn, wishes, rng):
    """What a model might say under the grammar, if it tried to write parts of `wishes`. None if it does not end."""
    matcher, tokens, end = matcher_of(speaker, turn), [], speaker.frontend.eos_tokens[0]
    closers = speaker.spelt('"}]1')
    for _ in range(150):
        wish = rng.choice(wishes)
        wish = wish[rng.randrange(len(wish)) :] if rng.random() < 0.5 else wish
        wanted = (speaker.spelt if rng.random() < 0.4 else lambda text: speaker.tokenizer.encode(text, False))(wish)
        for token in [*wanted[: matcher.validate_tokens(wanted)], *[None] * rng.randrange(12)]:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (matcher.get_error(), speaker.tokenizer.decode(tokens))
            if mask[end] and (mask.sum() == 1 or rng.random() < 0.01):
                return b"".join(speaker.tokenizer.pieces[each] for each in tokens).decode(errors="replace")
            if token is None or not mask[token]:
                mask[end] = 0
                token = int(
                    rng.choice([each for each in closers if mask[each] and rng.random() < 0.3] or mask.nonzero()[0])
                )
            matcher.consume_token(token)
            tokens.append(token)
    return None


ROUNDS = 2
ASKED = [
    {},
    {"tool_choice": "required", "thinking_token_budget": 30},
    {"tool_choice": {"type": "function", "function": {"name": "get"}}, "reasoning_effort": "none"},
    {"structured_outputs": {"regex": "(?s:.*)"}},
    {"structured_outputs": {"json": {"type": "string"}}},
]


def test_what_the_grammar_admits_is_read_as_whole_calls_that_obey_their_schemas(speaker):
    rng, calls = random.Random(0), 0
    turns = [("get", SIMPLE), ("get", {"city": 1, "size": "5"}), ("get-any", {"b": 1, "a": 2}), ("get_time", {"a": 1})]
    wishes = [written(speaker, said([call], thought="Hm")) for call in turns]
    wishes += [FORMATS[speaker.name].begin + each.partition(FORMATS[speaker.name].begin or "\0")[2] for each in wishes]
    wishes += [
        *(speaker.family.thought or ["<think>"]),
        " ",
        "\n\n",
        ";",
        "<|python_tag|>",
        "<|channel|>final<|message|>",
    ]
    for options in ASKED * ROUNDS:
        turn = turn_of(speaker, **within_reach(speaker, options))
        if (text := wander(speaker, turn, list(filter(None, wishes)), rng)) is None:
            continue
        found = read(turn, [text])
        assert found == read(turn, text), text
        assert "tool_choice" not in options or (found["calls"] and not found["content"]), text
        for name, arguments in parsed(found):
            jsonschema.validate(arguments, SCHEMAS[name])
            calls += 1
    assert calls >= ROUNDS


def test_our_own_answer_can_be_sent_back_even_if_it_was_cut_short(speaker):
    message = said([("get", {"city": "Rome"}), ("get", {"city": "Oslo"})], "One moment.", "Hm")
    message["tool_calls"][1]["function"]["arguments"] = '{"city": "Osl'
    results = [{"role": "tool", "tool_call_id": f"c{at}", "content": text} for at, text in enumerate(["Warm", "Cold"])]
    text = turn_of(speaker, [*HELLO, message, *results]).text
    order = ["Rome", "Osl", "Warm", "Cold"] if speaker.several else ["Rome", "Warm", "Osl", "Cold"]
    assert sorted(order, key=text.index) == order and "get_time" in text
    assert ("Hm" in text) == bool(speaker.family.thought)


def test_thinking_goes_back_in_the_content_if_mistrals_template_has_no_field_for_it(tmp_path):
    speaker = Speaker(tmp_path, FAMILIES["mistral"].template().replace("m.reasoning_content", "m.absent"))
    assert written(speaker, said([("get_time", {})], "So", "Hm")).startswith("[THINK]Hm[/THINK]So[TOOL_CALLS]")


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(speaker):
    for odd in {"type": "string", "pattern": "^(?!x)"}, {"type": "array", "uniqueItems": True}:
        function = {"name": "odd", "parameters": {"properties": {"a": odd}}}
        matcher_of(speaker, turn_of(speaker, tools=[*TOOLS, {"function": function}]))
        with pytest.raises(RequestError, match=r"The tool odd: .*(look-around|list\[str\])"):
            turn_of(speaker, tools=[{"function": function | {"strict": True}}])


def test_a_template_whose_time_explodes_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(template, "MAX_RENDER_SECONDS", 0.05)
    speaker = Speaker(tmp_path, "{% for m in messages %}" * 2 + "{% if m.role %}{% endif %}" + "{% endfor %}" * 2)
    with pytest.raises(RequestError, match="send fewer"):
        turn_of(speaker, HELLO * 2001)


def test_references_cannot_multiply_a_schema_without_bound(tmp_path):
    parameters = {"properties": {f"p{at}": {"$ref": "#/$defs/a"} for at in range(999)}, "$defs": {"a": {"const": "a"}}}
    tools = [{"function": {"name": "f", "strict": True, "parameters": parameters}}]
    with pytest.raises(RequestError, match="passes"):
        turn_of(Speaker(tmp_path, FAMILIES["qwen-xml"].template()), tools=tools)


def test_a_special_token_is_a_marker_only_beside_its_familys_opening():
    assert markers_among(["<|end|>", "<|user|>", "<think>"]) == {"<think>"}
    assert markers_among(["<|end|>", "<|channel|>", "<|return|>"]) == {"<|end|>", "<|channel|>"}
