"""What an encoder makes of its last hidden states, as sentence-transformers' files in the checkpoint describe it."""

from dataclasses import dataclass

from inflight.errors import InflightError
from inflight.models.checkpoints.files import Checkpoint
from inflight.models.checkpoints.values import Values, require

OLD_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
OWN_CONFIG = "config_sentence_transformers.json"


@dataclass(frozen=True, kw_only=True)
class Head:
    pooling: str  # cls, mean, max or lasttoken
    window: int  # the longest input that the model was trained for
    reranks: bool  # its result is one score for a pair of texts, and not an embedding
    normalizes: bool  # an embedding to length 1, or a score to between 0 and 1
    lower_case: bool


def pools(checkpoint: Checkpoint | None) -> bool:
    """Whether it says that it is an embedding model. A decoder's config.json does not."""
    return checkpoint is not None and "Pooling" in _modules(checkpoint)


def _modules(checkpoint: Checkpoint) -> dict[str, str]:
    return {each["type"].rpartition(".")[2]: each["path"] for each in checkpoint.read_json("modules.json", list)}


def read_head(checkpoint: Checkpoint, values: Values, reranks: bool, positions: int) -> Head:
    """Without those files, the defaults are sentence-transformers' own."""
    own, text = checkpoint.read_json(OWN_CONFIG), checkpoint.read_json("sentence_bert_config.json")
    modules = _modules(checkpoint)
    for module in modules:
        require("The module", module, ("Transformer", "Pooling", "Normalize"), "modules.json")
    if modules and not reranks and "Pooling" not in modules:
        raise InflightError("modules.json has no Pooling module. Choose a model that gives one vector for a text.")
    for key in ("default_prompt_name", "truncate_dim"):
        require(key, own.get(key), [None], OWN_CONFIG)
    trained = text.get("max_seq_length") or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    return Head(
        pooling="cls" if reranks else _pooling(checkpoint, modules["Pooling"]) if modules else "mean",
        window=int(min(trained or positions, positions)),
        reranks=reranks,
        normalizes=_has_sigmoid(values, own) if reranks else "Normalize" in modules,
        lower_case=bool(text.get("do_lower_case")),
    )


def _pooling(checkpoint: Checkpoint, folder: str) -> str:
    file = f"{folder}/config.json"
    given = checkpoint.read_json(file)
    flagged = [key.removeprefix("pooling_mode_") for key, on in given.items() if key.startswith("pooling_mode_") and on]
    pooling = given.get("pooling_mode") or [OLD_POOLINGS.get(mode, mode) for mode in flagged]
    pooling = pooling if isinstance(pooling, str) else " and ".join(pooling)
    require("pooling_mode", pooling, list(OLD_POOLINGS.values()), file)
    return pooling


def _has_sigmoid(values: Values, own: Values) -> bool:
    require("num_labels", len(values.get("id2label") or range(values.get("num_labels", 2))), [1])
    named = own.get("activation_fn") or (values.get("sentence_transformers") or {}).get("activation_fn")
    activation: str = (named or values.get("sbert_ce_default_activation_function") or "Sigmoid").rpartition(".")[2]
    require("activation_fn", activation, ("Sigmoid", "Identity"))
    return activation == "Sigmoid"
