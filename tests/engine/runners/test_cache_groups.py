"""A model with five windowed layers in six, through the real scheduler and runner."""

import random

import pytest
import torch

from inflight.engine.forward import graphs
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from inflight.params import SamplingParams
from inflight.scheduler.request import Request
from inflight.scheduler.settings import SchedulingSettings
from tests.engine.runners.test_gpu import frozen_runner
from tests.models.test_families import with_config
from tests.scheduler.harness import drain
from tests.support import save_tiny_model

WINDOW = 6
SETTINGS = SchedulingSettings(
    max_num_tokens=32, max_batch_size=8, block_size=4, kv_cache_tokens=72, policy="max-utilization"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    config = {"num_hidden_layers": 6, "head_dim": 16, "sliding_window": WINDOW, "max_position_embeddings": 1024}
    return folder, save_tiny_model(folder, "gemma3_text", **config).requires_grad_(False)


def test_three_times_as_many_requests_run_at_once_in_the_same_bytes(saved, tmp_path):
    def most_running(name, **config):
        (folder := tmp_path / name).mkdir()
        with_config(saved[0], folder, {"sliding_window": 128, **config})
        settings = SchedulingSettings(kv_cache_tokens=8192, max_num_tokens=256, policy="guaranteed-no-evict")
        runner = ModelRunner(ModelSettings(model=str(folder)), settings)
        loop, rng, most = Loop(settings, runner), random.Random(0), 0
        for index in range(28):
            loop.add(Request(id=str(index), prompt=rng.choices(range(300), k=924), max_tokens=100))
        while loop.has_work:
            assert not any(update.error for update in loop.step())
            most = max(most, loop.stats().running)
        return most, runner.limits.blocks * runner.model.cache_layout.block_bytes(runner.model.kernels, 16)

    (whole, whole_bytes), (windowed, windowed_bytes) = (
        most_running("whole", layer_types=["full_attention"] * 6),
        most_running("windowed"),
    )
    assert whole_bytes == windowed_bytes and whole == 8 and windowed >= 3 * whole


def assert_like_transformers(runner, oracle):
    loop, rng = Loop(SETTINGS, runner), random.Random(0)
    prefix, params = rng.choices(range(300), k=8 * WINDOW), SamplingParams(logprobs=20)
    # The short prompts grow until the newest long one is paused.
    prompts = [prefix, [3], [4], [5], *([*prefix, token] for token in (6, 7, 8))]
    requests = [
        Request(id=str(at), prompt=each, max_tokens=10 if at else 1, params=params, seed=at)
        for at, each in enumerate(prompts)
    ]
    updates = []
    for wave in requests[:1], requests[1:]:
        for request in wave:
            loop.add(request)
        updates += drain(loop)
    for request in requests:
        tokens = [token for update in updates if update.id == request.id for token in update.tokens]
        tops = [each.top for update in updates if update.id == request.id for each in update.logprobs]
        ids, ours = torch.tensor(tops).unbind(-1)
        theirs = oracle(torch.tensor([[*request.prompt, *tokens[:-1]]])).logits[0, -len(tokens) :].log_softmax(-1)
        torch.testing.assert_close(ours, theirs.gather(1, ids.long()), atol=2e-4, rtol=0)
    stats = loop.stats()
    assert runner.limits.windows == (0, *[WINDOW] * 5) and stats.pauses and stats.cached_tokens >= len(prefix)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_logprobs_are_transformers_through_chunks_pauses_and_prefix_hits(saved, backend):
    model = load_model(ModelSettings(model=str(saved[0]), backend=backend, dtype="float32"))
    assert_like_transformers(ModelRunner(model, SETTINGS), saved[1])


@pytest.mark.slow
def test_the_same_holds_for_triton_kernels_in_frozen_graphs(saved, monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (8,))
    assert_like_transformers(frozen_runner(str(saved[0]), SETTINGS), saved[1])
