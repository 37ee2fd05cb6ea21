"""Servers take seconds to start, so tests share these."""

import pytest
import torch

from tests.server.models import MISTRAL_TEMPLATE, THINKING_TEMPLATE, save_sentencepiece_model
from tests.server.support import Server
from tests.support import MODEL, TINY, save_tiny_model


@pytest.fixture(scope="package")
def real():
    """The real model, at default settings."""
    with Server(MODEL) as server:
        yield server


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """Random weights behind the real tokenizer, and a cache so small that sequences are paused."""
    folder = tmp_path_factory.mktemp("served")
    oracle = save_tiny_model(folder, tokenizer=True, max_position_embeddings=2048)
    with torch.no_grad():
        # Token 16 alone has a first feature, and the first norm makes it overflow: its blocks fill with NaN.
        oracle.model.embed_tokens.weight[:, 0] = 0
        oracle.model.embed_tokens.weight[16, 0] = 100
        oracle.model.layers[0].input_layernorm.weight[0] = 3e38
    oracle.save_pretrained(folder)
    budgets = "--kv-cache-tokens", 512, "--block-size", 16, "--max-batch-size", 8, "--max-num-tokens", 64
    with Server(folder, "--dtype", "float32", "--policy", "max-utilization", *budgets) as server:
        server.oracle = oracle
        yield server


@pytest.fixture(scope="package")
def paced():
    """A cost model with two seats and a short queue."""
    limits = "--max-batch-size", 2, "--max-queue-size", 3, "--stall-timeout", 0.5
    with Server(MODEL, "--step-time", 0.001, "--max-num-tokens", 256, *limits) as server:
        yield server


@pytest.fixture(scope="package")
def templated(tmp_path_factory):
    """Starts a cost model with a chat template."""

    def start(template):
        folder = tmp_path_factory.mktemp("templated")
        save_sentencepiece_model(folder, template)
        return Server(folder, "--step-time", 0.0001)

    return start


@pytest.fixture(scope="package")
def thinker(templated):
    with templated(THINKING_TEMPLATE) as server:
        yield server


@pytest.fixture(scope="package")
def keyed(tmp_path_factory):
    """Keys, a SentencePiece tokenizer, Mistral's way with tools, and sampling defaults of its own."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = save_sentencepiece_model(folder, MISTRAL_TEMPLATE, temperature=0)
    torch.manual_seed(0)
    save_tiny_model(folder / "weights", **TINY | {"vocab_size": 4000})
    (folder / "weights/model.safetensors").rename(folder / "model.safetensors")
    keys = "--api-key", "secret-one", "--api-key", "secret-two", "--admin-key", "secret-admin"
    names = "--served-model-name", "first", "--served-model-name", "second"
    web = "--allowed-host", "llm.example", "--allowed-origin", "https://app.example"
    with Server(folder, "--backend", "reference", *keys, *names, *web, key="secret-one") as server:
        server.pieces = pieces
        yield server
