"""What runs on Ray: an engine's process, and the relay between it and the frontend.

A message through Ray is dear, so all of a replica's sequences share one stream of reports. Every call but `hello`
begins with the name of the replica that it is meant for.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray.serve._private import replica as ray_replica

from inflight.engine.build import LoopSettings
from inflight.engine.process.client import EngineProcess
from inflight.errors import EngineError, InflightError

REPORT_GAP_SECONDS = 0.005  # quicker steps travel together
LEASE_SECONDS = 60  # without a word from the frontend, after which its replicas leave the cluster


class Replica:
    def __init__(self, settings: LoopSettings) -> None:
        _listen_on_node_alone()
        self._context = serve.get_replica_context()
        self._name = self._context.replica_id.unique_id
        self._reports: list[tuple[Any, ...]] = []
        self._news = asyncio.Event()
        self._last_hello = time.monotonic()
        self._attached = False
        if log := settings.step_log:
            settings = replace(settings, step_log=log.with_suffix(f".{self._name}{log.suffix}"))
        self._process = EngineProcess(settings, self._on_report, lambda _: self._news.set())

    async def hello(self) -> str | None:
        self._last_hello = time.monotonic()
        return None if self._process.failure else self._name

    async def reports(self, name: str) -> AsyncIterator[Any]:
        """The engine's limits, then lists of reports, then an error. The engine ends with this stream."""
        self._check_name(name)
        try:
            if self._attached:
                raise EngineError("Its first stream was lost.")
            self._attached = True
            yield await self._process.connect()
            while not self._process.failure:
                await self._news.wait()
                self._news.clear()
                reports, self._reports = self._reports, []
                yield reports
                await asyncio.sleep(REPORT_GAP_SECONDS)
            raise self._process.failure
        except InflightError as error:
            yield error
        finally:
            await self._process.close()

    async def tell(self, name: str, calls: Sequence[tuple[Any, ...]]) -> None:
        self._check_name(name)
        for method, *arguments in calls:
            arrival = [time.monotonic()] if method == "add" else []  # the frontend's clock may be another machine's
            self._process.tell(method, *arguments, *arrival)

    async def ask(self, name: str, method: str, *arguments: Any) -> Any:
        """Errors are results, since Ray would wrap them in a traceback."""
        self._check_name(name)
        try:
            return await self._process.ask(method, *arguments)
        except InflightError as error:
            return error

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if time.monotonic() - self._last_hello > LEASE_SECONDS:
            await asyncio.to_thread(serve.delete, self._context.app_name, _blocking=False)
        self._process.check_health()

    def _on_report(self, *report: Any) -> None:
        self._reports.append(report)
        self._news.set()

    def _check_name(self, name: str) -> None:
        if name != self._name:
            raise EngineError(f"Replica {name} has gone.")


def _listen_on_node_alone() -> None:
    """Once a replica is made, Serve opens a gRPC port for it on every interface, and has no setting for that."""
    add_port, address = ray_replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
