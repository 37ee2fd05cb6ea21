"""What a scheduling policy may choose, and what it sees. Times are in seconds."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.step_time import Work


class RequestView:
    """A live, read-only view of one request."""

    __slots__ = ("_sequence",)

    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence

    @property
    def id(self) -> str:
        return self._sequence.id

    @property
    def arrival(self) -> float:
        """Or when it stopped being surplus, since a large call would otherwise always be first."""
        return self._sequence.in_line_since

    @property
    def surplus(self) -> bool:
        """Whether it is beyond its call's `seat_share`."""
        return self._sequence.surplus

    @property
    def priority(self) -> int:
        return self._sequence.request.priority

    @property
    def tenant(self) -> str:
        return self._sequence.request.tenant

    @property
    def adapter(self) -> str:
        """Its name; empty for the base model."""
        return self._sequence.request.adapter

    @property
    def target_ttft(self) -> float | None:
        """The request's own target, if it has one."""
        target = self._sequence.request.target_ttft_ms
        return None if target is None else target / 1000

    @property
    def prompt_tokens(self) -> int:
        return len(self._sequence.request.prompt)

    @property
    def max_tokens(self) -> int:
        return self._sequence.request.max_tokens

    @property
    def output_tokens(self) -> int:
        """So far."""
        return self._sequence.output_tokens

    @property
    def cached_tokens(self) -> int:
        """Tokens that need no more computing: the prefix cache's while it waits, and its own once it runs."""
        return self._sequence.planned

    @property
    def context_left(self) -> int:
        """Tokens to compute before its next output token; 0 in generation."""
        return self._sequence.context_left

    @property
    def order(self) -> float:
        """The last answer of `Policy.order`."""
        return self._sequence.order


class State(NamedTuple):
    """The scheduler, as of the step being planned."""

    now: float
    max_num_tokens: int
    max_batch_size: int
    kv_cache_tokens: int
    target_ttft: float | None
    target_tpot: float | None
    waiting: int
    generation: Work  # what the step holds before any context; `generation.generating` counts the sequences


class StepReport:
    """What a step did."""

    def __init__(self, duration: float, work: Work, sequences: Sequence[SequenceState], counts: Sequence[int]) -> None:
        self.duration = duration
        self.work = work
        self._sequences = sequences
        self._counts = counts

    def generation(self) -> Iterator[RequestView]:
        return map(RequestView, self._sequences[: self.work.generating])

    def contexts(self) -> Iterator[tuple[RequestView, int]]:
        """Each with the tokens computed for it."""
        first = self.work.generating
        return zip(map(RequestView, self._sequences[first:]), self._counts[first:], strict=True)


class Policy:
    """Override any of these. As it stands, this is `guaranteed-no-evict`.

    Budgets, blocks and progress belong to the scheduler: an answer out of range is clamped, and one that raises or is
    of the wrong type is replaced by the answer here.
    """

    state: State  # kept up to date by the scheduler

    # When `order` is asked again: each step for the front of the queue, or for each tenant's next request.
    reorder: Literal["never", "front", "tenants"] = "never"
    # If true, a step that has contexts has no generation.
    contexts_first: bool = False
    # Of the seats, what one call (n choices, or many prompts) is owed. Its other sequences are surplus: they start
    # after everyone else, and are paused for anyone else who waits. None sets no limit.
    seat_share: float | None = None

    def order(self, request: RequestView) -> float:
        """Lower starts first, after paused requests and `priority`. Asked on arrival. Ties go by arrival."""
        return 0.0

    def admits(self) -> bool:
        """Whether any waiting request may start in this step."""
        return True

    def charge(self, request: RequestView) -> float:
        """Tokens of KV cache to set aside. Asked before a request starts, and whenever it outgrows the answer."""
        return request.prompt_tokens + request.max_tokens

    def share(self, request: RequestView) -> float:
        """Lower takes context tokens first, running or new, after `priority`. By default, running ones go first."""
        return 0.0

    def context_tokens(self, contexts: Sequence[RequestView]) -> float:
        """Most context tokens in this step. The `contexts` will share them in this order."""
        return self.state.max_num_tokens

    def victim(self, running: Sequence[RequestView]) -> RequestView:
        """Whom to pause when blocks run out. `running` is in the order of starting."""
        return running[-1]

    def preempt(self, waiting: RequestView, running: Sequence[RequestView]) -> RequestView | None:
        """Whom to pause for a request at the front of the queue that has no room, or None to let it wait.

        `running` has those that have yielded a token since they last started, in the order of starting.
        """
        return None

    def observe(self, step: StepReport) -> None:
        """Hear of a step that has run."""

    def finished(self, request: RequestView, reason: str) -> None:
        """Hear of a request that has left: by "stop", "length", "abort" or "error"."""
