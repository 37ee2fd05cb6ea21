"""From settings to a model on its device, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from inflight.errors import InflightError
from inflight.kernels.backends import choose_kernels, free_memory
from inflight.kernels.interface import AnyKernels
from inflight.kernels.ranks import RankGroup
from inflight.models.checkpoints.weights import RandomWeights, StoredWeights, Weights
from inflight.models.config import ModelConfig, load_config
from inflight.models.decoder import Decoder
from inflight.models.encoder import Encoder, PooledDecoder
from inflight.models.interface import Model
from inflight.models.layers.adapters import AdapterLoader
from inflight.models.layers.loader import Loader
from inflight.models.settings import ModelSettings


def load_generator(settings: ModelSettings, config: ModelConfig | None = None) -> Model:
    """A native family's decoder, or the fallback."""
    config = config or load_config(settings)
    if not config.fallback:
        return load_model(settings, config)
    from inflight.models.fallback.loading import empty_model, load_fallback, weight_bytes  # takes seconds

    kernels, empty = kernels_for(settings, config), empty_model(config.fallback.pretrained)
    _, weights = _open_weights(settings, config, kernels, weight_bytes(empty, kernels))
    return load_fallback(config, empty, kernels, weights)


def load_model(settings: ModelSettings, config: ModelConfig | None = None, rank: int = 0, ranks: int = 1) -> Decoder:
    """With several ranks, this one's share, which runs once its `ranks` are connected."""
    config = config or load_config(settings)
    if config.head:
        raise InflightError(f"{settings.model} is an encoder: choose a model that generates text.")
    if config.fallback:
        raise InflightError(f"{settings.model} needs a native family for this. {config.fallback.reason}")
    config = config.shard(rank, ranks)
    kernels = kernels_for(settings, config)
    adapters = AdapterLoader(config.adapters, kernels) if config.adapters else None
    config, weights = _open_weights(settings, config, kernels)
    with _loader(config, kernels, weights, rank, ranks) as loader:
        model = Decoder.load(config, replace(loader, adapters=adapters))
        return replace(model, adapter_weights=adapters.finish()) if adapters else model


def build_decoder(config: ModelConfig, kernels: AnyKernels, weights: Weights) -> Decoder:
    with _loader(config, kernels, weights) as loader:
        return Decoder.load(config, loader)


@contextmanager
def loader_beside(model: Decoder, config: ModelConfig) -> Iterator[tuple[ModelConfig, Loader]]:
    """For a drafter, which runs on the model's kernels and is split among its ranks."""
    config = config.shard(model.ranks.rank, model.ranks.size)
    assert config.checkpoint
    config, weights = _open_weights(ModelSettings(model=config.checkpoint.name), config, model.kernels)
    with _loader(config, model.kernels, weights) as loader:
        yield config, replace(loader, ranks=model.ranks)


def load_encoder(settings: ModelSettings, config: ModelConfig) -> Encoder | PooledDecoder:
    kernels = kernels_for(settings, config)
    config, weights = _open_weights(settings, config, kernels)
    with _loader(config, kernels, weights) as loader:
        return (Encoder if config.family.encoder else PooledDecoder).load(config, loader)


def kernels_for(settings: ModelSettings, config: ModelConfig) -> AnyKernels:
    # In an encoder a norm follows every sum, so float16 has range enough, and an embedding needs its finer steps.
    stored_dtype = "float16" if config.family.encoder else config.dtype
    # The fallback widens what is quantized.
    scheme = None if settings.random_weights or config.fallback else config.scheme
    return choose_kernels(
        device=settings.device,
        backend=settings.backend,
        dtype=settings.dtype,
        stored_dtype=stored_dtype,
        stored=scheme.coding if scheme else None,
        overflows_float16=config.family.overflows_float16,
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=settings.quantization,
        batch_invariant=settings.batch_invariant,
    )


def _open_weights(
    settings: ModelSettings, config: ModelConfig, kernels: AnyKernels, needed: float = 0
) -> tuple[ModelConfig, Weights]:
    """The weights, and the config as they turn out to be. Nothing is downloaded for a model that cannot fit."""
    options = kernels.options
    needed, free = needed or config.parameters * kernels.weight_bytes, free_memory(options.device)
    if needed > free:
        smaller = "" if options.quantization else " or --quantization"
        raise InflightError(
            f"{settings.model} needs {needed / 2**30:.1f} GiB for its weights, and {options.device} has "
            f"{free / 2**30:.1f} GiB free: use a smaller model{smaller}."
        )
    if settings.random_weights or config.checkpoint is None:
        return config, RandomWeights(options.device)
    weights = StoredWeights(config.checkpoint.weight_files(), config.scheme)
    with kernels.active():
        if config.tied and weights.differ("lm_head.weight", f"{config.family.names.embedding}.weight"):
            config = replace(config, tied=False)  # fine-tuning has parted them, and left config.json as it was
    return config, weights


@contextmanager
def _loader(
    config: ModelConfig, kernels: AnyKernels, weights: Weights, rank: int = 0, ranks: int = 1
) -> Iterator[Loader]:
    with kernels.active():
        yield Loader(
            kernels=kernels,
            ranks=RankGroup(rank, ranks, kernels.options),
            weights=weights,
            cache_layout=config.cache_layout,
            max_positions=config.max_positions,
            norm_eps=config.norm_eps,
            norm_offset=config.family.norm_offset,
            layer_norm=config.family.layer_norm,
            transposed=config.family.transposed,
        )
    weights.finish()
