"""What this process may use of its machine, a container's limits included."""

import contextlib
import math
import os
import resource
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# Lines of memory.stat, in cgroup v2 and then v1. They count as used, but the kernel gives them back on demand.
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable"), ("total_active_file", "total_inactive_file")


def available_memory() -> int:
    """Bytes that can still be allocated."""
    left: list[int] = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        # Past memory.high the kernel stalls the process until it gives memory back.
        for limit in _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            reclaimable = max(sum(int(stat.get(name, 0)) for name in names) for names in RECLAIMABLE)
            left.append(limit - max(used - reclaimable, 0))
    return max(min(left), 0)


def cpu_quota() -> float:
    """How many cores' worth of time a container grants; infinite without a limit."""
    limits = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return min((each[0] / each[1] for each in limits if len(each) == 2), default=math.inf)


def cache_folder() -> Path:
    """Where compiled code and tuned tiles are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inflight")


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it. A limit in any of them binds."""
    lines = [line.split(":", 2) for line in _read(MEMBERSHIP).splitlines()]
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    # v1 has a tree for each controller. v2 has one for all, which its line leaves unnamed.
    root, path = (CGROUP / controller, paths[controller]) if controller in paths else (CGROUP, paths.get("", "/"))
    parts = Path(path).parts[1:]
    # A container may be told its path on the host, while it sees only the tree from its own group down.
    while parts and not root.joinpath(*parts).is_dir():
        parts = parts[1:]
    return [root.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. "No limit" is `max` in cgroup v2 and -1 in v1: neither counts."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdigit()]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
