"""Stands between the scheduler and a policy, so that a careless policy can be slow but never wrong."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from inflight.scheduler.policy import Policy, RequestView, State, StepReport
from inflight.scheduler.sequence import SequenceState

Answer = TypeVar("Answer")
logger = logging.getLogger(__name__)


class PolicyGuard:
    def __init__(self, policy: Policy, on_error: Callable[[str], None]) -> None:
        self.error: str | None = None  # the policy's latest kind of failure, if it has had any
        self._on_error = on_error
        self.reorder = policy.reorder
        self.shares = type(policy).share is not Policy.share
        self.preempts = type(policy).preempt is not Policy.preempt
        self._policy = policy
        self._default = Policy()
        self._faulty: set[str] = set()

    def show(self, state: State) -> None:
        self._default.state = vars(self._policy)["state"] = state

    def show_time(self, now: float) -> None:
        self.show(self._default.state._replace(now=now))

    def contexts_first(self) -> bool:
        return self._ask("contexts_first", lambda policy: bool(policy.contexts_first))

    def seats_a_call(self) -> float:
        share = self._ask("seat_share", lambda policy: _number(policy.seat_share or math.inf))
        return max(1, share * self._default.state.max_batch_size)

    def order(self, sequence: SequenceState) -> float:
        return self._ask("order", lambda policy: _number(policy.order(RequestView(sequence))))

    def admits(self) -> bool:
        return self._ask("admits", lambda policy: bool(policy.admits()))

    def charge(self, sequence: SequenceState) -> int:
        """At least the tokens known, and at most all that the sequence can come to."""
        if sequence.request.whole:
            return 0
        tokens = self._ask("charge", lambda policy: _number(policy.charge(RequestView(sequence))))
        return math.ceil(min(max(tokens, len(sequence.tokens)), sequence.last + 1))

    def share(self, sequence: SequenceState) -> float:
        return self._ask("share", lambda policy: _number(policy.share(RequestView(sequence))))

    def context_tokens(self, contexts: Sequence[SequenceState], budget: int) -> int:
        views = [RequestView(each) for each in contexts]
        return int(
            min(max(self._ask("context_tokens", lambda policy: _number(policy.context_tokens(views))), 0), budget)
        )

    def victim(self, running: Sequence[SequenceState]) -> SequenceState:
        views = tuple(RequestView(each) for each in running)
        return running[self._ask("victim", lambda policy: views.index(policy.victim(views)))]

    def preempt(self, waiting: SequenceState, running: Sequence[SequenceState]) -> SequenceState | None:
        views = tuple(RequestView(each) for each in running)

        def question(policy: Policy) -> SequenceState | None:
            chosen = policy.preempt(RequestView(waiting), views)
            return None if chosen is None else running[views.index(chosen)]

        return self._ask("preempt", question) if running else None

    def observe(self, report: StepReport) -> None:
        self._ask("observe", lambda policy: policy.observe(report))

    def finished(self, sequence: SequenceState, reason: str) -> None:
        self._ask("finished", lambda policy: policy.finished(RequestView(sequence), reason))

    def _ask(self, name: str, question: Callable[[Policy], Answer]) -> Answer:
        try:
            return question(self._policy)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if name not in self._faulty:
                self._faulty.add(name)
                method = f"{type(self._policy).__name__}.{name}"
                logger.exception("%s failed. The default stands in whenever it does.", method)
                self.error = f"{method} raised {type(error).__name__}"  # its message could name a tenant
                self._on_error(self.error)
            return question(self._default)


def _number(answer: Any) -> float:
    if math.isnan(answer):
        raise ValueError("The answer is NaN.")
    return float(answer)
