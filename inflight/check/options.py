"""Sampling options and structured output through the whole engine. Each answer is judged by its own logprobs."""

import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from inflight.check.correctness import save_model, small_engine
from inflight.check.subject import Rows, Subject
from inflight.engine.outputs import Output, TokenLogprob
from inflight.params import SamplingParams

PROMPTS, TOKENS, EOS = 8, 24, 256
SLACK = 1e-3  # for rounding in a logprob
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


def _each_token(holds: Callable[[TokenLogprob], bool]) -> Callable[[Output], bool]:
    """And some token must be other than the likeliest, or a greedy answer would pass."""
    return lambda answer: all(map(holds, answer.logprobs)) and any(it.value < it.top[0][1] for it in answer.logprobs)


def _weight_before(token: TokenLogprob) -> float:
    """The probability of the likelier tokens, among the 20 likeliest."""
    weights = [(value > token.value + SLACK, math.exp(value)) for _, value in token.top]
    return sum(weight for likelier, weight in weights if likelier) / sum(weight for _, weight in weights)


def _best_after_penalties(answer: Output) -> bool:
    for index, token in enumerate(answer.logprobs):
        counts = Counter(answer.token_ids[:index])
        scores = {id: value - counts[id] - (id in counts) for id, value in (*token.top, (token.token, token.value))}
        if scores[token.token] < max(scores.values()) - SLACK:
            return False
    return True


# What is asked for, and what must hold of the answer.
CASES: dict[str, tuple[dict[str, Any], Callable[[Output], bool]]] = {
    "greedy": ({"temperature": 0}, lambda answer: all(it.value >= it.top[0][1] - SLACK for it in answer.logprobs)),
    "top_k": ({"top_k": 3}, _each_token(lambda it: it.value >= it.top[2][1] - SLACK)),
    "top_p": ({"top_k": 20, "top_p": 0.7}, _each_token(lambda it: _weight_before(it) < 0.7 + SLACK)),
    "min_p": ({"min_p": 0.2}, _each_token(lambda it: it.value >= it.top[0][1] + math.log(0.2) - SLACK)),
    "penalties": ({"temperature": 0, "frequency_penalty": 1, "presence_penalty": 1}, _best_after_penalties),
    "logit_bias, min_tokens": (
        {"logit_bias": {EOS: 100}, "min_tokens": 5, "ignore_eos": False},
        lambda answer: answer.token_ids[5:] == [EOS],
    ),
    "regex": ({"regex": "[0-9]{3}-[a-f]{4}"}, lambda answer: bool(re.fullmatch("[0-9]{3}-[a-f]{4}", answer.text))),
    "json_schema": (
        {"json_schema": SCHEMA, "max_tokens": 200},
        lambda answer: json.loads(answer.text) in [{"a": a, "b": b} for a in "xy" for b in (True, False)],
    ),
}


def sampling(subject: Subject) -> Rows:
    """All the cases share their steps."""
    usual: dict[str, Any] = {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 20}
    params = [SamplingParams(**usual | asked, seed=seed) for asked, _ in CASES.values() for seed in range(PROMPTS)]
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, "llama", tokenizer=True)
        with small_engine(subject, folder) as llm:
            answers: Sequence[Output] = llm.generate([f"Prompt {index}" for index in range(len(params))], params)
    for index, (case, (_, holds)) in enumerate(CASES.items()):
        right = sum(map(holds, answers[index * PROMPTS :][:PROMPTS]))
        yield {"option": case, "requests": PROMPTS, "right": right, "faults": "wrong" * (right < PROMPTS)}
