"""Keeps the running sequences to as many adapters as the device has slots for. The runner swaps them."""

from inflight.scheduler.sequence import SequenceState


class AdapterGate:
    """Asked in the queue's order, for one step.

    Others may pass a sequence that finds no slot, but not those for the adapter that was started longest ago. That one
    drains and frees its slot, so nobody waits for ever.
    """

    def __init__(self, slots: int, running: list[SequenceState]) -> None:
        self._slots, self._draining = slots, ""
        self._in_use: dict[str, None] = {}  # the one that was started last comes last
        for sequence in running if slots else ():
            self._use(sequence.request.adapter)

    def admits(self, sequence: SequenceState) -> bool:
        adapter = sequence.request.adapter
        if not adapter or not self._slots:
            return True
        if adapter == self._draining or (adapter not in self._in_use and len(self._in_use) == self._slots):
            self._draining = self._draining or next(iter(self._in_use))
            return False
        self._use(adapter)
        return True

    def _use(self, adapter: str) -> None:
        if adapter:
            self._in_use[adapter] = self._in_use.pop(adapter, None)
