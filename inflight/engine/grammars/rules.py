"""What a request asks for, as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from inflight.engine.grammars.schemas import enforceable
from inflight.errors import RequestError
from inflight.params import SamplingParams

# With free whitespace a model can fill its whole answer with it.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a rule that admits the instances of `schema`."""
    try:
        return "%json " + json.dumps({**enforceable(schema), "x-guidance": JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema cannot be enforced: {error}.", code="invalid_schema") from None


def text_rule(json_schema: Mapping[str, Any] | None = None, regex: str | None = None) -> str | None:
    if regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(regex, use_ascii='d')}/"  # or \d would admit the digits of every script
    return None if json_schema is None else json_rule(json_schema)


def grammar_of(params: SamplingParams) -> str | None:
    rule = text_rule(params.json_schema, params.regex)
    return f"start: {rule}" if rule else params.grammar
