"""Checkpoints and chat templates in the manner of families that are too large to test with."""

import io
import json
from pydoc_data.topics import topics

import sentencepiece

from tests.support import TINY

# Like Mistral's: one BOS, no system role, and call ids of nine characters.
MISTRAL_TEMPLATE = """{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'user' %}[INST] {{ m.content }}[/INST]
{%- elif m.role == 'tool' %}
{%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif -%}
[TOOL_RESULTS]{{ m.content }}
{%- elif m.role != 'assistant' %}{{ raise_exception('no such role') }}
{%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}
{%- else %}{{ m.content }}{{ eos_token }}{% endif %}
{%- endfor %}"""
# Like Mistral Nemo's in where it puts the system prompt. It also forgets every tool result but a last one.
NEMO_TEMPLATE = """{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages if m.role != 'system' %}
{%- if m.role == 'user' and loop.last and messages[0].role == 'system' %}{{ messages[0].content }} | {% endif %}
{%- if m.tool_calls %}[TOOL_CALLS]{% elif m.role != 'tool' or loop.last %}{{ m.content }}{% endif %}
{%- endfor %}"""
LLAMA_TEMPLATE = """{% if tools %}Environment: ipython {{ tools | tojson }}{% endif %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"""
# Like Qwen3's, or with `open_thought` like DeepSeek-R1's.
THINKING_TEMPLATE = """{% if tools %}Call between <tool_call> tags: {{ tools | tojson }}{% endif %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]
{%- if open_thought %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"""


def save_sentencepiece_model(folder, template, **generation):
    """No weights, and only a SentencePiece file for a tokenizer. <s> is 1, </s> is 2 and <end> is 3."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(" ".join(topics.values()).splitlines()[:3000]),
        model_writer=model,
        model_type="bpe",
        vocab_size=4000,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<end>", "[TOOL_CALLS]", "<think>", "</think>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    files = {
        "config.json": TINY | {"model_type": "llama", "vocab_size": 4000},
        "generation_config.json": {"eos_token_id": [2, 3], **generation},
        "tokenizer_config.json": {
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
            "chat_template": template,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
