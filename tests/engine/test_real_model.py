"""The whole engine against transformers."""

import itertools
import json
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from inflight import LLM, SamplingParams
from tests.support import MODEL

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
PROSE = " ".join(" ".join(topics.values()).split())
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8,",
    "Der schnelle braune Fuchs",
    "春はあけぼの。",
    "SELECT name FROM users WHERE",
    "Q: Why is the sky blue?\nA:",
    "To boil an egg, first",
    "I",
    *(
        PROSE[start : start + length]
        for start, length in zip(range(0, 70_000, 10_000), range(80, 800, 110), strict=True)
    ),
    *(PROSE[:length] for length in (200, 330, 331)),  # these share a prefix
]


@pytest.fixture(scope="module")
def oracle():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def greedy_tokens(oracle):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    answers = []
    for prompts in PROMPTS[:10], PROMPTS[10:]:  # apart, to spare the short ones their padding
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        answers += oracle.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=[])[:, -12:].tolist()
    return answers


@pytest.mark.parametrize(
    ("budget", "seats", "block_size"),
    [(64, 7, 5), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(512, 20, 16), (23, 12, 64)])],
)
def test_float32_greedy_tokens_equal_transformers_in_mixed_steps(greedy_tokens, tmp_path, budget, seats, block_size):
    log = tmp_path / "steps.jsonl"
    budgets = {"max_num_tokens": budget, "max_batch_size": seats, "block_size": block_size}
    with LLM(MODEL, dtype="float32", step_log=log, **budgets) as llm:
        assert [list(answer.token_ids) for answer in llm.generate(PROMPTS, GREEDY)] == greedy_tokens
    steps = [row for row in map(json.loads, log.read_text().splitlines()) if "context" in row]
    assert any(step["context"] and step["generation"] for step in steps)
    for step in steps:
        assert sum(step["context"].values()) + len(step["generation"]) <= budget
        assert len(step["context"]) + len(step["generation"]) <= seats


def test_the_default_errs_less_than_bfloat16_and_int8_little_more(oracle):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(PROSE[:2000], return_tensors="pt").input_ids[:, :300]

    def theirs(model):
        with torch.no_grad():
            return model(tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[:, 1:].T)[:, 0]

    def ours(**settings):
        with LLM(MODEL, **settings) as llm:
            (answer,) = llm.generate(tokens.tolist(), SamplingParams(max_tokens=0, prompt_logprobs=0))
        return torch.tensor([each.value for each in answer.prompt_logprobs[-299:]])

    exact = theirs(oracle)
    allowed = (
        (theirs(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)) - exact).abs().mean()
    )
    assert (ours() - exact).abs().mean() < allowed
    assert (ours(quantization="int8") - exact).abs().mean() < 3 * allowed


def test_a_tiny_model_gives_the_same_tokens_on_every_backend(tiny_model):
    prompts = [list(range(3, 3 + length)) for length in (1, 9, 40)]
    params = [GREEDY, GREEDY, SamplingParams(max_tokens=12, seed=1, top_k=50, ignore_eos=True)]
    answers = []
    for backend in "reference", "cpu", "triton":
        with LLM(tiny_model, backend=backend, dtype="float32", max_num_tokens=16, kv_cache_tokens=512) as llm:
            answers.append([answer.token_ids for answer in llm.generate(prompts, params)])
    assert answers[0] == answers[1] == answers[2]
    assert len(set(itertools.chain(*answers[0]))) > 10
