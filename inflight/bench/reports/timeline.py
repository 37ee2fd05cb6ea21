"""What each request of a step log was doing at each moment, and how full each step was."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from inflight.bench.reports.metrics import Outcome, Run, request_id
from inflight.bench.workloads.files import at_line, read_step_log
from inflight.errors import InflightError

Span = tuple[float, float, str]  # start, end, and context, generation or a cause of waiting
Change = tuple[float, str]
WAITS_TOLD = 3
SAME_TIME = 1e-8  # seconds; the log rounds its times


class StepUse(NamedTuple):
    number: int
    start: float
    end: float
    generating: int
    contexts: int
    context_tokens: int
    running: int
    waiting: int
    cache_share: float
    max_num_tokens: int
    max_batch_size: int

    @property
    def mix(self) -> str:
        return "+".join(f"{count}{kind}" for count, kind in ((self.generating, "g"), (self.contexts, "c")) if count)


class Timeline:
    def __init__(self, path: Path) -> None:
        self.settings, records = read_step_log(path)
        self.steps: list[StepUse] = []
        self.outcomes: dict[str, Outcome] = {}
        self.changes_of_settings: list[str] = []
        self._pauses = 0
        self._tags: dict[str, list[str]] = {}  # the sequences of each answer's id and X-Request-Id
        self._changes: dict[str, list[Change]] = {}
        self._queue_causes: list[Change] = [(-1e18, "token_budget")]
        for line, record in records:
            with at_line(path, line):
                self._read(record)
        if not self.steps:
            raise InflightError(f"{path} has no steps yet: send the server some requests.")
        for outcome in self.outcomes.values():
            if outcome.failure == "unfinished":
                outcome.finish = max(outcome.arrival, self.steps[-1].end)

    def run(self, label: str) -> Run:
        targets: dict[str, Any] = {name: self.settings.get(name) for name in ("target_ttft_ms", "target_tpot_ms")}
        outcomes, facts = list(self.outcomes.values()), {"steps": len(self.steps), "pauses": self._pauses}
        return Run(label=label, outcomes=outcomes, settings=self.settings, facts=facts, **targets)

    def named(self, name: str) -> list[Outcome]:
        """By a tag, or else by its id in the workload of `bench`, in each run that sent it, or else by the log's."""
        of_bench = [id for id, each in self.outcomes.items() if each.request_id.startswith(request_id(name))]
        logged = name in self.outcomes and not self.outcomes[name].request_id[:1].isdigit()  # or 5 would mean two
        ids = self._tags.get(name) or of_bench or [name] * logged
        if not ids:
            raise InflightError(f"The log has no request {name!r}: give its id there, its answer's, or X-Request-Id.")
        return [self.outcomes[id] for id in ids]

    def select(
        self, steps: Sequence[StepUse], named: Sequence[Outcome], slowest: int, most: int
    ) -> tuple[list[Outcome], list[Outcome]]:
        """The requests to draw, and those to diagnose (the named or the slowest). Up to `most` others are drawn too."""
        present = [it for it in self.outcomes.values() if it.arrival < steps[-1].end and it.finish > steps[0].start]
        diagnosed = list(named) or heapq.nlargest(slowest, present, key=lambda each: each.latency_ms)
        computed = [each for each in present if self._was_computed(each, steps[-1].end)]
        others = present if len(present) <= most else computed[:: -(-len(computed) // most) or 1]
        ids = {each.id for each in (*diagnosed, *others)}
        return [each for each in self.outcomes.values() if each.id in ids], diagnosed

    def _was_computed(self, outcome: Outcome, until: float) -> bool:
        return any(time < until and activity == "context" for time, activity in self._changes[outcome.id])

    def spans(self, outcome: Outcome) -> list[Span]:
        changes = sorted((each for each in self._changes[outcome.id] if each[0] < outcome.finish), key=itemgetter(0))
        spans: list[Span] = []
        for (start, activity), (end, _) in pairwise([*changes, (outcome.finish, "")]):
            spans += self._in_queue(start, end) if activity == "queue" else [(start, end, activity)]
        return [span for span in spans if span[0] < span[1]]

    def waits(self, outcome: Outcome) -> str:
        """Its longest waits, as "in steps 2 to 4 for batch_size", in order. Empty if it never waited."""
        waits = []
        for cause, same in groupby(self.spans(outcome), key=itemgetter(2)):
            spans = list(same)
            start, end = spans[0][0], spans[-1][1]
            if cause not in ("context", "generation") and end - start > SAME_TIME:
                waits.append((start, end, cause))
        phrases = []
        for start, end, cause in sorted(heapq.nlargest(WAITS_TOLD, waits, key=lambda wait: wait[1] - wait[0])):
            first = bisect_right(self.steps, start + SAME_TIME, key=attrgetter("end"))
            last = bisect_right(self.steps, end - SAME_TIME, key=attrgetter("start")) - 1
            if first > last:
                when = f"before step {self.steps[0].number + first}"
            else:
                when = f"in steps {self.steps[first].number} to {self.steps[last].number}"
            phrases.append(f"{f'in step {self.steps[first].number}' if first == last else when} for {cause}")
        return ", ".join(phrases) + f", and {len(waits) - WAITS_TOLD:,} shorter times" * (len(waits) > WAITS_TOLD)

    def _in_queue(self, start: float, end: float) -> Iterator[Span]:
        """The log has one cause at a time for the whole queue."""
        first, last = (bisect_right(self._queue_causes, time, key=itemgetter(0)) for time in (start, end))
        for (since, cause), (until, _) in pairwise([*self._queue_causes[first - 1 : last], (end, "")]):
            yield max(since, start), until, cause

    def _read(self, line: Mapping[str, Any]) -> None:
        for event in line.get("arrived", ()):
            self._arrive(event)
        for event in line.get("reconfigured", ()):
            if changed := [f"{k} {v}" for k, v in event["settings"].items() if v != self.settings.get(k)]:
                self.changes_of_settings.append(f"{', '.join(changed)} at {event['time']:,.1f} s")
            self.settings = self.settings | event["settings"]
        for error in line.get("policy_errors", ()):
            self.settings = self.settings | {"policy_error": str(error)}
        for time, id, cause in line.get("waits", ()):
            (self._queue_causes if id is None else self._changes[id]).append((float(time), str(cause)))
        if "step" in line:
            self._step(line)
        for event in line.get("finished", ()):
            self._finish(event)

    def _arrive(self, event: Mapping[str, Any]) -> None:
        id, arrival, refusal = event["id"], float(event["arrival"]), event.get("refused", "")
        outcome = self.outcomes[id] = Outcome(id=id, arrival=arrival, finish=arrival, error=refusal)
        outcome.prompt_tokens, outcome.target_ttft_ms = int(event["prompt_tokens"]), event.get("target_ttft_ms")
        outcome.tenant, outcome.priority = str(event.get("tenant", "")), int(event.get("priority", 0))
        outcome.failure = "refused" if refusal else "unfinished"
        self._changes[id] = [(arrival, "queue")]
        for tag in set(event.get("tags", {}).values()):
            self._tags.setdefault(tag, []).append(id)
            if "@bench-" in tag:
                outcome.request_id = tag

    def _step(self, line: Mapping[str, Any]) -> None:
        start, settings = float(line["time"]), self.settings
        end = start + line["duration"]
        for activity in ("context", "generation"):
            for id in line[activity]:
                if self._changes[id][-1][1] != activity:
                    self._changes[id].append((start, activity))
        for id in line["generation"]:
            self.outcomes[id].token_times.append(end)
        self._pauses += len(line["paused"])
        mix = len(line["generation"]), len(line["context"]), sum(line["context"].values())
        cache_share = line["blocks_used"] * settings["block_size"] / max(1, settings["kv_cache_tokens"])
        use = int(line["running"]), int(line["waiting"]), cache_share
        budgets = int(settings["max_num_tokens"]), int(settings["max_batch_size"])
        self.steps.append(StepUse(int(line["step"]), start, end, *mix, *use, *budgets))

    def _finish(self, event: Mapping[str, Any]) -> None:
        outcome = self.outcomes[event["id"]]
        outcome.finish, outcome.output_tokens = float(event["time"]), int(event["output_tokens"])
        outcome.cached_tokens = int(event["cached_tokens"])
        outcome.failure = event["reason"] if event["reason"] in ("abort", "error") else None
        outcome.take_timings(event)
        if event["first_token"] is not None:
            outcome.token_times.insert(0, float(event["first_token"]))
