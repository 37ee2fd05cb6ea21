"""What layers keep between steps, and how that is laid out in cache groups.

A cache group is some layers that share a block table. All groups draw on one pool of blocks, so a block must be able to
serve any of them: a group has as many layers as fit in a block, and the last of a shape may be padded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inflight.kernels.batch import Batch
from inflight.kernels.interface import AnyKernels, CacheShape
from inflight.kernels.states import States, StateShape

MOST_GROUPS = 8  # each costs a table in the scheduler, and a plan in every step
GROUPS_FOR_A_SHAPE = 4  # more are allowed for each further shape of head, whose blocks are harder to fill
TYPICAL_WINDOWS = 4  # the groups are chosen for a sequence that is this many windows long

# For each cache group, a backend's cache: groups with one shape of head have the same one. Then `States`, if any.
KVCache = Sequence[Any]


class Kept(NamedTuple):
    """A layer's keys and values. A layer that shares another's declares the same."""

    layer: int  # that they belong to
    shape: CacheShape  # of one token
    window: int  # how many of the latest tokens are needed; 0 for all


class KeptState(NamedTuple):
    """A layer's state of fixed size, which belongs to a seat. Copies of it take blocks of the pool."""

    layer: int
    shape: StateShape  # the same for all layers


class CacheSize(NamedTuple):
    block_size: int
    blocks: int  # for each group
    seats: int
    drafts: int = 0  # the most for a sequence in one step


class CacheLayout:
    """If heads differ in shape, the caches of all shapes are views of one memory."""

    def __init__(self, declared: Iterable[Kept | KeptState], max_positions: int) -> None:
        def span(kept: Kept) -> int:
            return min(kept.window or max_positions, max_positions)

        distinct = dict.fromkeys(declared)
        states = [each for each in distinct if isinstance(each, KeptState)]
        self.state = replace(states[0].shape, layers=len(states)) if states else None
        self.state_places = {each.layer: index for index, each in enumerate(states)}
        # Widest first, so that windowed layers fill the places that a wider group has left over.
        kept = sorted((each for each in distinct if isinstance(each, Kept)), key=span, reverse=True)
        by_shape = [[each for each in kept if each.shape == shape] for shape in dict.fromkeys(it.shape for it in kept)]
        typical = TYPICAL_WINDOWS * max((span(each) for each in kept if span(each) < max_positions), default=1)

        def grouped(room: int) -> list[list[Kept]]:
            sizes = [(alike, room // alike[0].shape.elements) for alike in by_shape]
            return [alike[first : first + size] for alike, size in sizes for first in range(0, len(alike), size)]

        def cost(room: int) -> tuple[bool, int, int]:
            groups = grouped(room)
            tokens = sum(min(span(group[0]), typical) for group in groups)
            return len(groups) > MOST_GROUPS + GROUPS_FOR_A_SHAPE * (len(by_shape) - 1), room * tokens, len(groups)

        largest = max(each.shape.elements for each in kept)
        rooms = [count * alike[0].shape.elements for alike in by_shape for count in range(1, len(alike) + 1)]
        groups = grouped(min((room for room in rooms if room >= largest), key=cost))
        layers = {group[0].shape: len(group) for group in reversed(groups)}  # a shape's first group is full
        self.pooled = len(by_shape) > 1 or bool(states)
        self.windows = tuple(group[0].window if span(group[0]) < max_positions else 0 for group in groups)
        self.shapes = tuple(replace(group[0].shape, layers=layers[group[0].shape]) for group in groups)
        # Each declaration's group, and its index among that group's layers.
        self.places = {each: (group, index) for group, its in enumerate(groups) for index, each in enumerate(its)}

    @property
    def token_elements(self) -> int:
        """The numbers that a token takes in all groups together, padding included."""
        return len(self.shapes) * max(each.elements for each in self.shapes)

    def block_bytes(self, kernels: AnyKernels, block_size: int) -> int:
        """The memory of one block for each group."""
        room = max(kernels.block_bytes(replace(it, block_size=block_size)) for it in self.shapes)
        return len(self.shapes) * (room + -room % (4 * self.state.row if self.state else 1))

    def state_bytes(self, drafts: int = 0) -> int:
        return replace(self.state, drafts=drafts).bytes if self.state else 0

    def state_blocks(self, block_bytes: int, drafts: int = 0) -> int:
        """How many of the pool's blocks a copy of the state takes, given the result of `block_bytes`."""
        return -(-self.state_bytes(drafts) * len(self.shapes) // block_bytes)

    def allocate(self, kernels: AnyKernels, size: CacheSize) -> KVCache:
        from inflight.kernels.reference import pool_memory  # which imports torch

        blocks, room = size.blocks * len(self.shapes), self.block_bytes(kernels, size.block_size) // len(self.shapes)
        memory = pool_memory(kernels.options.device, blocks, room) if self.pooled else None
        pools = {
            it: kernels.allocate(replace(it, block_size=size.block_size), blocks, memory) for it in set(self.shapes)
        }
        cache = [pools[shape] for shape in self.shapes]
        if self.state and memory is not None:
            cache.append(States.over(memory, replace(self.state, drafts=size.drafts), size.seats))
        return cache

    def plan(self, kernels: AnyKernels, batch: Batch, cache: KVCache) -> list[Any]:
        plans = [kernels.plan(batch, cache[group], group, window) for group, window in enumerate(self.windows)]
        return [*plans, kernels.plan_states(batch, cache[-1])] if self.state else plans
