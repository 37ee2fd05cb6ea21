"""The grammar of a chat answer: perhaps thinking, then calls, structured output or free text.

The parser reads text, in which a marker's token and its spelling look alike. So wherever the grammar admits any text,
it rules out the spelling of each marker at which the parser would turn.
"""

import json
import re
from collections.abc import Mapping
from functools import partial

from inflight.engine.frontend.formats import Tags, Thinking
from inflight.engine.grammars.rules import json_rule, text_rule
from inflight.errors import RequestError
from inflight.server.common.messages import Function
from inflight.server.common.tools import COMBINING, Calling, Parameter, referred, schema_of, types_of, values_of
from inflight.server.http import Json

ANY_TEXT = r"/(?s:.*)/"
MAX_REPEATED_BYTES = 4 << 20
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_BEYOND_TAGS = COMBINING | {"enum", "const", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
_BEYOND_TAGS |= {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"}
quoted = partial(json.dumps, ensure_ascii=False)


class GrammarWriter:
    """Writes one grammar."""

    def __init__(self, markers: Mapping[str, int], thinking: Thinking, calling: Calling | None) -> None:
        self._markers = markers  # where they are special tokens, a grammar names them by id
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._thinking, self._calling = thinking, calling
        self._rules: dict[str, str] = {}  # the names, by right side
        self._repeated_bytes = 0

    def write(self, constraint: Json, opening: str, may_think: bool, header: str, budget: int | None) -> str:
        """`opening` is in the prompt already: that of the thinking, or of a forced call. `header` precedes text."""
        style, calling, thought = self._thinking, self._calling, ""
        if may_think:
            thought = self._thought(budget) + ' "\\n"{0,2}'
            start = " | ".join(self._literal(lead + style.open) for lead in ("", "\n"))  # GLM 4.5 breaks the line first
            thought = thought if opening else f"(({start}) {thought})?"
        if calling and calling.forced:
            reply = self._calls(calling, "" if may_think else opening)
        else:
            answer = self._answer(constraint) if constraint else self._free_text()
            reply = f"{self._literal(header)} {answer}"
            if calling:
                reply += " | " + (self._calls(calling) if constraint else self._calls_amid_text(calling, answer))
        return f"start: {thought} ({reply})\n" + "".join(f"{name}: {rule}\n" for rule, name in self._rules.items())

    def _thought(self, budget: int | None) -> str:
        close = self._thinking.close
        if budget is None:
            return self._ending(_without(ANY_TEXT, close), close)
        if self._marker.split(close)[0]:  # llguidance can count the tokens of a lexeme only if a token ends it
            message = f"A budget for thinking needs {close} as a special token, which this model lacks: leave it out."
            raise RequestError(message, "thinking_token_budget")
        return (
            f"{self._rule(self._terminal(_without(ANY_TEXT, close)), f'[max_tokens={budget}]')} {self._literal(close)}"
        )

    def _answer(self, constraint: Json) -> str:
        if "grammar" in constraint:
            return self._rule(f"%lark {{\n{constraint['grammar']}\n}}")
        rule = str(text_rule(**constraint))
        if "regex" in constraint and self._calling and not self._calling.amid_text:  # it may admit a call's start
            starts = " | ".join(map(quoted, [*self._calling.starts, self._thinking.open]))
            return self._terminal(rf"{rule} & ~(/\s*/ ({starts}) {ANY_TEXT})")
        return self._rule(rule)

    def _free_text(self) -> str:
        style, form = self._thinking, self._calling and self._calling.format
        turns = [*form.openers, *([style.close] if style.headers else [])] if form else []
        text = rf"{_without(ANY_TEXT, *turns)} & ~(/\s*/ {quoted(style.open)} {ANY_TEXT})"
        if form and not form.openers:
            text += rf' & ~((/\s/ | {" | ".join(map(quoted, form.glue))})* "{{" {ANY_TEXT})'
        return self._terminal(text)

    def _calls_amid_text(self, calling: Calling, text: str) -> str:
        form, style = calling.format, self._thinking
        if not form.openers:
            return rf"/\s{{1,4}}/? {self._literal(form.extra_glue[0])}? {self._calls(calling)}"
        if style.headers:
            return f"({self._literal(style.headers[1])} {self._ending(text, style.close)})? {self._calls(calling)}"
        return f"{self._ending(text, form.openers[0])} {self._calls(calling, form.openers[0])}"

    def _calls(self, calling: Calling, written: str = "") -> str:
        """The calls, but for their start, which is `written`."""
        form = calling.format
        if not calling.enforced:  # the grammar is there for the thinking's sake
            return f"{self._literal((form.begin or '{').removeprefix(written))} <[*]>*"
        rests = {name: self._rule(self._rest(calling, each)) for name, each in calling.functions.items()}
        call = self._rule(" | ".join(f"{self._literal(form.named(name))} {rest}" for name, rest in rests.items()))
        first = f"{self._literal(form.begin.removeprefix(written))} {call}"
        if len(written) > len(form.begin):
            ((name, rest),) = rests.items()
            first = f"{self._literal((form.begin + form.named(name)).removeprefix(written))} {rest}"
        more = f"({self._literal(form.again)} {call})*" if calling.several and form.again is not None else ""
        return f"{first} {more} {self._literal(form.end)}"

    def _rest(self, calling: Calling, function: Function) -> str:
        """What follows a call's head."""
        form, schema, lenient = calling.format, _arguments_schema(function), not function.strict
        try:
            arguments = self._tagged(calling, schema, lenient) if form.tags else self._rule(json_rule(schema, lenient))
        except RequestError as error:
            raise RequestError(f"The tool {function.name}: {error}", "tools", error.code) from None
        return f"{arguments} {self._literal(form.close)}"

    def _tagged(self, calling: Calling, root: Json, lenient: bool) -> str:
        tags, top = calling.format.tags, referred(root, root) or root
        listed, required = top.get("properties") or {}, top.get("required") or []
        assert tags
        if not (isinstance(listed, dict) and isinstance(required, list)):
            raise RequestError("properties must be an object, and required a list.", code="invalid_schema")
        beside_reference = set() if top is root else root.keys() & {"properties", "required", *_BEYOND_TAGS} - {"$ref"}
        if (beyond := top.keys() & _BEYOND_TAGS | beside_reference) and not lenient:
            message = f"This model's format cannot enforce {min(beyond)} beside the parameters: drop it, or strict."
            raise RequestError(message, code="invalid_schema")
        needed, ends = dict.fromkeys(map(str, required)), calling.format.key_ends
        names = [name for name in listed | needed if schema_of(root, name) is not False]
        if odd := [
            name for name in names if name != name.strip(" \t\r,") or not re.fullmatch(f"[^{ends}]{{1,256}}", name)
        ]:
            raise RequestError(f"This model's format cannot hold the parameter {odd[0]!r:.60}.", code="invalid_schema")
        # From the last parameter back: the rule for those from here on, and whether they may all be left out.
        following, optional, between = "", True, self._literal(tags.between)
        if schema_of(root, None) is not False:
            others = "".join(f" & ~{quoted(name)}" for name in listed | needed)
            other = self._parameter(tags, root, None, lenient, self._terminal(r"/[A-Za-z0-9_.-]{1,64}/" + others))
            following = self._rule(f"{other} ({between} {other})*")
        for name in reversed(sorted(names, key=str.lower) if tags.quote else names):  # Gemma's template sorts them
            own = self._parameter(tags, root, name, lenient, quoted(name))
            if following:
                own += f" ({between} {following}){'?' * optional}" + ("" if name in needed else f" | {following}")
            following, optional = self._rule(own), optional and name not in needed
        return following and following + "?" * optional

    def _parameter(self, tags: Tags, root: Json, name: str | None, lenient: bool, key: str) -> str:
        schema = self._standing_alone(root, name)  # first, since it bounds the cost of following references
        parameter, start = Parameter.of(root, name), f"{self._literal(tags.key)} {key}"
        if not parameter.is_text(enforced=True):
            value = self._rule(json_rule(schema, lenient))
            return self._rule(f"{start} {self._literal(tags.json[0])} {value} {self._closing(tags.json[1])}")
        text = " | ".join(_bare_text(case) for case in parameter.cases or () if "string" in types_of(case))
        value = f"{self._literal(tags.text[0])} {self._ending(_without(text, tags.text[1].strip()), tags.text[1])}"
        if "null" in parameter.types:
            value += f" | {self._literal(tags.json[0])} {self._ending(quoted('null'), tags.json[1])}"
        return self._rule(f"{start} ({value})")

    def _standing_alone(self, root: Json, name: str | None) -> Json:
        """A parameter's schema. If it refers to other parts of the tool's, it takes a copy of that along."""
        schema = {"allOf": [schema_of(root, name)]}
        if '"$ref"' not in json.dumps(schema):
            return schema
        text = json.dumps(schema | {"$defs": {"tool": root}}).replace('"$ref": "#', '"$ref": "#/$defs/tool')
        self._repeated_bytes += len(text)
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            message = f"Its size, times its parameters that have a $ref, passes {MAX_REPEATED_BYTES} bytes."
            raise RequestError(message, code="limit_exceeded")
        return dict(json.loads(text))

    def _ending(self, text: str, end: str) -> str:
        """`text` and then `end`. The lexer never steps back, so plain letters of `end` are in the lexeme of `text`."""
        letters = self._marker.split(end)[0]
        return f"{self._terminal(f'({text}) {quoted(letters)}')} {self._closing(end.removeprefix(letters))}"

    def _closing(self, text: str) -> str:
        """Its first marker may be spelt: llguidance panics if only a special token can follow a complex lexeme."""
        letters, *marked = self._marker.split(text, 1)
        if letters or not marked:
            return self._literal(text)
        return f"({self._literal(marked[0])} | {quoted(marked[0])}) {self._literal(marked[1])}"

    def _literal(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        return " ".join(f"<[{self._markers[it]}]>" if it in self._markers else quoted(it) for it in parts)

    def _terminal(self, rule: str) -> str:
        return self._rules.setdefault(f"({rule})", f"T{len(self._rules)}")

    def _rule(self, rule: str, options: str = "") -> str:
        return self._rules.setdefault(rule + " ", f"r{len(self._rules)}{options}").partition("[")[0]


def _without(text: str, *markers: str) -> str:
    return f"({text}) & ~({ANY_TEXT} ({' | '.join(map(quoted, markers))}) {ANY_TEXT})" if markers else text


def _bare_text(case: Json) -> str:
    least, most = (case.get(keyword) for keyword in ("minLength", "maxLength"))
    text = f"/(?s:.){{{least if type(least) is int else 0},{most if type(most) is int else ''}}}/"
    values = [quoted(value) for value in values_of(case) or () if isinstance(value, str)]
    return f"({' | '.join(values)}) & {text}" if values else text


def _arguments_schema(function: Function) -> Json:
    """The function's schema. One that simply lists its parameters gets no others, which the function could not take."""
    schema = {"type": "object"} | {key: value for key, value in function.parameters.items() if value is not None}
    if schema["type"] != "object":
        raise RequestError(f"The parameters of {function.name} must be a schema of type object.", "tools")
    listed, required = schema.get("properties", {}), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_KEYWORDS
    if plain and isinstance(listed, dict) and isinstance(required, list) and all(str(it) in listed for it in required):
        return schema | {"additionalProperties": False}
    return schema
