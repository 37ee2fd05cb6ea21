"""Messages and tools, as requests give them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from inflight.errors import RequestError
from inflight.server.common.bodies import Body, ShortList, or_text, without_nulls
from inflight.server.http import Json

TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "reasoning_text")


class ContentPart(Body):
    # vLLM's clients may leave the type out.
    unsupported = dict.fromkeys(("image_url", "input_audio", "audio_url", "video_url", "file"), "send only text")
    type: str = Field("text", examples=["text"])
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
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=256)
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Named(Body):
    name: str


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function"] = "function"
    function: Named | None = None


def _as_choice(given: Any) -> Any:
    if isinstance(given, dict) and isinstance(given.get("name"), str):  # as /v1/responses spells it
        return given | {"function": {"name": given["name"]}}
    return {"type": given} if isinstance(given, str) else given


AnyToolChoice = Annotated[
    ToolChoice, BeforeValidator(_as_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice)
]
