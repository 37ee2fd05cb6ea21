"""The kernels for processors other than this one. Numba fixes its target on import, so each gets a process."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from inflight.kernels.cpu.primitives.jit import FEATURES

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are chosen from an x86 host")
SSE = "+64bit,+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2"
AVX2 = SSE + ",+avx,+avx2,+fma"


@pytest.mark.parametrize(
    ("name", "features", "modes"),
    [
        pytest.param("nehalem", SSE, "default or sampling", marks=pytest.mark.slow),
        ("haswell", AVX2, "default or int8 or int4"),
    ],
    ids=["without AVX2", "AVX2"],
)
def test_an_older_processors_kernels_pass_their_tests(name, features, modes):
    if not set(features.replace("+", "").split(",")) <= FEATURES:
        pytest.skip(f"this processor cannot run code for {name}")
    target = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "test_kernels.py", "-k", modes]
    result = subprocess.run(command, env=target, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "cascadelake", AVX2 + ",+avx512f,+avx512bw,+avx512vnni", "vpdpwssd"),
        ("aarch64-linux-gnu", "neoverse-n1", "+neon", "smull"),
    ],
    ids=["AVX-512", "Arm"],
)
@pytest.mark.slow
def test_the_kernels_compile_to_vector_code(triple, name, features, instruction, tmp_path):
    command = [sys.executable, HERE / "cross_compile.py", triple, name, features]
    result = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(instruction) > 100
