"""What goes into the scheduler, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inflight.errors import InflightError
from inflight.params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]
WaitCause = Literal[
    "batch_size", "token_budget", "kv_cache", "batch_delay", "shared_prefix", "policy", "paused", "grammar", "adapter"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One sequence to compute. A call with several prompts or choices makes several of these."""

    id: str  # unique in its engine, and its name in the step log
    prompt: Sequence[int]
    max_tokens: int  # 0 computes the prompt alone
    stop_token_ids: frozenset[int] = frozenset()  # EOS included; never sampled before `params.min_tokens`
    bad_endings: Mapping[tuple[int, ...], Sequence[int]] = field(default_factory=dict)  # what may not follow an output
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0  # 64 bits that stand for the user's seed and the choice
    grammar: str | None = None  # in llguidance's form
    priority: int = 0  # lower starts first
    tenant: str = ""  # whom fairness is owed to; never a key itself
    call: str = ""  # names the sequences of one call, so that a policy can limit their share of the seats
    cache_salt: str = ""  # only requests with the same salt share blocks
    adapter: str = ""  # its name, or none for the base. Likewise, only requests for the same one share blocks
    adapter_eos_tokens: tuple[int, ...] = ()  # those that the base lacks. A grammar may end with them too
    target_ttft_ms: float | None = None
    tags: dict[str, str] = field(default_factory=dict)  # copied to the step log: the answer's id, X-Request-Id
    reads_cache: bool = True  # prompt logprobs need every position computed
    received_tokens: int = 0  # in simulation: of the prompt, those whose cache another replica has computed and sent
    whole: bool = False  # an encoder's input: one step, no blocks, and a vector for a result
    pair_start: int = 0  # of a reranker's input: where the document's token type begins; 0 for nowhere


class Logprob(NamedTuple):
    """A token's log probability under the model's own distribution, and the likeliest tokens with theirs."""

    value: float
    top: Sequence[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Timings:
    """`context_ms`, `generation_ms` and `queue_ms` add up to the latency; `waited_for` splits `queue_ms` by cause."""

    queue_ms: float
    context_ms: float
    generation_ms: float
    waited_for: dict[WaitCause, float]


@dataclass(slots=True)
class Update:
    """What is new of one sequence. Each gets exactly one update with a `finish_reason`, its last."""

    id: str
    tokens: Sequence[int]  # new ones; a stop token is included
    logprobs: Sequence[Logprob] = ()  # one a token, if asked for
    prompt_logprobs: Sequence[Logprob] = ()  # for prompt[1:], whole, in the first update, if asked for
    vector: Sequence[float] = ()
    cached_tokens: int = 0  # of the prompt; set in the first and the last update
    finish_reason: FinishReason | None = None
    timings: Timings | None = None  # with the finish
    error: InflightError | None = None  # with finish_reason "error"
