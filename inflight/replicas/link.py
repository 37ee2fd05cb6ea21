"""The frontend's end of one replica."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from inflight.errors import EngineError
from inflight.replicas.placement import Place
from inflight.scheduler.settings import Limits
from inflight.scheduler.stats import Stats


async def reports_of(handle: Any, name: str) -> AsyncGenerator[Any, None]:
    """Ends only with an error. Leaving it ends the replica, which Ray then replaces."""
    stream = handle.options(stream=True).reports.remote(name)
    try:
        async for message in stream:
            if isinstance(message, Exception):
                raise message
            yield message
    finally:
        stream.cancel()


class Link(Place):
    def __init__(self, handle: Any, name: str, limits: Limits, caches: bool) -> None:
        super().__init__(limits, caches)
        self.stats = Stats()
        self._handle, self._name = handle, name
        self._outbox: list[tuple[Any, ...]] = []
        self._due = asyncio.Event()
        self._gone: asyncio.Future[EngineError] = asyncio.get_running_loop().create_future()

    def tell(self, method: str, *arguments: Any) -> None:
        self._outbox.append((method, *arguments))
        self._due.set()

    async def send(self) -> None:
        """One message at a time, so that calls keep their order, and travel together when they come fast."""
        try:
            while await self._due.wait():
                self._due.clear()
                calls, self._outbox = self._outbox, []
                await self._handle.tell.remote(self._name, calls)
        finally:
            self._gone.set_result(EngineError("The replica has gone."))

    async def ask(self, method: str, *arguments: Any) -> Any:
        """The result or the error. Ray would hold the call for as long as it has no replica at all."""
        call = asyncio.ensure_future(self._handle.ask.remote(self._name, method, *arguments))
        try:
            await asyncio.wait([call, self._gone], return_when=asyncio.FIRST_COMPLETED)
            return (self._gone if not call.done() else call).result()
        except Exception as error:
            return EngineError(f"A replica did not answer: {type(error).__name__}.")
        finally:
            call.cancel()
