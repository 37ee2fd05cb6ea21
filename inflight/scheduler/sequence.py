"""The scheduler's record of one request."""

from array import array
from dataclasses import dataclass, field
from typing import Literal

from inflight.scheduler.request import Logprob, Request, WaitCause
from inflight.scheduler.step import StateCopy

# "queue" waits for whatever holds up the queue as a whole.
Activity = WaitCause | Literal["context", "generation", "queue"]
Tables = list[list[int]]  # by cache group, the block of each run of positions
NO_BLOCK = -1


@dataclass(slots=True, eq=False, kw_only=True)
class SequenceState:
    """Cursors, not phases: computed <= planned, and all work is "compute the next n tokens".

    While a sequence waits, both cursors stand where it would start: past what the prefix cache holds of it.
    """

    request: Request
    id: str
    serial: int  # breaks ties between equal arrivals
    arrival: float
    in_line_since: float  # its arrival, or when it stopped being surplus
    tokens: "array[int]"  # the prompt, then committed output
    last: int  # the position of the last token that it may come to, which is sampled and never computed
    stops: frozenset[int]  # the request's, kept at hand for the hot loop
    context_end: int  # tokens known when it last started
    planned: int = 0  # an upper bound, which rejected drafts roll back
    computed: int = 0
    seat: int = -1
    order: float = 0.0  # the policy's key
    pauses: int = 0
    yielded: bool = False  # its last pause was for a waiting sequence, so it does not go to the front of the queue
    surplus: bool = False  # it is beyond its call's share of the seats
    ended: bool = False

    tables: Tables = field(default_factory=list)
    room: int = 0  # tokens that all of them reach
    charge: int = 0  # the length that they are expected to reach
    promised: int = 0  # the blocks that this still takes
    borrowed: list[set[int]] = field(default_factory=list)  # by group: hits in a window that another held first
    keys: list[bytes] = field(default_factory=list)  # of its full blocks, made on demand
    shares: bool = False  # whether it offers them to the prefix cache
    filled: int = 0  # its full blocks that the pool has seen
    next_fill: float = 0  # the value of `computed` at which there is one more
    cached_tokens: int = 0  # of the prompt, at its first start

    # For a recurrent model:
    shared_blocks: int = 0  # the prefix hit that it would have had, with a copy of the state at every block
    copies: list[StateCopy] = field(default_factory=list)  # planned, and not yet known to be written
    next_copy: int = 0  # generation plans none before this position
    answer_copy: int = 0  # the position of its latest copy past the prompt

    activity: Activity = "queue"
    since: float = 0.0
    seconds: dict[Activity, float] = field(default_factory=dict)
    queue_clock: dict[WaitCause, float] = field(default_factory=dict)  # its reading at `since`
    first_token: float | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    # The chance of a draft once those before it are accepted, and the trials that this rests on.
    draft_record: tuple[float, float] | None = None
    drafted_at: int = 0  # the position of the last of them

    @classmethod
    def of(cls, request: Request, serial: int, arrival: float) -> "SequenceState":
        length = len(request.prompt)
        return cls(
            request=request,
            id=request.id,
            serial=serial,
            arrival=arrival,
            in_line_since=arrival,
            tokens=array("i", request.prompt),
            last=length + request.max_tokens - 1,
            stops=request.stop_token_ids,
            context_end=length,
        )

    @property
    def context_left(self) -> int:
        return max(0, self.context_end - self.planned)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)
