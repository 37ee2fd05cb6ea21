"""The kernels against the reference kernels, and the engine against transformers."""

import random
import tempfile
from dataclasses import replace
from typing import Any

import torch

from inflight.check.subject import Rows, Subject
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.params import SamplingParams
from inflight.scheduler.request import Request, Update
from inflight.scheduler.settings import SchedulingSettings

VOCABULARY = 1000
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.07,
}
# The allowed mean error of a logprob. A wrong mask or a stale input gives about 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}
QUANTIZED_TOLERANCE = 0.5


def _variants(subject: Subject) -> dict[str, dict[str, Any]]:
    if subject.triton:
        return subject.precisions() | {"batch-invariant": {"batch_invariant": True}}
    return subject.precisions()


def against_reference(subject: Subject) -> Rows:
    for variant, changes in _variants(subject).items():
        model = subject.one_layer(**changes)
        for kernel, error in model.kernel_errors(model.kernels.block_size).items():
            yield {"variant": variant, "kernel": kernel, "error / allowed": error, "faults": "wrong" * (error > 1)}


def against_transformers(subject: Subject) -> Rows:
    """Mixed steps, chunks and a shared prefix, with whatever graphs and overlap the device has."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    oracle = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).requires_grad_(False)
    requests = _requests(48 if subject.gpu else 8)
    with tempfile.TemporaryDirectory() as folder:
        oracle.save_pretrained(folder)
        for variant, changes in _variants(subject).items():
            model = replace(subject.settings, model=folder, random_weights=False, **changes)
            scheduling = SchedulingSettings(max_num_tokens=128, max_batch_size=64, kv_cache_tokens=1 << 15)
            runner = ModelRunner(model, scheduling)
            answers = _answers(Loop(scheduling, runner), requests)
            error = max(_logprob_error(oracle, request, answers[request.id]) for request in requests)
            options = runner.model.kernels.options
            rough = options.quantization or options.kv_cache_dtype == "fp8"
            faults = "wrong" * (not error <= (QUANTIZED_TOLERANCE if rough else TOLERANCES[options.dtype]))
            if options.batch_invariant:
                alone = _answers(Loop(scheduling, runner), requests[-1:])
                faults += "" if alone.items() <= answers.items() else " not invariant"
            yield {"variant": variant, "requests": len(requests), "worst mean logprob error": error, "faults": faults}


def _requests(count: int) -> list[Request]:
    rng = random.Random(0)
    tokens = range(VOCABULARY)
    prefix = rng.choices(tokens, k=300)
    return [
        Request(
            id=str(index),
            prompt=prefix * (index % 4 > 0) + rng.choices(tokens, k=rng.randint(1, 40)),
            max_tokens=rng.randint(16, 48),
            params=SamplingParams(temperature=index % 2, top_p=0.9, logprobs=0),
            seed=index,
        )
        for index in range(count)
    ]


def checked_step(loop: Loop) -> list[Update]:
    updates = loop.step()
    if error := next((update.error for update in updates if update.error), None):
        raise error
    return updates


def _answers(loop: Loop, requests: list[Request]) -> dict[str, list[tuple[int, float]]]:
    """Each request's tokens, with their logprobs."""
    answers: dict[str, list[tuple[int, float]]] = {request.id: [] for request in requests}
    for request in requests:
        loop.add(request)
    while loop.has_work:
        for update in checked_step(loop):
            answers[update.id] += zip(update.tokens, (each.value for each in update.logprobs), strict=True)
    return answers


def _logprob_error(oracle: Any, request: Request, answer: list[tuple[int, float]]) -> float:
    tokens, ours = zip(*answer, strict=True)
    logits = oracle(torch.tensor([[*request.prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]
    theirs = logits.log_softmax(-1)[torch.arange(len(tokens)), torch.tensor(tokens)]
    return float((theirs - torch.tensor(ours)).abs().mean().nan_to_num(torch.inf))
