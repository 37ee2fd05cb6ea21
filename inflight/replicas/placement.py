"""Which replica gets a sequence: one that holds its prefix, unless that one is much busier than another."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

from inflight.scheduler.request import Request, Update
from inflight.scheduler.settings import Limits

PIECE = 16  # the shortest piece, in tokens. So many cached tokens outweigh one more open sequence
SLACK = 8  # a replica takes no more once it has this many sequences over 1.5 times those of the least busy


def pieces(request: Request, output: Sequence[int] = ()) -> list[tuple[int, int]]:
    """Cut the tokens into pieces of growing length. Each is a hash of all tokens up to its end, and its length."""
    tokens, key, start, found = (*request.prompt, *output), hash((request.cache_salt, request.adapter)), 0, []
    while not request.whole and (end := start + max(PIECE, start // 8)) <= len(tokens):
        key = hash((key, tokens[start:end]))
        found.append((key, end - start))
        start = end
    return found


class ReplicaLoad:
    """What the frontend knows of a replica: its open sequences, and the prefixes that it has probably cached."""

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

    def hear(self, update: Update) -> None:
        if found := self.open.get(update.id):
            request, output = found
            output += update.tokens
            if update.finish_reason:
                self.remember(pieces(request, output))  # a conversation's next turn begins with all of this
                del self.open[update.id]

    def cost(self, prefix: Sequence[tuple[int, int]]) -> float:
        held = sum(length for _, length in takewhile(lambda piece: piece[0] in self._cached, prefix))
        return len(self.open) - held / PIECE


P = TypeVar("P", bound=ReplicaLoad)


def place(requests: Sequence[Request], replicas: Sequence[P]) -> Iterator[tuple[P, Request]]:
    """Choose a replica for each sequence of a call. They are spread even if they share a prefix, to finish sooner."""
    taken: Counter[P] = Counter()
    for request in requests:
        prefix, least = pieces(request), min(len(each.open) for each in replicas)
        chosen = min(
            (each for each in replicas if len(each.open) <= 1.5 * least + SLACK),
            key=lambda each: (
                len(each.open) >= each.limits.max_batch_size,
                taken[each] >= len(requests) / len(replicas),
                each.cost(prefix),
            ),
        )
        taken[chosen] += 1
        chosen.open[request.id] = request, []
        chosen.remember(prefix)
        yield chosen, request
