"""Where each sequence's time goes."""

from collections.abc import Mapping
from operator import countOf
from typing import get_args

from inflight.scheduler.request import Timings, WaitCause
from inflight.scheduler.sequence import Activity, SequenceState
from inflight.scheduler.step_log import StepLog

CAUSES: tuple[WaitCause, ...] = get_args(WaitCause)


class Waits:
    """An activity is recorded when it changes.

    Most of a long queue waits for one cause: whatever stopped the walk ahead of it. So the queue has one clock that
    runs by cause, and a sequence reads it on joining and on leaving.
    """

    def __init__(self, log: StepLog, now: float) -> None:
        self.queue_cause: WaitCause = "token_budget"
        self._log = log
        self._since = now
        self._clock = dict.fromkeys(CAUSES, 0.0)
        self._singled_out: Mapping[SequenceState, WaitCause] = {}

    def arrive(self, sequence: SequenceState, now: float) -> None:
        sequence.seconds[self.queue_cause] = now - sequence.arrival
        sequence.since, sequence.queue_clock = now, self._read(now)

    def plan(self, queue_cause: WaitCause, causes: Mapping[SequenceState, WaitCause], now: float) -> None:
        """The `causes` of those that a step looked at and left out. The rest of the queue waits for `queue_cause`."""
        if queue_cause != self.queue_cause:
            self._clock, self._since, self.queue_cause = self._read(now), now, queue_cause
            self._log.wait(now, None, queue_cause)
        for sequence in self._singled_out:
            if sequence not in causes and not sequence.ended and sequence.activity in CAUSES:
                self.mark(sequence, "queue" if sequence.seat < 0 else "generation", now)
        for sequence, cause in causes.items():
            self.mark(sequence, cause, now)
        self._singled_out = causes

    def main_cause(self, queued: int) -> WaitCause:
        """What most of the queue waits for. Others pass those who wait for an adapter, so it is not `queue_cause`."""
        return "adapter" if 2 * countOf(self._singled_out.values(), "adapter") > queued else self.queue_cause

    def mark(self, sequence: SequenceState, activity: Activity, now: float) -> None:
        if activity == sequence.activity or (sequence.activity == "paused" and sequence.seat < 0):
            return
        self._settle(sequence, now)
        sequence.activity = activity
        if activity == "queue":
            sequence.queue_clock = self._read(now)
        if activity not in ("context", "generation"):
            self._log.wait(now, sequence.id, activity)

    def timings(self, sequence: SequenceState, now: float) -> Timings:
        self._settle(sequence, now)
        seconds = sequence.seconds
        waited = {cause: ms for cause in CAUSES if (ms := _ms(seconds.get(cause, 0)))}
        queue_ms = round(sum(waited.values(), 0.0), 6)
        return Timings(queue_ms, _ms(seconds.get("context", 0)), _ms(seconds.get("generation", 0)), waited)

    def _settle(self, sequence: SequenceState, now: float) -> None:
        seconds = sequence.seconds
        if sequence.activity == "queue":
            for cause, reading in self._read(now).items():
                seconds[cause] = seconds.get(cause, 0) + reading - sequence.queue_clock[cause]
        else:
            seconds[sequence.activity] = seconds.get(sequence.activity, 0) + now - sequence.since
        sequence.since = now

    def _read(self, now: float) -> dict[WaitCause, float]:
        return self._clock | {self.queue_cause: self._clock[self.queue_cause] + now - self._since}


def _ms(seconds: float) -> float:
    return round(seconds * 1000.0, 4)
