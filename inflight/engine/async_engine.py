"""The engine for servers: the loop runs in its own process, and text is handled here."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

from inflight.engine.frontend.calls import Call, OpenSequences
from inflight.engine.frontend.choice import Choice
from inflight.engine.frontend.encoders import Embedding, EncoderFrontend, Overflow, Ranked
from inflight.engine.frontend.frontend import Frontend, Prompt, RequestOptions
from inflight.engine.outputs import Output
from inflight.engine.process.client import EngineClient, EngineProcess
from inflight.engine.process.messages import (
    AddRequests,
    EndSequence,
    PrepareToServe,
    Reconfigure,
    Report,
    ResetPrefixCache,
)
from inflight.engine.settings import EngineSettings
from inflight.errors import EngineError
from inflight.params import SamplingParams
from inflight.scheduler.request import FinishReason
from inflight.scheduler.stats import Stats

T = TypeVar("T")
# Work on an input of up to this many bytes is quicker than a hand-over to a thread. Long inputs have threads of
# their own, so that they never hold up the others.
SHORT_INPUT, LONG_INPUT = 2 << 10, 64 << 10
FAILED_STEPS_TOLERATED = 2  # in a row


class AsyncCall(Call):
    _waiter: asyncio.Future[None] | None = None

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()  # which is a system call, and every token waits

    async def read(self, whole: bool = False) -> list[Output]:
        """Wait for deltas, or for `whole` answers. Empty once all have finished."""
        while not (taken := self.take(whole) if self._unread or self._error else []) and self.unfinished:
            self._waiter = self._event_loop.create_future()
            await self._waiter
        return taken

    async def begun(self) -> None:
        """Wait for the first delta and leave it unread, or raise the error that comes instead."""
        while not self._unread and self.unfinished:
            self._waiter = self._event_loop.create_future()
            await self._waiter
        if self._error and not self._unread:
            raise self._error

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class AsyncEngine:
    """Use it in `async with`. Its process starts loading the model as soon as it is constructed."""

    frontend: Frontend  # once started
    description: str  # once started: the device and the precision

    def __init__(self, model: str | EngineSettings | None = None, **settings: Any) -> None:
        self.settings = EngineSettings.given(model, settings)
        self.stats = Stats()
        self.watchers: list[Callable[[Stats], None]] = []  # called after every step
        self._open = OpenSequences()
        self._threads, self._long_threads = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
        self._client = self._start()

    def _start(self) -> EngineClient:
        return EngineProcess(self.settings.for_loop(), self._on_report, self.abort_all)

    @property
    def engines(self) -> int:
        """How many loops serve, each with seats and a queue of its own."""
        return 1

    async def __aenter__(self) -> Self:
        try:
            self.frontend = await asyncio.to_thread(Frontend, self.settings, lambda: self._client.status)
            vocabulary = self.frontend.vocabulary()
            await self._client.connect()
            self.description = (await self._client.ask(PrepareToServe(vocabulary))).description
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for threads in (self._threads, self._long_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        await self._client.close()

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        options: RequestOptions | None = None,
        adapter: str | None = None,
    ) -> AsyncIterator[Output]:
        """What is new of each choice, as it comes. Closing or cancelling the iterator aborts the request."""
        frontend = self.frontend.for_adapter(adapter)
        tokens = await self.off_loop(len(prompt), lambda: frontend.encode(prompt))
        choices = frontend.choices([tokens], params or SamplingParams(), _one_call(options))
        async with aclosing(self._run(choices)) as outputs:
            async for delta in outputs:
                yield delta

    async def embed(
        self, inputs: Prompt | Sequence[Prompt], overflow: Overflow = "refuse", dimensions: int | None = None
    ) -> list[Embedding]:
        encoder = EncoderFrontend(self.frontend, overflow, _one_call())
        encoding = await asyncio.to_thread(encoder.embed, inputs, dimensions)
        return encoding.embeddings([output async for output in self._run(encoding.choices)])

    async def rerank(
        self, query: str, documents: Sequence[str], overflow: Overflow = "refuse", top_n: int | None = None
    ) -> list[Ranked]:
        encoder = EncoderFrontend(self.frontend, overflow, _one_call())
        encoding = await asyncio.to_thread(encoder.rerank, query, documents, top_n)
        return encoding.ranking([output async for output in self._run(encoding.choices)])

    async def _run(self, choices: Sequence[Choice]) -> AsyncGenerator[Output, None]:
        call = self.submit(choices)
        try:
            while batch := await call.read():
                for delta in batch:
                    yield delta
        finally:
            call.abort()

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        """Do `work` on an input of `size` bytes, such as tokenizing it, without delaying any stream."""
        if size <= SHORT_INPUT:
            return work()
        threads = self._threads if size <= LONG_INPUT else self._long_threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def submit(self, choices: Sequence[Choice], max_bytes: float = math.inf) -> AsyncCall:
        """Queue what `frontend.choices` made. The caller reads the result to its end, or aborts it."""
        self._client.check_health()
        idle = not self._open  # then no other request can be about to join this one
        self._client.send(AddRequests([choice.request for choice in choices], time.monotonic()), at_once=idle)
        return AsyncCall(choices, self._open, self._end, max_bytes)

    def queue_is_full(self, size: int) -> bool:
        """Counts the sequences beyond the seats, and those that the loop has kept waiting for another cause."""
        beyond_seats = len(self._open) - self.engines * self.frontend.limits.max_batch_size
        kept_waiting = min(self.stats.waiting, len(self._open))
        return beyond_seats >= self.engines * size or kept_waiting >= self.engines * max(size, 1)

    def abort_all(self, reason: str) -> None:
        self._open.abort_all(lambda: EngineError(reason))

    async def reconfigure(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Change the policy or budgets while serving. Returns the settings in force."""
        return (await self._client.ask(Reconfigure(dict(values)))).settings

    async def reset_prefix_cache(self) -> None:
        await self._client.ask(ResetPrefixCache())

    @property
    def failure(self) -> EngineError | None:
        """Set once the engine is gone for good."""
        return self._client.failure

    def check_health(self) -> None:
        self._client.check_health()
        if self.stats.failed_steps > FAILED_STEPS_TOLERATED:
            raise EngineError(f"The last {self.stats.failed_steps} steps failed. The server's log says why.")

    def _end(self, id: str, reason: FinishReason) -> None:
        self._client.send(EndSequence(id, reason))

    def _on_report(self, report: Report) -> None:
        self._open.deliver(report.updates)
        stepped, self.stats = report.stats.steps != self.stats.steps, report.stats
        for watcher in self.watchers if stepped else ():
            watcher(self.stats)


def _one_call(options: RequestOptions | None = None) -> RequestOptions:
    """Names the sequences as one call, so that they cannot keep a newcomer from a seat."""
    return replace(options or RequestOptions(), call=secrets.token_hex(8))
