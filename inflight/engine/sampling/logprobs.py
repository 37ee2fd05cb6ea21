"""Log probabilities under the model's own distribution, computed on the device and read when the step is collected."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from inflight.scheduler.request import Logprob


class Scores(NamedTuple):
    """On their way to the host."""

    values: Tensor  # [rows]
    top_values: Tensor  # [rows, alternatives]
    top_ids: Tensor  # [rows, alternatives]

    def read(self) -> Iterator[Logprob]:
        for value, values, ids in zip(*(each.tolist() for each in self), strict=True):
            yield Logprob(value, list(zip(ids, values, strict=True)))
