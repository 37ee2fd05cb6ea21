"""Cutting a step's attention into tasks.

A *tile* is some query rows of one sequence: tokens times the query heads of one KV head. A *task* is a tile, or several
short ones whose sequences begin with the same blocks, which it then reads once for them all.
"""

import numpy as np
from numpy.typing import NDArray

from inflight.kernels.batch import Batch
from inflight.kernels.cpu.attention.cache import PanelCache, panel_offset
from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, kernel
from inflight.kernels.cpu.primitives.tile import ROWS

SEGMENT = 128  # lanes
PANELS = SEGMENT // LANES
Table = NDArray[np.int64]
Planned = tuple[Table, Table, Table]


def plan_tiles(batch: Batch, cache: PanelCache, group: int, window: int) -> Planned:
    """The `tasks`, `tiles` and `offsets` of a `Paging`."""
    shape = cache.shape
    planned: Planned = _plan(
        batch.query_starts.numpy(),
        batch.lengths.numpy(),
        batch.seats.numpy(),
        batch.block_tables[group].numpy(),
        window,
        shape.heads // shape.kv_heads,
        shape.block_size,
        cache.panel_stride,
        cache.shelf_stride,
    )
    return planned


@kernel
def _plan(
    query_starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    seats: NDArray[np.int32],
    block_tables: NDArray[np.int32],
    window: int,
    rows_per_token: int,
    block_size: int,
    panel_stride: int,
    shelf_stride: int,
) -> Planned:
    per_block, padding = ceil_div(block_size, LANES), PANELS  # tiles and fetches may pass a sequence's end
    row_starts = query_starts.astype(np.int64) * rows_per_token
    tile_count = offset_count = 0
    for sequence in range(len(lengths)):
        panels = ceil_div(lengths[sequence], block_size) * per_block
        tile_count += ceil_div(row_starts[sequence + 1] - row_starts[sequence], ROWS)
        offset_count += panels + padding
    tiles, offsets = np.empty((tile_count, 4), np.int64), np.empty(offset_count, np.int64)
    tile = start = 0
    for sequence in range(len(lengths)):
        panels, end_row = ceil_div(lengths[sequence], block_size) * per_block, row_starts[sequence + 1]
        # A segment may begin behind the window, where the table is stale. The first live block is read there instead.
        cached = lengths[sequence] - (query_starts[sequence + 1] - query_starts[sequence])
        first_live = (cached + 1 - window) // block_size if window else 0
        for index in range(panels + padding if panels else 0):
            block, part = divmod(min(max(index, first_live * per_block), panels - 1), per_block)
            panel = block_tables[seats[sequence], block] * per_block + part
            offsets[start + index] = panel_offset(panel, panel_stride, shelf_stride)
        for row in range(row_starts[sequence], end_row, ROWS):
            tiles[tile, 0], tiles[tile, 1] = row, min(ROWS, end_row - row)
            tiles[tile, 2], tiles[tile, 3] = start, lengths[sequence]
            tile += 1
        start += panels + padding
    return _tasks(tiles, offsets, block_size, window), tiles, offsets


@helper
def _tasks(tiles: Table, offsets: Table, block_size: int, window: int) -> Table:
    tasks, count, rows = np.zeros((len(tiles) + 1, 2), np.int64), 0, ROWS
    for tile in range(len(tiles)):
        panels = 0
        if rows + tiles[tile, 1] <= ROWS and not window:
            # Only whole blocks can be shared, and each tile shares with the one before it.
            most = min(tiles[tile, 3], tiles[tile - 1, 3]) // block_size * ceil_div(block_size, LANES)
            while panels < most and offsets[tiles[tile, 2] + panels] == offsets[tiles[tile - 1, 2] + panels]:
                panels += 1
        shared = panels // PANELS * SEGMENT
        if shared:
            tasks[count - 1, 1] = min(tasks[count - 1, 1], shared) if tasks[count - 1, 1] else shared
            rows += tiles[tile, 1]
        else:
            tasks[count, 0], count, rows = tile, count + 1, tiles[tile, 1]
    tasks[count, 0] = len(tiles)
    return tasks[: count + 1]
