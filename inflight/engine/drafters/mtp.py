"""Multi-token prediction: the head that DeepSeek, GLM and Qwen keep in a model's own checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from inflight.engine.drafters.heads import DraftHead
from inflight.errors import InflightError
from inflight.kernels.batch import Batch
from inflight.kernels.interface import Norm
from inflight.models.checkpoints.weights import StoredWeights
from inflight.models.config import ModelConfig
from inflight.models.decoder import Decoder
from inflight.models.layers.cache import Kept, KVCache
from inflight.models.layers.linear import Cut
from inflight.models.loading import loader_beside
from inflight.models.stack import load_layers


class MtpNames(NamedTuple):
    layer: str
    projection: str
    embedding_norm: str
    state_norm: str
    final_norm: str


QWEN = MtpNames("mtp.layers.0.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
DEEPSEEK = MtpNames("", "eh_proj", "enorm", "hnorm", "shared_head.norm")  # all within the layer after the model's last


@dataclass(frozen=True, kw_only=True)
class MtpHead(DraftHead):
    """A layer like the model's, whose input is a projection of the embedding and the state, each normed."""

    embedding_norm: Norm

    def forward_target(self, batch: Batch, cache: KVCache) -> Tensor:
        kernels, hidden = self.target.kernels, self.target.forward(batch, cache)
        return kernels.join(hidden, kernels.norm(hidden, self.target.final_norm))

    def forward(self, batch: Batch, cache: KVCache, states: Tensor) -> Tensor:
        kernels = self.model.kernels
        embedded = kernels.norm(self.model.embedding.embed(kernels, batch.token_ids), self.embedding_norm)
        x = kernels.linear(kernels.join(embedded, kernels.norm(states, self.state_norm)), self.projection.matrix)
        return self.model.run_layers(x, batch, cache)

    def next_states(self, hidden: Tensor) -> Tensor:
        return self.model.kernels.norm(hidden, self.model.final_norm)


def read_mtp(target: ModelConfig) -> Callable[[Decoder], MtpHead]:
    """Of several heads, the first makes every draft."""
    assert target.checkpoint
    weights = StoredWeights(target.checkpoint.weight_files(), target.scheme)
    after_last = target.family.names.layer.format(len(target.layers))
    for names in QWEN, MtpNames(*(after_last + name for name in DEEPSEEK)):
        if weights.has(f"{names.embedding_norm}.weight"):
            return partial(_load, names)
    raise InflightError(
        f"{target.checkpoint.name} has no multi-token prediction head: "
        "give --speculate ngram, a smaller model or an EAGLE-3 head."
    )


def _load(names: MtpNames, target: Decoder) -> MtpHead:
    config, width = target.config, target.config.width
    # It has attention even where most layers are recurrent, and experts even where the first layers have none.
    attention = [layer.mixer for layer in config.layers if isinstance(layer.mixer.keeps[0], Kept)][-1]
    family = replace(config.family, names=replace(config.family.names, layer=names.layer))
    layers = (config.layers[-1]._replace(mixer=attention),)
    own = replace(config, family=family, layers=layers, vocab_size=0, tied=False)  # it brings no tables
    with loader_beside(target, own) as (own, loader):
        final_norm = loader.norm(names.final_norm, width)
        head = MtpHead(
            target=target,
            model=replace(target, config=own, layers=load_layers(own, loader), final_norm=final_norm),
            embedding_norm=loader.norm(names.embedding_norm, width),
            state_norm=loader.norm(names.state_norm, width),
            projection=loader.linear([names.projection], [Cut.all_of(width)], Cut.all_of(2 * width)),
        )
        loader.weights.discard("")
    return head
