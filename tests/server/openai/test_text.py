"""Tokens become the right text: characters, stops, special tokens and logprobs."""

import pytest
import torch
from tokenizers import Tokenizer

from tests.server.support import CHAT, COMPLETIONS, HELLO, read_to_end, saying

EMOJI = "naïve 🦜 日本語 👩‍👩‍👧!"


def texts_of(chunks):
    return [chunk["choices"][0]["text"] for chunk in chunks[:-1]]


@pytest.mark.parametrize("server", ["paced", "keyed"])
def test_a_character_split_across_tokens_is_held_until_whole(server, request):
    chunks = request.getfixturevalue(server).stream(COMPLETIONS, prompt="Say", max_tokens=99, seed=1, **saying(EMOJI))
    assert "".join(texts_of(chunks)) == EMOJI


def test_an_answer_cut_within_a_character_equals_the_full_decode(tiny):
    tokenizer = Tokenizer.from_file(tiny.model + "/tokenizer.json")
    half = tokenizer.encode("🦜").ids[0]
    body = {"prompt": "Say", "max_tokens": 2, "logit_bias": {half: 100}}
    assert "".join(texts_of(tiny.stream(COMPLETIONS, **body))) == tokenizer.decode([half, half]) == "\ufffd\ufffd"


@pytest.mark.parametrize("prompt", ["Here is", ""])
def test_sentencepiece_text_equals_decoding_prompt_and_output_together(keyed, prompt):
    tokens, word = [1, *keyed.pieces.encode(prompt)], keyed.pieces.piece_to_id("▁the")
    answer = keyed.post(COMPLETIONS, prompt=tokens, max_tokens=2, logit_bias={word: 100})
    assert prompt + answer["choices"][0]["text"] == keyed.pieces.decode([*tokens, word, word])


@pytest.mark.parametrize(("stop", "text"), [("e tw", "on"), ("hre", "one two t"), ("two?", "one two three")])
@pytest.mark.parametrize("seed", range(3))
def test_no_part_of_a_stop_is_sent_and_usage_and_logprobs_agree(paced, stop, text, seed):
    body = {"messages": HELLO, "stop": [stop], "logprobs": True, "seed": seed, **saying("one two three")}
    *chunks, totals, _ = paced.stream(CHAT, stream_options={"include_usage": True}, **body)
    choices = [chunk["choices"][0] for chunk in chunks]
    logprobs = [each for choice in choices for each in choice["logprobs"]["content"]]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text
    assert b"".join(bytes(each["bytes"]) for each in logprobs) == text.encode()
    assert (
        len(logprobs) == totals["usage"]["completion_tokens"] == paced.post(CHAT, **body)["usage"]["completion_tokens"]
    )
    assert choices[-1]["finish_reason"] == "stop"


def test_no_stop_applies_before_min_tokens(real):
    answer = real.post(CHAT, messages=HELLO, min_tokens=30, stop=[" "], temperature=0, max_tokens=60)
    assert 30 <= answer["usage"]["completion_tokens"] < 60
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_an_empty_stop_is_no_stop(paced):
    assert paced.post(COMPLETIONS, prompt="Go", stop=[""])["choices"] == paced.post(COMPLETIONS, prompt="Go")["choices"]


def test_line_separators_are_escaped(paced):
    text = "a\u2028b\u2029c\x85d"
    reply = paced.http.post(COMPLETIONS, json={"prompt": "Go", "max_tokens": 50, "stream": True, **saying(text)})
    assert reply.content.isascii()
    assert "".join(texts_of(paced.stream(COMPLETIONS, prompt="Go", max_tokens=50, **saying(text)))) == text


def test_a_chat_prompt_has_one_bos(keyed):
    tokens = keyed.post("/tokenize", messages=HELLO)["tokens"]
    assert tokens[0] == 1 and tokens.count(1) == 1
    assert keyed.post(CHAT, messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)
    assert keyed.post("/tokenize", prompt="the")["tokens"] == [1, *keyed.pieces.encode("the")]


@pytest.mark.parametrize("eos", [2, 3])
def test_every_eos_ends_the_answer_unless_ignored(keyed, eos):
    body = {"messages": HELLO, "logit_bias": {eos: 100}, "max_tokens": 5}
    for options, tokens, reason in [
        ({}, 1, "stop"),
        ({"min_tokens": 3}, 4, "stop"),
        ({"ignore_eos": True}, 5, "length"),
    ]:
        answer = keyed.post(CHAT, **body, **options)
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (tokens, reason)


