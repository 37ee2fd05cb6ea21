"""A runner with no model: it yields filler tokens at the pace of a cost model."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from inflight.engine.cost.model import AMPLE, Costs
from inflight.engine.sampling.masks import Masks
from inflight.scheduler.request import Logprob, Request
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import Step, StepResult


class Clock(Protocol):
    def now(self) -> float: ...
    def wait_until(self, moment: float) -> None: ...


class WallClock:
    def now(self) -> float:
        return time.monotonic()

    def wait_until(self, moment: float) -> None:
        time.sleep(max(0.0, moment - time.monotonic()))


class VirtualClock:
    def __init__(self) -> None:
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def wait_until(self, moment: float) -> None:
        self._now = max(self._now, round(moment, 9))  # so that eight steps of 0.1 s meet an arrival at 0.8


class CostRunner:
    """The token at position p is `filler[p % len(filler)]`. A request in `lengths` stops after that many tokens."""

    depth = 1
    description = "a cost model"

    def __init__(
        self,
        costs: Costs,
        limits: Limits,
        clock: Clock,
        filler: Sequence[int],
        lengths: Mapping[str, int] | None = None,
        acceptance_rate: float = 0.0,
        draft_time: float = 0.0,
    ) -> None:
        self.limits = limits
        self.ceiling = replace(
            limits,
            max_num_tokens=max(limits.max_num_tokens, limits.kv_cache_tokens),
            max_batch_size=max(limits.max_batch_size, AMPLE.max_batch_size),
        )
        self._costs = costs
        self._clock = clock
        self._filler = [(token,) for token in filler]
        self._lengths = lengths or {}
        self._requests: dict[int, Request] = {}  # by seat
        self._stops: dict[int, int] = {}  # by seat, the position of the stop token
        self._extra_output_seats: set[int] = set()  # those that want logprobs or a vector
        self._acceptance_rate, self._draft_time = acceptance_rate, draft_time
        self._chance = random.Random(0).random
        self._busy_until = 0.0
        self._done_at: dict[int, float] = {}  # by step
        self._results: dict[int, StepResult] = {}

    def launch(self, step: Step) -> None:
        seconds = self._costs.seconds(step.work()) + self._draft_time * max(step.drafts.values(), default=0)
        self._busy_until = max(self._busy_until, self._clock.now()) + seconds
        self._done_at[step.number] = self._busy_until
        for start in step.starts:
            request = self._requests[start.seat] = start.request
            length = self._lengths.get(request.id)
            self._stops[start.seat] = -1 if length is None else len(request.prompt) + length - 1
            self._extra_output_seats.discard(start.seat)
            if request.whole or request.params.logprobs is not None or request.params.prompt_logprobs is not None:
                self._extra_output_seats.add(start.seat)

    def sample(self, step: Step, masks: Masks) -> None:
        filler, period, stops, seats = self._filler, len(self._filler), self._stops, step.seats
        positions, counts = step.positions, step.counts
        tokens: list[Sequence[int]] = [
            filler[end % period] if (end := positions[entry] + counts[entry]) != stops[seats[entry]] else ()
            for entry in step.sampled
        ]
        for index, entry in enumerate(step.sampled):
            if entry in masks and tokens[index]:  # no draft is accepted under a grammar, which draws at random
                position = positions[entry] + counts[entry] - step.drafts.get(entry, 0)
                tokens[index] = self._allowed(masks[entry][0], self._requests[seats[entry]], position)
            elif not tokens[index] or entry in step.drafts:
                tokens[index] = self._verify(step, entry)
        self._results[step.number] = self._result(step, tokens)

    def collect(self, step: Step) -> StepResult:
        self._clock.wait_until(self._done_at.pop(step.number))
        return self._results.pop(step.number)

    def _verify(self, step: Step, entry: int) -> list[int]:
        seat, end, tokens = step.seats[entry], step.positions[entry] + step.counts[entry], list[int]()
        for position in range(end - step.drafts.get(entry, 0), end + 1):
            if position == self._stops[seat]:
                return [*tokens, min(self._requests[seat].stop_token_ids)]
            tokens += self._filler[position % len(self._filler)]
            if position < end and self._chance() >= self._acceptance_rate:
                break
        return tokens

    @staticmethod
    def _allowed(mask: NDArray[np.int32], request: Request, position: int) -> list[int]:
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        return [int(np.random.default_rng([request.seed % 2**64, position]).choice(allowed))]

    def _result(self, step: Step, tokens: list[Sequence[int]]) -> StepResult:
        logprobs, prompt_logprobs, vectors = {}, {}, {}
        sampled = dict(zip(step.sampled, tokens, strict=True)) if self._extra_output_seats else {}
        for entry, seat in enumerate(step.seats if self._extra_output_seats else ()):
            request = self._requests[seat]
            if request.whole:
                vectors[entry] = [1.0]
            if request.params.logprobs is not None and entry in sampled:
                logprobs[entry] = [self._logprob(token, request.params.logprobs) for token in sampled[entry]]
            if request.params.prompt_logprobs is not None and entry >= step.generating:
                first = step.positions[entry] + 1
                following = request.prompt[first : first + step.counts[entry]]
                prompt_logprobs[entry] = [self._logprob(token, request.params.prompt_logprobs) for token in following]
        return StepResult(tokens, logprobs, prompt_logprobs, vectors, drafts=step.drafts)

    def _logprob(self, token: int, alternatives: int) -> Logprob:
        """Each alternative is half as likely as the one before."""
        ranked = [token, *(other for (other,) in self._filler[:alternatives] if other != token)][:alternatives]
        return Logprob(-math.log(2), [(each, -rank * math.log(2)) for rank, each in enumerate(ranked, 1)])
