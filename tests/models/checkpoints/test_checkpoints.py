"""Checkpoints as they are published, and as they are damaged."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inflight import LLM, InflightError, SamplingParams
from inflight.engine.frontend.frontend import Frontend
from inflight.engine.settings import EngineSettings
from inflight.kernels.quantized import Quantized
from inflight.kernels.reference import ReferenceKernels
from inflight.models.config import load_config
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from tests.models.test_families import TOKENS, logits_in_steps
from tests.support import TINY, save_tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
ROTATED = {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}


def compressed(*groups):
    return COMPRESSED | {"config_groups": {f"group_{i}": {"weights": weights} for i, weights in enumerate(groups)}}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, changes):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def zeroed(data, start, stop):
    start, stop = int(start * len(data)), int(stop * len(data))
    return data[:start] + bytes(stop - start) + data[stop:]


def assert_matches(folder, oracle):
    ours = logits_in_steps(folder, backend="reference")
    torch.testing.assert_close(ours, oracle(TOKENS).logits.detach(), atol=2e-4, rtol=0)


def assert_refused(folder, words, **settings):
    with pytest.raises(InflightError, match=words) as refusal:
        load_model(ModelSettings(model=str(folder), backend="reference", model_impl="native", **settings))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", "float32", 1e-3, marks=pytest.mark.slow),
        ("openai-community/gpt2", "float32", 1e-3),
        ("openai-community/gpt2", "auto", 0.25),  # its logits are near -100, so rounding shows
    ],
)
def test_real_weights_match_transformers(name, dtype, tolerance):
    llm = LLM(name, dtype=dtype, max_num_tokens=16)
    prompt = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote in his log that the"
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=12, temperature=0, logprobs=0, prompt_logprobs=0))
    tokens = torch.tensor([*output.prompt_token_ids, *output.token_ids])
    with torch.no_grad():
        oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        expected = oracle(tokens[None, :-1]).logits[0].log_softmax(-1)
    assert output.token_ids == expected[-12:].argmax(-1).tolist()
    ours = torch.tensor([each.value for each in (*output.prompt_logprobs, *output.logprobs)])
    torch.testing.assert_close(ours, expected.gather(1, tokens[1:, None])[:, 0], atol=tolerance, rtol=0)


def test_shards_load_and_a_missing_one_is_named(tmp_path):
    oracle = save_tiny_model(tmp_path / "whole")
    oracle.save_pretrained(tmp_path, max_shard_size="150KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 3
    assert_matches(tmp_path, oracle)
    shards[2].unlink()
    assert_refused(tmp_path, f"has no {shards[2].name}")


@pytest.mark.parametrize("parted", [False, True])
def test_a_tied_checkpoint_may_also_store_its_head(folder, parted):
    change_config(folder, tie_word_embeddings=True)
    if not parted:
        change_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    assert_matches(folder, transformers.AutoModelForCausalLM.from_pretrained(folder))
    model = load_model(ModelSettings(model=str(folder), backend="reference"))
    assert (model.head is not model.embedding) == parted


def test_gemma3_loads_without_its_image_half(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=TINY | {"head_dim": 32, "sliding_window": 9}, vision_config=vision)
    torch.manual_seed(0)
    oracle = transformers.Gemma3ForConditionalGeneration(config).eval()
    oracle.save_pretrained(tmp_path)
    assert_matches(tmp_path, oracle)


@pytest.mark.parametrize(
    ("block", "suffix", "quantization"),
    [
        ((999, 999), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((1, 999), "_scale", COMPRESSED),
        ((64, 64), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [64, 64]}),
        ((128, 128), "_scale_inv", {"quant_method": "fp8"}),
        ((128, 128), "_scale", compressed({"strategy": "block", "block_structure": [128, 128]})),
        ((64, 80), "_scale", compressed({"strategy": "channel"}, {"strategy": "block", "block_structure": "64x80"})),
        ((1, 64), "_scale", compressed({"strategy": "group", "group_size": 64})),
    ],
    ids=["tensor", "row", "block", "default block", "block_structure", "block_structure as text", "group"],
)
def test_fp8_weights_are_scaled_by_tensor_row_or_block(tmp_path, monkeypatch, block, suffix, quantization):
    oracle, stored = save_tiny_model(tmp_path), {}
    for name, weight in oracle.state_dict().items():
        if name.endswith("proj.weight"):
            tiles = [band.split(block[1], dim=1) for band in weight.split(block[0])]
            scales = torch.tensor([[tile.abs().max() / 448 for tile in band] for band in tiles])
            rows, columns = (torch.arange(side) // span for side, span in zip(weight.shape, block, strict=True))
            spread = scales[rows[:, None], columns]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[name + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            stored[name.replace("weight", "input_scale")] = torch.tensor(1.0)
            weight.copy_(stored[name].float() * spread)
    change_tensors(tmp_path, stored)
    change_config(tmp_path, quantization_config=quantization)
    pack, packed = ReferenceKernels.pack, []
    monkeypatch.setattr(ReferenceKernels, "pack", lambda self, linear: packed.append(linear) or pack(self, linear))
    assert_matches(tmp_path, oracle)
    assert sum(isinstance(each.weight, Quantized) for each in packed) == 8
    change_tensors(tmp_path, {UP + suffix: torch.ones(4, 3)})
    assert_refused(tmp_path, r"scales of layers.1.mlp.up_proj.weight are \[4, 3\]")
    change_tensors(tmp_path, {UP + suffix: None})
    assert_refused(tmp_path, "lacks the tensor layers.1.mlp.up_proj.weight_scale")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "'mamba' is not implemented"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu2"}, "hidden_act 'relu2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved True"),
        ({"is_causal": False}, "is_causal False"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types 'linear_attention'"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config"),
        ({"quantization_config": COMPRESSED | ROTATED}, "transform_config's location 'input'"),
        ({"quantization_config": compressed({"block_structure": [0, 128]})}, "two sides of 1 or more"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 2}}, "hides the rope_"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks 'factor'"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"num_key_value_heads": 4}, "num_key_value_heads must divide"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[136, 96\], but config.json implies \[128, 96\]"),
        ({"num_hidden_layers": 1}, "unexpected tensor.*layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"intermediate_size": 2**34}, r"needs \d+\.\d GiB for its weights, and cpu has .* free"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, words):
    change_config(folder, **changes)
    assert_refused(folder, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({UP: None}, "lacks the tensor layers.1.mlp.up_proj.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "unexpected tensor.*q_proj.bias"),
        ({UP: torch.ones(136, 96, dtype=torch.int8)}, "up_proj.weight is torch.int8"),
        ({UP: torch.ones(136, 96).index_put((torch.tensor(70),) * 2, torch.tensor(torch.nan))}, "up_proj.weight holds"),
        ({"model.norm.weight": torch.ones(96).index_fill(0, torch.tensor(95), -torch.inf)}, "norm.weight holds NaN"),
        ({UP: torch.full((136, 96), torch.nan).to(torch.float8_e4m3fn), UP + "_scale": torch.ones(1)}, "holds NaN"),
    ],
)
def test_a_missing_or_unexpected_tensor_is_named(folder, changes, words):
    change_tensors(folder, changes)
    assert_refused(folder, words)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is cut short"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is cut short"),
        ("model.safetensors", lambda data: b"", "model.safetensors is cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "cut short or damaged"),
        ("model.safetensors", lambda data: zeroed(data, 0.5, 1), "model.safetensors has zeros in place of"),
        ("model.safetensors", lambda data: zeroed(data, 0.99, 1), "has zeros in place of a stretch of .*v_proj"),
        ("model.safetensors", lambda data: zeroed(data, 0.4, 0.41), "has zeros in place of a stretch"),
        ("model.safetensors", None, "safetensors files only"),
        ("config.json", lambda data: data[:100], "Cannot read .*config.json"),
        ("config.json", lambda data: b"[1]", "config.json does not hold"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_a_cut_or_absent_file_is_named(folder, name, damage, words):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_refused(folder, words)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in tmp_path, tmp_path / "model-Q4_K_M.gguf", "someone/Model-GGUF", "someone/Model-GGUF:Q4_K_M":
        assert_refused(model, "GGUF is not supported")


def test_zeros_that_follow_the_models_structure_are_no_damage(tmp_path):
    oracle = save_tiny_model(tmp_path, attention_bias=True)
    first, last = oracle.model.layers
    with torch.no_grad():
        for added in last.mlp.down_proj, last.self_attn.o_proj, last.self_attn.v_proj:  # the last ends the file
            added.weight[:] = 0
        for padded in oracle.lm_head, oracle.model.embed_tokens:
            padded.weight[-50:] = 0
        oracle.model.norm.weight[48:] = first.self_attn.k_proj.bias[:] = first.input_layernorm.weight[-20:] = 0
        first.self_attn.q_proj.weight[16:32] = first.self_attn.o_proj.weight[:, -32:] = 0  # pruned heads
        first.self_attn.o_proj.weight[40:50] = 0
        first.mlp.gate_proj.weight[32:64, 64:] = first.mlp.gate_proj.weight[64:96] = 0  # pruned blocks
        first.mlp.up_proj.weight *= (torch.rand(136, 96) < 0.1) & (torch.rand(136, 1) < 0.7)
    oracle.save_pretrained(tmp_path)
    assert_matches(tmp_path, oracle)


def test_dead_neurons_that_underflow_in_fp8_are_no_damage(folder):
    weight = load_file(folder / "model.safetensors")[UP].clone()
    weight[1::3] *= 0.0025 * 0.2 / weight.std()  # a few values of such a row are left
    weight[2::3] *= 1e-6
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    oracle.get_parameter(UP).data = weight.to(torch.float8_e4m3fn).float()
    change_tensors(folder, {UP: weight.to(torch.float8_e4m3fn), f"{UP}_scale": torch.ones(1)})
    assert_matches(folder, oracle)


def test_a_whole_file_goes_before_the_shards_of_an_earlier_save(tmp_path, tiny_model):
    save_tiny_model(tmp_path / "earlier", initializer_range=0.1).save_pretrained(tmp_path, max_shard_size="150KB")
    shutil.copy(f"{tiny_model}/model.safetensors", tmp_path)
    assert_matches(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("file", "values", "defaults"),
    [
        ("generation_config.json", {"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ("generation_config.json", {"top_p": 0.9, "num_beams": 1, "bad_words_ids": None}, {"top_p": 0.9}),
        ("config.json", {"do_sample": True, "top_k": 7, "no_repeat_ngram_size": 0}, {"top_k": 7}),
        ("generation_config.json", {"bad_words_ids": [[5]]}, "bad_words_ids in the generation_config.json"),
        ("generation_config.json", {"suppress_tokens": 5}, "Mend the generation_config.json .* suppress_tokens must"),
        ("generation_config.json", {"stop_strings": ["END"]}, {"stop": ["END"]}),
        ("config.json", {"num_beams": 4}, "num_beams in the config.json"),
        ("generation_config.json", {"top_p": "0.9"}, "Mend the generation_config.json .* top_p must be"),
    ],
)
def test_a_checkpoints_way_of_sampling_is_followed_or_refused(folder, file, values, defaults):
    (folder / "generation_config.json").unlink()
    change_config(folder, **values) if file == "config.json" else (folder / file).write_text(json.dumps(values))
    settings = EngineSettings(model=str(folder))
    if isinstance(defaults, dict):
        assert Frontend(settings, status=None).default_params() == SamplingParams(**defaults)
    else:
        with pytest.raises(InflightError, match=defaults):
            Frontend(settings, status=None)


def test_the_tokens_that_a_checkpoint_suppresses_are_never_chosen(folder):
    """As Gemma 4 12B does with those that close an image or a sound."""
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5, 7, 99999]}')
    with LLM(folder, backend="reference") as llm:
        (answer,) = llm.generate([[3, 4]], SamplingParams(max_tokens=3, logit_bias={5: 100, 7: 100, 9: 50}))
    assert list(answer.token_ids) == [9, 9, 9]


def test_a_multimodal_checkpoint_may_name_its_eos_in_its_text_half_alone(tmp_path):
    transformers.AutoConfig.for_model("qwen3_5", text_config={"eos_token_id": 44}).save_pretrained(tmp_path)
    assert Frontend(EngineSettings(model=str(tmp_path)), status=None).eos_tokens == [44]


def test_a_checkpoints_stop_strings_give_way_to_the_requests():
    asked = SamplingParams(), SamplingParams(stop="own"), SamplingParams(ignore_eos=True)
    assert [each.over({"stop": ["END"]}).stop for each in asked] == [("END",), ("own",), ()]


def test_a_config_saved_on_windows_is_the_same(folder, tiny_model):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_matches(folder, transformers.AutoModelForCausalLM.from_pretrained(tiny_model))


def test_a_model_is_sized_by_the_bytes_that_its_backend_keeps(folder, monkeypatch):
    settings = ModelSettings(model=str(folder), backend="cpu")
    monkeypatch.setattr("inflight.models.loading.free_memory", lambda _: 1.5 * load_config(settings).parameters)
    assert load_model(settings).layers
    with pytest.raises(InflightError, match="for its weights"):
        load_model(replace(settings, dtype="float16"))
