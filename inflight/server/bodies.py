"""What all request bodies share: how they are read, and the sampling options."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from inflight.errors import RequestError
from inflight.server.errors import Json

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong items would be slow to refuse
MAX_ITEMS = 10_000  # messages, parts or tools in one list
MAX_INNER_ITEMS = 50_000  # parts and calls in all the messages together


def _with_few_inside(given: Any) -> Any:
    records = [each for each in given[:MAX_ITEMS] if isinstance(each, dict)] if isinstance(given, list) else ()
    if sum(len(value) for each in records for value in each.values() if isinstance(value, list)) > MAX_INNER_ITEMS:
        raise RequestError(f"The parts and calls pass the limit of {MAX_INNER_ITEMS}.", code="limit_exceeded")
    return given


Few = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ITEMS), BeforeValidator(_with_few_inside)]


def parse_json(raw: bytes, what: str = "The body") -> Any:
    """Stricter than the standard library, which admits NaN and lone surrogates."""
    try:
        return from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from None


def without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if item is not None}


class Body(BaseModel):
    """Unknown keys, nulls and empty lists count as absent."""

    model_config = ConfigDict(allow_inf_nan=False)
    lacking: ClassVar[Mapping[str, str]] = {}  # known features that are refused, with what to do instead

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
        for name, advice in cls.lacking.items():
            if given.get(name):
                raise RequestError(f"{name} is not supported: {advice}.", name, "unsupported_parameter")
        return {key: value for key, value in given.items() if value is not None and value != []}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class JsonSchema(Body):
    name: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def constraint(self) -> Json:
        """A misplaced schema is refused: passed over as an unknown key, it would silently constrain nothing."""
        schema = self.json_schema.schema_ if self.json_schema else None
        if (schema is None) == (self.type == "json_schema"):
            places = "response_format.json_schema.schema, or for Responses text.format.schema"
            raise RequestError(f"The type json_schema and a schema go together: put it at {places}.", "response_format")
        if self.type == "json_object":
            schema = {"type": "object"}
        return {} if schema is None else {"json_schema": schema}


def _parsed(given: Any) -> Any:
    return parse_json(given.encode(), "The schema") if isinstance(given, str) else given


class StructuredOutputs(Body):
    """vLLM's way to ask."""

    lacking = dict.fromkeys(("grammar", "structural_tag", "json_object"), "use json, regex or choice")
    json_: Annotated[Json | None, BeforeValidator(_parsed)] = Field(default=None, alias="json")
    regex: str | None = None
    choice: Few[str] = []

    def constraints(self) -> list[Json]:
        choice = "|".join(map(re.escape, self.choice)) if self.choice else None
        return list(map(without_nulls, [{"json_schema": self.json_}, {"regex": self.regex}, {"regex": choice}]))


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Body):
    model: str | None = None


class SamplingBody(Body):
    """These go to SamplingParams as they are. Those left out take the model's own defaults."""

    n: int = 1
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[Many[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])] = []
    stop_token_ids: Many[int] = []
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True), BeforeValidator(without_nulls)] = {}


class QueuedBody(ModelBody):
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    target_ttft_ms: float | None = Field(None, gt=0)
    cache_salt: str = ""
    user: str = ""


class GenerationBody(QueuedBody, SamplingBody):
    lacking = dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "use structured_outputs"
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def prompt_count(self) -> int:
        return 1

    def constraint(self, *own: ResponseFormat) -> Json:
        """The structured output asked for, as arguments of SamplingParams."""
        asked = [each.constraint() for each in (self.response_format, *own)] + self.structured_outputs.constraints()
        if sum(map(bool, asked)) > 1:
            raise RequestError("Give only one response format, json, regex or choice.", "structured_outputs")
        return next(filter(None, asked), {})


class SchedulerBody(Body):
    """The scheduler judges the settings that are not listed here, and suggests the right name for a wrong one."""

    model_config = ConfigDict(extra="allow")
    policy: str | None = Field(None, pattern=r"^[\w-]+$", description="A registered name, never a path.")
    max_num_tokens: int | None = None
    max_batch_size: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, given: Any) -> Any:
        return without_nulls(given)  # an empty list turns preferred_batch_size off
