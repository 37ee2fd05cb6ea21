"""Models that run through transformers' own layers: right, or refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from inflight import LLM, InflightError, SamplingParams
from inflight.engine.forward import graphs
from inflight.engine.runners.model import ModelRunner
from inflight.kernels.reference import ReferenceKernels
from inflight.models.fallback.modes import CaptureSurvey
from inflight.models.loading import load_generator
from inflight.models.settings import ModelSettings
from inflight.scheduler.settings import SchedulingSettings
from tests.engine.runners.test_gpu import assert_like_the_reference, requests
from tests.engine.stand_ins import Lagging
from tests.models.census import PARAMS, PROMPT, PROMPTS, TOLERANCE, largest_error, save_small
from tests.models.test_families import with_config


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neox")
    return folder, save_small(folder, "gpt_neox", num_hidden_layers=2)


def load(folder, **settings):
    return load_generator(ModelSettings(model=str(folder), **settings))


def logprobs(outputs):
    return [[each.value for each in output.logprobs] for output in outputs]


@pytest.mark.parametrize(
    "model_type",
    [
        "cohere2",  # windows, and scaled logits
        "afmoe",  # experts, behind a router of its own whose sigmoid would round by the batch
        "deepseek_v2",  # values narrower than keys
        "granite_swa",  # attention sinks
        "opt",  # learned positions
        "falcon",  # multiplies by `weight.T`
        "gpt2",  # multiplies by `addmm`
    ],
)
def test_it_matches_transformers_with_the_same_bits_through_chunks_pauses_and_cache_hits(tmp_path, model_type):
    oracle = save_small(tmp_path, model_type)
    settings = {"max_num_tokens": 32, "block_size": 16, "kv_cache_tokens": 176, "policy": "max-utilization"}
    llm = LLM(tmp_path, model_impl="transformers", dtype="float32", **settings)
    together = llm.generate(PROMPTS, PARAMS)
    assert largest_error(oracle, together) < TOLERANCE
    alone = [llm.generate([prompt], PARAMS)[0] for prompt in PROMPTS]
    assert logprobs(alone) == logprobs(together)
    assert alone[1].cached_tokens
    assert llm.loop.stats().pauses


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"backend": "reference", "dtype": "float32"}, TOLERANCE),
        ({"backend": "triton", "dtype": "float32"}, TOLERANCE),
        ({"dtype": "bfloat16"}, 0.03),
        ({"quantization": "int8", "dtype": "bfloat16", "speculate": "ngram"}, 0.15),
    ],
)
def test_it_runs_on_each_backend_and_says_so(neox, caplog, settings, tolerance):
    llm = LLM(neox[0], max_num_tokens=16, kv_cache_tokens=64, **settings)
    outputs = llm.generate([PROMPT[:5] * 4], SamplingParams(max_tokens=2, temperature=0, logprobs=0))
    assert largest_error(neox[1], outputs) < tolerance
    assert "This gpt_neox model runs through transformers, for up to 512 tokens" in caplog.text


def test_its_steps_can_be_padded_into_graphs_and_overlapped(tiny_model, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (1, 4, 16))
    monkeypatch.setattr(ReferenceKernels, "capturable", True)
    model = load(tiny_model, model_impl="transformers", backend="reference", dtype="float32")
    settings = SchedulingSettings(kv_cache_tokens=1024, max_num_tokens=16)
    runner = ModelRunner(model, settings, Lagging())
    assert_like_the_reference(runner, settings, tiny_model, requests(24, 12, (1, 12), prefix=9))


def test_a_gpu_would_check_its_kernels_and_be_told_of_layers_that_wait(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ReferenceKernels, "capturable", True)
    save_small(tmp_path, "olmoe", num_hidden_layers=1, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    model = load(tmp_path, backend="reference", dtype="float32", random_weights=True)
    assert "CUDA graphs are off" in caplog.text and not model.kernels.capturable
    errors = model.kernel_errors(16)
    assert errors.keys() == {"experts", "linear", "sample", "attention"} and max(errors.values()) < 1


def test_fp8_weights_are_scaled(tmp_path):
    oracle, name = save_small(tmp_path, "phi", num_hidden_layers=1), "model.layers.0.mlp.fc1.weight"
    tensors = {key: each.clone() for key, each in oracle.state_dict().items()}
    scales = 2.0 ** -torch.randint(6, 10, (256, 1))
    tensors |= {name: (tensors[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
    oracle.state_dict()[name].copy_(tensors[name].float() * scales)
    oracle.config.quantization_config = {"quant_method": "fp8"}
    oracle.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert largest_error(oracle, LLM(tmp_path, dtype="float32").generate([PROMPT], PARAMS)) < TOLERANCE


def test_a_native_family_leaves_to_it_what_it_lacks(tmp_path, caplog):
    oracle = save_small(tmp_path, "llama", hidden_act="relu2", num_hidden_layers=1)
    assert largest_error(oracle, LLM(tmp_path, dtype="float32").generate([PROMPT], PARAMS)) < TOLERANCE
    assert "hidden_act 'relu2' in config.json is not implemented natively" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("lfm2", "its conv layers keep state"),
        ("xglm", "do not call transformers' AttentionInterface"),
        ("electra", "attend to others than the latest before them"),
        ("bigbird_pegasus", "attention 0 differs by .* from transformers' own forward pass"),  # it ignores positions
    ],
)
def test_what_it_would_get_wrong_is_refused(tmp_path, model_type, words):
    save_small(tmp_path, model_type, **{"decoder_layers": 1, "decoder_ffn_dim": 64} if "_" in model_type else {})
    with pytest.raises(InflightError, match=words):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({}, {"tp_size": 2}, "--tp-size does not split a model that runs through transformers"),
        ({}, {"model_impl": "native"}, "'gpt_neox' is not implemented. Drop --model-impl native"),
        ({"num_hidden_layers": 3}, {}, "lacks the tensor gpt_neox.layers.2"),
        ({"num_hidden_layers": 1}, {}, "unexpected tensor gpt_neox.layers.1"),
        ({"intermediate_size": 64}, {}, "another shape than config.json implies"),
        ({"model_type": "llama", "layer_types": ["conv"] * 2}, {}, "layer_types 'conv' in config.json"),
        ({"model_type": "t5"}, {}, "'t5' is not supported. Choose a causal language model"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(neox, tmp_path, changes, settings, words):
    with_config(neox[0], tmp_path, changes)
    with pytest.raises(InflightError, match=words):
        LLM(tmp_path, **settings)


def test_it_takes_no_draft_model_and_is_none(neox, tiny_model):
    for model, drafter in (neox[0], tiny_model), (tiny_model, neox[0]):
        with pytest.raises(InflightError, match="use --speculate ngram"):
            LLM(model, speculate=str(drafter))


def test_a_weight_that_is_not_finite_is_named(neox, tmp_path):
    (tmp_path / "config.json").symlink_to(neox[0] / "config.json")
    tensors = {name: each.clone() for name, each in load_file(neox[0] / "model.safetensors").items()}
    tensors["gpt_neox.layers.1.attention.dense.weight"][3, 3] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InflightError, match=r"attention\.dense\.weight holds NaN"):
        load(tmp_path)


def test_no_code_from_the_repository_runs(neox, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    offered = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with_config(neox[0], tmp_path, offered | {"attn_implementation": "nobody/kernel"})
    assert type(load(tmp_path).pretrained).__module__.startswith("transformers.models.gpt_neox")
    (tmp_path / "model.safetensors").unlink()
    with_config(neox[0], tmp_path, offered | {"model_type": "own"})
    with pytest.raises(InflightError, match="lacks it, and no code from a repository runs"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("operation", "capturable"),
    [
        (lambda x: x[x.argsort()] * 2, True),
        (lambda x: x[x > 0], False),
        (lambda x: x.max().item(), False),
        (lambda x: x + torch.tensor([1.0]), False),
    ],
)
def test_layers_that_wait_for_the_device_are_found(operation, capturable):
    x = torch.arange(4.0)
    with CaptureSurvey() as survey:
        operation(x)
    assert survey.capturable == capturable
