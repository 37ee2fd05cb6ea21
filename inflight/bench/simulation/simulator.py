"""The real loop and scheduler, on a cost model and a virtual clock."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from inflight.bench.load.plan import Load
from inflight.bench.reports.metrics import Outcome, Run, check_policy
from inflight.bench.simulation.cluster import USUAL_TOKEN_BYTES, ClusterShape, SimulatedCluster
from inflight.bench.workloads.rows import OUTPUT_PIECE, WorkloadRow
from inflight.engine.cost.model import Profile
from inflight.errors import RequestError
from inflight.models.checkpoints.files import open_checkpoint
from inflight.models.settings import ModelSettings
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.stats import Stats

STOP = frozenset([-(2**31)])
ONE_ENGINE = ClusterShape()


@dataclass(frozen=True)
class Simulation:
    outcomes: list[Outcome]  # in the order of sending
    stats: Stats  # summed over the replicas
    settings: dict[str, Any]  # in force on each


def simulate(
    rows: Sequence[WorkloadRow], settings: SchedulingSettings, profile: Profile, concurrency: int | None = None
) -> Simulation:
    """`rows` are in the order of arrival. With `concurrency`, a row is held back until fewer than that are open."""
    load = Load(label="", rows=rows, concurrency=concurrency, closed=True)
    return _Clients(load, settings, profile, None, ONE_ENGINE).run()


def simulate_run(
    load: Load,
    settings: SchedulingSettings,
    profile: Profile,
    run: Run,
    duration: float | None = None,
    shape: ClusterShape = ONE_ENGINE,
) -> None:
    """Fill `run` in, as the load generator does for a real engine."""
    done = _Clients(load, settings, profile, duration, shape).run()
    run.outcomes, run.assumptions = done.outcomes, cap_notes(load.rows)
    run.settings = done.settings
    run.facts |= {"steps": done.stats.steps, "pauses": done.stats.pauses}
    if shape != ONE_ENGINE:
        run.settings |= {"replicas": shape.replicas, "context_replicas": shape.context_replicas}
        run.facts["cluster"] = str(shape)
    if shape.context_replicas:
        size = f"{(profile.token_bytes or USUAL_TOKEN_BYTES) / 1024:,.0f} KiB a token"
        guessed = "" if profile.token_bytes else " The profile gives no size, so that of Llama 3.1 8B is assumed."
        run.assumptions.append(f"A prompt's cache, of {size}, moves at {shape.transfer_rate:g} GB a second.{guessed}")


def capped(rows: Sequence[WorkloadRow], max_tokens: int | None) -> Sequence[WorkloadRow]:
    return [replace(row, max_tokens=max_tokens) if row.takes_cap else row for row in rows] if max_tokens else rows


def cap_notes(rows: Sequence[WorkloadRow]) -> list[str]:
    """What was assumed of a public trace's requests, if these are one's."""
    if not rows[0].max_tokens_assumed:
        return []
    cap = rows[0].max_tokens or 0
    cut = sum(row.output_tokens > cap for row in rows)
    return [
        f"The file does not say what its requests asked for, so each is assumed to ask for max_tokens = {cap:,}."
        + f" That cuts {cut:,} answers short." * bool(cut)
    ]


def has_text(rows: Sequence[WorkloadRow]) -> bool:
    return any(row.messages or isinstance(row.prompt, str) for row in rows)


def tokenized(rows: Sequence[WorkloadRow], model: ModelSettings) -> list[WorkloadRow]:
    """With token ids in place of text and messages. The tokenizer is loaded only if a row needs it."""
    if not has_text(rows):
        return list(rows)
    from inflight.engine.frontend.tokenizer import Tokenizer

    tokenizer = Tokenizer(open_checkpoint(model.model, model.revision).folder)

    def with_ids(row: WorkloadRow) -> WorkloadRow:
        try:
            if row.messages:
                ids = tokenizer.encode(tokenizer.render(None, row.messages, {"add_generation_prompt": True}), False)
            elif isinstance(row.prompt, str):
                ids = tokenizer.encode(row.prompt)
            else:
                return row
        except RequestError as error:
            raise RequestError(f"Request {row.id}: {error}") from error
        return replace(row, prompt=ids, messages=None, prompt_tokens=len(ids))

    return [with_ids(row) for row in rows]


class _Clients:
    """Sends a load as the load generator would, in virtual time."""

    def __init__(
        self, load: Load, settings: SchedulingSettings, profile: Profile, duration: float | None, shape: ClusterShape
    ) -> None:
        rows = load.rows
        lengths = {row.id: row.output_tokens for row in rows if row.output_tokens < (row.max_tokens or 0)}
        self._cluster = SimulatedCluster(settings, profile, shape, lengths, self._ended)
        self._closed, self._end = load.closed, rows[0].arrival + (duration or math.inf)
        self._transit = profile.costs.request
        self._last_arrival = 0.0
        self._unsent = deque((index, row) for index, row in enumerate(rows) if not row.follows)
        self._next_turns = {row.follows: (index, row) for index, row in enumerate(rows) if row.follows}
        self._earlier_prompts: dict[str, Sequence[int]] = {}  # the prompt of each request that a later turn continues
        # Of each client with no request open.
        self._idle_since = deque([0.0] * min(load.concurrency or len(rows), len(rows)))
        self._outcomes: dict[str, Outcome] = {}

    def run(self) -> Simulation:
        loops = self._cluster.loops
        try:
            while True:
                if self._cluster.run_until(arrival := self._next_arrival()):
                    continue
                if arrival == math.inf:
                    break
                self._send(arrival)
            for loop in loops:
                check_policy(loop.reconfigure({}))
            stats = [loop.stats() for loop in loops]
            counts = (each.name for each in fields(Stats) if each.type is int)
            sums: dict[str, Any] = {name: sum(getattr(each, name) for each in stats) for name in counts}
            return Simulation(list(self._outcomes.values()), replace(stats[0], **sums), loops[0].reconfigure({}))
        finally:
            for loop in loops:
                loop.close()

    def _next_arrival(self) -> float:
        """When the next request reaches a scheduler. The frontend passes on one at a time, even in a burst."""
        if not self._unsent or not self._idle_since:
            return math.inf
        sent = max(self._unsent[0][1].arrival, self._idle_since[0])
        return round(max(sent, self._last_arrival) + self._transit, 9) if sent < self._end else math.inf

    def _send(self, arrival: float) -> None:
        self._last_arrival = arrival
        index, row = self._unsent.popleft()
        sent = max(row.arrival, self._idle_since.popleft())
        prompt = row.placeholder_prompt(index) if row.prompt is None or isinstance(row.prompt, str) else row.prompt
        if row.follows:
            prompt = [
                *self._earlier_prompts.pop(row.follows),
                *[OUTPUT_PIECE] * self._outcomes[row.follows].output_tokens,
                *prompt,
            ]
        if row.id in self._next_turns:
            self._earlier_prompts[row.id] = prompt
        due = sent if self._closed else row.arrival
        outcome = self._outcomes[row.id] = Outcome.of(row, due, sent, len(prompt))
        # A server cuts max_tokens to fit the context. A row is refused only if its own output would not.
        room = max(self._cluster.loops[0].limits.max_seq_len - len(prompt), row.output_tokens)
        max_tokens = row.output_tokens if row.max_tokens is None else min(row.max_tokens, room)
        request = Request(
            id=row.id,
            prompt=prompt,
            max_tokens=max_tokens if row.output_tokens and not row.whole else 0,
            stop_token_ids=STOP,
            priority=row.priority,
            tenant=row.tenant,
            cache_salt=row.cache_salt,
            adapter=row.adapter,
            target_ttft_ms=row.target_ttft_ms,
            whole=row.whole,
        )
        self._cluster.send(request, outcome, arrival)

    def _ended(self, outcome: Outcome) -> None:
        now = outcome.finish
        self._idle_since.append(now)
        while now < self._end and (turn := self._next_turns.get(outcome.id)):
            index, row = turn
            if not outcome.failure:
                self._unsent.appendleft((index, replace(row, arrival=now)))
                break
            outcome = self._outcomes[row.id] = replace(Outcome.of(row, now, now, 0), finish=now, failure="earlier_turn")
