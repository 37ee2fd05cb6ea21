"""A checkpoint's `quantization_config`, read into what its tensors do not say themselves. Variants are refused by name.

Which layers are quantized is plain from their tensors, so `ignore` and its like need no reading. What is said of
activations is not followed: they are kept at least as fine as the checkpoint's makers meant.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from inflight.errors import InflightError
from inflight.kernels.quantized import BITS, Code, Coding
from inflight.models.checkpoints.files import MODELOPT_CONFIG, Checkpoint
from inflight.models.checkpoints.values import Values, require

Block = tuple[int, ...]  # the rows and the columns that share a scale
NVFP4, MXFP4 = Coding("fp4", 16), Coding("fp4", 32)
MODELOPT = {
    "FP8": Coding("fp8", 0),
    "FP8_PER_CHANNEL_PER_TOKEN": Coding("fp8", 0),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
CODES: dict[str, Code] = {"int4": "int4", "int8": "int8", "float4": "fp4", "float8": "fp8"}


class Scheme(NamedTuple):
    method: str  # its `quant_method`, or gptq_v2
    coding: Coding
    blocks: frozenset[Block]  # other than whole rows and whole tensors


UNDECLARED = Scheme("fp8", Coding("fp8", 0), frozenset())  # FP8 by tensor or row needs no config


def read_scheme(values: Values, checkpoint: Checkpoint | None) -> Scheme | None:
    config = values.get("quantization_config") or {}
    if checkpoint and config.get("quant_method") in (None, "modelopt"):
        modelopt = checkpoint.read_json(MODELOPT_CONFIG).get("quantization") or config
        if "quant_algo" in modelopt:
            config = {**modelopt, "quant_method": "modelopt"}
    if not config:
        return None
    try:
        require("quantization_config", config.get("quant_method"), list(READERS))
        return READERS[config["quant_method"]](config)
    except InflightError as error:  # no other implementation of the model would help
        raise InflightError(str(error)) from None


def _scheme(method: str, coding: Coding, *blocks: Any) -> Scheme:
    """Without `blocks`, the coding's groups are one row high."""
    blocks = blocks or (coding.group_size and (1, coding.group_size),)
    sides = frozenset(tuple(map(int, each.split("x") if isinstance(each, str) else each)) for each in blocks if each)
    if any(len(each) != 2 or min(each) < 1 for each in sides):
        raise ValueError("a block of quantization_config must have two sides of 1 or more")
    return Scheme(method, coding._replace(group_size=min((columns for _, columns in sides), default=0)), sides)


def _gptq_or_awq(config: Values) -> Scheme:
    method = config["quant_method"]
    layout = str(config.get("checkpoint_format") or config.get("format") or config.get("version") or "").lower()
    layouts, widths = (["gptq", "gptq_v2"], [4, 8]) if method == "gptq" else (["gemm"], [4])
    older = "marlin" * bool(config.get("is_marlin_format")) or "llm-awq" * (config.get("backend") == "llm-awq")
    require(f"{method}'s format", older or layout or layouts[0], layouts)
    for each in config, *(config.get("dynamic") or {}).values():
        require(f"{method}'s bits", each.get("bits", config["bits"]), widths)
    for key, only in ("pack_dtype", "int32"), ("rotation", None), ("adapter", None):
        require(f"{method}'s {key}", config.get(key) or only, [only])
    coding = Coding(CODES[f"int{config['bits']}"], max(config.get("group_size", 128), 0))
    return _scheme("gptq_v2" if layout == "gptq_v2" else method, coding)


def _compressed_tensors(config: Values) -> Scheme:
    """Each group of layers may be stored in a way of its own."""
    require("quantization_config's format", config.get("format"), COMPRESSED_FORMATS)
    require("sparsity_config's format", (config.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    # Rotations of weights have been applied to the stored ones. Those of activations are left to the engine.
    for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        for each in transform["apply"]:
            require("transform_config's location", each["location"], ("weight_input", "weight_output"))
    codes, blocks = [], []
    for group in (config.get("config_groups") or {}).values():
        require("quantization_config's format", group.get("format") or config["format"], COMPRESSED_FORMATS)
        if weights := group.get("weights"):
            kind = weights.get("type", "float" if config["format"] == "float-quantized" else "int")
            require("quantization_config's type", kind := f"{kind}{weights.get('num_bits', 8)}", list(CODES))
            codes.append(CODES[kind])
            size = weights.get("group_size") or 0
            blocks += [weights.get("block_structure"), size > 0 and (1, size)]
    # Where codes are mixed, the bulk of the weights has the narrowest, and a few sensitive layers the others.
    return _scheme("compressed-tensors", Coding(min(codes, key=BITS.__getitem__, default="fp8"), 0), *blocks)


def _fp8(config: Values) -> Scheme:
    if "weight_block_size" in config:
        return _scheme("fp8", Coding("fp8", 0), config["weight_block_size"])
    # AutoFP8 names no block, and scales by tensor. transformers would take blocks of 128.
    return UNDECLARED._replace(blocks=frozenset([(128, 128)]))


def _modelopt(config: Values) -> Scheme:
    require("ModelOpt's quant_algo", config["quant_algo"], list(MODELOPT), f"config.json or {MODELOPT_CONFIG}")
    return _scheme("modelopt", MODELOPT[config["quant_algo"]])


READERS: dict[str, Callable[[Values], Scheme]] = {
    "gptq": _gptq_or_awq,
    "awq": _gptq_or_awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: UNDECLARED,
    "mxfp4": lambda _: _scheme("mxfp4", MXFP4),
}
