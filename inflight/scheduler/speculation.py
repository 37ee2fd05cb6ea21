"""How many drafts each sequence gets. The runner's drafter guesses them, and the same step verifies them.

A draft is worth its chance of being accepted, and costs the time that it adds to the step. Both are measured while
serving. In a small step, which waits on memory, more tokens are nearly free; under load, none is worth its time.
"""

import math
from collections.abc import Sequence

from inflight.scheduler.sequence import SequenceState
from inflight.scheduler.step_time import StepTimer, Work

LONGEST = 16
LEAST_CHANCE = 0.1  # of a draft that seems to cost nothing
PRIOR_TRIALS, MEMORY = 2, 0.95  # a sequence's acceptance starts as so many trials, and each new one ages the others
FORGOTTEN_AFTER = 32  # tokens without a draft, after which it starts so again
PROBE_STEPS = 512  # at most, from a miss until one draft is tried in any case, lest the measurements go out of date
TIMED_STEPS = 8  # once there are enough, only one quick step in so many is timed, since fitting takes time too
QUICK_SECONDS = 0.02


class DraftPlanner:
    def __init__(self) -> None:
        self._timer = StepTimer()
        self._steps = 0  # of generation alone
        self._drafting = False  # in the last step
        self._probe_at = 1
        self._least_per_token = math.inf  # seconds, in any step so far
        self._usual = 0.6  # the share of first drafts accepted lately, over all sequences

    def choose(self, generating: Sequence[SequenceState], work: Work, budget: int) -> dict[int, int]:
        """The drafts for each entry that gives most tokens a second. `work` is the step without them."""
        if not self._steps or budget < 1:
            return {}
        tokens: float = work.generating + work.context_tokens
        seconds, pairs = self._timer.seconds(work), work.context_pairs + work.generation_reads // work.generating
        as_context = work._replace(context_tokens=work.context_tokens + 1, context_pairs=pairs)
        # Drafts that were timed in small steps seem cheap, so each costs at least what one more sequence would. That
        # cannot be told from a step's fixed cost while the number of sequences is steady, so it has a bound.
        per_sequence = self._timer.seconds(work._replace(generating=work.generating + 1)) - seconds
        per_draft = max(self._timer.seconds(as_context) - seconds, min(per_sequence, self._least_per_token))
        # A small gain under load comes from noise in the estimates, and would not pay for a drafter's catching up. So
        # the gain must pass the rate of misses, times the share of the step's time that grows with its tokens.
        worthwhile = (1 + (1 - self._usual) * per_draft * tokens / seconds) * tokens / seconds if seconds else 0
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
        if drafts and tokens >= worthwhile * seconds:
            return drafts
        return {len(rates) - 1: 1} if self._steps >= self._probe_at else {}

    def verified(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        trials = accepted + (accepted < drafted)
        rate, weight = self._record(sequence)
        weight *= MEMORY**trials
        sequence.draft_record = (rate * weight + accepted) / (weight + trials), weight + trials
        sequence.drafted_at = sequence.computed
        self._usual += 0.05 * ((accepted > 0) - self._usual)
        if accepted < drafted:
            self._probe_at = self._steps + int(PROBE_STEPS * (1 - self._usual) ** 2)

    def observe(self, work: Work, passes: int, seconds: float) -> None:
        """Hear of a step. `passes` is its longest run of drafts."""
        resumed, self._drafting = passes and not self._drafting, passes > 0
        self._least_per_token = min(self._least_per_token, seconds / (work.generating + work.context_tokens))
        self._steps += not work.contexts
        due = self._steps < TIMED_STEPS**2 or self._steps % TIMED_STEPS == 0
        # When drafts resume, the drafter first catches up, which is not what its passes cost.
        if (due or work.contexts or seconds > QUICK_SECONDS) and not resumed:
            self._timer.observe(work, seconds, passes)

    def _record(self, sequence: SequenceState) -> tuple[float, float]:
        if sequence.draft_record and sequence.computed <= sequence.drafted_at + FORGOTTEN_AFTER:
            return sequence.draft_record
        return min(max(self._usual, 0.5), 0.9), PRIOR_TRIALS
