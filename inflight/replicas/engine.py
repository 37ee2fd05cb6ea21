"""`AsyncEngine` over replicas. Text, keys, limits and metrics stay in the one frontend."""

import time

from inflight.engine.async_engine import AsyncEngine
from inflight.engine.process.messages import AddRequests
from inflight.engine.settings import EngineSettings
from inflight.errors import EngineError
from inflight.replicas.cluster import Cluster
from inflight.replicas.pool import ReplicaPool

RESENDS = 2  # a request that kills whatever runs it must not go on for ever


class ReplicatedEngine(AsyncEngine):
    _client: ReplicaPool

    def __init__(self, settings: EngineSettings, replicas: int, ray_address: str | None = None) -> None:
        self._cluster = Cluster(settings.for_loop(), replicas, ray_address)
        super().__init__(settings)

    def _start(self) -> ReplicaPool:
        return ReplicaPool(self._cluster, self._on_report, self._on_lost)

    @property
    def engines(self) -> int:
        return len(self._client.links)

    def queue_is_full(self, size: int) -> bool:
        return self.engines > 0 and super().queue_is_full(size)

    def check_health(self) -> None:
        self._client.check_health()  # failed steps do not count, since their replica is replaced

    def _on_lost(self, ids: list[str]) -> None:
        """A sequence can start again on another replica if its caller has seen nothing of it yet."""
        for id in ids:
            if id not in self._open:
                continue
            choice, call = self._open[id]
            if self.engines and not self.failure and choice.restarts < RESENDS and call.restart(choice):
                self._client.send(AddRequests([choice.request], time.monotonic()))
            else:
                call.abort(EngineError("The replica that ran this request died. Send it again."))
