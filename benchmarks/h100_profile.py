"""Fits a built-in profile's costs to what release 0.1.0 measured on an H100, and shows the errors.

python benchmarks/h100_profile.py [fp8]
"""

import sys
from dataclasses import asdict, replace

import numpy as np

from inflight.bench.simulation.simulator import simulate
from inflight.bench.workloads.rows import WorkloadRow
from inflight.check.h100 import MS_A_TOKEN, STEPS, THROUGHPUT
from inflight.engine.cost.fit import non_negative
from inflight.engine.cost.model import MEASURED, MEASURED_FP8, Costs
from inflight.scheduler.policies.balanced import Balanced
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.step_time import Work

FP8 = sys.argv[1:] == ["fp8"]
PROFILE = MEASURED_FP8 if FP8 else MEASURED
SHARING_MS = 64 / 8042 * 1e3  # a step of 64 requests on a prefix of 4,096
# No case here has a long prompt, so this is from that card's calibration, whose prompts had 16,384 tokens.
# On an FP8 cache, a context's attention took 22.1 ms in place of 16.6.
CONTEXT_PAIR = 1.68e-9 * (22.1 / 16.6 if FP8 else 1)


def wave(inputs: int, outputs: int) -> list[Work]:
    """The steps of `inflight check --only throughput`."""
    steps = []

    class Watched(Balanced):
        def observe(self, step):
            steps.append(step.work)
            super().observe(step)

    count = PROFILE.limits.blocks // -(-(inputs + outputs) // 16)
    rows = [WorkloadRow(id=str(index), prompt_tokens=inputs, output_tokens=outputs) for index in range(count)]
    simulate(rows, SchedulingSettings(policy=Watched(), max_batch_size=2048), PROFILE)
    return steps


def cases() -> dict[str, tuple[np.ndarray, float]]:
    """The steps of each, as a row for each field of `Work`, and its seconds."""
    found = {
        "one request": ([Work(1, 144)], MS_A_TOKEN[0].released / 1e3),
        "64 on a prefix": ([Work(64, 64 * 4164, shared_reads=63 * 4096)], SHARING_MS / 1e3),
    }
    if FP8:  # neither was timed
        found.clear()
    for (count, length, new), times in STEPS.items():
        work = Work(count, count * length) if new == 1 else Work.of(0, 0, [(0, length)] * count)
        if ms := times[FP8]:
            found[f"step {count} x {length}"] = [work], ms / 1e3
    for (inputs, outputs), figures in THROUGHPUT.items():
        steps = wave(inputs, outputs)
        produced = sum(step.generating for step in steps) * outputs / (outputs - 1)
        found[f"{inputs} / {outputs}"] = steps, produced / figures[FP8].released
    return {name: (np.array(steps, float).T, seconds) for name, (steps, seconds) in found.items()}


def fit(measured: list) -> Costs:
    """Least squares on relative error. Logits cost a context what they cost a generating sequence."""
    fits = []
    for knee in range(200, 600, 4):
        rows, left = [], []
        for (generating, reads, contexts, tokens, pairs, shared), seconds in measured:
            terms = np.ones_like(reads), np.maximum(knee, generating + tokens), generating + contexts
            rows.append(np.sum([*terms, reads - shared, shared], axis=1) / seconds)
            left.append(1 - CONTEXT_PAIR * pairs.sum() / seconds)
        rates = non_negative(np.array(rows), np.array(left))
        fits.append((np.square(rows @ rates - left).sum(), knee, rates.tolist()))
    _, knee, (step, token, sequence, read, shared_read) = min(fits)
    shared_read = MEASURED.costs.shared_read if FP8 else shared_read
    costs = Costs(step=step, weights=knee * token, token=token, generating=sequence, context=sequence)
    return replace(costs, generation_read=read, shared_read=shared_read, context_pair=CONTEXT_PAIR)


def error(costs: Costs, steps: np.ndarray, seconds: float) -> float:
    return sum(costs.seconds(Work(*step)) for step in steps.T) / seconds - 1


if __name__ == "__main__":
    measured = cases()
    print({name: float(f"{cost:.3g}") for name, cost in asdict(fit(list(measured.values()))).items()})
    for name, case in measured.items():
        unseen = fit([other for other in measured.values() if other is not case])
        print(f"{name:16} time {error(PROFILE.costs, *case):+.1%}, if left out of the fit {error(unseen, *case):+.1%}")
