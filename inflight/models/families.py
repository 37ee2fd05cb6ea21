"""Model families, as rows: the parts of each, how it spells its config and tensors, and how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from inflight.kernels.interface import CLAMP, SLOPE
from inflight.models.checkpoints.values import Values
from inflight.models.layers.attention import HEAD_NORMS, AttentionStyle
from inflight.models.layers.deltanet import HybridStyle
from inflight.models.layers.experts import ExpertsStyle
from inflight.models.layers.gemma4 import read_gemma4_attention, read_gemma4_feed_forward
from inflight.models.layers.interface import FeedForwardConfig, MixerConfig
from inflight.models.layers.latent import read_latent_attention
from inflight.models.layers.mlp import MlpStyle
from inflight.models.layers.rotary import ORIGINAL


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """The modules outside a layer's two parts, without the checkpoint's prefix."""

    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table
    layer: str = "layers.{}."
    mixer_norm: str = "input_layernorm"
    feed_forward_norm: str = "post_attention_layernorm"
    output_norms: tuple[str, ...] = ()  # of the mixer's output, of the feed-forward's
    outer_norm: str = "norm"  # after a decoder's layers, and before an encoder's
    scorer: tuple[str, ...] = ()  # a reranker's two layers


@dataclass(frozen=True, kw_only=True)
class Family:
    # These two read a layer's parts, given config.json's values and the layer's index.
    mixer: Callable[[Values, int], MixerConfig] = AttentionStyle()
    feed_forward: Callable[[Values, int], FeedForwardConfig] = MlpStyle()
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # those that `mixer` implements
    names: TensorNames = field(default_factory=TensorNames)
    spellings: Mapping[str, str] = field(default_factory=dict)  # its keys in config.json, to Llama's
    defaults: Values = field(default_factory=dict)  # what transformers takes for a key that config.json leaves out
    required: Values = field(default_factory=dict)  # the one value of a key that we implement
    layer_norm: bool = False  # in place of RMS norm
    norm_offset: float = 0.0  # added to every norm's stored weight
    scaled_embedding: bool = False  # by the square root of the width
    overflows_float16: bool = False  # its activations pass 65,504
    transposed: bool = False  # linear layers are stored as [inputs, outputs]
    encoder: bool = False
    positions_follow_padding: bool = False  # the first position's row is the one after pad_token_id


def _qwen_slides(values: Values, layer: int) -> bool:
    return bool(values.get("use_sliding_window") and layer >= values["max_window_layers"])


QWEN2 = Family(
    mixer=AttentionStyle(qkv_bias=True, slides=_qwen_slides),
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None},
)
QWEN_EXPERTS = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
SHARED_EXPERT = ExpertsStyle(shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate")
QWEN3_5 = Family(
    mixer=HybridStyle(by_head=False),
    layer_types=("full_attention", "linear_attention"),
    defaults={
        **{"max_position_embeddings": 32768, "layer_types": None},
        **{"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    required={"attn_output_gate": True, "output_gate_type": "swish"},
    norm_offset=1.0,
)
QWEN3_5_MOE = replace(QWEN3_5, feed_forward=SHARED_EXPERT, defaults={**QWEN3_5.defaults, "num_key_value_heads": 2})
LOCAL_EXPERTS = {"num_local_experts": "num_experts", "intermediate_size": "moe_intermediate_size"}
GRANITE_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
GRANITE = Family(defaults={"max_position_embeddings": 2048, **dict.fromkeys(GRANITE_MULTIPLIERS, 1.0)})
GEMMA = Family(
    names=TensorNames(
        feed_forward_norm="pre_feedforward_layernorm",
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    ),
    spellings={"hidden_activation": "hidden_act"},
    defaults={
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
    },
    required={"use_bidirectional_attention": False},
    norm_offset=1.0,
    scaled_embedding=True,
    overflows_float16=True,
)
GEMMA3 = replace(
    GEMMA,
    mixer=AttentionStyle(
        head_norms=HEAD_NORMS, slides=lambda values, layer: (layer + 1) % values["sliding_window_pattern"] != 0
    ),
    defaults={
        **GEMMA.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "final_logit_softcapping": None,
    },
)
GEMMA4 = replace(
    GEMMA,
    mixer=read_gemma4_attention,
    feed_forward=read_gemma4_feed_forward,
    names=replace(GEMMA.names, output_norms=GEMMA.names.output_norms[:1]),
    spellings={**GEMMA.spellings, "top_k_experts": "num_experts_per_tok"},
    defaults={
        **GEMMA.defaults,
        "vocab_size": 262144,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "per_layer_config": None,
        "final_logit_softcapping": None,
        "rope_parameters": {
            "sliding_attention": {},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    required={"use_bidirectional_attention": "vision"},  # among an image's tokens only
    norm_offset=0.0,
)
GEMMA4_UNIFIED = replace(GEMMA4, defaults={**GEMMA4.defaults, "sliding_window": 1024, "hidden_size_per_layer_input": 0})
DEEPSEEK_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
DEEPSEEK = Family(
    mixer=read_latent_attention,
    feed_forward=ExpertsStyle(ranking_bias="mlp.gate.e_score_correction_bias", shared="mlp.shared_experts"),
    spellings={"n_routed_experts": "num_experts"},
    defaults={
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    },
    required={**DEEPSEEK_ROUTER, "attention_bias": False},
)
MINISTRAL_YARN = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}
BERT = Family(
    mixer=AttentionStyle(
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        out="attention.output.dense",
        qkv_bias=True,
        out_bias=True,
        rotary=False,
        causal=False,
    ),
    feed_forward=MlpStyle(up=("intermediate.dense",), down="output.dense", gated=False, biased=True),
    names=TensorNames(
        embedding="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        outer_norm="embeddings.LayerNorm",
        layer="encoder.layer.{}.",
        mixer_norm="attention.output.LayerNorm",
        feed_forward_norm="output.LayerNorm",
        scorer=("pooler.dense", "classifier"),
    ),
    spellings={"layer_norm_eps": "rms_norm_eps"},
    defaults={"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2, "tie_word_embeddings": True},
    required={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    layer_norm=True,
    encoder=True,
)
ROBERTA = replace(
    BERT,
    names=replace(BERT.names, scorer=("classifier.dense", "classifier.out_proj")),
    defaults={**BERT.defaults, "pad_token_id": 1},
    positions_follow_padding=True,
)

# Multimodal models whose text half is of the family that its own model_type names, or by default of this one.
WRAPPERS = {"mistral3": "mistral"}
# By the model_type of config.json.
FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}),
    "mistral": Family(
        mixer=AttentionStyle(slides=lambda values, layer: True),
        defaults={"num_key_value_heads": 8, "sliding_window": 4096, "layer_types": None},
    ),
    "qwen2": QWEN2,
    "qwen3": replace(
        QWEN2,
        mixer=AttentionStyle(head_norms=HEAD_NORMS, slides=_qwen_slides),
        defaults={**QWEN2.defaults, "head_dim": 128},
    ),
    "qwen2_moe": Family(
        mixer=AttentionStyle(
            out_bias=False,
            slides=lambda values, layer: (
                bool(values.get("use_sliding_window")) and layer % 2 == 0 and layer < values["max_window_layers"]
            ),
        ),
        feed_forward=SHARED_EXPERT,
        spellings={"qkv_bias": "attention_bias"},
        defaults={**QWEN2.defaults, **QWEN_EXPERTS, "qkv_bias": True},
    ),
    "qwen3_moe": Family(
        mixer=AttentionStyle(head_norms=HEAD_NORMS, slides=lambda values, _: bool(values.get("use_sliding_window"))),
        feed_forward=ExpertsStyle(),
        spellings={"num_local_experts": "num_experts"},
        defaults={**QWEN_EXPERTS, "num_key_value_heads": 4},
    ),
    "qwen3_next": replace(
        QWEN3_5_MOE,
        mixer=HybridStyle(by_head=True),
        defaults={**QWEN_EXPERTS, **QWEN3_5_MOE.defaults, "norm_topk_prob": True},
    ),
    "qwen3_5": QWEN3_5,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "mixtral": Family(
        mixer=AttentionStyle(slides=lambda values, layer: True),
        feed_forward=ExpertsStyle(),
        spellings=LOCAL_EXPERTS,
        defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
    "granite": GRANITE,
    "granitemoe": replace(GRANITE, feed_forward=ExpertsStyle(router="mlp.router"), spellings=LOCAL_EXPERTS),
    "phi3": Family(
        mixer=AttentionStyle(
            qkv=("self_attn.qkv_proj",),
            partial_rotary=True,
            rope_aliases={"su": "longrope", "yarn": "longrope"},
            slides=lambda values, layer: True,
        ),
        feed_forward=MlpStyle(up=("mlp.gate_up_proj",)),
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    ),
    "gemma2": replace(
        GEMMA,
        mixer=AttentionStyle(slides=lambda values, layer: layer % 2 == 0),
        defaults={
            **GEMMA.defaults,
            "final_logit_softcapping": 30.0,
            "attn_logit_softcapping": 50.0,
        },
    ),
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "gemma4_unified": GEMMA4_UNIFIED,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "ministral3": Family(
        mixer=AttentionStyle(query_growth=True, slides=lambda values, layer: True),
        defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": MINISTRAL_YARN},
    ),
    "gpt_oss": Family(
        mixer=AttentionStyle(sinks="self_attn.sinks", slides=lambda values, layer: layer % 2 == 0),
        feed_forward=ExpertsStyle(router="mlp.router", biased=True, activation="clamped_silu", interleaved=True),
        spellings=LOCAL_EXPERTS,
        defaults={
            "num_key_value_heads": 8,
            "head_dim": 64,
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": None,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096},
        },
        required={"swiglu_limit": CLAMP, "swiglu_alpha": SLOPE},
        overflows_float16=True,
    ),
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": replace(
        DEEPSEEK,
        mixer=AttentionStyle(head_norms=HEAD_NORMS, out_bias=False, partial_rotary=True),
        defaults={
            **DEEPSEEK.defaults,
            **dict.fromkeys(("first_k_dense_replace", "n_group", "topk_group", "routed_scaling_factor"), 1),
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "use_qk_norm": False,
        },
        required=DEEPSEEK_ROUTER,
    ),
    "minimax_m2": Family(
        mixer=AttentionStyle(head_norms=HEAD_NORMS, norm_all_heads=True, partial_rotary=True),
        feed_forward=ExpertsStyle(ranking_bias="mlp.e_score_correction_bias"),
        spellings=LOCAL_EXPERTS,
        defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6, "rotary_dim": None},
        required={
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
        },
    ),
    "gpt2": Family(
        mixer=AttentionStyle(qkv=("attn.c_attn",), out="attn.c_proj", qkv_bias=True, out_bias=True, rotary=False),
        feed_forward=MlpStyle(up=("mlp.c_fc",), down="mlp.c_proj", gated=False, biased=True),
        names=TensorNames(
            embedding="wte",
            positions="wpe",
            layer="h.{}.",
            mixer_norm="ln_1",
            feed_forward_norm="ln_2",
            outer_norm="ln_f",
        ),
        spellings={
            "n_embd": "hidden_size",
            "n_positions": "max_position_embeddings",
            "n_head": "num_attention_heads",
            "n_layer": "num_hidden_layers",
            "n_inner": "intermediate_size",
            "activation_function": "hidden_act",
            "layer_norm_epsilon": "rms_norm_eps",
        },
        defaults={"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        layer_norm=True,
        transposed=True,
    ),
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
}
