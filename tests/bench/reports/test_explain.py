import csv
import json
import random
import re
import subprocess
import sys
from unittest.mock import patch

import pytest
from matplotlib.axes import Axes
from typer.testing import CliRunner

from inflight.bench.reports import report
from inflight.bench.reports.timeline import Timeline
from inflight.cli.main import app
from tests.scheduler.harness import rows_of, run_rows


def explain(folder, *flags):
    return CliRunner().invoke(app, ["explain", str(folder / "steps.jsonl"), *map(str, flags)])


def drawn(output):
    return {line[0]: line[8:].rstrip() for line in output.splitlines() if line[:2] in ("A ", "B ", "C ")}


def test_a_schedule_is_drawn_a_step_to_a_column(tmp_path):
    run_rows(tmp_path, rows_of("A(6,6) B(6,6) C(2,2)"), kv_cache_tokens=20, policy="max-utilization")
    output = explain(tmp_path).stdout
    assert drawn(output) == {"A": "#=====", "B": "#==PPP#==", "C": "#="}
    assert "3c / 3g / 2g / 1g x3 / 1c / 1g x2" in output
    assert "Request B (6 tokens in, 6 out): its 9.00 s is 3.00 s in the queue (33%)" in output


def test_a_request_is_found_by_its_tag_and_one_still_open_is_explained(tmp_path):
    run_rows(tmp_path, rows_of("A(4,4) B(4,3)@1"), max_batch_size=1)
    lines = (
        (tmp_path / "steps.jsonl")
        .read_text()
        .replace('"id": "B", "arrival"', '"id": "B", "tags": {"r": "mine"}, "arrival"')
    )
    (tmp_path / "steps.jsonl").write_text("\n".join(lines.splitlines()[:6]) + '\n{"step": 6, "ti')
    output = explain(tmp_path, "--request", "mine").stdout
    assert drawn(output) == {"A": "===", "B": "bbb#"}
    assert "unfinished): its 4.00 s is 3.00 s in the queue" in output and "Raise --max-batch-size" in output
    assert "has no request 'yours'" in str(explain(tmp_path, "--request", "yours").exception)
    assert "has steps 1 to 5" in str(explain(tmp_path, "--steps", "9-12").exception)


def test_only_a_wait_beyond_the_step_under_way_is_put_down_to_the_budget(tmp_path):
    run_rows(tmp_path, rows_of("A(4,3) B(8,1)@0.1 C(8,1)@0.1"), max_num_tokens=10)
    assert ["--max-num-tokens" in explain(tmp_path, "--request", id).stdout for id in "BC"] == [False, True]


@pytest.mark.parametrize("policy", ["max-utilization", "prefill-first", "balanced", "static-batch"])
def test_the_drawn_spans_add_up_to_the_schedulers_own_account(tmp_path, policy):
    chance = random.Random(policy)
    rows = [
        {"id": str(id), "prompt": [id % 3] * chance.randint(1, 30), "output_tokens": chance.randint(1, 12)}
        | {"arrival": chance.uniform(0, 150)}
        for id in range(60)
    ]
    limits = {"max_batch_size": 4, "max_num_tokens": 12, "kv_cache_tokens": 64, "chunking": "fcfs"}
    _, simulated = run_rows(tmp_path, rows, policy=policy, prefix_cache=True, **limits)
    timeline = Timeline(tmp_path / "steps.jsonl")
    for outcome in timeline.outcomes.values():
        account = {"context": outcome.context_ms, "generation": outcome.generation_ms, **outcome.waited_for}
        for start, end, activity in timeline.spans(outcome):
            account[activity] = account.get(activity, 0) - 1000 * (end - start)
        assert account == pytest.approx(dict.fromkeys(account, 0), abs=0.01)
        assert outcome.token_times[0] == pytest.approx(simulated[outcome.id].token_times[0])


def test_the_report_is_one_file_and_needs_no_torch(tmp_path):
    run_rows(tmp_path, rows_of("A(4,4) B(4,3)@1 C(99,1)"), max_batch_size=1)
    command = [sys.executable, "-X", "importtime", "-m", "inflight", "explain", "steps.jsonl", "--out", "."]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "matplotlib" in imports and "torch" not in imports
    page = (tmp_path / "report.html").read_text()
    assert "waiting: batch_size" in page and "<script" not in page and 'href="http' not in page
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["ttft_ms"]["mean"], summary["failures"]) == (2500, {"refused": 1})


def test_a_request_is_marked_with_the_steps_that_it_waited_in_and_long_ids_stay_apart(tmp_path):
    first, second = (f"{'x' * 20}{letter}{'y' * 20}" for letter in "AB")
    run_rows(tmp_path, rows_of(f"{first}(4,4) {second}(4,3)@1"), max_batch_size=1)
    output = explain(tmp_path, "--request", second, "--out", tmp_path).stdout
    words = "Waited in steps 2 to 4 for batch_size"
    assert re.search(rf"{second} bbb#==\n +\^ {words}\n", output) and output.count(words) == 2
    picture = (tmp_path / "report-figures/timeline-1.svg").read_text()
    assert all(f">{text}</text>" in picture for text in (words, "step 2", first, second))


def test_a_column_of_many_steps_shows_their_peak(tmp_path):
    """One step in 20 is at the budget."""
    run_rows(tmp_path, rows_of(" ".join(f"r{at}(64,20)@{20 * at}" for at in range(40))))
    with patch.object(Axes, "stairs", autospec=True, side_effect=Axes.stairs) as stairs:
        output = explain(tmp_path, "--out", tmp_path).stdout
    assert "█" in next(line for line in output.splitlines() if line.startswith("tokens"))
    assert max(stairs.call_args_list[0].args[1]) == 64  # the tokens in a step


@pytest.mark.parametrize(("load", "overloaded"), [("--concurrency 100", False), ("--request-rate 80", True)])
def test_a_closed_loop_is_not_called_an_overload(tmp_path, load, overloaded):
    line = f"simulate --step-time 0.01 --max-batch-size 4 --input-tokens 4 --output-tokens 10 --requests 200 {load}"
    CliRunner().invoke(app, [*line.split(), "--step-log", str(tmp_path / "steps.jsonl")])
    assert ("exceeds capacity" in explain(tmp_path).stdout) == overloaded


def test_an_id_of_benchs_table_names_the_same_request_in_the_log(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(report, "_page", lambda *arguments: "page")
    line = (
        f"bench --model {tiny_model} --step-time 0 --requests 4 --input-tokens 9-99 --output-tokens 2 --out {tmp_path}"
    )
    CliRunner().invoke(app, [*line.split(), "--step-log", str(tmp_path / "steps.jsonl")])
    row = list(csv.DictReader((tmp_path / "requests.csv").read_text().splitlines()))[1]
    for name in row["id"], row["request_id"]:
        told = re.findall(r"Request (\S+) \((\d+) tokens in", explain(tmp_path, "--request", name).stdout)
        assert told == [(row["request_id"], row["prompt_tokens"])]
