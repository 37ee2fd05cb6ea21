"""Cutting a step's attention into items of work, on the device and once for all layers.

An item is some tokens and a piece of the positions that they attend to. There are three kinds:

- Context: a wide tile of consecutive tokens, over all their positions.
- Generation: one token, over one of the pieces that its positions are cut into when that keeps more of the GPU busy.
- Shared: a wide tile of generating tokens that have a prefix in common, over a piece of that prefix.

Shapes and grids depend only on the batch's shapes, and nothing is read on the host, so a graph can hold all of it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from inflight.kernels.batch import Batch
from inflight.kernels.gpu.device import Gpu, TileShape
from inflight.kernels.gpu.tiles import chosen_tiles, rounds_queries, split_queries
from inflight.kernels.interface import CacheShape, KernelOptions

SHORT = 8  # an entry of this many tokens or fewer, such as one with drafts, counts as generation
SHORTEST_PIECE = 2  # in tiles

SHARING_TOKENS = 32  # in a step, below which finding prefixes costs more than it saves
SHARERS = 4  # fewer are left to the L2 cache
SHARED_STEP = 256  # a shared prefix is a multiple of this, and so of any tile's columns
SHARED_PIECE, MOST_SHARED_PIECES = 512, 4

FINAL = -1  # as an item's `offset`: it is its tokens' only item, so its result needs no merge


class Launch(NamedTuple):
    """One launch of the attention kernel."""

    tile: TileShape
    # [items, 6]: seat, begin, end, piece, pieces, offset. The item covers its `piece` of the positions from `begin` to
    # `end`, and its result is each of its tokens' partial result number `offset + piece`.
    items: Tensor
    tokens: Tensor  # [items, tokens an item], -1 for none
    total: Tensor  # [1], the items that are real
    programs: int
    unmasked: bool = False  # the positions that all of an item's tokens see get a loop of their own, with no masks
    fp8_queries: bool = False


class Split(NamedTuple):
    """Where the tokens that have several items keep their partial results."""

    starts: Tensor  # [generating tokens + 1], where each one's begin
    results: Tensor  # [partials, heads, head_dim], float32
    weights: Tensor  # [partials, heads], log2 of the softmax's denominator
    tokens: Tensor  # [generating tokens], first those that have several
    total: Tensor  # [1], how many have several


class AttentionPlanner:
    def __init__(
        self, gpu: Gpu, batch: Batch, tables: Tensor, window: int, shape: CacheShape, options: KernelOptions
    ) -> None:
        shape = split_queries(shape)
        self.gpu, self.batch, self.tables, self.window, self.shape = gpu, batch, tables, window, shape
        self.wide, self.narrow = gpu.tiles or chosen_tiles(gpu, shape, options)
        self.batch_invariant, self.fp8_queries = options.batch_invariant, rounds_queries(gpu, shape, options)
        crowded = shape.head_dim > 128 and options.kv_cache_dtype == "fp8"  # a second loop would spill registers
        self.unmasked = not (options.batch_invariant or crowded or shape.latent or shape.head_dim > 256)
        self.wide_tokens = self.wide.rows // (shape.heads // shape.kv_heads)
        self.ends = batch.query_starts[1:]
        self.counts = self.ends - batch.query_starts[:-1]

    def plan(self) -> tuple[list[Launch], Split]:
        tokens, sequences = len(self.batch.positions), len(self.counts)
        if self.batch_invariant:  # one tile shape, one loop and no pieces, so a token's sums have one order
            return [self._contexts(self.counts, sequences)], self._split(self.counts[:1], 1)
        # Generating entries come first. The bound is on the memory for partial results.
        rows = min(tokens, max(sequences, 256))
        short = (self.counts <= SHORT) & (self.ends <= rows)
        work, split = self._generation(short, rows)
        if tokens > SHORT:
            work.append(self._contexts(self.counts.masked_fill(short, 0), 16))
        return work, split

    def _contexts(self, counts: Tensor, spare_programs: int) -> Launch:
        batch, size = self.batch, self.wide_tokens
        full = len(batch.positions) // size
        pieces = (counts + (size - 1)) // size
        sequence, piece, count = self._spread(pieces, full + len(counts))
        # A sequence's last tile has the most to read, so it starts first.
        first = batch.query_starts[sequence] + (pieces[sequence] - 1 - piece) * size
        tokens = first[:, None] + self._range(size)
        tokens.masked_fill_(tokens >= self.ends[sequence, None], -1)
        zero = torch.zeros_like(piece)
        items = batch.seats[sequence], zero, batch.lengths[sequence], zero, zero + 1, zero + FINAL
        return self._wide_launch(torch.stack(items, 1), tokens, count, full + min(len(counts), spare_programs))

    def _generation(self, short: Tensor, rows: int) -> tuple[list[Launch], Split]:
        batch, row = self.batch, self._range(rows)
        sequence = torch.searchsorted(self.ends, row, right=True, out_int32=True).clamp_(max=len(short) - 1)
        seats = batch.seats[sequence]
        seen = (batch.positions[:rows] + 1) * (short[sequence] & (row < self.ends[-1]))  # 0 for other tokens
        work = []
        shared = shared_pieces = torch.zeros_like(row)
        longest = self.tables.shape[1] * self.shape.block_size
        if self.gpu.shares_prefixes and rows >= SHARING_TOKENS and longest > SHARED_STEP:
            # A sequence that has outgrown the window has stale table entries, which cannot be compared or read.
            shared, shared_pieces, sharing = self._shared(seats, seen * (seen <= self.window) if self.window else seen)
            work.append(sharing)
        # Each token gets its share of `target` pieces, by the positions that it has left to read.
        target = self._filling(self.narrow)
        own = seen - shared
        fair = (own * target // own.sum().clamp_(min=1)).int()
        pieces = torch.minimum(fair, own // (SHORTEST_PIECE * self.narrow.columns)).clamp_(min=1) * (own > 0)
        token, piece, count = self._spread(pieces, rows + target)
        partials = pieces + shared_pieces
        offsets = shared_pieces.masked_fill(partials == 1, FINAL)
        items = torch.stack((seats, shared, batch.lengths[sequence], row, pieces, offsets), 1)[token]
        items[:, 3] = piece
        work.append(Launch(self.narrow, items, token[:, None], count, rows + target))
        return work, self._split(partials, rows + target + (len(work) > 1) * rows * MOST_SHARED_PIECES)

    def _shared(self, seats: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Launch]:
        """For each token, the positions that it reads together with others, and in how many pieces; and that work.

        Two sequences have the same block at some position only if their tokens are the same up to there. So it is
        enough to compare one block in every SHARED_STEP positions.
        """
        tables, block_size, row = self.tables, self.shape.block_size, self._range(len(seats))
        marks = (self._range(tables.shape[1] * block_size // SHARED_STEP) + 1) * SHARED_STEP
        blocks = torch.where(
            marks < seen[:, None], tables[seats[:, None], (marks - 1) // block_size], -1 - row[:, None]
        )
        # Sorting puts tokens with the same first block together. Each such run is cut into tiles, led by their first.
        keys, order = blocks[:, 0].sort(stable=True)
        blocks = blocks[order]
        leader = row - (row - torch.searchsorted(keys, keys, out_int32=True)) % self.wide_tokens
        members = row[:, None] + self._range(self.wide_tokens)
        present = members < torch.searchsorted(keys, keys, right=True, out_int32=True)[:, None]
        members.clamp_(max=len(row) - 1)
        alike = torch.where((blocks == blocks[leader]) & (blocks >= 0), marks, 0).amax(1)
        common = torch.where(present, alike[members], alike[:, None]).amin(1) * (present.sum(1) >= SHARERS)
        pieces = ((common + (SHARED_PIECE - 1)) // SHARED_PIECE).clamp_(max=MOST_SHARED_PIECES)
        tile, piece, count = self._spread(pieces * (leader == row), len(row) // SHARERS * MOST_SHARED_PIECES)
        zero = torch.zeros_like(piece)
        items = torch.stack((seats[order[tile]], zero, common[tile], piece, pieces[tile], zero), 1)
        tokens = torch.where(present, order[members], -1).int()[tile]
        programs = min(len(tile), self._filling(self.wide))
        leaders = torch.empty_like(leader).scatter_(0, order, leader)
        return common[leaders], pieces[leaders], self._wide_launch(items, tokens, count, programs)

    def _wide_launch(self, items: Tensor, tokens: Tensor, count: Tensor, programs: int) -> Launch:
        return Launch(self.wide, items, tokens, count, programs, self.unmasked, self.fp8_queries)

    def _filling(self, tile: TileShape) -> int:
        """The items that fill the GPU, at a program for each KV head."""
        return -(-self.gpu.processors * tile.resident // self.shape.kv_heads)

    def _spread(self, pieces: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """One item for each piece: whose it is, which of its pieces, and how many of the `most` are real."""
        ends, index = pieces.cumsum(0, dtype=torch.int32), self._range(most)
        owner = torch.searchsorted(ends, index, right=True, out_int32=True).clamp_(max=len(pieces) - 1)
        return owner, index - (ends - pieces)[owner], ends[-1:]

    def _split(self, partials: Tensor, most: int) -> Split:
        starts = torch.nn.functional.pad(partials, (1, 0)).cumsum(0, dtype=torch.int32)
        results = starts.new_empty((most, self.shape.heads, self.shape.value_dim), dtype=torch.float32)
        tokens, _, count = self._spread((partials > 1).int(), len(partials))
        return Split(starts, results, results.new_empty(results.shape[:2]), tokens, count)

    def _range(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.ends.device)
