"""A step log's requests, as a workload."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inflight.bench.workloads.rows import OUTPUT_PIECE, WorkloadRow, count, number


class StepLogReplay:
    """The log holds no tokens. Shared prefixes are rebuilt from the cache hits that it records."""

    def __init__(self) -> None:
        self._rows: dict[str, WorkloadRow] = {}
        self._started: set[str] = set()
        self._generated: Counter[str] = Counter()
        self._lengths: dict[str, int] = {}

    def read(self, line: Mapping[str, Any]) -> None:
        for event in line.get("arrived", ()):
            self._arrive(event)
        for event in line.get("started", ()):
            self._start(event)
        self._generated.update(line.get("generation", ()))
        for event in line.get("finished", ()):
            self._lengths[event["id"]] = count(event, "output_tokens")

    def rows(self) -> list[WorkloadRow]:
        """A request that was aborted, or outlived the log, ends where it had got to."""
        lengths = {id: steps + 1 for id, steps in self._generated.items()} | self._lengths
        return [
            replace(row, output_tokens=min(row.output_tokens, lengths.get(id) or 1)) for id, row in self._rows.items()
        ]

    def _arrive(self, event: Mapping[str, Any]) -> None:
        if event["id"] in self._rows:
            raise ValueError(f"the id {event['id']!r} is used twice")
        length, max_tokens = count(event, "prompt_tokens"), count(event, "max_tokens")
        self._rows[event["id"]] = WorkloadRow(
            id=event["id"],
            arrival=max(0.0, float(event["arrival"])),
            prompt_tokens=length,
            output_tokens=max_tokens,
            max_tokens=max_tokens,
            pieces=[(len(self._rows) + 1, length)],
            priority=int(event.get("priority", 0)),
            tenant=str(event.get("tenant", "")),
            adapter=str(event.get("adapter", "")),
            target_ttft_ms=number(event, "target_ttft_ms") if "target_ttft_ms" in event else None,
            whole=event.get("whole") is True,
        )

    def _start(self, event: Mapping[str, Any]) -> None:
        row = self._rows[event["id"]]
        if row.id not in self._started and event["cached_from"] is not None:
            pieces, left = [], count(event, "cached_tokens")
            own = row.pieces[0][0], row.prompt_tokens - left
            for name, length in (*self._rows[event["cached_from"]].pieces, (OUTPUT_PIECE, left)):
                if left:
                    pieces.append((name, min(length, left)))
                    left -= min(length, left)
            self._rows[row.id] = replace(row, pieces=[*pieces, own])
        self._started.add(row.id)
