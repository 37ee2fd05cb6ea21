"""Who waits and who runs, and each move between the two: arriving, starting, pausing and leaving."""

import heapq
from collections.abc import Iterator
from itertools import count

from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.calls import Calls
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.queue import Queue
from inflight.scheduler.request import FinishReason, Request, Update
from inflight.scheduler.sequence import SequenceState, Tables
from inflight.scheduler.stats import Stats
from inflight.scheduler.step import Start
from inflight.scheduler.step_log import StepLog
from inflight.scheduler.waits import Waits


class Roster:
    def __init__(self, policy: PolicyGuard, pool: BlockPool, log: StepLog, now: float) -> None:
        self.sequences: dict[str, SequenceState] = {}
        self.running: list[SequenceState] = []  # in the order of starting
        self.leaving: list[SequenceState] = []  # ended, with a seat and blocks that a step in flight still writes
        self.held: set[SequenceState] = set()  # running or not, they wait for a grammar, and are not in the queue
        self.late: set[SequenceState] = set()  # sampled without their masks in a step in flight
        self.queue = Queue(policy, pool)
        self.calls = Calls(policy.seats_a_call())
        self.waits = Waits(log, now)
        self.totals = Stats()
        self._policy = policy
        self._pool = pool
        self._log = log
        self._seats: list[int] = []  # a heap of those that were vacated
        self._serials = count()

    def follow(self, policy: PolicyGuard) -> None:
        """Order and charge everyone anew."""
        self._policy, self.queue = policy, Queue(policy, self._pool)
        self.calls = Calls(policy.seats_a_call())
        for sequence in self.sequences.values():
            self.calls.add(sequence)
            if sequence.seat < 0:
                self.enqueue(sequence)
            else:
                sequence.order = policy.order(sequence)
                self.recharge(sequence)

    @property
    def waiting(self) -> int:
        return len(self.sequences) - len(self.running)

    def waiting_siblings(self) -> Iterator[Iterator[SequenceState]]:
        """For each call that has a sequence running, its surplus sequences in the queue."""
        for call in dict.fromkeys(each.request.call for each in self.running) if self.calls.any_surplus else ():
            yield filter(self._is_queued, self.calls.surplus_of(call))

    def enqueue(self, sequence: SequenceState) -> None:
        if sequence not in self.held:
            self.queue.add(sequence)

    def hold(self, sequence: SequenceState, now: float) -> None:
        if self._is_queued(sequence):
            self.queue.remove(sequence)
            self.waits.mark(sequence, "grammar", now)
        self.held.add(sequence)

    def release(self, sequence: SequenceState, now: float) -> None:
        self.held.remove(sequence)
        if sequence.seat < 0:
            self.queue.add(sequence)
            self.waits.mark(sequence, "queue", now)

    def recharge(self, sequence: SequenceState) -> None:
        self._pool.charge(sequence, self._pool.blocks_for(self._policy.charge(sequence)))

    def arrive(self, request: Request, arrival: float, now: float) -> None:
        sequence = self.sequences[request.id] = SequenceState.of(request, next(self._serials), arrival)
        self.calls.add(sequence)
        self.queue.add(sequence)
        self.waits.arrive(sequence, now)
        self._log.arrive(request, arrival)

    def start(self, sequence: SequenceState, hits: Tables, charge: int) -> Start:
        self.queue.remove(sequence)
        sequence.seat = heapq.heappop(self._seats) if self._seats else len(self.running) + len(self.leaving)
        self.running.append(sequence)
        state = self._pool.hold(sequence, hits)
        self._pool.charge(sequence, charge)
        self._log.start(sequence, self._pool.author(hits[0][-1]) if hits[0] else None)
        prompt_tokens = len(sequence.request.prompt)
        if not sequence.pauses:
            sequence.cached_tokens = sequence.computed
            self.totals.prompt_tokens += prompt_tokens
            self.totals.cached_tokens += sequence.computed
        return Start(sequence.seat, sequence.request, sequence.tokens[prompt_tokens:].tolist(), state)

    def pause(self, sequence: SequenceState, now: float, yielded: bool = False) -> None:
        """Only if no step in flight writes its blocks. The caller enqueues it."""
        self.running.remove(sequence)
        self._vacate(sequence)
        sequence.pauses += 1
        sequence.yielded, sequence.context_end = yielded, len(sequence.tokens)
        self.waits.mark(sequence, "grammar" if sequence in self.held else "queue" if yielded else "paused", now)
        self.totals.pauses += 1

    def leave(self, sequence: SequenceState, update: Update, reason: FinishReason, now: float) -> Update:
        """The one way out. Makes `update` the sequence's last."""
        del self.sequences[sequence.id]
        sequence.ended = True
        if self._is_queued(sequence):
            self.queue.remove(sequence)
        elif sequence.seat >= 0:
            self.running.remove(sequence)
            if sequence.planned > sequence.computed:
                self.leaving.append(sequence)
            else:
                self._vacate(sequence)
        self.held.discard(sequence)
        self.late.discard(sequence)
        if next_of_call := self.calls.remove(sequence):
            self._move_up(next_of_call, now)
        update.finish_reason, update.cached_tokens = reason, sequence.cached_tokens
        update.timings = self.waits.timings(sequence, now)
        for cause, ms in update.timings.waited_for.items():
            self.totals.waited_ms[cause] = self.totals.waited_ms.get(cause, 0) + ms
        self._policy.finished(sequence, reason)
        self._log.finish(sequence, update, now)
        return update

    def release_finished(self) -> None:
        """Free what those who have left still held, once no step in flight writes it."""
        for sequence in self.leaving:
            if sequence.planned <= sequence.computed:
                self._vacate(sequence)
        self.leaving = [each for each in self.leaving if each.seat >= 0]

    def _is_queued(self, sequence: SequenceState) -> bool:
        return sequence.seat < 0 and sequence not in self.held

    def _move_up(self, sequence: SequenceState, now: float) -> None:
        if queued := self._is_queued(sequence):
            self.queue.remove(sequence)  # its place depends on `surplus`
        sequence.surplus, sequence.in_line_since = False, now
        if queued:
            self.queue.add(sequence)

    def _vacate(self, sequence: SequenceState) -> None:
        self._pool.release(sequence)
        heapq.heappush(self._seats, sequence.seat)
        sequence.seat = -1
