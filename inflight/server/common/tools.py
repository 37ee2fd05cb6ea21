"""How model families write tool calls, and the grammars that hold a model to them."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from inflight.engine.grammars.rules import json_rule
from inflight.errors import RequestError
from inflight.server.common.messages import Function, ToolChoice
from inflight.server.http import Json

ANY_TEXT = r"/(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are JSON objects: `begin` call `close` (`again` call `close`)* `end`."""

    opener: str  # announces calls amid text; without one, a call is the whole answer
    begin: str
    close: str = ""
    again: str | None = None
    end: str = ""
    arguments_key: str = "arguments"
    glue: tuple[str, ...]  # what a model may write around its calls, white space aside

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.arguments_key}":'


HERMES = CallFormat(
    opener="<tool_call>",
    begin="<tool_call>\n",
    close="\n</tool_call>",
    again="\n<tool_call>\n",
    glue=("<tool_call>", "</tool_call>"),
)
MISTRAL = CallFormat(
    opener="[TOOL_CALLS]", begin="[TOOL_CALLS][", again=", ", end="]", glue=("[TOOL_CALLS]", "[", ",", "]")
)
LLAMA = CallFormat(opener="", begin="", arguments_key="parameters", glue=("<|python_tag|>", ";"))


def format_of(template: str) -> CallFormat | None:
    signs = {"<tool_call>": HERMES, "[TOOL_CALLS]": MISTRAL, "ipython": LLAMA}
    return next((each for sign, each in signs.items() if sign in template), None)


@dataclass(frozen=True)
class Calling:
    """The calls that one answer may make."""

    format: CallFormat
    functions: Mapping[str, Function]
    forced: bool
    several: bool
    amid_text: bool = True  # if not, calls are the whole answer or no part of it

    @classmethod
    def of(cls, form: CallFormat, tools: Sequence[Function], choice: ToolChoice, parallel: bool) -> "Calling | None":
        functions = {each.name: each for each in tools}
        if choice.type == "function":
            if choice.function is None or (name := choice.function.name) not in functions:
                raise RequestError("tool_choice must name one of the tools.", "tool_choice")
            return cls(form, {name: functions[name]}, forced=True, several=False)
        if choice.type == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
        allowed = functions and choice.type != "none"
        return cls(form, functions, choice.type == "required", parallel) if allowed else None

    @property
    def enforced(self) -> bool:
        return self.forced or any(each.strict for each in self.functions.values())

    @property
    def starts(self) -> tuple[str, ...]:
        """How an answer that is a call under a grammar can begin."""
        return tuple(self.format.begin + self.format.head(name) for name in self.functions)

    def beside(self, constraint: Json) -> "tuple[Json, Calling]":
        """Keep an answer under `constraint` from being read as a call that no grammar has checked."""
        if not constraint or self.forced:
            return constraint, self
        schema, key = constraint.get("json_schema"), self.format.arguments_key
        if schema is not None and not self.format.opener and isinstance(listed := schema.get("properties") or {}, dict):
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
        return self.format.begin + (self.format.head(names[0]) if len(names) == 1 else "")


class GrammarWriter:
    """Writes the grammar of a chat answer: perhaps thinking, then calls, a schema's instance or free text."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers  # such as <think>, where they are single tokens: a grammar names those by id

    def write(self, answer: str | None, calling: Calling | None, opened: bool, thinking: str | None) -> str:
        """`answer` is a rule for the text. `opened`: the prompt ends in `calling.opening`. See `Chat.thinking`."""
        rules = {"answer": answer} if answer else {}
        reply = "answer"
        if calling:
            rules |= self._call_rules(calling)
            reply = self._reply(calling, answer is not None, opened, rules)
        rules["reply"] = reply
        thought = ""
        if thinking:
            rules |= self._up_to("thought", "</think>")
            closed = 'thought "\\n"{0,2}'
            thought = closed if thinking == "open" else f"({self._literal('<think>')} {closed})?"
        return f"start: {thought} reply\n" + "".join(f"{name}: {rule}\n" for name, rule in rules.items())

    def _call_rules(self, calling: Calling) -> dict[str, str]:
        form, rules, calls = calling.format, {}, []
        for number, function in enumerate(calling.functions.values()):
            rules[f"arguments{number}"] = json_rule(_arguments_schema(function))
            rules[f"rest{number}"] = f'" " arguments{number} {self._literal("}" + form.close)}'
            calls.append(f"{json.dumps(form.head(function.name), ensure_ascii=False)} rest{number}")
        more = f"({self._literal(form.again)} call)*" if calling.several and form.again else ""
        return rules | {"call": " | ".join(calls), "more": f"{more} {self._literal(form.end)}"}

    def _reply(self, calling: Calling, has_answer: bool, opened: bool, rules: dict[str, str]) -> str:
        form = calling.format
        if opened:
            return "rest0 more" if len(calling.functions) == 1 else "call more"
        calls = f"{self._literal(form.begin)} call more"
        if calling.forced:
            return calls
        if has_answer and not calling.amid_text and rules["answer"].startswith("/"):  # a regex may admit a call's start
            starts = " | ".join(map(json.dumps, [*calling.starts, "<think>"]))
            rules |= {"NO_CALL": f"{rules['answer']} & ~(({starts}) {ANY_TEXT})", "answer": "NO_CALL"}
        if has_answer:
            return f"answer | {calls}"
        if not form.opener:
            # The parser looks for a call behind thinking, white space and glue, so free text has none of them first.
            lead = "|".join([r"[\s\x1c-\x1f]", *(each.replace("|", r"\|") for each in form.glue)])
            rules["FREE_TEXT"] = rf"{ANY_TEXT} & ~/(?s:(<think>|({lead})*\{{).*)/"
            return rf"FREE_TEXT | /\s{{1,4}}/? {self._literal('<|python_tag|>')}? {calls}"
        rules |= self._up_to("preamble", form.opener)
        return f"{ANY_TEXT} | preamble {self._literal(form.begin.removeprefix(form.opener))} call more"

    def _up_to(self, name: str, marker: str) -> dict[str, str]:
        """A rule for any text that ends in `marker`. The parser reads text, so a marker in plain tokens counts too."""
        as_token = f" | {ANY_TEXT} {self._literal(marker)}" if marker in self._markers else ""
        return {name: f"{name}_spelt{as_token}", f"{name}_spelt[lazy]": f"{ANY_TEXT} {json.dumps(marker)}"}

    def _literal(self, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, self._markers))})", text) if self._markers else [text]
        return " ".join(f"<[{self._markers[it]}]>" if it in self._markers else json.dumps(it) for it in parts if it)


def _arguments_schema(function: Function) -> Json:
    """The function's schema. One that simply lists its parameters gets no others, which the function could not take."""
    schema = {"type": "object"} | {key: value for key, value in function.parameters.items() if value is not None}
    if schema["type"] != "object":
        raise RequestError(f"The parameters of {function.name} must be a schema of type object.", "tools")
    listed, required = schema.get("properties", {}), schema.get("required", [])
    plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
    if plain and isinstance(listed, dict) and isinstance(required, list) and all(str(it) in listed for it in required):
        return schema | {"additionalProperties": False}
    return schema
