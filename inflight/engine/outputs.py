"""What a caller gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inflight.scheduler.request import FinishReason, Logprob, Timings

TOKEN_BYTES, LOGPROB_BYTES = 16, 64  # about what each adds to an answer


def answer_bytes(tokens: int, alternatives: int | None) -> int:
    """The size of so many tokens, with logprobs unless `alternatives` is None."""
    return tokens * (TOKEN_BYTES if alternatives is None else LOGPROB_BYTES * (2 + alternatives))


class TokenLogprob(NamedTuple):
    token: int
    text: bytes  # its share of the answer's text: none for EOS, nor within a stop string
    value: float
    top: Sequence[tuple[int, float]]  # the likeliest tokens, with their logprobs


@dataclass(slots=True)
class Output:
    """One answer, or in a stream what is new of it."""

    index: int  # prompt * n + choice
    prompt_token_ids: Sequence[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the EOS or stop that ended it included
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: Sequence[Logprob] = ()  # for prompt_token_ids[1:]
    cached_tokens: int = 0
    # The rest comes with the finish.
    finish_reason: FinishReason | None = None
    stop_string: str = ""  # the one that ended it
    timings: Timings | None = None
    vector: Sequence[float] = ()


def join_into(outputs: dict[int, Output], delta: Output) -> None:
    """Append `delta` to the output of the same index."""
    output = outputs.setdefault(delta.index, delta)
    if output is delta:
        return
    output.text += delta.text
    output.token_ids += delta.token_ids
    output.logprobs += delta.logprobs
    output.finish_reason, output.cached_tokens = delta.finish_reason, delta.cached_tokens
    output.stop_string, output.timings, output.vector = delta.stop_string, delta.timings, delta.vector
