"""Adapters that peft makes and saves, and its logprobs for them."""

import copy
import warnings

import torch

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
EIGHT = {
    "all": {"target_modules": "all-linear", "r": 16, "lora_alpha": 8},
    "usual": {"target_modules": ["q_proj", "v_proj"]},
    "mlp": {"target_modules": MLP, "r": 3, "lora_alpha": 2},
    "rslora": {"target_modules": ATTENTION, "r": 20, "lora_alpha": 3, "use_rslora": True},
    "patterns": {
        "target_modules": ATTENTION + MLP,
        "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp\..*": 24, "proj": 5},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 3, "down_proj": 20},
    },
    "one layer": {"target_modules": ["up_proj", "o_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
    "regex": {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["gate_proj"], "r": 1, "lora_alpha": 1},
    "last": {"target_modules": ["down_proj"], "layers_to_transform": [1]},
}


def save_adapter(base, folder, seed=0, **config):
    """Returns peft's own model. `base` is left as it is."""
    import peft

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False, **config))
        model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


@torch.no_grad()
def logprobs_of(model, tokens):
    """Of each token but the first."""
    tokens = torch.tensor(tokens)
    return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()
