"""What the frontend and the engine's process say to each other.

The frontend sends the settings, and then lists of commands and questions. The engine answers the settings once it has
loaded, and the questions in their order. It sends a `Report` after each step, and every second when idle.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

from inflight.engine.grammars.messages import Vocabulary
from inflight.engine.loop import LoopStatus
from inflight.errors import InflightError
from inflight.scheduler.request import FinishReason, Request, Update
from inflight.scheduler.stats import Stats


class AddRequests(NamedTuple):
    requests: Sequence[Request]
    arrival: float  # by time.monotonic


class EndSequence(NamedTuple):
    id: str
    reason: FinishReason


class PrepareToServe(NamedTuple):
    """Sent once the frontend has loaded the tokenizer, which it does while the model loads."""

    vocabulary: Vocabulary | None


class Reconfigure(NamedTuple):
    values: Mapping[str, Any]  # with none, it only asks for the status


class ResetPrefixCache(NamedTuple):
    pass


@dataclass(slots=True)
class Report:
    updates: Sequence[Update]
    stats: Stats

    def __reduce__(self) -> tuple[Any, ...]:
        """Tuples pickle several times faster than dataclasses, and most updates have only an id and a token."""
        rows = [
            _update_row(each)
            if each.finish_reason or each.logprobs or each.cached_tokens or each.prompt_logprobs or each.vector
            else (each.id, each.tokens)
            for each in self.updates
        ]
        return _report_from_rows, (rows, _stats_row(self.stats))


_update_row, _stats_row = (attrgetter(*(each.name for each in fields(kind))) for kind in (Update, Stats))


def _report_from_rows(updates: Sequence[tuple[Any, ...]], stats: tuple[Any, ...]) -> Report:
    return Report(list(starmap(Update, updates)), Stats(*stats))


Command = AddRequests | EndSequence
Question = PrepareToServe | Reconfigure | ResetPrefixCache
ToEngine = list[Command | Question]
FromEngine = Report | LoopStatus | InflightError  # the last two answer a question
