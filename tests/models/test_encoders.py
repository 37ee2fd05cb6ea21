"""Encoders against transformers on small random checkpoints, and how their inputs are batched."""

import asyncio
import json
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from inflight import LLM, AsyncEngine, InflightError, RequestError
from inflight.engine.frontend.encoders import EncoderFrontend
from inflight.engine.loop import Loop
from inflight.engine.runners.encoder import EncoderRunner
from inflight.models.config import load_config
from inflight.models.settings import ModelSettings
from tests.engine.stand_ins import Lagging
from tests.support import save_tiny_model

PAIRS = {"bert": "<s> $A </s> $B:1 </s>:1", "xlm-roberta": "<s> $A </s> </s> $B </s>"}
SCORER = "AutoModelForSequenceClassification"
TEXTS = [" ".join(f"w{(7 * word + length) % 290}" for word in range(length)) for length in (1, 14, 15, 35)]
POOLED = {"cls": lambda rows: rows[0], "mean": lambda rows: rows.mean(0), "max": lambda rows: rows.amax(0)}
POOLED["lasttoken"] = lambda rows: rows[-1]


def save_encoder(folder, family="bert", auto_class="AutoModel", files=(), **config):
    """Returns a function from a text, or a pair, to transformers' output."""
    words = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(296))]
    backend = Tokenizer(models.WordLevel(dict(zip(words, count())), "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    single = "<s> $A </s>" if family in PAIRS else "$A </s>"
    backend.post_processor = processors.TemplateProcessing(single, PAIRS.get(family), [("<s>", 0), ("</s>", 2)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.save_pretrained(folder)
    config = {"pad_token_id": 1, "type_vocab_size": 2 if family == "bert" else 1, "num_labels": 1, **config}
    model = save_tiny_model(
        folder, family, auto_class=auto_class, **({"num_key_value_heads": None} if family in PAIRS else {}) | config
    )
    write(folder, dict(files))
    return torch.no_grad()(lambda *texts: model(**tokenizer(*texts, return_token_type_ids=True, return_tensors="pt")))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def modules(*kinds, **pooling):
    listed = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", *kinds)]
    return {"modules.json": listed, "Pooling/config.json": pooling}


def embedded(llm, texts=TEXTS):
    return torch.tensor([list(each.vector) for each in llm.embed(texts)])


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("family", PAIRS)
def test_embeddings_and_scores_match_transformers(tmp_path, family, backend):
    oracle = save_encoder(tmp_path / "embedder", family)
    expected = torch.stack([oracle(text).last_hidden_state[0].mean(0) for text in TEXTS])
    llm = LLM(tmp_path / "embedder", backend=backend, dtype="float32")
    torch.testing.assert_close(embedded(llm), expected, atol=1e-4, rtol=0)

    oracle = save_encoder(tmp_path / "reranker", family, SCORER)
    ranking = LLM(tmp_path / "reranker", backend=backend, dtype="float32").rerank("w3 w4", TEXTS[:2])
    expected = {index: oracle("w3 w4", text).logits.sigmoid().item() for index, text in enumerate(TEXTS[:2])}
    assert dict(ranking) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("pooling", "spelling"),
    [
        ("cls", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}),
        ("max", {"pooling_mode": "max"}),
        ("lasttoken", {"pooling_mode": "lasttoken"}),
        ("mean", {"pooling_mode": ["mean"]}),
    ],
)
def test_pooling_and_case_follow_the_checkpoint(tmp_path, pooling, spelling):
    files = modules("Pooling", "Normalize", **spelling) | {"sentence_bert_config.json": {"do_lower_case": True}}
    oracle = save_encoder(tmp_path, files=files)
    expected = torch.stack([POOLED[pooling](oracle(text).last_hidden_state[0]) for text in TEXTS])
    ours = embedded(LLM(tmp_path, dtype="float32"), [text.upper() for text in TEXTS])
    torch.testing.assert_close(ours, torch.nn.functional.normalize(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "pooling", "backend", "config"),
    [
        ("qwen3", "lasttoken", "cpu", {"head_dim": 32}),
        ("qwen3", "lasttoken", "triton", {"head_dim": 32, "num_hidden_layers": 1}),
        ("mistral", "lasttoken", "reference", {"sliding_window": 9}),
        ("qwen2", "mean", "cpu", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ],
)
def test_a_decoder_with_a_pooling_module_embeds(tmp_path, family, pooling, backend, config):
    flag = {"pooling_mode_lasttoken" if pooling == "lasttoken" else "pooling_mode_mean_tokens": True}
    oracle = save_encoder(tmp_path, family, files=modules("Pooling", "Normalize", **flag), **config)
    if family == "qwen3":  # as Qwen3-Embedding's, though it has no output matrix
        stored = json.loads((tmp_path / "config.json").read_text())
        write(tmp_path, {"config.json": stored | {"architectures": ["Qwen3ForCausalLM"]}})
    expected = torch.stack([POOLED[pooling](oracle(text).last_hidden_state[0]) for text in TEXTS])
    llm = LLM(tmp_path, backend=backend, dtype="float32", max_seq_len=40)
    ours = embedded(llm)
    torch.testing.assert_close(ours, torch.nn.functional.normalize(expected), atol=1e-5, rtol=0)
    assert backend != "cpu" or torch.equal(embedded(llm, TEXTS[2])[0], ours[2])


@pytest.mark.parametrize("family", PAIRS)
def test_a_pretraining_checkpoint_embeds_up_to_its_last_position(tmp_path, family):
    oracle = save_encoder(
        tmp_path, family, "AutoModelForMaskedLM", output_hidden_states=True, max_position_embeddings=39
    )
    llm, text = LLM(tmp_path, dtype="float32"), TEXTS[-1] + " w1 w2" * (family == "bert")
    torch.testing.assert_close(embedded(llm, text), oracle(text).hidden_states[-1].mean(1), atol=1e-4, rtol=0)
    with pytest.raises(RequestError, match="maximum context length"):
        llm.embed(text + " w1")


def test_the_first_berts_names_for_norms_are_read(tmp_path):
    save_encoder(tmp_path)
    expected, path = embedded(LLM(tmp_path)), tmp_path / "model.safetensors"
    tensors = {name.replace("Norm.weight", "Norm.gamma"): each.clone() for name, each in load_file(path).items()}
    save_file({name.replace("Norm.bias", "Norm.beta"): each for name, each in tensors.items()}, path)
    assert torch.equal(embedded(LLM(tmp_path)), expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type 'relative_key'"),
        ({"is_decoder": True}, "is_decoder True"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({"auto_class": SCORER, "num_labels": 3}, "num_labels 3"),
        ({"auto_class": SCORER, "sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, "activation_fn 'Tanh'"),
        ({"files": modules("Pooling", "Dense", pooling_mode="cls")}, "module 'Dense' in modules.json"),
        ({"files": modules("Pooling", pooling_mode_weightedmean_tokens=True)}, "pooling_mode 'weightedmean_tokens'"),
        ({"files": modules("Pooling", pooling_mode=["cls", "mean"])}, "pooling_mode 'cls and mean'"),
        ({"files": modules()}, "modules.json"),
        ({"family": "qwen3", "files": modules("Pooling", "Dense", pooling_mode="cls")}, "module 'Dense'"),
        ({"family": "qwen2", "is_causal": False, "files": modules("Pooling", pooling_mode="mean")}, "is_causal False"),
        ({"family": "mpnet", "files": modules("Pooling", pooling_mode="mean")}, "model_type 'mpnet'"),
        ({"files": {"config_sentence_transformers.json": {"default_prompt_name": "query"}}}, "default_prompt_name"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, words):
    save_encoder(tmp_path, **changes)
    write(tmp_path, {"config.json": json.loads((tmp_path / "config.json").read_text()) | changes})
    with pytest.raises(InflightError, match=words):
        load_config(ModelSettings(model=str(tmp_path)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_encoder(folder, files={"sentence_bert_config.json": {"max_seq_length": 200}})
    return folder


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"max_num_tokens": 40}, 40),
        ({"max_batch_size": 1, "kv_cache_tokens": 16}, 200),
        ({"max_seq_len": 512}, 512),
        ({"policy": "static-batch", "chunking": "equal"}, 200),
    ],
)
def test_settings_move_the_window_and_never_a_bit(folder, settings, window):
    llm = LLM(folder, **settings)
    assert llm.front.limits.max_seq_len == window
    assert torch.equal(embedded(llm, TEXTS * 3), embedded(LLM(folder), TEXTS * 3))


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_newcomer_does_not_wait_out_all_the_inputs_of_an_earlier_call(tmp_path, task, monkeypatch):
    save_encoder(tmp_path, auto_class=SCORER if task == "rerank" else "AutoModel")

    async def at_once(work, *arguments, **named):  # so that the calls are queued in their order
        return work(*arguments, **named)

    async def main():
        async with AsyncEngine(tmp_path, backend="reference", max_batch_size=8) as engine:
            monkeypatch.setattr(asyncio, "to_thread", at_once)
            ask = engine.embed if task == "embed" else lambda texts: engine.rerank("w1", texts)
            earlier = asyncio.create_task(ask(["w2"] * 1600))
            await asyncio.sleep(0)
            await ask(["w3"])
            assert engine.stats.steps < 1600 / 8
            earlier.cancel()

    asyncio.run(main())


def test_steps_may_overlap_as_on_a_gpu(folder):
    llm = LLM(folder, max_batch_size=2)
    expected = embedded(llm, TEXTS * 3)
    llm._loop = Loop(llm.settings, EncoderRunner(llm.loop.runner.model, llm.settings, Lagging()))
    assert llm.loop.runner.depth == 2 and torch.equal(embedded(llm, TEXTS * 3), expected)


@pytest.mark.parametrize("words", [1, 198])
def test_a_queue_between_17_and_255_runs_only_preferred_batches(folder, words):
    llm = LLM(folder, preferred_batch_size=(8, 16), max_queue_delay_ms=3_600_000)
    waiting = 0
    for held in [17, 18, 23, 24, 31, 33, 64, 127, 128, 129, 144, 254, 255, *[17] * 16]:
        for choice in EncoderFrontend(llm.front, "refuse").embed(["w1 " * words] * (held - waiting), None).choices:
            llm.loop.add(choice.request)
        waiting = max(held, waiting)
        ran = len(llm.loop.step())
        assert ran in (8, 16)
        waiting -= ran
    assert waiting == llm.loop.stats().waiting == 1 and not llm.loop.step()
