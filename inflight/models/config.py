"""config.json, read into the facts that a forward pass needs. What we do not implement is refused by name."""

from dataclasses import dataclass
from typing import Literal

from inflight.errors import InflightError
from inflight.models.checkpoints.files import Checkpoint, open_checkpoint
from inflight.models.checkpoints.head import Head, read_head
from inflight.models.families import FAMILIES, Family, Values, require
from inflight.models.layers.rotary import Rotary, read_rotary
from inflight.models.settings import ModelSettings
from inflight.models.shapes import SHAPES

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
REQUIRED = {"is_causal": True, "rope_interleaved": False}  # of every decoder; see `Family.required`
# transformers reads these only in the families whose defaults name them. Elsewhere they are leftovers.
FAMILY_KEYS = {
    "layer_types",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "rope_local_base_freq",
}
# With these, transformers takes the model's settings or weights from somewhere else.
REDIRECTIONS = ("per_layer_config", "configuration_files", "transformers_weights")
FP8_METHODS = ("fp8", "fbgemm_fp8", "float-quantized")
# How the architecture's name in config.json may end.
DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
RERANKER = "ForSequenceClassification"
ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining", RERANKER)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    checkpoint: Checkpoint | None  # None for a built-in shape
    family: Family
    vocab_size: int
    max_positions: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: Activation
    norm_eps: float
    biases: frozenset[str]  # of qkv, out and mlp
    tied: bool  # the output matrix is the embedding
    windows: tuple[int, ...]  # of each layer; 0 for none
    rotaries: tuple[Rotary | None, ...]  # of each layer
    attention_scale: float
    attention_softcap: float
    logit_softcap: float
    dtype: str  # of the stored weights
    fp8: bool  # they are stored in 8 bits, with scales
    fp8_blocks: frozenset[tuple[int, ...]]  # the rows and columns that share a scale, if those are not whole
    # For an encoder:
    head: Head | None = None
    first_position: int = 0  # its row in the table of positions
    token_types: int = 0

    @property
    def parameters(self) -> int:
        """In the matrices; norms and biases are too few to count."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = (3 if self.family.gated else 2) * self.mlp_width
        return self.width * (self.layers * (attention + mlp) + (1 if self.tied else 2) * self.vocab_size)


def load_config(settings: ModelSettings) -> ModelConfig:
    if settings.model in SHAPES:
        if not settings.random_weights:
            raise InflightError(f"{settings.model} is a built-in shape without weights: add --random-weights.")
        return _read(SHAPES[settings.model], None)
    checkpoint = open_checkpoint(settings.model, settings.revision)
    if (checkpoint.folder / "adapter_config.json").exists():
        raise InflightError(
            f"{settings.model} holds an adapter (adapter_config.json), and adapters are not implemented: "
            "merge it into the weights with peft's merge_and_unload, and save those in a folder of their own."
        )
    stored = checkpoint.read_json("config.json")
    if not stored:
        raise InflightError(f"{settings.model} has no config.json: give a model in the Hugging Face format.")
    try:
        return _read(stored, checkpoint)
    except KeyError as error:
        raise InflightError(f"The config.json of {settings.model} lacks {error}: add it.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InflightError(f"The config.json of {settings.model} has a malformed value ({error}): mend it.") from error


def _read(stored: Values, checkpoint: Checkpoint | None) -> ModelConfig:
    family = _family(stored)
    values = {**DEFAULTS, **family.defaults, **stored, **stored.get("text_config", {})}
    values |= {new: values[old] for old, new in family.spellings.items() if values.get(old) is not None}
    _refuse_unimplemented(family, values)
    values = {key: value for key, value in values.items() if key in family.defaults or key not in FAMILY_KEYS}
    width, heads, layers = (_size(values, key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    head_dim = _size(values, "head_dim", width // heads)
    kv_heads = _size(values, "num_key_value_heads", heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    if 0 < len(values.get("layer_types") or ()) < layers:
        raise ValueError("layer_types has fewer entries than there are layers")
    windows = tuple(_window(family, values, layer) for layer in range(layers))
    rotaries = tuple(
        None if family.names.positions else read_rotary(family, values, head_dim, bool(each)) for each in windows
    )
    reach = [rotary.positions for rotary in rotaries if rotary] or [_size(values, "max_position_embeddings")]
    quantization = values.get("quantization_config") or {}
    first_position = values["pad_token_id"] + 1 if family.positions_follow_padding else 0
    positions = min(reach) - first_position
    reranks = _architecture(stored).endswith(RERANKER)
    return ModelConfig(
        checkpoint=checkpoint,
        family=family,
        vocab_size=_size(values, "vocab_size"),
        max_positions=positions,
        width=width,
        mlp_width=_size(values, "intermediate_size", 4 * width),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        activation=ACTIVATIONS[values["hidden_act"]],
        norm_eps=float(values["rms_norm_eps"]),
        biases=family.biases
        | ({"qkv", "out"} if values.get("attention_bias") else set())
        | ({"mlp"} if values.get("mlp_bias") else set()),
        tied=bool(values["tie_word_embeddings"]),
        windows=windows,
        rotaries=rotaries,
        attention_scale=values.get("query_pre_attn_scalar", head_dim) ** -0.5,
        attention_softcap=float(values.get("attn_logit_softcapping") or 0),
        logit_softcap=float(values.get("final_logit_softcapping") or 0),
        dtype=values.get("dtype") or values.get("torch_dtype") or "bfloat16",
        fp8=bool(quantization),
        fp8_blocks=_fp8_blocks(quantization),
        head=read_head(checkpoint, values, reranks, positions) if family.encoder and checkpoint else None,
        first_position=first_position,
        token_types=_size(values, "type_vocab_size") if family.encoder else 0,
    )


def _architecture(stored: Values) -> str:
    return str((stored.get("architectures") or [""])[0])


def _family(stored: Values) -> Family:
    model_type, architecture = stored.get("model_type"), _architecture(stored)
    if model_type not in FAMILIES:
        raise InflightError(
            f"The architecture {model_type!r} is not supported. Choose a model of type {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    if architecture and not architecture.endswith(ENCODERS if family.encoder else DECODERS):
        wanted = "an embedding model or a reranker" if family.encoder else "a causal language model"
        raise InflightError(f"The architecture {architecture} is not supported. Choose {wanted}.")
    return family


def _refuse_unimplemented(family: Family, values: Values) -> None:
    quantization = values.get("quantization_config") or {"quant_method": "fp8"}
    method = quantization.get("format" if quantization.get("quant_method") == "compressed-tensors" else "quant_method")
    required = {**({} if family.encoder else REQUIRED), **family.required}
    transforms = ((quantization.get("transform_config") or {}).get("config_groups") or {}).values()
    checks = [
        ("hidden_act", values["hidden_act"], list(ACTIVATIONS)),
        ("quantization_config", method, FP8_METHODS),
        # Rotations of activations. Those of weights have been applied to the stored ones.
        *(
            ("transform_config's location", each["location"], ("weight_input", "weight_output"))
            for transform in transforms
            for each in transform["apply"]
        ),
        *((key, values.get(key) or None, [None]) for key in REDIRECTIONS),
        *(("layer_types", kind, ("full_attention", "sliding_attention")) for kind in values.get("layer_types") or ()),
        *((key, values[key], [only]) for key, only in required.items() if values.get(key) is not None),
    ]
    for check in checks:
        require(*check)


def _fp8_blocks(quantization: Values) -> frozenset[tuple[int, ...]]:
    """compressed-tensors may give each group of layers its own."""
    blocks = [quantization.get("weight_block_size", (128, 128) if quantization.get("quant_method") == "fp8" else None)]
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        blocks += [weights.get("block_structure"), weights.get("strategy") == "group" and (1, weights["group_size"])]
    sides = frozenset(tuple(map(int, each.split("x") if isinstance(each, str) else each)) for each in blocks if each)
    if any(len(each) != 2 or min(each) < 1 for each in sides):
        raise ValueError("a block of quantization_config must have two sides of 1 or more")
    return sides


def _size(values: Values, key: str, default: int | None = None) -> int:
    size = values[key] if default is None else values.get(key) or default
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{key} is {size!r}")
    return size


def _window(family: Family, values: Values, layer: int) -> int:
    kinds = values.get("layer_types")
    slides = kinds[layer] == "sliding_attention" if kinds else family.slides(values, layer)
    return int(values.get("sliding_window") or 0) if slides else 0
