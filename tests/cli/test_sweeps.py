"""One load on two targets: sweeps, capacity, exit codes and replays."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from inflight.bench.reports import report
from inflight.cli.main import app

# Four seats, each taken for ten steps of 10 ms: 40 requests a second.
FORTY = "--step-time 0.01 --max-batch-size 4 --input-tokens 4 --output-tokens 10 --policy fcfs"
TIMED = "".join(f'{{"arrival": {at}, "prompt_tokens": 4, "output_tokens": 1}}\n' for at in (5, 5, 15))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "_page", lambda *arguments: "page")


def figures(inflight, line, exit_code=0):
    result = inflight(f"{line} --json")
    assert result.exit_code == exit_code and result.stdout, result.exception
    return json.loads(result.stdout)


def test_the_capacity_of_evenly_spaced_requests_is_the_seats_over_their_time(inflight):
    found = figures(inflight, f"simulate {FORTY} --find-capacity --burstiness 0 --target-ttft-ms 100 --requests 250")
    assert found["capacity_per_s"] == pytest.approx(40, rel=0.03) and found["within_targets"] >= 0.9
    above = min(
        (run for run in found["runs"] if run["request_rate"] > found["capacity_per_s"]),
        key=lambda run: run["request_rate"],
    )
    assert above["within_targets"] < 0.9 and above["request_rate"] <= 1.025 * found["capacity_per_s"]


def test_one_seat_under_poisson_arrivals_is_an_md1_queue(inflight):
    """Erlang: a wait is at most one service time with probability (1 - load) * exp(load)."""
    seat = "--step-time 0.1 --max-batch-size 1 --input-tokens 1 --output-tokens 1 --policy fcfs"
    run = figures(inflight, f"simulate {seat} --target-ttft-ms 200 --request-rate 5 --requests 3000")
    assert run["within_targets"] == pytest.approx(0.5 * math.exp(0.5), abs=0.03)


@pytest.mark.parametrize(
    ("target", "capacity", "words"), [("--target-ttft-ms 5", 0, "is 0"), ("--target-tpot-ms 11", None, "was not found")]
)
def test_targets_that_bound_no_rate_fail_the_search(inflight, target, capacity, words):
    found = figures(inflight, f"simulate {FORTY} --find-capacity --requests 40 {target}", exit_code=1)
    assert found["capacity_per_s"] == capacity and words in found["verdict"][0] and len(found["runs"]) < 6


def test_a_sweep_runs_each_policy_at_each_rate_and_a_share_gates_it(inflight):
    line = f"simulate {FORTY},static-batch --request-rate 10,80 --requests 40 --target-ttft-ms 120"
    swept = figures(inflight, line)
    assert [(run["series"], run["request_rate"], run["within_targets"] > 0.9) for run in swept["runs"]] == [
        (policy, rate, rate == 10) for policy in ("fcfs", "static-batch") for rate in (10, 80)
    ]
    gated = inflight(f"{line} --min-within-targets 0.9")
    assert gated.exit_code == 1 and "fcfs, 80 a second: " in gated.stdout.splitlines()[1]
    assert inflight(f"{line} --min-within-targets 0.1").exit_code == 0


def test_a_duration_ends_a_closed_loop_in_virtual_time(inflight):
    line = "simulate --step-time 0.01 --output-tokens 10 --concurrency 3 --duration 1 --turns 3"
    assert figures(inflight, line)["requests"] == 3 * 10


@pytest.mark.parametrize(
    ("flags", "seconds", "ttft"),
    [
        ("", 11, 1),
        ("--speedup 2", 6, 1),
        ("--concurrency 1", 3, 1),
        ("--concurrency 1 --keep-times", 11, 1),
        ("--concurrency 1 --request-rate inf", 3, 3),
        ("--duration 10", 1, 1),
    ],
)
def test_a_file_plays_as_it_does_in_bench(inflight, flags, seconds, ttft):
    Path("timed.jsonl").write_text(TIMED)
    played = figures(inflight, f"simulate timed.jsonl --step-time 1 {flags}")
    assert (played["seconds"], played["ttft_ms"]["max"]) == (seconds, 1000 * ttft)


def test_a_record_replays_the_same_requests_on_either_target(inflight, tiny_model):
    load = "--concurrency 1,3 --requests 6 --turns 2 --input-tokens 5-40 --output-tokens 2-9 --seed 7"
    real = figures(inflight, f"bench --model {tiny_model} --step-time 0 --policy fair {load} --out real")
    simulated = figures(inflight, "simulate real/record.yaml --step-time 1 --out simulated")
    again = figures(inflight, "simulate --config simulated/record.yaml")

    def lengths(summary):
        return [(run["load"], run["mean_input_tokens"], run["mean_output_tokens"]) for run in summary["runs"]]

    assert lengths(real) == lengths(simulated) and simulated["series"] == "fair" and again == simulated
    assert real["runs"] == json.loads(Path("real/summary.json").read_text())["runs"]
    assert figures(inflight, "compare real simulated")["comparisons"][1]["run"] == "concurrency 3"


def test_a_record_names_no_server_to_send_to(inflight):
    record = {"version": 1, "title": "m at http://a/v1", "results": [], "workload": {}, "extra_fields": ["seed"]}
    Path("record.yaml").write_text(yaml.safe_dump(record | {"settings": {"model": "m", "url": "none://server"}}))
    assert "Give --url" in str(inflight("bench record.yaml").exception)
    assert "give --extra-body again" in str(inflight("bench record.yaml --url none://server").exception)


def test_compare_tells_a_gain_from_another_seeds_noise(inflight):
    load = "simulate --max-batch-size 4 --input-tokens 4 --output-tokens 1-9 --request-rate 60 --requests 500"
    for name, flags in {"a": "--step-time 0.01", "b": "--step-time 0.01 --seed 1", "c": "--step-time 0.005"}.items():
        inflight(f"{load} {flags} --out {name}")
    seed, faster = figures(inflight, "compare a b c --fail-if-worse")["comparisons"]
    assert {figure["is"] for figure in seed["figures"].values()} == {"within noise"}
    assert any(abs(figure["ratio"] - 1) > 0.1 for figure in seed["figures"].values())
    assert "only within noise" in seed["verdict"][0] and "seed (0 and 1)" in seed["verdict"][1]
    assert faster["figures"]["TPOT p50 ms"] == pytest.approx({"base": 10, "value": 5, "ratio": 0.5, "is": "better"})
    worse = inflight("compare c a --fail-if-worse")
    assert worse.exit_code == 1 and "c is better: a is worse in" in worse.stdout and "2.00x worse" in worse.stdout
    assert "only within noise" in inflight("compare a c --noise 1").stdout
    Path("b/requests.csv").write_text("run,id\n")
    assert "fewer requests" in str(inflight("compare a b").exception)
    assert "Cannot read none/summary.json" in str(inflight("compare a none").exception)


@pytest.mark.parametrize("flags", ["--kv-cache-tokens 256 --policy guaranteed-no-evict", "--concurrency 1"])
def test_simulate_advises_only_flags_that_it_takes(inflight, flags):
    advised = re.findall(r"--[a-z-]+", " ".join(figures(inflight, f"simulate --requests 8 {flags}")["diagnosis"]))
    assert advised and set(advised) <= {name for it in get_command(app).commands["simulate"].params for name in it.opts}


def test_tune_takes_a_folder_for_out_and_its_report_has_its_verdict(inflight):
    assert inflight("tune load.jsonl --step-time 1 --search-seconds 0.1 --out results").exit_code == 0
    assert "policy" in yaml.safe_load(Path("results/tuned.yaml").read_text())
    assert "the defaults" in json.loads(Path("results/summary.json").read_text())["verdict"][0]


@pytest.mark.parametrize("paper", ["orca", "sarathi-serve", "vtc", "fastserve", "distserve"])
def test_a_papers_example_sets_two_engines_side_by_side(inflight, paper):
    config = Path(__file__).parents[2] / f"examples/papers/{paper}.yaml"
    assert len(figures(inflight, f"simulate --config {config} --no-find-capacity --requests 2")["policies"]) == 2


def test_a_duration_that_outlasts_the_requests_says_so(inflight):
    said = figures(inflight, "simulate load.jsonl --concurrency 2 --duration 60")["diagnosis"]
    assert "All 8 requests were sent before --duration had passed." in said


@pytest.mark.filterwarnings("error")
def test_the_gate_fails_a_short_run_whose_requests_failed(inflight):
    inflight("simulate load.jsonl --requests 2 --out a")
    inflight("simulate load.jsonl --requests 2 --max-seq-len 2 --out b")
    assert (
        "b is worse in answered" in figures(inflight, "compare a b --fail-if-worse", 1)["comparisons"][0]["verdict"][0]
    )


def test_the_gate_fails_results_that_lack_a_run_of_the_base_and_names_it(inflight):
    inflight("simulate load.jsonl --request-rate 5,10 --out a")
    inflight("simulate load.jsonl --request-rate 5 --out b")
    assert figures(inflight, "compare a b --fail-if-worse", exit_code=1)["not_compared"] == ["10 a second"]
    assert "request_rate (5,10 and 5)" in inflight("compare a b").stdout
    assert inflight("compare b a --fail-if-worse").exit_code == 0


def test_a_policy_whose_capacity_fell_is_compared_beside_one_whose_capacity_is_the_same(inflight):
    line = f"simulate {FORTY},static-batch --find-capacity --requests 40 --target-ttft-ms 100"
    inflight(f"{line} --out a")
    inflight(f"{line} --out b")
    saved = json.loads(Path("b/summary.json").read_text())
    for run in saved["runs"]:
        if run["series"] == "fcfs" and "capacity_per_s" in run:
            run |= {"capacity_per_s": 1, "label": "fcfs, 1 a second", "load": "1 a second"}
    Path("b/summary.json").write_text(json.dumps(saved))
    compared = figures(inflight, "compare a b --fail-if-worse", exit_code=1)["comparisons"]
    assert [each["figures"]["capacity/s"]["is"] for each in compared] == ["worse", "within noise"]


def test_a_search_that_found_no_capacity_is_not_called_equal_to_one_that_did(inflight):
    for name, target in {"a": "--target-ttft-ms 100", "b": "--target-tpot-ms 11"}.items():
        inflight(f"simulate {FORTY} --find-capacity --requests 40 {target} --out {name}")
    compared = inflight("compare a b --fail-if-worse")
    assert compared.exit_code == 1 and "b cannot be compared with a" in compared.stdout


def test_one_folders_policies_are_compared_load_by_load(inflight):
    inflight(f"simulate {FORTY},static-batch --request-rate 10,80 --requests 20 --out a")
    assert [(each["base"], each["name"]) for each in figures(inflight, "compare a")["comparisons"]] == [
        (f"fcfs, {rate} a second", f"static-batch, {rate} a second") for rate in (10, 80)
    ]


def test_a_profile_replaces_a_records_step_time(inflight):
    inflight("simulate load.jsonl --step-time 1 --out a")
    assert figures(inflight, "simulate a/record.yaml --profile llama-3.2-1b-h100")["seconds"] < 1


def test_a_simulation_that_gets_sigterm_keeps_its_finished_runs_and_does_not_pass(inflight):
    ending = "import inflight, signal\nclass Ends(inflight.Policy):\n  def admits(self): signal.raise_signal(15)\n"
    Path("ends.py").write_text(ending)
    assert inflight("simulate load.jsonl --policy fcfs,ends.py:Ends --out a").exit_code == 130
    saved = json.loads(Path("a/summary.json").read_text())
    assert [run["label"] for run in saved["runs"]] == ["fcfs"] and not saved["passed"]


def test_a_prompt_that_fills_a_step_is_handed_over_without_chunking(inflight):
    line = "simulate load.jsonl --context-replicas 1 --chunking off --max-num-tokens 4"
    assert figures(inflight, line)["completed"] == 8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--request-rate 1e-320", "--request-rate must be"),
        ("--request-rate 1e308", "--request-rate must be"),
        ("--request-rate 5 --duration 1e308", "--duration must be"),
        ("--request-rate 5 --burstiness 1000", "--burstiness must be from 0 to 10"),
        ("--shared-prefix-tokens 1e11", "--shared-prefix-tokens must be"),
        ("--tenants 0.9,0.1", "not '0.9,0.1'."),
        ("--policy mlfq(quantum=True)", "quantum must be a number"),
        ("--policy mlfq:quantum=4", "as in mlfq(quantum=4)"),
        ("--step-time 0 --find-capacity --target-ttft-ms 1", "no capacity"),
    ],
)
def test_a_load_that_cannot_be_made_is_refused_by_name(inflight, flags, words):
    assert words in str(inflight(f"simulate {flags}").exception)


def test_a_verdict_names_the_few_that_lose_and_gives_fairness_under_one_load(inflight):
    policies = f"{FORTY},balanced,fair,static-batch"
    line = f"simulate {policies} --request-rate 20,80 --requests 40 --tenants 1,1 --target-ttft-ms 60"
    light, _, fairness, *_ = figures(inflight, line)["verdict"]
    assert light.startswith("20 a second: All but static-batch are within")
    assert fairness.count("80 a second") == 4
