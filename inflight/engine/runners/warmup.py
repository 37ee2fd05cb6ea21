"""Synthetic steps that compile every kernel, and that reach the most memory that a real step can need."""

from collections.abc import Iterator

import numpy as np

from inflight.engine.sampling.masks import Masks
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.step import Start, Step

EVERYTHING = SamplingParams(
    top_k=2,
    top_p=0.9,
    min_tokens=1,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    logit_bias={0: 1.0},
    logprobs=5,
    prompt_logprobs=5,
)


def warmup_steps(tokens: int, seats: int, longest: int, vocabulary: int, drafts: bool) -> Iterator[tuple[Step, Masks]]:
    """A full step of contexts that ask for everything, then a plain context and its generation.

    These steps have no blocks, so they all write to block 0.
    """
    seats = min(seats, tokens)
    # Every seat has a token, and the rest go to as few as can hold them.
    counts = [1 + min(max(tokens - seats - seat * (longest - 2), 0), longest - 2) for seat in range(seats)]
    yield _contexts(counts, EVERYTHING), dict.fromkeys(range(seats), (np.full(-(-vocabulary // 32), -1, np.int32),))
    yield _contexts([1], SamplingParams(temperature=0)), {}
    yield Step(number=-1, ids=[""], seats=[0], positions=[1], counts=[1], generating=1, sampled=[0]), {}
    if drafts and tokens > 2 and longest > 5:
        yield (
            Step(number=-1, ids=[""], seats=[0], positions=[2], counts=[3], generating=1, sampled=[0], drafts={0: 2}),
            {},
        )


def _contexts(counts: list[int], params: SamplingParams) -> Step:
    seats = range(len(counts))
    starts = [Start(seat, Request(id="", prompt=[0] * counts[seat], max_tokens=2, params=params), ()) for seat in seats]
    return Step(
        number=-1,
        ids=[""] * len(counts),
        seats=seats,
        positions=[0] * len(counts),
        counts=counts,
        generating=0,
        sampled=seats,
        starts=starts,
    )
