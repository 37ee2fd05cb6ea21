"""Adapters against peft: mixed in one step, on each backend, in graphs, over ranks, and for each kind of layer."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from inflight import LLM, SamplingParams
from inflight.engine.forward import graphs
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.engine.runners.settings import RunnerSettings
from inflight.kernels.backends import choose_kernels
from inflight.kernels.batch import SeatAdapters
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.interface import KernelOptions
from inflight.kernels.reference_checks import ReferenceChecks
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from inflight.scheduler.request import Request
from tests.adapters.support import ATTENTION, MLP, logprobs_of, save_adapter
from tests.engine.stand_ins import Border, Freezing, RecordedGpu, Remote, RemoteGpu
from tests.models.checkpoints.test_formats import FORMATS, save_quantized
from tests.models.test_families import FAMILIES
from tests.scheduler.harness import drain, steps_in, tokens_of
from tests.support import make_batch, make_cache, save_tiny_model

PROMPT = random.Random(0).choices(range(3, 300), k=40)
SCORED = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
SMALL = {"max_num_tokens": 8, "kv_cache_tokens": 256, "max_batch_size": 4, "max_loras": 2}


def values(output):
    return [each.value for each in output.logprobs]


def distance(oracle, prompt, tokens, logprobs):
    expected = logprobs_of(oracle, [*prompt, *tokens])[len(prompt) - 1 :]
    return max(abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"backend": "reference"}, 2e-4),
        ({"dtype": "float32"}, 2e-4),
        ({"dtype": "float32", "max_loras": 3, "max_num_tokens": 50, "speculate": "ngram"}, 2e-4),
        ({}, 0.1),
        ({"quantization": "int8"}, 0.4),
    ],
    ids=str,
)
def test_eight_adapters_and_the_base_together_give_peft_s_logprobs(tiny_model, eight, tmp_path, settings, tolerance):
    """The prompts begin alike, so a block that two adapters shared would show."""
    names = [*eight.oracles] * 2
    prompts = [PROMPT[: 20 + number] for number in range(len(names))]
    with LLM(tiny_model, lora=eight.paths, step_log=tmp_path / "log", **settings) as llm:
        mixed = llm.generate(prompts, SCORED, names)
        llm.loop.reset_prefix_cache()
        alone = [llm.generate([prompt], SCORED, name)[0] for prompt, name in zip(prompts, names, strict=True)]
    answers = [(prompt, each.token_ids, values(each)) for prompt, each in zip(prompts, mixed, strict=True)]
    errors = [distance(eight.oracles[name], *answer) for name, answer in zip(names, answers, strict=True)]
    assert max(errors) < tolerance
    assert 10 * sum(errors) < sum(distance(eight.oracles[None], *answer) for answer in answers)
    assert [each.cached_tokens for each in alone] == [0] * 9 + [16] * 9
    if "backend" not in settings:
        assert list(map(values, mixed)) == list(map(values, alone))
    together = ({names[int(id)] for id in step["generation"] if int(id) < 18} for step in steps_in(tmp_path / "log"))
    assert max(map(len, together)) == 1 + settings.get("max_loras", 8)
    assert any("adapter" in each.timings.waited_for for each in mixed) == ("max_loras" in settings)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_over_a_checkpoint_of_4_bits_whose_inputs_are_reordered(tmp_path, backend):
    pack, config = FORMATS["gptq desc_act"]
    save_quantized(tmp_path / "gptq", pack, config)
    save_quantized(tmp_path / "widened", lambda weight: ({"weight": (wide := pack(weight)[1])}, wide), None)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "widened")
    oracle = save_adapter(base, tmp_path / "adapter", target_modules="all-linear")
    settings = {"backend": backend, "device": "cpu", "dtype": "float16", "lora": {"a": tmp_path / "adapter"}}
    with LLM(str(tmp_path / "gptq"), **settings) as llm:
        (output,) = llm.generate([PROMPT[:9]], replace(SCORED, max_tokens=1, prompt_logprobs=0), "a")
    ours = [each.value for each in output.prompt_logprobs[-8:]]
    assert ours == pytest.approx(logprobs_of(oracle, PROMPT[:9]), abs=0.03)
    assert ours != pytest.approx(logprobs_of(base, PROMPT[:9]), abs=0.3)


def test_the_base_gives_the_same_bits_beside_adapters_as_in_an_engine_without_any(tiny_model, eight):
    with LLM(tiny_model) as plain, LLM(tiny_model, lora=eight.paths) as adapted:
        beside = adapted.generate([PROMPT] * 2, SCORED, [None, "all"])[0]
        assert values(plain.generate([PROMPT], SCORED)[0]) == values(beside)


def test_frozen_graphs_follow_adapters_that_are_swapped_while_a_step_is_in_flight(tiny_model, eight, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (8,))
    names, gpu = ["mlp", "usual", "last"], RecordedGpu(90, 4, 1 << 16)
    lora = {name: eight.paths[name] for name in names}
    settings = RunnerSettings(model=tiny_model, lora=lora, backend="triton", device="cpu", dtype="float32", **SMALL)
    model = load_model(settings)
    model = replace(model, kernels=TritonKernels(model.kernels.options, gpu))
    loop = Loop(settings, runner := ModelRunner(model, settings, Freezing(gpu)))
    for name in "last", "", "usual", "mlp":
        loop.add(Request(id=name, prompt=PROMPT[:2], max_tokens=2, params=SCORED, adapter=name))
    updates = drain(loop)
    for name in "", *names:
        logprobs = [each.value for update in updates if update.id == name for each in update.logprobs]
        assert distance(eight.oracles[name or None], PROMPT[:2], tokens_of(updates, name), logprobs) < 2e-4, name
    assert runner.device.replays == loop.stats().steps and loop.stats().waited_ms["adapter"]


def test_a_swap_never_waits_for_the_device(tiny_model, eight, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (8,))
    monkeypatch.setattr("inflight.models.loading.free_memory", lambda device: 1 << 30)
    kernels = TritonKernels(KernelOptions(device=torch.device("meta"), dtype=torch.bfloat16), RemoteGpu(90, 132))
    monkeypatch.setattr("inflight.models.loading.kernels_for", lambda *_: kernels)
    settings = RunnerSettings(model=tiny_model, lora=eight.paths, **SMALL)
    loop = Loop(settings, runner := ModelRunner(settings, settings, Remote()))
    for name in "last", "", "usual", "mlp":
        loop.add(Request(id=name, prompt=PROMPT[:5], max_tokens=2, adapter=name))
    runner.device.waits = 0
    with Border(runner.device):
        reasons = [each.finish_reason for each in drain(loop) if each.finish_reason]
    assert reasons == ["length"] * 4 and runner.device.waits == loop.stats().steps
    assert {"shrink_kernel", "expand_kernel"} < {kernel.__name__ for kernel, _, _ in kernels.gpu.launches}


@pytest.mark.parametrize(
    ("backend", "dtype"), [("cpu", "float32"), ("cpu", "bfloat16"), ("triton", "float32"), ("triton", "float16")]
)
def test_a_kernel_matches_the_reference_at_odd_sizes(backend, dtype):
    checks = ReferenceChecks(choose_kernels(device="cpu", backend=backend, dtype=dtype))
    assert checks.low_rank(203, [(21, 7), (0, 5), (2, 131)], tokens=35) < 1


@pytest.mark.parametrize(
    ("family", "targets", "ranks"),
    [
        ("llama", ATTENTION + MLP, 3),
        ("phi3", "all-linear", 2),
        ("gpt2", "all-linear", 2),
        ("gemma4", "all-linear", 1),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"], 2),
        ("qwen3_5", "all-linear", 2),
        ("qwen2_moe", r".*(q_proj|shared_expert\.\w+_proj|shared_expert_gate)", 2),
    ],
)
def test_joined_reordered_and_split_layers_take_their_adapters(tmp_path, family, targets, ranks):
    """Threads play the ranks."""
    model_type, config = FAMILIES[family]
    base = save_tiny_model(tmp_path, model_type, **config)
    base.config.model_type = "plain"  # or peft would take any MLP's name for the routed experts' too
    oracle = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    settings = ModelSettings(model=str(tmp_path), lora=[f"a={tmp_path / 'adapter'}"], backend="reference")

    def logits(model):
        if ranks > 1:
            model.ranks.connect(str(tmp_path / "ranks"))
        cache, tables = make_cache(model, [[1], [0]])
        batch = make_batch([(1, 0, PROMPT[:9]), (0, 0, PROMPT[:9])], tables, 16)
        adapters = SeatAdapters(model.adapter_weights, torch.tensor([-1, 0], dtype=torch.int32))
        return model.logits(model.forward(replace(batch, adapters=adapters), cache))

    expected = torch.cat([each(torch.tensor([PROMPT[:9]])).logits[0].detach() for each in (oracle, base)])
    with ThreadPoolExecutor(ranks) as threads:
        for each in threads.map(logits, [load_model(settings, None, rank, ranks) for rank in range(ranks)]):
            torch.testing.assert_close(each, expected, atol=3e-4, rtol=1e-4)
