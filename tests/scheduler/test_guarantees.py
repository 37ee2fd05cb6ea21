"""Whatever a policy answers or raises, and whatever happens meanwhile, the core keeps its guarantees."""

import math
import random

import pytest

from inflight import Policy, RequestError, SamplingParams
from inflight.engine.loop import Grammars
from inflight.errors import InflightError
from inflight.scheduler.policies import BUILT_IN
from inflight.scheduler.request import Request
from tests.scheduler.harness import answer, prompt_logprob, toy_loop


class Hostile(Policy):
    def __init__(self, rng):
        self.rng = rng
        self.reorder = rng.choice(["never", "front", "tenants", 7])
        self.seat_share = rng.choice([None, 0.25, -1, "x"])
        self.contexts_first = rng.random() < 0.5

    def nonsense(self, *seen):
        roll = self.rng.random()
        if roll < 0.1:
            raise self.rng.choice([ZeroDivisionError, StopIteration, SystemExit, GeneratorExit])
        if roll < 0.2 and seen:
            seen[0].prompt_tokens = 0
        if roll < 0.3 and seen and isinstance(seen[0], list):
            seen[0].clear()
        if roll < 0.5 and seen and isinstance(seen[0], tuple):
            return self.rng.choice(seen[0])
        return self.rng.choice([0, 0, 1, -5, 2.5, 10**400, math.inf, -math.inf, math.nan, None, "x", [], object()])

    order = admits = charge = share = context_tokens = victim = preempt = observe = finished = nonsense


class Stubborn(Policy):
    """Never lets anything happen."""

    def admits(self):
        return False

    def charge(self, request):
        return 0

    def context_tokens(self, contexts):
        return 0

    def victim(self, running):
        return running[0]

    def preempt(self, waiting, running):
        return running[0]


class FitfulGrammars(Grammars):
    """Masks come at random: in time, late, or while their sequences sit steps out."""

    def __init__(self, rng):
        self.rng, self.held, self.pending = rng, [], []

    def hold(self, id, event):
        if id not in self.held:
            self.held.append(id)
            self.pending.append((id, event))

    def add(self, request):
        if self.rng.random() < 0.2:
            self.hold(request.id, "held")

    def masks(self, step, drafts):
        for entry in step.sampled:
            if self.rng.random() < 0.1:
                self.hold(step.ids[entry], self.rng.choice(["held", "late"]))
        return {}

    def events(self):
        if self.held and self.rng.random() < 0.3:
            self.pending.append((self.held.pop(self.rng.randrange(len(self.held))), "ready"))
        events, self.pending = self.pending, []
        return events


def random_request(rng, id):
    prompt = [rng.randint(0, 1)] * rng.choice([0, 4, 9]) + [rng.randrange(12) for _ in range(rng.randint(1, 8))]
    if rng.random() < 0.05:
        return Request(id=id, prompt=prompt, max_tokens=0, whole=True)
    scored = rng.random() < 0.15
    return Request(
        id=id,
        prompt=prompt,
        max_tokens=rng.choice([0, 1, 2, 8, 14]),
        stop_token_ids=frozenset(rng.choice([(), (3,)])),
        params=SamplingParams(prompt_logprobs=0 if scored else None, logprobs=rng.choice([None, 0])),
        reads_cache=not scored,
        priority=rng.choice([0, 0, 1]),
        tenant=rng.choice("abc"),
        call=rng.choice(["", "x", "x", "y"]),
    )


def random_budgets(rng):
    return {
        "max_num_tokens": rng.choice([1, 3, 8, 20, 64]),
        "max_batch_size": rng.choice([1, 2, 4, 8]),
        "chunking": rng.choice(["off", "fcfs", "fcfs", "equal"]),
        "preferred_batch_size": rng.choice([(), (), (2, 4)]),
        "max_queue_delay_ms": rng.choice([0, 0, 30]),
        "target_ttft_ms": rng.choice([None, 50]),
        "target_tpot_ms": rng.choice([None, 15]),
    }


def stir(rng, loop, requests):
    """One random event between steps."""
    roll = rng.random()
    if roll < 0.06:
        return [update for update in [loop.end(rng.choice([*requests, "nobody"]))] if update]
    if roll < 0.07:
        loop.reset_prefix_cache()
    elif roll < 0.09:
        before = loop.reconfigure({})
        try:
            loop.reconfigure(random_budgets(rng) | rng.choice([{}, {"policy": rng.choice([*BUILT_IN])}]))
        except InflightError:
            assert loop.reconfigure({}) == before
    return []


