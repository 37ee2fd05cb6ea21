"""The model that the runner gets."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.kernels.interface import AnyKernels
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.models.config import ModelConfig
from inflight.models.fallback.attention import ATTEND, AttentionSurvey, PagedAttention, place_layers
from inflight.models.fallback.modes import CaptureSurvey, SameBits
from inflight.models.fallback.weights import place
from inflight.models.layers.cache import CacheLayout, KVCache


class Fallback:
    """Implements `Model`. `pretrained` is transformers' model, set to call our attention and experts."""

    def __init__(self, config: ModelConfig, kernels: AnyKernels, pretrained: Any) -> None:
        self.config, self.kernels, self.pretrained = config, kernels, pretrained
        self.vocab_size, self.max_positions = config.vocab_size, config.max_positions
        self._activations = ReferenceChecks(kernels).activations
        place(pretrained, kernels, self._activations, config.vocab_size)
        self._body = find_body(pretrained)
        self._mode: Any = nullcontext()
        self._survey()

    def _survey(self) -> None:
        """Learn what the layers do, by running them on two tokens. The first pass also packs their weights."""
        ids = torch.arange(2, device=self.kernels.options.device)
        survey, capture, same_bits = AttentionSurvey(self.max_positions), CaptureSurvey(), SameBits()
        output = self.run_body(ids, ids, survey)
        if not survey.calls:
            raise InflightError("it has no attention layer")
        self.calls, self._output_type = survey.calls, type(output)
        self.cache_layout = CacheLayout((call.kept for call in self.calls), self.max_positions)
        self.layers = place_layers(self.calls, self.cache_layout)
        if (count := self.logits(output.last_hidden_state[:, 0]).shape[1]) != self.vocab_size:
            raise InflightError(f"it gives {count} logits for a vocab_size of {self.vocab_size}")

        def no_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            return value.new_ones(len(query), 1, query.shape[1], value.shape[3])

        if self.kernels.capturable:
            with capture:
                self.run_body(ids, ids, no_attention)
            self.kernels.capturable = capture.capturable
        elif self.kernels.options.device.type == "cpu":
            with same_bits:
                self.logits(self.run_body(ids, ids, no_attention).last_hidden_state[:, 0])
            self._mode = same_bits if same_bits.needed else self._mode  # it slows every operation

    def run_body(self, token_ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Any:
        """Everything before the output matrix."""
        ids, before = token_ids.long()[:, None], ATTEND.set(attend)
        try:
            with self._mode, torch.no_grad():
                # Without a mask, transformers would read the positions back to look for packed sequences.
                mask = torch.ones_like(ids)
                return self._body(input_ids=ids, position_ids=positions.long()[:, None], attention_mask=mask)
        finally:
            ATTEND.reset(before)

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        plans: Sequence[Any] = self.cache_layout.plan(self.kernels, batch, cache)
        attend = PagedAttention(self.kernels, self._activations, self.layers, plans)
        hidden: Tensor = self.run_body(batch.token_ids, batch.positions, attend).last_hidden_state
        return hidden[:, 0].index_select(0, batch.output_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """Models scale and cap their logits in many ways. So the whole model runs, with its body's answer given."""
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[:, None])
        try:
            with self._mode, torch.no_grad():
                logits: Tensor = self.pretrained(input_ids=torch.zeros_like(hidden[:, :1], dtype=torch.long)).logits
        finally:
            del self._body.forward
        return logits[:, 0]

    def kernel_errors(self, block_size: int) -> dict[str, float]:
        checks, width = ReferenceChecks(self.kernels), self.config.width
        alike = {(call.kept.shape, call.kept.window): call.attention for call in self.calls}
        routers = [each.packed.router for each in self.pretrained.modules() if hasattr(each, "packed")]
        return {
            "experts": checks.experts(routers[0]) if routers else 0.0,
            "linear": max(checks.product(inputs=width), checks.logits(self.vocab_size, width)),
            "sample": checks.sample(self.vocab_size),
            "attention": max(checks.attention(replace(it, block_size=block_size), alike[it, w]) for it, w in alike),
        }


def find_body(model: Any) -> Any:
    """The innermost of transformers' models that holds the tokens' embedding."""
    embedding = model.get_input_embeddings()
    holders = [each for each in model.modules() if hasattr(each, "base_model_prefix") and embedding in each.modules()]
    return holders[-1]
