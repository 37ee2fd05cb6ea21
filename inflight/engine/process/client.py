"""The frontend's handle on the engine's process."""

import asyncio
import contextlib
import pickle
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import psutil

from inflight.engine.build import LoopSettings
from inflight.engine.loop import LoopStatus
from inflight.engine.process.channel import Channel, pack
from inflight.engine.process.child import spawn
from inflight.engine.process.messages import Command, FromEngine, Question, Report, ToEngine
from inflight.errors import EngineError, InflightError

EXIT_SECONDS = 3
OVERDUE_SECONDS = 1.5  # a heartbeat has been missed
QUIET_SECONDS = 0.25  # a process that has sent something within this time is not suspended
OnReport = Callable[[Report], None]


class EngineClient(Protocol):
    """Where a frontend's sequences run: one process, or replicas."""

    failure: EngineError | None  # set once it is gone for good
    status: LoopStatus  # as of the last answer

    async def connect(self) -> None: ...  # waits until the model is loaded
    def check_health(self) -> None: ...
    def send(self, command: Command, at_once: bool = False) -> None: ...
    async def ask(self, question: Question) -> LoopStatus: ...
    async def close(self) -> None: ...


class EngineProcess(asyncio.Protocol):
    """Implements `EngineClient`. It starts loading at once."""

    status: LoopStatus

    def __init__(self, settings: LoopSettings, on_report: OnReport, on_death: Callable[[str], None]) -> None:
        self.failure: EngineError | None = None
        self._on_report, self._on_death = on_report, on_death
        self._answers: deque[asyncio.Future[LoopStatus]] = deque()  # in the order of their questions
        self._outbox: list[Command | Question] = []
        self._transport: asyncio.Transport | None = None
        self._step_timeout = settings.step_timeout
        self._silent_seconds, self._last_heard = 0, time.monotonic()
        _check_policy_can_be_sent(settings)
        self.child, end = spawn("inflight.engine.process.worker")
        self._channel = Channel[ToEngine, FromEngine](end)
        Channel[LoopSettings, None](end).send(settings)

    async def connect(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._answers.append(loaded := self._event_loop.create_future())
        self._transport, _ = await self._event_loop.create_unix_connection(lambda: self, sock=self._channel.socket)
        self.status = await loaded
        self._watch()

    def check_health(self) -> None:
        if self.failure:
            raise EngineError(str(self.failure))
        if (silence := time.monotonic() - self._last_heard) < QUIET_SECONDS:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            engine = psutil.Process(self.child.pid)
            ranks = engine.children() if silence > OVERDUE_SECONDS else []  # listing them takes milliseconds
            if any(each.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) for each in (engine, *ranks)):
                raise EngineError("The engine's process is suspended.")

    def _watch(self) -> None:
        """Runs every second. It counts its runs, since the clock would also count a suspension of the whole server."""
        self._silent_seconds += 1
        if self._silent_seconds > self._step_timeout + 1:
            self._fail(f"The engine has been stuck for {self._step_timeout:g} s (--step-timeout).")
            self.child.kill()
        if not self.failure:
            self._event_loop.call_later(1, self._watch)

    def send(self, command: Command | Question, at_once: bool = False) -> None:
        """Commands from one turn of the event loop travel together, unless one is wanted `at_once`."""
        self._outbox.append(command)
        if at_once:
            self._flush()
        elif len(self._outbox) == 1:
            self._event_loop.call_soon(self._flush)

    async def ask(self, question: Question) -> LoopStatus:
        if self.failure:
            raise EngineError(str(self.failure))
        self._flush()
        self.send(question, at_once=True)  # by itself, so that one that cannot be pickled raises here and loses nothing
        self._answers.append(self._event_loop.create_future())
        self.status = await self._answers[-1]
        return self.status

    async def close(self) -> None:
        self._fail("The engine has been closed.")
        if self._transport:
            self._transport.abort()
        else:  # it may be in the middle of loading
            self._channel.socket.close()
            self.child.kill()
        try:
            await asyncio.to_thread(self.child.communicate, timeout=EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()

    def data_received(self, data: bytes) -> None:
        self._silent_seconds, self._last_heard = 0, time.monotonic()
        for message in self._channel.feed(data):
            if isinstance(message, Report):
                self._on_report(message)
            elif self._answers:
                self._settle(message)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.failure:
            self._fail(f"The engine's process died{_cause_of_death(self.child)}.")

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        if batch and self._transport and not self.failure:
            self._transport.write(pack(batch))

    def _settle(self, result: LoopStatus | InflightError) -> None:
        if (answer := self._answers.popleft()).cancelled():
            return
        if isinstance(result, InflightError):
            answer.set_exception(result)
        else:
            answer.set_result(result)

    def _fail(self, message: str) -> None:
        if self.failure is None:
            self.failure = EngineError(message)
            while self._answers:
                self._settle(EngineError(message))
            self._on_death(message)


def _cause_of_death(child: "subprocess.Popen[bytes]") -> str:
    try:
        status = child.wait(1)
    except subprocess.TimeoutExpired:
        return ""
    if status == -signal.SIGKILL:
        return " of SIGKILL, which is how the system ends a process for want of memory"
    return f" of signal {-status} ({signal.strsignal(-status)})" if status < 0 else ". Its log says why"


def _check_policy_can_be_sent(settings: LoopSettings) -> None:
    advice = "The engine runs in another process, which cannot import this policy: give it as 'FILE.py:CLASS'."
    if getattr(settings.policy, "__module__", None) == "__main__":
        raise InflightError(advice)
    try:
        pack(settings.policy)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InflightError(advice) from error
