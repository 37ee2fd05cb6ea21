import sys
from pathlib import Path

import pytest

from inflight import InflightError, Policy
from inflight.engine.cost.model import Costs, CostSettings, Profile
from inflight.scheduler.policies import load_policy, policy_names
from tests.scheduler.harness import rows_of, run_rows, spell

EXAMPLE = f"{Path(__file__).parents[2] / 'examples' / 'my_policy.py'}:ShortAnswersFirst"
# Like a small model on a CPU: a token 6,000 deep costs four times one at the start.
SLOW = Profile(
    name="slow", source="fitted", costs=Costs(step=0.01, token=5e-4, generation_read=1e-6, context_pair=2.5e-7)
)
LONG_PROMPT = [{"id": f"s{index}", "prompt_tokens": 100, "output_tokens": 400} for index in range(16)] + rows_of(
    "long(6000,2)@3 short(20,2)@5"
)
ROOMY = {"max_num_tokens": 512, "max_batch_size": 64, "block_size": 16, "chunking": "fcfs"}


def start_order(steps):
    return " ".join(dict.fromkeys(id for step in steps for id in step["context"]))


def test_balanced_lets_a_short_prompt_overtake_a_long_one_under_way(tmp_path):
    steps, _ = run_rows(tmp_path, rows_of("A(24,1) B(4,1)@1"), policy="balanced", chunking="fcfs", max_num_tokens=8)
    assert spell(steps) == "A:8 / B:4 A:4 / A:8 / A:4"


def test_balanced_counts_a_cached_prompt_as_short(tmp_path):
    prompts = {"A": {"prompt": [1] * 40}, "C": {"prompt": [1] * 40 + [2]}}
    rows = rows_of("A(40,1) B(20,1)@2 C(41,1)@2", **prompts)
    assert start_order(run_rows(tmp_path, rows, policy="balanced", prefix_cache=True, max_batch_size=1)[0]) == "A C B"


