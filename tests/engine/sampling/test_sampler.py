"""The runner's sampling, driven by hand and compared with transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from inflight.engine.drafters.interface import Proposal
from inflight.engine.runners.model import ModelRunner
from inflight.engine.sampling import sampler
from inflight.models.settings import ModelSettings
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.step import Start, Step

PROMPT = [5, 17, 99, 17, 250, 3, 41]
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": -0.9, "presence_penalty": 0.4}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module")
def runner(tiny_model):
    settings = ModelSettings(model=tiny_model, backend="reference", device="cpu")
    return ModelRunner(settings, SchedulingSettings(kv_cache_tokens=1024, speculate="ngram"))


def request(prompt=PROMPT, seed=0, stops=(), **params):
    params = SamplingParams(**{"temperature": 0} | params)
    return Request(id="", prompt=prompt, max_tokens=64, params=params, seed=seed, stop_token_ids=frozenset(stops))


def run(runner, masks=None, **fields):
    seats = fields["seats"]
    step = Step(**{"number": 0, "ids": [""] * len(seats), "sampled": range(len(seats)), "generating": 0} | fields)
    runner.launch(step)
    runner.sample(step, masks or {})
    return runner.collect(step)


def begin(runner, requests, output=(), masks=None, **fields):
    seats = range(len(requests))
    whole = {"counts": [len(each.prompt) + len(output) for each in requests], "positions": [0] * len(seats)}
    starts = [Start(seat, each, output) for seat, each in enumerate(requests)]
    blocks = [(seat, 0, range(4 * seat, 4 * seat + 4)) for seat in seats]
    return run(runner, masks, seats=seats, starts=starts, new_blocks=blocks, **whole | fields)


def generate(runner, requests, total, output=(), draft=lambda seat, tokens: (), masks=None):
    """Each request's first `total` tokens, their logprobs, and the number of steps taken."""
    result = begin(runner, requests, output, masks)
    tokens, logprobs, steps = [list(output) for _ in requests], [[] for _ in requests], 1
    while True:
        for seat, new in enumerate(result.tokens):
            tokens[seat] += new
            logprobs[seat] += result.logprobs.get(seat, ())
        if min(map(len, tokens)) >= total:
            return [each[:total] for each in tokens], logprobs, steps
        drafts = [draft(seat, each) for seat, each in enumerate(tokens)]
        counts = {seat: len(each) for seat, each in enumerate(drafts) if each}
        proposal = Proposal(counts, torch.tensor([token for each in drafts for token in each], dtype=torch.int32))
        runner._speculation.drafter.propose = lambda *_, proposal=proposal: proposal
        steps += 1
        result = run(
            runner,
            masks,
            seats=range(len(requests)),
            positions=[len(each.prompt) + len(known) - 1 for each, known in zip(requests, tokens, strict=True)],
            counts=[1 + len(each) for each in drafts],
            generating=len(requests),
            drafts=counts,
        )


def greedy(oracle, asked, total):
    params, output = asked.params, []
    for _ in range(total):
        logits = oracle([*asked.prompt, *output])[-1].tolist()
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        for token in {*asked.prompt, *output}:
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token in set(output):
            logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
        for token in asked.stop_token_ids if len(output) < params.min_tokens else ():
            logits[token] = -np.inf
        output.append(int(np.argmax(logits)))
    return output


def mask(*allowed):
    words = np.zeros(10, np.uint32)
    for token in allowed:
        words[token // 32] |= 1 << token % 32
    return [words.view(np.int32)]


@pytest.mark.parametrize("slice_rows", [256, 2])
def test_each_row_gets_its_own_logits_processors(runner, oracle, monkeypatch, slice_rows):
    monkeypatch.setattr(sampler, "SLICE_ROWS", slice_rows)
    requests = [
        request(**PENALTIES),
        request(),
        request(repetition_penalty=0.2),
        request(logit_bias={7: 6.0, 8: 6.0}, frequency_penalty=1.5),
        request(logit_bias={9: 100.0}, stops=[9], min_tokens=3),
        request(logit_bias={7: 9.0, 8: 9.0}, presence_penalty=2.0),
        request(stops=greedy(oracle, request(), 3), min_tokens=5),
    ]
    tokens = generate(runner, requests, 12)[0]
    assert tokens == [greedy(oracle, each, 12) for each in requests]
    assert len({tuple(each) for each in tokens}) == len(requests)
    assert tokens[4].index(9) == 3


def test_a_paused_sequence_goes_on_as_it_would_have(runner):
    asked = request(temperature=0.7, seed=11, logit_bias={7: 5.0}, **PENALTIES)
    (whole,) = generate(runner, [asked], 16)[0]
    assert generate(runner, [asked], 16, output=whole[:7])[0] == [whole]


def test_a_seed_gives_the_same_tokens_in_any_seat(runner):
    first, second = (request(temperature=1.5, seed=seed) for seed in (2**64 - 1, 1))
    one, two = generate(runner, [first, second], 10)[0]
    assert one != two
    assert generate(runner, [request(), second, first], 10)[0][1:] == [two, one]


def test_uniforms_are_even_over_seeds_and_positions():
    seeds, positions = (each.ravel() for each in np.mgrid[:200, :200])
    drawn = sampler.uniform(seeds.astype(np.uint64), positions.astype(np.int32)).reshape(200, 200)
    assert drawn.dtype == np.float32 and drawn.min() >= 0 and drawn.max() < 1
    assert np.histogram(drawn, 10, (0, 1))[0] == pytest.approx(4000, rel=0.06)
    for grid in drawn, drawn.T:
        assert abs(np.corrcoef(grid[1:].ravel(), grid[:-1].ravel())[0, 1]) < 0.02


def test_extreme_values_come_to_their_limits(runner):
    limits = [{"temperature": each} for each in (0, 1e-8, 1e-42, 1e-300)]
    limits += [{"temperature": 1, "top_p": 1e-300}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "min_p": 1}]
    tokens = generate(runner, [request(**each) for each in limits], 5)[0]
    assert tokens == [tokens[0]] * len(limits)
    plain, huge, hot = generate(
        runner, [request(temperature=t, top_k=k) for t, k in ((1, 0), (1, 10**30), (100, 0))], 5
    )[0]
    assert plain == huge and len(set(hot)) > 1


