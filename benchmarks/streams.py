"""What the server itself costs: its share of TTFT with one stream, and the tokens a second of a thousand.

inflight serve --step-time 0.02 &
python benchmarks/streams.py
"""

import argparse
import json
import statistics
import time
from asyncio import gather, sleep

import aiohttp
import uvloop


async def stream_chat(http: aiohttp.ClientSession, number: int, tokens: int) -> tuple[float, int, int]:
    """Seconds to the first chunk, chunks with text, and tokens. Every chunk is parsed."""
    body = {"messages": [{"role": "user", "content": f"Tell me story number {number}."}], "max_tokens": tokens}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    start, first, chunks = time.perf_counter(), None, 0
    async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                first, chunk = first or time.perf_counter(), json.loads(line[6:])
                chunks += bool(chunk["choices"] and chunk["choices"][0]["delta"].get("content"))
    return first - start, chunks, chunk["usage"]["completion_tokens"]


async def stream_messages(http: aiohttp.ClientSession, number: int, tokens: int) -> tuple[float, int, int]:
    """The same, in Anthropic's protocol."""
    body = {"messages": [{"role": "user", "content": f"Tell me story number {number}."}], "max_tokens": tokens}
    start, first, chunks = time.perf_counter(), None, 0
    async with http.post("/v1/messages", json=body | {"stream": True}, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                first, event = first or time.perf_counter(), json.loads(line[6:])
                chunks += event["type"] == "content_block_delta"
                if event["type"] == "message_delta":
                    count = event["usage"]["output_tokens"]
    return first - start, chunks, count


async def main(url: str, streams: int, tokens: int, step_time: float, messages: bool) -> dict:
    stream = stream_messages if messages else stream_chat
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        added = []
        for number in range(50):
            added.append(((await stream(http, number, 1))[0] - step_time) * 1000)
            await sleep(0.01)
        start = time.perf_counter()
        _, chunks, counts = zip(*await gather(*(stream(http, at, tokens) for at in range(streams))), strict=True)
        seconds = time.perf_counter() - start
    return {
        "added_ttft_ms_p50": round(statistics.median(added), 2),
        "added_ttft_ms_p90": round(statistics.quantiles(added, n=10)[-1], 2),
        "added_ttft_ms_first": round(added[0], 2),
        "tokens_per_s": round(sum(counts) / seconds),
        "tokens_per_chunk": round(sum(counts) / sum(chunks), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--step-time", type=float, default=0.02, help="the server's")
    parser.add_argument("--messages", action="store_true", help="stream from /v1/messages")
    print(json.dumps(uvloop.run(main(**vars(parser.parse_args())))))
