"""Thinking is a phase: it has an effort and a budget, and stops and schemas begin after it."""

import pytest

from inflight import RequestError, SamplingParams
from inflight.engine.frontend.choice import Choice, Stops
from inflight.scheduler.request import Request, Update
from inflight.server.openai.chat import ChatBody
from tests.server.common.families import FAMILIES, Speaker
from tests.server.support import CHAT, CLOCK, HELLO, RESPONSES, joined, saying

OPEN = {"chat_template_kwargs": {"open_thought": True}}
EFFORTS = "{% if reasoning_effort | default('low') not in ('low', 'xhigh') %}{{ raise_exception('no') }}{% endif %}"
SHOWN = "{{ reasoning_effort }}|"


def turn_of(speaker, **body):
    return speaker.chat.turn(ChatBody.model_validate({"messages": HELLO} | body))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "reasoning_effort": "none"}),
        (CHAT, {"messages": HELLO, "thinking": {"type": "disabled"}}),
        (CHAT, {"messages": HELLO, "thinking_token_budget": 0}),
        (CHAT, {"messages": HELLO, "reasoning": {"enabled": False}}),
        (CHAT, {"messages": HELLO, "reasoning": {"reasoning_effort": "none"}}),
        (CHAT, {"messages": HELLO, "thinking": {"type": "adaptive", "effort": "none"}}),
        (RESPONSES, {"input": "Hello", "reasoning": {"effort": "none"}}),
    ],
)
def test_thinking_can_be_turned_off(thinker, path, body):
    off = thinker.post("/tokenize", messages=HELLO, chat_template_kwargs={"enable_thinking": False})["count"]
    usage = thinker.post(path, **body, **saying("Yes"))["usage"]
    assert (
        usage.get("prompt_tokens", usage.get("input_tokens"))
        == off
        != thinker.post("/tokenize", messages=HELLO)["count"]
    )


@pytest.mark.parametrize(
    ("family", "ending"),
    [("glm-4.7", "<think></think>"), ("harmony", "<|channel|>analysis<|message|><|end|><|start|>assistant")],
)
def test_a_model_with_no_switch_finds_its_thinking_over(tmp_path, family, ending):
    turn = turn_of(Speaker(tmp_path, FAMILIES[family].template()), reasoning_effort="none")
    assert turn.text.endswith("[assistant]" + ending) and not turn.opening


@pytest.mark.parametrize(
    ("template", "asked", "given"),
    [
        (SHOWN + FAMILIES["hermes"].template(), ["minimal", "high"], ["minimal", "high"]),
        (SHOWN + FAMILIES["harmony"].template(), ["none", "medium", "max"], ["low", "medium", "high"]),
        (EFFORTS + SHOWN + FAMILIES["hermes"].template(), ["medium", "high"], ["low", "xhigh"]),
    ],
    ids=["any", "harmony", "picky"],
)
def test_the_template_gets_the_nearest_effort_that_it_knows(tmp_path, template, asked, given):
    speaker = Speaker(tmp_path, template)
    assert [turn_of(speaker, reasoning_effort=each).text.partition("|")[0] for each in asked] == given


@pytest.mark.parametrize("name", ["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"])
@pytest.mark.parametrize("more", [{}, {"tools": [CLOCK]}, {"json_schema": {"const": [1]}}], ids=str)
def test_a_budget_ends_the_thinking_and_the_answer_follows(thinker, name, more):
    body = {"messages": HELLO, "max_tokens": 20, "seed": 1, "return_token_ids": True, name: 7, **OPEN, **more}
    (choice,) = thinker.post(CHAT, **body)["choices"]
    (close,) = thinker.post("/tokenize", prompt="</think>", add_special_tokens=False)["tokens"]
    assert choice["token_ids"].index(close) == 7 and choice["message"]["reasoning"]
    assert choice["message"]["content"] == "[1]" if "json_schema" in more else choice["message"]["content"]
    assert "reasoning" not in thinker.post(CHAT, **body, include_reasoning=False)["choices"][0]["message"]


def test_a_budget_that_cannot_be_counted_is_refused(tmp_path):
    with pytest.raises(RequestError, match="special token"):
        turn_of(Speaker(tmp_path, FAMILIES["hermes"].template(), special=False), thinking_token_budget=9)


def test_a_grammar_begins_after_the_thinking(thinker):
    body = {"messages": HELLO, "thinking_token_budget": 3, "grammar": 'root ::= "a" [b]{2}', **OPEN}
    assert joined([thinker.post(CHAT, **body)])[0]["text"] == "abb"


def test_stops_apply_to_the_answer_alone(paced):
    body = {"messages": HELLO, "stop": ["France", "\n"], **saying("<think>\nFrance?\n</think>\n\nParis, France")}
    for answer in joined([paced.post(CHAT, **body)]) + joined(paced.stream(CHAT, **body)[:-1]):
        assert (answer["reasoning"], answer["text"], answer["finish_reason"]) == ("France?", "Paris, ", "stop")


@pytest.mark.parametrize(
    ("family", "text", "stop", "kept"),
    [
        ("harmony", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>é a", "a", -1),
        ("hermes", "<thin air", "th", 1),
        ("glm-4.7", "é < x</think> x < y", "<", -3),
    ],
)
@pytest.mark.parametrize("special", [True, False])
def test_no_marker_is_taken_for_a_stop(tmp_path, family, special, text, stop, kept):
    speaker = Speaker(tmp_path, FAMILIES[family].template(), special)
    request = Request(id="", prompt=[9], max_tokens=99, params=SamplingParams())
    choice = Choice(0, request, speaker.tokenizer, Stops([stop], turn_of(speaker).answer_finder))
    assert "".join(choice.absorb(Update("", [each])).text for each in speaker.tokenizer.encode(text)) == text[:kept]
