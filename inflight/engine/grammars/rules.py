"""What a request asks for, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from inflight.engine.grammars.schemas import enforceable
from inflight.errors import RequestError
from inflight.params import SamplingParams

# With free whitespace a model can fill its whole answer with it.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_GBNF_CHARACTERS = 32 << 10  # it is converted in Python, in a time that can grow with the square of its length


def json_rule(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """The right side of a rule that admits the instances of `schema`. `lenient`: pass over what cannot be enforced."""
    style = JSON_STYLE | ({"lenient": True, "coerce_one_of": True} if lenient else {})
    try:
        return "%json " + json.dumps({**enforceable(schema, lenient), "x-guidance": style}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema cannot be enforced: {error}.", code="invalid_schema") from None


def text_rule(json_schema: Mapping[str, Any] | None = None, regex: str | None = None) -> str | None:
    if regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(regex, use_ascii='d')}/"  # or \d would admit the digits of every script
    return None if json_schema is None else json_rule(json_schema)


def as_lark(grammar: str) -> str:
    """From Lark or from GBNF, which llama.cpp's and vLLM's clients write."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if re.search(r"(?m)^[ \t]*start[ \t]*:(?!:=)", grammar):
        return grammar
    if len(grammar) > MAX_GBNF_CHARACTERS:
        raise RequestError(f"The GBNF passes the limit of {MAX_GBNF_CHARACTERS} characters.", code="limit_exceeded")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises bare ones
        message = f"The grammar is neither Lark with a rule start, nor GBNF: {error!s:.200}"
        raise RequestError(message, code="invalid_schema") from None


def grammar_of(params: SamplingParams) -> str | None:
    rule = text_rule(params.json_schema, params.regex)
    return f"start: {rule}" if rule else params.grammar
