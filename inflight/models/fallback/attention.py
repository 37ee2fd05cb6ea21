"""Our paged attention, behind transformers' `AttentionInterface`.

The model is given each token as a sequence of its own: [tokens, 1]. So nothing but this attention can carry anything
from one token to another, or from one request to another. Layers are told apart by the order of their calls.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inflight.errors import InflightError
from inflight.kernels.interface import AnyKernels, Attention, CacheShape
from inflight.models.layers.cache import CacheLayout, Kept

OURS = "inflight"  # among transformers' implementations
# Arguments that change nothing, or only repeat what the mask says.
HARMLESS = {"dropout", "position_ids", "position_embeddings", "use_cache", "sliding_window", "is_causal"}

ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")  # of the forward pass that this thread is in


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any) -> Any:
    """Each tensor is [tokens, its heads, 1, head_dim]. Returns [tokens, 1, heads, head_dim], and no weights."""
    return ATTEND.get()(module, query, key, value, attention_mask, **given), None


class MaskRule(NamedTuple):
    sees: Callable[..., Tensor]  # of a sequence, a head, and the positions of a query and a key


def mask_rule(mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    """For transformers' `AttentionMaskInterface`: in place of a mask, its rule, which holds at any length."""
    return MaskRule(mask_function)


class AttentionCall(NamedTuple):
    module: Any
    kept: Kept
    attention: Attention


class AttentionSurvey:
    """Notes what each layer asks of attention, and refuses what we do not implement."""

    def __init__(self, max_positions: int) -> None:
        self.calls: list[AttentionCall] = []
        self._max_positions = max_positions

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any) -> Tensor:
        tokens, heads, _, head_dim = query.shape
        scale, softcap = given.pop("scaling", None) or head_dim**-0.5, given.pop("softcap", None) or 0
        sinks = given.pop("s_aux", None)
        if unknown := {name for name, each in given.items() if each is not None and each is not False} - HARMLESS:
            raise InflightError(f"its attention takes {min(unknown)}, which is not implemented")
        window, index = self._window(mask, query.device), len(self.calls)
        shape = CacheShape(heads=heads, kv_heads=key.shape[1], head_dim=max(head_dim, value.shape[3]))
        attention = Attention(layer=index, scale=float(scale), window=window, softcap=float(softcap), sinks=sinks)
        self.calls.append(AttentionCall(module, Kept(index, shape, window), attention))
        return value.new_ones(tokens, 1, heads, value.shape[3])

    def _window(self, mask: Any, device: torch.device) -> int:
        """From the first, middle and last rows of the mask of the longest sequence."""
        if not isinstance(mask, MaskRule):
            raise InflightError("it makes an attention mask of its own")
        keys = torch.arange(self._max_positions, device=device)
        queries = keys[[0, len(keys) // 2, -2, -1], None]
        seen, behind = mask.sees(keys[0], keys[0], queries, keys), queries - keys
        window = int(seen[-1].sum())
        if (seen != ((behind >= 0) & (behind < window))).any():
            raise InflightError("its tokens attend to others than the latest before them")
        return window % len(keys)


class PagedAttention:
    """The attention of one forward pass."""

    def __init__(
        self,
        kernels: AnyKernels,
        dtype: torch.dtype,
        layers: Sequence[tuple[int, Attention]],
        plans: Sequence[Any],
    ) -> None:
        self._kernels, self._dtype, self._layers, self._plans = kernels, dtype, iter(layers), plans

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any) -> Tensor:
        (group, attention), (tokens, heads, _, head_dim), value_dim = next(self._layers), query.shape, value.shape[3]
        parts, width = [query, key, value], max(head_dim, value_dim)
        if head_dim != value_dim:  # the cache has one size for both
            parts = [functional.pad(each, (0, width - each.shape[3])) for each in parts]
        qkv = torch.cat(parts, dim=1).to(self._dtype).reshape(tokens, -1).contiguous()
        self._kernels.write_kv(qkv, attention, self._plans[group])
        result = self._kernels.attend(qkv, attention, self._plans[group])
        return result.float().view(tokens, 1, heads, width)[..., :value_dim].contiguous()


def place_layers(calls: Sequence[AttentionCall], layout: CacheLayout) -> list[tuple[int, Attention]]:
    """Each call's cache group, and its attention within that."""
    places = (layout.places[call.kept] for call in calls)
    return [(group, replace(call.attention, layer=index)) for call, (group, index) in zip(calls, places, strict=True)]
