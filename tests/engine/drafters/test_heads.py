"""MTP and EAGLE-3 heads, whose logits are compared with those of heads put together from transformers' layers."""

import functools
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama

from inflight import InflightError
from inflight.check.compiling import NoWeights
from inflight.engine.drafters.loading import load_drafter
from inflight.engine.forward import graphs
from inflight.engine.runners.model import ModelRunner
from inflight.kernels.gpu.backend import TritonKernels
from inflight.kernels.interface import KernelOptions
from inflight.kernels.reference import ReferenceKernels
from inflight.models.config import load_config
from inflight.models.loading import build_decoder
from inflight.models.settings import ModelSettings
from inflight.scheduler.speculation import DraftPlanner
from tests.engine.drafters.support import draft_at_random, note_guesses, serve, waves
from tests.engine.drafters.test_small_model import PLAIN, PREFIX
from tests.engine.runners.test_gpu import META, frozen_runner, model_of, requests
from tests.engine.runners.test_gpu import serve as serve_gradually
from tests.engine.stand_ins import Border, Lagging, Remote, RemoteGpu
from tests.models.test_families import FAMILIES
from tests.support import TINY, save_tiny_model

WIDTH, VOCABULARY = TINY["hidden_size"], TINY["vocab_size"]
QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}
EAGLE_31 = {"norm_before_residual": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [3, 0]}


def randomized(module):
    for parameter in module.requires_grad_(False).parameters():
        parameter.copy_(0.15 * torch.randn_like(parameter) + (parameter.dim() == 1))
    return module.eval()


def save_target(folder, model_type="llama", **config):
    """Only three tokens are likely, so that even a random head is sometimes right."""
    model = save_tiny_model(folder, model_type, **config).requires_grad_(False)
    favour_three(model.lm_head.weight, 3)
    model.save_pretrained(folder)
    return model


def favour_three(weight, apart):
    """Their rows sum to zero, so one of them always has a large logit."""
    weight[apart : 4 * apart : apart] = 8 * (weight[:3] - weight[:3].mean(0))


def causal(model, x):
    positions = torch.arange(x.shape[1])[None]
    mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    return {"position_embeddings": model.rotary_emb(x, positions), "attention_mask": mask, "position_ids": positions}


class Mtp:
    """Saves a model with a head. `first` gives the model's states, and `step` the head's next states and logits."""

    def __init__(self, folder, family):
        model_type, config = FAMILIES[family]
        self.target = save_target(folder, model_type, **config)
        self.folder, self.speculate, body = str(folder), "mtp", self.target.model
        last = max(at for at, layer in enumerate(body.layers) if hasattr(layer, "self_attn"))
        self.layer = randomized(MtpLayer(body.config, type(body.layers[0]), type(body.norm), last))
        own = f"model.layers.{len(body.layers)}"
        deepseek = {name: f"{own}.{name}" for name in QWEN_NAMES} | {"post_norm": f"{own}.shared_head.norm"}
        names = QWEN_NAMES if "qwen" in family else deepseek | {"mtp_block": own}
        tensors = {re.sub(r"^\w+", lambda it: names[it[0]], key): each for key, each in self.layer.state_dict().items()}
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")

    def first(self, tokens):
        return self.target.model(tokens, use_cache=False).last_hidden_state

    def step(self, tokens, states):
        body = self.target.model
        states = self.layer(body.embed_tokens(tokens), states, cache=None, **causal(body, states))
        return states, self.target.lm_head(states)


