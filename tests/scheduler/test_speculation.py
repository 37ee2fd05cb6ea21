"""How many drafts are planned, given what they cost and how often they are right."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from inflight import LLM, InflightError
from inflight.bench.simulation.simulator import simulate
from inflight.bench.workloads.rows import WorkloadRow
from inflight.engine.cost.model import Costs, CostSettings, Profile
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.speculation import DraftPlanner
from inflight.scheduler.step_time import Work
from tests.scheduler import harness
from tests.scheduler.harness import drain, toy_loop

COSTS = Costs(step=0.04, token=0.003)  # about a 1.7B model on two cores


@pytest.mark.parametrize("depth", [1, 2])
def test_drafts_grow_while_they_are_right(monkeypatch, depth):
    monkeypatch.setattr(harness, "next_token", lambda tokens: 1)
    loop = toy_loop(depth, speculate="ngram")
    loop.add(Request(id="0", prompt=[1] * 50, max_tokens=200))
    drain(loop)
    assert loop.stats().steps < 24 and not loop.runner.faults


def run(clients, speculate="any", acceptance_rate=0):
    """The seconds that it took, and the statistics."""
    rows = [WorkloadRow(id=str(at), prompt_tokens=40, output_tokens=300) for at in range(max(clients, 4))]
    profile = Profile(name="", source="fixed", costs=COSTS)
    settings = SchedulingSettings(speculate=speculate, acceptance_rate=acceptance_rate, draft_time=0.004)
    done = simulate(rows, settings, profile, clients)
    assert {each.output_tokens for each in done.outcomes} == {300}
    return max(each.finish for each in done.outcomes), done.stats


@pytest.mark.parametrize(("clients", "rate"), [(1, 0.3), (1, 0.65), (1, 0.9), (4, 0.7), (32, 0.95)])
def test_it_comes_close_to_the_best_fixed_number_of_drafts(monkeypatch, clients, rate):
    ours, fixed = run(clients, acceptance_rate=rate)[0], []
    for count in 0, 1, 2, 4, 8:
        drafts = dict.fromkeys(range(clients), count)
        monkeypatch.setattr(DraftPlanner, "choose", lambda _, its, *__, all=drafts: dict([*all.items()][: len(its)]))
        fixed.append(run(clients, acceptance_rate=rate)[0])
    assert ours < 1.08 * min(fixed)


@pytest.mark.parametrize(("clients", "rate"), [(1, 0), (64, 0.65)])
def test_useless_drafts_and_a_busy_engine_cost_little(clients, rate):
    seconds, stats = run(clients, acceptance_rate=rate)
    assert stats.draft_tokens and seconds < 1.03 * run(clients, None)[0]


def test_drafts_that_were_cheap_for_one_stream_are_not_tried_under_load():
    """Up to five tokens share one pass over the weights, and beyond that a step is bound by arithmetic."""
    planner, sequences = DraftPlanner(), [SimpleNamespace(draft_record=None) for _ in range(32)]
    for step in range(400):
        planner.observe(Work.of(1, 100, (), step % 4), step % 4, 0.033 + 0.005 * (step % 4))
    for _ in range(8):
        planner.observe(Work.of(32, 3200, ()), 0, 0.12)
    assert len(planner.choose(sequences, Work.of(32, 3200, ()), 480)) <= 1
    assert planner.choose(sequences[:1], Work.of(1, 100, ()), 480)[0] > 1


def test_one_stream_has_drafts_even_if_contexts_show_no_fixed_cost():
    planner = DraftPlanner()
    for step in range(400):
        tokens = 40 + step
        planner.observe(Work.of(0, 0, [(0, tokens)]), 0, 0.003 * tokens)
        planner.observe(Work.of(1, 100, ()), 0, 0.033)
        drafts = planner.choose([SimpleNamespace(draft_record=None)], Work.of(1, 100, ()), 480)
    assert drafts[0] > 1


def test_cheap_drafts_do_not_teach_the_policy_that_contexts_are_cheap():
    rows = [WorkloadRow(id="stream", prompt_tokens=400, output_tokens=900)]
    rows.append(WorkloadRow(id="long", arrival=1.5, prompt_tokens=8000, output_tokens=1))
    profile, gaps = CostSettings(profile="llama-3.1-8b-h100").cost_profile(), []
    for speculate in None, "any":
        stream, long = simulate(rows, SchedulingSettings(speculate=speculate, acceptance_rate=0.7), profile).outcomes
        assert stream.finish > long.finish
        gaps.append(max(b - a for a, b in pairwise(stream.token_times)))
    assert gaps[1] < 1.1 * gaps[0]


def test_a_cost_model_accepts_drafts_at_its_rate(monkeypatch, tiny_model):
    monkeypatch.setattr(DraftPlanner, "choose", lambda *_: {0: 1})
    stats = run(1, acceptance_rate=0.7)[1]
    assert stats.accepted_draft_tokens / stats.draft_tokens == pytest.approx(0.7, abs=0.04)
    for rate, message in (70, "from 0 to 1"), (0.7, "for a cost model"):
        with pytest.raises(InflightError, match=message):
            LLM(tiny_model, speculate="ngram", acceptance_rate=rate)
