"""How the loop's updates reach their callers, for LLM and AsyncEngine alike."""

import math
from collections.abc import Callable, Iterable, Sequence

from inflight.engine.frontend.choice import Choice
from inflight.engine.outputs import Output, answer_bytes, join_into
from inflight.errors import EngineError, InflightError, RequestError
from inflight.scheduler.request import FinishReason, Update

ANSWER_TOO_LARGE = "The answer passes the limit of {} bytes (--max-answer-bytes): ask for less, or read it as a stream."
# Ends a sequence in the loop. A loop in this process returns its last update; one in another process reports it later.
EndInLoop = Callable[[str, FinishReason], Update | None]


class OpenSequences(dict[str, "tuple[Choice, Call]"]):
    """An engine's unfinished sequences, by id."""

    def deliver(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if found := self.get(update.id):
                choice, call = found
                call.deliver(choice, update)

    def abort_all(self, error: Callable[[], InflightError]) -> None:
        for _, call in list(self.values()):
            call.abort(error())


class Call:
    """The sequences of one call. Deltas that the reader has not yet taken are joined, so they take little room."""

    def __init__(
        self, choices: Sequence[Choice], sequences: OpenSequences, end: EndInLoop, max_bytes: float = math.inf
    ) -> None:
        self.choices = choices
        self.unfinished = len(choices)
        self._sequences, self._end = sequences, end
        self._unread: dict[int, Output] = {}
        self._begun: set[int] = set()  # the choices of which the reader has had something
        self._error: InflightError | None = None
        self._max_bytes, self._held_bytes = max_bytes, 0
        self._token_bytes = answer_bytes(1, choices[0].request.params.logprobs) if choices else 0
        sequences.update({choice.request.id: (choice, self) for choice in choices})

    def take(self, whole: bool = False) -> list[Output]:
        """The unread deltas, or only `whole` answers: at most one Output a choice. An error is raised after them."""
        unread = self._unread
        if whole:  # which still count towards `max_bytes`, since their reader keeps them all
            taken = {index: unread.pop(index) for index in [*unread] if unread[index].finish_reason}
        else:
            taken, self._unread, self._held_bytes = unread, {}, 0
        if self._error and not taken:
            raise self._error
        self._begun.update(taken)
        return [*taken.values()]

    def deliver(self, choice: Choice, update: Update) -> None:
        if update.error:
            self.abort(update.error)
            return
        if choice.stopped and not update.finish_reason:  # the loop had not yet heard of the stop string
            return
        delta = choice.absorb(update)
        self._held_bytes += len(delta.token_ids) * self._token_bytes
        if self._held_bytes > self._max_bytes:
            self._unread.clear()
            self.abort(RequestError(ANSWER_TOO_LARGE.format(self._max_bytes), "max_tokens", "limit_exceeded"))
            return
        join_into(self._unread, delta)
        if update.finish_reason:
            self.unfinished -= 1
            del self._sequences[update.id]
        elif choice.stopped and (last := self._end(update.id, "stop")):
            self.deliver(choice, last)
        self._wake_reader()

    def restart(self, choice: Choice) -> bool:
        """Take back all deltas of a choice, unless the reader has had some."""
        if choice.index in self._begun:
            return False
        self._unread.pop(choice.index, None)
        choice.restart()
        return True

    def abort(self, error: InflightError | None = None) -> None:
        """End what is unfinished, and free its blocks. The reader gets the error."""
        if self.unfinished:
            self.unfinished, self._error = 0, error or EngineError("The request was aborted.")
            for choice in self.choices:
                if self._sequences.pop(choice.request.id, None):
                    self._end(choice.request.id, "abort")
            self._wake_reader()

    def _wake_reader(self) -> None:
        """Only an asynchronous reader sleeps."""
