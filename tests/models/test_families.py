"""Each family's logits against transformers', through chunked context and generation."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from inflight.errors import InflightError
from inflight.models.config import load_config
from inflight.models.loading import kernels_for, load_model
from inflight.models.settings import ModelSettings
from tests.support import make_batch, make_cache, save_tiny_model

ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
GEMMA = {"head_dim": 32, "sliding_window": 9, "query_pre_attn_scalar": 20}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 1.5}
GROUPED = {**EXPERTS, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
LATENT = {"kv_lora_rank": 40, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24, "num_key_value_heads": 6}
DEEPSEEK = {**GROUPED, **LATENT, "first_k_dense_replace": 1, "n_shared_experts": 2}
YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 1.2, **ORIGINAL}
GEMMA4 = {"head_dim": 16, "global_head_dim": 48, "sliding_window": 9, "vocab_size_per_layer_input": 300}
GEMMA4_SHARED = {
    **GEMMA4,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
HYBRID = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20, "linear_value_head_dim": 24},
    "head_dim": 32,
}
HYBRID_EXPERTS = {
    **{**HYBRID, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 48},
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen2_moe": (
        "qwen2_moe",
        {
            **EXPERTS,
            "num_experts": 6,
            "shared_expert_intermediate_size": 48,
            "mlp_only_layers": [1],
            "use_sliding_window": True,
            "sliding_window": 9,
        },
    ),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "num_experts": 20, "norm_topk_prob": True, "head_dim": 32}),
    "qwen3_next": ("qwen3_next", {**HYBRID_EXPERTS, "mlp_only_layers": [0], "linear_conv_kernel_dim": 3}),
    "qwen3_5": ("qwen3_5_text", HYBRID | {"linear_num_value_heads": 2}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID_EXPERTS),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granite", {**GRANITE, "rms_norm_eps": 0.01}),
    "granitemoe": ("granitemoe", {**GRANITE, "num_local_experts": 5, "tie_word_embeddings": True}),
    "phi3": ("phi3", {"sliding_window": 9}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", GEMMA4_SHARED),
    "gemma4, experts": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | KEYS_AS_VALUES),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": {**YARN, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3},
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "head_dim": 16,
            "sliding_window": 9,
            "intermediate_size": 48,
            "initializer_range": 0.25,
        },
    ),
    "deepseek_v3": ("deepseek_v3", {**DEEPSEEK, "q_lora_rank": 24, "rope_parameters": YARN, "rms_norm_eps": 0.01}),
    "glm4_moe": ("glm4_moe", {**GROUPED, "attention_bias": True, "use_qk_norm": True}),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 10, "head_dim": 32, "rotary_dim": 8, "intermediate_size": 48}),
    "gpt2": ("gpt2", {"num_key_value_heads": None, "intermediate_size": None}),
}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "moonlight": ("deepseek_v3", {**DEEPSEEK, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
    "gemma4, 12B": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES),
    "phi-4-mini": ("phi3", {"partial_rotary_factor": 0.75}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}}),
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
        },
    ),
}
TOKENS = torch.randint(3, 300, (2, 30), generator=torch.Generator().manual_seed(0))


def logits_in_steps(folder, tokens=TOKENS, **settings):
    """Two sequences together, in unlike chunks that cross block edges, then a token at a time."""
    model = load_model(ModelSettings(model=str(folder), **settings))
    cache, tables = make_cache(model, [[2, 0], [1, 3]])
    done, logits = [0, 0], [[], []]
    for counts in [(19, 3), (9, 25), (1, 1), (1, 1)]:
        spans = [(seat, done[seat], tokens[seat, done[seat] :][:count].tolist()) for seat, count in enumerate(counts)]
        rows = model.logits(model.forward(make_batch(spans, tables, 16), cache))
        for seat, part in enumerate(rows.split(counts)):
            logits[seat].append(part)
            done[seat] += len(part)
    return torch.stack([torch.cat(parts) for parts in logits])


def with_config(source, folder, changes, without=()):
    """The same weights in another folder, under a changed config.json."""
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - without} | changes))
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def save(name):
        if name not in made:
            model_type, config = (FAMILIES | VARIANTS)[name]
            folder = tmp_path_factory.mktemp(name)
            made[name] = folder, save_tiny_model(folder, model_type, **config)(TOKENS).logits.detach()
        return made[name]

    return save


# Triton's interpreter is slow, and between them these families have most of the parts.
INTERPRETED = "llama", "gemma2", "gemma4, experts", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_next"


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        pytest.param(family, backend, marks=[pytest.mark.slow] * (backend == "triton" and family not in INTERPRETED))
        for family in FAMILIES
        for backend in ("reference", "cpu", "triton")
    ],
)
def test_family_matches_transformers(saved, family, backend):
    folder, expected = saved(family)
    torch.testing.assert_close(logits_in_steps(folder, backend=backend, dtype="float32"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_transformers(saved, variant, backend):
    folder, expected = saved(variant)
    torch.testing.assert_close(logits_in_steps(folder, backend=backend, dtype="float32"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_integer_arithmetic_errs_less_than_bfloat16(saved, family):
    folder, expected = saved(family)
    halved = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    ours, theirs = ((logits - expected).abs().mean(-1) for logits in (logits_in_steps(folder), halved(TOKENS).logits))
    # Either may send a token to another expert, which among so few tokens would decide a mean.
    assert ours.median() < theirs.median() if halved.config.to_dict().keys() & EXPERTS else ours.mean() < theirs.mean()


@pytest.mark.parametrize(
    ("family", "old"),
    [
        ("llama", {"rope_theta": 10000.0, "rope_scaling": LLAMA3}),
        ("linear", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("qwen2", {}),
        ("gemma2", {}),
        ("gemma3", {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_old_spellings_in_config_give_the_same_model(saved, tmp_path, family, old):
    folder, expected = saved(family)
    with_config(folder, tmp_path, old | {"torch_dtype": "float32"}, without=("rope_parameters", "layer_types", "dtype"))
    torch.testing.assert_close(logits_in_steps(tmp_path, backend="reference"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "without"),
    [
        ("llama", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3}, ()),
        ("llama", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 9}, ()),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"], "rope_local_base_freq": 10.0}, ()),
        ("phi3", {"layer_types": ["sliding_attention", "full_attention"]}, ()),
        ("gemma2", {"hidden_act": "silu", "sliding_window_pattern": 1}, ("hidden_activation", "layer_types")),
        ("gemma3", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}, ()),
        ("gpt2", {"hidden_act": "silu", "rms_norm_eps": 0.1}, ("activation_function", "layer_norm_epsilon")),
    ],
)
def test_keys_of_other_families_act_as_in_transformers(saved, tmp_path, family, changes, without):
    with_config(saved(family)[0], tmp_path, changes, without)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")(TOKENS).logits.detach()
    torch.testing.assert_close(logits_in_steps(tmp_path, backend="reference"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi3s_early_names_for_longrope_mean_longrope(saved, tmp_path, name):
    folder, expected = saved("longrope")
    scaling = {"type": name, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    with_config(folder, tmp_path, {"rope_scaling": scaling}, without=["rope_parameters"])
    torch.testing.assert_close(logits_in_steps(tmp_path, backend="reference"), expected, atol=2e-4, rtol=0)


def test_gemma_never_computes_in_float16(tmp_path):
    """Real Gemmas get activations of this size from their norms' weights."""
    oracle = save_tiny_model(tmp_path, "gemma3_text", **GEMMA)
    oracle.model.layers[0].post_feedforward_layernorm.weight.data[0] = 60000
    oracle.half().save_pretrained(tmp_path)
    for backend in "reference", "triton":
        with pytest.raises(InflightError, match="overflow float16"):
            logits_in_steps(tmp_path, backend=backend, dtype="float16")
    ours = logits_in_steps(tmp_path, backend="cpu", dtype="float16")  # integers, with float32 between the layers
    torch.testing.assert_close(ours, oracle.float()(TOKENS).logits.detach(), atol=0.2, rtol=0)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((9, 0), torch.bfloat16)])
def test_a_gpu_widens_a_gemma_that_was_saved_in_float16(saved, tmp_path, monkeypatch, capability, dtype):
    with_config(saved("gemma2")[0], tmp_path, {"dtype": "float16"})
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    settings = ModelSettings(model=str(tmp_path), device="cuda", backend="reference")
    assert kernels_for(settings, load_config(settings)).options.dtype == dtype
