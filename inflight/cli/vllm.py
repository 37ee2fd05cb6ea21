"""vLLM's flags, so that a pasted command line starts. docs/coming-from.md shows this table."""

import contextlib
import json
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from inflight.cli.options import StrictCommand
from inflight.errors import InflightError
from inflight.settings import suggestion

ANY = "(?s:.*)"
TAKE_SEVERAL = ("--api-key", "--served-model-name", "--lora-modules")


class Rule(NamedTuple):
    """The first that fits a flag and its value counts. A flag of ours that none fits is left as it is."""

    flags: str
    value: str | None  # a regex; None for a flag that takes no value
    advice: str
    to: str | Callable[[str], list[str]] | None = None  # our words, with {} for the value; "" for none; None refuses

    def fits(self, value: str | None) -> bool:
        if value is None or self.value is None:
            return value == self.value
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # JSON of another shape
            return bool(re.fullmatch(self.value, value) and (not callable(self.to) or self.to(value)))
        return False


def _length(flag: str) -> Callable[[str], list[str]]:
    sizes = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return lambda value: [flag, str(round(float(value[:-1]) * sizes[value[-1]]))]


def _origins(value: str) -> list[str]:
    return ["--allowed-origin=" + each for each in json.loads(value)]


def _adapter(value: str) -> list[str]:
    return ["--lora=" + ("{name}={path}".format_map(json.loads(value)) if value.lstrip().startswith("{") else value)]


def _drafter(value: str) -> list[str]:
    config = json.loads(value)
    method = config.get("method") or "draft_model"
    method = "mtp" if method.endswith("_mtp") else method  # vLLM also names it by family
    if method not in ("ngram", "mtp", "draft_model", "eagle3") or config.keys() & {"revision", "subfolder"}:
        raise ValueError
    if method == "mtp" and config.get("model"):  # a head apart from its model
        raise ValueError
    return ["--speculate=" + (method if method in ("ngram", "mtp") else config["model"])]