def test_a_grammar_limits_its_own_row_and_wins_over_min_tokens(runner, oracle):
    held = request(stops=[31], min_tokens=9, logit_bias={31: 100.0})
    masks = {0: mask(31, 299), 1: mask(31), 3: mask(63)}
    tokens = generate(runner, [held, held, request(), request()], 2, masks=masks)[0]
    assert tokens == [[299, 299], [31, 31], greedy(oracle, request(), 2), [63, 63]]


def assert_scores(logprobs, expected, tokens, alternatives):
    assert len(logprobs) == len(tokens)
    for logprob, row, token in zip(logprobs, expected, tokens, strict=True):
        values, ids = row.topk(alternatives)
        assert logprob.value == pytest.approx(row[token].item(), abs=1e-4)
        assert dict(logprob.top) == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)


def test_logprobs_are_of_the_raw_distribution(runner, oracle, monkeypatch):
    monkeypatch.setattr(sampler, "SLICE_ROWS", 2)
    requests = [request(logprobs=3, temperature=2, logit_bias={4: 9.0}, **PENALTIES), request(), request(logprobs=0)]
    tokens, logprobs, _ = generate(runner, requests, 4)
    assert logprobs[1] == []
    for seat, alternatives in (0, 3), (2, 0):
        expected = oracle(PROMPT + tokens[seat][:-1]).log_softmax(-1)[-4:]
        assert_scores(logprobs[seat], expected, tokens[seat], alternatives)


def test_prompt_logprobs_span_chunks_and_slices(runner, oracle, monkeypatch):
    monkeypatch.setattr(sampler, "SLICE_ROWS", 3)
    first = begin(runner, [request(), request(prompt_logprobs=2)], counts=[2, 4], sampled=[])
    second = run(runner, seats=[0, 1], positions=[2, 4], counts=[5, 3])
    assert first.tokens == [] and list(first.prompt_logprobs) == [1]
    assert second.tokens == [greedy(oracle, request(), 1)] * 2
    scores = first.prompt_logprobs[1] + second.prompt_logprobs[1]
    assert_scores(scores, oracle(PROMPT).log_softmax(-1)[:-1], PROMPT[1:], 2)


@pytest.mark.parametrize("slice_rows", [256, 3])
def test_drafts_change_nothing_but_the_number_of_steps(runner, monkeypatch, slice_rows):
    monkeypatch.setattr(sampler, "SLICE_ROWS", slice_rows)
    requests = [
        request(logit_bias={7: 9.0, 8: 9.0}, frequency_penalty=1.5, logprobs=1),
        request(temperature=1, seed=3, **PENALTIES),
        request(logit_bias={9: 100.0}, stops=[9], min_tokens=3),
    ]
    plain, logprobs, _ = generate(runner, requests, 30)

    def two_right_one_wrong_one_right(seat, known):
        ahead = plain[seat][len(known) :]
        return [*ahead[:2], (ahead[2] + 1) % 300, ahead[3]]

    tokens, drafted_logprobs, steps = generate(runner, requests, 16, draft=two_right_one_wrong_one_right)
    assert (tokens, steps) == ([each[:16] for each in plain], 6)
    assert [each.value for each in drafted_logprobs[0]] == pytest.approx(
        [each.value for each in logprobs[0][:16]], abs=1e-4
    )


@pytest.mark.parametrize(("masks", "steps"), [(1, 7), (2, 4), (3, 3)])
def test_under_a_grammar_drafts_are_accepted_as_far_as_there_are_masks(runner, masks, steps):
    assert generate(runner, [request()], 7, draft=lambda *_: [63, 63], masks={0: mask(63) * masks})[2] == steps


@pytest.mark.parametrize("drafting", [False, True])
def test_bad_words_are_banned_as_transformers_bans_them_also_after_a_pause(runner, tiny_model, drafting):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)

    def expected(words):
        options = {"bad_words_ids": words or None, "do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
        return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()

    words = []
    for start, end in (0, 1), (2, 4), (5, 9):  # each is what the model would otherwise say
        words.append(expected(words)[start:end])
    wanted = expected(words)
    banning = replace(request(), bad_endings={tuple(word[:-1]): word[-1:] for word in words})
    draft = lambda _, tokens: wanted[len(tokens) : len(tokens) + 3] if drafting else ()  # noqa: E731
    for output in (), wanted[:7]:
        assert generate(runner, [banning], 12, output, draft)[0] == [wanted]
