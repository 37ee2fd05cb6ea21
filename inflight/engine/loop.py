"""The one loop: plan, run, commit."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from inflight.engine.runners.interface import ReadDrafts, Runner
from inflight.engine.sampling.masks import Masks
from inflight.errors import InflightError
from inflight.scheduler.request import FinishReason, Request, Update
from inflight.scheduler.scheduler import Scheduler
from inflight.scheduler.settings import Chunking, Limits, SchedulingSettings
from inflight.scheduler.stats import Stats
from inflight.scheduler.step import Step

logger = logging.getLogger(__name__)
GRAMMAR_POLL_SECONDS = 0.001
# A sequence's id, and: it must sit steps out; it must, and has no mask for this one; its mask has come; it has failed.
GrammarEvent = tuple[str, Literal["held", "late", "ready"] | InflightError]


class Grammars(Protocol):
    def add(self, request: Request) -> None:
        """Hears every request."""

    def events(self) -> Sequence[GrammarEvent]:
        """What has happened since the last call. It does not wait."""
        return ()

    def masks(self, step: Step, drafts: ReadDrafts | None) -> Masks:
        """Asked once all earlier steps are committed. The step may name sequences that have ended since its plan."""

    def advance(self, updates: Sequence[Update]) -> None:
        """Hears every update."""


class LoopStatus(NamedTuple):
    """What a frontend needs to know of its loop."""

    limits: Limits
    chunking: Chunking
    settings: dict[str, Any]  # those in force, as JSON values
    description: str  # the runner's


class Loop:
    """Not thread-safe: one thread calls everything."""

    def __init__(
        self,
        settings: SchedulingSettings,
        runner: Runner,
        grammars: Grammars | None = None,
        now: Callable[[], float] = time.monotonic,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        self.runner = runner
        self._scheduler = Scheduler(settings, runner.limits, now(), runner.ceiling, about)
        self._grammars = grammars
        self._now = now
        self._in_flight: Step | None = None
        self._held = False

    @property
    def limits(self) -> Limits:
        return self._scheduler.limits

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    @property
    def wake_time(self) -> float | None:
        """If set, all the work is held: `step` does nothing until then, or until something changes."""
        if self._held and self._scheduler.holds_any:
            return self._now() + GRAMMAR_POLL_SECONDS
        return self._scheduler.wake_time if self._held else None

    def add(self, request: Request, arrival: float | None = None) -> None:
        """Raises a RequestError if it could never run. `arrival` is when it reached the frontend, by `now`."""
        self._held = False
        self._scheduler.add(request, self._now(), arrival)
        if self._grammars:
            self._grammars.add(request)

    def end(self, id: str, reason: FinishReason = "abort") -> Update | None:
        """The sequence's last update, or None if it has had it."""
        self._held = False
        update = self._scheduler.end(id, reason, self._now())
        if update:
            self._tell([update])
        return update

    def step(self) -> list[Update]:
        """At depth two, the updates are of the step launched by the call before."""
        updates = self._follow_grammars()
        step = self._scheduler.plan(self._now())
        previous, self._in_flight = self._in_flight, None
        self._held = not step and not previous
        try:
            drafts = self.runner.launch(step) if step else None
            if previous:
                self._commit(previous, updates)
            if step:
                self.runner.sample(step, self._grammars.masks(step, drafts) if self._grammars else {})
                updates += self._follow_grammars()
                if self.runner.depth > 1:
                    self._in_flight = step
                else:
                    self._commit(step, updates)
        except Exception as error:
            logger.exception("A step failed, and the running requests with it.")
            updates += self._tell(self._scheduler.fail(f"The engine failed: {type(error).__name__}.", self._now()))
        return updates

    def reconfigure(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Change the policy or budgets, and return the settings in force. An InflightError leaves them unchanged."""
        self._held = False
        self._scheduler.reconfigure(values, self._now())
        return self._scheduler.describe()

    def status(self) -> LoopStatus:
        scheduler = self._scheduler
        return LoopStatus(scheduler.limits, scheduler.settings.chunking, scheduler.describe(), self.runner.description)

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def close(self) -> None:
        self._scheduler.close()

    def _commit(self, step: Step, updates: list[Update]) -> None:
        result = self.runner.collect(step)
        committed = self._scheduler.commit(step, result, self._now())
        updates += committed
        self._tell(committed)  # after they are safe in `updates`, in case this raises

    def _follow_grammars(self) -> list[Update]:
        updates = []
        for id, event in self._grammars.events() if self._grammars else ():
            if event == "ready":
                self._scheduler.release(id, self._now())
            elif not isinstance(event, InflightError):
                self._scheduler.hold(id, self._now(), late=event == "late")
            elif update := self._scheduler.end(id, "error", self._now(), event):
                updates.append(update)
        return updates

    def _tell(self, updates: list[Update]) -> list[Update]:
        if self._grammars:
            self._grammars.advance(updates)
        return updates
