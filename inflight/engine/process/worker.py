"""The engine's own process: it runs the loop, and exchanges one message with the frontend each step.

The frontend sends a list of calls. The worker sends (updates, stats, replies), each reply a call's number and its
result or error. It sends one at least every second, so that the frontend can tell when it is stuck.
"""

import contextlib
import os
import select
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from inflight.engine.build import LoopSettings, build_loop
from inflight.engine.grammars.fork_server import Vocabulary
from inflight.engine.grammars.pool import GrammarPool
from inflight.engine.process.channel import Call, Unpacker, pack
from inflight.engine.process.child import join_parent
from inflight.engine.process.gc_tuning import tune_gc
from inflight.errors import InflightError, RequestError
from inflight.scheduler.request import FinishReason, Request, Update
from inflight.scheduler.settings import Limits
from inflight.scheduler.stats import Stats

HEARTBEAT_SECONDS = 1.0
# Tuples pickle several times faster.
_update_row, _stats_row = (attrgetter(*(each.name for each in fields(kind))) for kind in (Update, Stats))


class Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._inbox = select.poll()
        self._inbox.register(channel, select.POLLIN)
        self._unpacker = Unpacker()
        self._vocabulary: Vocabulary | None = None
        self._grammars = GrammarPool(lambda: self._vocabulary)
        self._updates: list[Update] = []
        self._last_stats: tuple[Any, ...] = ()
        self._last_sent = 0.0

    def run(self) -> None:
        """Until the frontend closes the channel. Its first call is `start`."""
        timeout = HEARTBEAT_SECONDS
        while True:
            self._receive(timeout)
            if not hasattr(self, "_loop"):
                continue
            if self._updates:  # sequences that were ended need not wait for a step
                self._report()
            if self._loop.has_work:
                self._updates = self._loop.step()
                self._report()
            if time.monotonic() - self._last_sent >= HEARTBEAT_SECONDS:
                self._send((), None, ())
            timeout = HEARTBEAT_SECONDS
            if self._loop.has_work:
                timeout = min(timeout, max(0.0, (self._loop.wake_time or 0) - time.monotonic()))

    def start(self, settings: LoopSettings) -> Limits:
        self._loop = build_loop(settings, self._grammars, _die)
        self._report()
        return self._loop.limits

    def learn(self, vocabulary: Vocabulary | None) -> str:
        """Make ready for grammars before any stream could stall. Returns what the model runs on."""
        self._vocabulary = vocabulary
        with contextlib.suppress(RequestError):  # a request that needs it will be told
            self._grammars.start()
        tune_gc()
        return self._loop.runner.description

    def add(self, requests: Sequence[Request], arrival: float) -> None:
        for request in requests:
            try:
                self._loop.add(request, arrival)
            except RequestError as error:  # the settings changed while it was on its way
                self._updates.append(Update(request.id, (), finish_reason="error", error=error))

    def end(self, id: str, reason: FinishReason) -> None:
        if update := self._loop.end(id, reason):
            self._updates.append(update)

    def reconfigure(self, values: dict[str, Any]) -> dict[str, Any]:
        return self._loop.reconfigure(values)

    def reset_prefix_cache(self) -> None:
        self._loop.reset_prefix_cache()
        self._report()

    def close(self) -> None:
        if hasattr(self, "_loop"):
            self._loop.close()

    def _receive(self, timeout: float) -> None:
        while self._inbox.poll(timeout * 1000):
            if not (data := self._channel.recv(1 << 18)):
                raise ConnectionResetError
            for calls in self._unpacker.feed(data):
                for call in calls:
                    self._obey(call)
            timeout = 0

    def _obey(self, call: Call) -> None:
        try:
            result = getattr(self, call.method)(*call.arguments)
        except InflightError as error:
            result = error
        if call.number is not None:
            self._send((), None, [(call.number, result)])

    def _report(self) -> None:
        stats = _stats_row(self._loop.stats())
        if self._updates or stats != self._last_stats:
            self._send(list(map(_update_row, self._updates)), stats, ())
            self._updates, self._last_stats = [], stats

    def _send(self, *message: Any) -> None:
        self._channel.sendall(pack(message))
        self._last_sent = time.monotonic()


def _die(reason: str) -> None:
    """The frontend then fails every open request, even if a step here waits for ever."""
    print(f"inflight: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    worker = Worker(join_parent())
    with contextlib.suppress(ConnectionError):
        worker.run()
    worker.close()
    sys.stdout.flush()
    os._exit(0)  # tearing torch down would only keep the frontend waiting


if __name__ == "__main__":
    main()