def play(rng, policy):
    loop = toy_loop(
        rng.choice([1, 2]),
        FitfulGrammars(rng) if rng.random() < 0.5 else None,
        rng.choice([(0,), (0,), (3,), (1, 0), (5, 2, 0, 0)]),
        rng.choice([0, 0, 0, 1, 7]),
        policy=policy,
        prefix_cache=rng.random() < 0.7,
        block_size=rng.choice([1, 2, 4]),
        kv_cache_tokens=rng.choice([32, 40, 400]),
        speculate=rng.choice([None, None, "ngram"]),
        **random_budgets(rng),
    )
    runner, unsent = loop.runner, [random_request(rng, str(index)) for index in range(16)]
    requests, updates, latency = {}, [], {}
    for _ in range(5000):
        while unsent and rng.random() < 0.5:
            request = unsent.pop()
            try:
                loop.add(request)
                requests[request.id], latency[request.id] = request, -runner.clock.now()
            except RequestError:
                assert len(request.prompt) > loop.limits.max_num_tokens
        delta, launched = stir(rng, loop, requests), len(runner.steps)
        latency |= {update.id: latency[update.id] + runner.clock.now() for update in delta}
        updates += delta + (delta := loop.step())
        latency |= {update.id: latency[update.id] + runner.clock.now() for update in delta if update.finish_reason}
        for step in runner.steps[launched:]:
            assert 0 < sum(step.counts) <= loop.limits.max_num_tokens
            assert len(set(step.seats)) == len(step.ids) <= loop.limits.max_batch_size
        runner.clock.wait_until(loop.wake_time or 0)
        if not unsent and not loop.has_work:
            return loop, requests, updates, latency
    raise AssertionError("a request never ended")


def check_request(request, updates, latency):
    assert [bool(update.finish_reason) for update in updates] == [False] * (len(updates) - 1) + [True]
    last, tokens, expected = updates[-1], [token for update in updates for token in update.tokens], answer(request)
    timings = last.timings
    assert timings.queue_ms + timings.context_ms + timings.generation_ms == pytest.approx(1000 * latency, abs=0.01)
    assert sum(timings.waited_for.values()) == pytest.approx(timings.queue_ms)
    if last.finish_reason == "abort":
        assert tokens == expected[: len(tokens)]
        return
    assert tokens == expected
    assert last.finish_reason == ("stop" if set(tokens) & request.stop_token_ids else "length")
    if request.whole:
        assert last.vector == [sum(request.prompt)]
    if request.params.logprobs is not None:
        assert [-each.value for update in updates for each in update.logprobs] == tokens
    if request.params.prompt_logprobs is not None:
        assert updates[0].prompt_logprobs == [prompt_logprob(request.prompt[:n]) for n in range(1, len(request.prompt))]


def idle_blocks(pool):
    copies = {blocks[0]: blocks for blocks in getattr(pool, "_copies", {}).values()}
    return [block for first in pool._idle for block in copies.get(first, [first])]


@pytest.mark.parametrize("name", [*BUILT_IN, "hostile", "stubborn"])
def test_budgets_hold_answers_are_right_and_every_block_comes_back(name, caplog):
    pauses = hits = accepted = 0
    for seed in range(60):
        rng = random.Random(f"{name}{seed}")
        loop, requests, updates, latency = play(rng, {"hostile": Hostile(rng), "stubborn": Stubborn}.get(name, name))
        assert not loop.runner.faults, seed
        for id, request in requests.items():
            check_request(request, [update for update in updates if update.id == id], latency[id])
        stats = loop.stats()
        pool = loop._scheduler._pool
        assert sorted([*pool._free, *idle_blocks(pool)]) == list(range(len(pool._holders)))
        assert (stats.running, stats.waiting, stats.blocks_used, pool.promised, pool.repeats) == (0, 0, 0, 0, 0)
        pauses, hits, accepted = (
            pauses + stats.pauses,
            hits + stats.cached_tokens,
            accepted + stats.accepted_draft_tokens,
        )
    assert hits and accepted and (pauses or name != "max-utilization")
    assert bool(caplog.records) == (name == "hostile")  # none of ours leans on the guard
