"""Rotary position embeddings: how fast each pair of a head's elements turns, under each published scaling."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from inflight.errors import InflightError
from inflight.models.checkpoints.values import Unimplemented, Values

ORIGINAL = "original_max_position_embeddings"
MAX_SEQ_LEN = "--max-seq-len"  # the setting, among the values of config.json


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians a position, for each pair
    positions: int  # how far it reaches
    amplitude: float = 1.0  # scales the cosines and sines
    sharpening: float = 1.0  # in latent attention, scales queries and keys alike
    # In Ministral 3, queries are multiplied by 1 + beta * log(1 + position // period).
    query_growth: tuple[float, int] | None = None


def read_rotary(
    values: Values, head_dim: int, sliding: bool, aliases: Mapping[str, str], partial: bool = False
) -> Rotary:
    """A layer's rotary embedding, from either the old or the new spelling in config.json.

    Only if the family allows a `partial` one may it leave a part of each head alone.
    """
    local = sliding and "rope_local_base_freq" in values

    def of_layer(given: Values) -> Values:
        if "full_attention" in given:
            return given["sliding_attention" if sliding else "full_attention"] or {}
        return {} if local else given

    old, new = (of_layer(values.get(key) or {}) for key in ("rope_scaling", "rope_parameters"))
    window = values["max_position_embeddings"]
    rope = {"rope_theta": values["rope_local_base_freq" if local else "rope_theta"], ORIGINAL: window, **(old or new)}
    refuse_hidden_theta(old, new, rope["rope_theta"])
    rope[ORIGINAL] = values.get(ORIGINAL) or rope[ORIGINAL]
    kind = rope.get("rope_type") or rope.get("type", "default")
    kind = aliases.get(kind, kind)
    if kind not in SCALINGS:
        raise Unimplemented(
            f"rope_type {kind!r} is not implemented. Choose a model with one of: {', '.join(SCALINGS)}."
        )
    share = rope.get("partial_rotary_factor") or values.get("partial_rotary_factor")
    share = share or (values.get("rotary_dim") or head_dim) / head_dim
    if share != 1 and not partial and kind != "proportional":
        raise InflightError("A partial_rotary_factor other than 1 is not implemented for this model_type.")
    turning = int(share * head_dim)
    if not 0 < turning <= head_dim or turning % 2:
        raise ValueError(f"{turning} of a head's {head_dim} elements cannot turn in pairs")
    # A proportional embedding spans the whole head, and its slowest pairs stand still.
    dim = head_dim if kind == "proportional" else turning
    plain = [rope["rope_theta"] ** (-2 * pair / dim) * (2 * pair < turning) for pair in range(dim // 2)]
    rotary = SCALINGS[kind](plain, rope | {MAX_SEQ_LEN: values.get(MAX_SEQ_LEN)}, window)
    beta, weight = rope.get("llama_4_scaling_beta"), kind != "default" and rope.get("mscale_all_dim")
    return replace(
        rotary,
        sharpening=_sharpening(rope["factor"], weight) if weight else 1.0,
        query_growth=(float(beta), int(rope[ORIGINAL])) if beta else None,
    )


def _sharpening(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def refuse_hidden_theta(old: Values, new: Values, theta: float | None) -> None:
    """As when rope_scaling is added by hand to a newer file. transformers would silently lose the model's base."""
    if old and "rope_theta" in new and new["rope_theta"] != old.get("rope_theta", theta):
        raise InflightError("rope_scaling in config.json hides the rope_theta of rope_parameters: move its keys there.")


def _stretched(frequency: float, factor: float, share: float) -> float:
    """Between the frequency itself, at share 0, and `factor` times slower, at share 1."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share + share / factor)


def _linear(plain: list[float], rope: Values, window: int) -> Rotary:
    return Rotary(tuple(frequency / rope["factor"] for frequency in plain), window)


def _llama3(plain: list[float], rope: Values, window: int) -> Rotary:
    """Pairs that turn often within the original window stay; those that turn seldom are stretched."""
    seldom, often = rope["low_freq_factor"], rope["high_freq_factor"]
    shares = [(often - frequency * rope[ORIGINAL] / math.tau) / (often - seldom) for frequency in plain]
    return Rotary(tuple(map(_stretched, plain, [rope["factor"]] * len(plain), shares)), window)


def _yarn(plain: list[float], rope: Values, window: int) -> Rotary:
    """Like Llama 3's, but blended by the pair's index, and with sharper attention."""
    factor = rope.get("factor") or window / rope[ORIGINAL]

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(rope[ORIGINAL] / (times * math.tau), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    frequencies = [_stretched(each, factor, (pair - first) / (last - first or 1e-3)) for pair, each in enumerate(plain)]
    weights = rope.get("mscale"), rope.get("mscale_all_dim")
    above, below = (_sharpening(factor, weight or 0) for weight in (weights if all(weights) else (1, 0)))
    amplitude = above / below
    return Rotary(
        tuple(frequencies), max(window, int(factor * rope[ORIGINAL])), rope.get("attention_factor") or amplitude
    )


def _longrope(plain: list[float], rope: Values, window: int) -> Rotary:
    """Past the original window the frequencies change, which would void every cached key. So they are chosen once."""
    long = (rope[MAX_SEQ_LEN] or 0) > rope[ORIGINAL]
    factor = max(rope.get("factor") or window / rope[ORIGINAL], 1)
    amplitude = rope.get("attention_factor") or math.sqrt(1 + math.log(factor, rope[ORIGINAL]))
    pairs = zip(plain, rope["long_factor" if long else "short_factor"], strict=True)
    return Rotary(tuple(each / slower for each, slower in pairs), window if long else rope[ORIGINAL], amplitude)


SCALINGS: dict[str, Callable[[list[float], Values, int], Rotary]] = {
    "default": lambda plain, rope, window: Rotary(tuple(plain), window),
    "linear": _linear,
    "proportional": lambda plain, rope, window: _linear(plain, {"factor": 1, **rope}, window),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
