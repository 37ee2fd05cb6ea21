"""What adapters cost: output tokens a second over HTTP, on the base and spread over eight adapters of rank 16.

python benchmarks/adapters.py [ROUNDS]

The adapters are random, and change every linear layer. A round is 64 requests, 32 at once, with prompts of 32 to 256
tokens and answers of 32 to 224. The base has a server of its own, with no adapters. It needs peft.
"""

import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp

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


@contextmanager
def serving(*flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "inflight", "serve", MODEL, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
        finally:
            server.terminate()


async def throughput(url: str, models: list[str], seed: int) -> float:
    rng, turns = random.Random(seed), asyncio.Semaphore(32)
    loads = [(rng.choices(range(1000, 30000), k=rng.randint(32, 256)), rng.randint(32, 224)) for _ in range(64)]

    async def ask(number: int, prompt: list[int], tokens: int) -> None:
        body = {"model": models[number % len(models)], "prompt": prompt, "max_tokens": tokens}
        async with turns, http.post(f"{url}/completions", json=body | {"ignore_eos": True, "stream": True}) as reply:
            await reply.read()

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        start = time.perf_counter()
        await asyncio.gather(*(ask(number, *load) for number, load in enumerate(loads)))
        return sum(tokens for _, tokens in loads) / (time.perf_counter() - start)


def main(rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_adapters(folder)
        with serving() as plain, serving(*(f"--lora={name}={folder}/{name}" for name in NAMES)) as adapted:
            for seed in range(rounds):
                base, spread = (asyncio.run(throughput(*each, seed)) for each in ((plain, [MODEL]), (adapted, NAMES)))
                print(f"base {base:.0f}, eight adapters {spread:.0f}: {spread / base:.0%}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
