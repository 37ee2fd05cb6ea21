"""A device's default limits, and how much of its memory the KV cache gets."""

from dataclasses import replace

from inflight.errors import InflightError
from inflight.scheduler.settings import Limits, SchedulingSettings

GIB = 1 << 30
CPU_TOKENS, CPU_SEATS = 512, 128
CPU_CACHE_BYTES = 4 * GIB
SEAT_BYTES = 1 << 19  # about what a seat sets aside: its block table, and a count for each token of the vocabulary
# Left free on a GPU beyond the measured peak: for the graphs' own storage, and for the allocator's fragmentation.
GPU_RESERVE_BYTES = 2 * GIB
STATES_SHARE = 0.4  # of the free memory, the most that a recurrent model's seats take by default


def default_limits(gpu: bool, free: int, window: int, block_size: int, state_bytes: int = 0) -> Limits:
    """The limits if memory were ample: every seat can hold the model's whole window."""
    tokens, seats = (CPU_TOKENS, CPU_SEATS) if not gpu else (8192, 1024) if free > 32 * GIB else (2048, 256)
    seats = seats_within(seats, free, state_bytes)
    return Limits(
        max_num_tokens=tokens,
        max_batch_size=seats,
        max_seq_len=window,
        block_size=block_size,
        kv_cache_tokens=seats * -(-window // block_size) * block_size,
    )


def seats_within(seats: int, free: int, state_bytes: int) -> int:
    """So many, or fewer if each holds a recurrent model's state."""
    return max(min(seats, int(free * STATES_SHARE / state_bytes)), 1) if state_bytes else seats


def cpu_ceiling(limits: Limits, seats: int) -> Limits:
    """On a CPU no buffer is sized by tokens, and a seat takes no memory until it is used."""
    return replace(
        limits,
        max_num_tokens=max(limits.max_num_tokens, limits.kv_cache_tokens),
        max_batch_size=max(limits.max_batch_size, seats),
    )


def fit_cache(
    settings: SchedulingSettings, wanted: Limits, block_bytes: int, free: int, gpu: bool, state_bytes: int = 0
) -> Limits:
    """`wanted`, with a cache that fits in `free` bytes. `block_bytes` is for one block in each cache group.

    On a GPU, `free` is what the seats have left.
    """
    seats = free // (SEAT_BYTES + state_bytes) if state_bytes else max(free // SEAT_BYTES, CPU_SEATS)
    if not gpu and wanted.max_batch_size > seats:
        raise InflightError(f"There is memory for {seats} sequences at once: lower --max-batch-size.")
    free -= 0 if gpu else wanted.max_batch_size * state_bytes
    room = max(free - min(GPU_RESERVE_BYTES, free // 4) if gpu else free * 9 // 10, 0)
    fitting = room // block_bytes
    if (wanted.blocks if settings.kv_cache_tokens else 1) > fitting:
        raise InflightError(
            f"The KV cache does not fit: {room / GIB:.1f} GiB is free for it, or {fitting * wanted.block_size} tokens. "
            + ("Lower --kv-cache-tokens." if fitting else "Free some memory, or lower --max-num-tokens.")
        )
    if settings.kv_cache_tokens:
        return wanted
    one_sequence = -(-wanted.max_seq_len // wanted.block_size)
    usual = fitting if gpu else min(CPU_CACHE_BYTES, free // 2) // block_bytes
    return settings.with_cache(wanted, min(max(min(usual, wanted.blocks), one_sequence), fitting))
