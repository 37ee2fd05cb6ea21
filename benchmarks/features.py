"""What each feature costs, through HTTP and through `LLM`, at a usual size and at ten times that.

python benchmarks/features.py [FEATURE ...]

Each cell is the seconds that a few concurrent requests take, and that time over the time of plain requests with as
many prompt and output tokens.
"""

import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pydoc_data.topics import topics

import aiohttp

from inflight import LLM, SamplingParams

PROSE = " ".join(" ".join(topics.values()).split())
SAMPLING = {"temperature": 0.8, "ignore_eos": True}


@dataclass(frozen=True)
class Load:
    options: dict = field(default_factory=dict)  # as `SamplingParams` spells them
    requests: int = 8
    prompt: int = 64
    output: int = 48
    shared: int = 0  # of the prompt's tokens, those already cached
    tools: int = 0


def schema(size: int) -> dict:
    """Its answers are longer than any that is asked for."""
    properties = {f"field_{index}": {"type": "string", "minLength": 60} for index in range(size)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


FEATURES: dict[str, Callable[[int], Load]] = {
    "top-k and top-p": lambda size: Load({"top_k": 40 * size, "top_p": 0.9}),
    "logprobs": lambda size: Load({"logprobs": 2 * size}),
    "prompt logprobs": lambda size: Load({"prompt_logprobs": 1}, requests=2, prompt=128 * size, output=1),
    "penalties": lambda size: Load({"frequency_penalty": 0.5, "repetition_penalty": 1.1}, requests=4 * size),
    "n": lambda size: Load({"n": 4 * size}, requests=1, prompt=200),
    "JSON schema": lambda size: Load({"json_schema": schema(5 * size)}),
    "tool calls": lambda size: Load(tools=2 * size, requests=2),
    "stops": lambda size: Load({"stop": [f"\n#{index} " for index in range(4 * size)]}),
    "long context": lambda size: Load(requests=1, prompt=700 * size),
    "cache hits": lambda size: Load(prompt=400 * size + 16, shared=400 * size),
}


def prompts_of(load: Load, corpus: list[int]) -> list[list[int]]:
    """No two calls share a prefix."""

    def passage(length: int) -> list[int]:
        start = random.randrange(len(corpus) - length)
        return [random.randrange(1000, 30000), *corpus[start : start + length]][:length]

    prefix = passage(load.shared)
    return [prefix + passage(load.prompt - load.shared) for _ in range(load.requests)]


def in_python(llm: LLM, load: Load, prompts: list[list[int]]) -> tuple[int, int]:
    """The tokens of a prompt, and of the longest answer."""
    answers = llm.generate(prompts, SamplingParams(max_tokens=load.output, **SAMPLING, **load.options))
    return load.prompt, max(len(answer.token_ids) for answer in answers)


def body_of(load: Load, prompt: list[int]) -> tuple[str, dict]:
    body = {"max_tokens": load.output, **SAMPLING, **load.options}
    if load.tools:
        tools = [
            {"type": "function", "function": {"name": f"f{n}", "parameters": schema(2)}} for n in range(load.tools)
        ]
        messages = [{"role": "user", "content": "Call a function."}]
        forced = {"messages": messages, "tools": tools, "tool_choice": "required", "cache_salt": str(prompt[:9])}
        return "chat/completions", body | forced
    if "prompt_logprobs" in body:
        body |= {"echo": True, "logprobs": body.pop("prompt_logprobs")}
    if "json_schema" in body:
        body["structured_outputs"] = {"json": body.pop("json_schema")}
    return "completions", body | {"prompt": prompt}


async def over_http(url: str, load: Load, prompts: list[list[int]]) -> tuple[int, int]:
    async with aiohttp.ClientSession(raise_for_status=True) as http:

        async def usage(route: str, body: dict) -> dict:
            async with http.post(f"{url}/{route}", json=body) as reply:
                return (await reply.json())["usage"]

        usages = await asyncio.gather(*(usage(*body_of(load, prompt)) for prompt in prompts))
    return usages[0]["prompt_tokens"], max(each["completion_tokens"] for each in usages) // load.options.get("n", 1)


def compare(send: Callable[[Load, list[list[int]]], tuple[int, int]], load: Load, corpus: list[int]) -> str:
    def timed(load: Load) -> tuple[float, int, int]:
        prompts = prompts_of(load, corpus)
        if load.shared:
            send(replace(load, output=1), [prompts[0][: load.shared + 1]])
        start = time.perf_counter()
        sizes = send(load, prompts)
        return time.perf_counter() - start, *sizes

    seconds, prompt, output = timed(load)
    if load.shared or not (load.options or load.tools):
        return f"{seconds:.2f} s"
    plain = Load(requests=load.requests * load.options.get("n", 1), prompt=prompt, output=output)
    return f"{seconds:.2f} s, {seconds / timed(plain)[0]:.2f}x"


def main(names: list[str]) -> None:
    random.seed(0)
    command = [sys.executable, "-m", "inflight", "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            llm = LLM()
            corpus = llm.front.encode(PROSE[:30_000]) * 3
            ways = (lambda *each: asyncio.run(over_http(url, *each))), lambda *each: in_python(llm, *each)
            print("| Feature | HTTP | HTTP, ten times | `LLM` | `LLM`, ten times |\n|---|---|---|---|---|")
            for name in names:
                loads = [FEATURES[name](size) for size in (1, 10)]
                cells = [
                    "" if way is ways[1] and load.tools else compare(way, load, corpus)
                    for way in ways
                    for load in loads
                ]
                print("|", " | ".join([name, *cells]), "|", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1:] or list(FEATURES))
