"""Which replica gets a sequence: one that holds its prefix, unless that one is much busier than another."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

from inflight.scheduler.request import Request
from inflight.scheduler.settings import Limits

PIECE = 16  # tokens. So many in a replica's cache make up for one more sequence there
SLACK = 8  # sequences by which a replica may pass one and a half times the load of the least busy


def pieces(request: Request, output: Sequence[int] = ()) -> list[tuple[int, int]]:
    """The key and length of each piece. A key stands for all the tokens so far, and later pieces are longer."""
    tokens, key, start, found = (*request.prompt, *output), hash(request.cache_salt), 0, []
    while not request.whole and (end := start + max(PIECE, start // 8)) <= len(tokens):
        key = hash((key, tokens[start:end]))
        found.append((key, end - start))
        start = end
    return found


class Place:
    """What the frontend knows of a replica."""

    def __init__(self, limits: Limits, caches: bool) -> None:
        self.limits = limits
        self.open: dict[str, tuple[Request, list[int]]] = {}  # by sequence, each with its output
        self._cached: OrderedDict[int, int] = OrderedDict()  # pieces, the least recently used first
        self._room = limits.kv_cache_tokens if caches else 0

    def remember(self, prefix: Sequence[tuple[int, int]]) -> None:
        for key, length in reversed(prefix):  # so that a prefix is forgotten from its end
            self._room += self._cached.pop(key, 0) - length
            self._cached[key] = length
        while self._room < 0:
            self._room += self._cached.popitem(last=False)[1]

    def cost(self, prefix: Sequence[tuple[int, int]]) -> float:
        held = sum(length for _, length in takewhile(lambda piece: piece[0] in self._cached, prefix))
        return len(self.open) - held / PIECE


P = TypeVar("P", bound=Place)


def place(requests: Sequence[Request], places: Sequence[P]) -> Iterator[tuple[P, Request]]:
    """Open the sequences of one call. They are spread even if they share a prefix, since they wait for each other."""
    taken: Counter[P] = Counter()
    for request in requests:
        prefix, least = pieces(request), min(len(each.open) for each in places)
        chosen = min(
            (each for each in places if len(each.open) <= 1.5 * least + SLACK),
            key=lambda each: (
                len(each.open) >= each.limits.max_batch_size,
                taken[each] >= len(requests) / len(places),
                each.cost(prefix),
            ),
        )
        taken[chosen] += 1
        chosen.open[request.id] = request, []
        chosen.remember(prefix)
        yield chosen, request
