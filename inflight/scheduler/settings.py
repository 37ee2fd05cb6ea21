"""The scheduler's settings, and the limits that they come to on a device."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from inflight.errors import InflightError, RequestError
from inflight.scheduler.policy import Policy
from inflight.scheduler.request import Request
from inflight.settings import Settings, setting

Chunking = Literal["off", "fcfs", "equal"]
# What may change while serving.
CHANGEABLE = (
    "policy",
    "max_num_tokens",
    "max_batch_size",
    "chunking",
    "preferred_batch_size",
    "max_queue_delay_ms",
    "target_ttft_ms",
    "target_tpot_ms",
)
SIMULATED = ("acceptance_rate", "draft_time")  # what stands for a drafter where no model runs


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_num_tokens: int
    max_batch_size: int
    max_seq_len: int  # prompt plus output; never more than the cache holds
    block_size: int
    kv_cache_tokens: int  # that it holds if every layer keeps all of them
    # The cache groups, each of which has a block table: the tokens that its layers attend to, or 0 for all.
    windows: tuple[int, ...] = (0,)
    state_tokens: int = 0  # a copy of a recurrent model's state takes the blocks of so many tokens of one group
    adapter_slots: int = 0  # the most adapters that running sequences may use; 0 for any number

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From JSON that has them among other values. Raises a KeyError, TypeError or ValueError for a wrong one."""
        sizes = {each.name: values[each.name] for each in fields(cls) if each.default is MISSING}
        windows = tuple(values.get("windows", cls.windows))
        counts = {name: values.get(name, 0) for name in ("state_tokens", "adapter_slots")}
        if not windows or any(type(each) is not int or each < 0 for each in (*windows, *counts.values())):
            raise ValueError("windows must be a list of whole numbers, and state_tokens and adapter_slots one each")
        if any(type(each) is not int or each < 1 for each in sizes.values()):
            raise ValueError("a limit must be a whole number, 1 or more")
        return cls(**sizes, windows=windows, **counts)

    @property
    def blocks(self) -> int:
        """For each cache group, though any group may use any block."""
        return self.kv_cache_tokens // self.block_size


