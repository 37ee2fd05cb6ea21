"""How many drafts each sequence gets. The runner's drafter guesses them, and the same step verifies them.

A draft is worth its chance of being accepted, and costs the time that it adds to the step. Both are measured while
serving. In a small step, which waits on memory, more tokens are nearly free; under load, none is worth its time.
"""

from collections.abc import Sequence

from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.step_time import StepTimer, Work

LONGEST = 16
LEAST_CHANCE = 0.1  # of a draft that seems to cost nothing
PRIOR_TRIALS, MEMORY = 2, 0.95  # a sequence's acceptance starts as so many trials, and each new one ages the others
FORGOTTEN_AFTER = 32  # tokens without a draft, after which it starts so again
PROBE_STEPS = 128  # after a miss, from which on one draft is tried in any case, lest the measurements go out of date
TIMED_STEPS = 8  # once there are enough, only one step in so many is timed, since fitting takes time too


class DraftPlanner:
    def __init__(self) -> None:
        self._timer = StepTimer()
        self._steps = 0  # of generation alone
        self._drafting = False  # in the last step
        self._probe_at = 1
        self._usual = 0.6  # the share of first drafts accepted lately, over all sequences

    def choose(self, generating: Sequence[SequenceState], work: Work, budget: int) -> dict[int, int]:
        """The drafts for each entry that gives most tokens a second. `work` is the step without them."""
        if not self._steps or budget < 1:
            return {}
        tokens: float = work.generating + work.context_tokens
        seconds, pairs = self._timer.seconds(work), work.context_pairs + work.generation_reads // work.generating
        per_draft = (
            self._timer.seconds(work._replace(context_tokens=work.context_tokens + 1, context_pairs=pairs)) - seconds
        )
        per_pass = self._timer.seconds(work, 1) - seconds
        rates = [self._record(each)[0] for each in generating]
        chances, drafts = dict.fromkeys(range(len(rates)), 1.0), dict[int, int]()
        for count in range(1, LONGEST + 1):
            least = max(LEAST_CHANCE, per_draft * tokens / seconds if seconds else 0)  # what its time yields otherwise
            chances = {entry: chance for entry, last in chances.items() if (chance := last * rates[entry]) > least}
            more_tokens, more_seconds = sum(chances.values()), per_pass + per_draft * len(chances)
            budget -= len(chances)
            if not chances or budget < 0 or more_tokens * seconds < more_seconds * tokens:
                break
            drafts |= dict.fromkeys(chances, count)
            tokens, seconds = tokens + more_tokens, seconds + more_seconds
        return drafts or ({len(rates) - 1: 1} if self._steps >= self._probe_at else {})

    def verified(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        trials = accepted + (accepted < drafted)
        rate, weight = self._record(sequence)
        weight *= MEMORY**trials
        sequence.draft_record = (rate * weight + accepted) / (weight + trials), weight + trials
        sequence.drafted_at = sequence.computed
        self._usual += 0.05 * ((accepted > 0) - self._usual)
        if accepted < drafted:
            self._probe_at = self._steps + PROBE_STEPS

    def observe(self, work: Work, passes: int, seconds: float) -> None:
        """Hear of a step. `passes` is its longest run of drafts."""
        resumed, self._drafting = passes and not self._drafting, passes > 0
        self._steps += not work.contexts
        if work.contexts or resumed or self._steps < TIMED_STEPS**2 or self._steps % TIMED_STEPS == 0:
            self._timer.observe(work, seconds, passes)

    def _record(self, sequence: SequenceState) -> tuple[float, float]:
        if sequence.draft_record and sequence.computed <= sequence.drafted_at + FORGOTTEN_AFTER:
            return sequence.draft_record
        return min(max(self._usual, 0.5), 0.8), PRIOR_TRIALS
