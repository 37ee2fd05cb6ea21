"""What an adapter's files may hold, and the one line that refuses the rest."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from inflight import LLM, SamplingParams
from inflight.errors import InflightError, RequestError
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from tests.adapters.support import save_adapter
from tests.adapters.test_results import PROMPT, SCORED, distance, values
from tests.models.test_families import FAMILIES, GEMMA4_SHARED
from tests.support import save_tiny_model

QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.fixture
def adapter(eight, tmp_path):
    return shutil.copytree(eight.paths["usual"], tmp_path / "adapter")


def configure(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(model, **lora):
    return load_model(ModelSettings(model=str(model), lora=lora, backend="reference"))


def assert_refused(model, adapter, words):
    with pytest.raises(InflightError, match=words) as raised:
        load(model, a=adapter)
    assert "\n" not in str(raised.value) and str(adapter) in str(raised.value)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [3]},
        {"a_later_feature": 2},
        {"r": 0},
        {"r": 513},
        {"lora_alpha": "8"},
        {"rank_pattern": {"(": 4}},
        {"alpha_pattern": [1]},
        {"target_modules": None},
        {"layers_to_transform": "0"},
    ],
    ids=str,
)
def test_what_is_not_implemented_or_malformed_is_refused_by_name(tiny_model, adapter, changes):
    configure(adapter, **changes)
    assert_refused(tiny_model, adapter, next(iter(changes)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({QUERY + "B.weight": None}, "lacks a tensor for model.layers.0.self_attn.q_proj"),
        ({QUERY + "A.weight": torch.full((8, 96), torch.nan)}, "NaN"),
        ({QUERY + "A.weight": torch.zeros(8, 96), QUERY + "B.weight": torch.zeros(96, 8)}, "only zeros"),
        ({QUERY + "A.weight": torch.ones(4, 96), QUERY + "B.weight": torch.ones(96, 4)}, "has rank 4 .* says 8"),
        ({QUERY + "magnitude_vector": torch.ones(96)}, "lora_magnitude_vector, which is not implemented"),
    ],
)
def test_damaged_tensors_are_refused(tiny_model, adapter, changes, words):
    tensors = load_file(path := adapter / "adapter_model.safetensors") | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, path)
    assert_refused(tiny_model, adapter, words)


def test_a_file_that_is_cut_short_or_missing_is_named(tiny_model, adapter):
    for name, cut, missing in (
        ("adapter_model.safetensors", "cut short or damaged", "has no adapter_model.safetensors"),
        ("adapter_config.json", "Cannot read", "has no adapter_config.json"),
    ):
        (adapter / name).write_bytes((adapter / name).read_bytes()[:-100])
        assert_refused(tiny_model, adapter, cut)
        (adapter / name).unlink()
        assert_refused(tiny_model, adapter, missing)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"num_key_value_heads": 3}, "does not fit this model.* 96 inputs and 48 outputs"),
        ({"num_hidden_layers": 3}, "does not fit this model.* lacks a tensor for model.layers.2"),
        ({"num_hidden_layers": 1}, "changes layers.1.self_attn.q_proj, which this model lacks"),
        ({"model_type": "phi3"}, "changes layers.0.self_attn.q_proj, which this model lacks"),
    ],
)
def test_an_adapter_of_another_base_is_refused(tiny_model, adapter, tmp_path, config, words):
    save_tiny_model(tmp_path, **config)
    assert_refused(tmp_path, adapter, f"{words}.*serve it on {tiny_model}")


def test_layers_that_take_no_adapter_are_refused(tiny_model, eight, tmp_path):
    for module in "lm_head", "embed_tokens":
        save_adapter(eight.oracles[None], tmp_path / module, target_modules=["q_proj", module])
        assert_refused(tiny_model, tmp_path / module, f"{module}.*(cannot adapt|not implemented)")
    with pytest.raises(InflightError, match="cannot be served on a model that runs through transformers"):
        LLM(tiny_model, lora=eight.paths, model_impl="transformers")
    with pytest.raises(InflightError, match="is an adapter, which cannot draft"):
        LLM(tiny_model, speculate=str(eight.paths["all"]))


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_tensors_that_the_config_leaves_out_are_left_out_as_peft_does(tiny_model, eight, adapter):
    import peft

    configure(adapter, layers_to_transform=[1], exclude_modules=["v_proj"])
    oracle = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    with LLM(str(adapter), backend="reference") as llm:
        (output,) = llm.generate([PROMPT], SCORED)
    assert distance(oracle, PROMPT, output.token_ids, values(output)) < 2e-4
    assert distance(eight.oracles["usual"], PROMPT, output.token_ids, values(output)) > 0.01


def test_an_adapter_s_base_is_the_one_in_its_folder_or_else_the_one_that_it_names(tiny_model, adapter):
    configure(adapter, base_model_name_or_path="/gone/base")
    with pytest.raises(InflightError, match=r"needs its base\. Cannot find the model '/gone/base'.* --lora NAME="):
        load(adapter)
    shutil.copytree(tiny_model, adapter, dirs_exist_ok=True)
    assert load(adapter).config.checkpoint.folder == adapter


def test_an_adapter_s_own_special_tokens_reach_its_template_and_end_its_grammars(tiny_chat_model, tmp_path):
    save_adapter(AutoModelForCausalLM.from_pretrained(tiny_chat_model), tmp_path, target_modules=["q_proj"])
    stored = {"eos_token": {"content": "."}, "chat_template": "{{ messages[0].content }}{{ eos_token }}"}
    stored["added_tokens_decoder"] = {"9000": {"content": "<a pad>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stored))
    with LLM(tiny_chat_model, lora={"a": tmp_path}, backend="reference") as llm:
        encode = llm.front.tokenizer.encode
        assert llm.chat_prompt([{"role": "user", "content": "Hi"}], "a") == encode("Hi.", False)
        params = SamplingParams(regex="a[0-9]+", max_tokens=5, logit_bias={encode(".", False)[0]: 100}, seed=0)
        own, base = llm.generate(["Hi"] * 2, params, ["a", None])
    assert own.finish_reason == "stop" and len(own.token_ids) == 3 and re.fullmatch(r"a\d+", own.text)
    assert re.fullmatch(r"a\d+", base.text)
    (tmp_path / "chat_template.jinja").write_text("<a pad>")
    with pytest.raises(InflightError, match="uses the token '<a pad>' as 9000, unlike its base"):
        LLM(tiny_chat_model, lora={"a": tmp_path}, backend="reference")


def test_factors_for_keys_that_a_layer_borrows_from_another_are_left_out(tmp_path):
    base = save_tiny_model(tmp_path, FAMILIES["gemma4"][0], **FAMILIES["gemma4"][1] | GEMMA4_SHARED)
    save_adapter(base, adapter := tmp_path / "adapter", target_modules=["k_proj"])
    before, tensors = load(tmp_path, a=adapter).adapter_weights, load_file(adapter / "adapter_model.safetensors")
    last = f"layers.{base.config.num_hidden_layers - 1}."
    unused = {name.replace("layers.0.", last): each.clone() for name, each in tensors.items() if "layers.0." in name}
    assert unused and not unused.keys() & tensors.keys()
    save_file({name: each.clone() for name, each in tensors.items()} | unused, adapter / "adapter_model.safetensors")
    assert torch.equal(load(tmp_path, a=adapter).adapter_weights, before)


def test_names_are_checked(tiny_model, eight):
    for lora, words in (["a"], "must be NAME=PATH"), (["a=b", "a=c"], "is taken"), ([f"{tiny_model}=b"], "is taken"):
        with pytest.raises(InflightError, match=words):
            LLM(tiny_model, lora=lora)
    with LLM(tiny_model, lora={"a": eight.paths["all"]}, backend="reference") as llm:
        for adapter, words in ("b", r"no adapter 'b'\. There are: a\."), (["a", "a"], "1 prompts and 2 adapters"):
            with pytest.raises(RequestError, match=words):
                llm.generate([PROMPT], SamplingParams(max_tokens=1), adapter)