@pytest.mark.parametrize("policy", ["balanced", "shortest-first"])
def test_a_stream_of_short_prompts_does_not_starve_a_long_one(tmp_path, policy):
    shorts = [{"id": f"s{n}", "prompt_tokens": 8, "output_tokens": 1, "arrival": n // 2} for n in range(1200)]
    _, outcomes = run_rows(tmp_path, rows_of("A(32,1)") + shorts, policy=policy, chunking="fcfs", max_num_tokens=16)
    assert outcomes["s0"].finish < outcomes["A"].finish < 120


def test_balanced_bounds_a_steps_time_deep_in_a_long_prompt(tmp_path):
    plain_steps, plain = run_rows(tmp_path, LONG_PROMPT, SLOW, **ROOMY)
    steps, ours = run_rows(tmp_path, LONG_PROMPT, SLOW, **ROOMY, policy="balanced")
    assert max(step["duration"] for step in steps) < 0.45 < 0.9 < max(step["duration"] for step in plain_steps)
    assert ours["long"].ttft_ms < 1.2 * plain["long"].ttft_ms
    assert ours["short"].ttft_ms < 800 < plain["short"].ttft_ms


@pytest.mark.parametrize("policy", ["stall-free", "balanced"])
def test_a_tpot_target_is_held_once_steps_have_been_heard(tmp_path, policy):
    steps, _ = run_rows(tmp_path, LONG_PROMPT, SLOW, **ROOMY, policy=policy, target_tpot_ms=100)
    mixed = [step["duration"] for step in steps if "long" in step["context"] and step["generation"]]
    assert 0.07 < sum(mixed) / len(mixed) < 0.1 and max(mixed) < 0.12


@pytest.mark.parametrize("seconds", [0.013, 0.1, 1])
def test_balanced_fills_steps_whose_time_does_not_depend_on_their_size(tmp_path, seconds):
    rows = [{"id": str(n), "arrival": n * seconds * 3, "prompt_tokens": 300 + n, "output_tokens": 9} for n in range(90)]
    steps, _ = run_rows(tmp_path, rows, CostSettings(step_time=seconds).cost_profile(), **ROOMY, policy="balanced")
    assert sum(len(step["context"]) for step in steps) == len(rows)


def test_a_huge_max_tokens_does_not_idle_the_cache(tmp_path):
    rows = [{"id": str(n), "prompt_tokens": 20, "output_tokens": 30 + n % 20, "max_tokens": 1000} for n in range(200)]
    steps, _ = run_rows(tmp_path, rows, **ROOMY, policy="balanced", kv_cache_tokens=1024)
    assert len(steps) < 40 * 200 / 8
    assert sum(len(step["paused"]) for step in steps) < 5


def test_prefill_first_holds_generation_back(tmp_path):
    steps, outcomes = run_rows(tmp_path, rows_of("A(4,3) B(4,2)@1"), policy="prefill-first")
    assert spell(steps) == "A:4 / B:4 / A B / A"
    assert outcomes["A"].waited_for == {"policy": 1000}


def test_shortest_first_goes_by_max_tokens_and_never_by_the_true_length(tmp_path):
    rows = rows_of("A(4,1) B(4,9) C(8,2)", A={"max_tokens": 50})
    assert start_order(run_rows(tmp_path, rows, policy="shortest-first", max_batch_size=1)[0]) == "C B A"


def test_cache_aware_notices_a_prefix_cached_after_arrival(tmp_path):
    rows = rows_of("A(9,1) B(9,1) C(9,1)", A={"prompt": [1] * 9}, C={"prompt": [1] * 9})
    assert (
        start_order(run_rows(tmp_path, rows, policy="cache-aware", prefix_cache=True, max_batch_size=1)[0]) == "A C B"
    )


def test_fair_shares_service_and_gives_no_credit_for_idle_time(tmp_path):
    def tenant(name, count, prompt, arrival):
        fields = {"prompt_tokens": prompt, "output_tokens": 2, "tenant": name, "arrival": arrival}
        return [{"id": f"{name}{index}"} | fields for index in range(count)]

    # A request of a's is worth 24, and one of b's 8.
    steps, _ = run_rows(tmp_path, tenant("a", 200, 20, 0) + tenant("b", 200, 4, 100), policy="fair", max_batch_size=1)
    served = [id[0] for step in steps if 100 <= step["time"] < 180 for id in step["context"]]
    assert served[0] == "b" and served.count("b") == pytest.approx(30, abs=2)


def test_deadline_serves_the_earliest_and_a_hopeless_request_yields(tmp_path):
    targets = {"B": {"target_ttft_ms": 1500}, "D": {"target_ttft_ms": 5000}}
    rows = rows_of("A(4,3) B(4,1)@1 C(4,1)@1 D(4,1)@1", **targets)
    steps, _ = run_rows(tmp_path, rows, policy="deadline", max_batch_size=1, target_ttft_ms=9000)
    assert start_order(steps) == "A D C B"


def test_a_running_context_never_waits_for_a_group(tmp_path):
    settings = {"policy": "balanced", "chunking": "fcfs", "max_num_tokens": 4, "max_queue_delay_ms": 9000}
    steps, _ = run_rows(tmp_path, rows_of("A(16,1) B(4,1)@10"), **settings)
    assert [step["time"] for step in steps if "A" in step["context"]] == [9, 10, 11, 12]


class LastFirst(Policy):
    def order(self, request):
        return -ord(request.id)


@pytest.mark.parametrize(("policy", "order"), [(LastFirst, "C B A"), (LastFirst(), "C B A"), (EXAMPLE, "B C A")])
def test_a_users_policy_comes_as_a_class_an_object_or_a_file(tmp_path, policy, order):
    assert start_order(run_rows(tmp_path, rows_of("A(4,9) B(4,1) C(4,5)"), policy=policy, max_batch_size=1)[0]) == order


def test_an_installed_package_registers_a_policy(tmp_path, monkeypatch):
    (tmp_path / "their_policy.py").write_text("from inflight import Policy\nclass Theirs(Policy): pass\n")
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[inflight.policies]\ntheirs = their_policy:Theirs\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "theirs" in policy_names()
    assert type(load_policy("theirs")) is sys.modules.pop("their_policy").Theirs


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("balnced", "Did you mean balanced"),
        ("missing.py:Mine", "No such file"),
        (EXAMPLE + "s", "no attribute"),
        (EXAMPLE.replace("ShortAnswersFirst", "Sequence"), "subclass of inflight.Policy"),
        ("os:system", "not a Python file"),
        ("fcfs,fair", "Only `inflight simulate` takes a list"),
    ],
)
def test_a_policy_that_cannot_be_loaded_says_why(name, message):
    with pytest.raises(InflightError, match=message):
        load_policy(name)
