"""The diagnosis of simulated runs, in which the limit that binds is known by construction."""

import re
from dataclasses import asdict

import pytest

from inflight.bench.load.plan import plan_loads
from inflight.bench.load.settings import LoadSettings
from inflight.bench.reports.diagnosis import diagnose
from inflight.bench.reports.metrics import Outcome, Run
from inflight.bench.simulation.simulator import simulate
from inflight.engine.cost.model import CostSettings
from inflight.scheduler.settings import SchedulingSettings

PROFILE = CostSettings(step_time=0.01).cost_profile()


def diagnosis(engine, **load):
    (load,) = plan_loads(LoadSettings(**{"input_tokens": "16", "output_tokens": "10"} | load))
    settings = SchedulingSettings(**{"policy": "guaranteed-no-evict"} | engine)
    outcomes = simulate(load.rows, settings, PROFILE, load.concurrency).outcomes
    limits = asdict(settings.limits(PROFILE.limits))
    return "\n".join(diagnose(Run(label="", outcomes=outcomes, settings=limits, clients=load.concurrency)))


@pytest.mark.parametrize(("requests", "seconds"), [(2000, 6.15), (1000, 3.06)])
def test_a_thousand_clients_on_sixteen_seats_queue_as_littles_law_says(requests, seconds):
    words = diagnosis({"max_batch_size": 16}, concurrency=1000, requests=requests)
    assert "binds is max_batch_size = 16" in words and "Raise --max-batch-size" in words
    figures = re.search(r"times that: ([\d.]+) s\. In this run .* queued for ([\d.]+) s", words).groups()
    assert list(map(float, figures)) == pytest.approx([seconds] * 2, rel=0.015)


@pytest.mark.parametrize(
    ("engine", "binds", "then"),
    [
        ({"max_batch_size": 4, "kv_cache_tokens": 320}, "max_batch_size", "kv_cache_tokens"),
        ({"max_batch_size": 4, "max_num_tokens": 48}, "max_batch_size", "max_num_tokens"),
        ({"max_batch_size": 20, "kv_cache_tokens": 128}, "kv_cache_tokens", "max_batch_size"),
        ({"max_batch_size": 100, "max_num_tokens": 24, "kv_cache_tokens": 1280}, "max_num_tokens", "kv_cache_tokens"),
    ],
)
def test_the_limit_named_next_is_the_one_that_binds_once_the_first_is_lifted(engine, binds, then):
    words = diagnosis(engine, concurrency=64)
    assert f"binds is {binds}" in words and f"would bind next is {then}" in words
    assert f"binds is {then}" in diagnosis(engine | {binds: 4096}, concurrency=64)


def test_seats_that_never_fill_are_not_blamed_for_a_long_queue():
    words = diagnosis({"max_batch_size": 32, "max_num_tokens": 32}, concurrency=300, requests=300)
    assert "binds is max_num_tokens" in words and "would bind next is max_batch_size" in words


def test_a_wait_for_the_step_under_way_does_not_blame_the_budget():
    words = diagnosis({}, request_rate=90, requests=200, output_tokens="1")
    assert "waiting for token_budget" in words and "No budget binds" in words


def test_littles_law_is_not_applied_to_a_run_that_was_mostly_idle():
    words = diagnosis({"max_batch_size": 4}, request_rate=5, burstiness=10, requests=500)
    assert "binds is max_batch_size" in words and "Little" not in words


def test_the_seats_of_all_replicas_count():
    (load,) = plan_loads(LoadSettings(concurrency=100, input_tokens="16", output_tokens="10"))
    outcomes = simulate(load.rows, SchedulingSettings(max_batch_size=8), PROFILE, 100).outcomes
    told = asdict(PROFILE.limits) | {"max_batch_size": 4, "replicas": 2}
    assert "100 open requests on 8 seats" in "".join(
        diagnose(Run(label="", outcomes=outcomes, settings=told, clients=100))
    )


@pytest.mark.parametrize(("rate", "overloaded"), [(20, False), (60, True)])
def test_a_rate_above_capacity_is_called_so(rate, overloaded):
    words = diagnosis({"max_batch_size": 4}, request_rate=rate, requests=300, output_tokens="5-15")  # 40 a second
    assert ("exceeds capacity" in words) == overloaded


def test_a_light_load_blames_no_budget_and_thin_percentiles_are_flagged():
    words = diagnosis({}, concurrency=2, requests=60)
    assert "No budget binds" in words and "P99 needs 500" in words and "P90" not in words
    assert "too few" not in diagnosis({}, concurrency=2, requests=500)


@pytest.mark.parametrize(("strain", "behind"), [({}, False), ({"lag_ms": 50}, True), ({"cpu_share": 0.97}, True)])
def test_a_generator_that_fell_behind_says_so(strain, behind):
    run = Run(label="", outcomes=[Outcome(id="A", arrival=0, token_times=[0.1], finish=0.1)], **strain)
    assert ("generator itself fell behind" in "".join(diagnose(run))) == behind
