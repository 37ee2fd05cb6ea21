"""The block pool of a recurrent model, which also holds copies of sequences' states."""

from collections.abc import Collection, Iterable, Sequence

from inflight.scheduler.blocks import BlockPool
from inflight.scheduler.sequence import SequenceState, Tables
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import COPIES_A_STEP, StateCopy

# A conversation's next turn may lack the prompt's last tokens: templates drop those that open the model's thinking.
UNSURE_TOKENS = 8
SPACING = 2  # along a context, the blocks between two copies take this many times the memory of one


class StatePool(BlockPool):
    """A state sums up all tokens so far, so a prefix is a hit only where a copy of the state was kept.

    A copy has the key of the block that it ends. It takes only blocks that nobody is promised, and once written it is
    idle: a hit reads it into the sequence's seat before the step computes anything. Its first block stands for it in
    the order of eviction.
    """

    def __init__(self, limits: Limits, caching: bool) -> None:
        super().__init__(limits, caching)
        self.unshared_tokens += UNSURE_TOKENS
        self._resumes_anywhere = False
        self._size = self.blocks_for(limits.state_tokens)
        self._spacing = -(-SPACING * self._size // self.groups) * self.block_size
        self._copies: dict[bytes, Sequence[int]] = {}
        self._copy_keys: dict[int, bytes] = {}  # by first block

    @property
    def idle(self) -> int:
        return super().idle + len(self._copies) * (self._size - 1)

    @property
    def available(self) -> int:
        return super().available + len(self._copies) * (self._size - 1)

    def awaits(self, sequence: SequenceState, computing: Collection[bytes]) -> bool:
        """Another computes the next block that the two share, or is on its way to copy the state where they part."""
        shared = sequence.shared_blocks
        if shared < self._readable(sequence) and self._key(sequence, shared) in computing:
            return True
        return self._fork_key(sequence) in computing

    def key_offered(self, sequence: SequenceState) -> bytes | None:
        return self._fork_key(sequence) or super().key_offered(sequence)

    def hold(self, sequence: SequenceState, hits: Tables) -> Sequence[int]:
        super().hold(sequence, hits)
        sequence.next_copy = sequence.context_end + 1
        return self._touch(sequence, sequence.planned)

    def plan_copies(
        self, sequences: Sequence[SequenceState], positions: list[int], generating: int
    ) -> dict[int, list[StateCopy]]:
        copies = {}
        for entry, sequence in enumerate(sequences):
            first = positions[entry]
            if entry >= generating:
                ends = [end for end in self._context_copies(sequence) if first < end <= sequence.planned]
            elif first + 1 >= sequence.next_copy:
                # After drafts, `first` is an upper bound, and the copy is written by whichever step gets there.
                end = self._boundary(first + 1)
                ends = [end] if end >= sequence.next_copy and not sequence.copies else []
                sequence.next_copy = end + self.block_size
            else:
                continue
            spare = (self.available - self.promised) // self._size if sequence.shares else 0
            if ends := list(dict.fromkeys(ends))[: min(max(spare, 0), COPIES_A_STEP)]:
                copies[sequence.seat] = [StateCopy(end, self._take_copy(sequence.id)) for end in sorted(ends)]
                sequence.copies += copies[sequence.seat]
        return copies

    def share(self, sequence: SequenceState, drafts: int = 0) -> None:
        """Also offer the copies that are written. Of those within an answer, only the latest is kept."""
        super().share(sequence)
        while sequence.copies and sequence.copies[0].position <= sequence.computed - drafts:
            position, blocks = sequence.copies.pop(0)
            key = self._key_at(sequence, position)
            if not sequence.shares or key in self._copies:
                self._free += blocks
                continue
            self._copies[key], self._copy_keys[blocks[0]], self._idle[blocks[0]] = blocks, key, None
            if position > len(sequence.request.prompt):
                self._discard(self._key_at(sequence, sequence.answer_copy))
                sequence.answer_copy = position

    def release(self, sequence: SequenceState) -> None:
        """The copies that a next turn may need count as used now. They are evicted before the blocks they follow."""
        for position in (self._prompt_copy(sequence), sequence.answer_copy) if sequence.shares else ():
            self._touch(sequence, position)
        while sequence.copies:
            self._free += sequence.copies.pop().blocks
        super().release(sequence)

    def forget(self, holders: Iterable[SequenceState]) -> None:
        for key in list(self._copies):
            self._discard(key)
        super().forget(holders)

    def _resumable(self, sequence: SequenceState, length: int) -> int:
        length = sequence.shared_blocks = super()._resumable(sequence, length)
        while length and self._key(sequence, length - 1) not in self._copies:
            length = super()._resumable(sequence, length - 1) if self._sliding else length - 1
        return length

    def _context_copies(self, sequence: SequenceState) -> list[int]:
        """Where a context's state is worth a copy, the best first. Its planned cursor stands after its chunk."""
        end = self._prompt_copy(sequence)
        spaced = min(sequence.planned, end - self._spacing // 2) // self._spacing * self._spacing
        return [end, self._fork(sequence), spaced]

    def _prompt_copy(self, sequence: SequenceState) -> int:
        return self._boundary(max(0, len(sequence.request.prompt) - UNSURE_TOKENS))

    def _fork(self, sequence: SequenceState) -> int:
        """Where it parts from the cached text. Others will part there too, as after a system prompt."""
        return min(sequence.shared_blocks * self.block_size, self._prompt_copy(sequence))

    def _fork_key(self, sequence: SequenceState) -> bytes | None:
        fork = self._fork(sequence)
        return self._key_at(sequence, fork) if sequence.planned < fork and self._size < self.available else None

    def _boundary(self, position: int) -> int:
        return position - position % self.block_size

    def _key_at(self, sequence: SequenceState, position: int) -> bytes:
        return self._key(sequence, position // self.block_size - 1) if position else b""

    def _touch(self, sequence: SequenceState, position: int) -> Sequence[int]:
        if blocks := self._copies.get(self._key_at(sequence, position), ()):
            self._idle.move_to_end(blocks[0])
        return blocks

    def _discard(self, key: bytes) -> None:
        if blocks := self._copies.pop(key, ()):
            del self._idle[blocks[0]], self._copy_keys[blocks[0]]
            self._free += blocks

    def _take_copy(self, author: str) -> list[int]:
        blocks = self._free[-self._size :]
        del self._free[-self._size :]
        return blocks + [self._take(author) for _ in range(self._size - len(blocks))]

    def _take(self, author: str) -> int:
        if not self._free and len(self._holders) == self.blocks:
            self._discard(self._copy_keys.get(next(iter(self._idle)), b""))
        return super()._take(author)
