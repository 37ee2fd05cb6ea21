"""The GPU runner's own logic, with only the CUDA calls stood in for."""

import random
import sys
import tracemalloc
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from inflight.check.compiling import BASE, DEEPSEEK, META, VARIANTS, meta_model, synthetic_step
from inflight.check.correctness import checked_step
from inflight.check.host import generating_loop
from inflight.check.subject import FP8
from inflight.engine.forward import graphs
from inflight.engine.forward.device import Cuda
from inflight.engine.loop import Grammars, Loop
from inflight.engine.runners import model as model_runner
from inflight.engine.runners.model import ModelRunner
from inflight.engine.runners.selftest import verify_kernels
from inflight.engine.runners.settings import RunnerSettings
from inflight.errors import InflightError
from inflight.kernels.gpu import plan
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.gpu.device import Interpreter, TileShape
from inflight.kernels.interface import KernelOptions
from inflight.kernels.quantized import Coding
from inflight.kernels.reference import ReferenceKernels
from inflight.kernels.reference_checks import MIXED
from inflight.kernels.synthetic import Span, random_codes
from inflight.models.checkpoints.files import open_checkpoint
from inflight.models.checkpoints.weights import RandomWeights
from inflight.models.config import read_config
from inflight.models.loading import build_decoder, load_model
from inflight.models.settings import ModelSettings
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from inflight.scheduler.speculation import DraftPlanner
from tests.engine.drafters.support import draft_at_random
from tests.engine.stand_ins import Border, Freezing, Lagging, RecordedGpu, Remote, RemoteGpu

PARAMS = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.8, top_k=30, top_p=0.9, logprobs=2),
    SamplingParams(temperature=0, frequency_penalty=-1.0, repetition_penalty=1.2, prompt_logprobs=1),
    SamplingParams(temperature=1.2, min_tokens=2, logit_bias={7: 4.0}),
]


def model_of(folder, backend="reference"):
    return load_model(ModelSettings(model=folder, backend=backend, device="cpu", dtype="float32"))


def requests(count, longest, outputs, prefix=0, params=PARAMS):
    rng = random.Random(count)
    shared = rng.choices(range(300), k=prefix)
    return [
        Request(
            id=str(index),
            prompt=shared + rng.choices(range(3, 12), k=rng.randint(1, longest)),
            max_tokens=rng.randint(*outputs),
            stop_token_ids=frozenset(range(0, 300, 14)),
            params=params[index % len(params)],
            seed=index,
            reads_cache=params[index % len(params)].prompt_logprobs is None,
        )
        for index in range(count)
    ]


class EvenTokens(Grammars):
    """A grammar for request 5."""

    def masks(self, step, drafts):
        return {entry: [np.full(10, 0x55555555, np.int32)] for entry in step.sampled if step.ids[entry] == "5"}

    def advance(self, updates):
        pass


def serve(runner, settings, waiting, each_step=2):
    """Each request's tokens, logprobs and finish. Request 4 is aborted after two tokens, when a step is in flight."""
    loop, waiting = Loop(settings, runner, EvenTokens()), list(waiting)
    tokens, logprobs, reasons = ({each.id: [] for each in waiting} for _ in range(3))
    while waiting or loop.has_work:
        for request in waiting[:each_step]:
            loop.add(request)
        del waiting[:each_step]
        for update in checked_step(loop):
            tokens[update.id] += update.tokens
            logprobs[update.id] += [each.value for each in (*update.prompt_logprobs, *update.logprobs)]
            reasons[update.id] = update.finish_reason
        if len(tokens.get("4", ())) >= 2 and loop.end("4"):
            tokens["4"], reasons["4"] = tokens["4"][:2], "abort"
    return tokens, [value for each in logprobs.values() for value in each], reasons, loop.stats()


def assert_like_the_reference(runner, settings, folder, load, **options):
    plain = SchedulingSettings(kv_cache_tokens=4096, prefix_cache=False)
    tokens, logprobs, reasons, _ = serve(ModelRunner(model_of(folder), plain), plain, load)
    served = serve(runner, settings, load, **options)
    assert (served[0], served[2]) == (tokens, reasons)
    assert served[1] == pytest.approx(logprobs, abs=1e-3)
    assert set(reasons.values()) == {"stop", "length", "abort"}
    assert runner.depth == 2 and runner.device.replays > served[3].steps // 2
    return served[3]


