import itertools
import random
from collections import Counter

from inflight.replicas.placement import SLACK, ReplicaLoad, pieces, place
from inflight.scheduler.request import Request
from inflight.scheduler.settings import Limits

IDS = itertools.count()


def places(count, seats=128, cache=4096, caches=True):
    limits = Limits(max_num_tokens=512, max_batch_size=seats, max_seq_len=cache, block_size=16, kv_cache_tokens=cache)
    return [ReplicaLoad(limits, caches) for _ in range(count)]


def text(seed, length=200):
    return random.Random(seed).choices(range(1000), k=length)


def request(prompt, **options):
    return Request(id=str(next(IDS)), prompt=prompt, max_tokens=1, **options)


def send(among, *prompts, **options):
    return [among.index(each) for each, _ in place([request(prompt, **options) for prompt in prompts], among)]


def test_strangers_go_to_the_least_busy():
    four = places(4)
    assert [send(four, text(seed))[0] for seed in range(8)] == [0, 1, 2, 3] * 2


def test_a_prefix_is_followed_only_under_its_own_salt_and_if_it_is_cached():
    for caches, salt, expected in (True, "", 0), (True, "other", 1), (False, "", 1):
        two = places(2, caches=caches)
        send(two, text(0))
        assert send(two, text(0) + text(1), cache_salt=salt) == [expected]


def test_a_popular_prefix_does_not_crowd_one_replica():
    four = places(4)
    loads = Counter(send(four, text(0, 2000) + text(seed, 5))[0] for seed in range(100))
    assert len(loads) == 4 and max(loads.values()) <= 1.5 * min(loads.values()) + SLACK + 1


def test_a_free_seat_counts_for_more_than_a_prefix():
    two = places(2, seats=2)
    assert [send(two, text(0))[0] for _ in range(4)] == [0, 0, 1, 1]


def test_the_prompts_of_one_request_are_spread():
    assert Counter(send(places(4), *[text(0) + text(seed, 5) for seed in range(8)])) == dict.fromkeys(range(4), 2)


def test_what_a_full_cache_has_dropped_is_forgotten():
    (one,) = places(1, cache=1000)
    prefixes = [pieces(request(text(seed))) for seed in range(20)]
    for prefix in prefixes:
        one.remember(prefix)
    assert one.cost(prefixes[0]) == 0 > one.cost(prefixes[-1])