_SUFFIXED = r"\d+(\.\d+)?[kKmM]"
_STORED = r"(gptq|awq)(_marlin)?|compressed-tensors|modelopt(_fp4)?|mxfp4|fbgemm_fp8|moe_wna16"
ROWS = [
    Rule("--model", ANY, "MODEL", "{}"),
    Rule("-tp", ANY, "--tp-size", "--tp-size {}"),
    Rule("--data-parallel-size -dp", ANY, "--replicas", "--replicas {}"),
    Rule("--dtype", "half", "half is float16", "--dtype float16"),
    Rule("--dtype", "float", "float is float32", "--dtype float32"),
    Rule("--model-impl", "vllm", "vllm is native", "--model-impl native"),
    Rule("--kv-cache-dtype", "fp8_e4m3", "fp8_e4m3 is fp8", "--kv-cache-dtype fp8"),
    Rule("--max-model-len", _SUFFIXED, "8k is 8,000, and 8K is 8,192", _length("--max-seq-len")),
    Rule("--max-num-batched-tokens", _SUFFIXED, "8k is 8,000, and 8K is 8,192", _length("--max-num-tokens")),
    Rule("--no-enable-prefix-caching", None, "--no-prefix-cache", "--no-prefix-cache"),
    Rule("--no-enable-chunked-prefill", None, "--chunking off", "--chunking off"),
    Rule("--load-format", "dummy", "dummy is --random-weights", "--random-weights"),
    Rule("--allowed-origins", r"(?s)\s*\[.*", "--allowed-origin, for each", _origins),
    Rule("--quantization -q", "int4|int8|fp8", "fp8, int8 and int4 are made at load", "--quantization {}"),
    Rule("--speculative-config -sc", ANY, "--speculate, with ngram, mtp or the draft model", _drafter),
    Rule("--spec-method", "ngram|mtp", "With ngram or mtp, --speculate", "--speculate {}"),
    Rule("--lora-modules", r"(?s)\s*{.*|[^=]+=.+", "--lora, for each", _adapter),
    Rule("--device-memory-utilization", ANY, "--gpu-memory-utilization", "--gpu-memory-utilization {}"),
    Rule("--gpu-memory-utilization", ANY, "It counts on a GPU, not on a CPU", "--gpu-memory-utilization {}"),
    # Accepted, with a line that says why they are not needed.
    Rule("--max-model-len", "-1|auto", "auto, or -1, is the default", ""),
    Rule("--quantization -q", _STORED, "A checkpoint says itself how it is quantized", ""),
    Rule("--enable-prefix-caching --enable-chunked-prefill --async-scheduling", None, "This is the default", ""),
    Rule("--enable-prompt-tokens-details --enable-request-id-headers", None, "Answers always have them", ""),
    Rule("--enable-auto-tool-choice --enable-reasoning", None, "Tools and thinking need no flag", ""),
    Rule("--tool-call-parser --reasoning-parser --chat-template-content-format", ANY, "The chat template decides", ""),
    Rule("--guided-decoding-backend --structured-outputs-config", ANY, "Structured output always uses llguidance", ""),
    Rule("--seed", ANY, "Each request has its own seed", ""),
    Rule("--scheduling-policy", "fcfs|priority", "A request's priority always counts; see also --policy", ""),
    Rule("--trust-remote-code --no-trust-remote-code", None, "No code from a model's repository ever runs", ""),
    Rule("--disable-log-stats --disable-log-requests --no-enable-log-requests", None, "These are never logged", ""),
    Rule("--disable-uvicorn-access-log --disable-fastapi-docs", None, "There is neither", ""),
    Rule("--uvicorn-log-level --max-log-len", ANY, "Only the start and faults are logged", ""),
    Rule("--enforce-eager --disable-custom-all-reduce --enable-expert-parallel -ep", None, "It only tunes vLLM", ""),
    Rule("--no-enforce-eager --no-async-scheduling --no-enable-flashinfer-autotune", None, "It only tunes vLLM", ""),
    Rule("--compilation-config -cc --attention-backend --max-cudagraph-capture-size", ANY, "It only tunes vLLM", ""),
    Rule("-O --optimization-level --performance-mode --moe-backend --all2all-backend", ANY, "It only tunes vLLM", ""),
    Rule("--api-server-count --stream-interval --safetensors-load-strategy", ANY, "It only tunes vLLM", ""),
    Rule("--enable-flashinfer-autotune --disable-hybrid-kv-cache-manager", None, "It only tunes vLLM", ""),
    Rule("--spec-tokens --num-speculative-tokens", ANY, "The engine chooses the number of drafts", ""),
    Rule("--distributed-executor-backend", ANY, "Ranks are processes on one machine", ""),
    Rule("--enable-lora --fully-sharded-loras", None, "--lora is enough", ""),
    Rule(
        "--max-lora-rank --max-cpu-loras --lora-dtype", ANY, "All adapters are loaded, at their ranks, in --dtype", ""
    ),
    Rule("--swap-space", ANY, "A paused request is computed again, not swapped", ""),
    Rule("--language-model-only", None, "Only a model's text half is loaded", ""),
    Rule("--limit-mm-per-prompt --mm-processor-cache-gb --mm-encoder-tp-mode", ANY, "Requests hold only text", ""),
    Rule("--task --runner --convert", "auto|generate|embed|score|pooling", "The checkpoint decides the task", ""),
    Rule("--load-format --config-format --tokenizer-mode", "auto|safetensors|hf|mistral", "The files decide", ""),
    Rule("--generation-config", "auto", "auto is the default", ""),
    Rule("--pipeline-parallel-size -pp", "1", "1 is the default", ""),
    # Refused.
    Rule("--pipeline-parallel-size -pp --cpu-offload-gb", ANY, "Split the model with --tp-size, or quantize it"),
    Rule("--quantization -q", ANY, "Other methods are not read: serve the 16-bit weights with int4"),
    Rule("--speculative-config -sc --spec-method --spec-model", ANY, "Give --speculate ngram, mtp or a model"),
    Rule("--allowed-origins", ANY, "Give a JSON list, or --allowed-origin for each"),
    Rule("--lora-modules", ANY, "Give NAME=PATH, or JSON with a name and a path"),
    Rule("--default-mm-loras --lora-target-modules", ANY, "An adapter is applied whole, and to text"),
    Rule("--task --runner --convert", ANY, "Only generation, embeddings and reranking are served"),
    Rule("--scheduler-cls", ANY, "Write a policy, and give it as --policy FILE.py:CLASS"),
    Rule("--kv-cache-memory-bytes --num-gpu-blocks-override", ANY, "Use --kv-cache-tokens"),
    Rule("--tokenizer --hf-overrides --rope-scaling", ANY, "Serve a copy of the model with its files changed"),
    Rule("--generation-config --override-generation-config", ANY, "Send sampling fields with each request"),
    Rule("--default-chat-template-kwargs", ANY, "Send chat_template_kwargs with each request"),
    Rule("--download-dir --hf-token", ANY, "Set HF_HUB_CACHE or HF_TOKEN"),
    Rule("--ssl-keyfile --ssl-certfile --root-path --uds --middleware", ANY, "Put a proxy in front"),
]


class PastedCommand(StrictCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if each.param_type_name == "option"]
        own = {name: not getattr(it, "is_flag", False) for it in options for name in (*it.opts, *it.secondary_opts)}
        return super().parse_args(ctx, _translated(args, own))


def _translated(args: list[str], takes_value: dict[str, bool]) -> list[str]:
    words: list[str] = []
    notes, refusals, rest = [], [], args[::-1]
    has_model = any(word.partition("=")[0] == "--model" for word in args)
    listing = None  # a flag of vLLM's that takes the bare words behind it
    while rest and rest[-1] != "--":
        if not (word := rest.pop()).startswith("-"):
            if not (listing and has_model):
                words.append(word)
                has_model = True
                continue
            word = f"{listing}={word}"
        written, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        flag = written.replace("_", "-").partition(".")[0]  # --a.b sets one key of a JSON value
        rows = [row for row in ROWS if flag in row.flags.split()]
        if not equals and rest and (takes_value.get(flag) or any(row.value for row in rows)):
            equals, value = "=", rest.pop()
        row = next((row for row in rows if row.fits(value if equals else None)), None)
        listing = flag if flag in TAKE_SEVERAL else None
        if row is None and flag in takes_value:
            words.append(written + equals + value)
        elif row is None or row.to is None:
            advice = f"{row.advice}." if row else "Nothing here does this: drop it." + suggestion(flag, takes_value)
            refusals.append(f"{flag}: {advice}")
        else:
            words += row.to(value) if callable(row.to) else [each.replace("{}", value) for each in row.to.split()]
            if not row.to or flag == "--gpu-memory-utilization":
                notes.append(f"{flag} is accepted. {row.advice}.")
    if refusals:
        raise InflightError("\n  ".join(["These flags cannot be followed:", *refusals]))
    for note in notes:
        print(note, file=sys.stderr)
    return words + rest[::-1]
