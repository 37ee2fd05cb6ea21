"""What adapters cost: output tokens a second of the base, and of requests spread over eight adapters of rank 16.

python benchmarks/adapters.py [ROUNDS]

The adapters are random, and change every linear layer. A round is 64 requests, 32 at once, with prompts of 32 to 256
tokens and answers of 32 to 224. Three engines take turns every few steps, so a machine that drifts slows all alike: one
with no adapters, one that uses its adapters, and one that has them and serves only the base. It needs peft.
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import zip_longest

from inflight import LLM, SamplingParams
from inflight.engine.frontend.frontend import RequestOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = [f"adapter-{number}" for number in range(8)]


def save_adapters(folder: str) -> None:
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    for name in NAMES:
        config = peft.LoraConfig(r=16, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted.save_pretrained(f"{folder}/{name}", save_embedding_layers=False)
        model = adapted.unload()


def turns(llm: LLM, names: list[str], load: list[tuple[list[int], int]]) -> Iterator[float]:
    """The seconds that each few steps take."""
    waiting, running = list(enumerate(load)), 0
    while waiting or running:
        start = time.perf_counter()
        for _ in range(4):
            while waiting and running < 32:
                number, (prompt, tokens) = waiting.pop(0)
                frontend, running = llm.front.for_adapter(names[number % len(names)]), running + 1
                (choice,) = frontend.choices(
                    [prompt], SamplingParams(max_tokens=tokens, ignore_eos=True), RequestOptions()
                )
                llm.loop.add(choice.request)
            running -= sum(bool(update.finish_reason) for update in llm.loop.step())
        yield time.perf_counter() - start


def main(rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_adapters(folder)
        lora = {name: f"{folder}/{name}" for name in NAMES}
        engines = (LLM(MODEL), [""]), (LLM(MODEL, lora=lora), NAMES), (LLM(MODEL, lora=lora), [""])
    for rng in map(random.Random, range(rounds)):
        load = [(rng.choices(range(1000, 30000), k=rng.randint(32, 256)), rng.randint(32, 224)) for _ in range(64)]
        seconds = zip_longest(*(turns(*each, load) for each in engines), fillvalue=0)
        base, spread, beside = map(sum, zip(*seconds, strict=True))
        speed = sum(tokens for _, tokens in load) / base
        print(f"base {speed:.0f}, adapters {base / spread:.1%}, their base {base / beside:.1%}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
