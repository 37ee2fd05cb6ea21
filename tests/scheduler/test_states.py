"""A recurrent model's prefix is a hit only where a copy of its state was kept."""

import random

import pytest

from inflight.scheduler.request import Request
from tests.scheduler.harness import answer, drain, tokens_of, toy_loop

THINK = [20, 21, 22, 21]


def recurrent_loop(depth=1, state_tokens=400, **settings):
    usual = {"policy": "balanced", "chunking": "fcfs", "prefix_cache": True, "block_size": 16, "kv_cache_tokens": 8192}
    return toy_loop(depth, state_tokens=state_tokens, **usual | settings)


def text(length, seed=0):
    return random.Random(seed).choices(range(12), k=length)


def ask(loop, prompt, max_tokens=1):
    """The answer, and the cached tokens."""
    loop.add(request := Request(id="A", prompt=prompt, max_tokens=max_tokens))
    updates = drain(loop)
    assert tokens_of(updates, "A") == answer(request) and not loop.runner.faults
    return answer(request), updates[-1].cached_tokens


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_the_next_turn_resumes_near_the_end_of_the_answer(depth, speculate):
    loop = recurrent_loop(depth, speculate=speculate)
    said, _ = ask(loop, text(40), 100)
    assert ask(loop, text(40) + said + text(20, 1))[1] == 128


@pytest.mark.parametrize("length", range(44, 64, 3))
def test_a_turn_without_the_earlier_thinking_resumes_near_the_end_of_the_prompt(length):
    loop = recurrent_loop()
    ask(loop, text(length) + THINK, 50)
    assert length - 20 < ask(loop, text(length) + text(30, 1))[1] <= length


def test_an_answer_keeps_one_copy_however_long_it_is():
    loop = recurrent_loop()
    ask(loop, text(40), 281)
    assert loop.stats().blocks_cached == 320 // 16 + 2 * 400 // 16


@pytest.mark.parametrize("chunking", ["off", "fcfs"])
def test_a_copy_is_made_where_two_prompts_part_and_costs_no_step(chunking):
    loop = recurrent_loop(chunking=chunking, max_num_tokens=512)
    assert [ask(loop, text(100) + text(200, seed))[1] for seed in (1, 2, 3, 2)] == [0, 0, 96, 288]
    assert loop.stats().steps == 4


def test_a_long_prompt_has_copies_along_the_way():
    loop = recurrent_loop()
    ask(loop, text(2000) + text(100, 1))
    assert ask(loop, text(2000) + text(100, 2))[1] == 1600


@pytest.mark.parametrize("depth", [1, 2])
def test_a_prefix_that_many_share_at_once_is_computed_twice_and_their_choices_once(depth):
    loop = recurrent_loop(depth)
    for index in range(6):
        loop.add(Request(id=str(index), prompt=text(160) + text(40, 1 + index // 2), max_tokens=2))
    drain(loop)
    assert loop.stats().context_tokens == 2 * 160 + 3 * 40 + 3 * 8 and not loop.runner.faults


def test_a_paused_request_resumes_from_its_latest_copy():
    loop = recurrent_loop()
    requests = [Request(id=id, prompt=text(40, seed), max_tokens=90) for seed, id in enumerate("AB")]
    for request in requests:
        loop.add(request)
    updates = [update for _ in range(70) for update in loop.step()]
    loop.reconfigure({"max_batch_size": 1})
    updates += drain(loop)
    assert all(tokens_of(updates, each.id) == answer(each) for each in requests) and not loop.runner.faults
    assert loop.stats().pauses == 1 and loop.stats().context_tokens <= 2 * 40 + 16


def test_copies_are_evicted_before_the_blocks_that_they_follow_and_a_cache_too_small_for_one_still_serves():
    loop = recurrent_loop(kv_cache_tokens=640)
    ask(loop, text(100))
    assert ask(loop, text(100))[1] == 80
    assert ask(loop, text(300, 1))[1] == 0
    assert loop.stats().blocks_cached == 96 // 16 + 288 // 16
    assert ask(loop, text(100))[1] == 0


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("seed", range(15))
def test_guaranteed_no_evict_never_pauses_though_copies_take_blocks(depth, seed):
    rng = random.Random(seed)
    sizes = {"kv_cache_tokens": 128, "max_num_tokens": rng.choice([4, 9, 40]), "block_size": rng.choice([1, 2, 4])}
    more = {"windows": rng.choice([(0,), (6, 0)]), "speculate": rng.choice([None, "ngram"])}
    loop = recurrent_loop(depth, rng.randint(1, 12), policy="guaranteed-no-evict", **sizes | more)
    requests = [
        Request(
            id=str(at), prompt=[1] * rng.randint(1, 30) + text(rng.randint(0, 9), at), max_tokens=rng.randint(1, 24)
        )
        for at in range(30)
    ]
    for request in requests:
        loop.add(request)
    updates = drain(loop)
    assert all(tokens_of(updates, each.id) == answer(each) for each in requests)
    assert not loop.stats().pauses and loop.stats().cached_tokens and not loop.runner.faults
