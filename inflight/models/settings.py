"""Which model to load, where, and at what precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from inflight.errors import InflightError
from inflight.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face name or a folder, of a model or an adapter."
    )
    revision: str | None = setting(None, "The branch, tag or commit of a Hugging Face model.")
    lora: tuple[str, ...] = setting((), "NAME=PATH: an adapter that requests choose by its name; repeatable.")
    model_impl: Literal["auto", "native", "transformers"] = setting(
        "auto", "Whose layers run. auto takes a native family if there is one, and otherwise transformers'."
    )
    device: str | None = setting(
        None, "cpu, cuda or cuda:N. Default: INFLIGHT_DEVICE, or else a GPU if there is one.", env="INFLIGHT_DEVICE"
    )
    backend: Literal["reference", "cpu", "triton", "flash-attn"] | None = setting(
        None, "Whose kernels run. Default: triton on a GPU, cpu otherwise."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "Precision of the arithmetic. The cpu backend runs both 16-bit types in integers; float16 is finer and slower.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting("auto", "Precision of the KV cache. auto follows --dtype.")
    quantization: Literal["int4", "int8", "fp8"] | None = setting(
        None, "Smaller weights, made at load: int4, or int8 on CPUs and fp8 on GPUs."
    )
    gpu_memory_utilization: float = setting(1.0, "The share of a GPU's memory that this engine may take.", minimum=0.01)
    batch_invariant: bool = setting(False, "On a GPU, give the same bits under any load. The cpu backend always does.")
    random_weights: bool = setting(False, "Load no weights, for benchmarks. MODEL may then be a built-in shape.")

    def __post_init__(self) -> None:
        if isinstance(given := vars(self)["lora"], Mapping):
            object.__setattr__(self, "lora", [f"{name}={path}" for name, path in given.items()])
        super().__post_init__()
        names = {self.model}
        for each in self.lora:
            name, _, path = each.partition("=")
            if not name or not path:
                raise InflightError(f"--lora must be NAME=PATH, not {each!r}.")
            if name in names:
                raise InflightError(f"--lora has the name {name!r}, which is taken: give each adapter its own.")
            names.add(name)
        if self.gpu_memory_utilization > 1:
            raise InflightError(f"--gpu-memory-utilization must be at most 1, not {self.gpu_memory_utilization:g}.")

    @property
    def adapter_paths(self) -> dict[str, str]:
        return dict(each.partition("=")[::2] for each in self.lora)
