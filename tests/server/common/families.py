"""A chat template in each family's manner, and a frontend for it. They share nothing with the table of formats."""

import json
import re
from typing import NamedTuple
from unittest.mock import Mock

from llguidance import LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from inflight.engine.frontend.frontend import Frontend
from inflight.engine.settings import EngineSettings
from inflight.server.common.conversation import Chat
from tests.support import TINY

END = "<|done|>"
# Jinja for: a call's name, its arguments as JSON, and an argument's key and value.
NAME, ARGUMENTS, KEY = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ k }}"
VALUE = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}\
{% for k, w in v.items() %}{{ k }}:{{ value(w) }}{{ ',' * (not loop.last) }}{% endfor %}}\
{% elif v is iterable %}[{% for w in v %}{{ value(w) }}{{ ',' * (not loop.last) }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def each_argument(text):
    return "{% for k, v in c.function.arguments.items() %}" + text + "{% endfor %}"


def each_call(text, between=""):
    return "{% for c in m.tool_calls %}" + text + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


class Family(NamedTuple):
    calls: str
    thought: tuple[str, str] | None = ("<think>", "</think>")
    opens_thought: bool = False
    shows_tools: bool = True
    text_header: str = ""
    preface: str = ""

    def template(self):
        opening, closing = self.thought or ("", "")
        thought = "{% if m.reasoning_content %}" + opening + "{{ m.reasoning_content }}" + closing + "{% endif %}"
        text = (
            self.preface
            + ("{% if tools %}[tools]{{ tools | tojson }}{% endif %}" if self.shows_tools else "")
            + "{% for m in messages %}[{{ m.role }}]"
            + (thought if self.thought else "")
            + "{% if m.content and m.role == 'assistant' %}" + self.text_header + "{% endif %}{{ m.content }}"
            + "{% if m.tool_calls %}" + self.calls + "{% endif %}" + END + "{% endfor %}"
            + "{% if add_generation_prompt %}[assistant]" + opening * self.opens_thought + "{% endif %}"
        )  # fmt: skip
        return text.replace("\n", '{{ "\\n" }}')  # Jinja would drop a line break behind a tag


def glm(line_end):
    argument = f"<arg_key>{KEY}</arg_key>{line_end}<arg_value>{VALUE}</arg_value>{line_end}"
    return each_call(f"<tool_call>{NAME}{line_end}{each_argument(argument)}</tool_call>", line_end)


def dsml(calls, mark="｜DSML｜"):
    argument = f'<{mark}parameter name="{KEY}" string="{{{{ (v is string) | tojson }}}}">{VALUE}</{mark}parameter>\n'
    invoke = f'<{mark}invoke name="{NAME}">\n{each_argument(argument)}</{mark}invoke>\n'
    return f"\n\n<{mark}{calls}>\n{each_call(invoke)}</{mark}{calls}>"


def deepseek(call, between):
    call = (
        "<｜tool▁call▁begin｜>" + call.replace("ARGUMENTS", "{{ '' + c.function.arguments }}") + "<｜tool▁call▁end｜>"
    )
    return Family(f"<｜tool▁calls▁begin｜>{each_call(call, between)}<｜tool▁calls▁end｜>", shows_tools=False)


OBJECT = '{{ "{" }}"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
ONLY_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
QWEN_ARGUMENT = f"<parameter={KEY}>\n{{{{ v | tojson if v is iterable and v is not string else v }}}}\n</parameter>\n"
MINIMAX_CALL = f'<invoke name="{NAME}">\n' + each_argument(f'<parameter name="{KEY}">{VALUE}</parameter>\n')
GEMMA_ARGUMENTS = "{{ value(dict(c.function.arguments | dictsort)) }}"
FAMILIES = {
    "harmony": Family(
        ONLY_ONE + each_call(f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        text_header="{% if m.tool_calls %}{{ raise_exception('no') }}{% endif %}<|channel|>final<|message|>",
    ),
    "gemma-4": Family(
        each_call(f"<|tool_call>call:{NAME}{GEMMA_ARGUMENTS}<tool_call|>"),
        ("<|channel>thought\n", "\n<channel|>"),
        preface=GEMMA_VALUE,
    ),
    "minimax-m2": Family(
        "\n<minimax:tool_call>\n" + each_call(MINIMAX_CALL + "</invoke>\n") + "</minimax:tool_call>", opens_thought=True
    ),
    "glm-4.5": Family("\n" + glm("\n"), ("\n<think>", "</think>")),
    "glm-4.7": Family(glm(""), opens_thought=True),
    "deepseek-v3": deepseek(f"function<｜tool▁sep｜>{NAME}\n```json\nARGUMENTS\n```", "\n"),
    "deepseek-v3.1": deepseek(f"{NAME}<｜tool▁sep｜>ARGUMENTS", ""),
    "deepseek-v3.2": Family(dsml("function_calls"), opens_thought=True),
    "deepseek-v4": Family(dsml("tool_calls"), opens_thought=True),
    "deepseek-v4.1": Family(dsml("calls", "｜DSML｜ "), opens_thought=True),
    "qwen-xml": Family(
        each_call(f"<tool_call>\n<function={NAME}>\n{each_argument(QWEN_ARGUMENT)}</function>\n</tool_call>", "\n"),
        ("<think>\n", "\n</think>\n\n"),
        opens_thought=True,
    ),
    "hermes": Family(each_call(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n")),
    "mistral": Family(each_call(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"), ("[THINK]", "[/THINK]")),
    "mistral-list": Family(f"[TOOL_CALLS][{each_call(OBJECT, ', ')}]", None),
    "llama-3": Family(ONLY_ONE + each_call(OBJECT.replace('"arguments"', '"parameters"')), None, preface="ipython"),
}
SPECIAL = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "｜DSML｜", "<｜tool▁sep｜>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<minimax:tool_call>", "</minimax:tool_call>"),
    *("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(f"<｜tool▁{what}▁{side}｜>" for what in ("call", "calls") for side in ("begin", "end")),
]


def save_family(folder, template, special=True):
    """No weights, and a token for each byte and a few pairs. With `special`, the markers are special tokens."""
    pairs = [(">", "Ċ"), ("Ċ", "<"), ("<", "/"), ('"', "}"), ("Ċ", "Ċ"), ('"', ">"), ("Ġ", '"')]
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    backend = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, *SPECIAL * special])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template).save_pretrained(folder)
    config = {"model_type": "llama", "max_position_embeddings": 8192, "eos_token_id": backend.token_to_id(END)}
    (folder / "config.json").write_text(json.dumps(TINY | config))


class Speaker:
    """The server's side of a conversation, with no engine."""

    def __init__(self, folder, template, special=True):
        save_family(folder, template, special)
        self.frontend = Frontend(EngineSettings(model=str(folder)), lambda: Mock(limits=Mock(max_seq_len=10**6)))
        self.chat, self.tokenizer = Chat(self.frontend), self.frontend.tokenizer
        self.for_grammars = LLTokenizer(*self.frontend.vocabulary())

    def spelt(self, text):
        """In plain tokens only."""
        return [token for piece in re.findall("(?s).", text) for token in self.tokenizer.encode(piece, False)]
