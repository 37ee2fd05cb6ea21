"""What the loop needs of whatever executes its steps: a GPU, a CPU or a cost model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from inflight.engine.sampling.masks import Masks
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import Step, StepResult

ReadDrafts = Callable[[], Mapping[int, Sequence[int]]]  # by entry. It waits for the drafter, and not for the step.


class Runner(Protocol):
    """Each step is launched, sampled and collected.

    At depth one: launch(n), sample(n), collect(n). At depth two: launch(n + 1), collect(n), sample(n + 1), so that the
    device has work while the host commits and plans. Steps run on the device in the order of their launch.
    """

    limits: Limits
    ceiling: Limits  # what its buffers hold: budgets changed while serving stay within these
    depth: int
    description: str  # the device and the precision, for people

    def launch(self, step: Step) -> ReadDrafts | None:
        """Start the forward pass. The result is for a step that has drafts under a grammar."""

    def sample(self, step: Step, masks: Masks) -> None:
        """Start choosing the tokens."""

    def collect(self, step: Step) -> StepResult:
        """Wait for the step's results."""
