"""A model split over ranks, against transformers and against one process."""

import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import torch

from inflight import LLM, SamplingParams
from inflight.errors import InflightError
from inflight.kernels.ranks import RankGroup
from inflight.models.config import load_config
from inflight.models.loading import load_model
from inflight.models.settings import ModelSettings
from tests.engine.drafters.support import draft_at_random
from tests.models.checkpoints.test_checkpoints import UP, change_tensors
from tests.models.test_families import FAMILIES, VARIANTS
from tests.server.support import COMPLETIONS, ENDLESS, Server, events_of, wait_for
from tests.support import MODEL, make_batch, make_cache, save_tiny_model

TOKENS = torch.randint(3, 300, (20,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 2) for name in FAMILIES),
        ("biases", 3),
        ("phi3", 4),
        ("gpt2", 4),
        ("llama", 6),
        ("minimax_m2", 3),
        ("moonlight", 3),
    ],
)
def test_shards_give_the_logits_of_transformers(tmp_path, name, size):
    """6 heads on 2 key heads (6 for GPT-2) and 301 tokens: most of these splits are uneven. Threads play the ranks."""
    model_type, config = (FAMILIES | VARIANTS)[name]
    config = config | {"vocab_size": 301, "vocab_size_per_layer_input": 301}
    expected = save_tiny_model(tmp_path, model_type, **config)(TOKENS[None]).logits[0].detach()
    settings = ModelSettings(model=str(tmp_path), backend="reference")
    shards = [load_model(settings, load_config(settings), rank, size) for rank in range(size)]

    def logits(model):
        model.ranks.connect(str(tmp_path / "ranks"))
        cache, tables = make_cache(model, [[1, 0]])
        return model.logits(model.forward(make_batch([(0, 0, TOKENS.tolist())], tables, 16), cache))

    with ThreadPoolExecutor(size) as threads:
        for each in threads.map(logits, shards):
            torch.testing.assert_close(each, expected, atol=2e-4, rtol=1e-4)
    assert sum(model.cache_layout.shapes[0].heads for model in shards) == 6


def test_what_cannot_be_split_is_refused_by_name(tiny_model):
    with pytest.raises(InflightError, match=r"6 attention heads .* set --tp-size to 6 or less"):
        LLM(tiny_model, tp_size=7)
    with pytest.raises(InflightError, match="does not split an encoder"):
        LLM("sentence-transformers/all-MiniLM-L6-v2", tp_size=2)


def ranks_among(processes):
    return [each for each in processes if each.status() != "zombie" and ".ranks" in " ".join(each.cmdline())]


def test_two_ranks_answer_as_one_process_does_until_one_dies(monkeypatch):
    """The real model has 9 heads on 3 key heads. Its prompts are chunked, and drafts and a grammar pass through."""
    prompts = ["The capital of France is", "one two three four " * 12, "def fibonacci(n):"]
    greedy = {"max_tokens": 16, "temperature": 0}
    params = [SamplingParams(**greedy), SamplingParams(**greedy), SamplingParams(regex="[a-z ]+", **greedy)]
    settings = {"dtype": "float32", "max_num_tokens": 32}
    draft_at_random(monkeypatch)
    with LLM(MODEL, **settings) as llm:
        expected = [each.token_ids for each in llm.generate(prompts, params)]
    before = set(psutil.Process().children())
    with LLM(MODEL, tp_size=2, speculate="ngram", **settings) as llm:
        assert [each.token_ids for each in llm.generate(prompts, params)] == expected
        assert llm.loop.stats().accepted_draft_tokens
        (rank,) = ranks_among(set(psutil.Process().children()) - before)
        rank.kill()
        with pytest.raises(InflightError):
            llm.generate(prompts, params)


def test_a_fault_in_another_ranks_share_of_the_weights_is_named(tiny_model, tmp_path):
    folder, weight = shutil.copytree(tiny_model, tmp_path / "model"), torch.ones(136, 96)
    weight[-1, 0] = torch.nan
    change_tensors(folder, {UP: weight})
    with pytest.raises(InflightError, match=r"up_proj\.weight holds NaN"):
        LLM(str(folder), tp_size=2, backend="reference")


@pytest.mark.parametrize("ending", ["a failed step", "closing"])
def test_graphs_are_gone_before_the_group_is_aborted(tiny_model, monkeypatch, ending):
    """On GPUs, NCCL's abort blocks while a graph lives. These graphs are a stand-in that fails when it is used."""

    class Graphs:
        def pad(self, batch):
            raise RuntimeError("a CUDA error")

    llm = LLM(tiny_model, tp_size=2, backend="reference")
    llm.loop.runner._own._graphs = Graphs()
    graphs, alive_at_abort, caller = weakref.ref(llm.loop.runner._own._graphs), [], threading.current_thread()

    def abort(_):
        if threading.current_thread() is caller:
            alive_at_abort.append(graphs() is not None)

    monkeypatch.setattr(RankGroup, "abort", abort)
    if ending == "a failed step":
        with pytest.raises(InflightError):
            llm.generate([[5, 6]])
    else:
        llm.close()
    assert alive_at_abort and not any(alive_at_abort)
    llm.close()


@pytest.mark.slow
def test_a_dead_rank_fails_running_and_waiting_requests_and_ends_the_server(tiny_chat_model):
    with Server(tiny_chat_model, "--tp-size", 2, "--max-batch-size", 1) as server, ExitStack() as replies:
        (rank,) = ranks_among(server.engine.children())
        assert "on 2 ranks from cpu in bfloat16, with a cache of" in server.log()
        rank.suspend()  # rank 0 will be waiting for it, in the middle of a step
        try:
            opening = (server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) for _ in range(2))
            streams = list(map(replies.enter_context, opening))
            wait_for(lambda: server.http.get("/health").status_code == 503)
        finally:
            rank.kill()
        for stream in streams:
            assert "died" in events_of(stream.read().decode())[0]["error"]["message"]
        assert server.process.wait(60) == 1
        assert "rank" in server.log().lower()
