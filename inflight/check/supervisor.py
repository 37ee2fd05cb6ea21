"""Runs a check's parts in another process, since a bad kernel ruins its process's GPU context or never returns."""

import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from inflight.engine.process.gc_tuning import tune_gc
from inflight.errors import InflightError
from inflight.models.settings import ModelSettings

# The most important first, with the share of the whole time that each may take.
PARTS = {
    "device": 0.1,
    "targets": 0.1,
    "twins": 0.2,
    "model": 0.2,
    "sampling": 0.1,
    "attention": 0.1,
    "products": 0.1,
    "latency": 0.15,
    "steps": 0.15,
    "sharing": 0.1,
    "host": 0.1,
    "throughput": 0.25,
    "fp8": 0.25,
    "sustained": 0.15,
    "transformers": 0.1,
    "tiles": 0.3,
    "families": 1,  # a first run compiles kernels for each of them
}
RunPart = Callable[[str, ModelSettings, Path, Path], Iterator[dict[str, Any]]]


@dataclass
class PartResult:
    name: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    error: str | None = None
    out_of_time: bool = False  # the whole check ran out of time; a part that overruns its own share has an error

    @property
    def failed(self) -> bool:
        return bool(self.error) or any(row.get("faults") for row in self.rows)


def _run_part(name: str, settings: ModelSettings, profile: Path, scratch: Path) -> Iterator[dict[str, Any]]:
    from inflight.check.parts import run_part  # imports torch

    rows = run_part(name, settings, profile, scratch)
    tune_gc()  # as the engine's process does
    return rows


def _work(pipe: Connection, run: RunPart, names: Sequence[str], *arguments: Any) -> None:
    """Sends each row, then None at the end of a part, or else an error's text."""
    try:
        for name in names:
            for row in run(name, *arguments):
                pipe.send(row)
            pipe.send(None)
    except InflightError as error:
        pipe.send(str(error))
    except Exception:
        pipe.send(traceback.format_exc())


def supervise(
    names: Sequence[str], settings: ModelSettings, profile: Path, seconds: float, run: RunPart = _run_part
) -> Iterator[PartResult]:
    """Each part's result as it ends. After a failure, a new process takes up the rest."""
    context, deadline, left = multiprocessing.get_context("spawn"), time.monotonic() + seconds, list(names)
    with tempfile.TemporaryDirectory() as scratch:
        while left and time.monotonic() < deadline:
            ours, theirs = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(theirs, run, left, settings, profile, Path(scratch)))
            worker.start()
            theirs.close()
            try:
                while left:
                    name = left.pop(0)
                    result = _follow(ours, name, seconds * (PARTS.get(name, 1) if len(names) > 1 else 1), deadline)
                    yield result
                    if result.error or result.out_of_time:
                        break
                else:
                    worker.join(5)
            finally:
                worker.kill()
                worker.join()
    yield from (PartResult(name, out_of_time=True) for name in left)


def _follow(pipe: Connection, name: str, allowed: float, deadline: float) -> PartResult:
    result, start = PartResult(name), time.monotonic()
    try:
        while pipe.poll(max(min(start + allowed, deadline) - time.monotonic(), 0)):
            message = pipe.recv()
            if not isinstance(message, dict):
                result.error = message
                break
            result.rows.append(message)
        else:
            result.out_of_time = deadline <= start + allowed
            if not result.out_of_time:
                result.error = f"The part {name} did not end within {allowed:.0f} s, its share of --seconds."
    except EOFError:
        result.error = "Its process died."
    result.seconds = time.monotonic() - start
    return result
