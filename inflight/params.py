"""How one request wants its tokens chosen."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Self

from inflight.errors import RequestError

MAX_LOGPROBS = 20

# Each number's kind, least value and greatest value. The bounds keep logits finite in float32.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "n": (Integral, 1, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -math.inf, math.inf),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs")
# The other fields' kinds. None stands for their default.
_KINDS: dict[str, tuple[type, str]] = {
    "stop": (Iterable, "a string or a list of strings"),
    "stop_token_ids": (Iterable, "a list of token ids"),
    "logit_bias": (Mapping, "a dict by token id"),
    "json_schema": (Mapping, "a dict, such as a pydantic model's model_json_schema()"),
    "regex": (str, "a string"),
    "grammar": (str, "a string"),
}


class _UnsetFloat(float):
    """The value of a field that the caller left out. It is neutral, and gives way to the model's own default."""


class _UnsetInt(int):
    """Likewise."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # None: up to the context
    min_tokens: int = 0
    n: int = 1
    temperature: float = _UnsetFloat(1.0)  # 0: greedy
    top_k: int = _UnsetInt(0)  # 0 or -1: off
    top_p: float = _UnsetFloat(1.0)
    min_p: float = _UnsetFloat(0.0)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = _UnsetFloat(1.0)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside each chosen token
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    # Structured output: at most one of these. It decides when the answer ends, over min_tokens and ignore_eos.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                check_number(name, getattr(self, name), *bounds)
        for name, (kind, wanted) in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise RequestError(f"{name} must be {wanted}, not {value!r:.40}.", name)
        # Plain copies, which the engine's process can be sent and the caller cannot change.
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        object.__setattr__(self, "stop_token_ids", tuple(() if self.stop_token_ids is None else self.stop_token_ids))
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, Real, -100, 100)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not pass max_tokens.", "min_tokens")
        if sum(given is not None for given in (self.json_schema, self.regex, self.grammar)) > 1:
            raise RequestError("Give only one of json_schema, regex and grammar.")
        stops = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if not all(isinstance(stop, str) for stop in stops):
            raise RequestError("stop must be a string or a list of strings.", "stop")
        object.__setattr__(self, "stop", tuple(stop for stop in stops if stop))

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """With a model's `defaults` in the fields that were left out."""
        unset = [name for name in defaults if isinstance(getattr(self, name), _UnsetFloat | _UnsetInt)]
        return replace(self, **{name: defaults[name] for name in unset}) if unset else self


def check_number(name: str, value: Any, kind: type, least: float, greatest: float) -> None:
    if isinstance(value, kind) and least <= value <= greatest:  # type: ignore[operator]
        return
    wanted = "a whole number" if kind is Integral else "a number"
    if greatest < math.inf:
        wanted += f" from {least} to {greatest}"
    elif least > -math.inf:
        wanted += f", {least} or more"
    raise RequestError(f"{name} must be {wanted}, not {value!r:.40}.", name)