class Eagle(torch.nn.Module):
    """Like `Mtp`. With `options` it is saved as speculators does, with an embedding and the whole vocabulary."""

    def __init__(self, folder, **options):
        super().__init__()
        target = save_target(folder, num_hidden_layers=4 if options else 7)
        self.folder, self.speculate, self.options = str(folder), str(folder / "head"), options
        self.taps = options.get("eagle_aux_hidden_state_layer_ids", [2, 3, 4])
        changes = {"num_hidden_layers": 1, "num_key_value_heads": 3, "max_position_embeddings": 8, "rope_theta": 500.0}
        config = AutoConfig.for_model("llama", **TINY | changes, attn_implementation="eager")
        layer, ids = llama.LlamaDecoderLayer(config, 0), torch.arange(0, VOCABULARY, 1 if options else 3)
        for linear in layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj:
            linear.weight.data = linear.weight.repeat(1, 2)
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(WIDTH), llama.LlamaRMSNorm(WIDTH)
        self.layers, self.rotary_emb = torch.nn.ModuleList([layer]), llama.LlamaRotaryEmbedding(config)
        self.fc = torch.nn.Linear(len(self.taps) * WIDTH, WIDTH, False)
        self.lm_head = torch.nn.Linear(WIDTH, len(ids), False)
        self.fc_norm = torch.nn.ModuleList(llama.LlamaRMSNorm(WIDTH) for _ in self.taps if options.get("fc_norm"))
        self.input_norm = llama.LlamaRMSNorm(len(self.taps) * WIDTH) if options.get("norm_before_fc") else None
        self.embed_tokens = torch.nn.Embedding(VOCABULARY, WIDTH) if options else None
        favour_three(randomized(self).lm_head.weight, 3 if options else 1)
        tensors, stored = self.state_dict(), config.to_dict() | {"draft_vocab_size": len(ids)}
        if options:
            stored = {"speculators_model_type": "eagle3", "transformer_layer_config": config.to_dict(), **options}
        else:
            tensors = {key.replace("layers.0.", "midlayer."): each for key, each in tensors.items()}
            tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(VOCABULARY), ids)}
        (folder / "head").mkdir()
        (folder / "head/config.json").write_text(json.dumps(stored))
        save_file(tensors, folder / "head/model.safetensors")
        self.target, self.ids = target, ids

    def first(self, tokens):
        inputs = self.target(tokens, output_hidden_states=True).hidden_states
        norms = self.fc_norm or [torch.clone] * len(self.taps)
        joined = torch.cat([norm(inputs[at]) for norm, at in zip(norms, self.taps, strict=True)], -1)
        return self.fc((self.input_norm or torch.clone)(joined))

    def step(self, tokens, states):
        (layer,), embedded = self.layers, (self.embed_tokens or self.target.model.embed_tokens)(tokens)
        normed = layer.hidden_norm(states)
        attended = layer.self_attn(torch.cat([layer.input_layernorm(embedded), normed], -1), **causal(self, states))[0]
        states = attended + (normed if self.options.get("norm_before_residual") else states)
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return self.norm(states) if self.options.get("norm_output") else states, self.lm_head(self.norm(states))


HEADS = {
    "deepseek": lambda folder: Mtp(folder, "deepseek_v3"),
    "glm": lambda folder: Mtp(folder, "glm4_moe"),
    "qwen": lambda folder: Mtp(folder, "qwen3"),
    "qwen3.5": lambda folder: Mtp(folder, "qwen3_5"),
    "eagle": Eagle,
    "eagle 3.1": lambda folder: Eagle(folder, fc_norm=True, **EAGLE_31),
    "eagle, one norm": lambda folder: Eagle(folder, norm_before_fc=True, eagle_aux_hidden_state_layer_ids=[1, 2]),
}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return functools.cache(lambda name: HEADS[name](tmp_path_factory.mktemp("heads")))


def assert_like_the_oracle(head, runner, settings, load):
    guesses = note_guesses(runner)
    tokens, stats = serve(runner, settings, load)
    assert tokens == serve(ModelRunner(model_of(head.folder), PLAIN), PLAIN, load)[0]
    assert max(len(guess.drafts) for guess in guesses) > 1
    for guess in guesses:
        text, states = guess.text[1:], head.first(torch.tensor([guess.text[:-1]]))
        for draft, ours in zip(guess.drafts, guess.logits, strict=True):
            after, logits = head.step(torch.tensor([text]), states)
            torch.testing.assert_close(ours, logits[0, -1], atol=1e-3, rtol=0)
            assert draft == getattr(head, "ids", range(VOCABULARY))[ours.argmax()]
            text, states = [*text, draft], torch.cat([states, after[:, -1:]], 1)
    return stats


