"""`AsyncEngine` over replicas. Text, keys, limits and metrics stay in the one frontend."""

import time

from inflight.engine.async_engine import AsyncEngine
from inflight.engine.settings import EngineSettings
from inflight.errors import EngineError
from inflight.replicas.pool import Pool

RESENDS = 2  # a request that kills whatever runs it must not go on for ever


class ReplicatedEngine(AsyncEngine):
    _process: Pool

    def __init__(self, settings: EngineSettings, replicas: int, ray_address: str | None = None) -> None:
        self._replicas, self._ray_address = replicas, ray_address
        super().__init__(settings)

    def _start(self) -> Pool:
        return Pool(self.settings.for_loop(), self._replicas, self._ray_address, self._on_report, self._on_lost)

    @property
    def engines(self) -> int:
        return len(self._process.links)

    def queue_is_full(self, size: int) -> bool:
        return self.engines > 0 and super().queue_is_full(size)

    def check_health(self) -> None:
        self._process.check_health()  # a replica whose steps fail is replaced

    def _on_lost(self, ids: list[str]) -> None:
        """Ray resends nothing that a dead replica had accepted. What no caller has seen yet can start again."""
        for id in ids:
            if id not in self._open:
                continue
            choice, generation = self._open[id]
            if self.engines and not self.failure and choice.restarts < RESENDS and generation.restart(choice):
                self._process.tell("add", [choice.request], time.monotonic())
            else:
                generation.abort(EngineError("The replica that ran this request died. Send it again."))
