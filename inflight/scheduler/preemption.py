"""Whom to pause so that a waiting sequence can start."""

from itertools import islice

from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.roster import Roster
from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.settings import Limits

MOST_NEWCOMERS = 16  # that a step makes room for


def next_to_yield(limits: Limits, policy: PolicyGuard, roster: Roster, pool: BlockPool) -> SequenceState | None:
    """One to pause for the first of the waiting who could get tokens in this step, but has no room."""
    if not roster.queue or not (policy.preempts or roster.calls.any_surplus):
        return None
    seats = limits.max_batch_size - len(roster.running)
    blocks = pool.available - pool.promised
    tokens = limits.max_num_tokens - len(roster.running)
    revived: set[int] = set()
    for place, waiting in enumerate(islice(roster.queue.in_order(), MOST_NEWCOMERS)):
        hits = pool.match(waiting)
        has_tokens = tokens >= min(waiting.context_left, limits.block_size, limits.max_num_tokens)
        if waiting.surplus or (place and not has_tokens):
            return None
        charge = pool.blocks_for(policy.charge(waiting))
        seats -= 1
        blocks -= pool.cost_of_start(waiting, hits, charge, revived)
        tokens -= waiting.context_left
        if seats < 0 or (blocks < 0 and charge) or not has_tokens:
            # Each start yields a token before it can be undone, so every request ends whatever the policy does.
            candidates = [each for each in roster.running if len(each.tokens) > each.context_end]
            return newest_surplus(candidates) or policy.preempt(waiting, candidates)
    return None


def newest_surplus(running: list[SequenceState]) -> SequenceState | None:
    return next((each for each in reversed(running) if each.surplus), None)
