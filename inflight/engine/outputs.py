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
    # The rest comes with the finish.
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    timings: Timings | None = None
    vector: Sequence[float] = ()


def join_into(outputs: dict[int, Output], news: Output) -> None:
    """Append `news` to the output of the same index."""
    output = outputs.setdefault(news.index, news)
    if output is news:
        return
    output.text += news.text
    output.token_ids += news.token_ids
    output.logprobs += news.logprobs
    output.finish_reason, output.cached_tokens = news.finish_reason, news.cached_tokens
    output.timings, output.vector = news.timings, news.vector
