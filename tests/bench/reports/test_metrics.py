import pytest

from inflight.bench.reports.metrics import Outcome, summarize


def test_figures_follow_their_definitions_and_a_failure_is_never_fast():
    outcomes = [
        Outcome(id="A", arrival=1, token_times=[1.2, 1.3, 1.8], finish=1.8, prompt_tokens=10, output_tokens=4),
        Outcome(id="B", arrival=2, token_times=[3], finish=3, prompt_tokens=30, output_tokens=1, cached_tokens=20),
        Outcome(id="C", arrival=2, token_times=[2.001], finish=2.001, output_tokens=1, failure="cut"),
    ]
    summary = summarize(outcomes, target_ttft_ms=200, target_tpot_ms=200)
    assert summary["ttft_ms"] == pytest.approx({"mean": 600, "p50": 600, "p90": 920, "p99": 992, "max": 1000})
    assert (summary["tpot_ms"]["mean"], summary["gap_ms"]["max"]) == pytest.approx((200, 500))
    assert (summary["output_tokens_per_s"], summary["goodput_per_s"], summary["within_targets"]) == (2.5, 0.5, 1 / 3)
    assert (summary["failures"], summary["cached_share"]) == ({"cut": 1}, 0.5)


def test_a_run_with_no_answers_has_no_latencies():
    summary = summarize([Outcome(id="A", arrival=0, failure="refused")])
    assert summary["ttft_ms"] is summary["gap_ms"] is None
