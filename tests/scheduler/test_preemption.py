"""A running request gives way to a waiting one."""

import re

import pytest

from inflight import Policy
from inflight.errors import InflightError
from inflight.scheduler.policies import BUILT_IN, load_policy, split_policies
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from tests.scheduler.harness import answer, drain, rows_of, run_rows, spell, tokens_of, toy_loop

LATE = Request(id="late", prompt=[7, 7, 7], max_tokens=2)


def crowded(depth=1, count=8, **settings):
    """A loop that one call of `count` long sequences has filled."""
    loop = toy_loop(depth, chunking="fcfs", prefix_cache=True, **settings)
    crowd = [Request(id=str(at), prompt=[at, 1], max_tokens=40, call="crowd", priority=-1) for at in range(count)]
    for request in crowd:
        loop.add(request)
    return loop, crowd, [update for _ in range(5) for update in loop.step()]


@pytest.mark.parametrize("policy", ["balanced", "fair"])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("limits", [{}, {"count": 40}, {"max_num_tokens": 8}, {"kv_cache_tokens": 132}], ids=str)
def test_one_call_cannot_keep_a_newcomer_from_seats_tokens_or_blocks(policy, depth, limits):
    loop, crowd, updates = crowded(depth, policy=policy, **limits)
    loop.add(LATE)
    updates += [update for _ in range(2 * depth) for update in loop.step()]
    assert tokens_of(updates, "late")
    updates += drain(loop)
    assert [tokens_of(updates, each.id) for each in (*crowd, LATE)] == [answer(each) for each in (*crowd, LATE)]
    assert not loop.runner.faults


@pytest.mark.parametrize("policy", ["guaranteed-no-evict", "static-batch", "max-utilization"])
def test_the_classic_policies_pause_nobody_for_a_newcomer(policy):
    loop, _, _ = crowded(policy=policy)
    loop.add(LATE)
    assert drain(loop)[-1].id == "late" and not loop.stats().pauses


@pytest.mark.parametrize("policy", ["balanced", "fair"])
def test_an_old_call_of_many_prompts_does_not_stay_ahead_of_a_newcomer(policy):
    loop = toy_loop(policy=policy, max_num_tokens=16, max_batch_size=32)
    for at in range(200):
        loop.add(Request(id=str(at), prompt=[1] * 16, max_tokens=0, whole=True, call="crowd"))
    loop.runner.clock.wait_until(60)
    loop.step()
    loop.add(LATE)
    assert tokens_of([update for _ in range(6) for update in loop.step()], "late")


def test_a_large_call_keeps_its_share_under_a_load_that_never_lets_up():
    loop, crowd, updates = crowded(policy="balanced")
    for number in range(700):
        if loop.stats().waiting < 16:
            loop.add(Request(id=f"other {number}", prompt=[3, 3], max_tokens=30))
        updates += loop.step()
    assert all(tokens_of(updates, each.id) == answer(each) for each in crowd)


def test_nobody_is_paused_for_a_newcomer_who_still_would_not_fit(tmp_path):
    tenants = {id: {"tenant": tenant} for id, tenant in zip("ABCD", "aabc", strict=True)}
    rows = rows_of("A(8,8) B(8,8) C(8,8) D(44,1)@2", **tenants)
    steps, _ = run_rows(tmp_path, rows, policy="fair", kv_cache_tokens=48)
    assert not any(step["paused"] for step in steps)


def test_surplus_choices_run_while_their_prompt_is_held_though_another_call_waits_for_blocks():
    loop = toy_loop(policy="balanced", chunking="fcfs", prefix_cache=True, kv_cache_tokens=80)
    for call in (1, 2):
        for at in range(6):
            loop.add(Request(id=f"{call}.{at}", prompt=[call] * 45, max_tokens=3, call=str(call)))
    drain(loop)
    assert loop.stats().steps <= 10 and loop.stats().context_tokens == 2 * (45 + 5)


def test_the_share_follows_a_change_in_the_seats():
    loop, _, _ = crowded(policy="balanced", max_batch_size=64)
    loop.reconfigure({"max_batch_size": 8})
    loop.add(LATE)
    assert tokens_of(loop.step(), "late")


