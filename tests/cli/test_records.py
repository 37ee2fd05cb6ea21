"""No record is lost: not to a later run, and not to a failure after its own."""

import errno
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from inflight.bench.load import generator
from inflight.bench.reports import report, terminal
from inflight.cli import check
from inflight.errors import InflightError

TUNE = "tune load.jsonl --step-time 1 --search-seconds 0.1"
PROFILE = "profile --card h100 --model llama-3.2-1b --random-weights"


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def completed(folder):
    return json.loads(Path(folder, "summary.json").read_text())["completed"]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "_page", lambda *arguments: "page")


@pytest.mark.parametrize("line", ["simulate load.jsonl --step-log", f"{TUNE} --out", f"{PROFILE} --out", "check --out"])
def test_earlier_files_are_kept_under_rising_numbers(inflight, monkeypatch, line):
    monkeypatch.setattr(check, "supervise", lambda *arguments: [])
    Path("it.txt").write_text("first")
    assert inflight(f"{line} it.txt").exit_code == 0
    second = Path("it.txt").read_text()
    Path("it.1.txt").rename("it.9.txt")
    assert inflight(f"{line} it.txt").exit_code == 0
    assert [Path(name).read_text() for name in ("it.9.txt", "it.10.txt")] == ["first", second]
    assert Path("it.txt").read_text().count("version") == 1


def test_an_earlier_report_is_kept_whole(inflight):
    for workload in "load", "capped":
        inflight(f"simulate {workload}.jsonl --out results")
    assert (completed("results/earlier.1"), completed("results")) == (8, 1)
    assert len(list(Path("results/earlier.1").iterdir())) == 4


def test_a_linked_step_log_stays_a_link(inflight):
    Path("target").write_text("first")
    Path("link").symlink_to("target")
    inflight("simulate load.jsonl --step-log link")
    assert (
        Path("target.1").read_text() == "first" and Path("link").is_symlink() and "step" in Path("target").read_text()
    )


def test_a_step_log_that_cannot_be_renamed_is_appended_to(inflight, monkeypatch, caplog):
    Path("log").write_text("first\n")
    monkeypatch.setattr(Path, "rename", raising(OSError(errno.EBUSY, "Busy")))
    assert inflight("simulate load.jsonl --step-log log").exit_code == 0
    assert Path("log").read_text().startswith('first\n{"format"') and "appended" in caplog.text


def test_a_step_log_on_standard_output_leaves_its_file_in_place(inflight):
    Path("output").write_text("first\n")
    with Path("output").open("a") as output:
        assert inflight(f"simulate load.jsonl --step-log /dev/fd/{output.fileno()}").exit_code == 0
    assert Path("output").read_text().startswith('first\n{"format"')


def test_a_checkout_that_is_not_installed_writes_its_results(inflight):
    uninstalled = """
import importlib.metadata as metadata
def version(name, real=metadata.version):
    return real("not-installed" if name == "inflight" else name)
metadata.version = version
from inflight.cli.main import main
main()
"""
    command = [sys.executable, "-c", uninstalled, "simulate", "load.jsonl", "--out", "."]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])})
    assert "not installed" in yaml.safe_load(Path("record.yaml").read_text())["inflight"]


@pytest.mark.parametrize(
    ("line", "name"), [("simulate load.jsonl --out it", "*/it/summary.json"), (f"{TUNE} --out it.yaml", "*/it.yaml")]
)
def test_results_that_meet_a_full_disk_go_to_a_temporary_folder(inflight, monkeypatch, tmp_path, line, name):
    def write_text(path, *arguments, real=Path.write_text, **options):
        if not path.is_absolute():
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Path, "write_text", write_text)
    error = str(inflight(line).exception)
    (rescued,) = tmp_path.glob(name)
    assert "No space left" in error and rescued.relative_to(tmp_path).parts[0] in error and rescued.read_text()


def test_a_failure_in_describing_a_run_leaves_its_measurements(inflight, monkeypatch):
    for module in report, terminal:
        monkeypatch.setattr(module, "diagnose", raising(ZeroDivisionError()))
    assert inflight("simulate load.jsonl --out .").exit_code == 1
    assert len(Path("requests.csv").read_text().splitlines()) == 1 + 8


def test_a_sweep_that_fails_keeps_its_earlier_runs(inflight, monkeypatch, tiny_model):
    async def measure(*arguments, real=generator.measure):
        if arguments[1].concurrency == 2:
            raise InflightError("The engine died.")
        await real(*arguments)

    monkeypatch.setattr(generator, "measure", measure)
    result = inflight(f"bench load.jsonl --model {tiny_model} --step-time 0 --concurrency 1,2 --out .")
    assert "The engine died" in str(result.exception) and completed(".") == 8


def test_a_profile_with_nowhere_to_go_is_refused_before_its_calibration(inflight):
    assert "Cannot write" in str(inflight("profile --calibrate --model ./none --out no/such/file").exception)
