"""LoRA adapters as peft saves them: what their files say, and what of that we refuse."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inflight.errors import InflightError
from inflight.kernels.interface import MAX_RANK
from inflight.models.checkpoints.files import WEIGHTS, WEIGHTS_INDEX, Checkpoint, open_checkpoint
from inflight.models.checkpoints.values import Values

CONFIG = "adapter_config.json"
# What each may be, if it is not empty. PiSSA and its like change the base's weights when they begin.
CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
# These are followed, or matter only in training. Any other, such as use_dora or modules_to_save, must be empty.
KNOWN = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "runtime_config", "megatron_core"),
    *("qalora_group_size", "ensure_weight_tying", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
MERGE = "merge it into the weights with peft's merge_and_unload, and serve those."


@dataclass(frozen=True, eq=False)
class Adapter:
    """Its methods take a module's full name, as in "model.layers.0.self_attn.q_proj", and match it as peft does."""

    name: str  # by which requests choose it
    checkpoint: Checkpoint
    values: Values

    def __str__(self) -> str:
        return f"The adapter {self.checkpoint.name}"

    @property
    def base(self) -> str:
        return str(self.values.get("base_model_name_or_path") or "")

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, "r"))

    def scale(self, module: str) -> float:
        power = 0.5 if self.values.get("use_rslora") else 1
        return float(self._by_pattern("alpha_pattern", module, "lora_alpha") / self.rank(module) ** power)

    def targets(self, module: str) -> bool:
        targets, layers = self.values["target_modules"], self.values.get("layers_to_transform")
        if _matches(self.values.get("exclude_modules") or [], module) or not _matches(targets, module):
            return False
        if isinstance(targets, str) or module in targets or layers in (None, []):
            return True
        lists = "|".join(_listed(self.values.get("layers_pattern") or "[^.]*"))
        found = re.search(rf"(?:^|\.)(?:{lists})\.(?P<layer>\d+)\.", module)
        return found is not None and int(found["layer"]) in _listed(layers)

    def added_tokens(self) -> dict[str, int]:
        """Of the tokenizer that was saved beside it, if any."""
        if listed := self.checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder"):
            return {each["content"]: int(token) for token, each in listed.items()}
        added = self.checkpoint.read_json("tokenizer.json").get("added_tokens", ())
        return {each["content"]: each["id"] for each in added}

    def _by_pattern(self, patterns: str, module: str, otherwise: str) -> Any:
        given = (self.values.get(patterns) or {}).items()
        return next((value for key, value in given if re.fullmatch(rf"(.*\.)?({key})", module)), self.values[otherwise])


def read_adapter(name: str, checkpoint: Checkpoint) -> Adapter:
    if not (stored := checkpoint.read_json(CONFIG)):
        raise InflightError(f"{checkpoint.name} has no {CONFIG}: give an adapter that peft saved.")
    adapter = Adapter(name, checkpoint, {"r": 8, "lora_alpha": 8, "target_modules": None} | stored)
    for key in (*CHOICES, *stored):
        if (value := stored.get(key)) and key not in KNOWN and value not in CHOICES.get(key, ()):
            raise InflightError(f"{adapter} has {key} {value!r:.60}, which is not implemented: {MERGE}")
    for key, check in _CHECKS.items():
        try:
            sound = check(adapter.values.get(key))
        except (TypeError, AttributeError, re.error):
            sound = False
        if not sound:
            bound = f" (a rank is from 1 to {MAX_RANK})" if key in ("r", "rank_pattern") else ""
            raise InflightError(f"{adapter} cannot have {key} {stored.get(key)!r:.60}{bound}: mend its {CONFIG}.")
    return adapter


def open_base(adapter: Adapter) -> Checkpoint:
    """As in transformers, a whole model in the adapter's own folder goes before the one that it names."""
    own, advice = adapter.checkpoint, f"Give the base as the model, with --lora NAME={adapter.checkpoint.name}."
    if not own.on_hub and any((own.folder / name).exists() for name in (WEIGHTS, WEIGHTS_INDEX)):
        return own
    if not adapter.base:
        raise InflightError(f"{adapter} names no base model. {advice}")
    try:
        base = open_checkpoint(adapter.base, None if Path(adapter.base).is_dir() else adapter.values.get("revision"))
    except InflightError as error:
        raise InflightError(f"{adapter} needs its base. {error} Or: {advice}") from error
    if (base.folder / CONFIG).exists():
        raise InflightError(f"{adapter} has another adapter for its base: merge that one into its weights.")
    return base


def _matches(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return names == "all-linear" or bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_rank(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MAX_RANK


def _is_pattern(value: Any) -> bool:
    return isinstance(value, str) and bool(re.compile(f"({value})"))


def _are_names(value: Any) -> bool:
    return bool(re.compile(value)) if isinstance(value, str) else all(isinstance(each, str) for each in value)


_CHECKS = {
    "r": _is_rank,
    "lora_alpha": math.isfinite,
    "rank_pattern": lambda it: all(_is_pattern(key) and _is_rank(rank) for key, rank in (it or {}).items()),
    "alpha_pattern": lambda it: all(_is_pattern(key) and math.isfinite(alpha) for key, alpha in (it or {}).items()),
    "target_modules": _are_names,
    "exclude_modules": lambda it: _are_names(it or []),
    "layers_pattern": lambda it: all(map(_is_pattern, _listed(it or []))),
    "layers_to_transform": lambda it: all(type(each) is int for each in _listed(it or [])),
}
