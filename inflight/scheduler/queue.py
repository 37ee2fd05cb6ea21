"""The waiting sequences, in order."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice

from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.sequence import SequenceState

WINDOW = 64  # sequences, or tenants, that a policy with a moving key is asked about in a step


class Queue:
    """Sorted on a key fixed at arrival, so that a step looks only at the front, however long the queue is.

    A sorted list, unlike a heap, is walked without being taken apart, and most who are looked at stay.
    """

    def __init__(self, policy: PolicyGuard, pool: BlockPool) -> None:
        self._policy = policy
        self._pool = pool
        self._lanes: dict[str, list[SequenceState]] = {}  # one, or one a tenant with the least recently served first
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: SequenceState) -> None:
        sequence.order = self._ask(sequence)
        insort(self._lanes.setdefault(self._lane(sequence), []), sequence, key=_rank)
        self._length += 1

    def remove(self, sequence: SequenceState) -> None:
        lane = self._lanes.pop(self._lane(sequence))
        del lane[bisect_left(lane, _rank(sequence), key=_rank)]
        if lane:
            self._lanes[self._lane(sequence)] = lane
        self._length -= 1

    def in_order(self) -> Iterator[SequenceState]:
        if self._policy.reorder == "tenants":
            return heapq.merge(*islice(self._lanes.values(), WINDOW), key=lambda each: _rank(each, self._ask(each)))
        lane = self._lanes.get("", [])
        if self._policy.reorder == "front":
            self._reorder_front(lane)
        return iter(lane)

    def _reorder_front(self, lane: list[SequenceState]) -> None:
        """Those who move back let others into the window, who are then asked too."""
        asked: set[SequenceState] = set()
        while len(asked) < 4 * WINDOW and (unasked := [each for each in lane[:WINDOW] if each not in asked]):
            asked.update(unasked)
            for sequence in unasked:
                if (order := self._ask(sequence)) != sequence.order:
                    del lane[bisect_left(lane, _rank(sequence), key=_rank)]
                    sequence.order = order
                    insort(lane, sequence, key=_rank)

    def _ask(self, sequence: SequenceState) -> float:
        self._pool.match(sequence)
        return self._policy.order(sequence)

    def _lane(self, sequence: SequenceState) -> str:
        return sequence.request.tenant if self._policy.reorder == "tenants" else ""


def _rank(sequence: SequenceState, order: float | None = None) -> tuple[bool, bool, int, float, float, int]:
    order = sequence.order if order is None else order
    resumes_first = sequence.pauses and not sequence.yielded
    return (
        sequence.surplus,
        not resumes_first,
        sequence.request.priority,
        order,
        sequence.in_line_since,
        sequence.serial,
    )
