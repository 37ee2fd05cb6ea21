"""What all request bodies share: how they are read, and the sampling options."""

import codecs
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator
from pydantic_core import PydanticUndefined, from_json

from inflight.errors import RequestError
from inflight.params import SamplingParams, follows_model
from inflight.server.common.fields import ALIASES, NEUTRAL, REFUSED

T = TypeVar("T")
LongList = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong items would be slow to refuse
MAX_ITEMS = 10_000  # messages, parts or tools in one list
MAX_INNER_ITEMS = 50_000  # parts and calls in all the messages together


def check_inner_items(given: Any, most: int | None = MAX_ITEMS) -> Any:
    records = [each for each in given[:most] if isinstance(each, dict)] if isinstance(given, list) else ()
    if sum(len(value) for each in records for value in each.values() if isinstance(value, list)) > MAX_INNER_ITEMS:
        raise RequestError(f"The parts and calls pass the limit of {MAX_INNER_ITEMS}.", code="limit_exceeded")
    return given


ShortList = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ITEMS), BeforeValidator(check_inner_items)]


def parse_json(raw: bytes, what: str = "The body") -> Any:
    """Stricter than the standard library, which admits NaN and lone surrogates."""
    try:
        return from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from None


def object_so_far(text: str) -> dict[str, Any]:
    """What can be read of a JSON object that may be cut short or broken."""
    with contextlib.suppress(ValueError):
        if isinstance(value := from_json(text, allow_inf_nan=False, allow_partial="trailing-strings"), dict):
            return value
    return {}


def without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class Body(BaseModel):
    """Unknown keys, nulls and empty lists count as absent."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Mapping[str, str]] = {}  # known features that are refused, with what to do instead
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = NEUTRAL
    aliases: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(parse_json(raw))
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
            path = ".".join(map(str, error["loc"]))[:200]
            cause = error.get("ctx", {}).get("error")
            if isinstance(cause, RequestError):
                raise RequestError(str(cause), cause.param or path, cause.code) from None
            given = f", not {error['input']!r:.60}" if isinstance(error["input"], str | int | float) else ""
            raise RequestError(f"{path or 'The body'}: {error['msg']}{given}.", path or None) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        present = {key: value for key, value in given.items() if value is not None and value != []}
        for alias in cls.aliases.keys() & present.keys():
            _move(present, alias, cls.aliases[alias])
        for name in sorted(cls.unsupported.keys() & present.keys() - cls.model_fields.keys()):
            if present[name] not in cls.neutral.get(name, (False, "", {})):
                raise RequestError(f"{name} is not supported: {cls.unsupported[name]}.", name, "unsupported_parameter")
        for name in given.keys() - present.keys():
            if given[name] == [] and name in cls.model_fields and cls.model_fields[name].is_required():
                raise RequestError(f"{name} is an empty list, and needs at least one item.", name, "empty_array")
        return present


def _move(body: dict[str, Any], alias: str, path: str) -> None:
    *outer, name = path.split(".")
    if (value := body.pop(alias)) == "":  # llama.cpp's clients send an empty grammar for none
        return
    place = body.setdefault(outer[0], {}) if outer else body
    if not isinstance(place, dict) or place.get(name) not in (None, value):
        raise RequestError(f"{alias} is another name for {path}: give only one.", alias)
    place[name] = value


def or_text(convert: Callable[[str], Any], shown: Any = PydanticUndefined) -> BeforeValidator:
    """For a field that may also be given as text. `shown` is its type in /openapi.json."""
    return BeforeValidator(lambda given: convert(given) if isinstance(given, str) else given, shown)


class ModelBody(Body):
    model: str | None = None


# A field of SamplingParams has its own type in a body too, but for the containers.
_CONTAINERS: dict[Any, tuple[Any, Any]] = {
    Sequence[str]: (Annotated[LongList[str], or_text(lambda text: [text], str | list[str])], []),
    Sequence[int]: (LongList[int], []),
    Mapping[int, float]: (Annotated[dict[int, float], Field(fail_fast=True), BeforeValidator(without_nulls)], {}),
}
# Each route has its own spelling of these, which its view translates.
_SET_BY_VIEWS = ("max_tokens", "logprobs", "prompt_logprobs", "json_schema", "regex", "grammar")


def _with_sampling_fields(base: type[Body]) -> type[Body]:
    declared: dict[str, Any] = {
        each.name: (each.type | None, None)  # type: ignore[operator]
        if follows_model(each.default)
        else _CONTAINERS.get(each.type, (each.type, each.default))
        for each in fields(SamplingParams)
        if each.name not in _SET_BY_VIEWS
    }
    return create_model(base.__name__, __base__=base, **declared)


@_with_sampling_fields
class SamplingBody(Body):
    @cached_property
    def sampling(self) -> SamplingParams:
        given = self.model_fields_set & SamplingBody.model_fields.keys()
        return SamplingParams(**{name: getattr(self, name) for name in given})


class QueuedBody(ModelBody):
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    target_ttft_ms: float | None = Field(None, gt=0)
    cache_salt: str = ""
    user: str = ""


class StructuredBody(Body):
    @cached_property
    def constraint(self) -> dict[str, Any]:
        """The structured output asked for, as arguments of SamplingParams."""
        return {}


class GenerationBody(QueuedBody, SamplingBody, StructuredBody):
    unsupported = REFUSED
    aliases = ALIASES
    stream: bool = False

    def prompt_count(self) -> int:
        return 1
