"""Sends the costliest requests that the limits allow, beside a neighbour, and says what each did to that neighbour.

systemd-run --user --scope -p MemoryMax=2G inflight serve &      # or an embedding model, with --encoder
python benchmarks/costly_requests.py --pid PID
"""

import argparse
import asyncio
import contextlib
import functools
import json
import time
from collections import Counter
from pydoc_data.topics import topics

import aiohttp
import psutil

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
PROSE = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore").decode().replace('"', "'") * 20
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
SLOW_REGEX = "a?" * 50_000


def under(schema: dict, **more: object) -> dict:
    return HELLO | {"structured_outputs": {"json": schema}} | more


def generation_cases() -> dict[str, tuple[str, list[dict]]]:
    """By name, a path and the bodies that are sent at once."""
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(2500)} | {"d2500": {"const": 1}}
    enum = {"structured_outputs": {"json": {"enum": [f"v{at:07}" for at in range(18_000)]}}}
    doubling = {f"d{at}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2}] * 2} for at in range(40)}
    deep = functools.reduce(lambda inner, _: [inner], range(150), [0] * 3_000_000)
    echo = {"prompt": list(range(100, 8100)), "echo": True, "logprobs": 20, "max_tokens": 1}
    stops = [f"{at:04}" * 256 for at in range(128)]
    words = [f"{at} " * 7 + "a" * (at % 4) for at in range(128)]
    turns = [{"role": role, "content": PROSE[:700]} for role in ("user", "assistant") * 5000]
    pairs = {f"p{at}": {"$ref": "#/$defs/a"} for at in range(7000)}
    referring = {"name": "f", "strict": True, "parameters": {"properties": pairs, "$defs": {"a": {"const": 1}}}}
    wide = {"name": "f", "strict": True, "parameters": {"properties": {f"p{at}": {} for at in range(20_000)}}}
    chain = "root ::= r0\n" + "".join(f"r{at} ::= r{at + 1}\n" for at in range(2050)) + 'r2050 ::= "a"'
    results = [{"role": "user", "content": [{"type": "tool_result", "content": "a"}] * 9900}] * 5
    calling = [{"role": "assistant", "tool_calls": [{"id": f"c{at}", "function": {"name": "f"}} for at in range(5)]}]
    return {
        # This one goes first, so that the others meet a KV cache that has taken all its memory.
        "n 128 for 300 tokens": (CHAT, [HELLO | {"n": 128, "max_tokens": 300, "ignore_eos": True}]),
        "2,500 references": (CHAT, [under({"$defs": links, "$ref": "#/$defs/d0"})]),
        "references that double": (CHAT, [under({"$defs": doubling | {"d40": {}}, "$ref": "#/$defs/d0"})]),
        "a? 50,000 times, twice": (CHAT, [HELLO | {"structured_outputs": {"regex": SLOW_REGEX + end}} for end in "bc"]),
        "a const of 200 KB, n 128": (CHAT, [under({"const": PROSE[:200_000]}, n=128)]),
        "an enum of 18,000, 2,048 sequences": (TEXT, [{"prompt": ["Go"] * 16, "n": 128, "max_tokens": 8} | enum]),
        "a regex with 2^24 states, n 128": (CHAT, [HELLO | {"structured_outputs": {"regex": ".*a.{24}"}, "n": 128}]),
        "300 schemas at once": (CHAT, [under({"type": "string", "maxLength": at}) for at in range(300)]),
        "echo and logprobs, n 128": (TEXT, [echo | {"n": 128}]),
        "echo and logprobs, the most allowed": (TEXT, [echo | {"prompt": list(range(100, 844)), "n": 128}]),
        "8 million prompt tokens": (TEXT, [{"prompt": [[7] * 4000] * 16, "n": 128, "max_tokens": 1}]),
        "a million biases": (CHAT, [HELLO | {"n": 128, "logit_bias": dict.fromkeys(range(8192), 1)}]),
        "128 long stops, n 128": (CHAT, [HELLO | {"n": 128, "stop": stops}]),
        "128 bad words, n 128": (CHAT, [HELLO | {"n": 128, "bad_words": words}]),
        "a million allowed tokens": (CHAT, [HELLO | {"n": 128, "allowed_token_ids": list(range(8192))}]),
        "prompt_logprobs, the most allowed": (
            TEXT,
            [{"prompt": list(range(100, 844)), "prompt_logprobs": 20, "max_tokens": 1, "n": 128}],
        ),
        "8 million token ids returned": (
            TEXT,
            [{"prompt": [[7] * 4000] * 16, "n": 128, "max_tokens": 1, "return_token_ids": True}],
        ),
        "GBNF of 2,000 rules": (CHAT, [HELLO | {"grammar": chain}]),
        "a tool of 7,000 references": (CHAT, [HELLO | {"tools": [{"function": referring}]}]),
        "a tool of 20,000 parameters": (CHAT, [HELLO | {"tools": [{"function": wide}]}]),
        "50,000 calls sent back": (CHAT, [{"messages": HELLO["messages"] + calling * 9999}]),
        "49,500 results": ("/v1/messages/count_tokens", [{"messages": results}]),
        "10,000 turns, truncated": ("/v1/responses", [{"input": turns, "truncation": "auto", "max_output_tokens": 2}]),
        "1.3 million emoji": (TEXT, [{"prompt": "😀" * 1_300_000}]),
        "tokenize the most allowed": ("/tokenize", [{"prompt": "!a" * 249_000}]),
        "10,000 messages": (CHAT, [{"messages": [{"role": "system", "content": PROSE[:700]}] * 10_000}]),
        "a deep tool of 6 MB": (CHAT, [HELLO | {"tools": [{"function": {"name": "f", "parameters": {"a": deep}}}]}]),
        "7 MB of metadata": (
            "/v1/responses",
            [{"input": "Hi", "max_output_tokens": 2, "stream": True, "metadata": {"a": [[]] * 2_400_000}}],
        ),
    }


def encoder_cases() -> dict[str, tuple[str, list[dict]]]:
    marks = " " * 6200 + "!" * 4_000_000
    return {
        **{f"4 million !, {way}": (EMBED, [{"input": marks, "overflow": way}]) for way in ("truncate", "split")},
        "8 million spaces": (EMBED, [{"input": " " * 8_000_000 + "a"}]),
        "7.5 MB of prose, split": (EMBED, [{"input": PROSE[:7_500_000], "overflow": "split"}]),
        "2,048 full windows": (EMBED, [{"input": [PROSE[:3900]] * 2048, "overflow": "truncate"}]),
    }


class Watch:
    """A neighbour's longest gap, the statuses of /health, and the server's memory."""

    def __init__(self, http: aiohttp.ClientSession, pid: int) -> None:
        self.http, self.server = http, psutil.Process(pid)
        self.gap, self.health, self.memory, self.last = 0.0, set(), 0, time.perf_counter()

    def tick(self) -> None:
        now = time.perf_counter()
        self.gap, self.last = max(self.gap, now - self.last), now

    async def neighbour(self, encoder: bool) -> None:
        """It starts anew every 100 tokens, so the gaps include a newcomer's wait for its first token."""
        body = {"input": "Hi"} if encoder else {"prompt": "Go", "max_tokens": 100, "ignore_eos": True, "stream": True}
        while True:
            async with self.http.post(EMBED if encoder else TEXT, json=body, raise_for_status=True) as reply:
                async for _ in reply.content.iter_any():
                    self.tick()

    async def probe(self) -> None:
        while True:
            async with self.http.get("/health") as reply:
                self.health.add(reply.status)
            with contextlib.suppress(psutil.Error):
                self.memory = max(self.memory, await asyncio.to_thread(self.resident))
            await asyncio.sleep(0.5)

    def resident(self) -> int:
        return sum(each.memory_full_info().pss for each in (self.server, *self.server.children(recursive=True)))


async def send(http: aiohttp.ClientSession, path: str, body: bytes) -> str:
    async with http.post(path, data=body, headers={"content-type": "application/json"}) as reply:
        if reply.status != 200:
            return f"{reply.status} {(await reply.json())['error']['message'][:90]}"
        async for _ in reply.content.iter_any():
            pass
        return "200"


async def main(url: str, pid: int, encoder: bool, only: str) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        for name, (path, bodies) in (encoder_cases() if encoder else generation_cases()).items():
            if only not in name:
                continue
            encoded = [json.dumps(each, ensure_ascii=False, separators=(",", ":")).encode() for each in bodies]
            watch, start = Watch(http, pid), time.perf_counter()
            async with asyncio.TaskGroup() as group:
                watchers = group.create_task(watch.neighbour(encoder)), group.create_task(watch.probe())
                outcomes = Counter(await asyncio.gather(*(send(http, path, each) for each in encoded)))
                seconds = time.perf_counter() - start
                await asyncio.sleep(0.5)
                watch.tick()
                for each in watchers:
                    each.cancel()
            figures = f"{seconds:.1f} s, gap {watch.gap:.2f} s, health {watch.health}, {watch.memory >> 20} MiB"
            print(f"{name}: {figures}, {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--pid", type=int, required=True, help="the server's")
    parser.add_argument("--encoder", action="store_true")
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    asyncio.run(main(**vars(parser.parse_args())))
