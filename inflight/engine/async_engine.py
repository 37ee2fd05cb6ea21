"""The engine for servers: the loop runs in its own process, and text is handled here."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Self, TypeVar

from inflight.engine.frontend.choice import Choice
from inflight.engine.frontend.encoders import Embedding, EncoderFrontend, Overflow, Ranked
from inflight.engine.frontend.frontend import Frontend, Prompt, RequestOptions
from inflight.engine.outputs import Output, answer_bytes, join_into
from inflight.engine.process.client import EngineProcess, Peer
from inflight.engine.settings import EngineSettings
from inflight.errors import EngineError, InflightError, RequestError
from inflight.params import SamplingParams
from inflight.scheduler.request import Update
from inflight.scheduler.stats import Stats

T = TypeVar("T")
# Work on an input of up to this many bytes is quicker than a hand-over to a thread. Long inputs have threads of
# their own, so that they never hold up the others.
SHORT_INPUT, LONG_INPUT = 2 << 10, 64 << 10
FAILED_STEPS_TOLERATED = 2  # in a row
ANSWER_TOO_LARGE = "The answer passes the limit of {} bytes (--max-answer-bytes): ask for less, or read it as a stream."


class Generation:
    """The sequences of one call. Deltas that the reader has not yet taken are joined, so they take little room."""

    def __init__(self, choices: Sequence[Choice], end: Callable[[Choice], None], most_bytes: float) -> None:
        self.choices = choices
        self._end = end
        self._unfinished = len(choices)
        self._unread: dict[int, Output] = {}
        self._begun: set[int] = set()
        self._error: InflightError | None = None
        self._most_bytes, self._backlog = most_bytes, 0  # of the answer that is held here
        self._token_bytes = answer_bytes(1, choices[0].request.params.logprobs) if choices else 0
        self._event_loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    async def read(self, whole: bool = False) -> list[Output]:
        """Wait for deltas, or for `whole` answers: at most one Output a choice. Empty once all have finished."""
        ready = await self.peek(whole)
        for each in ready:
            del self._unread[each.index]
            self._begun.add(each.index)
            self._backlog -= 0 if whole else len(each.token_ids) * self._token_bytes
        return ready

    async def peek(self, whole: bool = False) -> list[Output]:
        while not (ready := [each for each in self._unread.values() if each.finish_reason or not whole]):
            if self._error:
                raise self._error
            if not self._unfinished:
                return []
            self._waiter = self._event_loop.create_future()
            await self._waiter
        return ready

    def restart(self, choice: Choice) -> bool:
        """Take back all deltas of a choice, unless the reader has had some."""
        if choice.index in self._begun:
            return False
        self._unread.pop(choice.index, None)
        choice.restart()
        return True

    def abort(self, error: InflightError | None = None) -> None:
        """End what is unfinished, and free its blocks. The reader gets the error."""
        if self._unfinished:
            self._unfinished, self._error = 0, error or EngineError("The request was aborted.")
            for choice in self.choices:
                self._end(choice)
            self._wake()

    def deliver(self, delta: Output) -> None:
        self._backlog += len(delta.token_ids) * self._token_bytes
        if self._backlog > self._most_bytes:
            self._unread.clear()
            self.abort(RequestError(ANSWER_TOO_LARGE.format(self._most_bytes), "max_tokens", "limit_exceeded"))
            return
        join_into(self._unread, delta)
        if delta.finish_reason:
            self._unfinished -= 1
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class AsyncEngine:
    """Use it in `async with`. Its process starts loading the model as soon as it is constructed."""

    frontend: Frontend  # once started
    description: str  # once started: the device and the precision

    def __init__(self, model: str | EngineSettings | None = None, **settings: Any) -> None:
        self.settings = EngineSettings.given(model, settings)
        self.stats = Stats()
        self.watchers: list[Callable[[Stats], None]] = []  # each hears the stats after every step
        self._open: dict[str, tuple[Choice, Generation]] = {}  # by sequence
        self._threads, self._long_threads = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
        self._process = self._start()

    def _start(self) -> Peer:
        return EngineProcess(self.settings.for_loop(), self._on_report, self.abort_all)

    @property
    def engines(self) -> int:
        """How many loops serve, each with seats and a queue of its own."""
        return 1

    async def __aenter__(self) -> Self:
        try:
            self.frontend = await asyncio.to_thread(Frontend, self.settings)
            vocabulary = self.frontend.vocabulary()
            self.frontend.limits = await self._process.connect()
            self.description = await self._process.ask("learn", vocabulary)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for threads in (self._threads, self._long_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        await self._process.close()

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, options: RequestOptions | None = None
    ) -> AsyncIterator[Output]:
        """What is new of each choice, as it comes. Closing or cancelling the iterator aborts the request."""
        tokens = await self.off_loop(len(prompt), lambda: self.frontend.encode(prompt))
        options = replace(options or RequestOptions(), call=secrets.token_hex(8))
        choices = self.frontend.choices([tokens], params or SamplingParams(), options)
        async with aclosing(self._run(choices)) as outputs:
            async for delta in outputs:
                yield delta

    async def embed(
        self, inputs: Prompt | Sequence[Prompt], overflow: Overflow = "refuse", dimensions: int | None = None
    ) -> list[Embedding]:
        encoding = await asyncio.to_thread(EncoderFrontend(self.frontend, overflow).embed, inputs, dimensions)
        return encoding.embeddings([output async for output in self._run(encoding.choices)])

    async def rerank(
        self, query: str, documents: Sequence[str], overflow: Overflow = "refuse", top_n: int | None = None
    ) -> list[Ranked]:
        encoding = await asyncio.to_thread(EncoderFrontend(self.frontend, overflow).rerank, query, documents, top_n)
        return encoding.ranking([output async for output in self._run(encoding.choices)])

    async def _run(self, choices: Sequence[Choice]) -> AsyncGenerator[Output, None]:
        generation = self.submit(choices)
        try:
            while batch := await generation.read():
                for delta in batch:
                    yield delta
        finally:
            generation.abort()

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        """Do `work` on an input of `size` bytes, such as tokenizing it, without delaying any stream."""
        if size <= SHORT_INPUT:
            return work()
        threads = self._threads if size <= LONG_INPUT else self._long_threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def submit(self, choices: Sequence[Choice], most_bytes: float = math.inf) -> Generation:
        """Queue what `frontend.choices` made. The caller reads the result to its end, or aborts it."""
        self._process.check_health()
        generation = Generation(choices, self._abort, most_bytes)
        self._open |= {choice.request.id: (choice, generation) for choice in choices}
        self._process.tell("add", [choice.request for choice in choices], time.monotonic())
        if len(self._open) == len(choices):  # the loop is idle, and waits for nothing else
            self._process.flush()
        return generation

    def queue_is_full(self, size: int) -> bool:
        """Counts the sequences beyond the seats, and those that the loop has kept waiting for another cause."""
        beyond_seats = len(self._open) - self.engines * self.frontend.limits.max_batch_size
        kept_waiting = min(self.stats.waiting, len(self._open))
        return beyond_seats >= self.engines * size or kept_waiting >= self.engines * max(size, 1)

    def abort_all(self, reason: str) -> None:
        for _, generation in list(self._open.values()):
            generation.abort(EngineError(reason))

    async def reconfigure(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Change the policy or budgets while serving. Returns the settings in force."""
        in_force: dict[str, Any] = await self._process.ask("reconfigure", dict(values))
        self.frontend.follow(in_force)
        return in_force

    async def reset_prefix_cache(self) -> None:
        await self._process.ask("reset_prefix_cache")

    @property
    def failure(self) -> EngineError | None:
        """Set once the engine is gone for good."""
        return self._process.failure

    def check_health(self) -> None:
        self._process.check_health()
        if self.stats.failed_steps > FAILED_STEPS_TOLERATED:
            raise EngineError(f"The last {self.stats.failed_steps} steps failed. The server's log says why.")

    def _abort(self, choice: Choice) -> None:
        if self._open.pop(choice.request.id, None):
            self._process.tell("end", choice.request.id, "abort")

    def _on_report(self, rows: Sequence[tuple[Any, ...]], stats: Stats) -> None:
        for row in rows:
            update = Update(*row)
            if (found := self._open.get(update.id)) is None:
                continue
            choice, generation = found
            if update.error:
                generation.abort(update.error)
                continue
            if choice.stopped and not update.finish_reason:
                continue
            generation.deliver(choice.absorb(update))
            if update.finish_reason:
                self._open.pop(update.id, None)
            elif choice.stopped:
                self._process.tell("end", update.id, "stop")
        stepped, self.stats = stats.steps != self.stats.steps, stats
        for watcher in self.watchers if stepped else ():
            watcher(stats)
