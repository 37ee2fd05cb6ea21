"""config.json, read into the facts that a forward pass needs. What we do not implement is refused by name."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from inflight.errors import InflightError
from inflight.models.checkpoints.adapters import CONFIG, MERGE, Adapter, open_base, read_adapter
from inflight.models.checkpoints.files import Checkpoint, open_checkpoint
from inflight.models.checkpoints.head import Head, pools, read_head
from inflight.models.checkpoints.quantization import Scheme, read_scheme
from inflight.models.checkpoints.values import Unimplemented, Values, read_size, require
from inflight.models.fallback.config import FallbackConfig, read_pretrained, refusing, steady_positions
from inflight.models.families import FAMILIES, GRANITE_MULTIPLIERS, WRAPPERS, Family
from inflight.models.layers.cache import CacheLayout
from inflight.models.layers.experts import EXPERT_KEYS, ExpertsConfig
from inflight.models.layers.gemma4 import Gemma4Config
from inflight.models.layers.interface import LayerConfig
from inflight.models.layers.rotary import MAX_SEQ_LEN, refuse_hidden_theta
from inflight.models.settings import ModelSettings
from inflight.models.shapes import SHAPES

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
REQUIRED = {"is_causal": True, "rope_interleaved": False}  # of every decoder; see `Family.required`
# transformers reads these only in the families whose defaults name them. Elsewhere they are leftovers.
FAMILY_KEYS = {
    "layer_types",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "rope_local_base_freq",
    "use_qk_norm",
    "rotary_dim",
    "hidden_size_per_layer_input",
    "num_nextn_predict_layers",
    *GRANITE_MULTIPLIERS,
    *EXPERT_KEYS,
}
# With these, transformers takes the model's settings or weights from somewhere else.
REDIRECTIONS = ("per_layer_config", "configuration_files", "transformers_weights")
# How the architecture's name in config.json may end.
DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
RERANKER = "ForSequenceClassification"
ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining", RERANKER)
EMBEDDING_TYPES = [*(name for name, each in FAMILIES.items() if each.encoder), "llama", "mistral", "qwen2", "qwen3"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    checkpoint: Checkpoint | None  # None for a built-in shape
    family: Family
    vocab_size: int
    max_positions: int
    width: int
    layers: tuple[LayerConfig, ...] = ()
    norm_eps: float = 0.0
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    layer_input_width: int = 0  # see `LayerInputs`
    mtp_layers: int = 0  # the checkpoint may have so many more, for drafts
    tied: bool = False  # the output matrix is the embedding
    logit_softcap: float = 0.0
    dtype: str  # of the stored weights
    scheme: Scheme | None  # by which they are quantized
    fallback: FallbackConfig | None = None  # with one, the layers are transformers', and none is described here
    adapters: tuple[Adapter, ...] = ()
    # For an encoder, or a decoder that embeds:
    head: Head | None = None
    first_position: int = 0  # its row in the table of positions
    token_types: int = 0

    @property
    def parameters(self) -> int:
        """In the matrices; norms and biases are too few to count."""
        tables = self.vocab_size * ((1 if self.tied else 2) * self.width + len(self.layers) * self.layer_input_width)
        return tables + sum(part.parameters for layer in self.layers for part in layer)

    @property
    def mixtures(self) -> list[ExpertsConfig]:
        parts = [layer.feed_forward for layer in self.layers]
        inner = (part.experts if isinstance(part, Gemma4Config) else part for part in parts)
        return [each for each in inner if isinstance(each, ExpertsConfig)]

    def used_parameters(self, tokens: float = 1) -> float:
        """Of the layers, in a step of so many tokens, if these are equally likely to choose any expert."""
        unused = sum(it.count * it.expert.parameters * (1 - it.choices / it.count) ** tokens for it in self.mixtures)
        return sum(part.parameters for layer in self.layers for part in layer) - unused

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout((kept for layer in self.layers for kept in layer.mixer.keeps), self.max_positions)

    def with_one_layer_each(self) -> Self:
        """For checks: the first layer of each kind of mixer."""
        firsts = {type(layer.mixer): layer for layer in reversed(self.layers)}
        return replace(self, layers=tuple(firsts.values()))

    def shard(self, rank: int, ranks: int) -> Self:
        """One rank's share of each layer."""
        if self.head or self.fallback:
            what = "an encoder" if self.head else "a model that runs through transformers"
            raise InflightError(f"--tp-size does not split {what}: use --replicas.")
        for mixer, feed_forward in self.layers:
            if ranks > (most := min(mixer.most_ranks, feed_forward.most_ranks)):
                raise InflightError(
                    f"A model of {mixer} and {feed_forward} cannot be split {ranks} ways: "
                    f"set --tp-size to {most} or less."
                )
        layers = (
            LayerConfig(each.mixer.shard(rank, ranks), each.feed_forward.shard(rank, ranks)) for each in self.layers
        )
        return replace(self, layers=tuple(layers))


