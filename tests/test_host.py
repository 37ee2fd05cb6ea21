"""Limits, read from cgroup trees as Docker, systemd and Slurm lay them out."""

import math

import pytest

from inflight import host

MIB = 1 << 20
V2, V1 = "0::/slice/job\n", "5:memory:/slice/job\n3:cpu,cpuacct:/slice/job\n1:name=systemd:/other\n0::/other\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")

    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership", raising=False)
    return lay_out


def quota_v1(folder, microseconds):
    return {f"cpu/{folder}/cpu.cfs_quota_us": microseconds, f"cpu/{folder}/cpu.cfs_period_us": 100000}


def memory_v2(folder, limit, used, kind="max"):
    return {f"{folder}/memory.{kind}": limit if limit == "max" else limit * MIB, f"{folder}/memory.current": used * MIB}


def memory_v1(folder, limit, used):
    return {f"memory/{folder}/memory.limit_in_bytes": limit * MIB, f"memory/{folder}/memory.usage_in_bytes": used * MIB}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        (V2, {"slice/job/cpu.max": "max 100000", "slice/cpu.max": "50000 100000"}, 0.5),
        (V2, {"slice/job/cpu.max": "200000 100000", "slice/cpu.max": "300000 100000"}, 2),
        (V1, quota_v1(".", -1), math.inf),
        (V1, quota_v1(".", 400000), 4),
        (V1, quota_v1(".", -1) | quota_v1("slice", 300000) | quota_v1("slice/job", -1), 3),
    ],
)
def test_the_cpu_quota_is_the_least_of_the_groups_above(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert host.cpu_quota() == cores


@pytest.mark.parametrize(
    ("membership", "files", "left"),
    [
        ("0::/", memory_v2(".", 2048, 1998), 50),
        ("0::/", memory_v2(".", 100, 120), 0),
        (V2, memory_v2("slice/job", 300, 100), 200),
        (V2, memory_v2("slice/job", 300, 100, "high"), 200),
        (V2, memory_v2("slice/job", "max", 100) | memory_v2("slice", 1000, 930) | memory_v2("other", 1, 1), 70),
        (V1, memory_v1(".", 1 << 43, 5000) | memory_v1("slice", 1000, 930) | memory_v1("slice/job", 300, 100), 70),
        (V1, memory_v1(".", 2048, 1998), 50),  # Docker mounts the container's own group as the root
        (V1, memory_v1(".", 2048, 1000) | memory_v1("job", 300, 100), 200),
    ],
)
def test_available_memory_is_what_the_tightest_group_has_left(cgroups, membership, files, left):
    cgroups(membership, files)
    assert host.available_memory() == left * MIB


def test_cached_files_count_as_free_and_shared_memory_does_not(cgroups):
    stat = f"file {130 * MIB}\nshmem {100 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}"
    cgroups("0::/", memory_v2(".", 500, 500) | {"memory.stat": stat})
    assert host.available_memory() == 30 * MIB
    stat = f"inactive_file {MIB}\ntotal_active_file {15 * MIB}\ntotal_inactive_file {25 * MIB}"
    cgroups(V1, memory_v1(".", 500, 500) | {"memory/memory.stat": stat})
    assert host.available_memory() == 40 * MIB


def test_a_machine_without_cgroups_has_no_limits(cgroups):
    assert host.cpu_quota() == math.inf and host.available_memory() > 100 * MIB
