"""Whom to pause so that a waiting sequence can start."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from inflight.scheduler.adapters import AdapterGate
from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.roster import Roster
from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.settings import Limits

MOST_NEWCOMERS = 16  # that a step makes room for
MOST_CHOSEN = 32  # by a policy, for one of them


def yielding(limits: Limits, policy: PolicyGuard, roster: Roster, pool: BlockPool) -> list[SequenceState]:
    """Those to pause for the first of the waiting who has no room. Nobody, unless that would let it start."""
    if not roster.queue or not (policy.preempts or roster.calls.any_surplus):
        return []
    seats = limits.max_batch_size - len(roster.running)
    blocks = pool.available - pool.promised
    tokens = limits.max_num_tokens - len(roster.running)
    revived: set[int] = set()
    adapters = AdapterGate(limits.adapter_slots, roster.running)
    for place, waiting in enumerate(filter(adapters.admits, islice(roster.queue.in_order(), MOST_NEWCOMERS))):
        hits = pool.match(waiting)
        lacking_tokens = min(waiting.context_left, limits.block_size, limits.max_num_tokens) - tokens
        if waiting.surplus or (place and lacking_tokens > 0):
            break
        seats -= 1
        blocks -= pool.cost_of_start(waiting, hits, pool.blocks_for(policy.charge(waiting)), revived)
        tokens -= waiting.context_left
        if seats >= 0 and blocks >= 0 and lacking_tokens <= 0:
            continue
        victims: list[SequenceState] = []
        let_go = Counter({block: -1 for table in hits for block in table})  # the newcomer will hold these
        for victim in _candidates(waiting, policy, roster):
            victims.append(victim)
            blocks += pool.freed_by(victim, let_go) if blocks < 0 else 0
            if blocks >= 0 and len(victims) >= max(-seats, lacking_tokens):
                return victims
        break
    return []


def newest_surplus(running: list[SequenceState]) -> SequenceState | None:
    return next((each for each in reversed(running) if each.surplus), None)


def _candidates(waiting: SequenceState, policy: PolicyGuard, roster: Roster) -> Iterator[SequenceState]:
    # Each start yields a token before it can be undone, so every request ends whatever the policy does.
    running = [each for each in roster.running if len(each.tokens) > each.context_end]
    yield from (each for each in reversed(running) if each.surplus)
    running = [each for each in running if not each.surplus]
    for _ in range(MOST_CHOSEN if policy.preempts else 0):
        if (victim := policy.preempt(waiting, running)) is None:
            return
        running.remove(victim)
        yield victim
