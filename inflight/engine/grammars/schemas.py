"""A JSON schema as llguidance can enforce it: without keywords that rule nothing out, or numbers that it rounds."""

import math
import re
from collections.abc import Mapping
from typing import Any

# llguidance enforces these. In JSON Schema any other format is only a note.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NOTES = ("default", "examples", "example")
_SIDE_OF_BOUND = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_BEYOND_REGULAR = re.compile(r"(?<!\\)(\(\?<?[=!]|\\[1-9])")
EXACT_INTEGERS = 2**53  # llguidance reads each number as a float64, which rounds integers from here on


def enforceable(schema: Any, lenient: bool = False) -> Any:
    if isinstance(schema, list):
        return [enforceable(each, lenient) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {key: _cleared(key, value, lenient) for key, value in schema.items() if not _is_idle(key, value)}
    if _BEYOND_REGULAR.search(str(kept.get("pattern"))):
        if not lenient:
            raise ValueError(f"its pattern {kept['pattern']!r:.40} has look-around or a backreference: drop it")
        del kept["pattern"]
    if kept.get("uniqueItems") and not lenient:
        raise ValueError("it has uniqueItems. Ask for a list (list[str] for set[str]), and drop repeats yourself")
    match kept:
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if not kept.keys() & {"anyOf", "required"}:
            kept |= {"anyOf": kept.pop("oneOf"), "required": [tag]}  # with its tag, a value fits one case at most
    return kept


def _cleared(keyword: str, value: Any, lenient: bool) -> Any:
    if keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
        return {name: enforceable(each, lenient) for name, each in value.items()}
    if keyword in _HOLD_SCHEMAS:
        return enforceable(value, lenient)
    side = _SIDE_OF_BOUND.get(keyword, 0)
    if isinstance(value, int | float) and EXACT_INTEGERS <= side * value <= 2**64:
        # The bound of a 64-bit type. The next float inwards is exact, and admits only what the bound does.
        return side * int(math.nextafter(min(side * value, 2**63), 0))
    if keyword not in _NOTES:  # a $ref may point under any keyword
        _check_numbers(keyword, value)
    return value


def _check_numbers(keyword: str, value: Any) -> None:
    if isinstance(value, int | float) and abs(value) >= EXACT_INTEGERS:
        raise ValueError(f"its {keyword} has {value!r:.40}, and numbers must be below 2^53. Use a string for an id")
    for each in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        _check_numbers(keyword, each)


def _is_idle(keyword: str, value: Any) -> bool:
    match keyword:
        case "format":
            return value not in FORMATS
        case "propertyNames":
            return value in (None, {}, {"type": "string"})
        case "uniqueItems":
            return not value
        case _:
            return value is None and keyword != "const"
