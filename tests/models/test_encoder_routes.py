"""/v1/embeddings and /v1/rerank on real models, through a real server."""

import asyncio
import base64
import subprocess
import sys

import httpx
import numpy as np
import openai
import pytest
import torch

from inflight import LLM, AsyncEngine
from tests.models.oracles import E5, EMBEDDER, RERANKER, TEXTS, assert_alike, mean_embedding, score, tokenizer_of
from tests.server.support import CHAT, COMPLETIONS, HELLO, Server, wait_for
from tests.support import MODEL

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
QUERY = "How many people live in Berlin?"
SCORE_ERROR = 0.01  # of logits that run from -11 to 11
LONG = " ".join(f"Item {number} is here." for number in range(1000))


def vectors(answer):
    return [each["embedding"] for each in answer["data"]]


def test_embeddings_match_as_floats_and_as_base64(embedder):
    assert len(TEXTS) > 2 * 4  # the server's seats
    floats = embedder.post(EMBEDDINGS, input=TEXTS)
    assert_alike(vectors(floats), [mean_embedding(EMBEDDER, text) for text in TEXTS])
    assert [each["index"] for each in floats["data"]] == list(range(len(TEXTS)))
    assert floats["usage"]["total_tokens"] == sum(map(len, tokenizer_of(EMBEDDER)(TEXTS).input_ids))
    coded = vectors(embedder.post(EMBEDDINGS, input=TEXTS, encoding_format="base64"))
    assert [np.frombuffer(base64.b64decode(each), "<f4").tolist() for each in coded] == vectors(floats)
    assert [each.embedding for each in embedder.openai.embeddings.create(model=EMBEDDER, input=TEXTS).data] == vectors(
        floats
    )


def test_e5_matches_from_python():
    texts = [f"passage: {text}" for text in TEXTS[:4]]
    assert_alike([each.vector for each in LLM(E5).embed(texts)], [mean_embedding(E5, text) for text in texts])


def test_an_embedding_has_the_same_bits_alone_in_company_and_from_ids(embedder):
    together = vectors(embedder.post(EMBEDDINGS, input=TEXTS))
    assert [vectors(embedder.post(EMBEDDINGS, input=text))[0] for text in TEXTS] == together
    ids = tokenizer_of(EMBEDDER)(TEXTS).input_ids
    assert vectors(embedder.post(EMBEDDINGS, input=ids)) == together
    assert vectors(embedder.post(EMBEDDINGS, input=ids[0])) == together[:1]


def test_dimensions_shorten_an_embedding_and_keep_its_length(embedder):
    expected = torch.nn.functional.normalize(mean_embedding(EMBEDDER, "Hello")[:50], dim=0)
    assert_alike(vectors(embedder.post(EMBEDDINGS, input="Hello", dimensions=50)), [expected])


def test_the_window_is_the_trained_one_to_the_token(embedder):
    assert embedder.post(EMBEDDINGS, input="a " * 254)["usage"]["prompt_tokens"] == 256
    error = embedder.refusal(EMBEDDINGS, input=["fine", "a " * 255])
    assert error["code"] == "context_length_exceeded" and "256 tokens, and input 1 has at least 257" in error["message"]


@pytest.mark.parametrize(
    ("asked", "length"),
    [({"overflow": "truncate"}, 256), ({"truncate": True}, 256)]
    + [({"truncate_prompt_tokens": given}, length) for given, length in [(-1, 256), (20, 20), (999, 256)]],
)
def test_a_long_input_is_cut_on_request(embedder, asked, length):
    expected = mean_embedding(EMBEDDER, LONG, truncation=True, max_length=length)
    answer = embedder.post(EMBEDDINGS, input=[LONG, " " * 50_000 + LONG], **asked)
    assert_alike(vectors(answer), [expected] * 2)
    assert answer["usage"]["prompt_tokens"] == 2 * length


def test_a_long_input_is_split_into_more_windows_than_a_batch_or_a_request_holds(embedder):
    whole = tokenizer_of(EMBEDDER)(LONG).input_ids
    windows = [[whole[0], *whole[1:-1][start : start + 254], whole[-1]] for start in range(0, len(whole) - 2, 254)]
    assert len(windows) > 20
    answer = embedder.post(EMBEDDINGS, input=["Hello", LONG, "Bye"], overflow="split")
    places = [(each["index"], each["window"]) for each in answer["data"]]
    assert places == [(0, 0), *((1, window) for window in range(len(windows))), (2, 0)]
    assert_alike(vectors(answer), [mean_embedding(EMBEDDER, each) for each in ["Hello", *windows, "Bye"]])


def test_a_client_that_hangs_up_leaves_no_work_behind(embedder):
    before = embedder.metric("inflight_steps_total")
    with embedder.send(EMBEDDINGS, input="a " * 254 * 1000, overflow="split"):
        wait_for(lambda: embedder.metric("inflight_steps_total") > before)
    wait_for(lambda: any(each["reason"] == "abort" for each in embedder.logged("finished")))
    embedder.wait_until_idle()
    assert embedder.metric("inflight_steps_total") - before < 1000 / 4 / 2


def test_rerank_scores_match_and_come_best_first(reranker):
    documents = [*TEXTS, ""]
    results = reranker.post(RERANK, query=QUERY, documents=documents)["results"]
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(scores, reverse=True) and results[0]["index"] == 1
    assert sorted(each["index"] for each in results) == list(range(len(documents)))
    assert all(each["document"]["text"] == documents[each["index"]] for each in results)
    assert scores == pytest.approx([score(QUERY, each["document"]["text"]) for each in results], abs=SCORE_ERROR)
    as_objects = [{"text": text} for text in documents]
    assert reranker.post(RERANK, query=QUERY, documents=as_objects, top_n=2)["results"] == results[:2]
    for path in "/rerank", "/v2/rerank":
        assert reranker.post(path, query=QUERY, documents=documents)["results"] == results


