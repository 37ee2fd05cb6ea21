"""The default policy."""

import math
from collections.abc import Sequence

from inflight.scheduler.policies.likely_need import LikelyNeed
from inflight.scheduler.policy import RequestView, StepReport
from inflight.scheduler.step_time import StepTimer, Work


class Balanced(LikelyNeed):
    """Short and cached prompts overtake long ones, and a long prompt does not stall the streams beside it.

    The constants are about what people will wait for. What a step costs on this model and device is learnt.
    """

    seat_share = 1 / 8
    PATIENCE = 3.0  # seconds: a prompt twice as long counts as arriving this much later
    PACE = 0.05  # seconds a token, if no target is set: faster than anyone reads
    CHUNK = 512  # where that pace leaves less, contexts get the time of this many tokens at the start of a prompt

    def __init__(self) -> None:
        super().__init__()
        self._timer = StepTimer()

    def order(self, request: RequestView) -> float:
        return request.arrival + self.PATIENCE * math.log2(1 + request.context_left)

    def share(self, request: RequestView) -> float:
        return self.order(request)

    def context_tokens(self, contexts: Sequence[RequestView]) -> float:
        state = self.state
        if not state.generation.generating:
            return state.max_num_tokens
        generation = self._timer.seconds(state.generation)
        seconds = 0.9 * (state.target_tpot or self.PACE) - generation
        if state.target_tpot:
            seconds = max(seconds, generation / 2)
        else:
            chunk = self._timer.seconds(Work.of(0, 0, [(0, self.CHUNK)])) - self._timer.seconds(Work())
            # When more wait than stream, it is the waiting who matter.
            seconds = max(seconds, chunk) * max(1, state.waiting / state.generation.generating)
        return max(1, self._timer.tokens_within(seconds, ((c.cached_tokens, c.context_left) for c in contexts)))

    def observe(self, step: StepReport) -> None:
        self._timer.observe(step.work, step.duration)
