"""Makes the next step: generation first, then contexts, then drafts."""

from collections.abc import Collection
from dataclasses import dataclass

from inflight.scheduler.adapters import AdapterGate
from inflight.scheduler.admission import Admission, Selection
from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.policy import State
from inflight.scheduler.preemption import newest_surplus, yielding
from inflight.scheduler.roster import Roster
from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.settings import Limits, SchedulingSettings
from inflight.scheduler.speculation import DraftPlanner
from inflight.scheduler.step import NewBlocks, Start, Step
from inflight.scheduler.step_time import Work


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that is planned and not yet committed."""

    step: Step
    sequences: list[SequenceState]  # by entry
    time: float
    paused: list[str]
    in_flight_keys: Collection[bytes]  # the key of the first block that each context computes


class Planner:
    """One policy under one set of budgets."""

    def __init__(
        self,
        settings: SchedulingSettings,
        limits: Limits,
        policy: PolicyGuard,
        roster: Roster,
        pool: BlockPool,
        drafts: DraftPlanner | None,
    ) -> None:
        self.wake_time: float | None = None
        self._limits = limits
        self._policy = policy
        self._roster = roster
        self._pool = pool
        self._drafts = drafts
        self._admission = Admission(settings, limits, policy, roster.queue, pool)
        self._settings = settings

    def plan(self, number: int, now: float, in_flight: Flight | None) -> Flight | None:
        roster, limits, pool = self._roster, self._limits, self._pool
        self.wake_time = None
        generating = [each for each in roster.running if each.context_end <= each.planned < each.last]
        held: list[SequenceState] = []
        if roster.held or roster.late:
            held = [each for each in generating if each in roster.held and each not in roster.late]
            generating = [each for each in generating if each not in roster.held and each not in roster.late]
        needy = [each for each in generating if each.planned >= each.room]
        if len(generating) < len(roster.running):
            needy += [each for each in roster.running if each.room < each.context_end and not each.request.whole]
        self._policy.show_time(now)
        paused: list[SequenceState] = []
        while True:
            full = pool.lacks_room(needy) or len(roster.running) > limits.max_batch_size
            victims = [] if full or not all(each.yielded for each in paused) else self._yielding()
            if not full and not victims:
                break
            if in_flight:
                return None  # a victim's blocks may not be reused until that step is done
            for victim in victims or [newest_surplus(roster.running) or self._policy.victim(roster.running)]:
                roster.pause(victim, now, yielded=not full)
                paused.append(victim)
            generating, needy, held = (
                [each for each in group if each.seat >= 0] for group in (generating, needy, held)
            )

        positions = [each.planned for each in generating]
        work = Work(len(generating), sum(positions))
        self._policy.show(state_of(self._settings, limits, now, roster.waiting, work))
        new_blocks: NewBlocks = []
        for sequence in needy:
            pool.grow(sequence, pool.next_room(sequence), new_blocks)
            if sequence.room > sequence.charge * pool.block_size:
                roster.recharge(sequence)

        selection, served = self._choose(generating, paused, in_flight, now)
        for sequence in paused:  # only now, so that none takes back the room that it has just given up
            roster.enqueue(sequence)
        selection.causes |= dict.fromkeys(held, "grammar")
        self.wake_time = selection.wake_time
        starts = self._start(selection, new_blocks)
        for sequence in selection.shares:
            roster.waits.mark(sequence, "context", now)
        roster.waits.plan(selection.queue_cause, selection.causes, now)
        if not served and not selection.shares:
            return None
        in_flight_keys = {key for each in selection.shares if (key := self._pool.key_offered(each))}
        sequences = [*generating[:served], *selection.shares]
        step = self._step(number, sequences, positions[:served], selection, starts, new_blocks)
        return Flight(step, sequences, now, [each.id for each in paused], in_flight_keys)

    def _yielding(self) -> list[SequenceState]:
        return yielding(self._limits, self._policy, self._roster, self._pool)

    def _choose(
        self, generating: list[SequenceState], paused: list[SequenceState], in_flight: Flight | None, now: float
    ) -> tuple[Selection, int]:
        """The step's contexts, and how many of those `generating` it serves."""
        roster, budget = self._roster, self._limits.max_num_tokens
        # Where caches come from another replica, a start is one more generated token, and no reason to stall the rest.
        contexts_first = self._policy.contexts_first() and not (generating and generating[0].request.received_tokens)
        served = min(len(generating), budget)
        others = roster.running if len(generating) < len(roster.running) else ()
        selection = self._admission.choose(
            [each for each in others if each.planned < each.context_end],
            budget=budget if contexts_first else budget - served,
            seats=self._limits.max_batch_size - len(roster.running) - len(roster.leaving),
            alone=not generating,
            paused=not all(each.yielded for each in paused),
            siblings=() if paused else roster.waiting_siblings(),
            in_flight_keys=in_flight.in_flight_keys if in_flight else (),
            adapters=AdapterGate(self._limits.adapter_slots, roster.running),
            now=now,
        )
        if contexts_first and selection.shares:
            selection.causes |= dict.fromkeys(generating, "policy")
            return selection, 0
        selection.causes |= dict.fromkeys(generating[served:], "token_budget")
        return selection, served

    def _start(self, selection: Selection, new_blocks: NewBlocks) -> list[Start]:
        starting = [each for each in selection.shares if each.seat < 0]
        # All take their cached blocks before any takes a new one, which might evict them.
        starts = [self._roster.start(each, *selection.admitted[each]) for each in starting]
        for sequence in starting:
            if not sequence.request.whole:
                self._pool.grow(sequence, self._pool.next_room(sequence), new_blocks, starts=True)
        return starts

    def _step(
        self,
        number: int,
        sequences: list[SequenceState],
        positions: list[int],
        selection: Selection,
        starts: list[Start],
        new_blocks: NewBlocks,
    ) -> Step:
        """Move the planned cursors. `positions` are of the sequences in generation, which come first."""
        generating = len(positions)
        counts = [1] * generating + list(selection.shares.values())
        drafts = self._draft(sequences[:generating], positions, selection, counts, new_blocks)
        positions += [each.planned for each in selection.shares]
        for sequence in sequences[:generating]:
            sequence.planned += 1
        for sequence, count in selection.shares.items():
            sequence.planned += count
        ending = [
            entry
            for entry, each in enumerate(selection.shares, generating)
            if each.planned == each.context_end <= each.last
        ]
        return Step(
            number=number,
            ids=[each.id for each in sequences],
            seats=[each.seat for each in sequences],
            positions=positions,
            counts=counts,
            generating=generating,
            sampled=[*range(generating), *ending],
            starts=starts,
            new_blocks=new_blocks,
            drafts=drafts,
            copies=self._pool.plan_copies(sequences, positions, generating),
            shared_reads=self._pool.repeats
            * self._pool.block_size
            * generating
            // (len(self._roster.running) * self._pool.groups),
        )

    def _draft(
        self,
        generating: list[SequenceState],
        positions: list[int],
        selection: Selection,
        counts: list[int],
        new_blocks: NewBlocks,
    ) -> dict[int, int]:
        """Drafts take only tokens and blocks that nothing else wants."""
        if not self._drafts or not generating:
            return {}
        pool, drafts = self._pool, {}
        chunks = ((each.planned, count) for each, count in selection.shares.items())
        work = Work.of(len(generating), sum(positions), chunks)
        for entry, wanted in self._drafts.choose(generating, work, self._limits.max_num_tokens - sum(counts)).items():
            sequence = generating[entry]
            # The token after the drafts gets its room now, since the next step may be planned before they roll back.
            end = min(pool.spare_room(sequence) - 1, sequence.last)
            if (count := min(wanted, end - sequence.planned - 1)) > 0:
                drafts[entry] = count
                counts[entry] += count
                sequence.planned += count
                pool.grow(sequence, sequence.planned + 2, new_blocks)
        return drafts


def state_of(settings: SchedulingSettings, limits: Limits, now: float, waiting: int, generation: Work) -> State:
    ttft, tpot = (None if ms is None else ms / 1000 for ms in (settings.target_ttft_ms, settings.target_tpot_ms))
    return State(
        now, limits.max_num_tokens, limits.max_batch_size, limits.kv_cache_tokens, ttft, tpot, waiting, generation
    )
