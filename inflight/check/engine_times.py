"""The engine's speed on random weights, beside transformers', the ceilings, and on an H100 the published figures."""

import random
import re
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from inflight.check import h100
from inflight.check.correctness import checked_step
from inflight.check.subject import Ceilings, Rows, Subject, measure_ceilings
from inflight.engine.cost.fit import calibrate, fit_costs, median_error
from inflight.engine.cost.model import Profile
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.engine.sampling.masks import Masks
from inflight.kernels.backends import free_memory
from inflight.kernels.synthetic import Span, SyntheticBatches
from inflight.models.config import load_config
from inflight.models.decoder import Decoder
from inflight.models.layers.cache import CacheSize
from inflight.models.loading import load_model
from inflight.models.shapes import SHAPES
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.step import Step, StepResult

CPU_WORKLOADS = {(128, 32): 16, (448, 16): 4}  # with their requests
SOLO = 128, 32
WAVES = 4  # of sustained load
# By words in a kernel's name: ours, cuBLAS's and CUTLASS's.
KERNEL_KINDS = {
    "attention": "attention_kernel",
    "norm and rounding": "norm_kernel",
    "activation": "activation_kernel",
    "products": "few_tokens|matmul|grouped|gemm|gemv|nvjet|cutlass|splitK",
    "other": "",
}


class TimedEngine:
    """One engine, given waves of requests that are all sent at once."""

    def __init__(self, model: Decoder, settings: SchedulingSettings) -> None:
        self.model, self.settings, self.runner = model, settings, ModelRunner(model, settings)
        self._random = random.Random(0)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.model.vocab_size), k=count)

    def run(self, prompts: list[list[int]], outputs: int, runner: Any = None) -> tuple[float, float]:
        """The seconds until every request has its first token, and until all have ended."""
        loop, waiting = Loop(self.settings, runner or self.runner), set(map(str, range(len(prompts))))
        start = first = time.perf_counter()
        for index, prompt in enumerate(prompts):
            loop.add(Request(id=str(index), prompt=prompt, max_tokens=outputs, params=SamplingParams(temperature=0)))
        while loop.has_work:
            updates = checked_step(loop)
            if waiting:
                waiting -= {update.id for update in updates}
                first = time.perf_counter()
        return first - start, time.perf_counter() - start

    def least_seconds(self, ceilings: Ceilings, requests: int, inputs: int, outputs: int) -> float:
        """The roofline time of one wave: the slower of its products and its weight reads, plus its cache reads."""
        model = self.model
        config, options = model.config, model.kernels.options
        head = config.width * config.vocab_size
        read, layers = config.used_parameters(requests), config.used_parameters()
        narrow = 0.5 if options.quantization in ("int8", "fp8") else 1
        weights = (read * model.kernels.weight_bytes + head * options.dtype.itemsize) / ceilings.bytes_per_s
        products = 2 * requests * (layers * narrow * (inputs + outputs) + head * outputs) / ceilings.flops
        cache = requests * outputs * (inputs + outputs / 2) * model.cache_layout.block_bytes(model.kernels, 16) / 16
        cache += requests * outputs * 2 * model.cache_layout.state_bytes()
        return max(products, weights * outputs) + cache / ceilings.bytes_per_s


