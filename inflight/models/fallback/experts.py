"""Our experts, behind transformers' `ExpertsInterface`. Routers, activations and biases stay the model's own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from inflight.kernels.interface import Router


class PackedExperts(NamedTuple):
    stacks: dict[str, Any]  # by the name of the module's tensor
    router: Router  # takes the largest logits, in order


def has_experts(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def run_experts(module: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """x is [tokens, width]. Each token's experts and their shares are [tokens, choices]."""
    (tokens, choices), up = chosen.shape, "gate_up_proj" if module.has_gate else "up_proj"
    kernels, dtype = module.down_proj.kernels, module.down_proj.activations
    if not hasattr(module, "packed"):
        module.packed = _pack(module, [up, "down_proj"], choices)
    stacks, router = module.packed
    # The model has routed already. These logits make our router choose the same experts, in the same order.
    ranks = torch.arange(0, -choices, -1, dtype=dtype, device=x.device).expand(tokens, -1)
    logits = ranks.new_full((tokens, len(router.bias)), -choices).scatter_(1, chosen.long(), ranks)
    routes, chosen = kernels.route(logits, router), chosen.flatten()

    def product(rows: Tensor, name: str) -> Tensor:
        rows = rows.reshape(tokens, -1).to(dtype).contiguous()
        result: Tensor = kernels.grouped_linear(rows, stacks[name], routes).float().view(tokens * choices, -1)
        return result + getattr(module, f"{name}_bias")[chosen] if module.has_bias else result

    hidden = product(x, up)
    hidden = product(module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        hidden = module._apply_post_expert_norm(hidden, chosen)
    return (hidden.view(tokens, choices, -1) * shares[..., None]).sum(1)


def _pack(module: Any, names: list[str], choices: int) -> PackedExperts:
    stacks = {}
    for name in names:
        weight = getattr(module, name)
        matrices = [weight.pack(each.T if module.is_transposed else each) for each in weight.hand_over()]
        stacks[name] = weight.kernels.stack(matrices)
    ones = torch.ones(len(weight), dtype=torch.float32, device=weight.device)
    return PackedExperts(
        stacks,
        Router(choices=choices, sigmoid=False, bias=0 * ones, groups=1, kept_groups=1, normalized=False, scales=ones),
    )
