"""The kernels compile to sound code for real GPUs, on the installed Triton and on the oldest that is allowed."""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest

OLDEST = Path(sys.prefix) / "triton-3.6"  # `make test` installs it
# Each takes a minute. Hopper has tiles of its own, which were timed on Triton 3.6.
TARGETS = [
    pytest.param(release, gpu, marks=[pytest.mark.slow] * ((release, gpu) != ("oldest", "sm_90")))
    for release in ("oldest", "newest")
    for gpu in ("sm_80", "sm_89", "sm_90")
]
EXPERTS = {"route", "grouped", "combine"}
RECURRENT = {"convolution", "solve", "recurrence"}
ADAPTERS = {"shrink", "expand"}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    assert (OLDEST / "triton").is_dir(), "Run `make test` once."

    @cache
    def compiled(release, gpu):
        out = tmp_path_factory.mktemp("compiled") / "check.json"
        command = [sys.executable, "-m", "inflight", "check", "--compile", gpu, "--seconds", "3000", "--out", out]
        environment = {"PYTHONPATH": str(OLDEST)} if release == "oldest" else {}
        subprocess.run(command, env=os.environ | environment, capture_output=True)
        (part,) = json.loads(out.read_text())["parts"]
        return part

    return compiled


@pytest.mark.parametrize(("release", "gpu"), TARGETS)
def test_every_kernel_compiles_and_fits(report, release, gpu):
    part = report(release, gpu)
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
def test_a_kernel_uses_about_what_it_did_when_timed(report, variant, kernel, registers, shared_bytes, instruction):
    """The figures are of the prototypes timed on an H100. Up to 128 registers, shared memory limits a product."""
    row = next(row for row in report("oldest", "sm_90")["rows"] if (row["variant"], row["kernel"]) == (variant, kernel))
    assert row["registers"] <= max(1.15 * registers, 128) and row["matrix_instruction"] == instruction
    assert row["shared_bytes"] == pytest.approx(shared_bytes, rel=0.02)
