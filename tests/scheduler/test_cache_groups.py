"""Layers with a sliding window give back the blocks behind it."""

import random
from dataclasses import replace

import pytest

from inflight.engine.cost.model import AMPLE, Costs, Profile, load_profile
from inflight.scheduler.request import Request
from tests.scheduler.harness import answer, drain, run_rows, tokens_of, toy_loop

FIVE_IN_SIX = (128,) * 5 + (0,)


def test_three_times_as_many_requests_fit_at_eight_times_the_window(tmp_path):
    def simulated(windows):
        profile = Profile(name="", source="fitted", costs=Costs(step=1), limits=replace(AMPLE, windows=windows))
        profile.save(path := tmp_path / f"{windows[0]}.json")
        rows = [{"id": str(at), "prompt_tokens": 724, "output_tokens": 300} for at in range(40)]
        sizes = {"kv_cache_tokens": 8192, "block_size": 16, "max_batch_size": 64, "max_num_tokens": 256}
        steps, outcomes = run_rows(tmp_path, rows, load_profile(str(path)), chunking="fcfs", **sizes)
        assert not any(step["paused"] for step in steps)
        return max(step["running"] for step in steps), outcomes["20"].waited_for.get("kv_cache", 0)

    (whole, waited), (windowed, waited_windowed) = simulated((0,) * 6), simulated(FIVE_IN_SIX)
    assert whole == 8 and windowed >= 3 * whole and waited > 0 == waited_windowed


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("seed", range(20))
def test_guaranteed_no_evict_never_pauses_though_windows_share_blocks(depth, seed):
    rng = random.Random(seed)
    settings = {"kv_cache_tokens": 64, "max_num_tokens": rng.choice([4, 9, 40]), "block_size": rng.choice([1, 2, 4])}
    loop = toy_loop(depth, None, (rng.randint(1, 9), 6, 0), chunking="fcfs", prefix_cache=True, **settings)
    for at in range(30):
        prompt = [1] * rng.randint(1, 30) + [rng.randrange(12) for _ in range(rng.randint(0, 9))]
        loop.add(Request(id=str(at), prompt=prompt, max_tokens=rng.randint(1, 24)))
    drain(loop)
    assert not loop.stats().pauses and loop.stats().cached_tokens and not loop.runner.faults


@pytest.mark.parametrize("windows", [(8,), (8, 0)])
def test_a_prefix_hits_only_where_every_group_can_resume(windows):
    loop = toy_loop(1, None, windows, chunking="fcfs", prefix_cache=True, kv_cache_tokens=48, max_num_tokens=5)
    text = [at % 11 for at in range(44)]

    def cached_tokens(id, prompt):
        loop.add(request := Request(id=id, prompt=prompt, max_tokens=1))
        updates = drain(loop)
        assert tokens_of(updates, id) == answer(request) and not loop.runner.faults
        return updates[-1].cached_tokens

    loop.add(Request(id="evicts the blocks that fall behind the window", prompt=[7], max_tokens=11))
    assert cached_tokens("first", text[:41]) == 0
    assert cached_tokens("next turn", text) == 40
    assert cached_tokens("early fork", [*text[:12], 5]) == 0


@pytest.mark.parametrize("windows", [(64,), (64, 0)])
def test_a_shared_prefix_within_a_window_is_not_charged_to_each_request(windows):
    sizes = {"kv_cache_tokens": 256, "max_batch_size": 16}
    loop = toy_loop(1, None, windows, chunking="fcfs", prefix_cache=True, **sizes)
    for at in range(16):
        loop.add(Request(id=str(at), prompt=[1] * 48 + [at], max_tokens=7))
    drain(loop)
    assert max(len(step.ids) for step in loop.runner.steps) == 16 and not loop.runner.faults


@pytest.mark.parametrize("windows", [(8,), (8, 0)])
def test_the_beginning_of_a_long_prompt_stays_cached_longer_than_its_end(windows):
    loop = toy_loop(1, None, windows, chunking="fcfs", prefix_cache=True, kv_cache_tokens=96, max_num_tokens=8)
    for id, prompt in enumerate(([1] * 12 + [2] * 52, [3] * 64, [1] * 12 + [4])):
        loop.add(Request(id=str(id), prompt=prompt, max_tokens=1))
        updates = drain(loop)
    assert updates[-1].cached_tokens == 12 and not loop.runner.faults
