"""The KV cache in the tile's layout, and writing to it.

A block is cut into panels of LANES tokens. For each layer and KV head, a panel holds:

    the keys' scales; log2 of the values' scales, and their reciprocals    [3, LANES] float32
    keys, with a token in each lane                                        [head_dim / pair, LANES, pair]
    values, with an element in each lane                                   [LANES / pair, value_dim, pair]

so that attention multiplies both where they lie. A pair is two integers or one float. A token's *lane* is its place
among its sequence's panels: its position, unless the block size leaves panels part empty. An empty lane has a key
scale of zero. A latent is stored in both layouts.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from inflight.kernels.cpu.primitives.jit import LANES, ceil_div, helper, inlined, kernel
from inflight.kernels.cpu.primitives.jobs import Paging, Writing, decode
from inflight.kernels.cpu.primitives.memory import aligned
from inflight.kernels.cpu.primitives.pointers import Pointer, at, moved, on_stack, per_word, pointer, start_of
from inflight.kernels.cpu.primitives.rows import (
    load_until,
    narrow,
    narrow_to,
    normalize,
    row_peak,
    scale_row,
    store_until,
)
from inflight.kernels.cpu.primitives.threads import Mailboxes, Team, in_parallel, share
from inflight.kernels.interface import CacheShape

MAX_HEAD_DIM = 576  # DeepSeek's latent and its rotated part
SCALES = 3
LEAST_VALUE = 1e-6  # smaller ones share its scale, so that a scale's logarithm cannot swamp a score
# On a shelf, one head's parts of this many panels lie together, so that attention reads long runs. A shelf that is
# not used yet takes no memory.
SHELF = 32


def block_shape(shape: CacheShape, value_type: Any) -> tuple[int, int, int, int]:
    """Panels, layers, KV heads, 32-bit words."""
    size = int(np.dtype(value_type).itemsize)
    words = LANES * SCALES + LANES * (shape.head_dim * max(size, 2) + shape.value_dim * size) // 4
    return -(-shape.block_size // LANES), shape.layers, shape.kv_heads, words


class PanelCache:
    def __init__(self, shape: CacheShape, blocks: int, value_type: Any, memory: NDArray[np.uint8] | None) -> None:
        self.shape = shape
        per_block, layers, kv_heads, words = block_shape(shape, value_type)
        if memory is None:
            # A panel to spare, since a tile may read past a narrow head's values. It drops what it finds there.
            memory = aligned((blocks * per_block // SHELF + 1, layers * kv_heads, SHELF, 4 * words), np.uint8)
            self.shelf_stride, self.head_stride, self.panel_stride = memory.strides[:3]
        else:  # a panel's heads lie together, within its block's row
            self.head_stride, self.panel_stride = 4 * words, memory.shape[1] // per_block // 4 * 4
            self.shelf_stride = SHELF * self.panel_stride
        self._memory, self.address = memory, memory.ctypes.data
        self._may_be_nan = words if value_type == np.float32 else SCALES * LANES

    def clear_new_blocks(self, slots: NDArray[np.int32], paging: bytes, team: Team) -> None:
        """Tiles read whole panels, so a block's floats are cleared when its first token arrives."""
        heads = self.shape.layers * self.shape.kv_heads
        team.run(_clear, np.frombuffer(paging, np.uint8), slots, heads, self._may_be_nan)


@kernel
def _clear(mailboxes: Mailboxes, paging: NDArray[np.uint8], slots: NDArray[np.int32], heads: int, count: int) -> None:
    in_parallel(
        start_of(mailboxes), _clear_layers, len(mailboxes), (decode(start_of(paging), Paging), slots, heads, count)
    )


