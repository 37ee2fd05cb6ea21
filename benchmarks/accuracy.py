"""How far each precision's logprobs are from those of transformers in float32, on 10,240 tokens of prose.

python benchmarks/accuracy.py [MODEL [FOLDER]]

FOLDER holds the same model as `optimum-cli export openvino` wrote it, and needs `pip install openvino`.
"""

import sys
from pydoc_data.topics import topics

import torch
import transformers

from inflight import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, LENGTH = 10, 1024
PRECISIONS = {
    "default": {},
    "float16": {"dtype": "float16"},
    **{bits: {"quantization": bits} for bits in ("int8", "int4")},
}


def prose(name: str) -> torch.Tensor:
    text = " ".join(" ".join(topics.values()).split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(tokens[: PASSAGES * LENGTH]).view(PASSAGES, LENGTH)


def theirs(name: str, passages: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return logprobs_of(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), passages)


def logprobs_of(model: torch.nn.Module, passages: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([of_next_tokens(model(row[None]).logits, row) for row in passages])


def openvinos(folder: str, passages: torch.Tensor) -> torch.Tensor:
    import openvino

    model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU")
    rest = {"attention_mask": [[1] * LENGTH], "position_ids": [list(range(LENGTH))], "beam_idx": [0]}
    rest = {name: torch.tensor(each).numpy() for name, each in rest.items()}
    logits = (model.create_infer_request().infer({"input_ids": row[None].numpy(), **rest})[0] for row in passages)
    return torch.cat([of_next_tokens(torch.tensor(each), row) for each, row in zip(logits, passages, strict=True)])


def of_next_tokens(logits: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    return logits[0, :-1].float().log_softmax(-1).gather(1, row[1:, None])[:, 0]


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
    for folder in sys.argv[2:]:
        report("OpenVINO", openvinos(folder, passages), exact)
    for label, settings in PRECISIONS.items():
        report(label, ours(name, passages, settings), exact)