def load_config(settings: ModelSettings) -> ModelConfig:
    """If the model is an adapter, this is its base, and it is the first of the `adapters`, under the model's name."""
    checkpoint = None if settings.model in SHAPES else open_checkpoint(settings.model, settings.revision)
    adapters = []
    if checkpoint and (checkpoint.folder / CONFIG).exists():
        adapters.append(read_adapter(settings.model, checkpoint))
        checkpoint = open_base(adapters[0])
    adapters += [read_adapter(name, open_checkpoint(path)) for name, path in settings.adapter_paths.items()]
    config = _load_base(settings, checkpoint)
    if adapters and (config.head or config.fallback):
        what = "an embedding model or a reranker" if config.head else "a model that runs through transformers"
        raise InflightError(f"{adapters[0]} cannot be served on {what}: {MERGE}")
    return replace(config, adapters=tuple(adapters))


def _load_base(settings: ModelSettings, checkpoint: Checkpoint | None) -> ModelConfig:
    if checkpoint is None:
        if not settings.random_weights:
            raise InflightError(f"{settings.model} is a built-in shape without weights: add --random-weights.")
        return _choose_config(settings, SHAPES[settings.model], None)
    stored = checkpoint.read_json("config.json")
    if not stored:
        raise InflightError(f"{checkpoint.name} has no config.json: give a model in the Hugging Face format.")
    with reading_config(checkpoint.name):
        return _choose_config(settings, stored, checkpoint)


