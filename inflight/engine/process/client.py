"""The frontend's handle on the engine's process."""

import asyncio
import itertools
import pickle
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import psutil

from inflight.engine.build import LoopSettings
from inflight.engine.process.channel import Call, Unpacker, pack
from inflight.engine.process.child import spawn
from inflight.errors import EngineError, InflightError
from inflight.scheduler.settings import Limits
from inflight.scheduler.stats import Stats

EXIT_SECONDS = 3
QUIET_SECONDS = 0.25  # a process that has spoken since is running
OnReport = Callable[[Sequence[tuple[Any, ...]], Stats], None]  # hears the updates, as rows


class Peer(Protocol):
    """Where a frontend's sequences run: one process, or replicas. It is told and asked methods of the `Worker`."""

    failure: EngineError | None

    async def connect(self) -> Limits: ...
    def check_health(self) -> None: ...
    def tell(self, method: str, *arguments: Any) -> None: ...
    def flush(self) -> None: ...
    async def ask(self, method: str, *arguments: Any) -> Any: ...
    async def close(self) -> None: ...


class EngineProcess(asyncio.Protocol):
    """Implements `Peer`. It starts loading at once."""

    def __init__(self, settings: LoopSettings, on_report: OnReport, on_death: Callable[[str], None]) -> None:
        self.failure: EngineError | None = None
        self._on_report, self._on_death = on_report, on_death
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._outbox: list[Call] = []
        self._unpacker = Unpacker()
        self._transport: asyncio.Transport | None = None
        self._step_timeout = settings.step_timeout
        self._silent_seconds, self._last_heard = 0, time.monotonic()
        start = _start_message(settings)
        self.child, self._socket = spawn("inflight.engine.process.worker")
        self._socket.sendall(start)

    async def connect(self) -> Limits:
        """Wait until the model is loaded."""
        self._event_loop = asyncio.get_running_loop()
        started = self._replies[0] = self._event_loop.create_future()
        self._transport, _ = await self._event_loop.create_unix_connection(lambda: self, sock=self._socket)
        limits: Limits = await started
        self._watch()
        return limits

    def check_health(self) -> None:
        if self.failure:
            raise EngineError(str(self.failure))
        silent = time.monotonic() - self._last_heard > QUIET_SECONDS
        if silent and psutil.Process(self.child.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            raise EngineError("The engine's process is suspended.")

    def _watch(self) -> None:
        """Counts its own calls rather than reading the clock, which runs on while the whole server is suspended."""
        self._silent_seconds += 1
        if self._silent_seconds > self._step_timeout + 1:
            self._fail(f"The engine has been stuck for {self._step_timeout:g} s (--step-timeout).")
            self.child.kill()
        if not self.failure:
            self._event_loop.call_later(1, self._watch)

    def tell(self, method: str, *arguments: Any, number: int | None = None) -> None:
        """Calls made in one turn of the event loop travel together, unless `flush` sends them sooner."""
        if not self._outbox:
            self._event_loop.call_soon(self.flush)
        self._outbox.append(Call(number, method, arguments))

    async def ask(self, method: str, *arguments: Any) -> Any:
        if self.failure:
            raise EngineError(str(self.failure))
        number = next(self._numbers)
        reply = self._replies[number] = self._event_loop.create_future()
        self.tell(method, *arguments, number=number)
        return await reply

    async def close(self) -> None:
        self._fail("The engine has been closed.")
        if self._transport:
            self._transport.abort()
        else:  # it may be in the middle of loading
            self._socket.close()
            self.child.kill()
        try:
            await asyncio.to_thread(self.child.communicate, timeout=EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()

    def data_received(self, data: bytes) -> None:
        self._silent_seconds, self._last_heard = 0, time.monotonic()
        for updates, stats, replies in self._unpacker.feed(data):
            if stats:
                self._on_report(updates, Stats(*stats))
            for number, result in replies:
                self._settle(number, result)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.failure:
            self._fail(f"The engine's process died{_cause_of_death(self.child)}.")

    def flush(self) -> None:
        calls, self._outbox = self._outbox, []
        if calls and self._transport and not self.failure:
            self._transport.write(pack(calls))

    def _settle(self, number: int, result: Any) -> None:
        reply = self._replies.pop(number, None)
        if reply is None or reply.done():
            return
        if isinstance(result, Exception):
            reply.set_exception(result)
        else:
            reply.set_result(result)

    def _fail(self, message: str) -> None:
        if self.failure is None:
            self.failure = EngineError(message)
            for number in list(self._replies):
                self._settle(number, EngineError(message))
            self._on_death(message)


def _cause_of_death(child: "subprocess.Popen[bytes]") -> str:
    try:
        status = child.wait(1)
    except subprocess.TimeoutExpired:
        return ""
    if status == -signal.SIGKILL:
        return " of SIGKILL, which is how the system ends a process for want of memory"
    return f" of signal {-status} ({signal.strsignal(-status)})" if status < 0 else ". Its log says why"


def _start_message(settings: LoopSettings) -> bytes:
    advice = "The engine runs in another process, which cannot import this policy: give it as 'FILE.py:CLASS'."
    if getattr(settings.policy, "__module__", None) == "__main__":
        raise InflightError(advice)
    try:
        return pack([Call(0, "start", (settings,))])
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InflightError(advice) from error
