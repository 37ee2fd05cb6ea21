"""The KV blocks: who holds them, who is promised them, and which are kept as a prefix cache."""

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b, sha256

from inflight.scheduler.sequence import NO_BLOCK, SequenceState, Tables
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import NewBlocks, StateCopy


class BlockPool:
    """A block is free, held by sequences, or idle: cached and held by none. Only its first holder writes it.

    A sequence has a block table for each cache group, and all draw on this one pool. A group with a window takes blocks
    a step ahead and gives back those behind the window, which leaves NO_BLOCK in its table.

    A cached block's key is its group and a SHA-256 chain over the salt, the adapter and all tokens up to its end,
    so no prompt can be made to collide with another's.
    """

    def __init__(self, limits: Limits, caching: bool) -> None:
        self.block_size = limits.block_size
        self.groups = len(limits.windows)
        self.blocks = limits.blocks * self.groups
        self.step_tokens = limits.max_num_tokens
        self.promised = 0  # charged to running sequences, and not yet taken
        self.repeats = 0  # holds on blocks beyond each one's first
        self.unshared_tokens = limits.block_size  # the most of a cached prompt that a start computes again
        self._windows = limits.windows
        self._sliding = [group for group, window in enumerate(limits.windows) if window]
        self._whole = [group for group, window in enumerate(limits.windows) if not window]
        self._resumes_anywhere = limits.windows == (0,)
        self._caching = caching
        self._holders: list[int] = []  # by block; it grows as blocks are first touched
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached: list[dict[bytes, int]] = [{} for _ in limits.windows]  # by group
        self._keys: list[tuple[int, bytes] | None] = []  # by block, if it is cached
        self._authors: list[str] = []  # by block, the last sequence to write it

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.blocks - len(self._holders) + len(self._free) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def author(self, block: int) -> str:
        return self._authors[block]

    def match(self, sequence: SequenceState) -> Tables:
        """The cached blocks that a waiting sequence would start with. Moves its cursors past them.

        That is the longest prefix from which every group can resume: one with a window needs only its last blocks.
        """
        hits: Tables = [[] for _ in self._windows]
        length = self._readable(sequence)
        for group in self._whole:
            table, cached = hits[group], self._cached[group]
            while len(table) < length and (block := cached.get(self._key(sequence, len(table)))) is not None:
                table.append(block)
            length = len(table)
        if not self._resumes_anywhere:
            length = self._resumable(sequence, length)
            for group, cached in enumerate(self._cached):
                first = self._first_needed(group, length)
                hits[group] = [NO_BLOCK] * first + [cached[key] for key in sequence.keys[first:length]]
        received = 0 if sequence.pauses else sequence.request.received_tokens
        sequence.planned = sequence.computed = max(length * self.block_size, received)
        return hits

    def cost_of_start(self, sequence: SequenceState, hits: Tables, charge: int, revived: set[int]) -> int:
        """How many available blocks a start would take or be promised. Notes in `revived` those that it pays for.

        A window's first holder counts on getting each block back as it moves on. So one more is set aside for a block
        that others hold as well, however many they are. `revived` has those as ~block.
        """
        shared = [block for group in self._whole for block in hits[group]]
        idle = (self._idle.keys() & shared) - revived
        revived |= idle
        cost = charge * len(self._whole) - len(shared) + len(idle)
        for group in self._sliding:
            held = set(hits[group]) - {NO_BLOCK}
            own = (self._idle.keys() & held) - revived
            lent = {~block for block in held - own if self._holders[block] <= 1} - revived
            revived |= own | lent
            cost += len(own) + len(lent) + self._window_promise(sequence, group, charge - len(hits[group]), len(own))
        return cost

    def freed_by(self, sequence: SequenceState, let_go: Counter[int]) -> int:
        """The blocks and promises that pausing it would give back. `let_go` counts the holds given up so far."""
        blocks = [block for table in sequence.tables for block in table if block != NO_BLOCK]
        let_go.update(blocks)
        return sequence.promised + sum(let_go[block] == self._holders[block] for block in blocks)

    def might_need_only(self, sequence: SequenceState, tokens: int) -> bool:
        """A quick test for `match`: if false, a waiting sequence has more than `tokens`, under a block, to compute."""
        if (sequence.context_end - 1) % self.block_size >= tokens:
            return False
        readable = self._readable(sequence)
        return self._key(sequence, readable - 1) in self._cached[0] if readable else sequence.context_end <= tokens

    def awaits(self, sequence: SequenceState, computing: Collection[bytes]) -> bool:
        """Whether the block at a waiting sequence's cursor is among those offered, and would serve it."""
        index = sequence.planned // self.block_size
        return index < self._readable(sequence) and self._key(sequence, index) in computing

    def key_offered(self, sequence: SequenceState) -> bytes | None:
        """Of the block at the sequence's cursor, if its context fills it."""
        index = sequence.planned // self.block_size
        fills = self._caches(sequence) and index < sequence.context_end // self.block_size
        return self._key(sequence, index) if fills else None

    def hold(self, sequence: SequenceState, hits: Tables) -> Sequence[int]:
        """Give a starting sequence its cached blocks. Returns its `Start.state`."""
        sequence.tables, sequence.filled, sequence.shares = hits, len(hits[0]), self._caches(sequence)
        sequence.room = sequence.filled * self.block_size
        sequence.next_fill = sequence.room + self.block_size if not sequence.request.whole else math.inf
        sequence.borrowed = [set() for _ in hits]
        for group, table in enumerate(hits):
            for block in table[self._first_needed(group, sequence.filled) :]:
                self.repeats += self._holders[block] > 0
                if self._windows[group] and self._holders[block]:
                    sequence.borrowed[group].add(block)
                    self.promised += self._holders[block] == 1  # see `cost_of_start`
                self._holders[block] += 1
                self._idle.pop(block, None)
        return ()

    def charge(self, sequence: SequenceState, blocks: int) -> None:
        """Promise it tables of so many blocks."""
        sequence.charge = blocks
        promised = sum(max(0, blocks - len(sequence.tables[group])) for group in self._whole)
        for group in self._sliding:
            length = len(sequence.tables[group])
            own = length - self._first_needed(group, sequence.filled) - len(sequence.borrowed[group])
            promised += self._window_promise(sequence, group, blocks - length, own)
        self.promised += promised - sequence.promised
        sequence.promised = promised

    def next_room(self, sequence: SequenceState) -> int:
        """The tokens that every table of a sequence must have room for, before its next step."""
        if sequence.planned >= sequence.context_end:
            return sequence.planned + 1
        return min(sequence.context_end, sequence.planned + self.step_tokens) if self._sliding else sequence.context_end

    def lacks_room(self, needy: Collection[SequenceState]) -> bool:
        """Whether the next step of these sequences needs more blocks than are available."""
        if len(needy) * self.groups <= self.available and all(each.planned >= each.context_end for each in needy):
            return False  # generation takes at most a block in each group
        lengths = ((self.blocks_for(self.next_room(each)), each.tables) for each in needy)
        return sum(max(0, length - len(table)) for length, tables in lengths for table in tables) > self.available

    def spare_room(self, sequence: SequenceState) -> int:
        """The tokens that it could have room for without the blocks that others are promised."""
        own = 0 if self._sliding else sequence.promised
        spare = min(self.available, self.available - self.promised + own)
        return sequence.room + spare // self.groups * self.block_size

    def grow(self, sequence: SequenceState, tokens: int, new_blocks: NewBlocks, starts: bool = False) -> None:
        """Take blocks until it has room for `tokens`, and in a group without a window for its whole context."""
        wanted = -(-tokens // self.block_size)
        whole = wanted if tokens >= sequence.context_end else self.blocks_for(sequence.context_end)
        for group, table in enumerate(sequence.tables):
            first = self._first_needed(group, sequence.filled) if starts else len(table)
            for index in range(len(table), wanted if self._windows[group] else whole):
                table.append(self._take(sequence.id))
                if index < sequence.charge:
                    sequence.promised -= 1
                    self.promised -= 1
            if first < len(table):
                new_blocks.append((sequence.seat * self.groups + group, first, table[first:]))
        if sequence.room < tokens:
            sequence.room = wanted * self.block_size
        if self._sliding:  # whose promises follow the window, so the count above is not enough
            self.charge(sequence, sequence.charge)

    def plan_copies(
        self, sequences: Sequence[SequenceState], positions: list[int], generating: int
    ) -> dict[int, list[StateCopy]]:
        """`Step.copies`, once the step has all its other blocks and its planned cursors have moved."""
        return {}

    def share(self, sequence: SequenceState, drafts: int = 0) -> None:
        """Offer the prefix cache the blocks filled with committed tokens, and give back those behind a window.

        The last `drafts` of those tokens were accepted just now.
        """
        while sequence.computed >= sequence.next_fill:
            index = sequence.filled
            for group in range(self.groups) if sequence.shares else ():
                self._cache(sequence, group, index)
            for group in self._sliding:
                if (behind := self._first_needed(group, index + 1) - 1) >= 0:
                    sequence.borrowed[group].discard(sequence.tables[group][behind])
                    self._let_go(group, sequence.tables[group][behind])
                    sequence.tables[group][behind] = NO_BLOCK
            sequence.filled += 1
            sequence.next_fill += self.block_size
        if self._sliding:
            self.charge(sequence, sequence.charge)

    def release(self, sequence: SequenceState) -> None:
        """Last block first, so that a leaf is evicted before its parent."""
        self.charge(sequence, 0)
        for index in reversed(range(max(map(len, sequence.tables)))):
            for group, table in enumerate(sequence.tables):
                block = table[index] if index < len(table) else NO_BLOCK
                if index < sequence.filled and sequence.shares and (block == NO_BLOCK or not self._keys[block]):
                    # It lies behind a window, or duplicates a cached block, which is the parent of those just released.
                    key = self._key(sequence, index)
                    cached = self._cached[group].get(key) if block == NO_BLOCK else self._cache(sequence, group, index)
                    if cached is not None and cached in self._idle:
                        self._idle.move_to_end(cached)
                if block != NO_BLOCK:
                    self._let_go(group, block)
        sequence.tables, sequence.room = [], 0

    def forget(self, holders: Iterable[SequenceState]) -> None:
        """Empty the prefix cache. The `holders` keep their blocks, and share them no more."""
        self._free += self._idle
        self._idle.clear()
        self._cached = [{} for _ in self._windows]
        self._keys = [None] * len(self._keys)
        for sequence in holders:
            sequence.shares = False

    def _first_needed(self, group: int, filled: int) -> int:
        """The first block that a token after `filled` blocks attends to."""
        window = self._windows[group]
        return max(0, filled - self.blocks_for(window - 1)) if window else 0

    def _window_promise(self, sequence: SequenceState, group: int, to_come: int, own: int) -> int:
        """At most it holds its window, the blocks at either end, and the chunks of the step in flight and the next."""
        chunks = min(2 * self.step_tokens, max(0, sequence.context_end - sequence.computed))
        return max(0, min(to_come, self.blocks_for(self._windows[group] - 1) + 2 + self.blocks_for(chunks) - own))

    def _resumable(self, sequence: SequenceState, length: int) -> int:
        """The most blocks, up to `length`, after which every group can resume."""
        while (gap := self._last_gap(sequence, length)) is not None:
            length = gap
        return length

    def _last_gap(self, sequence: SequenceState, length: int) -> int | None:
        """A block that some window lacks in the cache, to resume after `length` blocks."""
        for group in self._sliding:
            for index in reversed(range(self._first_needed(group, length), length)):
                if self._key(sequence, index) not in self._cached[group]:
                    return index
        return None

    def _take(self, author: str) -> int:
        """A freed block before an untouched one, so that resident memory follows use."""
        if self._free:
            block = self._free.pop()
        elif len(self._holders) < self.blocks:
            block = len(self._holders)
            self._holders.append(0)
            self._keys.append(None)
            self._authors.append(author)
        else:
            block, _ = self._idle.popitem(last=False)
            group, key = self._keys[block] or (0, b"")
            del self._cached[group][key]
        self._holders[block], self._keys[block], self._authors[block] = 1, None, author
        return block

    def _let_go(self, group: int, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            self.repeats -= 1
            self.promised -= bool(self._windows[group]) and self._holders[block] == 1
        elif self._keys[block]:
            self._idle[block] = None
        else:
            self._free.append(block)

    def _cache(self, sequence: SequenceState, group: int, index: int) -> int:
        """Cache a block unless its content is there already. Returns the cached one."""
        key, block = self._key(sequence, index), sequence.tables[group][index]
        cached = self._cached[group].setdefault(key, block)
        if cached == block:
            self._keys[block] = group, key
        return cached

    def _caches(self, sequence: SequenceState) -> bool:
        return self._caching and not sequence.request.whole

    def _readable(self, sequence: SequenceState) -> int:
        """How many blocks may come from the cache. The last token is always computed, for its logits."""
        reads = self._caches(sequence) and sequence.request.reads_cache
        return (sequence.context_end - 1) // self.block_size if reads else 0

    def _key(self, sequence: SequenceState, index: int) -> bytes:
        keys, size = sequence.keys, self.block_size
        while len(keys) <= index:
            # The root comes from another hash function, so that no salt can pose as a chain of blocks.
            scope = sequence.request.cache_salt, sequence.request.adapter
            parent = keys[-1] if keys else blake2b(ascii(scope).encode(), digest_size=32).digest()
            start = len(keys) * size
            keys.append(sha256(parent + sequence.tokens[start : start + size]).digest())
        return keys[index]
