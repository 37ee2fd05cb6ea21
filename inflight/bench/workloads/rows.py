"""One request of a workload, and the checks on its fields."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MAX_LENGTH = 1 << 24  # tokens in a prompt or an output
OUTPUT_PIECE = 0  # stands for tokens that the model generated


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadRow:
    id: str
    arrival: float = 0.0  # seconds
    prompt_tokens: int = 0  # 0 if only a tokenizer can tell
    output_tokens: int  # the answer's true length, which policies never see
    max_tokens: int | None = None  # what the request asks for, if that is more
    max_tokens_assumed: bool = False  # the file does not say, so all its rows share one cap
    prompt: str | Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    # A prompt whose tokens are unknown, as (name, length) segments. Segments of one name hold the same tokens.
    pieces: Sequence[tuple[int, int]] = ()
    priority: int = 0
    tenant: str = ""
    cache_salt: str = ""
    adapter: str = ""
    target_ttft_ms: float | None = None
    whole: bool = False  # an encoder's input
    # The id of the turn before. This row is sent when that ends, with that one's prompt and answer before its own.
    follows: str | None = None

    @property
    def takes_cap(self) -> bool:
        return self.max_tokens is None or self.max_tokens_assumed

    def placeholder_prompt(self, index: int) -> "array[int]":
        """Token ids for simulation: equal pieces give equal tokens. `index` must be unique to the row."""
        tokens = array("i")
        for name, length in self.pieces or [(-1 - index, self.prompt_tokens)]:
            tokens += array("i", [name]) * length
        return tokens


def number(record: Mapping[str, Any], name: str, default: float | None = None, minimum: float = 0) -> float:
    """Raises a ValueError that names the field."""
    value = record.get(name)
    if value is None:
        if default is None:
            raise ValueError(f"{name} is missing")
        return default
    try:
        parsed = float(str(value))
    except ValueError:
        parsed = math.nan
    if not math.isfinite(parsed) or parsed < minimum:
        raise ValueError(f"{name} must be a number, {minimum} or more, not {value!r:.40}")
    return parsed


def count(record: Mapping[str, Any], name: str, default: int | None = None, minimum: int = 0) -> int:
    value = number(record, name, default, minimum)
    if value != int(value) or value > MAX_LENGTH:
        raise ValueError(f"{name} must be a whole number up to {MAX_LENGTH}, not {record[name]!r:.40}")
    return int(value)
