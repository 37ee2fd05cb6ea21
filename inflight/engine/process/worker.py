"""The engine's own process: it runs the loop, and exchanges one message with the frontend each step."""

import contextlib
import os
import select
import sys
import time
from typing import assert_never

from inflight.engine.build import LoopSettings, build_loop
from inflight.engine.grammars.messages import Vocabulary
from inflight.engine.grammars.pool import GrammarPool
from inflight.engine.process import messages
from inflight.engine.process.channel import Channel
from inflight.engine.process.child import join_parent
from inflight.engine.process.gc_tuning import tune_gc
from inflight.engine.process.messages import FromEngine, Question, Report, ToEngine
from inflight.errors import InflightError, RequestError
from inflight.scheduler.request import Request, Update
from inflight.scheduler.stats import Stats

HEARTBEAT_SECONDS = 1.0


class Worker:
    def __init__(self, channel: Channel[FromEngine, ToEngine], settings: LoopSettings) -> None:
        self._channel = channel
        self._inbox = select.poll()
        self._inbox.register(channel.socket, select.POLLIN)
        self._vocabulary: Vocabulary | None = None
        self._grammars = GrammarPool(lambda: self._vocabulary)
        self.loop = build_loop(settings, self._grammars, _die)
        self._updates: list[Update] = []
        self._last_stats, self._last_report = Stats(), 0.0

    def run(self) -> None:
        """Until the frontend closes the channel."""
        self._report()
        self._channel.send(self.loop.status())
        while True:
            timeout = HEARTBEAT_SECONDS
            if self.loop.has_work:
                timeout = min(timeout, max(0.0, (self.loop.wake_time or 0) - time.monotonic()))
            self._receive(timeout)
            if self._updates:  # sequences that were ended need not wait for a step
                self._report()
            if self.loop.has_work:
                self._updates = self.loop.step()
            self._report()

    def _receive(self, timeout: float) -> None:
        while self._inbox.poll(timeout * 1000):
            timeout = 0
            for message in (each for batch in self._channel.receive_ready() for each in batch):
                match message:
                    case messages.AddRequests(requests, arrival):
                        for request in requests:
                            self._add(request, arrival)
                    case messages.EndSequence(id, reason):
                        if update := self.loop.end(id, reason):
                            self._updates.append(update)
                    case _:
                        self._answer(message)

    def _add(self, request: Request, arrival: float) -> None:
        try:
            self.loop.add(request, arrival)
        except RequestError as error:  # the settings changed while it was on its way
            self._updates.append(Update(request.id, (), finish_reason="error", error=error))

    def _answer(self, question: Question) -> None:
        match question:
            case messages.PrepareToServe(vocabulary):
                self._vocabulary = vocabulary
                with contextlib.suppress(RequestError):  # a request that needs a grammar will get this error
                    self._grammars.start()  # now, since later it would stall the streams
                tune_gc()
            case messages.Reconfigure(values):
                try:
                    self.loop.reconfigure(values)
                except InflightError as error:
                    self._channel.send(error)
                    return
            case messages.ResetPrefixCache():
                self.loop.reset_prefix_cache()
            case _:
                assert_never(question)
        self._report()
        self._channel.send(self.loop.status())

    def _report(self) -> None:
        stats, now = self.loop.stats(), time.monotonic()
        if self._updates or stats != self._last_stats or now - self._last_report >= HEARTBEAT_SECONDS:
            self._channel.send(Report(self._updates, stats))
            self._updates, self._last_stats, self._last_report = [], stats, now


def _die(reason: str) -> None:
    """The frontend then fails every open request, even if a step here waits for ever."""
    print(f"inflight: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


def _serve(channel: Channel[FromEngine, ToEngine]) -> None:
    settings = Channel[None, LoopSettings](channel.socket).receive()  # nothing follows until they are answered
    try:
        worker = Worker(channel, settings)
    except InflightError as error:
        channel.send(error)
        return
    with contextlib.closing(worker.loop):
        worker.run()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _serve(Channel(join_parent()))
    sys.stdout.flush()
    os._exit(0)  # tearing torch down would only keep the frontend waiting
