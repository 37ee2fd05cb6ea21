"""The replicas as one engine: commands go to the right ones, reports are merged, and a lost one is replaced."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from inflight.engine.async_engine import FAILED_STEPS_TOLERATED
from inflight.engine.loop import LoopStatus
from inflight.engine.process.client import EXIT_SECONDS, OnReport
from inflight.engine.process.messages import AddRequests, Command, PrepareToServe, Question, Reconfigure, Report
from inflight.errors import EngineError, InflightError
from inflight.replicas.cluster import Cluster, result_of
from inflight.replicas.placement import ReplicaLoad, place
from inflight.scheduler.stats import Stats

logger = logging.getLogger(__name__)
REPORT_GAP_SECONDS = 0.005  # a call through Ray is costly, so the reports of quicker steps travel together
SILENCE_SECONDS = 30  # after which an actor counts as lost
RESTART_SECONDS = 0.5  # so that a replica that cannot start does not spin
NO_REPLICA = "No replica is running. Try again shortly."
GAUGES = ("running", "waiting", "blocks", "blocks_used", "blocks_cached")
# The other fields of Stats describe the last step, on whichever replica.
SUMMED = [each.name for each in fields(Stats) if each.type is int and not each.name.startswith(("step_", "failed_"))]


class ReplicaLink(ReplicaLoad):
    """The frontend's end of one replica."""

    def __init__(self, actor: Any, status: LoopStatus, caches: bool) -> None:
        super().__init__(status.limits, caches)
        self.stats = Stats()
        self.actor = actor
        self._outbox: list[Command] = []
        self._has_commands = asyncio.Event()

    def send(self, command: Command) -> None:
        self._outbox.append(command)
        self._has_commands.set()

    async def keep_sending(self) -> None:
        """One call at a time, so that commands keep their order, and travel together when they come fast."""
        while await self._has_commands.wait():
            self._has_commands.clear()
            commands, self._outbox = self._outbox, []
            await result_of(self.actor.send.remote(commands))

    async def ask(self, question: Question) -> LoopStatus:
        status: LoopStatus = await result_of(self.actor.ask.remote(question))
        self.limits = status.limits
        return status


class ReplicaPool:
    """Implements `EngineClient`. `on_lost` is called with the sequences that a lost replica had open."""

    status: LoopStatus

    def __init__(self, cluster: Cluster, on_report: OnReport, on_lost: Callable[[list[str]], None]) -> None:
        self.failure: EngineError | None = None
        self.links: list[ReplicaLink] = []
        self._on_report, self._on_lost = on_report, on_lost
        self._cluster = cluster
        self._tasks: list[asyncio.Task[None]] = []
        self._history: list[Question] = []  # what a new replica must be asked to catch up with the others
        self._asking = asyncio.Lock()  # so that none joins between a question and its entry in the history
        self._total = Stats()

    async def connect(self) -> None:
        self._started: asyncio.Future[None] = asyncio.Future()
        self._tasks = [asyncio.create_task(self._keep_running()) for _ in range(self._cluster.count)]
        await self._started

    def check_health(self) -> None:
        if not self.links:
            raise EngineError(NO_REPLICA)

    def send(self, command: Command, at_once: bool = False) -> None:
        if isinstance(command, AddRequests):
            for link, request in place(command.requests, self.links):
                link.send(command._replace(requests=[request]))
            return
        for link in self.links:
            if command.id in link.open:
                link.send(command)

    async def ask(self, question: Question) -> LoopStatus:
        """Asks every replica. One that dies meanwhile does not count."""
        async with self._asking:
            answers = await asyncio.gather(*(link.ask(question) for link in self.links), return_exceptions=True)
            for answer in answers:
                if isinstance(answer, BaseException) and not isinstance(answer, EngineError):
                    raise answer
            if not (statuses := [each for each in answers if isinstance(each, LoopStatus)]):
                raise EngineError(NO_REPLICA)
            if isinstance(question, PrepareToServe) or (isinstance(question, Reconfigure) and question.values):
                self._history.append(question)
        smallest = min(statuses, key=lambda each: each.limits.max_seq_len)
        self.status = smallest._replace(settings=smallest.settings | {"replicas": len(statuses)})
        return self.status

    async def close(self) -> None:
        self.failure = self.failure or EngineError("The engine has been closed.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._cluster.close()

    async def _keep_running(self) -> None:
        """Run one replica, and another each time that it is lost."""
        while not self.failure:
            actor = self._cluster.start_replica()
            try:
                await self._run(actor)
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                told = cause if isinstance(cause, InflightError) else EngineError(f"{type(cause).__name__}.")
                if not self._started.done():
                    self._started.set_exception(told)
                    self.failure = EngineError(str(told))
                elif not self.failure:
                    logger.warning("A replica was lost: %s", told)
            finally:
                self._cluster.kill(actor)
            await asyncio.sleep(RESTART_SECONDS)

    async def _run(self, actor: Any) -> None:
        """Ends only with an error."""
        link = ReplicaLink(actor, await result_of(actor.connect.remote()), self._cluster.settings.prefix_cache)
        async with self._asking, asyncio.timeout(SILENCE_SECONDS):
            for question in self._history:
                await link.ask(question)
            self.links.append(link)
        try:
            if len(self.links) == self._cluster.count and not self._started.done():
                self._started.set_result(None)
            async with asyncio.TaskGroup() as both:
                both.create_task(link.keep_sending())
                while link.stats.failed_steps <= FAILED_STEPS_TOLERATED:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        self._report(link, await result_of(actor.reports.remote()))
                    await asyncio.sleep(REPORT_GAP_SECONDS)
                raise EngineError(f"Its last {link.stats.failed_steps} steps failed.")
        finally:
            self.links.remove(link)
            emptied = replace(link.stats, queue_cause=None, **dict.fromkeys(GAUGES, 0))  # type: ignore[arg-type]
            self._report(link, [Report((), emptied)])
            self._on_lost(list(link.open))
            with contextlib.suppress(InflightError, TimeoutError):  # so that its step log is written whole
                await asyncio.wait_for(result_of(actor.close.remote()), EXIT_SECONDS + 1)

    def _report(self, link: ReplicaLink, reports: list[Report]) -> None:
        for report in reports:
            for update in report.updates:
                link.hear(update)
            self._add_to_total(link, report.stats)
            self._on_report(Report(report.updates, self._total))

    def _add_to_total(self, link: ReplicaLink, stats: Stats) -> None:
        """By differences, so that the counters keep what lost replicas did."""
        total, before, link.stats = self._total, link.stats, stats
        waited = Counter(total.waited_ms)
        waited.update({cause: ms - before.waited_ms.get(cause, 0) for cause, ms in stats.waited_ms.items()})
        sums = {name: getattr(total, name) + getattr(stats, name) - getattr(before, name) for name in SUMMED}
        cause = next((each.stats.queue_cause for each in self.links if each.stats.queue_cause), None)
        self._total = replace(stats, **sums, waited_ms=dict(waited), queue_cause=cause)
