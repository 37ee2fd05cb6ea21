"""The real loop and scheduler, on a cost model and a virtual clock."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from inflight.bench.reports.metrics import Outcome, check_policy
from inflight.bench.workloads.rows import OUTPUT_PIECE, WorkloadRow
from inflight.engine.cost.model import Profile
from inflight.engine.cost.runner import CostRunner, VirtualClock
from inflight.engine.loop import Loop
from inflight.errors import RequestError
from inflight.models.checkpoints.files import open_checkpoint
from inflight.models.settings import ModelSettings
from inflight.scheduler.request import Request, Update
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.stats import Stats

STOP = frozenset([-(2**31)])


@dataclass(frozen=True)
class Simulation:
    outcomes: list[Outcome]  # in the order of sending
    stats: Stats


def simulate(
    rows: Sequence[WorkloadRow], settings: SchedulingSettings, profile: Profile, concurrency: int | None = None
) -> Simulation:
    """`rows` are in the order of arrival. With `concurrency`, a row is held back until fewer than that are open."""
    return _Simulator(rows, settings, profile, min(concurrency or len(rows), len(rows))).run()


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


class _Simulator:
    def __init__(
        self, rows: Sequence[WorkloadRow], settings: SchedulingSettings, profile: Profile, concurrency: int
    ) -> None:
        self._clock = VirtualClock()
        lengths = {row.id: row.output_tokens for row in rows if row.output_tokens < (row.max_tokens or 0)}
        drafter = settings.acceptance_rate, settings.draft_time
        runner = CostRunner(
            profile.costs, settings.limits(profile.limits), self._clock, [OUTPUT_PIECE], lengths, *drafter
        )
        about = {"profile": profile.name, "profile_source": profile.source}
        self._loop = Loop(settings, runner, now=self._clock.now, about=about)
        self._transit = profile.costs.request
        self._last_arrival = 0.0
        self._unsent = deque((index, row) for index, row in enumerate(rows) if not row.follows)
        self._next_turns = {row.follows: (index, row) for index, row in enumerate(rows) if row.follows}
        self._earlier_prompts: dict[str, Sequence[int]] = {}  # the prompt of each request that a later turn continues
        self._idle_since = deque([0.0] * concurrency)  # of each client with no request open
        self._outcomes: dict[str, Outcome] = {}

    def run(self) -> Simulation:
        loop, clock, outcomes = self._loop, self._clock, self._outcomes
        try:
            while self._unsent or loop.has_work:
                if not loop.has_work or loop.wake_time is not None:
                    clock.wait_until(min(self._next_arrival(), math.inf if loop.wake_time is None else loop.wake_time))
                while self._next_arrival() <= clock.now():
                    self._send()
                updates, now = loop.step(), clock.now()
                for update in updates:
                    outcomes[update.id].token_times.append(now)
                    outcomes[update.id].output_tokens += len(update.tokens)
                    if update.finish_reason:
                        self._finish(update, now)
            check_policy(loop.reconfigure({}))
            return Simulation(list(outcomes.values()), loop.stats())
        finally:
            loop.close()

    def _next_arrival(self) -> float:
        """When the next request reaches the scheduler. The frontend passes on one at a time, even in a burst."""
        if not self._unsent or not self._idle_since:
            return math.inf
        return round(max(self._unsent[0][1].arrival, self._idle_since[0], self._last_arrival) + self._transit, 9)

    def _send(self) -> None:
        arrival = self._last_arrival = self._next_arrival()
        index, row = self._unsent.popleft()
        sent = max(row.arrival, self._idle_since[0])
        prompt = row.placeholder_prompt(index) if row.prompt is None or isinstance(row.prompt, str) else row.prompt
        if row.follows:
            prompt = [
                *self._earlier_prompts.pop(row.follows),
                *[OUTPUT_PIECE] * self._outcomes[row.follows].output_tokens,
                *prompt,
            ]
        if row.id in self._next_turns:
            self._earlier_prompts[row.id] = prompt
        outcome = self._outcomes[row.id] = Outcome(
            id=row.id, arrival=sent, prompt_tokens=len(prompt), target_ttft_ms=row.target_ttft_ms
        )
        # A server cuts max_tokens to fit the context. A row is refused only if its own output would not.
        room = max(self._loop.limits.max_seq_len - len(prompt), row.output_tokens)
        max_tokens = row.output_tokens if row.max_tokens is None else min(row.max_tokens, room)
        request = Request(
            id=row.id,
            prompt=prompt,
            max_tokens=max_tokens if row.output_tokens and not row.whole else 0,
            stop_token_ids=STOP,
            priority=row.priority,
            tenant=row.tenant,
            cache_salt=row.cache_salt,
            target_ttft_ms=row.target_ttft_ms,
            whole=row.whole,
        )
        try:
            self._loop.add(request, arrival)
        except RequestError as error:
            outcome.failure, outcome.finish, outcome.error = "refused", arrival, str(error)
            while turn := self._next_turns.get(row.id):
                _, row = turn
                self._outcomes[row.id] = Outcome(id=row.id, arrival=arrival, finish=arrival, failure="earlier_turn")
        else:
            self._idle_since.popleft()

    def _finish(self, update: Update, now: float) -> None:
        outcome = self._outcomes[update.id]
        outcome.finish, outcome.cached_tokens = now, update.cached_tokens
        outcome.failure = str(update.error) if update.error else None
        if timings := update.timings:
            outcome.waited_for = {str(cause): ms for cause, ms in timings.waited_for.items()}
            outcome.context_ms, outcome.generation_ms = timings.context_ms, timings.generation_ms
        self._idle_since.append(now)
        if turn := self._next_turns.get(update.id):
            self._unsent.appendleft((turn[0], replace(turn[1], arrival=now)))
