"""The body of POST /v1/responses: its items become messages, and its tools functions."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, field_validator

from inflight.errors import RequestError
from inflight.server.common.bodies import MAX_ITEMS, Body, LongList, ShortList, or_text
from inflight.server.common.conversation import ConversationBody
from inflight.server.common.fields import STATELESS
from inflight.server.common.messages import Content, Function, FunctionCall, Message, Named, Role, ToolCall, text_of
from inflight.server.http import Json
from inflight.server.openai.bodies import JsonSchema, OpenAIBody, ResponseFormat

Calls = Literal["function_call", "custom_tool_call", "function_call_output", "custom_tool_call_output"]


class Item(Named):
    type: Literal["message", "reasoning", "item_reference", Calls] = "message"
    role: Role | None = None
    content: Content = []
    summary: Content = []
    call_id: str = ""
    arguments: str = ""
    input: str = ""
    output: Content = []


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _ToolKind(Body):
    type: str = "function"

    @field_validator("type")
    @classmethod
    def _is_the_clients(cls, kind: str) -> str:
        if kind not in ("function", "custom", "namespace"):
            advice = 'leave it out (in Codex, set web_search = "disabled")'
            raise RequestError(f"This server runs no tool itself, and so none of type {kind:.40}: {advice}.")
        return kind


class FlatTool(Function, _ToolKind):
    """Its type is checked first, so that a built-in tool is refused by name."""

    format: InputFormat = InputFormat()

    def function(self, name: str, about_namespace: str) -> Function:
        """These models call only functions, so a custom tool is one with a single string."""
        description = "\n".join(filter(None, [about_namespace, self.description]))
        if self.type != "custom":
            return Function(name=name, description=description, parameters=self.parameters, strict=self.strict)
        syntax, definition = self.format.syntax, self.format.definition
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if syntax == "lark":
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
        elif syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Function(name=name, description=description, parameters=parameters, strict=syntax == "regex")


class ToolOrNamespace(FlatTool):
    tools: ShortList[FlatTool] = []

    @field_validator("tools")
    @classmethod
    def _is_flat(cls, tools: list[FlatTool]) -> list[FlatTool]:
        if any(each.type == "namespace" for each in tools):
            raise RequestError("A namespace cannot hold another: list them side by side.")
        return tools


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Body):
    unsupported = {"verbosity": "say so in the prompt"}
    format: TextFormat = TextFormat()


class ResponsesBody(OpenAIBody, ConversationBody):
    unsupported = {**OpenAIBody.unsupported, "prompt": STATELESS}
    input: Annotated[ShortList[Item], or_text(lambda text: [{"role": "user", "content": text}], str | list[Item])]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: ShortList[ToolOrNamespace] = []
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    include: LongList[str] = []
    n: Literal[1] = 1

    def response_formats(self) -> list[ResponseFormat]:
        return [self.response_format, ResponseFormat(type=self.text.format.type, json_schema=self.text.format)]

    @cached_property
    def tools_by_name(self) -> dict[str, tuple[str, FlatTool]]:
        """By the name that the model sees: the namespace, if any, and the tool."""
        found: dict[str, tuple[str, FlatTool]] = {}
        for outer in self.tools:
            namespace, tools = (outer.name, outer.tools) if outer.type == "namespace" else ("", [outer])
            for tool in tools:
                name = f"{namespace}__{tool.name}" if namespace else tool.name
                if found.setdefault(name, (namespace, tool))[0] != namespace or len(name) > 256:
                    raise RequestError(f"With its namespace, the name {name} is taken or too long: rename it.", "tools")
        if len(found) > MAX_ITEMS:
            raise RequestError(f"The tools pass the limit of {MAX_ITEMS}.", "tools", "limit_exceeded")
        return found

    def functions(self) -> list[Function]:
        """A namespace's description goes with its first tool."""
        about = {each.name: each.description for each in self.tools if each.type == "namespace"}
        return [tool.function(name, about.pop(space, "")) for name, (space, tool) in self.tools_by_name.items()]

    def turns(self) -> list[Message]:
        system = {"role": "system", "content": self.instructions}
        messages = [Message.model_validate(system)] if self.instructions else []
        thought = None
        for item in self.input:
            if item.type == "reasoning":
                thought = text_of(item.content or item.summary)
                continue
            if item.type.endswith("_call"):
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant"))
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                called = FunctionCall(name=item.full_name, arguments=arguments)
                messages[-1].tool_calls.append(ToolCall(id=item.call_id, function=called))
                messages[-1].reasoning = messages[-1].reasoning or thought
            elif item.type.endswith("_output"):
                messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
            elif item.role:
                messages.append(Message(role=item.role, content=item.content, reasoning=thought))
            else:
                raise RequestError(f"An item with no role is an item_reference, and {STATELESS}.", "input")
            thought = None
        if not messages:
            raise RequestError("input has no message.", "input")
        return messages
