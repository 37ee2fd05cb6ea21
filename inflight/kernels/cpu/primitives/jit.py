"""How the kernels are compiled, and for which processor."""

import fcntl
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core.codegen import get_host_cpu_features

from inflight.host import cache_folder

_enabled = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = frozenset(feature[1:] for feature in _enabled.split(",") if feature.startswith("+"))
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4  # 32-bit values in a register
REGISTERS = 32 if FEATURES & {"avx512bw", "neon"} else 16
CACHE_LINE = 64
BYTE_PRODUCTS = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES  # four byte products a lane at once
ZEN = (numba.config.CPU_NAME or get_host_cpu_name()).startswith("znver")
# From Zen 4 on, half of the vector units can only add. Trading one product in two for two sums puts them to work.
CROSSED = "avx512vnni" in FEATURES and ZEN

# Numba notices edits to a kernel's own file only, so the cache is keyed on all of kernels/cpu/.
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_CACHE_HOME = Path(numba.config.CACHE_DIR, "inflight") if numba.config.CACHE_DIR else cache_folder()
CACHE = _CACHE_HOME / hashlib.sha256(_SOURCE).hexdigest()[:16]

# A function that only kernels call. No fast-math anywhere: the order of every sum is the one written.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


def kernel(function: Callable[..., Any], callback: bool = False) -> Any:
    """A function that Python calls: its machine code is kept on disk."""
    users_choice, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(CACHE)
    try:
        compiled = numba.njit(
            function, nogil=True, cache=_can_keep(), error_model="numpy", no_cfunc_wrapper=not callback
        )
    finally:
        numba.config.CACHE_DIR = users_choice
    compiled.compile = partial(_compile_in_turn, compiled.compile, compiled.stats.cache_path, function.__name__)
    return compiled


@cache
def address_of(function: Callable[[int, int], None]) -> int:
    """Compile a function apart from the kernel that will give it to `share_out`, and return where its code is."""
    compiled = kernel(function, callback=True).get_compile_result(numba.void(numba.intp, numba.intp))
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


@cache
def _can_keep() -> bool:
    """If not, Numba would fail, or fall back on a folder whose code outlives an upgrade."""
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
        (CACHE / "lock").write_bytes(b"")
    except OSError as error:
        logging.getLogger(__name__).warning("Every start will compile the kernels (%s): set NUMBA_CACHE_DIR.", error)
        return False
    return True


def _compile_in_turn(compile: Callable[[Any], Any], folder: str | None, name: str, signature: Any) -> Any:
    """Processes that save at once can file one's code under another's types or processor."""
    if folder is None:
        return compile(signature)
    try:
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with _only_sound_files(Path(folder), name):
                return compile(signature)
    except OSError:
        return compile(signature)  # if only saving it failed, the code is in memory by now


@contextmanager
def _only_sound_files(folder: Path, name: str) -> Iterator[None]:
    """Numba runs whatever its files hold, even after a power cut. So a kernel's go if they are not as it left them."""
    pattern, record = f"*.{name}-*.nb[ic]", folder / f"{name}.sha256"

    def digest() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob(pattern)))).digest()

    recorded = record.read_bytes() if record.exists() else None
    if digest() != recorded:
        for path in folder.glob(pattern):
            path.unlink()
    yield
    if (saved := digest()) != recorded:
        record.write_bytes(saved)


@inlined
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
