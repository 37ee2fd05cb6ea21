"""What the scheduler asks of a runner, and what the runner answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from inflight.scheduler.request import Logprob, Request
from inflight.scheduler.step_time import Work

# Changes to block tables: which table (seat * cache groups + group), the first index, and the blocks from there on.
# An entry behind a group's window is never updated, and may name a block that now belongs to another sequence.
NewBlocks = list[tuple[int, int, Sequence[int]]]
COPIES_A_STEP = 2  # of one sequence's state


class StateCopy(NamedTuple):
    position: int  # it holds the state after so many tokens
    blocks: Sequence[int]


@dataclass(frozen=True, slots=True)
class Start:
    """A sequence takes a seat, for the first time or after a pause. Whatever the seat held is forgotten."""

    seat: int  # below max_batch_size; the index of the sequence's state in the runner
    request: Request
    output: Sequence[int]  # generated before a pause; recomputed as context after the prompt
    # For a recurrent model's prefix hit: the blocks of the state to begin with. This step may write over them.
    state: Sequence[int] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One forward pass. It carries every change to a runner's state, so replaying steps rebuilds that state.

    Entry i computes `counts[i]` tokens of sequence `ids[i]`, from position `positions[i]` on. The first `generating`
    entries are in generation: each computes the token last sampled for its seat, which the scheduler may not have seen
    yet, and then its drafts. The others are contexts, and compute tokens given in their `Start`.

    The runner guesses the drafts, and may find fewer than are planned. At depth two a generating entry's position is an
    upper bound: it counts every draft planned for the step in flight as accepted.
    """

    number: int
    ids: Sequence[str]
    seats: Sequence[int]
    positions: Sequence[int]
    counts: Sequence[int]
    generating: int
    sampled: Sequence[int]  # the entries that yield tokens, ascending: all in generation, and contexts that end here
    starts: Sequence[Start] = ()
    new_blocks: NewBlocks = field(default_factory=list)
    drafts: Mapping[int, int] = field(default_factory=dict)  # by entry, ascending: how many of its tokens are drafts
    # By seat, in order of position. Each is written by the first step that has all its tokens, and none as a draft.
    copies: Mapping[int, Sequence[StateCopy]] = field(default_factory=dict)
    shared_reads: int = 0  # for cost models: see `Work`

    def with_drafts(self, drafts: Mapping[int, int]) -> "Step":
        """The step with only so many of its drafts."""
        if drafts == self.drafts:
            return self
        counts = list(self.counts)
        for entry in self.drafts:
            counts[entry] = 1 + drafts.get(entry, 0)
        return replace(self, counts=counts, drafts=drafts)

    def work(self) -> Work:
        first = self.generating
        chunks = zip(self.positions[first:], self.counts[first:], strict=True)
        drafts = sum(self.drafts.values())
        return Work.of(first, sum(self.positions[:first]), chunks, drafts, self.shared_reads)


@dataclass(frozen=True, slots=True)
class StepResult:
    # For each of `Step.sampled`: the drafts that equal what was sampled at their position, then one token more.
    tokens: Sequence[Sequence[int]]
    # The rest is by entry, and only for requests that ask.
    logprobs: Mapping[int, Sequence[Logprob]] = field(default_factory=dict)
    # Of the prompt token that follows each position computed.
    prompt_logprobs: Mapping[int, Sequence[Logprob]] = field(default_factory=dict)
    vectors: Mapping[int, Sequence[float]] = field(default_factory=dict)
    not_finite: Collection[int] = ()  # the entries whose results are NaN or infinite
    drafts: Mapping[int, int] = field(default_factory=dict)  # those of `Step.drafts` that were guessed and verified
