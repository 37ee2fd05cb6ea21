"""What config.json alone says about serving a model through transformers. The frontend reads it, without torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from inflight.errors import InflightError
from inflight.models.checkpoints.values import Values

LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")


class FallbackConfig(NamedTuple):
    reason: str  # why no native family runs
    pretrained: Any  # transformers' config


@contextmanager
def refusing(model_type: str) -> Iterator[None]:
    """A model's own code can raise anything, and each error means that it cannot be served this way."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, InflightError) else f"it fails with {type(error).__name__}: {error}"
        raise InflightError(
            f"This {model_type} model cannot run through transformers, since {' '.join(cause.split()):.300}. "
            "Choose another model: docs/models.md says which run."
        ) from error


def read_pretrained(stored: Values, folder: Path | None, encoders: list[str]) -> Any:
    """By the class that transformers itself has for the model_type, whatever code the repository offers."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = stored["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise InflightError(
            f"The architecture {model_type!r} is not supported: transformers {transformers.__version__} lacks it, and "
            "no code from a repository runs. Upgrade transformers, or choose another model."
        )
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or stored.get("is_encoder_decoder"):
        raise InflightError(
            f"The architecture {model_type!r} is not supported. Choose a causal language model, or an embedding "
            f"model of type {', '.join(encoders)}."
        )
    with refusing(model_type):
        auto = transformers.AutoConfig
        config = auto.from_pretrained(folder, trust_remote_code=False) if folder else auto.for_model(**stored)
        if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - set(LAYER_TYPES):
            raise InflightError(f"its {min(others)} layers keep state that the fallback does not hold")
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)  # we read the weights, and transformers' quantizers must not run
    return config


def steady_positions(text: Any) -> int:
    """The model's window, cut short where it would begin to compute in a way that the fallback cannot follow."""
    values = text.to_dict()
    rope = values.get("rope_parameters") or {}
    limits = [getattr(text, "max_position_embeddings", None)]
    for each in rope, *(kind for kind in rope.values() if isinstance(kind, dict)):
        if each.get("rope_type") == "longrope" or each.get("long_mscale"):  # a switch would void every cached key
            limits.append(each["original_max_position_embeddings"])
    if "chunked_attention" in (values.get("layer_types") or ()):
        limits.append(values["attention_chunk_size"])
    if values.get("attn_temperature_tuning"):  # Llama 4 takes this scale from the cache's length, not from positions
        limits.append(values["floor_scale"] - 1)
    if not any(limits):
        raise InflightError("it has no max_position_embeddings: ALiBi and recurrent layers are not implemented")
    return int(min(filter(None, limits)))
