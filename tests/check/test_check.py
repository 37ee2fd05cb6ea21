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
from triton.runtime.errors import OutOfResources

from inflight.check import correctness, engine_times, h100, host, kernel_times, options, parts, subject, tuning
from inflight.check.correctness import TOLERANCES
from inflight.check.subject import Ceilings, Subject
from inflight.check.supervisor import PARTS, PartResult, supervise
from inflight.cli import check as command
from inflight.cli.main import app
from inflight.engine.forward import graphs
from inflight.engine.runners import model as model_runner
from inflight.errors import InflightError
from inflight.kernels.gpu import tiles
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.gpu.device import Interpreter
from inflight.kernels.interface import KernelOptions
from inflight.kernels.reference import ReferenceKernels
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.kernels.synthetic import Span, SyntheticBatches
from inflight.models.config import read_config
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


def test_a_part_that_passes_its_share_names_itself_and_the_flag(script, monkeypatch):
    monkeypatch.setitem(PARTS, "hangs", 1e-6)
    hangs = next(supervise(["hangs", "fine"], ModelSettings(), Path(), 600, script))
    assert "The part hangs" in hangs.error and "--seconds" in hangs.error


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


def test_a_part_with_nothing_to_do_here_says_so(capsys):
    command._show(PartResult("tiles"))
    assert "tiles: skipped" in capsys.readouterr().out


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


def test_every_family_has_a_small_config_that_is_served():
    for name in correctness.family_names():
        assert len(read_config(correctness.small_config(name).to_dict()).layers) == 2, name


def test_a_family_that_is_wrong_is_found_against_transformers(tmp_path, monkeypatch):
    attend = ReferenceKernels.attend
    monkeypatch.setattr(ReferenceKernels, "attend", lambda k, qkv, a, plan: attend(k, qkv, replace(a, window=0), plan))
    monkeypatch.setattr(correctness, "family_names", lambda: ["mistral", "qwen3_moe", "bert"])
    monkeypatch.setattr(correctness, "CPU_REQUESTS", 2)
    rows = parts.run_part("families", ModelSettings(backend="reference"), tmp_path, tmp_path)
    assert [row["faults"] for row in rows] == ["wrong", "", ""]


def test_a_sampling_option_that_is_ignored_is_found(tmp_path, monkeypatch):
    sample = ReferenceKernels.sample
    monkeypatch.setattr(
        ReferenceKernels, "sample", lambda k, logits, draw: sample(k, logits, replace(draw, top_p=draw.top_p**0))
    )
    monkeypatch.setattr(options, "PROMPTS", 2)
    rows = list(parts.run_part("sampling", ModelSettings(backend="reference"), tmp_path, tmp_path))
    assert [row["option"] for row in rows if row["faults"]] == ["top_p"] and len(rows) == 8


@pytest.fixture
def rehearse(tiny_model, tmp_path, monkeypatch):
    """A rehearsal, in which no kernel runs and the figures mean nothing."""
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda other: 1.0)
    cuda = {"get_device_capability": (9, 0), "get_device_name": "H100", "Event": event, "synchronize": None}
    for name, result in cuda.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, result=result, **named: result)
    monkeypatch.setattr(Subject, "gpu", True)
    monkeypatch.setattr(Interpreter, "launch", lambda *arguments, **constants: None)
    monkeypatch.setattr(TritonKernels, "sample", host.FreeKernels.sample)
    monkeypatch.setattr(TritonKernels, "embed", lambda self, ids, table: table.weight[ids * 0])
    monkeypatch.setattr(Scheduler, "_fail_not_finite", lambda *_: [])
    monkeypatch.setattr(subject, "TIMED_SECONDS", 0)
    monkeypatch.setattr(graphs, "BUCKETS", (2048,))
    for cases in "GPU_CONTEXTS", "GPU_GENERATION":
        monkeypatch.setattr(kernel_times, cases, ((40, 300),))
    monkeypatch.setattr(h100, "THROUGHPUT", {(8, 4): h100.THROUGHPUT[128, 128], (2048, 128): ()})
    monkeypatch.setattr(h100, "STEPS", {(3, 40, 1): (1, None), (2, 40, 40): (1, 2), (1, 1 << 20, 1): ()})
    monkeypatch.setattr(engine_times, "WAVES", 2)
    for module in subject, model_runner:
        monkeypatch.setattr(module, "open_device", lambda kernels: host.NoGpu())
    for module in kernel_times, engine_times:
        monkeypatch.setattr(module, "measure_ceilings", lambda subject: Ceilings(3e12, 8e14))
    settings = ModelSettings(model=tiny_model, backend="triton")
    return lambda part: list(parts.run_part(part, settings, tmp_path / "profile.json", tmp_path))


@pytest.mark.parametrize(
    ("part", "count"),
    [("attention", 5), ("products", 12), ("latency", 4), ("steps", 4), ("sharing", 2), ("fp8", 1), ("sustained", 1)],
)
def test_the_timings_that_only_a_gpu_reaches_run_to_their_end(rehearse, tmp_path, part, count):
    rows = rehearse(part)
    assert len(rows) == count
    assert all(0 <= value < math.inf for row in rows for value in row.values() if isinstance(value, float))
    assert (tmp_path / "profile.json").exists() == (part == "latency")


def test_later_starts_use_the_fastest_tiles_that_were_right(rehearse, tmp_path, monkeypatch, caplog):
    wrong, too_large, fastest = tiles.CANDIDATES["context"][3:]
    gpu, shapes = Interpreter(90, 4, name="Some GPU"), []

    def error(checks, shape, layer):
        shapes.append(shape)
        if layer.window and too_large in checks.kernels.gpu.tiles:
            raise OutOfResources(2, 1, "shared memory")
        return 2 * (wrong in checks.kernels.gpu.tiles)

    def seconds(subject, model, spans):
        context, generation = model.kernels.gpu.tiles
        return {wrong: 1, too_large: 1, fastest: 2}.get(context, 100) - (generation.warps == 2)  # which is only noise

    def planned(gpu, **changes):
        kernels = TritonKernels(KernelOptions(device=torch.device("cpu"), dtype=torch.float16, **changes), gpu)
        batch = SyntheticBatches([Span(0, 20)], 16, kernels.options.device).step()
        return [launch.tile for launch in kernels.plan(batch, kernels.allocate(shapes[0], 3)).attention[0]]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "find_gpu", lambda device: gpu)
    monkeypatch.setattr(tuning, "attention_seconds", seconds)
    monkeypatch.setattr(ReferenceChecks, "attention", error)
    monkeypatch.setattr(Subject, "precisions", lambda self: {"as set": {"dtype": "float16"}})
    rows = rehearse("tiles")
    assert [row["tile"] for row in rows if row.get("faults")] == [str(tuple(wrong))]
    usual = planned(replace(gpu, name="Another GPU"))
    assert planned(gpu) == [usual[0], fastest] != usual
    assert fastest not in planned(gpu, batch_invariant=True) + planned(gpu, kv_cache_dtype="fp8")
    for damaged in "", '{"context": [1, 2, 3, 4], "generation": [16, 32, 2, 5]}':
        Path(rows[-1]["in"]).write_text(damaged)
        tiles._read_tiles.cache_clear()
        assert planned(gpu) == usual
    assert caplog.text.count("are not used") == 2
