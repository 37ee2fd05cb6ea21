"""Drafts from a head: one layer that guesses from the model's own state for a token, and from the token after it.

The pair of state i and token i + 1 is cached at position i. So after a prefix hit, the last shared entry may have been
made with another request's next token, which can only make a draft a little worse.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inflight.engine.drafters.interface import ForwardResult, Workspace
from inflight.engine.drafters.passes import ModelDrafter
from inflight.engine.forward.device import Array
from inflight.engine.forward.inputs import Entries
from inflight.kernels.batch import Batch
from inflight.kernels.interface import Norm
from inflight.models.decoder import Decoder
from inflight.models.layers.cache import KVCache
from inflight.models.layers.linear import Dense
from inflight.scheduler.step import Step


@dataclass(frozen=True, kw_only=True)
class DraftHead(ABC):
    target: Decoder  # the model that it drafts for
    model: Decoder  # its own layer, and the tables, which may be the target's
    projection: Dense
    state_norm: Norm

    @abstractmethod
    def forward_target(self, batch: Batch, cache: KVCache) -> Tensor:
        """As `DraftMethod.forward`."""

    @abstractmethod
    def forward(self, batch: Batch, cache: KVCache, states: Tensor) -> Tensor:
        """As `Model.forward`, given the state before each token: [tokens, width]."""

    @abstractmethod
    def next_states(self, hidden: Tensor) -> Tensor:
        """After the first draft, its own hidden states stand in for the model's."""

    def target_ids(self, ids: Tensor) -> Tensor:
        """From places in its logits to tokens."""
        return ids


class HeadDrafter(ModelDrafter):
    """The model's states last only for their step, so the head's layer follows every step, with drafts or without."""

    def __init__(self, head: DraftHead, workspace: Workspace) -> None:
        self._head, model = head, head.model

        def rows(count: int) -> Tensor:
            """In the type that the backend chooses for activations."""
            return model.embedding.embed(model.kernels, workspace.last_tokens.new_zeros(count))

        self._hidden = rows(workspace.limits.max_batch_size)  # by seat: what its first draft is chosen from
        self._states = self._graph_states = rows(max(workspace.buckets, default=1))
        super().__init__(
            model, lambda batch, cache: head.forward(batch, cache, self._states[: len(batch.token_ids)]), workspace
        )

    def follow(self, step: Step, computed: ForwardResult) -> None:
        entries, batch, states = computed
        assert states is not None
        seats, rows = self._last_kept(step, entries)
        tokens = batch.token_ids.roll(-1).index_put_((rows,), self._workspace.last_tokens[seats])
        if chunks := sorted({*range(step.generating, len(step.seats))} - {*step.sampled}):
            texts = self._workspace.texts
            following = np.array([texts[step.seats[at]][step.positions[at] + step.counts[at]] for at in chunks], "i4")
            ends, known = self._device.upload(entries.starts[1:][chunks] - 1, following)
            tokens.index_put_((ends,), known)
        padding = len(tokens) - len(rows) if len(tokens) in self._workspace.buckets else 0
        self._give(states)
        hidden = self._graphs.run(batch._replace(token_ids=tokens, output_rows=functional.pad(rows, (0, padding))))
        self._hidden.index_put_((seats,), hidden[: len(rows)])

    def _give(self, states: Tensor) -> None:
        """For the next pass. A graph reads them from the tensor that it was captured with."""
        self._states = self._graph_states if len(states) <= len(self._graph_states) else torch.empty_like(states)
        self._states[: len(states)] = states

    def _first_pass(self, seats: Array, positions: Array, rejected: Tensor | None) -> Tensor:
        return self._hidden[self._device.upload(seats)[0]]

    def _next_pass(self, entries: Entries, drafts: Tensor, hidden: Tensor, rejected: Tensor | None) -> Tensor:
        self._give(self._head.next_states(hidden))
        return self._compute(entries._replace(positions=entries.positions - 1), drafts, rejected)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._head.model.logits(hidden)

    def _choose(self, hidden: Tensor) -> tuple[Tensor, Array | float]:
        ids, probabilities = super()._choose(hidden)
        return self._head.target_ids(ids), probabilities
