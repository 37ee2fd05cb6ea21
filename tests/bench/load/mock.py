"""An OpenAI-compatible server with known timing, and known faults."""

import asyncio
import json
import time
from dataclasses import dataclass, field

from aiohttp import web

TEMPLATE_TOKENS = 5


@dataclass
class Mock:
    ttft: float = 0.0
    tpot: float = 0.0
    per_chunk: int = 1  # tokens in each chunk after the first
    role_first: bool = False
    usage: bool = True
    seats: int = 1 << 20
    key: str | None = None
    max_model_len: int | None = None
    faults: dict = field(default_factory=dict)  # by max_tokens
    bodies: list = field(default_factory=list)
    request_ids: list = field(default_factory=list)

    async def start(self, port=0):
        self._seats = asyncio.Semaphore(self.seats)
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._answer)
        app.router.add_post("/v1/completions", self._answer)
        self.runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", port, backlog=4096).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def _models(self, request):
        return web.json_response({"data": [{"id": "mock", "max_model_len": self.max_model_len}]})

    async def _answer(self, request):
        self.bodies.append(body := await request.json())
        self.request_ids.append(request.headers.get("x-request-id"))
        fault = self.faults.get(body["max_tokens"])
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            fault = 401
        if isinstance(fault, int):
            return web.json_response({"error": {"message": f"Refused <b>{fault}</b>\x1b[2J"}}, status=fault)
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        async with self._seats:
            await self._stream(request, reply, body, fault)
        return reply

    async def _stream(self, request, reply, body, fault):
        async def send(chunk):
            await reply.write(f"data: {json.dumps(chunk)}\r\n\r\n".encode())

        def choice(text, reason=None):
            part = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return {"choices": [part | {"finish_reason": reason}]}

        start, sent, wanted = time.perf_counter(), 0, body["max_tokens"]
        if self.role_first:
            await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        while sent < wanted and fault != "empty":
            count = min(self.per_chunk if sent else 1, wanted - sent)
            sent += count
            await asyncio.sleep(start + self.ttft + (sent - 1) * self.tpot - time.perf_counter())
            await send(choice(" la" * count))
            if fault:
                break
        if fault == "hang":
            await asyncio.sleep(1000)
        if fault == "reset":
            request.transport.abort()
        if fault == "error":
            await send({"error": {"message": "The engine died."}})
        if fault == "garbage":
            await reply.write(b"data: <html>\n\n")
        if fault in (None, "empty"):
            await send(choice("", "stop" if fault else "length"))
        if self.usage and not fault:
            await send({"choices": [], "usage": {"completion_tokens": sent, "prompt_tokens": _prompt_tokens(body)}})
        if fault not in ("reset", "end"):
            await reply.write(b"data: [DONE]\n\n")


def _prompt_tokens(body):
    if "messages" in body:
        return TEMPLATE_TOKENS + sum(len(message["content"].split()) for message in body["messages"])
    return len(body["prompt"].split() if isinstance(body["prompt"], str) else body["prompt"])
