"""The Ray actor: it runs an engine's process, and relays messages between that and the frontend."""

import asyncio
import time
from collections.abc import Sequence

from inflight.engine.build import LoopSettings
from inflight.engine.loop import LoopStatus
from inflight.engine.process.client import EngineProcess
from inflight.engine.process.messages import AddRequests, Command, Question, Report

POLL_SECONDS = 1


class Replica:
    def __init__(self, settings: LoopSettings) -> None:
        self._reports: list[Report] = []
        self._changed = asyncio.Event()
        self._process = EngineProcess(settings, self._on_report, lambda _: self._changed.set())

    async def connect(self) -> LoopStatus:
        await self._process.connect()
        return self._process.status

    async def send(self, commands: Sequence[Command]) -> None:
        now = time.monotonic()  # the frontend's clock may be another machine's
        for command in commands:
            self._process.send(command._replace(arrival=now) if isinstance(command, AddRequests) else command)

    async def ask(self, question: Question) -> LoopStatus:
        return await self._process.ask(question)

    async def reports(self) -> list[Report]:
        """Those since the last call. It waits up to a second for one, and raises if the engine is dead or suspended."""
        if not self._reports:
            self._process.check_health()
            self._changed.clear()
            timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._changed.set)
            await self._changed.wait()
            timer.cancel()
        reports, self._reports = self._reports, []
        return reports

    async def close(self) -> None:
        await self._process.close()

    def _on_report(self, report: Report) -> None:
        self._reports.append(report)
        self._changed.set()