def test_under_fair_a_tenant_with_no_seat_takes_one_from_the_tenant_with_the_most(tmp_path):
    rows = rows_of("A(4,4) B(4,4) C(4,1)@1", A={"tenant": "a"}, B={"tenant": "a"}, C={"tenant": "c"})
    steps, outcomes = run_rows(tmp_path, rows, policy="fair", max_batch_size=2)
    assert spell(steps) == "A:4 B:4 / A C:4 -B / A B:5 / A B / B"
    assert outcomes["B"].waited_for == {"batch_size": 1000}


def test_whom_a_policy_pauses_queues_behind_the_newcomer_and_still_ends(tmp_path):
    class TakeTurns(Policy):
        def preempt(self, waiting, running):
            return running[0]

    steps, _ = run_rows(tmp_path, rows_of("A(4,3) B(4,2)@1"), policy=TakeTurns, max_batch_size=1)
    assert spell(steps) == "A:4 / B:4 -A / A:5 -B / B:5 -A / A:6"


@pytest.mark.parametrize("policy", ["mlfq", "shortest-first"])
@pytest.mark.parametrize(("depth", "steps"), [(1, 1), (1, 60), (2, 250), (1, 495)])
def test_a_short_request_takes_the_only_seat_and_the_long_one_resumes_from_its_blocks(policy, depth, steps):
    loop = toy_loop(depth, policy=policy, chunking="fcfs", prefix_cache=True, max_batch_size=1, kv_cache_tokens=1024)
    loop.add(long := Request(id="long", prompt=[1, 2], max_tokens=500))
    updates = [update for _ in range(steps) for update in loop.step()]
    launched = len(loop.runner.steps)
    loop.add(LATE)
    updates += drain(loop)
    assert any("late" in step.ids for step in loop.runner.steps[launched : launched + 3])
    assert [tokens_of(updates, each.id) for each in (long, LATE)] == [answer(long), answer(LATE)]
    assert loop.stats().context_tokens <= 2 + 3 + 4 * loop.stats().pauses and not loop.runner.faults


@pytest.mark.parametrize("policy", ["mlfq(patience=8)", "shortest-first(patience=2)"])
def test_a_long_request_ends_under_short_ones_that_never_let_up(policy):
    loop = toy_loop(policy=policy, chunking="fcfs", prefix_cache=True, max_batch_size=1)
    loop.add(long := Request(id="long", prompt=[1, 2], max_tokens=40))
    updates = []
    for number in range(300):
        if number and loop.stats().waiting < 2:
            loop.add(Request(id=str(number), prompt=[3], max_tokens=2))
        updates += loop.step()
    assert tokens_of(updates, "long") == answer(long) and loop.stats().pauses


@pytest.mark.parametrize("policy", ["mlfq", "shortest-first"])
def test_a_short_request_does_not_pause_a_more_urgent_one(policy, tmp_path):
    steps, _ = run_rows(tmp_path, rows_of("A(4,40) B(4,1)@9", B={"priority": 1}), policy=policy, max_batch_size=1)
    assert not any(step["paused"] for step in steps)


def test_mlfq_doubles_its_quantum_at_each_level_and_a_long_prompt_skips_levels(tmp_path):
    steps, _ = run_rows(tmp_path, rows_of("C(48,1) A(1,7) B(1,7)"), policy="mlfq(quantum=2)", max_batch_size=1)
    assert "".join([*step["generation"], *step["context"]][0] for step in steps) == "ABBCAAAAABBBBBA"


def test_a_policy_from_a_file_takes_arguments(tmp_path):
    (path := tmp_path / "mine (1).py").write_text(
        "from inflight import Policy\nclass Mine(Policy):\n    def __init__(self, **given): self.given = given"
    )
    first, second = split_policies(f"{path}:Mine(a=-1.5, b=['x:y', None]), fcfs")
    assert load_policy(first).given == {"a": -1.5, "b": ["x:y", None]} and second == "fcfs"


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("mlfq(4)", "names and plain values"),
        ("mlfq(quantum=open)", "names and plain values"),
        ("mlfq(quantum=1, quantum=2)", "names and plain values"),
        ("mlfq(quantum=0)", "quantum must be"),
        ("mlfq(quantun=2)", "quantun"),
        ("fcfs(quantum=2)", "takes no arguments"),
    ],
)
def test_wrong_arguments_are_refused(policy, words):
    with pytest.raises(InflightError, match=words):
        load_policy(policy)


def test_the_help_lists_every_policy():
    help = SchedulingSettings.__dataclass_fields__["policy"].metadata["help"]
    assert set(BUILT_IN) <= set(re.findall(r"[\w-]+", help))