@dataclass(frozen=True, kw_only=True)
class SchedulingSettings(Settings):
    max_num_tokens: int | None = setting(
        None, "Most tokens in one step. Default: by device.", minimum=1, aliases=["max_num_batched_tokens"]
    )
    max_batch_size: int | None = setting(
        None, "Most sequences running at once. Default: by device.", minimum=1, aliases=["max_num_seqs"]
    )
    max_seq_len: int | None = setting(
        None, "Longest prompt plus output. Default: the model's window.", minimum=2, aliases=["max_model_len"]
    )
    kv_cache_tokens: int | None = setting(None, "Tokens that the KV cache holds. Default: by free memory.", minimum=2)
    block_size: int | None = setting(None, "Tokens in a KV block. Default: by backend.", minimum=1)
    max_loras: int | None = setting(
        None, "Most adapters on the device at once; others are swapped in. Default: by free memory.", minimum=1
    )
    policy: str | Policy | type = setting(
        "balanced",
        "balanced, guaranteed-no-evict, max-utilization (or fcfs), static-batch, prefill-first, stall-free, "
        "shortest-first, mlfq, cache-aware, fair, deadline, or your own as FILE.py:CLASS. "
        "Arguments follow in parentheses: mlfq(quantum=4).",
    )
    chunking: Chunking = setting("fcfs", "How contexts share a step's tokens.")
    prefix_cache: bool = setting(True, "Share full blocks between prompts that begin alike.")
    preferred_batch_size: tuple[int, ...] = setting((), "Start requests in groups of these sizes.", minimum=1)
    max_queue_delay_ms: float = setting(0.0, "How long a request may wait for its group to fill.", minimum=0)
    target_ttft_ms: float | None = setting(None, "Target for the time to the first token.", minimum=0)
    target_tpot_ms: float | None = setting(None, "Target for the time per later token.", minimum=0)
    speculate: str | None = setting(None, "Draft tokens with ngram, mtp, a smaller model or an EAGLE-3 head.")
    acceptance_rate: float = setting(
        0.0, "For a cost model: how often a draft is right, if those before it are.", minimum=0, maximum=1
    )
    draft_time: float = setting(0.0, "For a cost model: seconds for each pass of the drafter.", minimum=0)
    step_log: Path | None = setting(None, "Write each step to this JSON Lines file.")

    def limits(self, defaults: Limits) -> Limits:
        """What the user set, with the device's `defaults` adapted to it. Their `max_seq_len` is the model's window."""
        cache_tokens = self.kv_cache_tokens or defaults.kv_cache_tokens
        block_size = self.block_size or min(defaults.block_size, cache_tokens)
        if block_size > cache_tokens:
            raise InflightError(
                f"A cache of {cache_tokens} tokens holds no block of {block_size}: "
                "raise --kv-cache-tokens or lower --block-size."
            )
        if self.max_seq_len and self.max_seq_len > defaults.max_seq_len:
            raise InflightError(f"--max-seq-len passes the model's window: set it to {defaults.max_seq_len} or less.")
        max_num_tokens = self.max_num_tokens or max(defaults.max_num_tokens, self.max_batch_size or 0)
        limits = replace(
            defaults,
            max_num_tokens=max_num_tokens,
            max_batch_size=self.max_batch_size or min(defaults.max_batch_size, max_num_tokens),
            max_seq_len=self.max_seq_len or defaults.max_seq_len,
            block_size=block_size,
            adapter_slots=self.max_loras or defaults.adapter_slots,
        )
        return self.with_cache(limits, cache_tokens // block_size)

    def with_cache(self, limits: Limits, blocks: int) -> Limits:
        """`limits`, with a cache of so many blocks, which also bounds a sequence."""
        tokens = blocks * limits.block_size
        if self.max_seq_len and self.max_seq_len > tokens:
            raise InflightError(
                f"A sequence of {self.max_seq_len} tokens cannot fit a cache of {tokens}: "
                "raise --kv-cache-tokens or lower --max-seq-len."
            )
        return replace(limits, kv_cache_tokens=tokens, max_seq_len=min(limits.max_seq_len, tokens))

    def changed(self, values: Mapping[str, Any], limits: Limits, ceiling: Limits) -> tuple[Self, Limits]:
        """These settings and `limits` with new `values`, in any spelling. The runner's buffers hold `ceiling`."""
        changes = self._canonical(values)
        if fixed := [name for name in changes if name not in CHANGEABLE]:
            raise InflightError(f"{fixed[0]} cannot change while serving. These can: {', '.join(CHANGEABLE)}.")
        settings = replace(self, **changes)
        budgets = {name: getattr(settings, name) for name in ("max_num_tokens", "max_batch_size") if name in changes}
        for name, value in budgets.items():
            if value > getattr(ceiling, name):
                raise InflightError(f"{name} cannot pass {getattr(ceiling, name)} while serving: restart with more.")
        return settings, replace(limits, **budgets)


def check_fits(request: Request, limits: Limits, chunking: Chunking) -> None:
    """Raise a RequestError if the request could never run."""
    length = len(request.prompt)
    if not length:
        raise RequestError("The prompt is empty.", param="prompt")
    if length + request.max_tokens > limits.max_seq_len:
        raise RequestError(
            f"The maximum context length is {limits.max_seq_len} tokens, and this request needs "
            f"{length + request.max_tokens}: {length} of prompt and {request.max_tokens} of output.",
            param="prompt",
            code="context_length_exceeded",
        )
    if length - request.received_tokens > limits.max_num_tokens and (request.whole or chunking == "off"):
        raise RequestError(
            f"A prompt of {length} tokens is not chunked, and a step holds {limits.max_num_tokens}: "
            "shorten it or raise --max-num-tokens.",
            param="prompt",
            code="context_length_exceeded",
        )
