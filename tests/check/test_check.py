import importlib
import inspect
import json
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from inflight.check import engine_times, host, kernel_times, parts, subject
from inflight.check.correctness import TOLERANCES
from inflight.check.subject import Ceilings, Subject
from inflight.check.supervisor import PartResult, supervise
from inflight.cli import check as command
from inflight.cli.main import app
from inflight.engine.forward import graphs
from inflight.engine.runners import model as model_runner
from inflight.errors import InflightError
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.gpu.device import Interpreter
from inflight.kernels.reference import ReferenceKernels
from inflight.kernels.synthetic import Span
from inflight.models.settings import ModelSettings
from inflight.scheduler.scheduler import Scheduler
from tests.support import save_tiny_model


def scripted(name, *arguments):
    yield {"process": os.getpid(), "faults": "wrong" * (name == "wrong")}
    if name == "raises":
        raise ValueError("an illegal address")
    if name == "dies":
        os._exit(1)
    if name == "hangs":
        time.sleep(600)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """`scripted`, from a module that a new process imports without torch."""
    (tmp_path / "check_script.py").write_text("import os, time\n" + inspect.getsource(scripted))
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("check_script").scripted


def test_a_part_that_fails_keeps_its_rows_and_the_rest_run_in_a_new_process(script):
    names = ["wrong", "raises", "dies", "fine"]
    wrong, raises, dies, fine = outcomes = list(supervise(names, ModelSettings(), Path(), 600, script))
    assert [each.failed for each in outcomes] == [True, True, True, False]
    assert "an illegal address" in raises.error and dies.error == "Its process died."
    processes = [each.rows[0]["process"] for each in (wrong, raises, dies, fine)]
    assert processes[0] == processes[1] and len(set(processes)) == 3


def test_a_part_that_hangs_ends_with_the_time(script):
    hangs, fine = supervise(["hangs", "fine"], ModelSettings(), Path(), 1, script)
    assert hangs.out_of_time and fine.out_of_time and not fine.rows


def check(*flags):
    app(["check", *map(str, flags)], standalone_mode=False)


def test_the_command_checks_the_cpu_and_writes_what_it_found(tiny_model, tmp_path, capsys):
    check(tiny_model, "--only", "device,twins,model", "--out", tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    device, twins, model = written["parts"]
    assert written["version"] == 1 and device["rows"][0]["kernels"] == "CpuKernels"
    assert {row["kernel"] for row in twins["rows"]} == {"norm", "activation", "linear", "mlp", "sample", "attention"}
    assert 0 < model["rows"][0]["worst mean logprob error"] < TOLERANCES[torch.bfloat16]
    assert "model: done" in capsys.readouterr().out


def test_a_fault_fails_the_command(monkeypatch, tmp_path):
    outcome = PartResult("twins", [{"error": math.inf, "faults": "wrong"}])
    monkeypatch.setattr(command, "supervise", lambda *arguments: [outcome])
    with pytest.raises(InflightError, match="failed: twins"):
        check("--out", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["parts"][0]["rows"][0]["error"] == "Infinity"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["--compile", "sm_75"], "takes sm_80"), (["--only", "twin"], "not 'twin'"), (["--out", "no/such/x"], "Cannot")],
)
def test_bad_flags_are_refused_before_any_work(flags, advice):
    with pytest.raises(InflightError, match=advice):
        check(*flags)


def test_a_model_that_cannot_be_checked_is_refused_by_the_first_part(tmp_path):
    settings = ModelSettings(model=str(tmp_path))
    with pytest.raises(InflightError, match=r"config\.json"):
        list(parts.run_part("device", settings, tmp_path, tmp_path))
    save_tiny_model(tmp_path, "bert", auto_class="AutoModel")
    with pytest.raises(InflightError, match="is an encoder"):
        list(parts.run_part("device", settings, tmp_path, tmp_path))


def test_a_wrong_engine_is_found_against_transformers(tiny_model, tmp_path, monkeypatch):
    attend = ReferenceKernels.attend
    monkeypatch.setattr(
        ReferenceKernels, "attend", lambda k, qkv, a, plan: attend(k, qkv, replace(a, window=250), plan)
    )
    settings = ModelSettings(model=tiny_model, backend="reference", dtype="bfloat16")
    assert [row["faults"] for row in parts.run_part("model", settings, tmp_path, tmp_path)] == ["wrong"]


@pytest.mark.parametrize(
    ("part", "count"),
    [
        ("attention", 5),
        ("products", 12),
        ("tiles", 32),
        ("latency", 4),
        ("sharing", 2),
        ("fp8", 1),
    ],
)
def test_the_timings_that_only_a_gpu_reaches_run_to_their_end(tiny_model, tmp_path, monkeypatch, part, count):
    """A rehearsal, in which no kernel runs and the figures mean nothing."""
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda other: 1.0)
    cuda = {"get_device_capability": (9, 0), "get_device_name": "H100", "Event": event, "synchronize": None}
    for name, result in cuda.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, result=result, **options: result)
    monkeypatch.setattr(Subject, "gpu", True)
    monkeypatch.setattr(Interpreter, "launch", lambda *arguments, **constants: None)
    monkeypatch.setattr(TritonKernels, "sample", host.FreeKernels.sample)
    monkeypatch.setattr(TritonKernels, "embed", lambda self, ids, table: table.weight[ids * 0])
    monkeypatch.setattr(Scheduler, "_fail_not_finite", lambda *_: [])
    monkeypatch.setattr(subject, "TIMED_SECONDS", 0)
    monkeypatch.setattr(graphs, "BUCKETS", (2048,))
    for cases in "GPU_CONTEXTS", "GPU_GENERATION":
        monkeypatch.setattr(kernel_times, cases, ((40, 300),))
    monkeypatch.setattr(kernel_times, "TILE_CASES", [[Span(20, 2)]] * 3)
    monkeypatch.setattr(engine_times, "H100", {(8, 4): ((1, 2), (3, 4)), (2048, 128): ()})
    for module in subject, model_runner:
        monkeypatch.setattr(module, "open_device", lambda kernels: host.NoGpu())
    for module in kernel_times, engine_times:
        monkeypatch.setattr(module, "measure_ceilings", lambda subject: Ceilings(3e12, 8e14))
    profile = tmp_path / "profile.json"
    rows = list(parts.run_part(part, ModelSettings(model=tiny_model, backend="triton"), profile, tmp_path))
    assert len(rows) == count
    assert all(0 <= value < math.inf for row in rows for value in row.values() if isinstance(value, float))
    assert profile.exists() == (part == "latency")
