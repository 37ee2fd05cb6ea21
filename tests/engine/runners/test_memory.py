import pytest

from inflight.engine.runners.memory import GIB, default_limits, fit_cache
from inflight.errors import InflightError
from inflight.scheduler.settings import SchedulingSettings

BLOCK_BYTES = 1 << 21  # 16 tokens of Llama 3.1 8B, so a GiB is 8,192 tokens


def fit(free, window=8192, gpu=False, **settings):
    settings = SchedulingSettings(**settings)
    wanted = settings.limits(default_limits(gpu, free * GIB, window, 16))
    return fit_cache(settings, wanted, BLOCK_BYTES, free * GIB, gpu)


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


def test_more_seats_than_memory_holds_are_refused():
    assert fit(4, max_batch_size=4096).max_batch_size == 4096
    with pytest.raises(InflightError, match="lower --max-batch-size"):
        fit(4, max_batch_size=10**6)
