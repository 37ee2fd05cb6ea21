"""Reading the values of config.json and its like."""

from collections.abc import Mapping, Sequence
from typing import Any

from inflight.errors import InflightError

Values = Mapping[str, Any]


class Unimplemented(InflightError):
    """A value that we do not implement. If a native family raises this, the fallback is tried."""


def require(key: str, value: Any, implemented: Sequence[Any], file: str = "config.json") -> None:
    """Refuse, by name, a value that would change the arithmetic in a way that we do not implement."""
    if value not in implemented:
        choices = " or ".join(map(str, implemented))
        raise Unimplemented(f"{key} {value!r} in {file} is not implemented. Choose a model with {choices}.")


def read_size(values: Values, key: str, default: int | None = None) -> int:
    size = values[key] if default is None else values.get(key) or default
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{key} is {size!r}")
    return size
