"""What the runner needs of a drafter, and what it gives one."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from inflight.engine.forward.device import Device
from inflight.scheduler.step import Step


class Workspace(NamedTuple):
    """The runner's state, which a drafter may read."""

    device: Device
    texts: Mapping[int, "array[int]"]  # by seat: the prompt and the output, as far as steps have been collected


class Proposal(NamedTuple):
    counts: Mapping[int, int]  # by entry, ascending: from 1 to what the step allows it
    tokens: Tensor  # [sum of the counts], int32, on the device


class Drafter(Protocol):
    """A wrong draft costs only time. No method may wait for the device."""

    def propose(self, step: Step, rejected: Tensor | None) -> Proposal | None:
        """Guess what follows the last token of the entries in `step.drafts`, all at once.

        While a step with drafts is in flight, the positions assume that all of them were right. `rejected`, [seats],
        then has how many were not.
        """