@helper
def _clear_layers(part: int, parts: int, paging: Paging, slots: NDArray[np.int32], heads: int, count: int) -> None:
    """New memory is first touched here, which is slow. So threads take layers, which lie on different pages."""
    block_size = paging.block_size
    for slot in slots:
        if slot >= 0 and slot % block_size == 0:
            for panel in range(lane_of(slot, block_size) // LANES, lane_of(slot + block_size, block_size) // LANES):
                start = paging.cache + panel_offset(panel, paging.panel_stride, paging.shelf_stride)
                for head in range(*share(heads, part, parts)):
                    words = pointer(start + head * paging.head_stride, np.int32)
                    for index in range(count):
                        words[index] = 0


@inlined
def panel_offset(panel: int, panel_stride: int, shelf_stride: int) -> int:
    return panel // SHELF * shelf_stride + panel % SHELF * panel_stride


@inlined
def lane_of(position: int, block_size: int) -> int:
    return position // block_size * ceil_div(block_size, LANES) * LANES + position % block_size  # type: ignore[no-any-return]


@intrinsic
def as_keys(typing: Any, start: Any) -> Any:
    """A pointer to a cache has the type of its values. This gives it the type of its keys."""
    result = start if start.dtype == types.float32 else types.CPointer(types.int16)
    return result(start), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))


@inlined
def keys_and_values(panel: Pointer, head_dim: int) -> tuple[Pointer, Pointer]:
    keys = as_keys(moved(panel, 4 * SCALES * LANES))
    return keys, pointer(at(keys, LANES * head_dim), panel)


@inlined
def value_bits(cache: Pointer) -> int:
    """Of magnitude. Wide values leave room in a 32-bit sum for the weights that attention multiplies them by."""
    return 7 if per_word(cache) == 4 else 11


@helper
def write_tokens(part: int, parts: int, tokens: int, job: Writing, paging: Paging, cache: Pointer) -> None:
    heads, kv_heads, head_dim = paging.heads, paging.kv_heads, paging.head_dim
    value_dim, value_start = (
        paging.latent or head_dim,
        head_dim - paging.latent if paging.latent else kv_heads * head_dim,
    )
    for token in range(*share(tokens, part, parts)):
        row, position = at(pointer(job.qkv, np.float32), token * job.width), pointer(paging.positions, np.int32)[token]
        for head in range(job.width // head_dim):
            values, is_value = at(row, head * head_dim), head >= heads + kv_heads
            norm = job.query_norm if head < heads else job.value_norm if is_value else job.key_norm
            if norm.weight:
                normalize(values, values, head_dim, norm)
            if job.rotary and not is_value:
                _rotate(values, at(pointer(job.rotary, np.float32), position * job.rotary_dim), job.rotary_dim // 2)
        if job.query_scales:
            scale_row(row, row, heads * head_dim, pointer(job.query_scales, np.float32)[position])
        slot = pointer(paging.slots, np.int32)[token]
        panel, lane = divmod(lane_of(slot, paging.block_size), LANES)
        offset = panel_offset(panel, paging.panel_stride, paging.shelf_stride)
        for head in range(kv_heads if slot >= 0 and job.width > heads * head_dim else 0):
            key = at(row, (heads + head) * head_dim)
            place = moved(cache, offset + (job.layer * kv_heads + head) * paging.head_stride)
            _store_token(place, lane, key, at(key, value_start), head_dim, value_dim)


@inlined
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    for index in range(0, half, LANES):
        first, second = load_until(head, index, half), load_until(at(head, half), index, half)
        cos, sin = load_until(angles, index, half), load_until(at(angles, half), index, half)
        store_until(head, index, half, first * cos - second * sin)
        store_until(at(head, half), index, half, second * cos + first * sin)


@inlined
def _store_token(panel: Pointer, lane: int, key: Pointer, value: Pointer, head_dim: int, value_dim: int) -> None:
    keys, values = keys_and_values(panel, head_dim)
    scales, narrowed, pair = pointer(panel, np.float32), on_stack(MAX_HEAD_DIM, keys), per_word(keys)
    scales[lane] = narrow(narrowed, key, head_dim)
    for word in range(head_dim // pair):
        pointer(keys, np.int32)[word * LANES + lane] = pointer(narrowed, np.int32)[word]
    scale = narrow_to(narrowed, value, value_dim, row_peak(value, value_dim) + LEAST_VALUE, 2 ** value_bits(panel) - 1)
    scales[LANES + lane], scales[2 * LANES + lane] = np.log2(scale), 1 / scale
    for index in range(value_dim):
        values[(lane // pair * value_dim + index) * pair + lane % pair] = narrowed[index]
