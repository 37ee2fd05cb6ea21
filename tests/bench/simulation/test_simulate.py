import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from inflight.bench.simulation import simulator as simulation
from inflight.bench.workloads.rows import WorkloadRow
from inflight.cli.main import app
from inflight.engine.cost.model import CostSettings
from inflight.scheduler.settings import SchedulingSettings
from tests.scheduler.harness import rows_of, spell, steps_in


def simulate(folder, rows, *flags):
    (folder / "load.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return CliRunner().invoke(app, ["simulate", str(folder / "load.jsonl"), *map(str, flags)])


def test_policies_are_compared_in_one_table_with_a_log_each(tmp_path):
    flags = ("--policy", "fcfs,static-batch", "--step-time", 1, "--max-batch-size", 2, "--step-log", tmp_path / "a.log")
    table = simulate(tmp_path, rows_of("A(4,1) B(4,3) C(4,2)"), *flags).stdout
    assert ["steps", "3", "5"] in [line.split() for line in table.splitlines()]
    assert [len(steps_in(tmp_path / f"a.{name}.log")) for name in ("fcfs", "static-batch")] == [3, 5]


def test_a_computed_profile_is_labelled_and_a_refused_row_is_reported(tmp_path):
    result = simulate(tmp_path, rows_of("A(4,1) B(200000,1)"), "--profile", "llama-3.2-1b-h100")
    assert "computed, not measured" in result.stdout
    assert "failed as refused" in result.stdout and "maximum context length" in result.stdout


def test_concurrency_holds_a_row_until_another_ends(tmp_path):
    flags = ("--step-time", 1, "--concurrency", 2, "--step-log", tmp_path / "log", "--json")
    summary = json.loads(simulate(tmp_path, rows_of("A(4,1) B(4,3) C(4,2)"), *flags).stdout)["policies"]["balanced"]
    assert spell(steps_in(tmp_path / "log")) == "A:4 B:4 / B C:4 / B C"
    assert summary["ttft_ms"]["max"] == 1000


def test_max_tokens_hides_from_policies_how_long_a_traces_answers_are(tmp_path):
    flags = ("--policy", "shortest-first", "--max-batch-size", 1, "--step-log", tmp_path / "log")
    for more, steps in (((), "B:4 / A:4 / A / A"), (("--max-tokens", 99), "A:4 / A / A / B:4")):
        simulate(tmp_path, rows_of("A(4,3) B(4,1)"), *flags, *more)
        assert spell(steps_in(tmp_path / "log")) == steps


def test_a_conversations_next_turn_follows_its_answer_and_none_vanishes_after_a_refusal():
    lengths = {"A": 30, "B": 4, "C": 99, "D": 4}
    rows = [
        WorkloadRow(id=id, prompt_tokens=lengths[id], output_tokens=3, follows=before)
        for id, before in zip("ABCD", [None, *"ABC"], strict=True)
    ]
    run = simulation.simulate(rows, SchedulingSettings(max_seq_len=64), CostSettings(step_time=1).cost_profile())
    _, second, *lost = run.outcomes
    assert (second.arrival, second.prompt_tokens, second.cached_tokens) == (3, 37, 32)
    assert [each.failure for each in lost] == ["refused", "earlier_turn"]


def test_an_arrival_joins_the_step_that_starts_then_despite_rounding(tmp_path):
    simulate(tmp_path, rows_of("A(4,10) B(4,1)@0.8"), "--step-time", 0.1, "--step-log", tmp_path / "log")
    assert steps_in(tmp_path / "log")[8]["context"] == {"B": 4}


def test_text_and_messages_are_tokenized_and_never_logged(tmp_path):
    rows = [
        {"id": "A", "prompt": "Hello world", "output_tokens": 1},
        {"id": "B", "messages": [{"role": "user", "content": "Hello world"}], "output_tokens": 1},
    ]
    simulate(tmp_path, rows, "--step-log", tmp_path / "log")
    assert steps_in(tmp_path / "log")[0]["context"] == {"A": 2, "B": 32}
    assert "Hello" not in (tmp_path / "log").read_text()


def test_the_workload_is_never_overwritten(tmp_path):
    result = simulate(tmp_path, rows_of("A(4,1)"), "--step-log", tmp_path / "load.jsonl")
    assert "would overwrite" in str(result.exception)


def test_simulating_does_not_import_torch(tmp_path):
    (tmp_path / "load.jsonl").write_text('{"prompt_tokens": 4, "output_tokens": 2}')
    command = [sys.executable, "-X", "importtime", "-m", "inflight", "simulate", tmp_path / "load.jsonl"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "inflight.scheduler" in imports and "torch" not in imports


def test_max_tokens_is_cut_to_the_context_as_a_server_cuts_it(tmp_path):
    flags = ("--max-tokens", 4096, "--kv-cache-tokens", 16, "--step-log", tmp_path / "log")
    assert "1 of 2 requests failed as refused" in simulate(tmp_path, rows_of("A(4,2) B(4,13)"), *flags).stdout
    assert spell(steps_in(tmp_path / "log")) == "A:4 / A"


def test_a_huge_limit_stands_for_none(tmp_path):
    flags = ("--max-batch-size", 10**15, "--concurrency", 10**15, "--step-log", tmp_path / "log")
    simulate(tmp_path, rows_of("A(4,2) B(4,1)"), *flags)
    assert spell(steps_in(tmp_path / "log")) == "A:4 B:4 / A"


@pytest.mark.parametrize(
    "trace",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-01 10:00:00,4,3\n2024-03-01 10:00:00,4,1",
        "".join(f'{{"timestamp": 0, "input_length": 4, "output_length": {length}}}\n' for length in (3, 1)),
        json.dumps(
            [{"conversations": [{"from": "user", "value": "Hi"}, {"from": "gpt", "value": "x" * n}]} for n in (12, 4)]
        ),
    ],
)
def test_public_data_tells_no_policy_how_long_an_answer_is(tmp_path, trace):
    (tmp_path / "trace").write_text(trace)
    command = ["simulate", str(tmp_path / "trace"), "--step-log", str(tmp_path / "log")]
    for more, cap, lengths in ([], 3, [3, 1]), (["--max-tokens", "2"], 2, [2, 1]):
        output = (
            CliRunner().invoke(app, [*command, *more, "--policy", "shortest-first", "--max-batch-size", "1"]).stdout
        )
        lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
        assert [event["max_tokens"] for line in lines for event in line.get("arrived", ())] == [cap, cap]
        assert [event["output_tokens"] for line in lines for event in line.get("finished", ())] == lengths
        assert f"assumed to ask for max_tokens = {cap}" in output and ("cuts 1 answers" in output) == bool(more)
    assert "max_tokens = 3" in json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["assumptions"][0]
