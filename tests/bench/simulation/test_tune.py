import itertools
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from inflight.bench.load.plan import plan_loads
from inflight.bench.load.settings import LoadSettings
from inflight.bench.reports.metrics import summarize
from inflight.bench.simulation.simulator import simulate
from inflight.cli.main import app
from inflight.engine.cost.model import AMPLE, Costs, Profile
from inflight.server.settings import ServerSettings
from inflight.settings import flag


def tune(folder, **settings):
    settings = {"out": folder / "tuned.yaml"} | settings
    flags = [str(part) for name, value in settings.items() for part in (flag(name), value)]
    return CliRunner().invoke(app, ["tune", *flags])


@pytest.mark.slow
def test_the_search_finds_what_a_whole_grid_finds(tmp_path):
    costs, limits = (
        Costs(step=0.01, token=0.001),
        replace(AMPLE, max_num_tokens=512, max_batch_size=8, kv_cache_tokens=8192),
    )
    (profile := Profile(name="toy", source="fitted", costs=costs, limits=limits)).save(tmp_path / "toy.json")
    load = {"request_rate": 6, "requests": 8, "input_tokens": "20-400", "output_tokens": "4"}
    start = {"policy": "static-batch", "target_ttft_ms": 700, "target_tpot_ms": 70}
    result = tune(tmp_path, profile=tmp_path / "toy.json", search_seconds=600, **load, **start)
    assert "The best is" in result.stdout, result.exception
    rows = plan_loads(LoadSettings(**load))[0].rows

    def goodput(settings):
        return summarize(simulate(rows, settings, profile).outcomes, 700, 70)["goodput_per_s"]

    tuned = ServerSettings.of({"config": tmp_path / "tuned.yaml"})
    grid = itertools.product(["balanced", "fcfs", "stall-free", "prefill-first"], [32, 64, 128, 512], [2, 8])
    best = max(goodput(replace(tuned, policy=p, max_num_tokens=t, max_batch_size=s)) for p, t, s in grid)
    assert goodput(tuned) >= 0.9 * best > goodput(ServerSettings(**start))
    assert (tuned.target_tpot_ms, tuned.profile) == (70, None)


def test_the_best_few_are_confirmed_on_a_real_engine(tiny_model, tmp_path):
    load = {"concurrency": 6, "requests": 12, "input_tokens": "20-90", "output_tokens": "8-16"}
    result = tune(tmp_path, model=tiny_model, backend="reference", search_seconds=1, confirm=2, report=tmp_path, **load)
    assert result.exit_code == 0, result.exception
    runs = json.loads((tmp_path / "summary.json").read_text())["runs"]
    assert runs[0]["label"] == "defaults" and len(runs) > 1
    assert all(run["completed"] == 12 and run["simulated_goodput_per_s"] > 0 for run in runs)
    tuned, names = (
        ServerSettings.of({"config": tmp_path / "tuned.yaml"}),
        ("policy", "max_num_tokens", "max_batch_size", "chunking"),
    )
    (chosen,) = (run for run in runs if all(run[name] == getattr(tuned, name) for name in names))
    assert 1.03 * chosen["goodput_per_s"] >= max(run["goodput_per_s"] for run in runs)
    assert (tuned.model, tuned.backend) == (tiny_model, "reference")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"concurrency": "1,2"}, "Tune for one load"),
        ({"out": "{}/no/file.yaml"}, "Cannot write"),
        ({"step_time": "1", "duration": "5"}, "--requests in place of --duration"),
        ({"step_time": "1", "max_seq_len": "64"}, "No request succeeded"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(tmp_path, settings, message):
    settings = {name: value.format(tmp_path) for name, value in settings.items()}
    assert message in str(tune(tmp_path, **settings).exception)
