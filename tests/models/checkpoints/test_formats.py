"""Quantized checkpoints give the logits of their dequantized models.

compressed-tensors and transformers pack and unpack their own formats here. gptqmodel and ModelOpt are too heavy for the
suite, so their layouts are written out below.
"""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from inflight import InflightError
from inflight.kernels.quantized import Quantized
from inflight.kernels.reference import ReferenceKernels
from inflight.models.config import load_config
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from tests.models.checkpoints.test_checkpoints import assert_refused, change_config, change_tensors
from tests.models.test_families import TOKENS, logits_in_steps
from tests.support import save_tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
DOWN = "model.layers.0.mlp.down_proj."


def compressed(layout, **weights):
    arguments = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)

    @torch.compiler.set_stance("force_eager")  # compiling its FP4 functions takes seconds
    def pack(weight):
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        blocks = weight.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
        state = {"weight": weight}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        extremes = blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3))
        scale, zero = calculate_qparams(*extremes, arguments, state.get("weight_global_scale"))
        stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    return pack, QuantizationConfig(config_groups={"group_0": scheme}, format=layout).model_dump(mode="json")


def in_words(numbers, bits, order=None):
    each = numbers.unflatten(1, (-1, 32 // bits))
    return ((each[..., order] if order else each) << torch.arange(0, 32, bits)).sum(dim=2).int()


def gptq(method="gptq", bits=4, desc_act=False, **config):
    def pack(weight):
        outputs, inputs = weight.shape
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = (shuffled if desc_act else torch.arange(inputs)) // 32
        codes, zeros = torch.randint(2**bits, (inputs, outputs)), torch.randint(2**bits, (inputs // 32, outputs))
        scales = ((1 + torch.rand(zeros.shape)) / 4 / 2**bits).half()
        if method == "awq":
            words, offsets = (in_words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
            stored = {"qweight": words, "qzeros": offsets}
        else:
            less = in_words(torch.ones_like(zeros), bits) * (config.get("checkpoint_format") != "gptq_v2")
            stored = {"qweight": in_words(codes.T, bits).T, "qzeros": in_words(zeros, bits) - less}
            stored |= {"g_idx": groups.int(), "bias": torch.zeros(outputs)}
        return stored | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T

    return pack, {"quant_method": method, "bits": bits, "group_size": 32, "desc_act": desc_act, **config}


NVFP4 = compressed(
    "nvfp4-pack-quantized",
    num_bits=4,
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype="float8_e4m3fn",
)


def modelopt_nvfp4(weight):
    stored, plain = NVFP4[0](weight)
    stored["weight"], stored["weight_scale_2"] = stored.pop("weight_packed"), 1 / stored.pop("weight_global_scale")[0]
    return stored | {"input_scale": torch.tensor(1.0)}, plain


FORMATS = {
    "gptq": gptq(),
    "gptq_v2": gptq(checkpoint_format="gptq_v2"),
    "gptq desc_act": gptq(desc_act=True),
    "gptq 8 bits": gptq(bits=8),
    "awq": gptq("awq", version="GEMM"),
    "w4": compressed("pack-quantized", num_bits=4, group_size=32),
    "w4 with zeros": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "w8 packed": compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
    "w8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "w4 in bytes": compressed("naive-quantized", num_bits=4, group_size=16, symmetric=False),
    "fp8 blocks": compressed("float-quantized", num_bits=8, type="float", strategy="block", block_structure=[16, 32]),
    "nvfp4": NVFP4,
    "mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32, scale_dtype="uint8"),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def save_quantized(folder, pack, config, model_type="llama", spared=("lm_head", "embed", "mlp.gate."), **sizes):
    """Returns the logits of the dequantized model."""
    save_tiny_model(folder, model_type, **SIZES | sizes)
    plain, changes = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        if weight.dim() == 2 and not any(each in name for each in spared):
            stored, widened = pack(weight)
            changes |= {name: None} | {name.removesuffix("weight") + it: stored[it].contiguous() for it in stored}
            plain[name] = widened.float().contiguous()
    save_file(plain, folder / "model.safetensors")
    logits = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits.detach()
    change_tensors(folder, changes)
    change_config(folder, quantization_config=config)
    return logits


def assert_logits(folder, expected, backend, dtype="float16"):
    ours = logits_in_steps(folder, backend=backend, dtype="float32" if backend == "reference" else dtype)
    # The median, since a rounding may send a token to another expert. compressed-tensors widens FP4 to bfloat16.
    errors = (ours - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors.max() if backend == "reference" else errors.median()) < 0.02


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_its_dequantized_logits_and_keeps_its_codes(tmp_path, monkeypatch, name):
    expected = save_quantized(tmp_path, *FORMATS[name])
    pack, packed = ReferenceKernels.pack, []
    monkeypatch.setattr(ReferenceKernels, "pack", lambda self, linear: packed.append(linear) or pack(self, linear))
    for backend in "reference", "cpu":
        assert_logits(tmp_path, expected, backend)
    assert sum(isinstance(each.weight, Quantized) for each in packed) == 4


def test_experts_stay_quantized_beside_layers_that_are_not(tmp_path):
    spared = "lm_head", "embed", "mlp.gate.", "k_proj"
    expected = save_quantized(tmp_path, *FORMATS["w4 with zeros"], "qwen3_moe", spared, **EXPERTS)
    for backend in "reference", "cpu", "triton":
        assert_logits(tmp_path, expected, backend)


@pytest.mark.parametrize("name", ["gptq desc_act", "w4 with zeros"])
def test_a_quantized_output_matrix_is_used_though_the_config_says_tied(tmp_path, name):
    expected = save_quantized(tmp_path, *FORMATS[name], spared=["embed"], vocab_size=320)
    change_config(tmp_path, tie_word_embeddings=True)
    assert_logits(tmp_path, expected, "reference")


def test_gpt_oss_keeps_its_stacked_mxfp4(tmp_path):
    oracle, changes = save_tiny_model(tmp_path, "gpt_oss", **SIZES, num_local_experts=4, num_experts_per_tok=2), {}
    for name, weight in oracle.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    change_tensors(tmp_path, changes)
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    for backend in "reference", "cpu":
        assert_logits(tmp_path, oracle(TOKENS).logits.detach(), backend)
    experts = load_model(ModelSettings(model=str(tmp_path), backend="cpu")).layers[0].feed_forward
    assert experts.up.matrix.matrices[0].panels.nbytes == 192 * 64 * 4.5 / 8


@pytest.mark.parametrize("name", ["gptq desc_act", "w4 with zeros"])
def test_the_ranks_shares_make_up_each_matrix(tmp_path, monkeypatch, name):
    """Half of 96 inputs ends inside a group."""
    save_quantized(tmp_path, *FORMATS[name])
    settings, x = ModelSettings(model=str(tmp_path), backend="cpu"), torch.randn(3, 96)
    whole, *ranks = (load_model(settings, None, *place) for place in ((0, 1), (0, 2), (1, 2)))

    def down(model, rows):
        matrix = model.layers[0].feed_forward.down.matrix
        assert matrix.job.first_tile
        return model.kernels.linear(rows.contiguous(), matrix)

    torch.testing.assert_close(sum(map(down, ranks, x.chunk(2, dim=1))), down(whole, x), atol=0.01, rtol=0)


def test_modelopt_may_be_declared_in_its_own_file_alone(tmp_path):
    expected = save_quantized(tmp_path, modelopt_nvfp4, None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_logits(tmp_path, expected, "reference")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    assert_refused(tmp_path, "quant_algo 'W4A8_AWQ'")


def test_zero_points_of_zero_at_a_files_end_are_not_damage(tmp_path):
    """Early releases of compressed-tensors saved them, unpacked, also where they said nothing."""
    pack, config = FORMATS["w4"]

    def with_zeros(weight):
        stored, plain = pack(weight)
        return stored | {"weight_zero_point": torch.zeros_like(stored["weight_scale"], dtype=torch.int8)}, plain

    assert_logits(tmp_path, save_quantized(tmp_path, with_zeros, config), "reference")


@pytest.mark.parametrize("place", ["{0}_scale", "{0}_proj.{0}_scale"])
def test_an_fp8_cache_follows_the_checkpoint_s_scales(tmp_path, place):
    """Unscaled, these keys would saturate and these values would vanish."""
    oracle, prefix = save_tiny_model(tmp_path, **SIZES), "model.layers.0.self_attn."
    weights, gains = oracle.state_dict(), {"q": 2**-12, "k": 2**12, "v": 2**-12, "o": 2**12}
    changes = {(name := f"{prefix}{it}_proj.weight"): weights[name] * gain for it, gain in gains.items()}
    changes |= {prefix + place.format(it): torch.tensor(gains[it] * 6 / 448) for it in "kv"}
    change_tensors(tmp_path, changes | {prefix + it: torch.ones(1) for it in ("q_scale", "prob_scale")})
    settings = {"backend": "triton", "dtype": "float32", "kv_cache_dtype": "fp8"}
    ours, expected = logits_in_steps(tmp_path, **settings), oracle(TOKENS).logits.detach()
    assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1
    change_tensors(tmp_path, {prefix + place.format("k"): torch.zeros(1)})
    with pytest.raises(InflightError, match=r"k_scale is 0, .* drop --kv-cache-dtype"):
        logits_in_steps(tmp_path, **settings)


def test_a_mixture_of_codes_is_sized_and_checked_by_its_narrowest(tiny_model, tmp_path):
    groups = {"a": {"weights": {"type": "float", "num_bits": 8}}, "b": NVFP4[1]["config_groups"]["group_0"]}
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    change_config(tmp_path, quantization_config=NVFP4[1] | {"format": "mixed-precision", "config_groups": groups})
    assert load_config(ModelSettings(model=str(tmp_path))).scheme.coding == ("fp4", 16)


def test_int4_is_not_made_again_of_a_checkpoint_in_4_bits(tmp_path):
    save_quantized(tmp_path, *FORMATS["awq"])
    assert torch.equal(*(logits_in_steps(tmp_path, backend="cpu", quantization=each) for each in (None, "int4")))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"bits": 3}, "gptq's bits 3"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 2}}}, "gptq's bits 2"),
        ("gptq", {"checkpoint_format": "marlin"}, "format 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "format 'marlin'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ("awq", {"version": "gemv"}, "format 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "format 'llm-awq'"),
        ("awq", {"quant_method": "bitsandbytes"}, "quantization_config 'bitsandbytes'"),
        ("w4", {"format": "marlin-24"}, "format 'marlin-24'"),
        ("w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4", {"config_groups": {"": {"weights": {"num_bits": 3}}}}, "type 'int3'"),
        ("w4", {"model_type": "olmo"}, "weights of int4 need a native family"),
    ],
)
def test_other_variants_are_refused_by_name(tiny_model, tmp_path, name, changes, words):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    change_config(
        tmp_path, quantization_config=FORMATS[name][1] | changes, model_type=changes.get("model_type", "llama")
    )
    with pytest.raises(InflightError, match=words):
        load_config(ModelSettings(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("part", "damaged", "words"),
    [
        ("qzeros", None, "lacks the tensor layers.0.mlp.down_proj.qzeros"),
        ("qzeros", torch.ones(3, 5, dtype=torch.int32), "do not fit together"),
        ("scales", torch.ones(5, 64), "down_proj.weight .*does not explain"),
        ("scales", torch.full((3, 64), torch.nan), "holds NaN"),
        ("g_idx", torch.arange(96), "g_idx of layers.0.mlp.down_proj.weight"),
        ("bias", torch.ones(64), "unexpected tensor.*down_proj.bias"),
    ],
)
def test_damaged_parts_are_refused(tmp_path, part, damaged, words):
    save_quantized(tmp_path, *FORMATS["gptq"])
    change_tensors(tmp_path, {DOWN + part: damaged})
    assert_refused(tmp_path, words)
