"""The replicas as one engine process: calls go to the right ones, and their reports are merged."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from inflight.engine.async_engine import FAILED_STEPS_TOLERATED
from inflight.engine.build import LoopSettings
from inflight.engine.process.client import OnReport
from inflight.errors import EngineError, InflightError
from inflight.replicas.cluster import Deployment
from inflight.replicas.link import Link, reports_of
from inflight.replicas.placement import pieces, place
from inflight.scheduler.request import Update
from inflight.scheduler.settings import Limits
from inflight.scheduler.stats import Stats

logger = logging.getLogger(__name__)
HELLO_SECONDS, HELLO_TIMEOUT_SECONDS = 0.5, 10
NO_REPLICA = "No replica is running. Try again shortly."
GAUGES = ("running", "waiting", "blocks", "blocks_used", "blocks_cached")
# The other fields of Stats tell of the last step, on whichever replica.
SUMMED = [each.name for each in fields(Stats) if each.type is int and not each.name.startswith(("step_", "failed_"))]


class Pool:
    """Implements `Peer`. `on_lost` hears which sequences a replica took with it."""

    def __init__(
        self,
        settings: LoopSettings,
        count: int,
        address: str | None,
        on_report: OnReport,
        on_lost: Callable[[list[str]], None],
    ) -> None:
        self.failure: EngineError | None = None
        self.links: list[Link] = []
        self._settings, self._count, self._address = settings, count, address
        self._on_report, self._on_lost = on_report, on_lost
        self._deployment: Deployment | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by replica, and under "" the one that finds them
        self._setup_calls: list[tuple[Any, ...]] = []  # the calls that a new replica has missed
        self._total = Stats()

    async def connect(self) -> Limits:
        """Wait until every replica has loaded the model."""
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._deployment = Deployment(self._settings, self._count, self._address)
        self._tasks[""] = asyncio.create_task(self._discover(self._deployment))
        await self._started
        return min((link.limits for link in self.links), key=lambda limits: limits.max_seq_len)

    def check_health(self) -> None:
        if not self.links:
            raise EngineError(NO_REPLICA)

    def tell(self, method: str, *arguments: Any) -> None:
        if method == "add":
            for link, request in place(arguments[0], self.links):
                link.tell("add", [request])
        for link in self.links if method == "end" else ():
            if arguments[0] in link.open:
                link.tell(method, *arguments)

    def flush(self) -> None:
        """Each link sends as soon as it can."""

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Of all. One that dies meanwhile does not count."""
        results = await asyncio.gather(*(link.ask(method, *arguments) for link in self.links))
        if not (results := [each for each in results if not isinstance(each, EngineError)]):
            raise EngineError(NO_REPLICA)
        if error := next((each for each in results if isinstance(each, Exception)), None):
            raise error
        if method == "learn" or (method == "reconfigure" and arguments[0]):
            self._setup_calls.append((method, *arguments))
            for link in self.links if method == "reconfigure" else ():  # one may have joined meanwhile
                link.tell(method, *arguments)
                link.limits = replace(link.limits, max_batch_size=results[0]["max_batch_size"])
        if method == "reconfigure":
            return min(results, key=lambda each: each["max_seq_len"]) | {"replicas": len(results)}
        return results[0]

    async def close(self) -> None:
        self.failure = self.failure or EngineError("The engine has been closed.")
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        if deployment := self._deployment:
            self._deployment = None
            deployment.close()

    async def _discover(self, deployment: Deployment) -> None:
        while True:
            names = []
            with contextlib.suppress(Exception):  # Ray has no replica just now, or one is slow to answer
                hello = deployment.handle.broadcast("hello")
                names = await hello.results_async(timeout_s=HELLO_TIMEOUT_SECONDS, return_exceptions=True)
            for name in names:
                if isinstance(name, str) and name not in self._tasks:
                    self._tasks[name] = asyncio.create_task(self._follow(deployment.handle, name))
            if not names and (failure := await asyncio.to_thread(deployment.failure)):
                self.failure = EngineError(failure)
                self._complain(self.failure)
                return
            await asyncio.sleep(HELLO_SECONDS)

    async def _follow(self, handle: Any, name: str) -> None:
        """A replica's life."""
        link, reports = None, reports_of(handle, name)
        try:
            link = Link(handle, name, await anext(reports), self._settings.prefix_cache)
            for call in self._setup_calls:
                link.tell(*call)
            self.links.append(link)
            if len(self.links) >= self._count and not self._started.done():
                self._started.set_result(None)
            async with asyncio.TaskGroup() as both:
                both.create_task(link.send())
                await self._listen(link, reports)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._complain(cause if isinstance(cause, InflightError) else EngineError(f"{type(cause).__name__}."))
        finally:
            if link:
                self.links.remove(link)
                self._report(link, (), replace(link.stats, queue_cause=None, **dict.fromkeys(GAUGES, 0)))  # type: ignore[arg-type]
                self._on_lost(list(link.open))
            await reports.aclose()
            del self._tasks[name]

    async def _listen(self, link: Link, reports: AsyncIterator[Any]) -> None:
        async for batch in reports:
            for rows, stats in batch:
                self._report(link, rows, stats)
            if link.stats.failed_steps > FAILED_STEPS_TOLERATED:
                raise EngineError(f"Its last {link.stats.failed_steps} steps failed.")

    def _complain(self, error: InflightError) -> None:
        if self._started.done():
            logger.warning("A replica was lost: %s", error)
        else:
            self._started.set_exception(error)

    def _report(self, link: Link, rows: Sequence[tuple[Any, ...]], stats: Stats) -> None:
        for row in rows:
            update = Update(*row)
            if update.id not in link.open:
                continue
            request, output = link.open[update.id]
            output += update.tokens
            if update.finish_reason:
                link.remember(pieces(request, output))  # a conversation's next turn begins with all of this
                del link.open[update.id]
        total, before, link.stats = self._total, link.stats, stats
        waited = Counter(total.waited_ms)
        waited.update({cause: ms - before.waited_ms.get(cause, 0) for cause, ms in stats.waited_ms.items()})
        sums = {name: getattr(total, name) + getattr(stats, name) - getattr(before, name) for name in SUMMED}
        cause = next((each.stats.queue_cause for each in self.links if each.stats.queue_cause), None)
        self._total = replace(stats, **sums, waited_ms=dict(waited), queue_cause=cause)
        self._on_report(rows, self._total)
