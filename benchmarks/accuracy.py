"""How far each precision's logprobs are from those of transformers in float32, on 10,240 tokens of prose.

python benchmarks/accuracy.py [MODEL]
"""

import sys
from pydoc_data.topics import topics

import torch
import transformers

from inflight import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, LENGTH = 10, 1024
PRECISIONS = {"default": {}, "float16": {"dtype": "float16"}, "int8": {"quantization": "int8"}}


def prose(name: str) -> torch.Tensor:
    text = " ".join(" ".join(topics.values()).split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(tokens[: PASSAGES * LENGTH]).view(PASSAGES, LENGTH)


def theirs(name: str, passages: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return logprobs_of(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), passages)


def logprobs_of(model: torch.nn.Module, passages: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        each = (model(row[None]).logits[0, :-1].float().log_softmax(-1).gather(1, row[1:, None]) for row in passages)
        return torch.cat(list(each))[:, 0]


def ours(name: str, passages: torch.Tensor, settings: dict) -> torch.Tensor:
    with LLM(name, **settings) as llm:
        answers = llm.generate(passages.tolist(), SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([each.value for answer in answers for each in answer.prompt_logprobs[1 - LENGTH :]])


def report(label: str, logprobs: torch.Tensor, exact: torch.Tensor) -> None:
    error, perplexity = (logprobs - exact).abs().mean(), (exact - logprobs).mean().expm1()
    print(f"{label:24} mean logprob error {error:.4f}   perplexity {perplexity:+.2%}", flush=True)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    passages = prose(name)
    exact = theirs(name, passages, torch.float32)
    report("transformers, bfloat16", theirs(name, passages, torch.bfloat16), exact)
    for label, settings in PRECISIONS.items():
        report(label, ours(name, passages, settings), exact)
