"""The one decoder. Families differ in the parts that their layers have."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from inflight.kernels.batch import Batch
from inflight.kernels.interface import Norm
from inflight.models.config import ModelConfig
from inflight.models.layers.cache import KVCache
from inflight.models.layers.interface import FeedForward, Layer, Mixer
from inflight.models.layers.linear import ForwardPass, Stream
from inflight.models.layers.loader import Loader
from inflight.models.layers.table import LayerInputs, Table
from inflight.models.stack import Stack, load_layers


@dataclass(frozen=True, kw_only=True)
class Decoder(Stack):
    """Implements `Model`."""

    layers: tuple[Layer[Mixer, FeedForward], ...]
    positions: Table | None
    layer_inputs: LayerInputs | None
    final_norm: Norm
    head: Table
    tapped: tuple[int, ...] = ()  # layers whose inputs `forward` gives too, after the hidden state in each row
    adapter_weights: Tensor | None = None  # [adapters, size], on the host: a row for each of the config's

    @classmethod
    def load(cls, config: ModelConfig, loader: Loader) -> Self:
        names, width = config.family.names, config.width
        embedding = Table.load(loader, names.embedding, config.vocab_size, width)
        if config.tied:
            loader.weights.discard("lm_head.")
        for layer in range(len(config.layers), len(config.layers) + config.mtp_layers):
            loader.weights.discard(names.layer.format(layer))
        layer_inputs = config.vocab_size, width, len(config.layers), config.layer_input_width
        final_norm = loader.norm(names.outer_norm, width)
        final_norm.weight.mul_(config.logit_scale)
        return cls(
            config=config,
            kernels=loader.kernels,
            ranks=loader.ranks,
            embedding=embedding,
            positions=Table.load(loader, names.positions, config.max_positions, width) if names.positions else None,
            layer_inputs=LayerInputs.load(loader, *layer_inputs) if config.layer_input_width else None,
            layers=load_layers(config, loader),
            final_norm=final_norm,
            head=embedding if config.tied else Table.load(loader, "lm_head", config.vocab_size, width),
        )

    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        return self.run_layers(self._embed(batch), batch, cache)

    def run_layers(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        kernels, plans = self.kernels, self.cache_layout.plan(self.kernels, batch, cache)
        fill, given = (
            (self._fill_adapted, [*plans, self._adapting(batch)]) if batch.adapters else (self._fill_cache, plans)
        )
        filled = kernels.replay(fill, x, given) if self._replayable else fill(x, given)
        # The cache is complete now, so only the rows that yield logits need to go on.
        residual, mixed, *taps = (rows.index_select(0, batch.output_rows) for rows in filled)
        inputs = x.index_select(0, batch.output_rows) if self.layer_inputs else None
        run = ForwardPass(kernels, self.ranks, plans, inputs, self._adapting(batch, batch.output_rows))
        delta = finish_layer(run, self.layers[-1], residual, mixed)
        return kernels.join(residual + delta, *taps) if taps else residual + delta

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(self.kernels, Stream(hidden, None, self.final_norm)).float()
        cap = self.config.logit_softcap
        return cap * torch.tanh(logits / cap) if cap else logits

    @cached_property
    def _replayable(self) -> bool:
        """The sums between ranks are torch operations."""
        return self.ranks.size == 1 and all(it.mixer.replayable and it.feed_forward.replayable for it in self.layers)

    def _embed(self, batch: Batch) -> Tensor:
        """A replay takes one tensor, so any inputs of the layers' own come first in this."""
        embedded = self.embedding.embed(self.kernels, batch.token_ids)
        if self.config.embedding_scale != 1:
            embedded *= self.config.embedding_scale
        if self.positions is not None:
            embedded += self.positions.embed(self.kernels, batch.positions)
        if self.layer_inputs:
            run = ForwardPass(self.kernels, self.ranks, (), adapters=self._adapting(batch))
            return self.kernels.join(self.layer_inputs.embed(run, batch.token_ids, embedded), embedded)
        return embedded

    def _adapting(self, batch: Batch, rows: Tensor | None = None) -> Any:
        """The plan of the adapters, for these rows or for all. Padding goes with the last sequence."""
        if not batch.adapters:
            return None
        rows = (
            torch.arange(len(batch.positions), dtype=torch.int32, device=batch.seats.device) if rows is None else rows
        )
        seats = batch.seats.index_select(0, torch.searchsorted(batch.query_starts[:-1], rows, right=True) - 1)
        return self.kernels.plan_adapters(batch.adapters.memory, batch.adapters.slots.index_select(0, seats))

    def _fill_adapted(self, x: Tensor, plans: Sequence[Any]) -> tuple[Tensor, ...]:
        """A function of its own, so that it is recorded apart."""
        return self._fill_cache(x, plans[:-1], plans[-1])

    def _fill_cache(self, x: Tensor, plans: Sequence[Any], adapters: Any = None) -> tuple[Tensor, ...]:
        """Everything up to the last layer's `mix`. Returns the residual stream, that `mix`'s result, and the taps."""
        run, delta = ForwardPass(self.kernels, self.ranks, plans, x if self.layer_inputs else None, adapters), None
        start = len(self.layers) * self.config.layer_input_width
        residual = self.kernels.columns(x, start, self.config.width) if start else x
        taps = {}
        for index, layer in enumerate(self.layers):
            mixed = layer.mixer.mix(run, Stream(residual, delta, layer.mixer_norm))
            if index in self.tapped:
                taps[index] = self.kernels.join(residual)  # a copy
            if layer is not self.layers[-1]:
                delta = finish_layer(run, layer, residual, mixed)
        return residual, mixed, *(taps[index] for index in self.tapped)


def finish_layer(run: ForwardPass, layer: Layer[Mixer, FeedForward], residual: Tensor, mixed: Tensor) -> Tensor:
    """Add the mixer's output to `residual`, and return the feed-forward's."""
    delta = layer.mixer.output(run, mixed)
    if layer.output_norms:
        delta = run.kernels.norm(delta, layer.output_norms[0])
    delta = layer.feed_forward.forward(run, Stream(residual, delta, layer.feed_forward_norm))
    return run.kernels.norm(delta, layer.output_norms[1]) if layer.output_norms[1:] else delta
