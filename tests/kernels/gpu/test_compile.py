"""The kernels compile to sound code for real GPUs, on the installed Triton and on the oldest that is allowed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest

OLDEST = Path(sys.prefix) / "triton-3.6"  # `make test` installs it
# Each pair takes a minute. Hopper has tiles of its own, timed on 3.6; of the rest, sm_89 has the least shared memory.
GPUS = {"oldest": "sm_90", "newest": "sm_89"}
EXPERTS = {"route", "grouped", "combine"}
RECURRENT = {"convolution", "solve", "recurrence"}
ADAPTERS = {"shrink", "expand"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    assert (OLDEST / "triton").is_dir(), "Run `make test` once."
    folder = tmp_path_factory.mktemp("compiled")

    def compile_with(release, environment):
        out = folder / f"{release}.json"
        command = [sys.executable, "-m", "inflight", "check", "--compile", GPUS[release], "--seconds", "3000"]
        subprocess.run([*command, "--out", out], env=os.environ | environment, capture_output=True)
        return release, {part["name"]: part for part in json.loads(out.read_text())["parts"]}

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(compile_with, ["newest", "oldest"], [{}, {"PYTHONPATH": str(OLDEST)}]))


@pytest.mark.parametrize(("release", "gpu"), GPUS.items())
def test_every_kernel_compiles_and_fits(reports, release, gpu):
    part = reports[release][gpu]
    assert part["error"] is None
    assert [row for row in part["rows"] if row["faults"]] == []
    kernels = {row["kernel"].split()[0] for row in part["rows"]}
    assert ("few_tokens" in kernels) == (gpu == "sm_90")
    assert (
        kernels - {"few_tokens"}
        == {"norm", "write_kv", "attention", "merge", "activation", "matmul", "coded", "sample"}
        | EXPERTS
        | RECURRENT
        | ADAPTERS
    )
    context = next(row for row in part["rows"] if row["kernel"].startswith("attention 128"))
    assert context["matrix_instruction"] == ("wgmma" if gpu == "sm_90" else "mma")
    (used,) = {row["triton"] for row in part["rows"]}
    assert used.startswith("3.6.") if release == "oldest" else used == version("triton").partition("+")[0]


@pytest.mark.parametrize(
    ("variant", "kernel", "registers", "shared_bytes", "instruction"),
    [
        ("8B", "attention 128x64", 128, 98560, "wgmma"),
        ("8B, fp8", "attention 64x64", 162, 49408, "wgmma"),
        ("8B, fp8", "attention 16x32", 178, 20736, "mma"),
        ("8B", "few_tokens 64x128, 16 tokens", 40, 102400, "wgmma"),
        ("8B", "few_tokens 64x256, 32 tokens", 70, 196608, "wgmma"),
        ("8B, fp8", "few_tokens 64x256, 32 tokens", 46, 122880, "wgmma"),
        ("8B, fp8", "few_tokens 64x512, 16 tokens", 125, 163840, "wgmma"),
    ],
)
def test_a_kernel_uses_about_what_it_did_when_timed(reports, variant, kernel, registers, shared_bytes, instruction):
    """The figures are of the prototypes timed on an H100. Up to 128 registers, shared memory limits a product."""
    row = next(
        row for row in reports["oldest"]["sm_90"]["rows"] if (row["variant"], row["kernel"]) == (variant, kernel)
    )
    assert row["registers"] <= max(1.15 * registers, 128) and row["matrix_instruction"] == instruction
    assert row["shared_bytes"] == pytest.approx(shared_bytes, rel=0.02)
