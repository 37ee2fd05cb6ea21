import numpy as np
import pytest

from inflight.bench.load.plan import plan_loads
from inflight.bench.load.settings import LoadSettings
from inflight.bench.reports.fairness import fairness
from inflight.bench.reports.metrics import Outcome, Run
from inflight.bench.reports.terminal import group_tables
from inflight.bench.simulation.simulator import simulate_run
from inflight.engine.cost.model import CostSettings
from inflight.scheduler.settings import SchedulingSettings


def served_in_turn(tenants):
    """All come at once, and one ends each second."""
    return fairness(list(tenants), np.array([(0, at, at, 1, 0) for at in range(1, len(tenants) + 1)], dtype=float))


def test_the_index_of_schedules_worked_by_hand():
    assert served_in_turn("AB" * 10) == pytest.approx(1)
    assert served_in_turn("A" * 10 + "B" * 10) == pytest.approx((5 * 0.5 + 5 * 1) / 10)
    assert served_in_turn("AB" * 2 + "A" * 16) == pytest.approx(1)  # B asks for little, and gets it all


@pytest.mark.parametrize(("policy", "rate", "is_fair"), [("fcfs", 10, True), ("fcfs", 160, False), ("fair", 160, True)])
def test_a_light_tenant_behind_a_flood_shows_in_the_index_and_in_its_own_latency(policy, rate, is_fair):
    (load,) = plan_loads(LoadSettings(request_rate=rate, requests=300, tenants="9,1", input_tokens=8, output_tokens=10))
    settings, run = SchedulingSettings(policy=policy, max_batch_size=4), Run(label="")
    simulate_run(load, settings, CostSettings(step_time=0.01).cost_profile(), run)
    heavy, light = run.summary["by_tenant"].values()
    assert (run.summary["fairness"] > 0.97) == (light["ttft_ms"]["p50"] < 200) == is_fair
    assert light["requests"] == pytest.approx(30, abs=10) and heavy["requests"] + light["requests"] == 300


def test_priorities_are_listed_in_their_order_also_if_all_of_one_failed():
    outcomes = [
        Outcome(id="", arrival=0, finish=2, priority=it, failure="cut" if it == 2 else None) for it in (10, 2, -1)
    ]
    (table,) = group_tables([Run(label="", outcomes=outcomes)])
    assert [row[:4] for row in table[1:]] == [
        ["-1", "1 of 1", "100.0%", "2,000.0"],
        ["2", "0 of 1", "0.0%", "-"],
        ["10", "1 of 1", "100.0%", "2,000.0"],
    ]
