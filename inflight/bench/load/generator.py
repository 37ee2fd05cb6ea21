"""The load generator: it sends rows when they are due, and records each one's outcome."""

import asyncio
import gc
import math
import secrets
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, Protocol

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from inflight.bench.load.plan import Load, exact_lengths_notes
from inflight.bench.load.prompts import Prompts
from inflight.bench.load.settings import LoadSettings
from inflight.bench.reports.metrics import Outcome, Run, check_policy, request_id
from inflight.bench.workloads.rows import WorkloadRow
from inflight.engine.process.gc_tuning import tune_gc

now = time.perf_counter
WARMUP_TOKENS = 8


class Failure(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(" ".join(message.split())[:300])
        self.kind = kind


class Target(Protocol):
    max_seq_len: int | None

    async def settings(self) -> dict[str, Any]:
        """The engine's settings in force, as far as it tells them."""

    async def answer(self, row: WorkloadRow, prompts: Prompts, history: list[Any], outcome: Outcome) -> None:
        """Fill `outcome` in, or raise a Failure. `history` is the target's own record of the conversation so far."""


def run_until_interrupted(main: Coroutine[Any, Any, None]) -> bool:
    """Whether Ctrl-C or SIGTERM cancelled it. What it had measured by then is kept."""

    async def guarded() -> bool:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            return True
        return False

    return uvloop.run(guarded())


async def warm_up(target: Target, load: Load, settings: LoadSettings) -> None:
    rows = [row for row in load.rows if not row.follows][: settings.warmup]
    short = [
        replace(row, id=f"warm-up-{row.id}", arrival=0.0, output_tokens=min(row.output_tokens, WARMUP_TOKENS))
        for row in rows
    ]
    await _Sender(target, replace(load, rows=short), settings, Run(label="warm-up"), lambda: None).send_all()


async def measure(target: Target, load: Load, settings: LoadSettings, run: Run) -> None:
    """Fills `run` as it goes, so that a cancelled one has what was measured."""
    run.settings, run.assumptions = await target.settings(), exact_lengths_notes(load)
    if not sys.stderr.isatty():
        extent = f"at most {settings.duration:g} s" if settings.duration else f"{len(load.rows):,} requests"
        print(f"{run.label}: {extent}", file=sys.stderr)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(run.label, total=None if settings.duration else len(load.rows))
        await _Sender(target, load, settings, run, lambda: bar.advance(task)).send_all()
    if error := (await target.settings()).get("policy_error"):
        run.settings = {**run.settings, "policy_error": error}
    check_policy(run.settings)


class _Sender:
    def __init__(self, target: Target, load: Load, settings: LoadSettings, run: Run, ended: Callable[[], None]) -> None:
        self._target, self._load, self._timeout, self._run, self._ended = target, load, settings.timeout, run, ended
        self._prompts = Prompts()
        self._next_turns = {row.follows: row for row in load.rows if row.follows}
        self._clients = asyncio.Semaphore(load.concurrency or len(load.rows))
        self._lag, self._mark = 0.0, f"bench-{secrets.token_hex(3)}"
        self._duration = settings.duration or math.inf

    async def send_all(self) -> None:
        tune_gc()  # a garbage collection would be measured as the server's time
        start, cpu_start, free_since = now(), time.process_time(), 0.0
        self._end = start + self._duration
        try:
            async with asyncio.TaskGroup() as tasks:
                for row in (row for row in self._load.rows if not row.follows):
                    due = start + row.arrival - self._load.rows[0].arrival
                    while due < self._end and (left := due - now()) > 0:
                        await asyncio.sleep(max(left, 0.001))  # uvloop would spin through a shorter one
                    all_busy = self._clients.locked()
                    await self._clients.acquire()
                    if max(due, now()) >= self._end:
                        break
                    if all_busy:
                        free_since = now()
                    tasks.create_task(self._send_conversation(row, due, max(due, free_since)))
        finally:
            gc.unfreeze()
            self._run.lag_ms = 1000 * self._lag / max(1, len(self._run.outcomes))
            self._run.cpu_share = (time.process_time() - cpu_start) / (now() - start)

    async def _send_conversation(self, first: WorkloadRow, due: float, possible: float) -> None:
        """In an open loop latency counts from `due`, so neither a slow generator nor a cap can hide a slow server."""
        if self._load.closed:
            due = now()
        else:
            self._lag += now() - possible
        row: WorkloadRow | None = first
        history: list[Any] = []
        earlier = None
        while row:
            earlier = await self._send(row, due, history, earlier)
            row, due = self._next_turns.get(row.id) if now() < self._end else None, now()
        self._clients.release()

    async def _send(self, row: WorkloadRow, due: float, history: list[Any], earlier: Outcome | None) -> Outcome:
        before = earlier.prompt_tokens + earlier.output_tokens if earlier else 0
        outcome = Outcome.of(row, due, now(), before + row.prompt_tokens)
        outcome.asked_tokens, outcome.request_id = max(1, row.output_tokens), request_id(row.id, self._mark)
        self._run.outcomes.append(outcome)
        try:
            self._check(outcome, earlier)
            async with asyncio.timeout(self._timeout):
                await self._target.answer(row, self._prompts, history, outcome)
        except Failure as failure:
            outcome.failure, outcome.error = failure.kind, str(failure)
        except TimeoutError:
            outcome.failure, outcome.error = "timeout", f"No end within {self._timeout:g} s (--timeout)."
        except asyncio.CancelledError:
            outcome.failure, outcome.error = "interrupted", "Still open when the run was stopped."
            raise
        finally:
            if outcome.failure:
                outcome.finish = now()
            self._ended()
        return outcome

    def _check(self, outcome: Outcome, earlier: Outcome | None) -> None:
        if earlier and earlier.failure:
            raise Failure("earlier_turn", f"Not sent, since turn {earlier.id} had failed.")
        needed, limit = outcome.prompt_tokens + outcome.asked_tokens, self._target.max_seq_len
        if limit and needed > limit:
            raise Failure("too_long", f"Not sent: it needs {needed:,} tokens, and the context holds {limit:,}.")