def test_a_stop_token_ends_the_answer_and_is_not_in_it(tiny):
    answer = tiny.post(COMPLETIONS, prompt="Go", logit_bias={1000: 100}, stop_token_ids=[1000])
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == ("", "stop")


@pytest.mark.parametrize("top", [0, 3])
def test_logprob_bytes_join_to_the_text(tiny, top):
    answer = tiny.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=top, **saying(EMOJI))
    entries = answer["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(each["bytes"]) for each in entries) == EMOJI.encode()
    assert all(each["logprob"] < 0 and len(each["top_logprobs"]) == top for each in entries)


def test_completion_logprobs_zero_gives_the_chosen_tokens(tiny):
    choice = tiny.post(COMPLETIONS, prompt="Say", logprobs=0, echo=True, **saying(" one two"))["choices"][0]
    table = choice["logprobs"]
    assert choice["text"] == "Say one two"
    assert all(top == {token: value} for token, value, top in list(zip(*list(table.values())[:3], strict=True))[1:])
    assert all(
        choice["text"].startswith(*each) for each in zip(table["tokens"][:-1], table["text_offset"], strict=False)
    )


def test_prompt_logprobs_are_whole_across_chunks_and_after_a_cache_hit(tiny):
    prompt = list(range(1000, 1200))
    with torch.no_grad():
        logits = tiny.oracle(torch.tensor([prompt])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(199), prompt[1:]].tolist()
    first = tiny.post(COMPLETIONS, prompt=prompt, max_tokens=0, echo=True, logprobs=1)
    assert tiny.post(COMPLETIONS, prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
    again = tiny.post(COMPLETIONS, prompt=prompt, max_tokens=0, echo=True, logprobs=1)
    values = first["choices"][0]["logprobs"]["token_logprobs"]
    assert values[0] is None and values[1:] == pytest.approx(expected, abs=1e-3)
    assert again["choices"] == first["choices"] and first["usage"]["completion_tokens"] == 0


def test_prompt_logprobs_do_not_hold_logits_for_the_whole_prompt(real):
    before = real.peak_memory(real.engine.pid)
    real.post(COMPLETIONS, prompt=list(range(1000, 2500)), max_tokens=0, echo=True, logprobs=1)
    assert real.peak_memory(real.engine.pid) - before < 1500 * 49152 * 4


def test_logits_that_are_not_finite_fail_their_request_alone(tiny):
    with tiny.send(COMPLETIONS, prompt=[20], max_tokens=100, ignore_eos=True) as neighbour:
        for asking in ({"max_tokens": 4}, {"max_tokens": 0, "echo": True, "logprobs": 1}):
            assert "not finite" in tiny.refusal(COMPLETIONS, 500, prompt=[16, 20], **asking)["message"]
        assert read_to_end(neighbour).startswith(b"HTTP/1.1 200")
    assert tiny.http.get("/health").status_code == 200


def test_stale_nan_in_a_reused_block_is_never_read(tiny):
    body = {"prompt": [20, 21, 22], "max_tokens": 40, "seed": 1, "logprobs": 0}
    clean = tiny.post(COMPLETIONS, **body)["choices"]
    tiny.post(COMPLETIONS, prompt=[16] * 512, max_tokens=0)  # every block
    assert tiny.post(COMPLETIONS, **body)["choices"] == clean


@pytest.mark.parametrize("option", [{"temperature": 1e-8}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_extreme_sampling_comes_to_greedy(tiny, option):
    body = {"prompt": "Once", "logprobs": 0}
    assert (
        tiny.post(COMPLETIONS, **body, **option)["choices"] == tiny.post(COMPLETIONS, **body, temperature=0)["choices"]
    )


@pytest.mark.parametrize("top_k", [10**30, -1])
def test_top_k_past_the_vocabulary_is_off(tiny, top_k):
    body = {"prompt": "Once", "seed": -(2**70)}
    assert tiny.post(COMPLETIONS, **body, top_k=top_k)["choices"] == tiny.post(COMPLETIONS, **body)["choices"]


def test_sampling_defaults_come_from_the_model(keyed):
    def texts(**options):
        return {choice["text"] for choice in keyed.post(COMPLETIONS, prompt="the", n=3, **options)["choices"]}

    assert len(texts()) == 1 and len(texts(temperature=1)) == 3
