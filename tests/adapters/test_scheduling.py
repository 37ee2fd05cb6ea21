"""More adapters than there are slots."""

import random

import pytest

from inflight.bench.workloads.files import read_workload
from inflight.scheduler.policies import policy_names
from inflight.scheduler.policy import Policy
from inflight.scheduler.request import Request
from tests.scheduler.harness import answer, drain, rows_of, run_rows, spell, tokens_of, toy_loop


def of_adapters(requests, adapters):
    return [row | {"adapter": name.strip("-")} for row, name in zip(rows_of(requests), adapters, strict=True)]


def test_others_pass_a_wait_for_a_slot_but_for_the_adapter_that_is_to_give_its_up(tmp_path):
    rows = of_adapters("A(4,3) B(4,5) C(4,1) D(4,1) E(4,1) F(4,1)", "xyzxy-")
    steps, outcomes = run_rows(tmp_path, rows, max_loras=2)
    assert spell(steps) == "A:4 B:4 E:4 F:4 / A B / A B / B C:4 / B D:4"
    waits = {id: each.waited_for for id, each in outcomes.items() if each.waited_for}
    assert waits == {"C": {"adapter": 3000}, "D": {"adapter": 4000}}
    assert [row.adapter for row in read_workload(tmp_path / "steps.jsonl")] == [row["adapter"] for row in rows]


def test_a_steady_stream_for_the_adapters_in_use_starves_no_other(tmp_path):
    stream = " ".join(f"S{time}(4,5)@{time}" for time in range(40))
    _, outcomes = run_rows(tmp_path, of_adapters(f"{stream} Z(4,1)@9.5", "xy" * 20 + "z"), max_loras=2)
    assert 0 < outcomes["Z"].waited_for["adapter"] <= 5000


def test_a_policy_sees_the_adapter(tmp_path):
    class BaseFirst(Policy):
        def order(self, request):
            return len(request.adapter)

    steps, _ = run_rows(tmp_path, of_adapters("A(4,1) B(4,1)", "x-"), policy=BaseFirst, max_batch_size=1)
    assert spell(steps) == "B:4 / A:4"


def test_the_queue_s_cause_is_the_adapter_if_most_of_it_waits_for_one():
    loop = toy_loop(max_loras=1)
    for name in "xyz":
        loop.add(Request(id=name, prompt=[1], max_tokens=5, adapter=name))
    loop.step()
    assert loop.stats().queue_cause == "adapter"


@pytest.mark.parametrize("policy", policy_names())
def test_no_step_has_more_adapters_than_slots_and_every_request_ends(policy):
    rng = random.Random(policy)
    sizes = {"kv_cache_tokens": 80, "max_batch_size": 5, "max_num_tokens": 16}
    loop, updates = toy_loop(2, policy=policy, max_loras=2, prefix_cache=True, chunking="fcfs", **sizes), []
    requests = [
        Request(
            id=str(number),
            prompt=[1] * rng.randint(1, 20),
            max_tokens=rng.randint(1, 20),
            adapter=rng.choice(["", *"abcde"]),
            call=rng.choice("pq"),
        )
        for number in range(60)
    ]
    for request in requests:
        loop.add(request)
        updates += loop.step()
    updates += drain(loop)
    assert [tokens_of(updates, each.id) for each in requests] == list(map(answer, requests)) and not loop.runner.faults
    assert max(len({requests[int(id)].adapter for id in step.ids} - {""}) for step in loop.runner.steps) == 2
