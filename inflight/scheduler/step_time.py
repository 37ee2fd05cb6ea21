"""What a step's time depends on, and an estimate of it that is learnt while serving."""

from collections.abc import Iterable
from operator import mul
from typing import NamedTuple


class Work(NamedTuple):
    generating: int = 0  # sequences
    generation_reads: int = 0  # cached tokens that they attend to
    contexts: int = 0  # sequences
    context_tokens: int = 0  # drafts included
    context_pairs: int = 0  # of a context token and a token that it attends to
    shared_reads: int = 0  # of `generation_reads`, about how many repeat another sequence's: a shared prefix

    @classmethod
    def of(
        cls, generating: int, reads: int, chunks: Iterable[tuple[int, int]], drafts: int = 0, shared: int = 0
    ) -> "Work":
        """`chunks` are the contexts' positions and token counts."""
        contexts, tokens, pairs = 0, drafts, drafts * reads // max(1, generating)
        for position, count in chunks:
            contexts += 1
            tokens += count
            pairs += count * position + count * (count + 1) // 2
        return cls(generating, reads, contexts, tokens, pairs, min(shared, reads))


class StepTimer:
    """A linear model of recent steps' durations, fitted by non-negative least squares on relative error."""

    MEMORY = 0.98  # the weight that older steps keep at each step with contexts
    SWEEPS = 12

    def __init__(self) -> None:
        size = len(self._terms(Work()))
        # Plain steps, those with drafts and those with contexts are forgotten apart, or a quiet spell would erase what
        # contexts cost.
        self._moments = [[[0.0] * (size + 1) for _ in range(size)] for _ in range(3)]
        self._rates = [0.0] * size
        self._stale = False

    def observe(self, work: Work, seconds: float, passes: int = 0) -> None:
        """`passes` are a drafter's. Without them a step of drafts is left out, or contexts would seem as cheap."""
        if seconds <= 0 or (work.context_tokens and not work.contexts and not passes):
            return
        scaled = [term / seconds for term in self._terms(work, passes)] + [1.0]
        for row, term in zip(self._moments[2 if work.contexts else passes > 0], scaled, strict=False):
            row[:] = [self.MEMORY * old + term * other for old, other in zip(row, scaled, strict=True)]
        self._stale = True

    def seconds(self, work: Work, passes: int = 0) -> float:
        """0 until a step has been seen."""
        if self._stale:
            self._fit()
        return float(sum(map(mul, self._rates, self._terms(work, passes))))

    def tokens_within(self, seconds: float, contexts: Iterable[tuple[int, int]]) -> int:
        """How many tokens add at most `seconds` to a step, taken in turn from contexts of (position, tokens left)."""
        if self._stale:
            self._fit()
        per_token, per_pair = self._rates[-2:]
        total = 0
        for position, left in contexts:
            first = per_token + per_pair * position
            cost = left * (first + per_pair * left / 2)
            if cost > max(seconds, 0):
                if seconds <= 0:
                    return total
                # The root of n * (first + per_pair * n / 2) = seconds, in the form that survives per_pair = 0.
                return total + int(2 * seconds / (first + (first**2 + 2 * per_pair * seconds) ** 0.5))
            total += left
            seconds -= cost
        return total

    @staticmethod
    def _terms(work: Work, passes: int = 0) -> tuple[int, ...]:
        return 1, work.generating, work.generation_reads, passes, work.context_tokens, work.context_pairs

    def _fit(self) -> None:
        """Coordinate descent, from the last answer."""
        rows = [[a + b + c for a, b, c in zip(*kinds, strict=True)] for kinds in zip(*self._moments, strict=True)]
        rates = self._rates
        for _ in range(self.SWEEPS):
            for index, row in enumerate(rows):
                if row[index]:
                    rates[index] = max(0.0, rates[index] + (row[-1] - sum(map(mul, row, rates))) / row[index])
        self._stale = False
