"""EAGLE-3 heads, as their authors and SpecForge save them, or as the speculators library does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from inflight.engine.drafters.heads import DraftHead
from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.kernels.interface import Norm
from inflight.models.checkpoints.files import Checkpoint
from inflight.models.checkpoints.values import Values, read_size, require
from inflight.models.checkpoints.weights import StoredWeights
from inflight.models.config import ModelConfig, read_config, reading_config
from inflight.models.decoder import Decoder, finish_layer
from inflight.models.layers.attention import AttentionConfig, SelfAttention
from inflight.models.layers.cache import KVCache
from inflight.models.layers.linear import Cut, ForwardPass
from inflight.models.layers.loader import Loader
from inflight.models.layers.table import Table
from inflight.models.loading import loader_beside
from inflight.models.stack import load_layers

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class EagleHead(DraftHead):
    """Its state is a projection of the inputs of some of the model's layers. Its attention reads the embedding too."""

    tap_norms: list[Norm]  # one for each tap, one for all together, or none
    norm_before_residual: bool
    norm_output: bool
    ids: Tensor  # [its vocabulary], int32: each one's token

    def forward_target(self, batch: Batch, cache: KVCache) -> Tensor:
        kernels, width = self.target.kernels, self.target.config.width
        hidden, taps = self.target.forward(batch, cache).tensor_split([width], 1)
        if self.tap_norms:
            parts = zip(taps.chunk(len(self.tap_norms), 1), self.tap_norms, strict=True)
            taps = kernels.join(*(kernels.norm(part.contiguous(), norm) for part, norm in parts))
        return torch.cat([hidden, kernels.linear(taps.contiguous(), self.projection.matrix)], 1)

    def forward(self, batch: Batch, cache: KVCache, states: Tensor) -> Tensor:
        model, kernels, (layer,) = self.model, self.model.kernels, self.model.layers
        assert isinstance(layer.mixer, SelfAttention)
        run = ForwardPass(kernels, model.ranks, model.cache_layout.plan(kernels, batch, cache))
        embedded = kernels.norm(model.embedding.embed(kernels, batch.token_ids), layer.mixer_norm)
        normed = kernels.norm(states, self.state_norm)
        mixed = layer.mixer.attend(run, run.linear(kernels.join(embedded, normed), layer.mixer.qkv))
        residual = (normed if self.norm_before_residual else states).index_select(0, batch.output_rows)
        delta = finish_layer(run, layer, residual, mixed.index_select(0, batch.output_rows))
        return residual + delta

    def next_states(self, hidden: Tensor) -> Tensor:
        return self.model.kernels.norm(hidden, self.model.final_norm) if self.norm_output else hidden

    def target_ids(self, ids: Tensor) -> Tensor:
        return self.ids[ids]


def is_eagle(stored: Values) -> bool:
    named = "eagle3" in str(stored.get("architectures")).lower()
    return named or "speculators_model_type" in stored or "draft_vocab_size" in stored


def read_eagle(checkpoint: Checkpoint, stored: Values, target: ModelConfig) -> Callable[[Decoder], EagleHead]:
    count = len(target.layers)
    with reading_config(checkpoint.name):
        require("speculators_model_type", stored.get("speculators_model_type", "eagle3"), ["eagle3"])
        layer = {**stored.get("transformer_layer_config", stored), "architectures": None, "tie_word_embeddings": False}
        require("model_type", layer["model_type"], ["llama", "qwen3"])
        require("num_hidden_layers", layer["num_hidden_layers"], [1])
        config, values = read_config(layer, checkpoint), {**stored, **(stored.get("eagle_config") or {})}
        require("use_aux_hidden_state", values.get("use_aux_hidden_state", True), [True])
        taps = tuple(map(int, values.get(LAYER_IDS) or (2, count // 2, count - 3)))
        draft_vocabulary = read_size(values, "draft_vocab_size", config.vocab_size)
    misfits = {
        f"its hidden_size is {config.width}, not {target.width}": config.width != target.width,
        f"its vocab_size is {config.vocab_size}, not {target.vocab_size}": config.vocab_size != target.vocab_size,
        f"it reads layers {list(taps)} of {count}": not all(0 <= each < count for each in taps),
        "heads are not implemented for Granite": "residual_multiplier" in target.family.defaults,
    }
    for cause in filter(misfits.get, misfits):
        raise InflightError(f"{checkpoint.name} cannot draft for this model, since {cause}: choose another drafter.")
    ((attention, _),) = config.layers
    assert isinstance(attention, AttentionConfig)
    layers = (config.layers[0]._replace(mixer=replace(attention, inputs=2)),)
    # Heads name the length that they were trained at, and are used beyond it.
    config = replace(config, layers=layers, vocab_size=draft_vocabulary, max_positions=target.max_positions)
    return partial(_load, config, values, taps)


def _load(config: ModelConfig, values: Values, taps: tuple[int, ...], target: Decoder) -> EagleHead:
    width, vocabulary = config.width, target.vocab_size
    with loader_beside(target, config) as (config, loader):
        has = loader.weights.has
        prefix = "midlayer." if has("midlayer.hidden_norm.weight") else "layers.0."
        config = replace(config, family=replace(config.family, names=replace(config.family.names, layer=prefix)))
        own_embedding, own_head = has("embed_tokens.weight"), has("lm_head.weight") or config.vocab_size != vocabulary
        model = replace(
            target,
            config=config,
            embedding=Table.load(loader, "embed_tokens", vocabulary, width) if own_embedding else target.embedding,
            layers=load_layers(config, loader),
            final_norm=loader.norm("norm", width),
            head=Table.load(loader, "lm_head", config.vocab_size, width) if own_head else target.head,
        )
        tap_norms = [loader.norm(f"fc_norm.{at}", width) for at in range(len(taps)) if values.get("fc_norm")]
        return EagleHead(
            target=replace(target, tapped=taps),
            model=model,
            tap_norms=[loader.norm("input_norm", len(taps) * width)] if values.get("norm_before_fc") else tap_norms,
            projection=loader.linear(["fc"], [Cut.all_of(width)], Cut.all_of(len(taps) * width)),
            state_norm=loader.norm(prefix + "hidden_norm", width),
            norm_before_residual=bool(values.get("norm_before_residual")),
            norm_output=bool(values.get("norm_output")),
            ids=_load_ids(loader, config.vocab_size, vocabulary),
        )


def _load_ids(loader: Loader, count: int, vocabulary: int) -> Tensor:
    """A head may have logits for only the commoner tokens. `d2t` holds what to add to each one's place."""
    assert isinstance(loader.weights, StoredWeights)
    loader.weights.discard("t2d")
    ids = torch.arange(count)
    if count != vocabulary or loader.weights.has("d2t"):
        ids += loader.weights.take_indices("d2t", count)
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InflightError(f"The tensor d2t does not map {count} drafts to {vocabulary} tokens: choose another head.")
    return ids.to(loader.kernels.options.device, torch.int32)
