from dataclasses import replace

import pytest

from inflight.bench.load.plan import Load, plan_loads
from inflight.bench.load.settings import LoadSettings
from inflight.bench.reports.metrics import Run
from inflight.bench.simulation.cluster import ClusterShape
from inflight.bench.simulation.simulator import simulate_run
from inflight.bench.workloads.rows import WorkloadRow
from inflight.engine.cost.model import AMPLE, CostSettings
from inflight.errors import InflightError
from inflight.scheduler.settings import SchedulingSettings
from tests.scheduler.harness import USUAL, rows_of, spell, steps_in

# At 1 GB a second, a token's cache moves in a quarter of a step.
PROFILE = replace(CostSettings(step_time=1).cost_profile(), token_bytes=250_000_000)


def on(shape, load, profile=PROFILE, **settings):
    load = Load(label="", rows=[WorkloadRow(**row) for row in load]) if isinstance(load, list) else load
    simulate_run(load, SchedulingSettings(**settings), profile, run := Run(label=""), shape=shape)
    return run


def test_replicas_step_side_by_side_and_a_finish_counts_only_once_it_has_happened(tmp_path):
    """C finds A still open, so the replicas are equally busy. D finds B ended."""
    on(ClusterShape(2), rows_of("A(4,4) B(4,2) C(4,1)@1.5 D(4,1)@2.5"), **USUAL, step_log=tmp_path / "s.log")
    steps = [spell(steps_in(tmp_path / f"s.replica-{number}.log")) for number in (1, 2)]
    assert steps == ["A:4 / A / A C:4 / A", "B:4 / B / D:4"]


def test_two_hundred_replicas_serve_two_hundred_times_the_load():
    (load,) = plan_loads(LoadSettings(concurrency=400, requests=800, input_tokens="4", output_tokens="2"))
    assert on(ClusterShape(200), load, max_batch_size=2).summary["requests_per_s"] == 200


def test_a_conversation_stays_with_its_cache():
    (load,) = plan_loads(LoadSettings(concurrency=6, requests=36, turns=3, input_tokens="40-90", output_tokens="3-9"))
    one, four = (on(ClusterShape(count), load).summary["cached_share"] for count in (1, 4))
    assert four == one > 0.4


def test_a_context_replica_gives_the_first_token_and_its_caches_move_one_after_another(tmp_path):
    rows = rows_of("A(8,3) B(4,3) C(4,1) D(4,1)", B={"max_tokens": 9}, D={"max_tokens": 9})
    run = on(
        ClusterShape(1, 1, transfer_rate=1), rows, **USUAL | {"policy": "prefill-first"}, step_log=tmp_path / "s.log"
    )
    assert spell(steps_in(tmp_path / "s.context-1.log")) == "A:8 B:4 C:4 D:4"
    assert spell(steps_in(tmp_path / "s.replica-1.log")) == "A:1 / A B:1 / B"
    assert [each.token_times for each in run.outcomes] == [[1, 4, 5], [1, 5, 6], [1], [1]]
    assert run.outcomes[1].split_ms() == {
        "client": 0,
        "transfer": 3000,
        "context": 1000,
        "generation": 2000,
        "transit": 0,
    }


@pytest.mark.parametrize("policy", ["fcfs", "balanced"])
def test_caches_that_were_moved_need_room_and_every_answer_is_whole(policy):
    (load,) = plan_loads(LoadSettings(request_rate="inf", requests=30, input_tokens="1-40", output_tokens="1-30"))
    run = on(ClusterShape(2, 1, 1e3), load, policy=policy, kv_cache_tokens=96, block_size=4)
    assert [each.output_tokens for each in run.done] == [row.output_tokens for row in load.rows]
    assert run.summary["mean_wait_ms"]["kv_cache"] > 0 and (run.facts["pauses"] > 0 or policy != "fcfs")


def test_a_cache_with_windows_is_not_moved():
    with pytest.raises(InflightError, match="windows or recurrent state"):
        on(ClusterShape(1, 1), rows_of("A(4,2)"), replace(PROFILE, limits=replace(AMPLE, windows=(0, 8))))