@pytest.mark.parametrize(
    ("changes", "counter"),
    [
        ({"max_num_tokens": 40, "max_batch_size": 5, "block_size": 4}, "steps"),
        ({"max_num_tokens": 3, "block_size": 1}, "steps"),
        ({"kv_cache_tokens": 96, "block_size": 4, "policy": "max-utilization", "prefix_cache": False}, "pauses"),
        ({"speculate": "ngram", "max_num_tokens": 64}, "accepted_draft_tokens"),
    ],
    ids=["buckets", "tiny budget", "pauses", "drafts"],
)
def test_buckets_padding_and_overlap_change_no_token(tiny_model, monkeypatch, changes, counter):
    draft_at_random(monkeypatch)
    monkeypatch.setattr(graphs, "BUCKETS", (1, 2, 4, 8, 16, 32))
    monkeypatch.setattr(ReferenceKernels, "capturable", True)
    settings = SchedulingSettings(**{"kv_cache_tokens": 1024, "max_num_tokens": 64} | changes)
    runner = ModelRunner(model_of(tiny_model), settings, Lagging())
    stats = assert_like_the_reference(runner, settings, tiny_model, requests(24, 30, (1, 24), prefix=9))
    assert getattr(stats, counter) > 0


def frozen_runner(folder, settings):
    gpu = RecordedGpu(90, 4, 1 << 16, tiles=(TileShape(128, 128, 8, 5), TileShape(16, 128, 4, 5)))
    model = model_of(folder, "triton")
    return ModelRunner(replace(model, kernels=TritonKernels(model.kernels.options, gpu)), settings, Freezing(gpu))


def test_drafts_are_verified_by_triton_kernels_in_frozen_graphs(tiny_model, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (32,))
    monkeypatch.setattr(DraftPlanner, "choose", lambda *_: {0: 12})
    settings = SchedulingSettings(max_num_tokens=32, max_batch_size=1, kv_cache_tokens=256, speculate="ngram")
    plain = replace(settings, speculate=None)
    repeating = SamplingParams(temperature=0, logit_bias={7: 100.0}, logprobs=0)
    load = [Request(id="0", prompt=[7, 7, 7, 9, 5, 7, 7], max_tokens=30, params=repeating)]
    ours = serve(frozen_runner(tiny_model, settings), settings, load)
    theirs = serve(ModelRunner(model_of(tiny_model), plain), plain, load)
    assert ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], abs=1e-3)
    assert 16 < ours[3].accepted_draft_tokens < ours[3].draft_tokens


def test_triton_kernels_in_frozen_graphs_give_the_references_tokens(tiny_model, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (2, 8, 32))
    monkeypatch.setattr(plan, "SHARING_TOKENS", 8)
    settings = SchedulingSettings(max_num_tokens=280, max_batch_size=5, kv_cache_tokens=2048)
    load = requests(7, 12, (3, 6), prefix=258, params=[PARAMS[0], PARAMS[1], PARAMS[3]])
    load[4] = replace(load[4], max_tokens=9, stop_token_ids=frozenset())  # so that it lives to be aborted
    stats = assert_like_the_reference(frozen_runner(tiny_model, settings), settings, tiny_model, load, each_step=4)
    assert stats.context_tokens < 2 * 258


def remote_runner(monkeypatch, folder, speculate=None, **options):
    monkeypatch.setattr(graphs, "BUCKETS", (1, 16, 48))
    kernels = TritonKernels(KernelOptions(device=META, dtype=torch.bfloat16, **options), RemoteGpu(90, 132))
    model = meta_model(
        read_config(open_checkpoint(folder).read_json("config.json") | {"intermediate_size": 128}), kernels
    )
    settings = SchedulingSettings(max_num_tokens=400, max_batch_size=33, kv_cache_tokens=1 << 14, speculate=speculate)
    return ModelRunner(model, settings, Remote()), settings