@pytest.mark.parametrize(
    ("name", "backend", "depth"),
    [
        ("deepseek", "cpu", 1),
        ("glm", "reference", 2),
        ("qwen", "cpu", 2),
        ("qwen3.5", "cpu", 2),
        ("eagle", "cpu", 1),
        ("eagle 3.1", "reference", 2),
        ("eagle, one norm", "cpu", 2),
    ],
)
def test_drafts_are_the_heads_through_chunks_prefix_hits_pauses_and_gaps(heads, monkeypatch, name, backend, depth):
    draft_at_random(monkeypatch)
    monkeypatch.setattr(graphs, "BUCKETS", (2, 8, 12))
    monkeypatch.setattr(ReferenceKernels, "capturable", True)
    head = heads(name)
    settings = replace(PLAIN, speculate=head.speculate, max_num_tokens=16, kv_cache_tokens=48)
    runner = ModelRunner(model_of(head.folder, backend), settings, Lagging() if backend == "reference" else None)
    runner.depth = depth
    stats = assert_like_the_oracle(head, runner, settings, waves(PREFIX))
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens and stats.pauses
    assert stats.cached_tokens or runner.limits.state_tokens  # so small a cache has no room for a copy of a state


@pytest.mark.parametrize("name", ["qwen", "eagle 3.1"])
def test_heads_run_on_triton_kernels_in_frozen_graphs(heads, monkeypatch, name):
    monkeypatch.setattr(graphs, "BUCKETS", (4,))
    monkeypatch.setattr(DraftPlanner, "choose", lambda *_: {0: 2})
    head = heads(name)
    settings = replace(PLAIN, speculate=head.speculate, max_num_tokens=8, max_batch_size=1)
    assert_like_the_oracle(head, frozen_runner(head.folder, settings), settings, waves(PREFIX[:4], 1, outputs=4))


@pytest.mark.parametrize("name", ["qwen", "eagle"])
def test_heads_keep_overlap_and_graphs_and_wait_only_to_collect(heads, monkeypatch, name):
    draft_at_random(monkeypatch)
    monkeypatch.setattr(graphs, "BUCKETS", (1, 16))
    kernels = TritonKernels(KernelOptions(device=META, dtype=torch.bfloat16), RemoteGpu(90, 132))
    model = build_decoder(load_config(ModelSettings(model=heads(name).folder)), kernels, NoWeights())
    settings = replace(PLAIN, speculate=heads(name).speculate)
    runner = ModelRunner(model, settings, Remote())
    runner.device.waits = runner.device.replays = 0
    with Border(runner.device):
        stats = serve_gradually(runner, settings, requests(2, 9, (8, 8)), each_step=4)[3]
    assert stats.draft_tokens and runner.device.waits == stats.steps <= runner.device.replays / 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 48}, "its hidden_size is 48, not 96"),
        ({"vocab_size": 301}, "its vocab_size is 301, not 300"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 7]}}, r"reads layers \[1, 7\] of 7"),
        ({"num_hidden_layers": 2}, "num_hidden_layers 2"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type 'dflash'"),
        ({"draft_vocab_size": "many"}, "malformed value .draft_vocab_size"),
        ({"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
        ({"d2t": 201}, "d2t does not map 100 drafts to 300 tokens"),
    ],
    ids=str,
)
def test_a_head_that_does_not_fit_is_refused_by_name(heads, tmp_path, changes, words):
    head = shutil.copytree(heads("eagle").speculate, tmp_path / "head")
    (head / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | changes))
    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + changes.get("d2t", 0)}, head / "model.safetensors")
    with pytest.raises(InflightError, match=words):
        load_drafter(str(head), model_of(heads("eagle").folder))


def test_mtp_is_refused_for_a_model_without_a_head(tiny_model):
    with pytest.raises(InflightError, match="has no multi-token prediction head"):
        load_drafter("mtp", model_of(tiny_model))
