"""How a checkpoint wants its tokens chosen, where a request does not say."""

from typing import Any

from inflight.errors import InflightError, RequestError
from inflight.models.checkpoints.files import Checkpoint
from inflight.params import SamplingParams

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# transformers' other ways to choose tokens, which we do not implement.
OFF_AT_ONE = ("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty")
OFF_WHEN_EMPTY = (
    *("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "token_healing", "watermarking_config"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "force_words_ids", "sequence_bias"),
    *("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty"),
)


def _file(checkpoint: Checkpoint) -> str:
    """Older checkpoints have only the second."""
    return "generation_config.json" if (checkpoint.folder / "generation_config.json").exists() else "config.json"


def read_eos_tokens(checkpoint: Checkpoint) -> list[int]:
    """All that are named anywhere. A multimodal model may name them only for its text half."""
    config = checkpoint.read_json("config.json")
    places = checkpoint.read_json("generation_config.json"), config, config.get("text_config") or {}
    named = [place.get("eos_token_id") for place in places]
    return [token for each in named for token in (each if isinstance(each, list) else [each]) if token is not None]


def read_suppressed_tokens(checkpoint: Checkpoint) -> list[int]:
    file = _file(checkpoint)
    tokens = checkpoint.read_json(file).get("suppress_tokens") or []
    if not isinstance(tokens, list) or not all(isinstance(token, int) for token in tokens):
        raise InflightError(f"Mend the {file} of {checkpoint.name}: suppress_tokens must be a list of token ids.")
    return tokens


def read_sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Fields of `SamplingParams`."""
    file = _file(checkpoint)
    given = {key: value for key, value in checkpoint.read_json(file).items() if value is not None}
    for key, value in given.items():
        if (key, value) == ("min_length", 1):  # it counts the prompt
            continue
        if (key in OFF_AT_ONE and value != 1) or (key in OFF_WHEN_EMPTY and value):
            raise InflightError(
                f"{key} in the {file} of {checkpoint.name} is not implemented: serve a copy that leaves it out."
            )
    defaults = {name: given[name] for name in SAMPLING_DEFAULTS if name in given}
    if given.get("stop_strings"):
        defaults["stop"] = given["stop_strings"]
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:  # which every request would otherwise be blamed for
        raise InflightError(f"Mend the {file} of {checkpoint.name}: {error}") from error
    return defaults
