"""The ways in which the newer families are published, where those differ from a fresh `save_pretrained`."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from inflight import LLM, InflightError, SamplingParams
from inflight.models.config import load_config, read_config
from inflight.models.settings import ModelSettings
from inflight.models.shapes import SHAPES
from tests.models.checkpoints.test_checkpoints import assert_matches, assert_refused, change_config, change_tensors
from tests.models.test_families import FAMILIES, GEMMA4_SHARED, TOKENS, VARIANTS, with_config
from tests.support import TINY, save_tiny_model

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}


def save(folder, name):
    model_type, config = (FAMILIES | VARIANTS)[name]
    return save_tiny_model(folder, model_type, **config).requires_grad_(False)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen2_moe", "minimax_m2"])
def test_experts_may_be_stacked_under_transformers_own_names(tmp_path, name):
    oracle = save(tmp_path, name)
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize(
    ("family", "drafting"), [("deepseek_v3", "model.layers.2.eh_proj.weight"), ("qwen3_next", "mtp.fc.weight")]
)
def test_block_fp8_loads_without_its_drafting_layer(tmp_path, family, drafting):
    oracle, changes = save(tmp_path, family), {drafting: torch.ones(4, 4)}
    widened = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if "_proj" in name:
            scales = (0.5 + torch.rand(-(-len(weight) // 16), -(-weight.shape[1] // 16))) / 100
            changes |= {name: (100 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            widened[name] = changes[name].float() * scales.kron(torch.ones(16, 16))[: len(weight), : weight.shape[1]]
    change_tensors(tmp_path, widened)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    change_tensors(tmp_path, changes)
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize(
    ("model_type", "text", "others"),
    [
        ("gemma4", {"model_type": "gemma4_text", **GEMMA4_SHARED}, {"audio_config": SMALL}),
        ("mistral3", {"model_type": "ministral3", **FAMILIES["ministral3"][1]}, {}),
        ("qwen3_5", FAMILIES["qwen3_5"][1], {"tie_word_embeddings": True, "vision_config": QWEN_VISION}),
        ("mistral3", {"model_type": "mistral", "head_dim": 16}, {"tie_word_embeddings": False}),
    ],
)
def test_the_text_half_of_a_multimodal_checkpoint_loads(tmp_path, model_type, text, others):
    config = transformers.AutoConfig.for_model(model_type, text_config=TINY | text, **{"vision_config": SMALL} | others)
    oracle = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    oracle.save_pretrained(tmp_path)
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_loads_without_its_eyes_and_its_drafting_head(tmp_path, name):
    """As published: a rotary embedding with sections for images, and stacked experts."""
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    text = TINY | FAMILIES[name][1] | {"rope_parameters": rope, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=QWEN_VISION)
    oracle = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert "model.language_model.layers.0.linear_attn.A_log" in load_file(tmp_path / "model.safetensors")
    change_tensors(tmp_path, {"mtp.fc.weight": torch.ones(4, 4)})
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize("name", ["gemma4", "gemma4, experts"])
def test_gemma4s_first_spelling_and_its_unused_tensors_are_accepted(tmp_path, name):
    oracle = save(saved := tmp_path / "saved", name)
    if name == "gemma4":
        change_tensors(saved, {"model.layers.3.self_attn.k_proj.weight": torch.ones(96, 96)})
    with_config(saved, tmp_path, FAMILIES[name][1], without=["per_layer_config"])
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "5 groups"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config's key 'sliding_window'"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no full_attention layer"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "must divide linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "no layer is of the type full_attention"),
    ],
)
def test_what_a_family_does_not_implement_is_refused_by_name(tmp_path, name, changes, words):
    model_type, config = FAMILIES[name]
    transformers.AutoConfig.for_model(model_type, **TINY | config).save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    assert_refused(tmp_path, words)


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("glm4_moe", "topk_method", "greedy"),
        ("minimax_m2", "use_routing_bias", False),
    ],
)
def test_a_setting_that_transformers_would_ignore_is_not_left_to_it(tmp_path, name, key, value, model_impl):
    transformers.AutoConfig.for_model(name, **TINY | FAMILIES[name][1] | {key: value}).save_pretrained(tmp_path)
    with pytest.raises(InflightError, match=key):
        load_config(ModelSettings(model=str(tmp_path), model_impl=model_impl))


def test_a_setting_that_transformers_follows_is_left_to_it(tmp_path):
    transformers.AutoConfig.for_model("gpt_oss", swiglu_limit=5.0).save_pretrained(tmp_path)
    assert load_config(ModelSettings(model=str(tmp_path))).fallback.pretrained.swiglu_limit == 5


def test_longrope_takes_its_long_factors_when_max_seq_len_passes_the_original_window(tmp_path):
    oracle, prompt = save(tmp_path, "longrope"), TOKENS.flatten().tolist() * 2
    with LLM(str(tmp_path), backend="reference", max_seq_len=200) as llm:
        (answer,) = llm.generate([prompt], SamplingParams(max_tokens=1, logprobs=0))
    expected = oracle(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[answer.token_ids[0]]
    assert answer.logprobs[0].value == pytest.approx(float(expected), abs=2e-4)


@pytest.mark.parametrize(("shape", "billions"), [("qwen3-30b-a3b", 30.5), ("gpt-oss-20b", 20.9), ("qwen3.5-9b", 9.0)])
def test_built_in_shapes_have_their_published_sizes(shape, billions):
    assert round(read_config(SHAPES[shape]).parameters / 1e9, 1) == billions


SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]
GLM = {"n_routed_experts": 160, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
GLM |= {"head_dim": 128, "attention_bias": True, "use_qk_norm": True, "rope_scaling": None, "rope_theta": 1000000}
LONGROPE = {"type": "longrope", "short_factor": [1] * 48, "long_factor": [32] * 48}
PHI = {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}


@pytest.mark.parametrize(
    ("model_type", "sizes", "rest"),
    [
        ("glm4_moe", (151552, 5120, 12288, 92, 96, 8), GLM),  # GLM-4.7
        ("ministral3", (131072, 3072, 9216, 26, 32, 8), {"tie_word_embeddings": True, "sliding_window": None}),  # 3B
        ("phi3", (200064, 3072, 8192, 32, 24, 8), PHI | {"tie_word_embeddings": True}),  # Phi-4-mini
    ],
)
def test_at_published_sizes_matrices_and_rotation_are_those_of_transformers(model_type, sizes, rest):
    stored = {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), **rest}
    stored["max_position_embeddings"] = 131072
    ours, config = read_config(stored), transformers.AutoConfig.for_model(**stored)
    with torch.device("meta"):
        oracle = transformers.AutoModelForCausalLM.from_config(config)
    assert ours.parameters == sum(each.numel() for each in oracle.parameters() if each.dim() > 1)
    rotary, theirs = ours.layers[-1].mixer.rotary, type(oracle.model.rotary_emb)(config)
    torch.testing.assert_close(torch.tensor(rotary.frequencies), theirs.inv_freq, rtol=1e-4, atol=0)
    assert rotary.amplitude == pytest.approx(theirs.attention_scaling)
