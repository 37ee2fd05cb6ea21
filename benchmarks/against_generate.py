"""Output tokens a second, beside transformers' `generate` in each type, for one request and for 32 at once.

python benchmarks/against_generate.py [MODEL]

The 32 have prompts of 32 to 256 tokens and answers of 32 to 224. transformers takes them as one padded batch. To keep
its run short, it generates only a few tokens, and the rest are counted at that pace, which favours it.
"""

import random
import sys
import time
from pydoc_data.topics import topics

import torch
import transformers
from transformers.generation import BaseStreamer

from inflight import LLM, SamplingParams

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
TIMED_STEPS = 8
Requests = list[tuple[list[int], int]]  # each prompt, and the length of its answer


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # at the start, and after each step

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def theirs(model: transformers.PreTrainedModel, requests: Requests) -> float:
    prompts, clock, steps = [torch.tensor(prompt) for prompt, _ in requests], Clock(), 1 + TIMED_STEPS
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    model.generate(ids, attention_mask=ids > 0, do_sample=True, streamer=clock, **lengths, **SAMPLING)
    start, first, *_, last = clock.times
    return first - start + (last - first) / TIMED_STEPS * (max(length for _, length in requests) - 1)


def ours(llm: LLM, requests: Requests) -> float:
    params = [SamplingParams(max_tokens=length, ignore_eos=True, **SAMPLING) for _, length in requests]
    start = time.perf_counter()
    llm.generate([prompt for prompt, _ in requests], params)
    return time.perf_counter() - start


def report(label: str, seconds, engine, workloads: dict[str, Requests]) -> None:
    seconds(engine, [([1000] * 8, 8)])  # to warm up
    for name, requests in workloads.items():
        print(f"{label:16} {name} {sum(length for _, length in requests) / seconds(engine, requests):6.1f}", flush=True)


if __name__ == "__main__":
    name, rng = sys.argv[1] if len(sys.argv) > 1 else MODEL, random.Random(0)
    prose = transformers.AutoTokenizer.from_pretrained(name)(" ".join(topics.values()), verbose=False).input_ids

    def passage(length: int) -> list[int]:
        return prose[rng.randrange(len(prose) - length) :][:length]

    chat = [(passage(rng.randint(32, 256)), rng.randint(32, 224)) for _ in range(32)]
    workloads = {"solo": [(passage(128), 128)], "chat": chat}
    with LLM(name) as llm:
        report("inflight", ours, llm, workloads)
    for dtype in torch.bfloat16, torch.float32:
        report(str(dtype), theirs, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), workloads)
