"""From settings to a model on its device, one tensor at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from inflight.errors import InflightError
from inflight.kernels.backends import choose_kernels, free_memory
from inflight.kernels.interface import Attention, Kernels, Linear, Norm, active
from inflight.models.checkpoints.weights import RandomWeights, StoredWeights, Weights
from inflight.models.config import ModelConfig, load_config
from inflight.models.decoder import Decoder, Layer, Packed
from inflight.models.encoder import Encoder
from inflight.models.layers.rotary import Rotary
from inflight.models.settings import ModelSettings


def load_model(settings: ModelSettings, config: ModelConfig | None = None) -> Decoder:
    config = config or load_config(settings)
    if config.head:
        raise InflightError(f"{settings.model} is an encoder: choose a model that generates text.")
    loader = decoder_loader(settings, config)
    with active(loader.kernels):
        return loader.decoder()


def decoder_loader(settings: ModelSettings, config: ModelConfig) -> "Loader":
    return _loader(settings, config, "fp8" if config.fp8 else config.dtype)


def load_encoder(settings: ModelSettings, config: ModelConfig) -> Encoder:
    # A norm follows every sum, so float16 has range enough, and an embedding needs its finer steps.
    loader = _loader(settings, config, "float16")
    with active(loader.kernels):
        return loader.encoder()


def _loader(settings: ModelSettings, config: ModelConfig, stored_dtype: str) -> "Loader":
    kernels = choose_kernels(
        device=settings.device,
        backend=settings.backend,
        dtype=settings.dtype,
        stored_dtype=stored_dtype,
        overflows_float16=config.family.overflows_float16,
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=settings.quantization,
        batch_invariant=settings.batch_invariant,
    )
    _check_fit(settings.model, config, kernels)
    if settings.random_weights or config.checkpoint is None:
        return Loader(config, kernels, RandomWeights(kernels.options.device))
    weights = StoredWeights(config.checkpoint.weight_files(), config.fp8_blocks)
    with active(kernels):
        if config.tied and weights.differ("lm_head.weight", f"{config.family.names.embedding}.weight"):
            config = replace(config, tied=False)  # fine-tuning has parted them, and left config.json as it was
    return Loader(config, kernels, weights)


def _check_fit(name: str, config: ModelConfig, kernels: Kernels[Any, Any, Any]) -> None:
    options = kernels.options
    needed = config.parameters * getattr(kernels, "weight_bytes", 1 if options.quantization else options.dtype.itemsize)
    free = free_memory(options.device)
    if needed > free:
        smaller = "" if options.quantization else " or --quantization"
        raise InflightError(
            f"{name} needs {needed / 2**30:.1f} GiB for its weights, and {options.device} has {free / 2**30:.1f} GiB "
            f"free: use a smaller model{smaller}."
        )


class Loader:
    """Takes each tensor by its family's name for it, and hands it to the backend."""

    def __init__(self, config: ModelConfig, kernels: Kernels[Any, Any, Any], weights: Weights) -> None:
        self.config, self.kernels, self.weights = config, kernels, weights
        self.names = config.family.names
        self._joined: dict[tuple[object, ...], Tensor] = {}
        with active(kernels):
            self.rotary_tables = {rotary: self._rotary_table(rotary) for rotary in set(config.rotaries) if rotary}

    def decoder(self) -> Decoder:
        config, names = self.config, self.names
        embedding = self._table(names.embedding, config.vocab_size)
        if config.tied:
            self.weights.discard("lm_head.")
        decoder = Decoder(
            config=config,
            kernels=self.kernels,
            embedding=embedding,
            positions=self._table(names.positions, config.max_positions) if names.positions else None,
            layers=self._layers(),
            final_norm=self._norm(names.outer_norm, config.width),
            head=embedding if config.tied else self._table("lm_head", config.vocab_size),
        )
        self.weights.finish()
        return decoder

    def encoder(self) -> Encoder:
        config, names, width = self.config, self.names, self.config.width
        assert config.head and names.positions
        scorer = zip(names.scorer, (width, 1), strict=True) if config.head.reranks else ()
        positions = self._take(f"{names.positions}.weight", config.first_position + config.max_positions, width)
        types = self._take("embeddings.token_type_embeddings.weight", config.token_types, width)
        encoder = Encoder(
            config=config,
            kernels=self.kernels,
            head=config.head,
            embedding=self._table(names.embedding, config.vocab_size),
            places=(positions[config.first_position :, None].float() + types).to(self.kernels.options.device),
            embedding_norm=self._norm(names.outer_norm, width),
            layers=self._layers(),
            scorer=tuple(self._linear([module], [outputs], width, biased=True) for module, outputs in scorer),
        )
        for left_from_training in ("pooler.", "cls.", "lm_head."):
            self.weights.discard(left_from_training)
        self.weights.finish()
        return encoder

    def _take(self, name: str, *shape: int) -> Tensor:
        """Checked here, so that a rank reads only its own share."""
        tensor = self.weights.take(name, *shape)
        # The extremes are NaN if any value is, and are found 50 times as fast as `isfinite` of every value.
        if tensor.is_cpu and not all(map(math.isfinite, tensor.aminmax())):
            raise InflightError(f"The tensor {name} holds NaN or infinity: download it again, or use another model.")
        return tensor

    def _layers(self) -> tuple[Layer, ...]:
        console = Console(stderr=True)
        indices = track(range(self.config.layers), "Loading weights", console=console, transient=console.is_terminal)
        return tuple(map(self._layer, indices))

    def _layer(self, index: int) -> Layer:
        config, names = self.config, self.names
        prefix = names.layer.format(index)
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        gated = config.family.gated

        def linear(modules: Sequence[str], outputs: list[int], inputs: int, part: str, **options: Any) -> Packed:
            modules = [prefix + module for module in modules]
            return self._linear(modules, outputs, inputs, biased=part in config.biases, **options)

        head_norms: list[Norm | None] = [self._norm(prefix + name, config.head_dim) for name in names.head_norms]
        query_norm, key_norm = head_norms or (None, None)
        rotary = config.rotaries[index]
        return Layer(
            attention_norm=self._norm(prefix + names.attention_norm, config.width),
            qkv=linear(names.qkv, [queries, keys, keys], config.width, "qkv"),
            attention=Attention(
                layer=0 if config.head else index,
                causal=not config.head,
                scale=config.attention_scale,
                rotary=self.rotary_tables[rotary] if rotary else None,
                query_norm=query_norm,
                key_norm=key_norm,
                window=config.windows[index],
                softcap=config.attention_softcap,
            ),
            out=linear([names.out], [config.width], queries, "out"),
            mlp_norm=self._norm(prefix + names.mlp_norm, config.width),
            up=linear(
                names.up,
                [config.mlp_width] * (1 + gated),
                config.width,
                "mlp",
                activation=config.activation,
                gated=gated,
            ),
            down=linear([names.down], [config.width], config.mlp_width, "mlp"),
            output_norms=tuple(self._norm(prefix + name, config.width) for name in names.output_norms),
        )

    def _linear(self, modules: list[str], outputs: list[int], inputs: int, biased: bool, **options: Any) -> Packed:
        """One matrix from several modules, or from one module that the checkpoint has joined already."""
        parts = list(zip(modules, outputs if len(modules) > 1 else [sum(outputs)], strict=True))
        take = self._take
        if self.config.family.transposed:
            weights = [take(f"{module}.weight", inputs, size).T for module, size in parts]
        else:
            weights = [take(f"{module}.weight", size, inputs) for module, size in parts]
        bias = torch.cat([take(f"{module}.bias", size) for module, size in parts]) if biased else None
        if len(weights) > 1:
            # All layers are joined in one buffer. Each new one would leave a hole of its size in the process's heap.
            room = self._joined.setdefault((*outputs, weights[0].dtype), weights[0].new_empty(0))
            weights = [torch.cat(weights, out=room)]
        return self.kernels.pack(Linear(weights[0].contiguous(), bias, **options))

    def _table(self, module: str, rows: int) -> Packed:
        return self.kernels.pack(Linear(self._take(f"{module}.weight", rows, self.config.width), vocabulary=True))

    def _norm(self, module: str, width: int) -> Norm:
        def vector(name: str) -> Tensor:
            return self._take(f"{module}.{name}", width).to(self.kernels.options.device, torch.float32, copy=True)

        family = self.config.family
        return Norm(
            vector("weight") + family.norm_offset, self.config.norm_eps, vector("bias") if family.layer_norm else None
        )

    def _rotary_table(self, rotary: Rotary) -> Tensor:
        frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
        angles = torch.outer(torch.arange(self.config.max_positions).float(), frequencies)
        return (rotary.amplitude * torch.cat([angles.cos(), angles.sin()], dim=1)).to(self.kernels.options.device)
