"""The files in version_1/ were written by release 0.1.0 (7f71ed0), and must never be written again.

`serve --step-log` wrote the log, `profile` fitted the profile to it, `tune` wrote the config, and SIMULATE the results.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from inflight.engine.cost.model import load_profile
from inflight.server.settings import ServerSettings

SIMULATE = "simulate steps.jsonl --profile profile.json --config config.yaml"
CONFIG = {"policy": "prefill-first", "max_num_tokens": 128, "max_batch_size": 4, "kv_cache_tokens": 512}
NO_EXPERTS = {"experts": 0, "chosen_experts": 0}
LENGTHS = {"completed": 6, "mean_input_tokens": 211 / 6, "mean_output_tokens": 26 / 6}


@pytest.fixture(autouse=True)
def files(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)


def read(path):
    return (json.loads if path.endswith(".json") else yaml.safe_load)(Path(path).read_text())


def keys(value):
    """The path to every key, at any depth."""
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    return {(key, *rest) for key, child in children for rest in {(), *keys(child)}}


def test_every_value_of_the_config_and_the_profile_is_read(inflight):
    config, profile = read("config.yaml"), read("profile.json")
    del config["version"], profile["version"]
    assert config.items() <= vars(ServerSettings.of({"config": "config.yaml"})).items()
    assert asdict(load_profile("profile.json")) == profile | {
        "limits": profile["limits"] | {"windows": (0,), "state_tokens": 0, "adapter_slots": 0},
        "costs": NO_EXPERTS | profile["costs"],
        "token_bytes": 0,
    }


def test_results_are_still_written_with_every_key_and_column(inflight):
    assert inflight(f"{SIMULATE} --out results").exit_code == 0
    for name in "summary.json", "record.yaml":
        assert keys(read(f"results/earlier.1/{name}")) <= keys(read(f"results/{name}"))
    old, new = (Path(folder, "requests.csv").read_text().split()[0] for folder in ("results/earlier.1", "results"))
    assert new.startswith(old)
    (result,) = read("results/record.yaml")["results"]
    assert LENGTHS.items() <= result.items() and CONFIG.items() <= result["engine"].items()


def test_compare_reads_the_results_beside_new_ones(inflight):
    inflight(f"{SIMULATE} --out new")
    (compared,) = json.loads(inflight("compare results new --json").stdout)["comparisons"]
    assert compared["figures"]["TTFT p50 ms"]["base"] == read("results/summary.json")["ttft_ms"]["p50"]
    assert compared["figures"]["goodput/s"]["ratio"] == pytest.approx(1, abs=0.1)
    assert "cannot be replayed" in str(inflight("simulate results/record.yaml").exception)


def test_bench_replays_the_log_on_the_profile_under_the_config(inflight, tiny_model):
    result = inflight(f"bench steps.jsonl --model {tiny_model} --profile profile.json --config config.yaml --out new")
    assert result.exit_code == 0, result.exception
    (result,) = read("new/record.yaml")["results"]
    assert LENGTHS.items() <= result.items() and CONFIG.items() <= result["engine"].items()


def test_tune_starts_from_the_config_and_keeps_its_other_settings(inflight):
    output = inflight("tune steps.jsonl --profile profile.json --config config.yaml --search-seconds 0.1").stdout
    assert ["completed", "6"] in [line.split()[:2] for line in output.splitlines()]
    assert read("tuned.yaml").keys() == read("config.yaml").keys()


def test_the_log_fits_to_the_same_profile(inflight):
    assert "Fitted to 17 steps" in inflight("profile steps.jsonl --config config.yaml --out new.json").stdout
    assert read("new.json")["costs"] == pytest.approx(NO_EXPERTS | read("profile.json")["costs"])
    assert read("new.json")["limits"]["max_num_tokens"] == CONFIG["max_num_tokens"]


def test_explain_reads_the_logs_steps_waits_tags_and_changes(inflight):
    output = inflight("explain steps.jsonl").stdout
    assert "Steps 1 to 17" in output and "tbbbbbb#=====" in output and "policy fair at" in output
    assert "Request 5 (2 tokens in, 3 out)" in inflight("explain steps.jsonl --request mine").stdout
