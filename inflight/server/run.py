"""A server's life: ready, serving, draining, gone."""

import asyncio
import functools
import ipaddress
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from inflight.engine.async_engine import AsyncEngine
from inflight.engine.process.gc_tuning import tune_gc
from inflight.host import allow_many_connections
from inflight.server.app import build_app
from inflight.server.common.service import Service
from inflight.server.connection import Connection
from inflight.server.listener import BACKLOG, listen
from inflight.server.settings import ServerSettings

FLUSH_SECONDS = 1  # for error events to reach their clients
# Longer than clients and load balancers keep an idle connection, so that none sends into one that is closing.
KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    """On a signal uvicorn stops accepting, and waits for open requests. At the deadline they get an error."""

    def __init__(self, config: uvicorn.Config, engine: AsyncEngine, deadline: float) -> None:
        super().__init__(config)
        self._engine = engine
        self._deadline = deadline

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = 0 if self._engine.failure else self._deadline
        later = asyncio.get_running_loop().call_later
        later(deadline, self._engine.abort_all, "The server is shutting down.")
        later(deadline + FLUSH_SECONDS, self._drop_clients)
        await super().shutdown(sockets)

    def _drop_clients(self) -> None:
        self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def run_server(engine: AsyncEngine, settings: ServerSettings, listener: socket.socket) -> None:
    """Serve until a signal comes. Raises if the engine cannot start, or dies."""
    host, port = listener.getsockname()[:2]
    async with engine:
        app = build_app(Service(engine, settings), on_loopback=ipaddress.ip_address(host).is_loopback)
        allow_many_connections()
        tune_gc()
        listen(listener, settings)
        server = Server(_config(app, settings), engine, settings.shutdown_timeout)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)  # or uvicorn would die of the signal once it has drained
        address = f"[{host}]" if ":" in host else host
        frontend = engine.frontend
        cache = "" if frontend.config.head else f", with a cache of {frontend.limits.kv_cache_tokens:,} tokens,"
        about = f"{settings.model_names[0]} on {engine.description}{cache}"
        print(f"Serving {about} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        await server.serve([listener])
        if engine.failure:
            raise engine.failure


def _config(app: ASGIApp, settings: ServerSettings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=functools.partial(Connection, stall_timeout=settings.stall_timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
