"""The scheduler's figures, for metrics."""

from dataclasses import dataclass, field

from inflight.scheduler.request import WaitCause


@dataclass(slots=True)
class Stats:
    # Now.
    running: int = 0
    waiting: int = 0
    queue_cause: WaitCause | None = None  # None if nothing waits
    blocks: int = 0
    blocks_used: int = 0
    blocks_cached: int = 0  # and held by none
    failed_steps: int = 0  # in a row
    # The last step.
    step_sequences: int = 0
    step_context_tokens: int = 0
    step_generation_tokens: int = 0  # drafts included
    step_output_tokens: int = 0
    step_seconds: float = 0.0
    # Since the start.
    steps: int = 0
    context_tokens: int = 0
    generation_tokens: int = 0
    prompt_tokens: int = 0  # of the requests that have started
    cached_tokens: int = 0  # of those prompt tokens
    pauses: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    waited_ms: dict[WaitCause, float] = field(default_factory=dict)  # by the requests that have ended
