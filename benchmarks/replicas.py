"""What replicas of a cost model add, what they cost in cache hits, and what a killed one takes with it.

python benchmarks/replicas.py 1 2 4
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

INFLIGHT = [sys.executable, "-m", "inflight"]
SEATS = 32
TALK = "--turns 5 --requests 400 --input-tokens 32-128 --output-tokens 8-40 --shared-prefix-tokens 64 --concurrency 24"


def bench(url: str, flags: str) -> dict:
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(
            [*INFLIGHT, "bench", "--url", url, "--out", out, *flags.split()], check=True, capture_output=True
        )
        summary = json.loads(Path(out, "summary.json").read_text())
    assert not summary["failures"], summary["failures"]
    return summary


async def kill_one(url: str, server: psutil.Process, replicas: int) -> dict:
    """Under twice as many requests as there are seats, of which two in three stream."""

    async def ask(stream: bool) -> str:
        async with http.post("/v1/completions", json={"prompt": "Go", "max_tokens": 100, "stream": stream}) as reply:
            text = await reply.text()
        began = " after its first token" if '"error"' in text and '"choices"' in text else ""
        return f"{'stream' if stream else 'whole'} {'failed' if 'server_error' in text else 'served'}{began}"

    async def blocks() -> str:
        async with http.get("/metrics") as reply:
            return (await reply.text()).split("\ninflight_kv_cache_blocks ")[1].split()[0]

    async def seconds_until_back() -> float:
        for wanted in (False, True):
            while (await blocks() == before) != wanted:
                await asyncio.sleep(0.05)
        return round(time.monotonic() - killed, 1)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http, asyncio.timeout(60):
        before = await blocks()
        answers = asyncio.gather(*(ask(number % 3 > 0) for number in range(2 * SEATS * replicas)))
        await asyncio.sleep(1)
        engine = next(
            each for each in server.children(recursive=True) if "inflight.engine.process.worker" in each.cmdline()
        )
        engine.parent().kill()
        killed = time.monotonic()
        return {"back_after_s": await seconds_until_back(), **Counter(await answers)}


def measure(replicas: int) -> dict:
    flags = f"--port 0 --step-time 0.02 --max-batch-size {SEATS} --replicas {replicas}"
    with subprocess.Popen([*INFLIGHT, "serve", *flags.split()], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1].removesuffix("/v1")
            clients = 2 * SEATS * replicas
            load = bench(url, f"--input-tokens 64 --output-tokens 64 --concurrency {clients} --requests {3 * clients}")
            alone = bench(url, "--input-tokens 64 --output-tokens 1 --concurrency 1 --requests 50")
            return {
                "replicas": replicas,
                "requests_per_s": round(load["requests_per_s"], 1),
                "ttft_ms_alone": round(alone["ttft_ms"]["p50"], 1),
                "conversations_cached_share": round(bench(url, TALK)["cached_share"], 3),
            } | (asyncio.run(kill_one(url, psutil.Process(server.pid), replicas)) if replicas > 1 else {})
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    for count in sys.argv[1:]:
        print(json.dumps(measure(int(count))), flush=True)
