"""The check at load: transformers' plain forward pass, against the way in which we run the same layers.

One prompt stands at the start of the model's window and one at its end, where rotary embeddings and scales may differ.
transformers computes each whole, with its own attention and positions. We compute them together, a token to a row.
Both use the same packed weights, and each attention's output is compared and then replaced by transformers'. So
rounding cannot build up over the layers, and the check is as sharp in 8 bits as in 32.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from inflight.errors import InflightError
from inflight.kernels.interface import KernelOptions
from inflight.kernels.reference import ReferenceKernels
from inflight.kernels.synthetic import Span, SyntheticBatches
from inflight.models.fallback.attention import OURS, PagedAttention
from inflight.models.fallback.model import Fallback
from inflight.models.layers.cache import CacheSize

PROMPT_TOKENS, BLOCK_SIZE = 24, 16
TOLERANCE = 5e-3  # of the median token, relative to its length


class Elapsed(DynamicCache):  # type: ignore[misc]
    """A cache that says that it holds so many tokens, none of which is attended to."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self.tokens

    def get_mask_sizes(self, query_length: int, *_: Any, **__: Any) -> tuple[int, int]:
        return query_length, self.tokens

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def configure(pretrained: Any, **values: Any) -> None:
    """A model's layers may hold copies of its config."""
    for module in pretrained.modules():
        if hasattr(module, "config"):
            module.config.update(values)


def _run_plain(model: Fallback, tokens: Tensor, first: int) -> list[Tensor]:
    """Each attention's output and then the logits, each [prompts, tokens, width]."""
    outputs: list[Tensor] = []
    name = "cache" if "cache" in inspect.signature(model.pretrained.forward).parameters else "past_key_values"
    with _after_attention(model, lambda output: outputs.append(output.clone())), torch.no_grad():
        logits = model.pretrained(input_ids=tokens, **{name: Elapsed(first)}).logits
    return [each.reshape(*tokens.shape, -1) for each in (*outputs, logits)]


def verify(model: Fallback) -> None:
    device, length = model.kernels.options.device, min(PROMPT_TOKENS, model.max_positions)
    tokens = torch.randint(model.vocab_size, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    firsts = 0, model.max_positions - length
    configure(model.pretrained, _attn_implementation="eager")
    # Each pass has both prompts, since a GPU's products round by their number of rows.
    near, far = (_run_plain(model, tokens, first) for first in firsts)
    configure(model.pretrained, _attn_implementation=OURS)
    expected = enumerate(torch.stack([one[0], other[1]]) for one, other in zip(near, far, strict=True))

    def compare(ours: Tensor) -> None:
        index, theirs = next(expected)
        errors = (ours.reshape(theirs.shape) - theirs).norm(dim=-1) / (theirs.norm(dim=-1) + 1e-20)
        for first, error in zip(firsts, errors.quantile(0.5, dim=1).tolist(), strict=True):
            if not error < TOLERANCE:
                what = "logits differ" if index == len(model.calls) else f"attention {index} differs"
                raise InflightError(
                    f"its {what} by {error:.1%} from transformers' own forward pass at position {first}: "
                    "it keeps state, or takes positions, in a way that is not implemented"
                )
        ours.copy_(theirs.view(ours.shape))

    reference, layout = ReferenceKernels(KernelOptions(device=device, dtype=torch.float32)), model.cache_layout
    batches = SyntheticBatches([Span(0, length)] * 2, BLOCK_SIZE, device)
    cache = layout.allocate(reference, CacheSize(BLOCK_SIZE, batches.blocks, 2))
    plans = layout.plan(reference, batches.step(groups=len(layout.windows)), cache)
    positions = torch.cat([torch.arange(first, first + length, device=device) for first in firsts])
    with _after_attention(model, compare):
        attend = PagedAttention(reference, torch.float32, model.layers, plans)
        hidden = model.run_body(tokens.flatten(), positions, attend).last_hidden_state
    compare(model.logits(hidden[:, 0]))


@contextmanager
def _after_attention(model: Fallback, action: Callable[[Tensor], None]) -> Iterator[None]:
    def hook(module: Any, inputs: Any, output: Any) -> None:
        action(output[0] if isinstance(output, tuple) else output)

    with ExitStack() as hooks:
        for module in {call.module for call in model.calls}:
            hooks.enter_context(module.register_forward_hook(hook))
        yield
