"""Each causal architecture of transformers, small and random, served by us and judged by transformers.

`python -m tests.models.census [MODEL_TYPE...]` takes a few minutes for all of them. The tests run a few.
"""

import sys
import tempfile
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from inflight import LLM, InflightError, SamplingParams

# Each replaces the default of whichever of its keys a configuration has.
SIZES = {
    1024: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions",
    256: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size",
    128: "hidden_size n_embd d_model word_embed_proj_dim",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank",
    32: "head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim",
    24: "sliding_window attention_chunk_size",
    16: "qk_rope_head_dim rotary_dim hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts",
    6: "linear_num_value_heads",
    4: "num_hidden_layers num_layers n_layer n_layers depth num_attention_heads n_head n_heads",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok top_k_experts n_group "
    "bos_token_id eos_token_id pad_token_id",
    1: "topk_group first_k_dense_replace",
}
MAY_BE_NONE = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
BY_LAYER = {"layer_types", "mlp_layer_types", "no_rope_layers", "layers_block_type", "indexer_types"}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
SPECIAL = {"lfm2": CONVOLUTIONS, "lfm2_moe": CONVOLUTIONS, "gemma4_text": {"num_kv_shared_layers": 2}}
PROMPT = torch.randint(3, 1024, (75,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [PROMPT, PROMPT[:40], PROMPT[::-1]]
PARAMS = SamplingParams(max_tokens=12, seed=1, logprobs=0, ignore_eos=True)
TOLERANCE = 2e-3  # of a log probability


def small(defaults):
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()}
    changes = {"initializer_range": 0.08}
    for key, value in defaults.items():
        if key in sizes and (value is not None or key in MAY_BE_NONE):
            changes[key] = sizes[key]
        elif key in BY_LAYER and isinstance(value, list):
            changes[key] = (list(dict.fromkeys(value)) * 4)[:4]  # some of each kind
        elif key in ("text_config", "vision_config") and isinstance(value, dict):
            changes[key] = small(value) | {"model_type": value["model_type"]}
    if "kv_lora_rank" in changes:  # latent attention derives these
        changes = {key: value for key, value in changes.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    return changes


@torch.no_grad()
def save_small(folder, model_type, **changes):
    """Returns transformers' model, as it loads the folder."""
    configure, auto = transformers.AutoConfig.for_model, transformers.AutoModelForCausalLM
    config = configure(model_type, **small(configure(model_type).to_dict()) | SPECIAL.get(model_type, {}) | changes)
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 40e6, "its sizes have other names"
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "inv_freq" not in name and (tensor.dim() == 1 or not tensor.any()):
            tensor += 0.1 * torch.randn_like(tensor)  # or to ignore it would change nothing
    model.save_pretrained(folder)
    oracle = auto.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    assert oracle(torch.tensor([PROMPT])).logits.isfinite().all()
    return oracle


def largest_error(oracle, outputs):
    errors = []
    for output in outputs:
        count, tokens = len(output.token_ids), torch.tensor([[*output.prompt_token_ids, *output.token_ids]])
        expected = oracle(tokens[:, :-1]).logits[0, -count:].float().log_softmax(-1)[range(count), output.token_ids]
        errors.append(expected - torch.tensor([each.value for each in output.logprobs]))
    return torch.cat(errors).abs().max().item()


def verdict(model_type, folder):
    try:
        oracle = save_small(folder, model_type)
    except Exception as error:
        return "not built", error
    try:
        with LLM(folder, dtype="float32", max_num_tokens=32, kv_cache_tokens=2048) as llm:
            error = largest_error(oracle, llm.generate(PROMPTS, PARAMS) + llm.generate([PROMPT], PARAMS))
            way = "fallback" if llm.front.config.fallback else "native"
    except InflightError as refusal:
        return "refused", refusal
    return way if error < TOLERANCE else "WRONG", f"{error:.0e}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            kind, detail = verdict(name, scratch)
        counts[kind] += 1
        print(f"{kind:10}{name:28}{' '.join(str(detail).split()):.200}", flush=True)
    print(dict(counts))
    sys.exit(counts["WRONG"] > 0)
