"""The step log: JSON Lines, the same from a server and from the simulator. docs/simulation.md has the format."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from inflight.errors import InflightError
from inflight.records import set_aside
from inflight.scheduler.request import Request, Update
from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.step import Step

FORMAT = "inflight-step-log"
VERSION = 1
logger = logging.getLogger(__name__)


class StepLog:
    """Events are written on the next step's line. With no path, it records nothing."""

    def __init__(self, path: Path | None, settings: Mapping[str, Any], origin: float) -> None:
        self._origin = origin
        self._events: dict[str, list[Any]] = {}
        try:
            self._file: TextIO | None = _open(path) if path else None
        except OSError as error:
            raise InflightError(f"Cannot write the step log {path}: {error.strerror}.") from error
        self._write({"format": FORMAT, "version": VERSION, "settings": settings})

    def arrive(self, request: Request, arrival: float, refusal: str | None = None) -> None:
        if not self._file:
            return
        row = {"id": request.id, "arrival": self._time(arrival), "prompt_tokens": len(request.prompt)}
        optional = {
            "priority": request.priority,
            "tenant": request.tenant,
            "adapter": request.adapter,
            "target_ttft_ms": request.target_ttft_ms,
            "whole": request.whole,
            "tags": request.tags,
            "refused": refusal,
        }
        self._add("arrived", row | {"max_tokens": request.max_tokens} | {k: v for k, v in optional.items() if v})

    def start(self, sequence: SequenceState, author: str | None) -> None:
        """`author` computed the last of its cached blocks, which lets a replay share prefixes without their text."""
        self._add("started", {"id": sequence.id, "cached_tokens": sequence.computed, "cached_from": author})

    def wait(self, now: float, id: str | None, cause: str) -> None:
        self._add("waits", [self._time(now), id, cause])

    def finish(self, sequence: SequenceState, update: Update, now: float) -> None:
        if self._file and update.timings:
            first_token = None if sequence.first_token is None else self._time(sequence.first_token)
            row = {"id": sequence.id, "time": self._time(now), "reason": update.finish_reason}
            counts = {"output_tokens": sequence.output_tokens, "cached_tokens": sequence.cached_tokens}
            self._add("finished", row | counts | {"first_token": first_token} | asdict(update.timings))

    def reconfigure(self, now: float, settings: Mapping[str, Any]) -> None:
        self._add("reconfigured", {"time": self._time(now), "settings": settings})

    def policy_error(self, error: str) -> None:
        self._add("policy_errors", error)

    def step(self, step: Step, start: float, duration: float, paused: list[str], gauges: Mapping[str, int]) -> None:
        if not self._file:
            return
        first = step.generating
        line = {
            "step": step.number,
            "time": self._time(start),
            "duration": round(duration, 9),
            "context": dict(zip(step.ids[first:], step.counts[first:], strict=True)),
            "generation": step.ids[:first],
            "paused": paused,
            "work": step.work(),
        }
        if step.drafts:
            line["drafts"] = {step.ids[entry]: count for entry, count in step.drafts.items()}
        self._write({**line, **gauges})

    def flush(self) -> None:
        """Write pending events on a line of their own, since there may be no next step."""
        if self._events:
            self._write({})

    def close(self) -> None:
        self.flush()
        self._drop()

    def _time(self, moment: float) -> float:
        return round(moment - self._origin, 9)

    def _add(self, kind: str, event: object) -> None:
        if self._file:
            self._events.setdefault(kind, []).append(event)

    def _write(self, line: dict[str, Any]) -> None:
        events, self._events = self._events, {}
        if self._file:
            try:
                print(json.dumps(line | events), file=self._file, flush=True)
            except OSError as error:
                logger.error("The step log ends here, and requests go on: %s", error)
                self._drop()

    def _drop(self) -> None:
        if self._file:
            with suppress(OSError):  # a write has failed, and has been reported
                self._file.close()
        self._file = None


def _open(path: Path) -> TextIO:
    try:
        set_aside(path)
    except OSError as error:  # as for a file mounted on its own into a container; a restart must still start
        logger.warning("Cannot rename the earlier step log %s (%s), so this run is appended.", path, error.strerror)
    return path.open("a", encoding="utf-8")