@pytest.mark.parametrize("options", [{}, FP8], ids=str)
def test_no_step_waits_for_the_device_or_mixes_devices(tiny_model, monkeypatch, options):
    runner, settings = remote_runner(monkeypatch, tiny_model, **options)
    runner.device.waits = 0
    with Border(runner.device):
        stats = serve(runner, settings, requests(6, 200, (2, 4)))[3]
    assert runner.device.waits == stats.steps
    with Border(runner.device) as border:
        stats = serve(
            runner,
            settings,
            [replace(each, id=each.id * 2) for each in requests(4, 90, (2, 4), params=PARAMS[:1])]
            + requests(5, 9, (1, 1), params=PARAMS[:1])[4:],
        )[3]
    assert border.copies == stats.steps


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_speculation_keeps_overlap_and_graphs_and_waits_only_to_collect(tiny_model, monkeypatch, drafter):
    draft_at_random(monkeypatch)
    runner, settings = remote_runner(monkeypatch, tiny_model, tiny_model if drafter == "model" else drafter)
    device, calls = runner.device, []
    for name in "launch", "collect":
        method = getattr(runner, name)
        setattr(runner, name, lambda step, name=name, method=method: (calls.append(name[0]), method(step))[1])
    device.waits = device.replays = 0
    with Border(device):
        stats = serve(runner, settings, requests(4, 9, (16, 16)), each_step=4)[3]
    assert stats.draft_tokens and device.waits == stats.steps <= device.replays
    assert "".join(calls) == "l" + "lc" * (stats.steps - 1) + "c"


def specialisations(gpu):
    """The keys by which Triton would look its binaries up."""
    backend, binders, keys = make_backend(GPUTarget("cuda", 90, 32)), {}, set()
    for kernel, arguments, constants in gpu.launches:
        if kernel not in binders:
            compiled = triton.JITFunction(kernel.fn, **kernel.kwargs)
            binders[kernel] = create_function_from_signature(compiled.signature, compiled.params, backend)
        keys.add((kernel.__name__, str(binders[kernel](*arguments, **constants)[1:])))
    return keys


def test_a_varied_load_needs_no_kernel_that_the_start_did_not_compile(tiny_model, monkeypatch):
    monkeypatch.setattr("inflight.engine.sampling.sampler.SLICE_ROWS", 15)
    runner, settings = remote_runner(monkeypatch, tiny_model, "ngram")
    gpu = runner.model.kernels.gpu
    at_start = specialisations(gpu)
    runner._graphs = None  # so that every size of step reaches the kernels
    serve(runner, replace(settings, speculate=None), requests(40, 70, (1, 7), params=PARAMS[:3]), each_step=17)
    serve(runner, settings, requests(5, 600, (5, 6), params=PARAMS[:1]))
    assert specialisations(gpu) == at_start
    assert len(at_start) == 8


@dataclass(frozen=True)
class Listening(Interpreter):
    launches: list = field(default_factory=list)

    def launch(self, kernel, grid, *arguments, **constants):
        self.launches.append((kernel, arguments, constants))


class CodedWeights(RandomWeights):
    """As published: MXFP4 is for the experts alone, and FP8 for every projection."""

    def __init__(self, coding):
        super().__init__(torch.device("cpu"))
        self.coding = coding

    def take(self, name, *shape):
        weight = super().take(name, *shape)
        coded = self.coding and "_proj" in name and len(shape) == 2 and (self.coding.code == "fp8" or "experts" in name)
        return random_codes(self.coding, weight) if coded else weight


STARTS = VARIANTS | {"latent, block fp8": (DEEPSEEK | {"q_lora_rank": 128}, {"stored": Coding("fp8", 128)})}


