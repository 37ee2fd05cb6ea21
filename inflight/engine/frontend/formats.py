"""How model families write thinking and tool calls. The parser, the grammar and the tokenizer all read these rows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple


class Thinking(NamedTuple):
    open: str
    close: str
    # In Harmony an answer is a series of messages, each with a header and `close`. These two mark text for the user:
    # the answer itself, and a remark before a call.
    headers: tuple[str, ...] = ()
    efforts: tuple[str, ...] = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


THINK = Thinking("<think>", "</think>")
THINKINGS = (
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        ("low", "medium", "high"),
    ),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    THINK,
)


class Tags(NamedTuple):
    """Arguments that come one by one: `key`, the parameter's name, and its value between a pair of marks."""

    key: str
    text: tuple[str, str]  # around a string, which is written as it is
    json: tuple[str, str]  # around any other value
    between: str = ""
    quote: str = ""  # Gemma's, around the strings within a list or an object


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `begin` call (`again` call)* `end`. A call is a name within `head`, arguments, and `close`."""

    openers: tuple[str, ...]  # announce calls amid text; `begin` starts with the first. With none, calls are all
    begin: str
    head: tuple[str, str]
    close: str = ""
    again: str | None = None  # None: one call a turn
    end: str = ""
    tags: Tags | None = None  # None: the arguments are a JSON object
    # What models also write, and so the parser reads.
    extra_glue: tuple[str, ...] = ()
    after_name: str = "(?!)"  # a regex
    # Names the format in a template that cannot write a call.
    sign: str | None = None

    def named(self, name: str) -> str:
        return name.join(self.head)

    @property
    def is_object(self) -> bool:
        """Whether name and arguments together are a JSON object."""
        return self.head[0].startswith("{")

    @property
    def glue(self) -> list[str]:
        """What may stand around calls, white space aside. The longest comes first."""
        texts = [*self.openers[:1], self.begin, self.close.lstrip("}"), self.again or "", self.end]
        lines = "\n".join(texts).split("\n")
        return sorted({*map(str.strip, lines), *self.extra_glue} - {""}, key=lambda piece: (-len(piece), piece))

    @property
    def name_ends(self) -> str:
        """The characters that a function's name cannot have, since they end it."""
        following = self.head[1] + (self.tags.key if self.tags else "")
        return "\n" + following[0] + following.lstrip()[0]

    @property
    def key_ends(self) -> str:
        """Likewise for a parameter's name."""
        assert self.tags
        return "\n" + self.tags.text[0][0] + self.close[0]


_OBJECT = '{"name": "', '", "arguments": '
_EITHER_KEY = r'"\s*,\s*"(?:arguments|parameters)"\s*:'
HERMES = CallFormat(
    openers=("<tool_call>",),
    begin="<tool_call>\n",
    head=_OBJECT,
    close="}\n</tool_call>",
    again="\n<tool_call>\n",
    after_name=_EITHER_KEY,
    sign="<tool_call>",
)
LLAMA = CallFormat(
    openers=(),
    begin="",
    head=('{"name": "', '", "parameters": '),
    close="}",
    extra_glue=("<|python_tag|>", ";"),
    after_name=_EITHER_KEY,
    sign="ipython",
)
MISTRAL_LIST = CallFormat(
    openers=("[TOOL_CALLS]",),
    begin="[TOOL_CALLS][",
    head=_OBJECT,
    close="}",
    again=", ",
    end="]",
    extra_glue=("[",),
    after_name=_EITHER_KEY,
    sign="[TOOL_CALLS]",
)
MISTRAL = CallFormat(
    openers=("[TOOL_CALLS]",),
    begin="[TOOL_CALLS]",
    head=("", "[ARGS]"),
    again="[TOOL_CALLS]",
    after_name=r"\[CALL_ID\]\w{0,32}\[ARGS\]",
    sign="[CALL_ID]",
)
HARMONY = CallFormat(
    openers=("<|channel|>commentary to=", "<|channel|>analysis to=", "to=functions."),
    begin="<|channel|>commentary to=functions.",
    head=("", " <|constrain|>json<|message|>"),
    extra_glue=("<|channel|>analysis", "to=functions."),
    after_name=r".{0,64}?<\|message\|>",
    sign="<|channel|>",
)
QWEN = CallFormat(
    openers=("<tool_call>", "<function="),
    begin="<tool_call>\n",
    head=("<function=", ">\n"),
    close="</function>\n</tool_call>",
    again="\n<tool_call>\n",
    tags=Tags("<parameter=", (">\n", "\n</parameter>\n"), (">\n", "\n</parameter>\n")),
)
GEMMA = CallFormat(
    openers=("<|tool_call>",),
    begin="<|tool_call>",
    head=("call:", "{"),
    close="}<tool_call|>",
    again="<|tool_call>",
    tags=Tags("", (':<|"|>', '<|"|>'), (":", ""), between=",", quote='<|"|>'),
)
MINIMAX = CallFormat(
    openers=("<minimax:tool_call>",),
    begin="<minimax:tool_call>\n",
    head=('<invoke name="', '">\n'),
    close="</invoke>\n",
    again="",
    end="</minimax:tool_call>",
    tags=Tags('<parameter name="', ('">', "</parameter>\n"), ('">', "</parameter>\n")),
)


