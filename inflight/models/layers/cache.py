"""What layers keep between steps, and how that is laid out in cache groups.

A cache group is some layers that share a block table. All groups draw on one pool of blocks, so a block must be able to
serve any of them: groups have equally many layers, and the last may be padded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inflight.kernels.batch import Batch
from inflight.kernels.interface import AnyKernels, CacheShape

MOST_GROUPS = 8  # each costs a table in the scheduler, and a plan in every step
TYPICAL_WINDOWS = 4  # the groups are chosen for a sequence that is this many windows long

KVCache = Sequence[Any]  # for each cache group, a backend's cache. Groups with one shape of head have the same one.


class Kept(NamedTuple):
    """A layer's keys and values. A layer that shares another's declares the same."""

    layer: int  # that they belong to
    shape: CacheShape  # of one token
    window: int  # how many of the latest tokens are needed; 0 for all


class CacheSize(NamedTuple):
    block_size: int
    blocks: int  # for each group
    seats: int


class CacheLayout:
    """A block has room for each shape of head in the model, and a group uses only the room for its own."""

    def __init__(self, declared: Iterable[Kept], max_positions: int) -> None:
        def span(kept: Kept) -> int:
            return min(kept.window or max_positions, max_positions)

        # Widest first, so that windowed layers fill the places that a wider group has left over.
        kept = sorted(dict.fromkeys(declared), key=span, reverse=True)
        by_shape = [[each for each in kept if each.shape == shape] for shape in dict.fromkeys(it.shape for it in kept)]
        typical = TYPICAL_WINDOWS * max((span(each) for each in kept if span(each) < max_positions), default=1)

        def grouped(size: int) -> list[list[Kept]]:
            return [alike[first : first + size] for alike in by_shape for first in range(0, len(alike), size)]

        def cost(size: int) -> tuple[bool, int, int]:
            groups = grouped(size)
            tokens = sum(min(span(group[0]), typical) for group in groups)
            return len(groups) > MOST_GROUPS, size * tokens, len(groups)

        size = min(range(1, len(kept) + 1), key=cost)
        groups, layers = grouped(size), {alike[0].shape: min(size, len(alike)) for alike in by_shape}
        self.windows = tuple(group[0].window if span(group[0]) < max_positions else 0 for group in groups)
        self.shapes = tuple(replace(group[0].shape, layers=layers[group[0].shape]) for group in groups)
        # Each declaration's group, and its index among that group's layers.
        self.places = {each: (group, index) for group, its in enumerate(groups) for index, each in enumerate(its)}

    @property
    def token_elements(self) -> int:
        """The numbers that a token takes in all groups together, padding included."""
        return len(self.shapes) * sum(2 * each.layers * each.kv_heads * each.head_dim for each in set(self.shapes))

    def block_bytes(self, kernels: AnyKernels, block_size: int) -> int:
        """The memory of one block for each group."""
        each_block = sum(kernels.block_bytes(replace(shape, block_size=block_size)) for shape in set(self.shapes))
        return len(self.shapes) * each_block

    def allocate(self, kernels: AnyKernels, size: CacheSize) -> KVCache:
        pools = {
            shape: kernels.allocate(replace(shape, block_size=size.block_size), size.blocks * len(self.shapes))
            for shape in set(self.shapes)
        }
        return [pools[shape] for shape in self.shapes]

    def plan(self, kernels: AnyKernels, batch: Batch, cache: KVCache) -> list[Any]:
        return [kernels.plan(batch, cache[group], group, window) for group, window in enumerate(self.windows)]
