"""From the value of `--speculate` to a drafter."""

from collections.abc import Callable
from functools import partial

from inflight.engine.drafters.eagle import is_eagle, read_eagle
from inflight.engine.drafters.heads import DraftHead, HeadDrafter
from inflight.engine.drafters.interface import DraftMethod
from inflight.engine.drafters.mtp import read_mtp
from inflight.engine.drafters.ngram import NgramDrafter
from inflight.engine.drafters.small_model import SmallModelDrafter
from inflight.engine.frontend.tokenizer import TOKENIZER_FILES, Tokenizer
from inflight.errors import InflightError
from inflight.models.checkpoints.files import open_checkpoint
from inflight.models.config import ModelConfig, load_config
from inflight.models.decoder import Decoder
from inflight.models.interface import Model
from inflight.models.loading import loader_beside
from inflight.models.settings import ModelSettings


def load_drafter(name: str, model: Model) -> DraftMethod:
    if name == "ngram":
        return DraftMethod(NgramDrafter)
    if not isinstance(model, Decoder):
        raise _not_native(name)
    return read_drafter(name, model.config)(model)


def read_drafter(name: str, target: ModelConfig) -> Callable[[Decoder], DraftMethod]:
    """Refuses a drafter that does not fit, without reading any weights. The result loads it beside the model."""
    if target.fallback:
        raise _not_native(name)
    if name == "mtp":
        return partial(_head, read_mtp(target))
    checkpoint = open_checkpoint(name)
    if is_eagle(stored := checkpoint.read_json("config.json")):
        return partial(_head, read_eagle(checkpoint, stored, target))
    config = load_config(ModelSettings(model=name))
    if config.fallback:
        raise _not_native(name)
    if config.adapters:
        raise InflightError(f"{name} is an adapter, which cannot draft: give --speculate a whole model.")
    if config.head or not _same_tokenizer(config, target):
        raise InflightError(
            f"{name} cannot draft for this model, since it "
            + ("is an encoder" if config.head else "has another tokenizer")
            + ": give --speculate a smaller model of the same family."
        )
    return partial(_small_model, config)


def _not_native(name: str) -> InflightError:
    return InflightError(f"--speculate {name} needs models of native families: use --speculate ngram.")


def _head(load: Callable[[Decoder], DraftHead], target: Decoder) -> DraftMethod:
    head = load(target)
    return DraftMethod(partial(HeadDrafter, head), head.model.cache_layout, head.forward_target)


def _small_model(config: ModelConfig, target: Decoder) -> DraftMethod:
    with loader_beside(target, config) as (config, loader):
        model = Decoder.load(config, loader)
    return DraftMethod(partial(SmallModelDrafter, model, target.vocab_size), model.cache_layout)


def _same_tokenizer(*configs: ModelConfig) -> bool:
    """Added tokens do not count, since the models of one family often name them differently."""
    folders = [each.checkpoint.folder if each.checkpoint else None for each in configs]
    ours, theirs = (
        [(it / name).read_bytes() for name in TOKENIZER_FILES if it and (it / name).exists()] for it in folders
    )
    if ours == theirs or not (ours and theirs):
        return ours == theirs
    first, second = (
        Tokenizer(it).pretrained.backend_tokenizer.get_vocab(with_added_tokens=False) for it in folders if it
    )
    return bool(first == second)
