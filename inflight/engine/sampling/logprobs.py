"""Log probabilities under the model's own distribution, computed on the device and read when the step is collected."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from inflight.engine.forward.device import Device
from inflight.scheduler.request import Logprob

ALIGNED_FLOATS = 4


class Scores(NamedTuple):
    """On their way to the host."""

    values: Tensor  # [rows]
    top_values: Tensor  # [rows, alternatives]
    top_ids: Tensor  # [rows, alternatives]

    def read(self) -> Iterator[Logprob]:
        for value, values, ids in zip(*(each.tolist() for each in self), strict=True):
            yield Logprob(value, list(zip(ids, values, strict=True)))


def score(
    device: Device,
    logits: Tensor,  # [rows, vocabulary], float32
    tokens: Tensor,  # [rows]
    alternatives: int,
) -> Scores:
    size = logits.shape[1]
    # On a GPU torch orders a row's sum by its address, so rows are padded until all are aligned alike.
    aligned = functional.pad(logits, (0, -size % ALIGNED_FLOATS), value=-math.inf) if size % ALIGNED_FLOATS else logits
    logprobs = aligned.log_softmax(dim=-1)[:, :size]
    values = logprobs.gather(1, tokens.long().unsqueeze(1)).squeeze(1)
    top = logprobs.topk(min(alternatives, size))
    return Scores(*map(device.download, (values, top.values, top.indices)))
