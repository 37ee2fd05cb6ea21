"""The body of POST /v1/messages: its blocks become messages, and its tools functions."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from inflight.errors import RequestError
from inflight.server.common.bodies import Body, GenerationBody, ShortList, check_inner_items, or_text
from inflight.server.common.conversation import ConversationBody, Effort
from inflight.server.common.messages import (
    Content,
    ContentPart,
    Function,
    FunctionCall,
    FunctionName,
    Message,
    ToolCall,
)
from inflight.server.http import Json

# Claude Code begins its system prompt with a line that changes with each request, and would defeat the prefix cache.
BILLING_LINE = "x-anthropic-billing-header:"
_NEEDED = {"text": "text", "tool_use": "name"}  # by a block's type


class Block(Body):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = []
    is_error: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (name := _NEEDED.get(self.type)) and name not in self.model_fields_set:
            raise RequestError(f"A block of type {self.type} needs the key {name}.")
        return self


class BlockMessage(Body):
    unsupported = {"tool_calls": "send tool_use blocks"}
    role: Literal["user", "assistant", "system"]
    content: Annotated[ShortList[Block], or_text(lambda text: [{"type": "text", "text": text}], str | list[Block])] = []

    def turns(self) -> list[Message]:
        """Each tool result is a turn of its own, before the rest."""
        results, turn = [], Message(role=self.role)
        for block in self.content:
            if block.type == "tool_result":
                content = [ContentPart(text="The call failed:")] * block.is_error + block.content
                results.append(Message(role="tool", tool_call_id=block.tool_use_id, content=content))
            elif block.type == "tool_use":
                if self.role != "assistant":
                    raise RequestError("A tool_use block belongs in a turn of the assistant's.", "messages")
                called = FunctionCall(name=block.name, arguments=block.input)
                turn.tool_calls.append(ToolCall(id=block.id, function=called))
            elif block.type == "text":
                turn.content.append(ContentPart(text=block.text))
        turn.reasoning = "\n".join(block.thinking for block in self.content if block.thinking)
        return [*results, turn] if turn.content or turn.tool_calls or not results else results


class SchemaTool(Body):
    unsupported = {"input_examples": "put them in the description"}
    type: Literal["custom"] = "custom"  # the others are Anthropic's own tools
    name: FunctionName
    description: str = ""
    input_schema: Json
    strict: bool = False


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    unsupported = {"task_budget": "use max_tokens"}
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(GenerationBody, ConversationBody):
    unsupported = {
        **GenerationBody.unsupported,
        **{alias: "use output_config.format" for alias, name in GenerationBody.aliases.items() if "." in name},
        **dict.fromkeys(("response_format", "structured_outputs"), "use output_config.format"),
    }
    aliases = {
        **{alias: name for alias, name in GenerationBody.aliases.items() if "." not in name},
        "stop_sequences": "stop",
        "output_format": "output_config.format",
    }
    messages: ShortList[BlockMessage]
    system: Content = []
    tools: ShortList[SchemaTool] = []
    output_config: OutputConfig = OutputConfig()
    n: Literal[1] = 1

    @field_validator("messages", mode="before")
    @classmethod
    def _check_results(cls, given: object) -> object:
        """A result's parts lie one level deeper than a ShortList counts."""
        contents = (each.get("content") for each in given if isinstance(each, dict)) if isinstance(given, list) else ()
        check_inner_items([block for each in contents if isinstance(each, list) for block in each], None)
        return given

    def turns(self) -> list[Message]:
        system = [part for part in self.system if not part.text.startswith(BILLING_LINE) or "\n" in part.text.strip()]
        turns = [turn for message in self.messages for turn in message.turns()]
        return [Message(role="system", content=system), *turns] if system else turns

    def functions(self) -> list[Function]:
        return [
            Function(name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict)
            for tool in self.tools
        ]

    def variables(self) -> Json:
        """A last turn of the assistant's is the start of the answer."""
        return self.chat_template_kwargs | (
            {"continue_final_message": True} if self.messages[-1].role == "assistant" else {}
        )

    @cached_property
    def constraint(self) -> Json:
        return {"json_schema": self.output_config.format.schema_} if self.output_config.format else {}

    @property
    def effort(self) -> Effort | None:
        return self.output_config.effort or super().effort

    @property
    def thinks(self) -> bool:
        """Only when asked, since clients that did not ask take the first block for the answer."""
        return bool(self.thinking and super().thinks)


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
