import pytest

from inflight.engine.runners.memory import GIB, default_limits, fit_cache
from inflight.errors import InflightError
from inflight.scheduler.settings import SchedulingSettings

BLOCK_BYTES = 1 << 21  # 16 tokens of Llama 3.1 8B, so a GiB is 8,192 tokens


def fit(free, window=8192, gpu=False, state_bytes=0, **settings):
    settings = SchedulingSettings(**settings)
    wanted = settings.limits(default_limits(gpu, free * GIB, window, 16, state_bytes))
    return fit_cache(settings, wanted, BLOCK_BYTES, free * GIB, gpu, state_bytes)


@pytest.mark.parametrize(
    ("free", "window", "tokens", "longest"),
    [(64, 8192, 32768, 8192), (4, 8192, 16384, 8192), (64, 131072, 131072, 131072), (10, 131072, 73728, 73728)],
)
def test_a_cpu_cache_is_modest_but_holds_the_window_if_it_can(free, window, tokens, longest):
    limits = fit(free, window)
    assert (limits.kv_cache_tokens, limits.max_seq_len) == (tokens, longest)


def test_a_gpu_cache_takes_all_but_the_reserve():
    assert fit(60, gpu=True).kv_cache_tokens == 58 * 8192


def test_the_users_size_is_kept_or_refused():
    assert fit(64, kv_cache_tokens=400_000).kv_cache_tokens == 400_000
    assert fit(64, kv_cache_tokens=5).block_size == 5
    with pytest.raises(InflightError, match="Lower --kv-cache-tokens"):
        fit(4, kv_cache_tokens=400_000)
    with pytest.raises(InflightError, match="lower --max-seq-len"):
        fit(4, window=131072, max_seq_len=131072)
    with pytest.raises(InflightError, match="Free some memory"):
        fit(0)


def test_a_recurrent_models_states_bound_the_seats_and_leave_the_cache_less():
    limits = fit(10, window=131072, state_bytes=GIB // 8)
    assert (limits.max_batch_size, limits.kv_cache_tokens) == (32, 44224)  # nine tenths of the 6 GiB left
    assert fit(60, gpu=True, state_bytes=GIB // 8).max_batch_size == 192
    with pytest.raises(InflightError, match="memory for 79 sequences at once: lower --max-batch-size"):
        fit(10, state_bytes=GIB // 8, max_batch_size=80)


def test_more_seats_than_memory_holds_are_refused():
    assert fit(4, max_batch_size=4096).max_batch_size == 4096
    with pytest.raises(InflightError, match="lower --max-batch-size"):
        fit(4, max_batch_size=10**6)
