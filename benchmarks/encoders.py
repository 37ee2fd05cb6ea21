"""Encoders against sentence-transformers, in one run, on texts of mixed length: agreement, and texts a second.

pip install sentence-transformers
python benchmarks/encoders.py [MODEL]
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import openai
from sentence_transformers import CrossEncoder, SentenceTransformer

from inflight import LLM

QUERY = "How does Python look up the name of a variable?"


def mixed_texts(count: int) -> list[str]:
    """Pieces of Python's manual, from 4 to 160 words. As in a search service, more are short than long."""
    words, draw = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values())), random.Random(0)
    spans = [(draw.randrange(len(words) - 160), int(4 * 40 ** draw.random())) for _ in range(count)]
    return [" ".join(words[start : start + length]) for start, length in spans]


def ways_to_encode(llm: LLM, client: openai.OpenAI) -> dict:
    """Each gives a row for each text. sentence-transformers sorts by length, so smaller batches pad less."""
    name = llm.settings.model
    if llm.front.config.head.reranks:
        theirs = CrossEncoder(name)

        def served(texts):
            answer = client.post("/rerank", body={"query": QUERY, "documents": texts}, cast_to=object)
            return [score for _, score in sorted((it["index"], it["relevance_score"]) for it in answer["results"])]

        return {
            "sentence_transformers": lambda texts: theirs.predict([(QUERY, text) for text in texts]),
            "sentence_transformers_batch_8": lambda texts: theirs.predict([(QUERY, it) for it in texts], batch_size=8),
            "python": lambda texts: [each.score for each in sorted(llm.rerank(QUERY, texts))],
            "http": served,
        }
    theirs = SentenceTransformer(name)

    def embedded(texts, **options):
        answer = client.embeddings.create(model=name, input=texts, extra_body={"overflow": "truncate"}, **options)
        return [each.embedding for each in answer.data]

    def floats(texts):  # without the client's checking of each number
        answer = client.post("/embeddings", body={"input": texts, "overflow": "truncate"}, cast_to=object)
        return [each["embedding"] for each in answer["data"]]

    return {
        "sentence_transformers": theirs.encode,
        "sentence_transformers_batch_8": lambda texts: theirs.encode(texts, batch_size=8),
        "python": lambda texts: [each.vector for each in llm.embed(texts, "truncate")],
        "http_base64": embedded,
        "http_floats": floats,
    }


def timed(way, texts: list[str]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    rows = way(texts)
    return time.perf_counter() - start, np.array(rows, np.float64)


def agreement(ours: np.ndarray, theirs: np.ndarray) -> dict:
    if ours.ndim == 1:
        return {"largest_difference": round(np.abs(ours - theirs).max(), 5)}
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return {"least_cosine": round(cosines.min(), 7)}


def compare(ways: dict, texts: list[str], rounds: int) -> None:
    alone = {name: statistics.median(timed(way, [QUERY])[0] for _ in range(30)) for name, way in ways.items()}
    runs = [{name: timed(way, texts) for name, way in ways.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(run[name][0] for run in runs) for name in ways}
    for name in ways:
        speed = {"texts_per_s": round(len(texts) / seconds[name]), "one_query_ms": round(1000 * alone[name], 1)}
        speed["times_as_fast"] = round(seconds["sentence_transformers"] / seconds[name], 2)
        print(json.dumps({"way": name} | speed | agreement(runs[0][name][1], runs[0]["sentence_transformers"][1])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    command = [sys.executable, "-m", "inflight", "serve", given.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            llm = LLM(given.model)
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            client = openai.OpenAI(base_url=url, api_key="none")
            compare(ways_to_encode(llm, client), mixed_texts(given.texts), given.rounds)
        finally:
            server.terminate()
