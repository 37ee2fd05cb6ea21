"""Which contexts a step computes: the walk of the queue, packing, and starting in groups. It takes no blocks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

from inflight.scheduler.adapters import AdapterGate
from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.guard import PolicyGuard
from inflight.scheduler.packing import Packer, Shares
from inflight.scheduler.queue import Queue
from inflight.scheduler.request import WaitCause
from inflight.scheduler.sequence import SequenceState, Tables
from inflight.scheduler.settings import Limits, SchedulingSettings

# These bound the walk by something other than the queue's length.
LOOKAHEAD = 64  # sequences looked at once the step's tokens are spoken for
MOST_SKIPPED = 1024  # sequences passed over because they wait for a shared prefix, or for an adapter


@dataclass(slots=True)
class Selection:
    queue_cause: WaitCause  # of the waiting who are not in `causes`
    shares: Shares = field(default_factory=dict)
    causes: dict[SequenceState, WaitCause] = field(default_factory=dict)
    admitted: dict[SequenceState, tuple[Tables, int]] = field(default_factory=dict)  # cached blocks, and the charge
    wake_time: float | None = None


class Admission:
    def __init__(
        self, settings: SchedulingSettings, limits: Limits, policy: PolicyGuard, queue: Queue, pool: BlockPool
    ):
        self._settings = settings
        self._limits = limits
        self._policy = policy
        self._queue = queue
        self._pool = pool
        self._packer = Packer(settings.chunking, limits.max_num_tokens, limits.block_size)

    def choose(
        self,
        under_way: list[SequenceState],
        *,
        budget: int,
        seats: int,
        alone: bool,
        paused: bool,
        siblings: Iterable[Iterable[SequenceState]],
        in_flight_keys: Collection[bytes],
        adapters: AdapterGate,
        now: float,
    ) -> Selection:
        """Share `budget` among the contexts `under_way` and those that may start.

        `alone` says that the step has no generation. `in_flight_keys` are of blocks that a step in flight computes.
        """
        selection = Selection("token_budget" if seats > 0 else "batch_size")
        if paused:
            selection.queue_cause = "kv_cache"
        elif seats > 0 and self._queue:
            if self._policy.admits() or (alone and not under_way):
                selection.queue_cause = self._walk(selection, under_way, budget, seats, set(in_flight_keys), adapters)
                if selection.queue_cause == "kv_cache":
                    self._backfill(selection, siblings, seats, adapters)
            else:
                selection.queue_cause = "policy"
        contexts = [*under_way, *selection.admitted]
        if not contexts:
            return selection
        if self._policy.shares:
            contexts.sort(key=lambda each: (each.surplus, each.request.priority, self._policy.share(each)))
        allowed = self._policy.context_tokens(contexts, budget)
        selection.shares = self._pack(contexts, allowed, budget, alone)
        if held := self._held_for_a_group(selection, now):
            selection.causes |= dict.fromkeys(held, "batch_delay")
            going = [each for each in contexts if each.seat >= 0 or (each in selection.shares and each not in held)]
            selection.shares = self._pack(going, allowed, budget, alone)
        for sequence in contexts:
            if sequence not in selection.shares:
                cause = selection.causes.setdefault(sequence, "policy" if allowed < budget else "token_budget")
                if sequence.seat < 0:  # the seat and blocks that it was offered stay empty, so they stopped no one
                    selection.queue_cause = cause
        return selection

    def _walk(
        self,
        selection: Selection,
        under_way: list[SequenceState],
        budget: int,
        seats: int,
        computing: set[bytes],
        adapters: AdapterGate,
    ) -> WaitCause:
        """Admit the waiting in order, up to the first that does not fit. Returns what holds up the rest."""
        pool = self._pool
        for sequence in under_way:
            budget = self._offer(sequence, budget, computing)
        free = pool.available - pool.promised
        revived: set[int] = set()
        lookahead = LOOKAHEAD
        for sequence in self._queue.in_order():
            if len(selection.admitted) == seats:
                break
            lookahead = lookahead or self._reach(budget, selection, seats)
            if not lookahead or len(selection.causes) == MOST_SKIPPED:
                return next(reversed(selection.causes.values())) if lookahead else "token_budget"
            lookahead -= budget < pool.block_size
            if not adapters.admits(sequence):
                selection.causes[sequence] = "adapter"
                continue
            hits = pool.match(sequence)
            if pool.awaits(sequence, computing):
                selection.causes[sequence] = "shared_prefix"
                continue
            charge = pool.blocks_for(self._policy.charge(sequence))
            free -= pool.cost_of_start(sequence, hits, charge, revived)
            if free < 0 and charge:
                return "kv_cache"
            selection.admitted[sequence] = hits, charge
            budget = self._offer(sequence, budget, computing)
        return "batch_size" if len(selection.admitted) == seats else "token_budget"

    def _backfill(
        self, selection: Selection, siblings: Iterable[Iterable[SequenceState]], seats: int, adapters: AdapterGate
    ) -> None:
        """Admit surplus choices whose prompt is in the cache, while the front of the queue waits for many blocks.

        Later they might have to compute it again. They delay no one, since they are paused once that would make room.
        """
        pool, revived = self._pool, set[int]()
        free = pool.available - pool.promised
        free -= sum(pool.cost_of_start(each, *start, revived) for each, start in selection.admitted.items())
        for call in siblings:
            for sequence in (each for each in call if each not in selection.admitted):
                hits = pool.match(sequence)
                if sequence.planned + pool.unshared_tokens < len(sequence.request.prompt) or not adapters.admits(
                    sequence
                ):
                    break
                charge = pool.blocks_for(self._policy.charge(sequence))
                free -= pool.cost_of_start(sequence, hits, charge, revived)
                if free < 0 or len(selection.admitted) == seats:
                    return
                selection.admitted[sequence] = hits, charge

    def _reach(self, budget: int, selection: Selection, seats: int) -> int:
        """How much further the walk must go to someone whose whole context may fit the last few tokens, or 0."""
        if not budget or self._policy.shares or self._policy.reorder in ("front", "tenants"):
            return 0
        skipped = len(selection.causes)
        behind = islice(self._queue.in_order(), len(selection.admitted) + skipped, seats + (skipped and MOST_SKIPPED))
        return next((count for count, each in enumerate(behind, 1) if self._pool.might_need_only(each, budget)), 0)

    def _offer(self, sequence: SequenceState, budget: int, computing: set[bytes]) -> int:
        """Note the block that a context will compute, and return the budget that it leaves."""
        count, budget = self._packer.first_share(sequence, budget)
        # Where the policy orders the shares, any context may yet get tokens.
        if (count or self._policy.shares) and (key := self._pool.key_offered(sequence)):
            computing.add(key)
        return budget

    def _pack(self, contexts: list[SequenceState], allowed: int, budget: int, alone: bool) -> Shares:
        if not contexts or not (allowed or alone):
            return {}
        if shares := self._packer.pack(contexts, min(max(allowed, self._limits.block_size), budget)):
            return shares
        # Neither a policy's limit nor a budget below one block may hold a context for ever.
        first = contexts[0]
        if not self._packer.chunks(first):
            return self._packer.pack([first], budget)
        return {first: budget} if alone else {}

    def _held_for_a_group(self, selection: Selection, now: float) -> set[SequenceState]:
        """Those that could start, and wait for a preferred batch size."""
        ready = [each for each in selection.shares if each.seat < 0]
        if len(ready) in (0, self._limits.max_batch_size):
            return set()
        if sizes := [size for size in self._settings.preferred_batch_size if size <= len(ready)]:
            return set(ready[max(sizes) :])
        if not self._settings.max_queue_delay_ms:
            return set()
        due = round(min(each.arrival for each in ready) + self._settings.max_queue_delay_ms / 1000, 9)
        if now >= due:
            return set()
        selection.wake_time = due
        return set(ready)
