"""The scheduler: requests go in, `plan` makes steps, and `commit` turns their results into updates."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any

from inflight.errors import EngineError, InflightError, ModelError, RequestError
from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.planner import Flight, Planner, state_of
from inflight.scheduler.policies import load_policy, policy_name
from inflight.scheduler.policy import StepReport
from inflight.scheduler.request import FinishReason, Request, Update
from inflight.scheduler.roster import Roster
from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.settings import CHANGEABLE, Limits, SchedulingSettings, check_fits
from inflight.scheduler.speculation import DraftPlanner
from inflight.scheduler.states import StatePool
from inflight.scheduler.stats import Stats
from inflight.scheduler.step import Step, StepResult
from inflight.scheduler.step_log import StepLog
from inflight.scheduler.step_time import Work

NOT_FINITE = "The model's output for this input is not finite. Its weights may be damaged, or need a wider --dtype."


class Scheduler:
    """Steps are committed in the order of their planning, and one may be in flight while the next is planned."""

    def __init__(
        self,
        settings: SchedulingSettings,
        limits: Limits,
        now: float = 0.0,
        ceiling: Limits | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        """`reconfigure` may raise the budgets up to `ceiling`. `about` is more for the step log's first line."""
        self.settings = settings
        self.limits = limits
        self._ceiling = ceiling or limits
        self._profile = {name: value for name, value in (about or {}).items() if name == "profile"}
        self._first_policy = settings.policy
        self._policy = PolicyGuard(load_policy(settings.policy), lambda error: self._log.policy_error(error))
        self._policy.show(state_of(settings, limits, now, 0, Work()))
        self._pool = (StatePool if limits.state_tokens else BlockPool)(limits, settings.prefix_cache)
        self._log: StepLog = StepLog(settings.step_log, self.describe() | dict(about or {}), now)
        self._roster = Roster(self._policy, self._pool, self._log, now)
        self._drafts = DraftPlanner() if settings.speculate else None
        self._planner = Planner(settings, limits, self._policy, self._roster, self._pool, self._drafts)
        self._flights: deque[Flight] = deque()
        self._planned = 0
        self._committed_at = now

    @property
    def has_work(self) -> bool:
        return bool(self._roster.sequences or self._flights)

    @property
    def wake_time(self) -> float | None:
        """When those held for a group will have waited out the delay, as of the last plan."""
        return self._planner.wake_time

    def add(self, request: Request, now: float, arrival: float | None = None) -> None:
        arrival = now if arrival is None else min(arrival, now)
        if request.id in self._roster.sequences:
            raise RequestError(f"A request with the id {request.id!r} is already under way.")
        try:
            check_fits(request, self.limits, self.settings.chunking)
        except RequestError as error:
            self._log.arrive(request, arrival, str(error))
            raise
        self._policy.show_time(now)
        self._roster.arrive(request, arrival, now)

    def end(self, id: str, reason: FinishReason, now: float, error: InflightError | None = None) -> Update | None:
        """A sequence's last update, or None if it has had it."""
        sequence = self._roster.sequences.get(id)
        update = self._roster.leave(sequence, Update(id, (), error=error), reason, now) if sequence else None
        if not self.has_work:
            self._log.flush()
        return update

    @property
    def holds_any(self) -> bool:
        return bool(self._roster.held)

    def hold(self, id: str, now: float, late: bool = False) -> None:
        """Leave a sequence out of steps until `release`. `late` also voids its token in the step in flight."""
        if sequence := self._roster.sequences.get(id):
            self._roster.hold(sequence, now)
            if late:
                self._roster.late.add(sequence)

    def release(self, id: str, now: float) -> None:
        if sequence := self._roster.sequences.get(id):
            self._roster.release(sequence, now)

    def plan(self, now: float) -> Step | None:
        """None if nothing can run before a commit, an arrival or `wake_time`."""
        flight = self._planner.plan(self._planned + 1, now, self._flights[-1] if self._flights else None)
        if not flight:
            return None
        self._planned += 1
        self._flights.append(flight)
        return flight.step

    def commit(self, step: Step, result: StepResult, now: float) -> list[Update]:
        if len(result.tokens) != len(step.sampled) or not all(result.tokens):
            raise ValueError("The runner must give tokens for each sampled entry.")  # before anything is half done
        flight = self._flights.popleft()
        gauges = self._gauges()
        updates = self._fail_not_finite(flight, result, now)
        updates += self._commit_generation(flight, result, now) + self._commit_contexts(flight, result, now)
        self._roster.release_finished()
        start, self._committed_at = max(flight.time, self._committed_at), now
        step = step.with_drafts(result.drafts)
        work = step.work()
        self._policy.observe(StepReport(now - start, work, flight.sequences, tuple(step.counts)))
        if self._drafts:
            self._drafts.observe(work, max(step.drafts.values(), default=0), now - start)
        self._count(step, updates, now - start)
        self._log.step(step, start, now - start, flight.paused, gauges)
        return updates

    def fail(self, message: str, now: float) -> list[Update]:
        """The steps in flight are lost, and with them every running sequence. The waiting are unharmed."""
        roster = self._roster
        self._flights.clear()
        for sequence in roster.running + roster.leaving:
            sequence.planned = sequence.computed
        roster.release_finished()
        roster.totals.failed_steps += 1
        error = EngineError(message)
        updates = [roster.leave(each, Update(each.id, (), error=error), "error", now) for each in roster.running[:]]
        self._log.flush()
        return updates

    def reconfigure(self, values: Mapping[str, Any], now: float) -> None:
        """Change the policy or budgets from the next step on. On an error, nothing changes."""
        if not values:
            return
        settings, limits = self.settings.changed(values, self.limits, self._ceiling)
        if isinstance(settings.policy, str) and ":" in settings.policy and settings.policy != self._first_policy:
            raise InflightError("A running engine takes a policy by its registered name, not from a file.")
        if any(
            each.request.whole and each.context_end > limits.max_num_tokens for each in self._roster.sequences.values()
        ):
            raise InflightError("An input that cannot be chunked is longer than that max_num_tokens: try again later.")
        if changes_policy := settings.policy != self.settings.policy:
            self._policy = PolicyGuard(load_policy(settings.policy), self._log.policy_error)
        if changes_policy or limits.max_batch_size != self.limits.max_batch_size:
            self._policy.show(state_of(settings, limits, now, len(self._roster.queue), Work()))
            self._roster.follow(self._policy)
        self.settings, self.limits, self._pool.step_tokens = settings, limits, limits.max_num_tokens
        self._planner = Planner(settings, limits, self._policy, self._roster, self._pool, self._drafts)
        self._log.reconfigure(now, self.describe())

    def describe(self) -> dict[str, Any]:
        """The settings in force, as JSON values, and the cost model's name if one stands in for a device."""
        values = {name: getattr(self.settings, name) for name in (*CHANGEABLE, "prefix_cache", "speculate")}
        error = {"policy_error": self._policy.error} if self._policy.error else {}
        return values | asdict(self.limits) | {"policy": policy_name(self.settings.policy)} | self._profile | error

    def reset_prefix_cache(self) -> None:
        self._pool.forget(self._roster.running + self._roster.leaving)

    def stats(self) -> Stats:
        roster, queued = self._roster, len(self._roster.queue)
        return replace(
            roster.totals,
            **self._gauges(),
            queue_cause=roster.waits.main_cause(queued) if queued else "grammar" if roster.waiting else None,
            blocks=self._pool.blocks,
            waited_ms=dict(roster.totals.waited_ms),
        )

    def close(self) -> None:
        self._log.close()

    def _fail_not_finite(self, flight: Flight, result: StepResult, now: float) -> list[Update]:
        broken = [flight.sequences[entry] for entry in result.not_finite if not flight.sequences[entry].ended]
        return [
            self._roster.leave(each, Update(each.id, (), error=ModelError(NOT_FINITE)), "error", now) for each in broken
        ]

    def _commit_generation(self, flight: Flight, result: StepResult, now: float) -> list[Update]:
        """The hot loop: most entries bring one token, and nothing else happens to them."""
        step, updates = flight.step, []
        special, late = {*result.drafts, *result.logprobs}, self._roster.late
        for entry, count in step.drafts.items():
            flight.sequences[entry].planned -= count  # `_emit` adds the accepted ones again
        for entry, sequence, tokens in zip(range(step.generating), flight.sequences, result.tokens, strict=False):
            sequence.computed = computed = sequence.computed + 1
            if sequence.ended:
                continue
            if late and sequence in late:
                self._void(sequence, flight, now)
            elif computed == sequence.last or tokens[0] in sequence.stops or entry in special:
                updates.append(self._emit(sequence, entry, tokens, result, now))
            else:
                sequence.tokens.append(tokens[0])
                if computed >= sequence.next_fill:
                    self._pool.share(sequence)
                updates.append(Update(sequence.id, tokens))
        return updates

    def _commit_contexts(self, flight: Flight, result: StepResult, now: float) -> list[Update]:
        step, updates = flight.step, []
        sampled = dict(zip(step.sampled[step.generating :], result.tokens[step.generating :], strict=True))
        for entry, sequence in enumerate(flight.sequences[step.generating :], step.generating):
            sequence.computed += step.counts[entry]
            if sequence.ended:
                continue
            if sequence.first_token is None and entry in result.prompt_logprobs:
                # After a pause, positions come round again.
                sequence.prompt_logprobs[step.positions[entry] :] = result.prompt_logprobs[entry]
            if sequence.computed == sequence.context_end and sequence in self._roster.late:
                self._void(sequence, flight, now)
            elif sequence.computed == sequence.context_end:
                self._roster.waits.mark(sequence, "generation", now)
                updates.append(self._emit(sequence, entry, sampled.get(entry, ()), result, now))
            else:
                self._pool.share(sequence)
        return updates

    def _void(self, sequence: SequenceState, flight: Flight, now: float) -> None:
        """The runner has taken in a token that its grammar may forbid. A pause makes it forget that."""
        self._roster.late.remove(sequence)
        self._pool.share(sequence)
        self._roster.pause(sequence, now)
        self._roster.enqueue(sequence)
        flight.paused.append(sequence.id)

    def _emit(
        self, sequence: SequenceState, entry: int, tokens: Sequence[int], result: StepResult, now: float
    ) -> Update:
        """Take in an entry's tokens, up to a stop. `computed` stands past the first position that yielded one."""
        stop = next((count for count, token in enumerate(tokens, 1) if token in sequence.stops), None)
        update = Update(sequence.id, tokens[:stop], result.logprobs.get(entry, ())[:stop])
        sequence.tokens.extend(update.tokens)
        accepted = 0
        if self._drafts and entry in result.drafts:
            drafted, accepted = result.drafts[entry], len(update.tokens) - 1
            sequence.planned += accepted
            sequence.computed += accepted
            self._drafts.verified(sequence, drafted, accepted)
            self._roster.totals.draft_tokens += drafted
            self._roster.totals.accepted_draft_tokens += accepted
        self._pool.share(sequence, accepted)
        if sequence.first_token is None:
            sequence.first_token = now
            update.cached_tokens, update.vector = sequence.cached_tokens, result.vectors.get(entry, ())
            update.prompt_logprobs = sequence.prompt_logprobs[: len(sequence.request.prompt) - 1]
            sequence.prompt_logprobs = []
        if stop or len(sequence.tokens) > sequence.last:
            self._roster.leave(sequence, update, "stop" if stop else "length", now)
        return update

    def _gauges(self) -> dict[str, int]:
        roster, pool = self._roster, self._pool
        blocks = {"blocks_used": pool.blocks - pool.available, "blocks_cached": pool.idle}
        return {"running": len(roster.running), "waiting": roster.waiting, **blocks}

    def _count(self, step: Step, updates: list[Update], seconds: float) -> None:
        totals = self._roster.totals
        totals.step_sequences, totals.step_seconds, totals.failed_steps = len(step.ids), seconds, 0
        totals.step_generation_tokens = sum(step.counts[: step.generating])
        totals.step_context_tokens = sum(step.counts[step.generating :])
        totals.step_output_tokens = sum(map(len, map(attrgetter("tokens"), updates)))
        totals.steps += 1
        totals.generation_tokens += totals.step_generation_tokens
        totals.context_tokens += totals.step_context_tokens
