"""Fields that vLLM's, SGLang's and llama.cpp's clients send, and that work here."""

import json

import pytest
import torch

from tests.server.support import CHAT, COMPLETIONS, HELLO, RESPONSES, joined, saying

GREEDY = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 8, "return_token_ids": True}
ONE = {"const": [1]}


def choice_of(server, **body):
    return server.post(COMPLETIONS, **body)["choices"][0]


def test_bad_words_are_never_said(real):
    body = GREEDY | {"prompt": "The Statue of Liberty stands in the harbor of New"}
    assert choice_of(real, **body)["text"].startswith(" York City")
    assert not choice_of(real, **body, bad_words=["York"])["text"].startswith(" York")
    text = choice_of(real, **body, bad_words=["York City"])["text"]
    assert text.startswith(" York") and "York City" not in text


def test_only_allowed_tokens_are_chosen_and_of_those_the_likeliest(tiny):
    allowed = [300, 4000, 49151]
    choice = choice_of(tiny, **GREEDY, allowed_token_ids=allowed)
    logits = tiny.oracle(torch.tensor([choice["prompt_token_ids"] + choice["token_ids"][:-1]])).logits[0, -8:]
    assert choice["token_ids"] == [allowed[best] for best in logits[:, allowed].argmax(1)]


@pytest.mark.parametrize("name", ["include_stop_str_in_output", "no_stop_trim"])
def test_a_stop_can_be_kept(paced, name):
    body = {"prompt": "Go", "max_tokens": 50, "stop": "two th", name: True, **saying("one two three")}
    assert choice_of(paced, **body)["text"] == joined(paced.stream(COMPLETIONS, **body)[:-1])[0]["text"] == "one two th"


def test_special_tokens_can_be_shown(tiny):
    body = GREEDY | {"max_tokens": 2, "allowed_token_ids": [1]}
    assert choice_of(tiny, **body)["text"] == ""
    assert choice_of(tiny, **body, skip_special_tokens=False)["text"] == "<|im_start|>" * 2


def test_prompt_logprobs_are_those_of_transformers(tiny):
    answer = tiny.post(CHAT, messages=HELLO, max_tokens=1, prompt_logprobs=2, return_token_ids=True)
    prompt, (first, *rows) = answer["prompt_token_ids"], answer["prompt_logprobs"]
    logprobs = tiny.oracle(torch.tensor([prompt[:-1]])).logits[0].log_softmax(-1)
    for token, row, expected in zip(prompt[1:], rows, logprobs, strict=True):
        best = expected.topk(2).indices.tolist()
        values = {int(key): each["logprob"] for key, each in row.items()}
        assert values == pytest.approx({each: expected[each].item() for each in (token, *best)}, abs=1e-3)
        assert [row[str(each)]["rank"] for each in best] == [1, 2]
    assert first is None
    assert choice_of(tiny, prompt=prompt, max_tokens=1, prompt_logprobs=2)["prompt_logprobs"] == [None, *rows]


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})])
def test_token_ids_come_whole_and_in_a_stream(paced, path, prompt):
    body = prompt | {"max_completion_tokens": 20, "return_token_ids": True}
    answer, chunks = paced.post(path, **body), paced.stream(path, **body)[:-1]
    tokens = answer["choices"][0]["token_ids"]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == tokens and len(tokens) == 20
    assert paced.post("/detokenize", tokens=tokens)["prompt"] == joined([answer])[0]["text"]
    for first in answer, chunks[0]:
        assert (first | first["choices"][0])["prompt_token_ids"] == paced.post("/tokenize", **prompt)["tokens"]


def test_a_seed_of_minus_one_is_no_seed(tiny):
    assert len({choice_of(tiny, prompt="Go", seed=-1, max_tokens=8)["text"] for _ in range(2)}) == 2


@pytest.mark.parametrize(
    "asked",
    [
        {"response_format": {"type": "json_object", "schema": ONE}},
        {"response_format": {"type": "json_schema", "schema": ONE}},
        {"guided_json": ONE},
        {"guided_json": json.dumps(ONE)},
        {"json_schema": ONE, "grammar": ""},
        {"guided_choice": ["[1]"]},
        {"guided_regex": r"\[1\]"},
        {"regex": r"\[1\]"},
        {"structured_outputs": {"grammar": 'root ::= "[" one "]"\none ::= [1]'}},
        {"structured_outputs": {"grammar": 'start: "[" ONE "]"\nONE: /1/'}},
        *({name: 'root ::= "[1]"'} for name in ("guided_grammar", "grammar", "ebnf")),
    ],
    ids=str,
)
def test_each_way_to_ask_for_structure_works(paced, asked):
    assert joined([paced.post(CHAT, messages=HELLO, max_tokens=20, **asked)])[0]["text"] == "[1]"


def test_other_names_for_sampling_fields_work(tiny):
    penalised = choice_of(tiny, **GREEDY, repeat_penalty=0.01)
    assert penalised == choice_of(tiny, **GREEDY, repetition_penalty=0.01) != choice_of(tiny, **GREEDY)
    assert len(tiny.post(COMPLETIONS, **GREEDY, n_cmpl=2)["choices"]) == 2


def test_continuous_usage_needs_include_usage(paced):
    chunks = paced.stream(CHAT, messages=HELLO, max_tokens=3, stream_options={"continuous_usage_stats": True})
    assert not any("usage" in chunk for chunk in chunks[:-1])


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (COMPLETIONS, {"prompt": []}, "prompt is an empty list"),
        (RESPONSES, {"input": []}, "input is an empty list"),
        (COMPLETIONS, {"prompt": "Go", "allowed_token_ids": [49152]}, "allowed_token_ids"),
        (COMPLETIONS, {"prompt": "Go", "allowed_token_ids": [5], "regex": "a"}, "allowed_token_ids"),
        (COMPLETIONS, {"prompt": "Go", "allowed_token_ids": [5] * 9000, "n": 128}, "allowed_token_ids"),
        (COMPLETIONS, {"prompt": "Go", "bad_words": ["a"] * 129}, "--max-stops"),
        (COMPLETIONS, {"prompt": "Go", "bad_words": ["a " * 40]}, "bad_words"),
        (COMPLETIONS, {"prompt": "Go", "prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": [5] * 8000, "n": 128, "prompt_logprobs": 20}, "--max-answer-bytes"),
        (COMPLETIONS, {"prompt": "Go", "guided_json": ONE, "json_schema": {}}, "only one"),
        (COMPLETIONS, {"prompt": "Go", "grammar": "root ::= nothing"}, "nothing"),
        (COMPLETIONS, {"prompt": "Go", "grammar": "root ::= " + "(" * 5000}, "GBNF"),
        (COMPLETIONS, {"prompt": "Go", "grammar": "root ::= " + '"a" ' * 9000}, "limit"),
    ],
)
def test_a_wrong_use_is_refused_by_name(paced, path, body, named):
    assert named in paced.refusal(path, **body)["message"]
