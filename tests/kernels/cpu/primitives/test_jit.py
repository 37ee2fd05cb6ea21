"""The folder of compiled kernels, shared or out of order."""

import os
import resource
import subprocess
import sys

import pytest

SCRIPT = """
from inflight.kernels.cpu.primitives.jit import kernel

@kernel
def double(x):
    return 2 * x

print(flush=True)
input()
print(double(21), len(double.stats.cache_hits))
"""


def run_together(folder, count, **options):
    """Each process's result, and whether it found the code compiled."""
    if not (folder / "script.py").exists():  # an older Numba takes a new time stamp for new code
        (folder / "script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [
        subprocess.Popen([sys.executable, "-B", folder / "script.py"], env=environment, **pipes, **options)
        for _ in range(count)
    ]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    return sorted(child.communicate(timeout=120)[0].strip() for child in children)


def test_processes_that_start_together_compile_in_turn(tmp_path):
    assert run_together(tmp_path, 2) == ["42 0", "42 1"]


def test_damaged_files_are_compiled_again(tmp_path):
    run_together(tmp_path, 1)
    # The last is machine code that still unpickles.
    damages = [("*.nbi", lambda _: b""), ("*.nbc", lambda _: b""), ("*.nbc", lambda data: data.replace(b"ELF", b"elf"))]
    for pattern, damage in damages:
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(damage(path.read_bytes()))
        assert run_together(tmp_path, 1) == ["42 0"]
    assert run_together(tmp_path, 1) == ["42 1"]


def test_code_is_kept_nowhere_else_if_the_folder_cannot_be_made(tmp_path, capfd):
    (tmp_path / "cache").touch()
    assert run_together(tmp_path, 1) == ["42 0"]
    assert not list(tmp_path.rglob("*.nbi")) and "set NUMBA_CACHE_DIR" in capfd.readouterr().err


@pytest.mark.parametrize("room", [100, 2000], ids=["for the index", "for the code"])
def test_a_start_survives_a_lack_of_room(tmp_path, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    assert run_together(tmp_path, 1, preexec_fn=limit) == ["42 0"]


def test_no_request_compiles_or_loads_a_kernel(tiny_model):
    script = f"""
from numba.core.event import install_recorder
from inflight import LLM, SamplingParams

llm = LLM({tiny_model!r}, max_num_tokens=64, speculate="ngram")
kinds = [dict(temperature=0), dict(top_k=3, min_p=0.1, n=9), dict(prompt_logprobs=2, logprobs=1, presence_penalty=1)]
with install_recorder("numba:compiler_lock") as events:
    llm.generate([[5], [6, 7] * 90, [8] * 70], [SamplingParams(max_tokens=40, **kind) for kind in kinds])
assert llm.loop.stats().draft_tokens and not events.buffer
"""
    subprocess.run([sys.executable, "-c", script], check=True)