@pytest.mark.parametrize(("query", "document"), [(50, 9000), (9000, 50), (1500, 1600), (1600, 1500)])
def test_a_long_pair_is_cut_as_transformers_cuts_it(reranker, query, document):
    pair = {"query": LONG[:query], "documents": [LONG[-document:]]}
    assert reranker.refusal(RERANK, **pair)["code"] == "context_length_exceeded"
    (result,) = reranker.post(RERANK, **pair, overflow="truncate")["results"]
    assert result["relevance_score"] == pytest.approx(score(pair["query"], *pair["documents"]), abs=SCORE_ERROR)


def test_a_split_document_is_as_good_as_its_best_window(reranker):
    filler = "a " * (512 - len(tokenizer_of(RERANKER)([QUERY], [""]).input_ids[0]))
    answer = reranker.post(RERANK, query=QUERY, documents=["Hello", filler + TEXTS[1]], overflow="split")
    assert [each["index"] for each in answer["results"]] == [1, 0]
    assert answer["results"][0]["relevance_score"] == pytest.approx(score(QUERY, TEXTS[1]), abs=SCORE_ERROR)


def test_the_async_engine_gives_what_the_server_gives(reranker):
    async def rerank():
        async with AsyncEngine(RERANKER) as engine:
            return await engine.rerank(QUERY, TEXTS, top_n=3)

    results = reranker.post(RERANK, query=QUERY, documents=TEXTS, top_n=3)["results"]
    assert asyncio.run(rerank()) == [(each["index"], each["relevance_score"]) for each in results]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ["a", ""]}, "Input 1 is empty"),
        (EMBEDDINGS, {"input": [[]]}, "Input 0 is empty"),
        (EMBEDDINGS, {"input": ["a", 5]}, "must be text"),
        (EMBEDDINGS, {"input": {"a": 1}}, "must be text"),
        (EMBEDDINGS, {"input": [101, 99999, 102]}, "outside the vocabulary"),
        (EMBEDDINGS, {"input": [[101, [5], 102]]}, "has a list"),
        (EMBEDDINGS, {"input": [9906, 1917]}, "not in this model's token ids"),
        (EMBEDDINGS, {"input": ["a"] * 21}, "--max-prompts"),
        (EMBEDDINGS, {"input": "word " * 1_000_000}, "maximum context length"),
        (EMBEDDINGS, {"input": "a", "dimensions": 385}, "from 1 to 384"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        (RERANK, {"query": "", "documents": ["a"]}, "query is empty"),
        (RERANK, {"query": "a", "documents": []}, "documents"),
        (RERANK, {"query": "a", "documents": [5]}, "documents"),
        (RERANK, {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        (RERANK, {"query": "a " * 400, "documents": [LONG], "overflow": "split"}, "never split"),
    ],
)
def test_bad_input_is_refused_by_name(embedder, reranker, path, body, words):
    assert words in (embedder if path == EMBEDDINGS else reranker).refusal(path, **body)["message"]


def test_a_route_of_another_kind_of_model_names_the_right_one(embedder, reranker):
    assert EMBEDDINGS in embedder.refusal(RERANK, query="a", documents=["b"])["message"]
    assert EMBEDDINGS in embedder.refusal(CHAT, messages=HELLO)["message"]
    assert RERANK in reranker.refusal(COMPLETIONS, prompt="a")["message"]
    assert EMBEDDER in embedder.refusal(EMBEDDINGS, 404, model="other", input="a")["message"]


def test_chatqna_answers_from_the_documents(embedder, reranker, tmp_path, unused_port):
    for number in range(8):
        (tmp_path / f"{number}.md").write_text(f"Shelf {number} of the library holds books about gardening.")
    (tmp_path / "ferry.txt").write_text("\ufeffThe ferry to the island\r\n\r\nis called Marigold.\r\n")
    question = {"messages": [{"role": "user", "content": "What is the ferry called?"}], "temperature": 0}
    with Server(MODEL) as generator:
        assert "text generation" in generator.refusal(EMBEDDINGS, input="a")["message"]
        urls = "--embedder", embedder.url, "--reranker", reranker.url, "--generator", generator.url
        command = [sys.executable, "examples/chatqna/app.py", tmp_path, *urls, "--port", str(unused_port)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as app:
            try:
                assert any("running on" in line for line in app.stderr)
                url = f"http://127.0.0.1:{unused_port}/v1"
                with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                    (model,) = client.models.list()
                    chunks = client.chat.completions.create(model=model.id, max_tokens=24, stream=True, **question)
                    assert "Marigold" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
                refusal = httpx.post(f"{url}/chat/completions", json=question | {"top_p": 7}, timeout=60)
                assert refusal.status_code == 400 and "top_p" in refusal.text
            finally:
                app.kill()


def test_a_huge_input_takes_memory_in_proportion_to_the_window(embedder):
    before = embedder.peak_memory()
    text = " " * 6200 + "!" * 4_000_000
    assert embedder.refusal(EMBEDDINGS, input=text)["code"] == "context_length_exceeded"
    assert vectors(embedder.post(EMBEDDINGS, input=text, overflow="truncate")) == vectors(
        embedder.post(EMBEDDINGS, input="!" * 254)
    )
    assert "--max-answer-bytes" in embedder.refusal(EMBEDDINGS, input=text, overflow="split")["message"]
    assert embedder.peak_memory() - before < 300 << 20