@contextmanager
def reading_config(model: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InflightError(f"The config.json of {model} lacks {error}: add it.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InflightError(f"The config.json of {model} has a malformed value ({error}): mend it.") from error


def _choose_config(settings: ModelSettings, stored: Values, checkpoint: Checkpoint | None) -> ModelConfig:
    family = FAMILIES.get(stored["model_type"])
    generates = not (pools(checkpoint) or (family and family.encoder))
    if not generates:
        require("An embedding model's model_type", stored["model_type"], EMBEDDING_TYPES)
    if settings.model_impl == "transformers":
        if not generates:
            raise InflightError("Embedding models and rerankers do not run through transformers: drop --model-impl.")
        return _read_fallback(stored, checkpoint, "--model-impl asks for it.")
    try:
        return read_config(stored, checkpoint, getattr(settings, "max_seq_len", None))  # an engine's settings have it
    except Unimplemented as error:
        if settings.model_impl == "native" or not generates:
            raise
        with suppress(InflightError) if family else nullcontext():  # a family's own refusal says more
            return _read_fallback(stored, checkpoint, str(error).partition(". ")[0] + " natively.")
        raise


def _read_fallback(stored: Values, checkpoint: Checkpoint | None, reason: str) -> ModelConfig:
    family = Family(overflows_float16="gemma" in stored["model_type"])
    # transformers itself checks the last two.
    values = {**stored, **(stored.get("text_config") or {}), "layer_types": None, "per_layer_config": None}
    _refuse_unimplemented(family, values)
    refuse_hidden_theta(values.get("rope_scaling") or {}, values.get("rope_parameters") or {}, values.get("rope_theta"))
    pretrained = read_pretrained(stored, checkpoint.folder if checkpoint else None, EMBEDDING_TYPES)
    _require_architecture(stored, DECODERS)
    text, scheme = pretrained.get_text_config(), read_scheme(values, checkpoint)
    # Of what a native family refuses, transformers follows only the keys that its config class declares.
    required = FAMILIES.get(text.model_type, family).required
    _require_only({key: only for key, only in required.items() if not hasattr(type(text), key)}, values)
    if scheme and scheme.coding.code != "fp8":
        raise InflightError(
            f"{scheme.method} weights of {scheme.coding.code} need a native family. {reason} "
            "Choose the checkpoint that they were made from, with --quantization."
        )
    with refusing(stored["model_type"]):
        return ModelConfig(
            checkpoint=checkpoint,
            family=family,
            vocab_size=text.vocab_size,
            max_positions=steady_positions(text),
            width=text.hidden_size,
            dtype=_stored_dtype(values),
            scheme=scheme,
            fallback=FallbackConfig(reason, pretrained),
        )


def read_config(stored: Values, checkpoint: Checkpoint | None = None, max_seq_len: int | None = None) -> ModelConfig:
    """From the content of a config.json."""
    family = _family(stored)
    embeds = family.encoder or pools(checkpoint)
    _require_architecture(stored, ENCODERS if family.encoder else (*DECODERS, "Model") if embeds else DECODERS)
    values = {**DEFAULTS, **family.defaults, **stored, **stored.get("text_config", {}), MAX_SEQ_LEN: max_seq_len}
    # A multimodal model's own word counts beside its text half's. An output matrix that is stored is used anyway.
    tied = values["tie_word_embeddings"] or stored.get("tie_word_embeddings", stored["model_type"] in WRAPPERS)
    values |= {new: values[old] for old, new in family.spellings.items() if values.get(old) is not None}
    _refuse_unimplemented(family, values)
    values = {key: value for key, value in values.items() if key in family.defaults or key not in FAMILY_KEYS}
    count = read_size(values, "num_hidden_layers")
    if 0 < len(values.get("layer_types") or ()) < count:
        raise ValueError("layer_types has fewer entries than there are layers")
    layers = tuple(LayerConfig(family.mixer(values, at), family.feed_forward(values, at)) for at in range(count))
    limits = [limit for layer in layers if (limit := layer.mixer.max_positions) is not None]
    first_position = values["pad_token_id"] + 1 if family.positions_follow_padding else 0
    positions = min(limits or [read_size(values, "max_position_embeddings")]) - first_position
    reranks = _architecture(stored).endswith(RERANKER)
    width = read_size(values, "hidden_size")
    # Granite multiplies each part's output by this. Only norms read the residual stream, so it is the same to divide
    # the embedding by it, and their epsilon by its square.
    damping = float(values.get("residual_multiplier", 1))
    return ModelConfig(
        checkpoint=checkpoint,
        family=family,
        vocab_size=read_size(values, "vocab_size"),
        max_positions=positions,
        width=width,
        layers=layers,
        norm_eps=float(values["rms_norm_eps"]) / damping**2,
        embedding_scale=(width**0.5 if family.scaled_embedding else values.get("embedding_multiplier", 1)) / damping,
        logit_scale=1 / values.get("logits_scaling", 1),
        layer_input_width=int(values.get("hidden_size_per_layer_input") or 0),
        mtp_layers=int(values.get("num_nextn_predict_layers") or 0),
        tied=bool(tied) or (embeds and not family.encoder),  # which needs no output matrix
        logit_softcap=float(values.get("final_logit_softcapping") or 0),
        dtype=_stored_dtype(values),
        scheme=read_scheme(values, checkpoint),
        head=read_head(checkpoint, values, reranks, positions) if embeds and checkpoint else None,
        first_position=first_position,
        token_types=read_size(values, "type_vocab_size") if family.encoder else 0,
    )


def _stored_dtype(values: Values) -> str:
    return str(values.get("dtype") or values.get("torch_dtype") or "bfloat16")


def _architecture(stored: Values) -> str:
    return str((stored.get("architectures") or [""])[0])


def _family(stored: Values) -> Family:
    model_type = stored["model_type"]
    if model_type in WRAPPERS:
        model_type = stored["text_config"].get("model_type", WRAPPERS[model_type])
    if model_type not in FAMILIES:
        raise Unimplemented(
            f"The architecture {model_type!r} is not implemented. "
            f"Drop --model-impl native, or choose a model of type {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _require_architecture(stored: Values, endings: tuple[str, ...]) -> None:
    architecture = _architecture(stored)
    if architecture and not architecture.endswith(endings):
        wanted = "an embedding model or a reranker" if "Model" in endings else "a causal language model"
        raise InflightError(f"The architecture {architecture} is not supported. Choose {wanted}.")


def _refuse_unimplemented(family: Family, values: Values) -> None:
    checks = [
        *((key, values.get(key) or None, [None]) for key in REDIRECTIONS if key not in family.defaults),
        *(("layer_types", kind, family.layer_types) for kind in values.get("layer_types") or ()),
    ]
    if values.get("hidden_size_per_layer_input") and "vocab_size_per_layer_input" in values:
        checks.append(("vocab_size_per_layer_input", values["vocab_size_per_layer_input"], [values["vocab_size"]]))
    for check in checks:
        require(*check)
    _require_only({**({} if family.encoder else REQUIRED), **family.required}, values)


def _require_only(required: Values, values: Values) -> None:
    for key, only in required.items():
        if values.get(key) is not None:
            require(key, values[key], [only])
