"""Each setting is declared once, as a dataclass field. Flags, the YAML file and Python arguments come from that."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

import yaml

from inflight.errors import InflightError

CONFIG_VERSION = "1"
Bounds = tuple[float | None, float | None]


def setting(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    aliases: Iterable[str] = (),
    env: str | None = None,
) -> Any:
    """Declare a setting. `aliases` are other engines' names for it; `env` is a variable that the flag falls back on."""
    bounds = minimum, maximum
    return field(default=default, metadata={"help": help, "bounds": bounds, "aliases": tuple(aliases), "env": env})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of an error about a misspelt word."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def base_type(annotation: Any) -> Any:
    """The type that text is parsed into: the first member of a union."""
    return get_args(annotation)[0] if get_origin(annotation) in (Union, UnionType) else annotation


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. Groups combine by inheritance, and values are parsed and checked on construction."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, _checked(declared, getattr(self, declared.name)))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Settings from any of their spellings. `config` names a YAML file, which the other values override."""
        return cls(**cls._with_config(values))

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with `values`, as `of` takes them. None returns a setting to its default."""
        defaults = {each.name: each.default for each in fields(self) if values.keys() & _spellings(each)}
        return replace(self, **defaults | self._with_config(values))

    @classmethod
    def _with_config(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(values)
        config = given.pop("config", None)
        return cls._canonical({} if config is None else _read_config(Path(config))) | cls._canonical(given)

    @classmethod
    def _canonical(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        names = {spelling: each.name for each in fields(cls) for spelling in _spellings(each)}
        canonical = {}
        for written, value in values.items():
            name = str(written).lstrip("-").replace("-", "_")
            if name not in names:
                raise InflightError(f"There is no setting {written!r}.{suggestion(name, names)}")
            if value is not None:
                if names[name] in canonical:
                    raise InflightError(f"{written!r} sets {names[name]} a second time: keep one.")
                canonical[names[name]] = value
        return canonical


def _spellings(declared: Field[Any]) -> tuple[str, ...]:
    return declared.name, *declared.metadata["aliases"]


class _ConfigLoader(yaml.SafeLoader):
    """Refuses repeated and blank keys. Leaves numbers as text, like flags: YAML reads 010 as 8, and 1:30 as 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"it sets {twice[0]} twice. Keep one.")
        if blank := [key.value for key, value in node.value if value.value == "" and not value.style]:
            raise yaml.YAMLError(f"it gives {blank[0]} no value. Give one, or remove the line.")  # as from a template
        return super().construct_mapping(node, deep)


for _kind in ("int", "float"):
    _ConfigLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _ConfigLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InflightError(f"Cannot read the config file {path}: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise InflightError(f"The config file {path} must hold lines like 'max_num_tokens: 512'.")
    if (version := values.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise InflightError(f"The config file {path} has version {version}, and this release reads {CONFIG_VERSION}.")
    return values


def _checked(declared: Field[Any], value: Any) -> Any:
    if value is None and NoneType in get_args(declared.type):
        return None
    if isinstance(declared.type, UnionType) and isinstance(value, get_args(declared.type)[1:]):
        return value  # an object given from Python in place of its name
    try:
        return _parse(base_type(declared.type), value, declared.metadata["bounds"])
    except ValueError as wanted:
        if get_origin(declared.type) is tuple and isinstance(value, list):  # a repeatable flag, shown as it was typed
            value = ",".join(map(str, value))
        raise InflightError(f"{flag(declared.name)} must be {wanted}, not {value!r}.") from None


def _parse(kind: Any, value: Any, bounds: Bounds) -> Any:
    """`value` as a `kind`. Raises a ValueError that says what was wanted."""
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        parts = value if isinstance(value, list | tuple) else [value]
        if item is not str:
            if any(re.search(r"\d,0\d\d", str(part)) for part in parts):  # 1,024 is not 1 and 24
                raise ValueError("a list of numbers with no thousands separator")
            parts = [piece for part in parts for piece in str(part).split(",")]
        return tuple(_parse(item, part, bounds) for part in parts)
    if get_origin(kind) is Literal:
        word = "off" if value is False else value  # YAML reads a bare `off` as false
        if word not in get_args(kind):
            raise ValueError("one of " + ", ".join(get_args(kind)))
        return word
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    if kind in (int, float):
        return _parse_number(kind, value, *bounds)
    if isinstance(value, bool | list | tuple | dict):  # YAML reads a bare `no` as false, and `{...}` as a mapping
        raise ValueError("one piece of text (in YAML, put it in quotes)")
    return kind(str(value))


def _parse_number(kind: type[float], value: Any, minimum: float | None, maximum: float | None) -> float:
    wanted = ("a whole number" if kind is int else "a number") + ("" if minimum is None else f", {minimum} or more")
    try:
        number = float(str(value))
    except ValueError:
        raise ValueError(wanted) from None
    if not math.isfinite(number) or kind(number) != number or (minimum is not None and number < minimum):
        raise ValueError(wanted)
    if maximum is not None and number > maximum:
        raise ValueError(f"from {minimum} to {maximum:,}")
    if kind is int and re.search(r"\.000$", str(value)):  # 100.000 could be a hundred or a hundred thousand
        raise ValueError(f"{wanted}, with no thousands separator")
    return int(value) if kind is int and str(value).isdecimal() else kind(number)  # a float rounds a long seed
