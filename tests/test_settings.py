import re
from dataclasses import fields
from pathlib import Path

import pytest

from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError
from inflight.server.settings import ServerSettings
from inflight.settings import flag

CLEAN = "version: 1\nmax_num_tokens: 64\nchunking: off\npreferred_batch_size: [8, 16]\napi_key: 0123\n"


def read(tmp_path, data, **overrides):
    (tmp_path / "config.yaml").write_bytes(data)
    return ServerSettings.of({"config": tmp_path / "config.yaml", **overrides})


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"max-num-batched-tokens: 064\n--chunking: 'off'\n\npreferred-batch-size: 8,16\napi-key: ['0123']",
    ],
)
def test_a_config_file_means_the_same_however_it_is_saved(tmp_path, data):
    expected = ServerSettings(max_num_tokens=64, chunking="off", preferred_batch_size=(8, 16), api_key=("0123",))
    assert read(tmp_path, data) == expected


def test_flags_override_the_file_under_any_spelling(tmp_path):
    assert read(tmp_path, b"max_num_seqs: 4", max_batch_size="9").max_batch_size == 9


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_num_token: 5", "Did you mean max_num_tokens?"),
        ("port: 1\nport: 2", "sets port twice"),
        ("max_batch_size: 1\nmax_num_seqs: 2", "max_batch_size a second time"),
        ("max_batch_size: 1:30", "must be a whole number"),
        ("max_batch_size: 1.5", "must be a whole number"),
        ("max_batch_size: 0", "1 or more"),
        ("prefix_cache: maybe", "true or false"),
        ("dtype: int4", "one of auto"),
        ("api_key:\nport: 1", "gives api_key no value"),
        ("kv_cache_tokens: 100.000", "no thousands separator"),
        ("version: 2", "has version 2"),
        ("- 1", "must hold lines like"),
        ("a: [", "Cannot read"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(InflightError, match=re.escape(words)):
        read(tmp_path, text.encode())


def test_the_manual_lists_each_setting_as_it_is_declared():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    rows = []
    for each in fields(ServerSettings):
        names = ", ".join(f"`{flag(name)}`" for name in (each.name, *each.metadata["aliases"]))
        default = "" if each.default in (None, ()) else f"`{each.default}`"
        rows.append(f"| {'`MODEL`' if each.name == 'model' else names} | {default} | {each.metadata['help']} |")
    missing = [row for row in rows if row not in page]
    assert not missing, "docs/settings.md lacks:\n" + "\n".join(missing)
    assert len(re.findall(r"^\| `", page, re.MULTILINE)) == len(rows)


@pytest.mark.parametrize("text", ["admin_key: no", "admin_key: [a, b]", "model: {a: b}", "served_model_name: [on]"])
def test_what_yaml_did_not_read_as_text_is_not_turned_into_other_text(tmp_path, text):
    with pytest.raises(InflightError, match="put it in quotes"):
        read(tmp_path, text.encode())


def test_a_long_whole_number_keeps_its_digits():
    assert ServerSettings(max_body_bytes=str(2**60 + 1)).max_body_bytes == 2**60 + 1


def test_a_settings_object_takes_changes_in_any_spelling(tmp_path):
    (tmp_path / "config.yaml").write_text("max_model_len: 64\nmax_batch_size: 2")
    before = EngineSettings(model="mine", max_num_tokens=32, block_size=8)
    after = EngineSettings.given(before, {"max_num_seqs": 4, "config": tmp_path / "config.yaml", "block_size": None})
    assert after == EngineSettings(model="mine", max_num_tokens=32, max_batch_size=4, max_seq_len=64)
    with pytest.raises(InflightError, match="Did you mean max_num_seqs"):
        EngineSettings.given(before, {"max_num_seq": 4})
