"""Finds the policy and budgets with the most goodput: many in simulation, and then the best few for real."""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from inflight.bench.load.engine_target import EngineTarget
from inflight.bench.load.generator import measure, warm_up
from inflight.bench.load.plan import Load
from inflight.bench.load.settings import LoadSettings
from inflight.bench.reports.metrics import NOISE, Run
from inflight.bench.simulation.simulator import simulate_run, tokenized
from inflight.bench.simulation.step_samples import read_samples
from inflight.engine.async_engine import AsyncEngine
from inflight.engine.cost.fit import fit_costs, median_error
from inflight.engine.cost.model import Costs, Profile
from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError
from inflight.scheduler.policies import policy_name, policy_names
from inflight.scheduler.settings import Limits

BASELINE_SECONDS = 15  # of sending, unless the user has said how much
# A candidate's score is its goodput on a somewhat faster and slower device, under tighter and looser targets.
SLOWDOWNS = (0.88, 1.0, 1.12)
TARGET_SCALES = (0.85, 0.95, 1.0, 1.05)
SEATS = sorted(base << power for base in (2, 3) for power in range(11))


class Candidate(NamedTuple):
    policy: str
    max_num_tokens: int
    max_batch_size: int
    chunking: str


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    run: Run


class Tuner:
    """`trials` begins with the defaults, and fills as it goes, so that an interrupted search has a result too."""

    def __init__(self, engine: EngineSettings, sending: LoadSettings, load: Load, seconds: float, confirm: int) -> None:
        self.trials: list[Trial] = []
        self._settings, self._sending, self._seconds, self._confirm = engine, sending, seconds, confirm
        self._load = load
        self._rows = self._load.rows  # as the simulator takes them

    def best(self) -> Trial:
        defaults, best = self.trials[0], max(self.trials, key=lambda trial: trial.run.goodput)
        return best if best.run.goodput > (1 + NOISE) * defaults.run.goodput else defaults

    def verdict(self) -> str:
        defaults, best = self.trials[0], self.best()
        if not best.run.goodput:
            return "No request met the targets under any setting: lower the load, or relax them."
        aim = "" if best.run.target_ttft_ms or best.run.target_tpot_ms else " With no targets, that is throughput."
        if best is defaults:
            return f"Nothing clearly beat the defaults' goodput of {best.run.goodput:,.2f} requests a second.{aim}"
        gain = f"{best.run.goodput:,.2f} requests a second, against the defaults' {defaults.run.goodput:,.2f}"
        return f"The best is {best.run.label}, with a goodput of {gain}.{aim}"

    async def in_simulation(self, profile: Profile) -> None:
        limits = self._settings.limits(profile.limits)
        self._rows = tokenized(self._load.rows, self._settings)
        defaults = self._defaults(limits)
        self._begin(defaults, self._simulate(defaults, profile))
        for candidate in await self._search(defaults, self._choices(limits), profile):
            self.trials.append(Trial(candidate, self._simulate(candidate, profile)))

    async def for_real(self) -> None:
        """The defaults' run also gives the step times that the cost model is fitted to."""
        with tempfile.TemporaryDirectory() as folder:
            log = self._settings.step_log or Path(folder, "steps.jsonl")
            async with AsyncEngine(replace(self._settings, step_log=log)) as engine:
                limits, target = engine.frontend.limits, EngineTarget(engine)
                defaults = self._defaults(limits)
                await warm_up(target, self._load, self._sending)
                seconds = self._sending.duration or (None if self._sending.requests else BASELINE_SECONDS)
                baseline = await self._measure(engine, defaults, seconds)
                self._begin(defaults, baseline)
                sent = {each.id for each in baseline.outcomes}
                self._load = replace(self._load, rows=[row for row in self._load.rows if row.id in sent])
                # A real request asks for exactly its length, so a simulated one must too.
                exact = [replace(row, max_tokens=None, max_tokens_assumed=False) for row in self._load.rows]
                self._rows = tokenized(exact, self._settings)
                choices, profile = await _accepted(engine, self._choices(limits)), _fitted(log)
                for candidate in await self._search(defaults, choices, profile):
                    self.trials.append(Trial(candidate, await self._measure(engine, candidate, None)))
                # The first run paid for a cold engine, which would make all later ones look better.
                self.trials[0] = Trial(defaults, await self._measure(engine, defaults, None))
        for trial in self.trials:
            trial.run.facts["simulated_goodput_per_s"] = round(self._simulate(trial.candidate, profile).goodput, 2)

    def _begin(self, defaults: Candidate, run: Run) -> None:
        if not run.done:
            raise InflightError(f"No request succeeded, so nothing can be tuned. {run.outcomes[0].error}")
        self.trials.append(Trial(defaults, run))

    def _defaults(self, limits: Limits) -> Candidate:
        policy = policy_name(self._settings.policy)
        return Candidate(policy, limits.max_num_tokens, limits.max_batch_size, self._settings.chunking)

    def _choices(self, limits: Limits) -> dict[str, list[Any]]:
        most_open = min(self._load.concurrency or len(self._load.rows), 4 * limits.max_batch_size)
        tokens = [int(limits.max_num_tokens * 2.0**power) for power in range(-4, 3)]
        return {
            "policy": [name for name in policy_names() if name != "fcfs"],  # max-utilization by another name
            "max_num_tokens": [each for each in tokens if each >= 2 * limits.block_size],
            "max_batch_size": [*(each for each in SEATS if each < most_open), max(most_open, limits.max_batch_size)],
            "chunking": ["fcfs", "equal"],
        }

    async def _search(self, defaults: Candidate, choices: Mapping[str, list[Any]], profile: Profile) -> list[Candidate]:
        """Best first: vary each setting of the best candidate not yet varied. Returns the best distinct ones."""
        end = time.monotonic() + self._seconds
        scores, varied = {defaults: self._score(defaults, profile)}, set[Candidate]()
        while len(varied) < len(scores) and time.monotonic() < end:
            varied.add(center := max((each for each in scores if each not in varied), key=scores.__getitem__))
            for candidate in (center._replace(**{name: it}) for name, values in choices.items() for it in values):
                if candidate not in scores and time.monotonic() < end:
                    scores[candidate] = self._score(candidate, profile)
                    await asyncio.sleep(0)  # for Ctrl-C
        print(f"Simulated {len(scores):,} settings.", file=sys.stderr)
        chosen: list[Candidate] = []
        for candidate in sorted(scores, key=scores.__getitem__, reverse=True):
            alike = [other for other in chosen if other.policy == candidate.policy]
            # An equal score means the same schedule, which need not be run twice.
            is_new = all(scores[candidate] != scores[other] for other in (defaults, *chosen))
            if is_new and len(alike) < 2 and all(other.max_num_tokens != candidate.max_num_tokens for other in alike):
                chosen.append(candidate)
        return chosen[: self._confirm]

    def _simulate(self, candidate: Candidate, profile: Profile) -> Run:
        settings = replace(self._settings, step_log=None, **candidate._asdict())
        run = self._new_run(candidate)
        simulate_run(replace(self._load, rows=self._rows), settings, profile, run)
        return run

    def _score(self, candidate: Candidate, profile: Profile) -> float:
        """Among hundreds of candidates, some meet the targets by a fluke of one schedule, and would miss for real."""
        total = 0.0
        for slowdown in SLOWDOWNS:
            costs = Costs(**{name: it and it * slowdown for name, it in asdict(profile.costs).items()})
            run = self._simulate(candidate, replace(profile, costs=costs))
            seconds = max(each.finish for each in run.outcomes) or 1.0
            for scale in TARGET_SCALES:
                targets = [target and target * scale for target in (run.target_ttft_ms, run.target_tpot_ms)]
                total += sum(each.meets(*targets) for each in run.outcomes) / seconds
        return total

    async def _measure(self, engine: AsyncEngine, candidate: Candidate, seconds: float | None) -> Run:
        run = self._new_run(candidate)
        await engine.reconfigure(candidate._asdict())
        await engine.reset_prefix_cache()
        await measure(EngineTarget(engine), self._load, replace(self._sending, duration=seconds), run)
        return run

    def _new_run(self, candidate: Candidate) -> Run:
        is_default = not self.trials or candidate == self.trials[0].candidate
        return Run(
            label="defaults" if is_default else f"{len(self.trials)}: {candidate.policy}",
            target_ttft_ms=self._settings.target_ttft_ms,
            target_tpot_ms=self._settings.target_tpot_ms,
            clients=self._load.concurrency,
            facts=candidate._asdict(),
        )


def _fitted(log: Path) -> Profile:
    timed = read_samples(log)
    limits, samples = timed.limits, timed.samples
    costs = replace(fit_costs(samples), request=statistics.median(timed.transits or [0.0]))
    print(f"Fitted {len(samples):,} steps, with a median error of {median_error(costs, samples):.1%}.", file=sys.stderr)
    return Profile(name="this engine", source="fitted", costs=costs, limits=limits)


async def _accepted(engine: AsyncEngine, choices: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """A GPU's buffers are made for the budgets that it starts with, so those can only be lowered."""
    accepted: dict[str, list[Any]] = {name: [] for name in choices}
    for name, value in ((name, value) for name, values in choices.items() for value in values):
        try:
            await engine.reconfigure({name: value})
        except InflightError:
            continue
        accepted[name].append(value)
    return accepted