@pytest.mark.parametrize("variant", STARTS)
def test_the_start_compares_every_kernel_that_serving_launches_with_the_reference(variant, monkeypatch):
    """Nothing is computed here: the kernels are only told apart, as Triton would."""
    changes, options = STARTS[variant]
    small = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 101, "num_hidden_layers": 2}
    small |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 64}
    config, gpu, cpu = read_config(BASE | changes | small), Listening(90, 8), torch.device("cpu")
    kernels = TritonKernels(replace(KernelOptions(device=cpu, dtype=torch.float16), **options), gpu)
    model = build_decoder(replace(config, max_positions=1024), kernels, CodedWeights(kernels.options.stored))
    monkeypatch.setattr(
        ReferenceKernels,
        "attend",
        lambda self, qkv, _, plan: qkv[:, : plan.cache.shape.heads * plan.cache.shape.value_dim],
    )
    model.kernel_errors(16)
    compared = specialisations(gpu)
    gpu.launches.clear()
    for spans in [Span(5, 1)], [Span(5, 1), Span(0, 20)], MIXED:
        synthetic_step(model, spans)
    assert not specialisations(gpu) - compared
    assert {"few_tokens_kernel", "coded_kernel"} & dict(specialisations(gpu)).keys() or options.get("batch_invariant")


def cost_of_steps(loop, steps=16):
    """Lines of Python run a step, and the most memory that they took at once, which NumPy's work shows in."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    peaks, before = [], sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        for _ in range(steps):
            tracemalloc.reset_peak()
            held = tracemalloc.get_traced_memory()[0]
            loop.step()
            peaks.append(tracemalloc.get_traced_memory()[1] - held)
    finally:
        sys.settrace(before)
        tracemalloc.stop()
    return lines / steps, np.median(peaks)


def test_the_hosts_work_is_small_for_each_sequence_and_does_not_grow_with_length():
    """Counted, so that a busy machine cannot fail it. `inflight check --only host` gives the milliseconds."""
    short, long, wide = (cost_of_steps(generating_loop(*size)) for size in ((256, 64), (256, 4096), (2048, 64)))
    assert long[0] < 1.05 * short[0] and long[1] < 1.5 * short[1]
    assert short[0] < 40 * 256 and wide[0] < 35 * 2048


def test_a_kernel_that_differs_from_its_reference_stops_a_start_on_a_gpu(tiny_model, monkeypatch):
    model = model_of(tiny_model)
    verify_kernels(model.kernel_errors(16))
    model.kernels.attend = lambda *arguments: ReferenceKernels.attend(model.kernels, *arguments) * 1.01
    device = Lagging()
    device.torch_device = torch.device("cuda")
    with pytest.raises(InflightError, match=r"wrong results on this device: attention\."):
        ModelRunner(model, SchedulingSettings(), device)


def test_the_cache_is_sized_by_what_is_free_after_the_largest_step(tiny_model, monkeypatch):
    device, model, largest = Lagging(), model_of(tiny_model), [0, 0]
    launch = ModelRunner.launch

    def measured(self, step):
        largest[:] = max(largest[0], sum(step.counts)), max(largest[1], len(step.sampled))
        launch(self, step)

    monkeypatch.setattr(model_runner.ModelRunner, "launch", measured)
    device.free_memory = lambda: (1 << 20) - 1024 * largest[0] - 16384 * largest[1]
    limits = ModelRunner(model, SchedulingSettings(max_num_tokens=256, max_batch_size=16), device).limits
    assert limits.blocks == (1 << 19) * 3 // 4 // model.cache_layout.block_bytes(model.kernels, 16)


def test_the_cache_stays_within_the_given_share_of_a_gpus_memory(tiny_model, monkeypatch):
    device, model = Lagging(), model_of(tiny_model)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (3 << 20, 4 << 20))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 1 << 20)
    device.free_memory, device.left_of = lambda: 3 << 20, lambda share: Cuda.left_of(device, share)
    limits = ModelRunner(model, RunnerSettings(gpu_memory_utilization=0.5, max_batch_size=16), device).limits
    assert limits.blocks == (1 << 20) * 3 // 4 // model.cache_layout.block_bytes(model.kernels, 16)


def test_running_out_of_memory_at_the_start_says_what_to_lower(tiny_model):
    model = model_of(tiny_model)

    def allocate(*arguments):
        raise torch.OutOfMemoryError

    model.kernels.allocate = allocate
    with pytest.raises(InflightError, match="lower --max-num-tokens"):
        ModelRunner(model, SchedulingSettings(), Lagging())
