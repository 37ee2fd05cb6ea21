"""From a config to a fallback that has passed its check."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

from inflight.errors import InflightError
from inflight.kernels.interface import AnyKernels
from inflight.models.checkpoints.weights import StoredWeights, Weights
from inflight.models.config import ModelConfig
from inflight.models.fallback.attention import OURS, attend, mask_rule
from inflight.models.fallback.config import refusing
from inflight.models.fallback.experts import has_experts, run_experts
from inflight.models.fallback.model import Fallback, find_body
from inflight.models.fallback.verify import configure, verify
from inflight.models.fallback.weights import load_pretrained

logger = logging.getLogger(__name__)

PLAIN_OUTPUT = {"use_cache": False, "return_dict": True, "output_router_logits": False, "output_hidden_states": False}
transformers.AttentionInterface.register(OURS, attend)
transformers.AttentionMaskInterface.register(OURS, mask_rule)
ExpertsInterface.register(OURS, run_experts)


def empty_model(config: Any) -> Any:
    """On the meta device. Naming both implementations overrides any on the Hub that config.json names."""
    with refusing(config.model_type), _quietly(), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager", trust_remote_code=False
        )
        if not find_body(model)._can_set_attn_implementation():
            raise InflightError("its layers do not call transformers' AttentionInterface")
    return model


def weight_bytes(empty: Any, kernels: AnyKernels) -> float:
    """The most that the weights take on the device. Stacked experts are joined on the host, in 16 bits."""
    stacked = max(kernels.weight_bytes, 2 * (kernels.options.device.type == "cpu"))
    experts = {id(each) for module in empty.modules() if has_experts(module) for each in module.parameters()}
    return sum(
        each.numel() * (stacked if id(each) in experts else kernels.weight_bytes if each.dim() == 2 else 4)
        for each in empty.parameters()
    )


def load_fallback(config: ModelConfig, empty: Any, kernels: AnyKernels, weights: Weights) -> Fallback:
    assert config.fallback
    model_type, capturable = config.fallback.pretrained.model_type, kernels.capturable
    tensors: dict[str, Any] = (
        weights.readers()
        if isinstance(weights, StoredWeights)
        else {key: partial(weights.take, key, *each.shape) for key, each in empty.state_dict().items()}
    )
    with refusing(model_type), _quietly(), kernels.active():
        pretrained = load_pretrained(empty, tensors)
        configure(pretrained, _attn_implementation=OURS, _experts_implementation=OURS, **PLAIN_OUTPUT)
        model = Fallback(config, kernels, pretrained)
        verify(model)
    graphs = " CUDA graphs are off, since its layers wait for the GPU." if capturable > kernels.capturable else ""
    logger.warning(
        f"This {model_type} model runs through transformers, for up to {config.max_positions:,} tokens, "
        f"and may be slower than a native family. {config.fallback.reason}{graphs}"
    )
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would print a report of what we turn into an error."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
