"""What each part of a check runs."""

import gc
import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from inflight.check import correctness, engine_times, h100, host, kernel_times, options
from inflight.check.subject import Rows, Subject
from inflight.errors import InflightError
from inflight.models.config import load_config
from inflight.models.settings import ModelSettings

CPU_SHAPE = {  # that of SmolLM2-135M
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def run_part(name: str, settings: ModelSettings, profile: Path, scratch: Path) -> Rows:
    if name.startswith("sm_"):
        os.environ.pop("TRITON_INTERPRET", None)
        from inflight.check.compiling import compile_kernels

        return compile_kernels(int(name.removeprefix("sm_")))
    gc.collect()
    torch.cuda.empty_cache()  # frees what the previous part held
    parts: dict[str, Callable[[Subject], Rows]] = {
        "device": describe,
        "twins": correctness.against_reference,
        "model": correctness.against_transformers,
        "families": correctness.families,
        "sampling": options.sampling,
        "targets": lambda _: h100.targets(),
        "attention": kernel_times.attention,
        "products": kernel_times.products_and_sampling,
        "latency": partial(engine_times.latency, profile=profile),
        "throughput": partial(engine_times.throughput, variant="as set"),
        "fp8": partial(engine_times.throughput, variant="fp8"),
        "sustained": partial(engine_times.throughput, variant="as set", waves=engine_times.WAVES),
        "steps": engine_times.steps,
        "sharing": engine_times.sharing,
        "tiles": _tiles,
        "host": host.host_time,
        "transformers": engine_times.baseline,
    }
    return parts[name](_subject(settings, scratch))


def _tiles(subject: Subject) -> Rows:
    if subject.triton:
        from inflight.check.tuning import tiles  # imports Triton

        yield from tiles(subject)


def _subject(settings: ModelSettings, scratch: Path) -> Subject:
    model, device = settings.model, Subject(settings).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if model == "auto" and device.type == "cuda":
        model = "llama-3.1-8b" if torch.cuda.get_device_properties(device).total_memory > 30 << 30 else "llama-3.2-1b"
    elif model == "auto":
        folder = scratch / "smollm2-135m"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CPU_SHAPE))
        model = str(folder)
    return Subject(replace(settings, model=model, random_weights=True))


def describe(subject: Subject) -> Rows:
    if (config := load_config(subject.settings)).head:
        raise InflightError(f"{subject.settings.model} is an encoder: name a model that generates, or none.")
    if config.fallback:
        raise InflightError(f"{subject.settings.model} runs through transformers: name a native family's, or none.")
    kernels = subject.kernels()
    yield {
        "device": torch.cuda.get_device_name() if subject.gpu else f"CPU, {torch.get_num_threads()} threads",
        "kernels": type(kernels).__name__,
        "dtype": str(kernels.options.dtype).removeprefix("torch."),
        "shape": Path(subject.settings.model).name,
        **{package: version(package) for package in ("torch", "triton" if subject.gpu else "numba", "transformers")},
    }
