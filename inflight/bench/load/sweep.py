"""The runs of one command, real or simulated: the loads that its flags list, and the search for capacity."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from inflight.bench.load.plan import FEWEST_REQUESTS, Load, plan_load, plan_loads
from inflight.bench.load.settings import SweepSettings
from inflight.bench.reports.metrics import CAPACITY, Run
from inflight.bench.workloads.rows import WorkloadRow
from inflight.errors import InflightError

PRECISION = 1.025  # the search ends once a rate that fails is within this factor of one that passes
# A run above capacity passes if it ends before its queue is long. At this many TTFT targets, that adds about 2%.
TRIAL_TARGETS = 50
TRIAL_ANSWERS, TRIAL_SECONDS = 10, 10  # a trial also lasts this many answers' time, so that the batch fills
OVERLOAD = 4  # if the targets hold at this many times the rate that is answered, they bound no rate
MOST_TRIALS = 30
Trials = Iterator[tuple[Load, Run]]


class Sweep:
    """`rows` are the workload file's, if there is one. A trial of the search has at least `trial_requests`."""

    def __init__(self, settings: SweepSettings, rows: Sequence[WorkloadRow] | None, trial_requests: int) -> None:
        self.runs: list[Run] = []
        self.loads = plan_loads(settings, rows)
        self._settings, self._rows, self._trial_requests = settings, rows, trial_requests
        self._targets = settings.target_ttft_ms, settings.target_tpot_ms
        if settings.find_capacity and self._targets == (None, None) and not any(r.target_ttft_ms for r in rows or ()):
            raise InflightError("--find-capacity needs --target-ttft-ms, --target-tpot-ms or both.")

    def trials(self, series: str = "") -> Trials:
        """The loads for one engine. The caller fills each run in before it takes the next."""
        first, settings = len(self.runs), self._settings
        if settings.request_rate or not settings.find_capacity:
            for load in self.loads:
                yield from self._trial(load, series)
        if settings.find_capacity:
            yield from self._search(series, [run for run in self.runs[first:] if run.rate])

    def _trial(self, load: Load, series: str) -> Generator[tuple[Load, Run], None, Run]:
        one_load = len(self.loads) == 1 and not self._settings.find_capacity
        run = Run(
            label=", ".join(filter(None, [series, "" if series and one_load else load.label])),
            series=series,
            load=load.label,
            rate=load.rate,
            clients=load.concurrency if load.closed else None,
            target_ttft_ms=self._targets[0],
            target_tpot_ms=self._targets[1],
        )
        self.runs.append(run)
        yield load, run
        settings = self._settings
        if run.clients and settings.duration and not settings.requests and len(run.outcomes) == len(load.rows):
            run.assumptions.append(f"All {len(load.rows):,} requests were sent before --duration had passed.")
        return run

    def _probe(self, concurrency: int, series: str) -> Generator[tuple[Load, Run], None, Run]:
        load = plan_load(self._settings, self._rows, concurrency, 0, FEWEST_REQUESTS)
        return (yield from self._trial(replace(load, rows=load.rows[:FEWEST_REQUESTS]), series))

    def _search(self, series: str, tried: list[Run]) -> Trials:
        """Double or halve the rate until one passes and one fails, and then bisect. The last to pass gets CAPACITY."""
        probe = yield from self._probe(FEWEST_REQUESTS, series)
        if not probe.done:
            probe.facts[CAPACITY] = 0.0
            return
        self.runs.pop()
        answer = (probe.summary["latency_ms"]["mean"] - probe.summary["ttft_ms"]["mean"]) / 1000
        seconds = max(TRIAL_SECONDS, TRIAL_TARGETS * (self._targets[0] or 0) / 1000, TRIAL_ANSWERS * answer)
        alone = None
        for _ in range(MOST_TRIALS):
            best = max(filter(self._passes, tried), key=lambda run: run.rate or 0, default=None)
            low = best.rate or 0.0 if best else 0.0
            high = min((run.rate for run in tried if run.rate and run.rate > low), default=math.inf)
            if best and high <= PRECISION * low:
                best.facts[CAPACITY] = low
                return
            if best and high == math.inf and low > OVERLOAD * best.summary["requests_per_s"]:
                break
            if tried and not best and not alone:  # or targets that nothing can meet would take ever slower trials
                alone = yield from self._probe(1, series)
                if not self._passes(alone):
                    break
                self.runs.pop()
            if not tried:
                rate = probe.summary["requests_per_s"] or 1.0
            else:
                rate = 2 * low if high == math.inf else math.sqrt(low * high) or high / 2
            requests = None if self._settings.duration else max(self._trial_requests, round(rate * seconds))
            load = plan_load(self._settings, self._rows, 0, float(f"{rate:.3g}"), requests)
            tried.append((yield from self._trial(load, series)))
        (best or self.runs[-1]).facts[CAPACITY] = None if best else 0.0

    def _passes(self, run: Run) -> bool:
        return bool(run.summary["within_targets"] >= (self._settings.share or 0))
