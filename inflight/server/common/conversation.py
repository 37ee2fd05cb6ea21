"""A conversation becomes a prompt, and a grammar for its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from inflight.engine.frontend.choice import FindAnswer
from inflight.engine.frontend.formats import HERMES, THINK, Thinking
from inflight.engine.frontend.frontend import Frontend
from inflight.server.common.bodies import Body, StructuredBody
from inflight.server.common.grammar import GrammarWriter
from inflight.server.common.messages import AnyToolChoice, Function, Message, TemplateVariables, ToolChoice
from inflight.server.common.reply import ReplyParser
from inflight.server.common.template import Template
from inflight.server.common.tools import Calling
from inflight.server.http import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ThinkingOptions(Body):
    """Anthropic's, which SGLang takes in a chat too."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted"] = "summarized"
    effort: Effort | None = None


class ReasoningOptions(Body):
    aliases = {"enable": "enabled", "reasoning_effort": "effort"}
    unsupported = dict.fromkeys(("mode", "context", "max_tokens", "exclude"), "use effort, or thinking_token_budget")
    neutral = {"mode": ("standard",), "context": ("auto",), "exclude": (False,)}
    effort: Effort | None = None
    enabled: bool | None = None


class ConversationBody(StructuredBody):
    """What the routes that take a conversation share. Each protocol's way to ask for thinking works on them all."""

    tool_choice: AnyToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateVariables = {}
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingOptions | None = None
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)
    include_reasoning: bool = True

    def turns(self) -> list[Message]:
        raise NotImplementedError

    def functions(self) -> list[Function]:
        raise NotImplementedError

    def variables(self) -> Json:
        return self.chat_template_kwargs

    @property
    def effort(self) -> Effort | None:
        return (self.thinking.effort if self.thinking else None) or self.reasoning_effort or self.reasoning.effort

    @property
    def budget(self) -> int | None:
        own = self.thinking.budget_tokens if self.thinking else None
        return own if self.thinking_token_budget == -1 else self.thinking_token_budget

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        if self.effort == "none" or self.budget == 0 or (self.thinking and self.thinking.type == "disabled"):
            return False
        if self.reasoning.enabled is not None:
            return self.reasoning.enabled
        return True if self.effort or self.thinking else None


@dataclass(frozen=True)
class Turn:
    """What the model is asked, and how to read its answer."""

    text: str
    constraint: Json  # arguments of SamplingParams
    thinking: Thinking
    calling: Calling | None
    opening: str  # the start of the answer, which the prompt already holds
    hides_thinking: bool

    def parser(self) -> ReplyParser:
        return ReplyParser(self.thinking, self.calling, self.opening, self.hides_thinking)

    def answer_finder(self) -> FindAnswer:
        return ReplyParser(self.thinking, None, self.opening).find_answer


class Chat:
    def __init__(self, frontend: Frontend, check_schemas: Callable[[object], None] = lambda schemas: None) -> None:
        self.frontend = frontend
        self.template = Template(frontend)
        self._check_schemas = check_schemas

    def prompt(self, body: ConversationBody, messages: Sequence[Message]) -> tuple[str, str]:
        """The text, and whether it has begun the model's thinking ("open"), leaves that "optional", or rules it out."""
        template, style, variables = self.template, self.template.thinking, body.variables()
        if style and body.thinks is not None:
            variables = template.switch(body.thinks, body.effort) | variables
        text = template.render(messages, body.functions(), variables)
        ending, is_off = text[-64:].rstrip(), body.thinks is False and not variables.get("enable_thinking")
        if ending.endswith((style or THINK).open):
            closed = text + (style or THINK).close + "\n\n" * text.endswith("\n")
            return (closed, "") if is_off else (text, "open")
        if not style or variables.get("continue_final_message") or (ending.endswith(style.close) and not style.headers):
            return text, ""
        if is_off:  # a model that cannot be told so finds its thinking already over
            return text + ("" if template.has_switch else style.open + style.close), ""
        return text, "optional"

    def turn(self, body: ConversationBody, messages: Sequence[Message] = ()) -> Turn:
        """`messages` stand for the body's own."""
        text, thinking = self.prompt(body, messages or body.turns())
        form, style, choice = self.template.native_format, self.template.thinking or THINK, body.tool_choice
        # A model that was not trained to call tools, once forced to, would repeat its call without end.
        parallel = body.parallel_tool_calls and not choice.disable_parallel_tool_use
        calling = Calling.of(form or HERMES, body.functions(), choice, parallel and bool(form or not choice.forces))
        opening = calling.opening if calling and calling.forced and not thinking else ""
        text, opening = text + opening, style.open if thinking == "open" else opening
        constraint, budget = body.constraint, body.budget if thinking else None
        if calling:
            constraint, calling = calling.beside(constraint)
        if enforced := calling.functions.values() if calling and calling.enforced else ():
            self._check_schemas([constraint, [(each.name, each.parameters) for each in enforced]])
        header = "" if body.variables().get("continue_final_message") else "".join(style.headers[:1])
        if enforced or budget or (constraint and (calling or thinking or header)):
            writer = GrammarWriter(self.frontend.tokenizer.markers, style, calling)
            constraint = {"grammar": writer.write(constraint, opening, bool(thinking), header, budget)}
        hidden = not body.include_reasoning or bool(body.thinking and body.thinking.display == "omitted")
        return Turn(text, constraint, style, calling, opening, hidden)
