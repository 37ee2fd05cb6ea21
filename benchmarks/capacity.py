"""`balanced` beside `guaranteed-no-evict`, in simulation on the fitted profile of Llama 3.1 8B on an H100.

    python benchmarks/capacity.py capacity [SEED...]
    python benchmarks/capacity.py throughput [TRACE...]

The variable PROFILE names another profile.
"""

import os
import random
import sys
from dataclasses import replace
from pathlib import Path

from inflight.bench.reports.metrics import summarize
from inflight.bench.simulation.simulator import simulate
from inflight.bench.workloads.files import read_workload
from inflight.bench.workloads.rows import WorkloadRow
from inflight.engine.cost.model import load_profile
from inflight.scheduler.settings import SchedulingSettings

PROFILE = load_profile(os.environ.get("PROFILE", "llama-3.1-8b-h100"))
POLICIES = ("guaranteed-no-evict", "balanced")
UNIFORM = ((128, 128, 6000), (128, 2048, 1000), (1000, 1000, 1000), (2048, 128, 1000), (2048, 2048, 500))


def mixed_load(rate: float, seed: int, seconds: float = 600) -> list[WorkloadRow]:
    rng, rows, now = random.Random(seed), [], 0.0
    while (now := now + rng.expovariate(rate)) < seconds:
        prompt = rng.randint(8000, 32000) if rng.random() < 0.05 else rng.randint(50, 500)
        output = rng.randint(50, 500)
        rows.append(
            WorkloadRow(id=str(len(rows)), arrival=now, prompt_tokens=prompt, output_tokens=output, max_tokens=4096)
        )
    return rows


def trial(policy: str, rate: float, seed: int) -> tuple[float, float]:
    """The share of requests within the targets, which the policy is not told, and the longest TTFT in seconds."""
    settings = SchedulingSettings(policy=policy, max_num_tokens=8192, prefix_cache=False)  # no prompts are alike
    summary = summarize(simulate(mixed_load(rate, seed), settings, PROFILE).outcomes, 500, 50)
    return summary["within_targets"], summary["ttft_ms"]["max"] / 1000


def capacity(policy: str, seed: int) -> tuple[float, float]:
    """By bisection to a quarter of a request a second, with the longest TTFT at that rate."""
    low, high, longest = 0.0, 32.0, 0.0
    while high - low > 0.25:
        rate = (low + high) / 2
        share, wait = trial(policy, rate, seed)
        low, high, longest = (rate, high, wait) if share >= 0.9 else (low, rate, longest)
    return low, longest


def compare(name: str, rows: list[WorkloadRow]) -> None:
    runs = [simulate(rows, SchedulingSettings(policy=policy), PROFILE) for policy in POLICIES]
    base, ours = (summarize(run.outcomes)["output_tokens_per_s"] for run in runs)
    print(f"{name}: {base:,.0f} and {ours:,.0f} tokens/s, ratio {ours / base:.3f}, {runs[1].stats.pauses} pauses")


if __name__ == "__main__":
    what, *arguments = sys.argv[1:]
    if what == "capacity":
        for seed in map(int, arguments or range(5)):
            (base, _), (ours, longest) = (capacity(policy, seed) for policy in POLICIES)
            print(f"seed {seed}: {base} and {ours} requests/s, ratio {ours / base:.2f}, longest TTFT {longest:.1f} s")
    elif arguments:
        for path in map(Path, arguments):
            rows = read_workload(path)
            compare(path.name, rows)
            compare(f"{path.name} at once", [replace(row, arrival=0.0) for row in rows])
    else:
        for prompt, output, count in UNIFORM:
            rows = [WorkloadRow(id=str(index), prompt_tokens=prompt, output_tokens=output) for index in range(count)]
            compare(f"{count} of {prompt}/{output}", rows)
