"""How layers fall into cache groups."""

import pytest

from inflight.kernels.interface import CacheShape
from inflight.models.layers.cache import MOST_GROUPS, CacheLayout, Kept

SHAPE = CacheShape(heads=4, kv_heads=2, head_dim=8)


def layout_of(windows):
    return CacheLayout([Kept(layer, SHAPE, window) for layer, window in enumerate(windows)], 32768)


def gemma3(layers):
    return [1024 * ((layer + 1) % 6 > 0) for layer in range(layers)]


@pytest.mark.parametrize(
    ("windows", "groups", "layers"),
    [
        ([0] * 32, (0,), 32),
        ([4096] * 32, (4096,), 32),
        ([262144] * 32, (0,), 32),
        ([4096, 0] * 13, (0, 4096), 13),
        (gemma3(26), (0, *[1024] * 6), 4),
        (gemma3(34), (0, *[1024] * 6), 5),
        (gemma3(48), (0, *[1024] * 5), 8),
        (gemma3(62), (0, *[1024] * 5), 11),
        ([0] * 27 + [4096], (0,), 28),
    ],
)
def test_published_patterns_get_few_groups_and_little_padding(windows, groups, layers):
    layout = layout_of(windows)
    assert (layout.windows, layout.shapes[0].layers) == (groups, layers)


@pytest.mark.parametrize("count", range(1, 40, 3))
def test_each_layer_has_a_place_of_its_own_in_a_group_that_keeps_enough(count):
    layout = layout_of([(0, 7, 7, 300, 7)[layer * layer % 11 % 5] for layer in range(count)])
    assert len(set(layout.places.values())) == count and len(layout.windows) <= MOST_GROUPS
    for kept, (group, index) in layout.places.items():
        assert index < layout.shapes[group].layers
        assert not layout.windows[group] or 0 < kept.window <= layout.windows[group]


def test_a_layer_that_shares_anothers_cache_takes_no_memory():
    own = [Kept(0, SHAPE, 16), Kept(1, SHAPE, 0)]
    shared = CacheLayout(own * 3, 512)
    assert shared.places.keys() == set(own) and shared.token_elements == 2 * 2 * 2 * 8


@pytest.mark.parametrize(
    ("layers", "period", "sliding", "full"),
    [(15, 5, (1, 256), (1, 512)), (30, 6, (8, 256), (2, 512)), (60, 6, (16, 256), (4, 512))],
    ids=["Gemma 4 E2B", "26B", "31B"],
)
def test_heads_of_two_shapes_leave_little_of_a_block_unused(layers, period, sliding, full):
    shapes = [CacheShape(heads=16, kv_heads=heads, head_dim=dim) for heads, dim in (sliding, full)]
    kept = [Kept(at, shapes[0], 1024) if (at + 1) % period else Kept(at, shapes[1], 0) for at in range(layers)]
    assert CacheLayout(kept, 131072).token_elements <= 1.1 * sum(each.shape.elements for each in kept)
