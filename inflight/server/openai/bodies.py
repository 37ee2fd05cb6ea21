"""The fields that chat, completions and responses share beyond sampling: structured output and stream options."""

import re
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from inflight.engine.grammars.rules import as_lark
from inflight.errors import RequestError
from inflight.server.common.bodies import Body, GenerationBody, ShortList, or_text, parse_json, without_nulls
from inflight.server.http import Json

_SCHEMA_AS_TEXT = or_text(lambda text: parse_json(text.encode(), "The schema"))


class JsonSchema(Body):
    name: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema_: Json | None = Field(default=None, alias="schema")  # where llama.cpp has it

    def constraint(self) -> Json:
        """A misplaced schema is refused: passed over as an unknown key, it would silently constrain nothing."""
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == ("json_schema" if schema is None else "text"):
            places = "response_format.json_schema.schema, or for Responses text.format.schema"
            raise RequestError(f"The type json_schema and a schema go together: put it at {places}.", "response_format")
        if self.type == "json_object" and schema is None:
            schema = {"type": "object"}
        return {} if schema is None else {"json_schema": schema}


class StructuredOutputs(Body):
    """vLLM's way to ask."""

    unsupported = {
        "structural_tag": "use tools, or grammar",
        "whitespace_pattern": "white space is fixed",
        "disable_additional_properties": "set additionalProperties in the schema",
    }
    json_: Annotated[Json | None, _SCHEMA_AS_TEXT] = Field(default=None, alias="json")
    regex: str | None = None
    choice: ShortList[str] = []
    grammar: str | None = None
    json_object: bool = False

    def constraints(self) -> list[Json]:
        choice = "|".join(map(re.escape, self.choice)) if self.choice else None
        asked = [{"json_schema": each} for each in (self.json_, {"type": "object"} if self.json_object else None)]
        grammar = self.grammar and as_lark(self.grammar)
        return list(map(without_nulls, [*asked, {"regex": self.regex}, {"regex": choice}, {"grammar": grammar}]))


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(GenerationBody):
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def response_formats(self) -> list[ResponseFormat]:
        return [self.response_format]

    @cached_property
    def constraint(self) -> Json:
        asked = [each.constraint() for each in self.response_formats()] + self.structured_outputs.constraints()
        if sum(map(bool, asked)) > 1:
            raise RequestError("Give only one response format, json, regex, choice or grammar.", "structured_outputs")
        return next(filter(None, asked), {})
