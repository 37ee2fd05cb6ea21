"""Messages and tools, as requests give them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from inflight.errors import RequestError
from inflight.server.common.bodies import Body, ShortList, or_text, without_nulls
from inflight.server.http import Json

TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


class ContentPart(Body):
    # vLLM's clients may leave the type out.
    unsupported = dict.fromkeys(("image_url", "input_audio", "audio_url", "video_url", "file"), "send only text")
    type: str = Field(default="text", examples=["text"])
    text: str = ""
    refusal: str = ""

    @field_validator("type")
    @classmethod
    def _is_text(cls, kind: str) -> str:
        if kind not in TEXT_PARTS:
            raise RequestError(f"Content of type {kind:.40} is not supported: this server takes only text.")
        return kind


Content = Annotated[ShortList[ContentPart], or_text(lambda text: [{"text": text}], str | list[ContentPart])]
Role = Literal["system", "developer", "user", "assistant", "tool"]
FunctionName = Annotated[str, Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=256)]
TemplateVariables = Annotated[Json, BeforeValidator(without_nulls)]


def text_of(content: list[ContentPart]) -> str:
    return "\n".join(part.text or part.refusal for part in content)


class FunctionCall(Body):
    name: str
    arguments: str | Json = ""


class ToolCall(Body):
    id: str = ""
    function: FunctionCall


class Message(Body):
    unsupported = {"audio": "this server takes only text", "function_call": "use tool_calls"}
    role: Role
    content: Content = []
    name: str | None = None
    tool_calls: ShortList[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(Body):
    name: FunctionName
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Named(Body):
    name: str = ""
    namespace: str = ""

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        """Chat nests the name, under `function`."""
        return given | inner if isinstance(given, dict) and isinstance(inner := given.get("function"), dict) else given

    @property
    def full_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ToolChoice(Named):
    """In the spellings of chat, Responses and Anthropic."""

    type: Literal["none", "auto", "required", "any", "function", "custom", "tool", "allowed_tools"] = "function"
    mode: Literal["auto", "required"] = "auto"
    tools: ShortList[Named] = []
    disable_parallel_tool_use: bool = False

    @property
    def is_named(self) -> bool:
        return self.type in ("function", "custom", "tool")

    @property
    def forces(self) -> bool:
        return self.is_named or self.type in ("required", "any") or self.mode == "required"

    @property
    def names(self) -> list[str] | None:
        """Of the tools that may be called, unless all may."""
        if self.type == "allowed_tools":
            return [each.full_name for each in self.tools]
        return [self.full_name] if self.is_named else None


def _as_choice(given: Any) -> Any:
    if isinstance(given, dict) and isinstance(given.get("allowed_tools"), dict):
        return given | given["allowed_tools"]
    return {"type": given} if isinstance(given, str) else given


AnyToolChoice = Annotated[
    ToolChoice, BeforeValidator(_as_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice)
]
