"""What the runner needs of a drafter, and what it gives one."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from inflight.engine.forward.device import Device
from inflight.engine.forward.inputs import BatchInputs, Entries, Inputs
from inflight.kernels.batch import Batch
from inflight.models.layers.cache import CacheLayout, KVCache
from inflight.scheduler.settings import Limits
from inflight.scheduler.step import Step


class Workspace(NamedTuple):
    """The runner's state, which a drafter may read."""

    device: Device
    limits: Limits
    buckets: Sequence[int]  # of the graphs, if there are any
    inputs: Inputs
    texts: Mapping[int, "array[int]"]  # by seat: the prompt and the output, as far as steps have been collected
    last_tokens: Tensor  # [seats], sampled and not yet computed
    rejected: Tensor  # [seats], drafts in the last step that had any


class Proposal(NamedTuple):
    counts: Mapping[int, int]  # by entry, ascending: from 1 to what the step allows it
    tokens: Tensor  # [sum of the counts], int32, on the device


class ForwardResult(NamedTuple):
    """A step's forward pass."""

    entries: Entries
    batch: BatchInputs[Tensor]
    states: Tensor | None  # [tokens, width], from `DraftMethod.forward`


class Drafter(Protocol):
    """A wrong draft costs only time. No method may wait for the device."""

    def propose(self, step: Step, rejected: Tensor | None) -> Proposal | None:
        """Guess what follows the last token of the entries in `step.drafts`, all at once.

        While a step with drafts is in flight, the positions assume that all of them were right. `rejected`, [seats],
        then has how many were not.
        """

    def follow(self, step: Step, computed: ForwardResult) -> None:
        """Hears every step, once it is sampled."""


class DraftMethod(NamedTuple):
    """What `--speculate` comes to, before the runner has sized its cache."""

    build: Callable[[Workspace], Drafter]
    cache_layout: CacheLayout | None = None  # of the drafter's own cache: see `ModelDrafter`
    # Stands in for the model's, if the drafter reads its states: it gives each hidden state, and the state beside it.
    forward: Callable[[Batch, KVCache], Tensor] | None = None
