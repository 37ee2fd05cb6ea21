"""The policies that pause long requests for short ones."""

import math
from collections import Counter
from collections.abc import Sequence

from inflight.scheduler.policies.likely_need import LikelyNeed
from inflight.scheduler.policy import RequestView, StepReport

CONTEXT_WEIGHT = 1 / 16  # in output tokens: a context's tokens share a step, where each output token takes its own


class Preemptive(LikelyNeed):
    """The lowest rank runs. Waiting lowers a request's rank by one every `patience` steps, so none starves."""

    MARGIN = 0.5  # of rank, by which a waiting request must lead, or equals would swap at every step

    def __init__(self, patience: float) -> None:
        super().__init__()
        self._patience = _positive("patience", patience)
        self._steps = 0
        self._since: Counter[str] = Counter()  # by request: the step of its arrival, plus the steps that it ran in

    def rank(self, request: RequestView) -> float:
        raise NotImplementedError

    def order(self, request: RequestView) -> float:
        return self._since.setdefault(request.id, self._steps) + self._patience * self.rank(request)

    def share(self, request: RequestView) -> float:
        return self.order(request)

    def victim(self, running: Sequence[RequestView]) -> RequestView:
        return max(reversed(running), key=lambda each: (each.priority, self.order(each)))

    def preempt(self, waiting: RequestView, running: Sequence[RequestView]) -> RequestView | None:
        last = self.victim(running)
        bar = waiting.priority, self.order(waiting) + self._patience * self.MARGIN
        return last if (last.priority, self.order(last)) > bar else None

    def observe(self, step: StepReport) -> None:
        self._steps += 1
        served = (*step.generation(), *(each for each, _ in step.contexts()))
        self._since.update(each.id for each in served if each.id in self._since)

    def finished(self, request: RequestView, reason: str) -> None:
        super().finished(request, reason)
        del self._since[request.id]


class ShortestFirst(Preemptive):
    """Shortest remaining processing time. The rank is the work likely to be left, in output tokens."""

    def __init__(self, patience: float = 8) -> None:
        super().__init__(patience)

    def rank(self, request: RequestView) -> float:
        return CONTEXT_WEIGHT * request.context_left + self.likely_output(request) - request.output_tokens


class Mlfq(Preemptive):
    """FastServe's multi-level feedback queue. The rank is the level, and each level's quantum is twice the last one's.

    The prompt counts as served from the start, so a long one skips the first levels. Until its first token a
    request stands a level higher, or a newcomer would wait for another's whole quantum.
    """

    def __init__(self, quantum: float = 16, patience: float = 1024) -> None:
        super().__init__(patience)
        self._quantum = _positive("quantum", quantum)

    def rank(self, request: RequestView) -> float:
        served = CONTEXT_WEIGHT * request.prompt_tokens + request.output_tokens
        return math.floor(math.log2(1 + served / self._quantum)) - (not request.output_tokens)


def _positive(name: str, value: float) -> float:
    if type(value) is bool or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a number above 0.")
    return value
