"""How many drafts each sequence may have. The runner's drafter guesses them, and the same step verifies them."""

from inflight.scheduler.sequence import SequenceState


class DraftPlanner:
    """Drafts grow while they are right, and stop for a while when they miss."""

    LONGEST = 16

    def wanted(self, sequence: SequenceState) -> int:
        resting = sequence.planned < sequence.draft_at or sequence.request.grammar is not None
        return 0 if resting else sequence.draft_length

    def verified(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        sequence.draft_length = min(self.LONGEST, 2 * accepted + 2 if accepted == drafted else max(2, accepted))
        sequence.draft_misses = 0 if accepted else min(sequence.draft_misses + 1, 6)
        sequence.draft_at = sequence.computed + 2**sequence.draft_misses - 1

    @staticmethod
    def allowance(step_tokens: int, max_num_tokens: int) -> int:
        """Draft tokens for a step. Only in a small step, which waits on memory, are more tokens nearly free."""
        return min(max(32, max_num_tokens // 64), max_num_tokens) - step_tokens