def _glm(line_end: str) -> CallFormat:
    around = f"</arg_key>{line_end}<arg_value>", f"</arg_value>{line_end}"
    return CallFormat(
        openers=("<tool_call>",),
        begin="<tool_call>",
        head=("", line_end),
        close="</tool_call>",
        again=f"{line_end}<tool_call>",
        tags=Tags("<arg_key>", around, around),
    )


def _deepseek_json(before: str, after: str, fence: str, again: str) -> CallFormat:
    return CallFormat(
        openers=("<｜tool▁calls▁begin｜>",),
        begin="<｜tool▁calls▁begin｜>",
        head=("<｜tool▁call▁begin｜>" + before, after),
        close=fence + "<｜tool▁call▁end｜>",
        again=again,
        end="<｜tool▁calls▁end｜>",
    )


def _deepseek_tags(calls: str, mark: str = "｜DSML｜") -> CallFormat:
    text, json = ((f'" string="{flag}">', f"</{mark}parameter>\n") for flag in ("true", "false"))
    return CallFormat(
        openers=(f"<{mark}{calls}>",),
        begin=f"<{mark}{calls}>\n",
        head=(f'<{mark}invoke name="', '">\n'),
        close=f"</{mark}invoke>\n",
        again="",
        end=f"</{mark}{calls}>",
        tags=Tags(f'<{mark}parameter name="', text, json),
    )


FORMATS = {
    "harmony": HARMONY,
    "gemma-4": GEMMA,
    "minimax-m2": MINIMAX,
    "glm-4.5": _glm("\n"),
    "glm-4.7": _glm(""),
    "deepseek-v3": _deepseek_json("function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n"),
    "deepseek-v3.1": _deepseek_json("", "<｜tool▁sep｜>", "", ""),
    "deepseek-v3.2": _deepseek_tags("function_calls"),
    "deepseek-v4": _deepseek_tags("tool_calls"),
    "deepseek-v4.1": _deepseek_tags("calls", "｜DSML｜ "),
    "qwen-xml": QWEN,
    "hermes": HERMES,
    "mistral": MISTRAL,
    "mistral-list": MISTRAL_LIST,
    "llama-3": LLAMA,
}


def markers_among(names: Collection[str]) -> set[str]:
    """Those of a tokenizer's special tokens that set off thinking or calls.

    A family's count only where its opening token is there too: gpt-oss's <|end|> is a marker, and Phi's is not.
    """
    families = [(each.open, "".join([each.close, *each.headers])) for each in THINKINGS]
    families += [(" ".join(each.openers or each.glue), repr(each).replace("\\", "")) for each in FORMATS.values()]
    present = " ".join(opening + rest for opening, rest in families if any(name in opening for name in names))
    return {name for name in names if name in present}
