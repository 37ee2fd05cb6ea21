"""Which sequences are within their call's share of the seats."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable

from inflight.scheduler.sequence import SequenceState


class Calls:
    """A call's first unfinished sequences are within its share. As one leaves the next moves up, so none starves."""

    def __init__(self, share: float) -> None:
        self.share = share  # in seats
        self._within: Counter[str] = Counter()
        self._surplus: defaultdict[str, OrderedDict[SequenceState, None]] = defaultdict(OrderedDict)

    @property
    def any_surplus(self) -> bool:
        return bool(self._surplus)

    def surplus_of(self, call: str) -> Iterable[SequenceState]:
        return self._surplus.get(call, ())

    def add(self, sequence: SequenceState) -> None:
        call = sequence.request.call
        sequence.surplus = bool(call) and self._within[call] + 1 > self.share
        if sequence.surplus:
            self._surplus[call][sequence] = None
        else:
            self._within[call] += 1

    def remove(self, sequence: SequenceState) -> SequenceState | None:
        """Returns the sequence that moves up, whose `surplus` the caller clears."""
        call = sequence.request.call
        if call not in self._surplus:
            self._within[call] -= 1
            if not self._within[call]:
                del self._within[call]
            return None
        surplus = self._surplus[call]
        first = sequence if sequence.surplus else next(iter(surplus))
        del surplus[first]
        if not surplus:
            del self._surplus[call]
        return None if first is sequence else first
