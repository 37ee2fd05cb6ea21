"""Tokenizers as they are published, against the `tokenizers` library reading the same file."""

import base64
import json
import shutil

import pytest
import tokenizers
from transformers.models.auto import tokenization_auto

from inflight.engine.frontend.frontend import Frontend
from inflight.engine.frontend.tokenizer import Tokenizer
from inflight.engine.settings import EngineSettings
from inflight.models.checkpoints.files import open_checkpoint
from tests.server.models import save_sentencepiece_model
from tests.support import MODEL, TINY

TEXT = "Three tips, café 東京:\n\n1. Sleep.\n    2. Don't  stop"
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
TEKKEN = {
    "config": {"pattern": r" ?\S+|\s+", "default_vocab_size": 263, "default_num_special_tokens": 6, "version": "v7"},
    "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(SPECIAL)],
    "vocab": [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate([*(bytes([byte]) for byte in range(256)), b"Hi"])
    ],
}


def save(folder, model_type, **files):
    for name, content in {"config": TINY | {"model_type": model_type}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_as_written(folder):
    ours, written = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = ours.encode(TEXT, special_tokens=False)
    assert tokens == written.encode(TEXT, add_special_tokens=False).ids
    assert b"".join(ours.pieces[token] for token in tokens).decode().strip() == ours.decode(tokens) == TEXT


@pytest.mark.parametrize(
    ("model_type", "named"),
    [("llama", "LlamaTokenizerFast"), ("qwen3", "LlamaTokenizerFast"), ("qwen2", "LlamaTokenizerFast")],
    ids=["DeepSeek-R1-Distill-Llama", "DeepSeek-R1-0528-Qwen3", "DeepSeek-R1-Distill-Qwen"],
)
def test_a_byte_level_file_is_read_as_written_whatever_class_is_named(tmp_path, model_type, named):
    shutil.copy(open_checkpoint(MODEL).folder / "tokenizer.json", tmp_path)
    save(tmp_path, model_type, tokenizer_config={"tokenizer_class": named})
    assert_as_written(tmp_path)
    assert len(Tokenizer(tmp_path).pretrained) == 49152  # and the class's own special tokens are not added


def test_the_real_model_keeps_its_rule_for_digits():
    assert_as_written(open_checkpoint(MODEL).folder)


def test_a_sentencepiece_vocabulary_is_not_read_as_byte_level(tmp_path):
    save_sentencepiece_model(tmp_path, template=None)
    Tokenizer(tmp_path).pretrained.save_pretrained(tmp_path)
    save(tmp_path, "qwen2")
    assert_as_written(tmp_path)


def test_gpt2_has_the_special_tokens_that_its_files_leave_unsaid():
    assert (
        Tokenizer(open_checkpoint("openai-community/gpt2").folder).render("{{ eos_token }}", [{}], {})
        == "<|endoftext|>"
    )


def test_a_repository_may_have_only_tekken_json(tmp_path):
    template = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
    save(tmp_path, "mistral", tekken=TEKKEN, tokenizer_config={"chat_template": template})
    frontend = Frontend(EngineSettings(model=str(tmp_path)), status=None)
    assert frontend.tokenizer.encode("Hi !") == [1, 6 + 256, 6 + ord(" "), 6 + ord("!")]
    assert frontend.tokenizer.encode(frontend.render([{"content": "Hi"}], {}), special_tokens=False) == [
        1,
        3,
        6 + 256,
        4,
    ]


def test_having_mistral_common_installed_changes_nothing(tmp_path, monkeypatch):
    """Its pin of numpy keeps it out of the tests' environment, so transformers is only told that it is there."""
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    shutil.copy(open_checkpoint(MODEL).folder / "tokenizer.json", tmp_path)
    save(tmp_path, "mistral", tekken=TEKKEN, tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"})
    assert_as_written(tmp_path)
