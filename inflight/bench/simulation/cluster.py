"""Simulated engines behind one frontend: real loops on a cost model, each with a virtual clock of its own."""

import heapq
import math
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from inflight.bench.reports.metrics import Outcome
from inflight.bench.workloads.rows import OUTPUT_PIECE
from inflight.engine.cost.model import Profile
from inflight.engine.cost.runner import CostRunner, VirtualClock
from inflight.engine.loop import Loop
from inflight.errors import InflightError, RequestError
from inflight.replicas.placement import ReplicaLoad, place
from inflight.scheduler.request import Request, Update
from inflight.scheduler.settings import SchedulingSettings

# The order of events at one moment. So a request joins the step that starts as it arrives.
FINISH, ARRIVAL, STEP = range(3)
USUAL_TOKEN_BYTES = 128 << 10  # of Llama 3.1 8B's cache


@dataclass(frozen=True)
class ClusterShape:
    replicas: int = 1
    context_replicas: int = 0  # further ones, which compute each prompt and its first token, and pass the cache on
    transfer_rate: float = 50.0  # GB a second, out of each of those

    def __str__(self) -> str:
        return f"{self.replicas} replica{'s' * (self.replicas > 1)}" + (
            f" + {self.context_replicas} for contexts" * bool(self.context_replicas)
        )


class SimulatedReplica(ReplicaLoad):
    def __init__(self, settings: SchedulingSettings, profile: Profile, lengths: Mapping[str, int]) -> None:
        super().__init__(settings.limits(profile.limits), settings.prefix_cache)
        self.clock = VirtualClock()
        drafter = settings.acceptance_rate, settings.draft_time
        runner = CostRunner(profile.costs, self.limits, self.clock, [OUTPUT_PIECE], lengths, *drafter)
        about = {"profile": profile.name, "profile_source": profile.source}
        self.loop = Loop(settings, runner, now=self.clock.now, about=about)
        self.next_step = math.inf
        self.link_free = 0.0  # when it will have sent on all the caches that it has computed


class SimulatedCluster:
    """Fills in the outcomes of the requests that it is sent, and calls `ended` with each at its last moment.

    `lengths` are those of the answers that stop before their max_tokens.
    """

    def __init__(
        self,
        settings: SchedulingSettings,
        profile: Profile,
        shape: ClusterShape,
        lengths: Mapping[str, int],
        ended: Callable[[Outcome], None],
    ) -> None:
        if shape.context_replicas and (profile.limits.windows != (0,) or profile.limits.state_tokens):
            raise InflightError("--context-replicas cannot move the cache of a model with windows or recurrent state.")

        def replica(name: str, lengths: Mapping[str, int]) -> SimulatedReplica:
            log = settings.step_log
            if log and shape.replicas + shape.context_replicas > 1:
                log = log.with_stem(f"{log.stem}.{name}")
            return SimulatedReplica(replace(settings, step_log=log), profile, lengths)

        rest = {id: length - 1 for id, length in lengths.items()} if shape.context_replicas else lengths
        self._contexts = [replica(f"context-{index + 1}", lengths) for index in range(shape.context_replicas)]
        self._generating = [replica(f"replica-{index + 1}", rest) for index in range(shape.replicas)]
        self.loops = [each.loop for each in (*self._generating, *self._contexts)]
        self._seconds_a_token = (profile.token_bytes or USUAL_TOKEN_BYTES) / (shape.transfer_rate * 1e9)
        self._ended = ended
        self._outcomes: dict[str, Outcome] = {}
        self._to_hand_over: dict[str, Request] = {}
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._serials = count()

    def send(self, request: Request, outcome: Outcome, now: float) -> None:
        self._outcomes[request.id] = outcome
        if self._contexts and request.max_tokens > 1:
            self._to_hand_over[request.id] = request
            request = replace(request, max_tokens=1)
        self._add(request, self._contexts or self._generating, now)

    def run_until(self, arrival: float) -> bool:
        """Take the events before an arrival at that time. Returns true early once one may have brought it forward."""
        events, limit = self._events, (arrival, ARRIVAL + 0.5)
        while events and events[0] < limit:
            _, kind, _, happen = heapq.heappop(events)
            happen()
            if kind != STEP:
                return True
        return False

    def _at(self, time: float, kind: int, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, kind, next(self._serials), happen))

    def _add(self, request: Request, replicas: Sequence[SimulatedReplica], now: float) -> None:
        replica = replicas[0] if len(replicas) == 1 else next(place([request], replicas))[0]
        replica.clock.wait_until(now)
        try:
            replica.loop.add(request, now)
        except RequestError as error:
            outcome = self._outcomes[request.id]
            outcome.failure, outcome.error = "refused", str(error)
            replica.open.pop(request.id, None)
            self._end(outcome, now)
        else:
            self._plan_step(replica, replica.clock.now())

    def _plan_step(self, replica: SimulatedReplica, time: float) -> None:
        if time < replica.next_step:
            replica.next_step = time
            self._at(time, STEP, partial(self._step, replica, time))

    def _step(self, replica: SimulatedReplica, time: float) -> None:
        """The replica's clock runs ahead to the step's end, so what others may see of the step waits in an event."""
        if time != replica.next_step:
            return  # an arrival woke it sooner
        loop, clock, outcomes = replica.loop, replica.clock, self._outcomes
        clock.wait_until(time)
        updates, now = loop.step(), clock.now()
        for update in updates:
            outcome = outcomes[update.id]
            outcome.token_times.append(now)
            outcome.output_tokens += len(update.tokens)
            if update.finish_reason:
                self._at(now, FINISH, partial(self._finish, replica, update, now))
        replica.next_step = math.inf
        if loop.has_work:
            self._plan_step(replica, loop.wake_time or now)

    def _finish(self, replica: SimulatedReplica, update: Update, now: float) -> None:
        outcome, timings = self._outcomes[update.id], update.timings
        assert timings
        handed_over = outcome.context_ms is not None
        if update.id in replica.open:
            replica.hear(replace(update, tokens=[OUTPUT_PIECE] * (outcome.output_tokens - handed_over)))
        outcome.failure = str(update.error) if update.error else None
        outcome.waited_for = dict(Counter(outcome.waited_for) + Counter(timings.waited_for))
        outcome.generation_ms = timings.generation_ms + handed_over * timings.context_ms
        if not handed_over:
            outcome.context_ms, outcome.cached_tokens = timings.context_ms, update.cached_tokens
        if update.finish_reason == "length" and (request := self._to_hand_over.pop(update.id, None)):
            self._hand_over(replica, request, now)
        else:
            self._end(outcome, now)

    def _hand_over(self, replica: SimulatedReplica, request: Request, now: float) -> None:
        moved, outcome = len(request.prompt), self._outcomes[request.id]
        replica.link_free = round(max(replica.link_free, now) + moved * self._seconds_a_token, 9)
        outcome.waited_for = {**outcome.waited_for, "transfer": 1000 * (replica.link_free - now)}
        prompt = array("i", request.prompt) + array("i", [OUTPUT_PIECE])
        rest = replace(request, prompt=prompt, max_tokens=request.max_tokens - 1, received_tokens=moved)
        self._at(replica.link_free, ARRIVAL, partial(self._add, rest, self._generating, replica.link_free))

    def _end(self, outcome: Outcome, now: float) -> None:
        outcome.finish = now
        del self._outcomes[outcome.id]
        self._to_hand_over.pop(outcome.id, None)
        self._ended(outcome)