class TimedRunner:
    """A runner that notes, on the device's own clock, when each of its launches begins and ends."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.limits, self.ceiling, self.depth = runner, runner.limits, runner.ceiling, runner.depth
        self._events: list[Any] = []

    def _timed(self, step: Step, work: Callable[[], object]) -> None:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        events[0].record()
        work()
        events[1].record()
        self._events += events if step.generating == len(step.ids) else []

    def launch(self, step: Step) -> None:
        self._timed(step, lambda: self.runner.launch(step))

    def sample(self, step: Step, masks: Masks) -> None:
        self._timed(step, lambda: self.runner.sample(step, masks))

    def collect(self, step: Step) -> StepResult:
        return self.runner.collect(step)

    def idle_share(self) -> float:
        """The share of time that the GPU idled, among the steps with no context."""
        torch.cuda.synchronize()
        spans = [first.elapsed_time(second) for first, second in pairwise(self._events)]
        return float(sum(spans[1::2]) / sum(spans))


def _beside(subject: Subject, figures: h100.Figures) -> dict[str, Any]:
    comparable = subject.gpu and subject.settings.model == "llama-3.1-8b" and "H100" in torch.cuda.get_device_name()
    return figures.columns() if comparable else {}


def latency(subject: Subject, profile: Path) -> Rows:
    ceilings, (inputs, outputs) = measure_ceilings(subject), SOLO
    start = time.perf_counter()
    engine = TimedEngine(load_model(subject.settings), SchedulingSettings())
    engine.run([engine.tokens(inputs)], 1)
    yield {"figure": "seconds from loading to a first token", "ours": time.perf_counter() - start}
    first, last = engine.run([engine.tokens(inputs)], outputs + 1)
    floor = engine.least_seconds(ceilings, 1, 0, 1)
    known = _beside(subject, h100.MS_A_TOKEN[subject.settings.quantization == "fp8"])
    yield {"figure": "ms a token, one request", "ours": 1e3 * (last - first) / outputs, "floor": 1e3 * floor, **known}
    if subject.gpu:
        timed = TimedRunner(engine.runner)
        engine.run([engine.tokens(128) for _ in range(256)], 64, timed)
        yield {"figure": "% idle between steps, batch 256", "ours": 100 * timed.idle_share()}
    samples = calibrate(engine.runner, engine.model.vocab_size)
    costs = fit_costs(samples)
    Profile(name=profile.stem, source="fitted", costs=costs, limits=engine.runner.limits).save(profile)
    yield {"figure": f"% median error of the profile {profile}", "ours": 100 * median_error(costs, samples)}


def sharing(subject: Subject) -> Rows:
    """64 requests with a long prefix in common, with and without reading it once for all."""
    if not subject.triton:
        return
    from inflight.kernels.gpu.backend import TritonKernels
    from inflight.kernels.gpu.device import find_gpu

    model = load_model(subject.settings)
    rates = []
    for once in False, True:
        kernels = TritonKernels(model.kernels.options, replace(find_gpu(subject.device), shares_prefixes=once))
        settings = SchedulingSettings(max_num_tokens=256, max_batch_size=64, kv_cache_tokens=1 << 15)
        engine = TimedEngine(replace(model, kernels=kernels), settings)
        prefix = engine.tokens(min(4096, engine.runner.limits.max_seq_len // 2))
        first, last = engine.run([prefix + engine.tokens(4) for _ in range(64)], 129)
        rates.append(64 * 128 / (last - first))
        gain = {"gain": rates[-1] / rates[0], **_beside(subject, h100.SHARING_GAIN)} if once else {}
        yield {"prefix": len(prefix), "read once": once, "output tokens/s": rates[-1], **gain}


def steps(subject: Subject) -> Rows:
    """The ms of a forward pass, and by torch's profiler those of each kind of kernel."""
    for variant, changes in subject.precisions().items() if subject.triton else ():
        model = load_model(replace(subject.settings, **changes))
        for (count, length, new), released in h100.STEPS.items():
            batches = SyntheticBatches([Span(length - new, new)] * count, 16, subject.device)
            needed = batches.blocks * model.cache_layout.block_bytes(model.kernels, 16)
            if length <= model.max_positions and needed < 0.9 * free_memory(subject.device):
                before = released[model.kernels.options.quantization == "fp8"]
                row = {"variant": variant, "step": f"{'contexts ' * (new > 1)}{count} x {length}"}
                yield row | _step_times(subject, model, batches, count) | {"8B on an H100, 0.1.0": before or ""}
        del model


