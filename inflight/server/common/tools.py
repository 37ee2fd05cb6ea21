"""The calls that an answer may make, and what their schemas say of each parameter."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from inflight.engine.frontend.formats import CallFormat
from inflight.engine.grammars.schemas import FORMATS
from inflight.errors import RequestError
from inflight.server.common.messages import Function, ToolChoice
from inflight.server.http import Json

JSON_TYPES = {str: "string", type(None): "null", bool: "boolean", list: "array", dict: "object"}  # or else a number
ALL_TYPES = frozenset([*JSON_TYPES.values(), "number"])
COMBINING = frozenset(["$ref", "anyOf", "oneOf", "allOf", "not", "if"])
MAX_CASES = 64


@dataclass(frozen=True)
class Calling:
    """The calls that one answer may make."""

    format: CallFormat
    functions: Mapping[str, Function]
    forced: bool
    several: bool
    amid_text: bool = True  # if not, calls are the whole answer or no part of it
    beside_regex: bool = False

    @classmethod
    def of(cls, form: CallFormat, tools: Sequence[Function], choice: ToolChoice, parallel: bool) -> "Calling | None":
        functions = {each.name: each for each in tools}
        if choice.names is not None:
            if not functions.keys() >= set(choice.names):
                raise RequestError("tool_choice must name one of the tools.", "tool_choice")
            functions = {name: functions[name] for name in choice.names}
        if choice.forces and not functions:
            raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
        if not functions or choice.type == "none":
            return None
        ends = set(form.name_ends)
        if odd := [name for name in functions if name != name.strip() or not ends.isdisjoint(name)]:
            raise RequestError(f"This model's format for calls cannot hold the name {odd[0]!r}: rename it.", "tools")
        return cls(form, functions, choice.forces, parallel and not choice.is_named)

    @cached_property
    def enforced(self) -> bool:
        """Whether a grammar holds the calls to their schemas."""
        return self.forced or not self.amid_text or self.beside_regex or self._any_strict

    @property
    def _any_strict(self) -> bool:
        return any(each.strict for each in self.functions.values())

    @property
    def starts(self) -> tuple[str, ...]:
        """How an answer that is a call under a grammar can begin."""
        form = self.format
        return form.openers[:1] or tuple(form.named(name).rstrip() for name in self.functions)

    def beside(self, constraint: Json) -> "tuple[Json, Calling]":
        """Keep an answer under `constraint` from being read as a call that no grammar has checked."""
        if not constraint or self.forced:
            return constraint, self
        if "regex" in constraint and not self._any_strict:  # the regex itself may describe a call
            return constraint, replace(self, beside_regex=True)
        if "grammar" in constraint:
            raise RequestError("A grammar cannot be combined with tools: use a schema or a regex.", "tools")
        schema, key = constraint.get("json_schema"), "parameters"
        if (
            schema is not None
            and not self.format.openers
            and isinstance(listed := schema.get("properties") or {}, dict)
        ):
            # A bare object is this format's call, so the answer must not begin with the two keys that make one.
            if key in listed and "name" in itertools.takewhile(key.__ne__, listed):
                message = f"The schema's keys name and {key} would read as a tool call with this model: rename one."
                raise RequestError(message, "response_format")
            constraint = {"json_schema": schema | {"properties": listed | {key: listed.get(key, False)}}}
        return constraint, replace(self, amid_text=False)

    @property
    def opening(self) -> str:
        """What a forced call must begin with. In the prompt it costs no steps, and none of `max_tokens`."""
        names = list(self.functions)
        return (self.format.begin + (self.format.named(names[0]) if len(names) == 1 else "")).rstrip(" ")


class Parameter(NamedTuple):
    """Where arguments are tags, only its schema tells the string 12 from the number."""

    types: frozenset[str]
    cases: list[Json] | None  # its alternatives, if a grammar can hold bare text to each

    @classmethod
    def of(cls, root: Json, name: str | None) -> "Parameter":
        cases: list[Json] = []
        pending, plain = [schema_of(root, name)], True
        for each in itertools.islice(pending, MAX_CASES):  # it grows meanwhile, without end if a $ref is circular
            case = each if isinstance(each, dict) else {}
            limits = case.keys() & {"type", "enum", "const", "minLength", "maxLength", *COMBINING}
            plain &= bool(case) and "pattern" not in case and case.get("format") not in FORMATS
            plain &= limits.isdisjoint(COMBINING) or limits in ({"$ref"}, {"anyOf"})
            inner = [referred(root, case)] if "$ref" in case else case.get("anyOf") or case.get("oneOf")
            if isinstance(inner, list):
                pending += inner[: MAX_CASES + 1]
            elif not any(case is other for other in cases):
                cases.append(case)
        if len(pending) > MAX_CASES:
            return cls(ALL_TYPES, None)
        return cls(frozenset().union(*map(types_of, cases)), cases if plain else None)

    def is_text(self, enforced: bool) -> bool:
        """Under a grammar, a string that must fit a pattern is written as JSON."""
        return self.types - {"null"} == {"string"} and (self.cases is not None or not enforced)


def schema_of(root: Json, name: str | None) -> Any:
    """Of a parameter, or of any that is not listed. A recursive model's root is only a reference."""
    listed = (top := referred(root, root) or root).get("properties")
    return listed[name] if isinstance(listed, dict) and name in listed else top.get("additionalProperties", True)


def referred(root: Json, schema: Json) -> Json:
    start, *steps = unquote(target[:1024] if isinstance(target := schema.get("$ref"), str) else "").split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def values_of(case: Json) -> list[Any] | None:
    values = [case["const"]] if "const" in case else case.get("enum")
    return values if isinstance(values, list) else None


def types_of(case: Json) -> frozenset[str]:
    declared = json.dumps(case.get("type") or list(ALL_TYPES)).replace("integer", "number")
    values = values_of(case)
    possible = ALL_TYPES if values is None else {JSON_TYPES.get(type(value), "number") for value in values}
    return frozenset(name for name in possible if name in declared)
