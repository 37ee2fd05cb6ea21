"""How one request wants its tokens chosen."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

from inflight.errors import RequestError

MAX_LOGPROBS = 20


class _UnsetFloat(float):
    """The value of a field that the caller left out. It is neutral, and gives way to the model's own default."""


class _UnsetInt(int):
    """Likewise."""


def follows_model(value: object) -> bool:
    return isinstance(value, _UnsetFloat | _UnsetInt)


def check_number(name: str, value: Any, kind: type, least: float, greatest: float) -> None:
    if isinstance(value, kind) and least <= value <= greatest:  # type: ignore[operator]
        return
    wanted = "a whole number" if kind is Integral else "a number"
    if greatest < math.inf:
        wanted += f" from {least} to {greatest}"
    elif least > -math.inf:
        wanted += f", {least} or more"
    raise RequestError(f"{name} must be {wanted}, not {value!r:.40}.", name)


def _check_kind(name: str, value: Any, kind: type, wanted: str) -> None:
    if not isinstance(value, kind | None):
        raise RequestError(f"{name} must be {wanted}, not {value!r:.40}.", name)


def _number(default: float | None, kind: type, least: float = -math.inf, greatest: float = math.inf) -> Any:
    return field(default=default, metadata={"check": partial(check_number, kind=kind, least=least, greatest=greatest)})


def _of_kind(kind: type, wanted: str) -> Any:
    """Left out or None, it asks for nothing."""
    return field(default=None, metadata={"check": partial(_check_kind, kind=kind, wanted=wanted)})


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """The HTTP bodies take their sampling fields from here. The bounds keep logits finite in float32."""

    max_tokens: int | None = _number(None, Integral, 0)  # None: up to the context
    min_tokens: int = _number(0, Integral, 0)
    n: int = _number(1, Integral, 1)
    temperature: float = _number(_UnsetFloat(1), Real, 0, 100)  # 0: greedy
    top_k: int = _number(_UnsetInt(0), Integral, -1)  # 0 or -1: off
    top_p: float = _number(_UnsetFloat(1), Real, 0, 1)
    min_p: float = _number(_UnsetFloat(0), Real, 0, 1)
    seed: int | None = _number(None, Integral)  # -1: none
    stop: Sequence[str] = _of_kind(Iterable, "a string or a list of strings")
    stop_token_ids: Sequence[int] = _of_kind(Iterable, "a list of token ids")
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    bad_words: Sequence[str] = _of_kind(Iterable, "a string or a list of strings")
    allowed_token_ids: Sequence[int] = _of_kind(Iterable, "a list of token ids")
    presence_penalty: float = _number(0.0, Real, -2, 2)
    frequency_penalty: float = _number(0.0, Real, -2, 2)
    repetition_penalty: float = _number(_UnsetFloat(1), Real, 0.01, 100)
    logit_bias: Mapping[int, float] = _of_kind(Mapping, "a dict by token id")
    # How many alternatives to report beside each chosen token, and beside each token of the prompt.
    logprobs: int | None = _number(None, Integral, 0, MAX_LOGPROBS)
    prompt_logprobs: int | None = _number(None, Integral, 0, MAX_LOGPROBS)
    # Structured output: at most one of these. It decides when the answer ends, over min_tokens and ignore_eos.
    json_schema: Mapping[str, Any] | None = _of_kind(Mapping, "a dict, such as a pydantic model's model_json_schema()")
    regex: str | None = _of_kind(str, "a string")
    grammar: str | None = _of_kind(str, "a string")  # in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        for name, default, check in _CHECKS:
            if (value := getattr(self, name)) is not default:
                check(name, value)
        # Plain copies, which the engine's process can be sent and the caller cannot change.
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        for name in ("stop_token_ids", "allowed_token_ids"):
            object.__setattr__(self, name, () if (ids := getattr(self, name)) is None else tuple(ids))
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, Real, -100, 100)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not pass max_tokens.", "min_tokens")
        if sum(given is not None for given in (self.json_schema, self.regex, self.grammar)) > 1:
            raise RequestError("Give only one of json_schema, regex and grammar.")
        for name in ("stop", "bad_words"):
            texts = [given] if isinstance(given := getattr(self, name), str) else list(given or ())
            if not all(isinstance(text, str) for text in texts):
                raise RequestError(f"{name} must be a string or a list of strings.", name)
            object.__setattr__(self, name, tuple(filter(None, texts)))

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """With a model's `defaults` in the fields that were left out. Its stop strings count as its EOS."""
        unset = [name for name in defaults if follows_model(getattr(self, name))]
        unset += ["stop"] if "stop" in defaults and not self.stop and not self.ignore_eos else []
        return replace(self, **{name: defaults[name] for name in unset}) if unset else self


_CHECKS = [(each.name, each.default, each.metadata["check"]) for each in fields(SamplingParams) if each.metadata]
