"""No figures pass as a policy's when the default stood in for it."""

import json
from pathlib import Path

import pytest

ERROR = "Mine.order raised ZeroDivisionError"


def test_simulate_fails_and_keeps_the_policies_before(inflight, caplog):
    result = inflight("simulate load.jsonl --policy fair,mine.py:Mine --json")
    assert result.exit_code == 1 and ERROR in str(result.exception) and "division by zero" in caplog.text
    assert list(json.loads(result.stdout)["policies"]) == ["fair"]


@pytest.mark.parametrize("engine", ["--step-time 1", "--model {} --backend reference"])
def test_tune_fails_and_writes_no_config(inflight, tiny_model, engine):
    result = inflight(f"tune load.jsonl --policy mine.py:Mine --search-seconds 0.1 {engine.format(tiny_model)}")
    assert result.exit_code == 1 and ERROR in str(result.exception) and not Path("tuned.yaml").exists()


def test_bench_fails_though_the_engine_goes_on_and_explain_says_why(inflight, tiny_model):
    result = inflight(
        f"bench load.jsonl --model {tiny_model} --step-time 0 --policy mine.py:Mine --step-log log --out ."
    )
    summary = json.loads(Path("summary.json").read_text())
    assert result.exit_code == 1 and ERROR in str(result.exception)
    assert summary["completed"] == 8 and ERROR in summary["diagnosis"][0]
    assert ERROR in inflight("explain log").stdout
