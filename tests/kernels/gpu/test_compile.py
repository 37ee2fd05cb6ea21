"""The kernels compile to sound code for each GPU, on the newest Triton and on the oldest that is allowed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

OLDEST = Path(sys.prefix) / "triton-3.6"  # `make test` installs it
GPUS = ["sm_80", "sm_89", "sm_90"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    assert (OLDEST / "triton").is_dir(), "Run `make test` once."
    folder = tmp_path_factory.mktemp("compiled")

    def compile_with(release, environment):
        out = folder / f"{release}.json"
        command = [sys.executable, "-m", "inflight", "check", "--compile", ",".join(GPUS), "--seconds", "3000"]
        subprocess.run([*command, "--out", out], env=os.environ | environment, capture_output=True)
        return release, {part["name"]: part for part in json.loads(out.read_text())["parts"]}

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(compile_with, ["newest", "oldest"], [{}, {"PYTHONPATH": str(OLDEST)}]))


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("release", ["newest", "oldest"])
def test_every_kernel_compiles_fits_and_spills_nothing(reports, release, gpu):
    part = reports[release][gpu]
    assert part["error"] is None
    assert [row for row in part["rows"] if row["faults"]] == []
    kernels = {row["kernel"].split()[0] for row in part["rows"]}
    assert kernels == {"norm", "write_kv", "attention", "merge", "activation", "matmul", "sample"}
    context = next(row for row in part["rows"] if row["kernel"].startswith("attention 128"))
    assert context["matrix_instruction"] == ("wgmma" if gpu == "sm_90" else "mma")
    assert all(row["triton"].startswith("3.6.") == (release == "oldest") for row in part["rows"])
