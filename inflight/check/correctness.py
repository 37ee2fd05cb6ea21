"""The kernels against the reference kernels, and the engine against transformers."""

import random
import tempfile
from dataclasses import asdict, replace
from typing import Any

import torch

from inflight.check.subject import Row, Rows, Subject
from inflight.engine.llm import LLM
from inflight.engine.loop import Loop
from inflight.engine.runners.model import ModelRunner
from inflight.errors import InflightError
from inflight.models.families import FAMILIES
from inflight.models.settings import ModelSettings
from inflight.params import SamplingParams
from inflight.scheduler.request import Request, Update
from inflight.scheduler.settings import SchedulingSettings

VOCABULARY, CPU_REQUESTS = 1000, 8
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
# For the families that have them. Their defaults are those of a whole model.
SMALL_PARTS = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **{"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "sliding_window": 100},
    **{"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "vocab_size_per_layer_input": VOCABULARY},
    **{"max_position_embeddings": 2048, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 256},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "tie_word_embeddings": False,  # or a random Gemma repeats its last token, whatever its layers do
}
SIZES: dict[str, Any] = {"max_num_tokens": 128, "max_batch_size": 64, "kv_cache_tokens": 1 << 15}
# The allowed mean error of a logprob. A wrong mask or a stale input gives about 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}
QUANTIZED_TOLERANCE = 0.3  # an H100 gave 0.2, and in simulation FP8 queries add 0.03


def _variants(subject: Subject) -> dict[str, dict[str, Any]]:
    if subject.triton:
        return subject.precisions() | {"batch-invariant": {"batch_invariant": True}}
    return subject.precisions()


def against_reference(subject: Subject) -> Rows:
    for variant, changes in _variants(subject).items():
        model = subject.one_layer(**changes)
        for kernel, error in model.kernel_errors(model.kernels.block_size).items():
            yield {"variant": variant, "kernel": kernel, "error / allowed": error, "faults": "wrong" * (error > 1)}


def small_config(model_type: str) -> Any:
    """transformers' config of the family, with a layer of each kind."""
    from transformers import AutoConfig

    usual = AutoConfig.for_model(model_type).to_dict()
    named = usual.keys() | AutoConfig.for_model(model_type).attribute_map.keys()
    values: dict[str, Any] = {key: value for key, value in (SMALL | SMALL_PARTS).items() if key in named}
    if kinds := usual.get("layer_types"):  # after a recurrent layer, wrong attention would hardly show
        values["layer_types"] = sorted([*dict.fromkeys(kinds), kinds[0]][:2], key=lambda kind: "linear" in kind)
    if "kv_lora_rank" in usual:  # a latent sets its own heads
        values |= {"num_key_value_heads": SMALL["num_attention_heads"], "head_dim": usual["qk_rope_head_dim"]}
    return AutoConfig.for_model(model_type, **values)


def save_model(folder: str, model_type: str, tokenizer: bool = False) -> Any:
    """A small random checkpoint, and transformers' own model of it. The tokenizer has a token for each byte."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    auto = transformers.AutoModel if FAMILIES[model_type].encoder else transformers.AutoModelForCausalLM
    oracle = auto.from_config(small_config(model_type), attn_implementation="eager")
    oracle.save_pretrained(folder)
    if tokenizer:
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        made = tokenizers.ByteLevelBPETokenizer({letter: token for token, letter in enumerate(letters)}, [])
        made = tokenizers.Tokenizer.from_str(made.to_str())
        transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<end>").save_pretrained(folder)
    return oracle.eval().requires_grad_(False)


def _settings(subject: Subject, folder: str, **changes: Any) -> ModelSettings:
    return replace(subject.settings, model=folder, revision=None, random_weights=False, **changes)


def small_engine(subject: Subject, folder: str) -> LLM:
    flags: dict[str, Any] = asdict(_settings(subject, folder)) | SIZES | {"max_num_tokens": 512}
    return LLM(**flags)


def against_transformers(subject: Subject) -> Rows:
    """Mixed steps, chunks and a shared prefix, with whatever graphs and overlap the device has."""
    for variant, changes in _variants(subject).items():
        yield {"variant": variant, **_decoder(subject, "llama", changes, "mean", 1)}


def families(subject: Subject) -> Rows:
    """The same for each native family. Rounding may send tokens to other experts, so it is judged more loosely."""
    for name in family_names():
        try:
            row = _encoder(subject, name) if FAMILIES[name].encoder else _decoder(subject, name, {}, "median", 2)
        except InflightError as error:  # such as a kernel that stopped the start
            row = {"faults": str(error)}
        yield {"family": name, **row}


def family_names() -> list[str]:
    """A family's last name is that of its text model."""
    return list({id(family): name for name, family in FAMILIES.items()}.values())


def _decoder(subject: Subject, model_type: str, changes: dict[str, Any], average: str, slack: int) -> Row:
    requests, scheduling = _requests(48 if subject.gpu else CPU_REQUESTS), SchedulingSettings(**SIZES)
    with tempfile.TemporaryDirectory() as folder:
        oracle = save_model(folder, model_type)
        runner = ModelRunner(_settings(subject, folder, **changes), scheduling)
    answers = _answers(Loop(scheduling, runner), requests)
    error = max(float(getattr(_logprob_errors(oracle, it, answers[it.id]), average)()) for it in requests)
    options = runner.model.kernels.options
    rough = options.quantization or options.kv_cache_dtype == "fp8"
    faults = "wrong" * (not error <= slack * (QUANTIZED_TOLERANCE if rough else TOLERANCES[options.dtype]))
    if options.batch_invariant:
        alone = _answers(Loop(scheduling, runner), requests[-1:])
        faults += "" if alone.items() <= answers.items() else " not invariant"
    return {"requests": len(requests), f"worst {average} logprob error": error, "faults": faults}


def _encoder(subject: Subject, model_type: str) -> Row:
    inputs = [[token + 2 for token in request.prompt if token + 2 < VOCABULARY] for request in _requests(8)]
    with tempfile.TemporaryDirectory() as folder:
        oracle = save_model(folder, model_type, tokenizer=True)
        with small_engine(subject, folder) as llm:
            ours = torch.tensor([each.vector for each in llm.embed(inputs)])
    theirs = torch.cat([oracle(torch.tensor([tokens])).last_hidden_state.mean(1) for tokens in inputs])
    error = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nan_to_num(torch.inf).max())
    rough = subject.settings.quantization or subject.settings.kv_cache_dtype == "fp8"
    allowed = QUANTIZED_TOLERANCE if rough else TOLERANCES[torch.bfloat16]
    return {"requests": len(inputs), "worst embedding error": error, "faults": "wrong" * (error > allowed)}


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


def _logprob_errors(oracle: Any, request: Request, answer: list[tuple[int, float]]) -> Any:
    tokens, ours = zip(*answer, strict=True)
    logits = oracle(torch.tensor([[*request.prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]
    theirs = logits.log_softmax(-1)[torch.arange(len(tokens)), torch.tensor(tokens)]
    return (theirs - torch.tensor(ours)).abs().nan_to_num(torch.inf)