def _step_times(subject: Subject, model: Decoder, batches: SyntheticBatches, count: int) -> dict[str, float]:
    cache = model.cache_layout.allocate(model.kernels, CacheSize(16, batches.blocks, count))
    for stored in (each for pool in cache[: len(model.cache_layout.shapes)] for each in pool.keys + pool.values):
        stored.copy_(torch.randn_like(stored, dtype=torch.float16))  # zeros would let the GPU run faster
    batch = batches.step(groups=len(cache))
    batch = replace(batch, output_rows=batch.query_starts[1:] - 1)

    def forward() -> None:
        model.logits(model.forward(batch, cache))

    times = {"whole": 1e3 * subject.seconds(forward, model.kernels)} | dict.fromkeys(KERNEL_KINDS, 0.0)
    with torch.profiler.profile() as profiler:
        forward()
        torch.cuda.synchronize()
    for event in profiler.events():
        if event.device_type == torch.profiler.DeviceType.CUDA:
            kind = next(kind for kind, words in KERNEL_KINDS.items() if re.search(words, event.name))
            times[kind] += event.time_range.elapsed_us() / 1e3
    return times


def throughput(subject: Subject, variant: str, waves: int = 1) -> Rows:
    """A wave is as many requests as the cache holds. Several waves, of the first workload, are queued at once."""
    if variant not in subject.precisions():
        return
    ceilings, model = measure_ceilings(subject), replace(subject.settings, **subject.precisions()[variant])
    engine = TimedEngine(load_model(model), SchedulingSettings(max_batch_size=2048 if subject.gpu else None))
    limits, quantized = engine.runner.limits, engine.model.kernels.options.quantization == "fp8"
    for inputs, outputs in list(h100.THROUGHPUT if subject.gpu else CPU_WORKLOADS)[: 1 if waves > 1 else None]:
        if inputs + outputs > limits.max_seq_len:
            continue
        fitting = min(limits.max_batch_size, limits.blocks // -(-(inputs + outputs) // limits.block_size))
        requests = fitting if subject.gpu else CPU_WORKLOADS[inputs, outputs]
        free = engine.runner.device.free_memory()
        seconds = engine.run([engine.tokens(inputs) for _ in range(waves * requests)], outputs)[1] / waves
        taken = free - engine.runner.device.free_memory()
        yield {
            "input / output": f"{inputs} / {outputs}",
            "requests": waves * requests,
            "output tokens/s": requests * outputs / seconds,
            "ceiling": requests * outputs / engine.least_seconds(ceilings, requests, inputs, outputs),
            **(_beside(subject, h100.THROUGHPUT[inputs, outputs][quantized]) if subject.gpu else {}),
            **({"MiB free before": free >> 20, "MiB taken": taken >> 20} if subject.gpu and waves > 1 else {}),
        }


def baseline(subject: Subject) -> Rows:
    """transformers' `generate`, on the same shape."""
    import transformers

    checkpoint = load_config(subject.settings).checkpoint
    values = checkpoint.read_json("config.json") if checkpoint else SHAPES[subject.settings.model]
    dtype = subject.kernels().options.dtype if subject.gpu else torch.float32
    with subject.device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**values), dtype=dtype)
    wave = (256, 128, 128) if subject.gpu else (16, 128, 32)
    for index, (requests, inputs, outputs) in enumerate([(1, 8, 2), (1, *SOLO), wave]):
        prompts = torch.randint(model.config.get_text_config().vocab_size, (requests, inputs), device=subject.device)
        start = time.perf_counter()
        lengths = {"min_new_tokens": outputs, "max_new_tokens": outputs}
        model.eval().generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=False, pad_token_id=0, **lengths
        ).cpu()
        rate = requests * outputs / (time.perf_counter() - start)
        if index:  # the first warms up
            yield {"input / output": f"{inputs} / {outputs}", "requests": requests, "output tokens/s": rate}
