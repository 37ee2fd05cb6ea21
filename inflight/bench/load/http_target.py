"""Any OpenAI-compatible server, as a load's target."""

import asyncio
import json
import re
from collections.abc import Mapping
from typing import Any, Self

import aiohttp
from yarl import URL

from inflight.bench.load.generator import Failure, now
from inflight.bench.load.prompts import Prompts
from inflight.bench.load.settings import ClientSettings
from inflight.bench.reports.metrics import Outcome, request_id
from inflight.bench.reports.terminal import printable
from inflight.bench.workloads.rows import WorkloadRow
from inflight.errors import InflightError

KEEP_ALIVE_SECONDS = 2  # less than servers keep an idle connection, so that nothing is sent into one that is closing
METADATA_SECONDS = 10  # the timeout for reading the server's models and settings
TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
ADVICE = {
    "connection": "Is it running?",
    "http_400": "A model with no chat template needs --endpoint completions; --extra-body can drop a field.",
    "http_401": "Give its key with --api-key.",
    "http_403": "Give its key with --api-key.",
    "http_404": "Check --url, --model and --endpoint.",
}
_TOO_LONG = re.compile(r"context[ _](length|size|window)", re.IGNORECASE)
_ROUTE = re.compile(r"(/chat)?/completions$")


class HttpTarget:
    """Use it in `async with`. `model` may be empty, for the first that the server lists."""

    def __init__(self, settings: ClientSettings, model: str, timeout: float) -> None:
        try:
            url = URL(str(settings.url) if "://" in str(settings.url) else f"http://{settings.url}")
            if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
                raise ValueError
        except ValueError:
            raise InflightError("--url must be like http://127.0.0.1:8000, with any key in --api-key.") from None
        try:
            self._extra = {**json.loads(settings.extra_body)}
        except (ValueError, TypeError):
            raise InflightError("""--extra-body must be a JSON object, such as '{"temperature": 0}'.""") from None
        path = url.path.rstrip("/")
        self._chat = settings.endpoint != "completions" and bool(
            settings.endpoint or path.endswith("/chat/completions") or not path.endswith("/completions")
        )
        self._base = url.with_path(_ROUTE.sub("", path) if path else "/v1", keep_query=True)
        self._routes = {"messages": self._at("/chat/completions"), "prompt": self._at("/completions")}
        self._headers = {"authorization": f"Bearer {settings.api_key.strip()}"} if settings.api_key else {}
        self._timeout = timeout
        self._template_tokens = 0
        self.address = str(self._base.with_query(None))  # a query may hold a key
        self.model = model
        self.max_seq_len: int | None = None

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
        self._http = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=aiohttp.ClientTimeout())
        try:
            await self._probe_server()
        except BaseException:
            await self._http.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def settings(self) -> dict[str, Any]:
        told = await self._ask(self._base.with_path(self._base.path.removesuffix("/v1") + "/admin/scheduler"))
        return told if "max_batch_size" in told else {}

    async def answer(self, row: WorkloadRow, prompts: Prompts, history: list[Any], outcome: Outcome) -> None:
        prompt = self._prompt(row, prompts, history)
        own = {"priority": row.priority, "user": row.tenant, "cache_salt": row.cache_salt}
        body = (
            {
                "model": row.adapter or self.model or None,
                **prompt,
                "max_tokens": outcome.asked_tokens,
                "ignore_eos": True,
            }
            | {"stream": True, "stream_options": {"include_usage": True}, "target_ttft_ms": row.target_ttft_ms}
            | {name: value for name, value in own.items() if value}
            | self._extra
        )
        sent = {name: value for name, value in body.items() if value is not None}
        stream, route = _Stream(outcome), self._routes[next(iter(prompt))]
        headers = {"x-request-id": outcome.request_id}
        try:
            async with self._http.post(route, json=sent, headers=headers, allow_redirects=False) as reply:
                if reply.status != 200:
                    message = _message((await reply.content.read(4096)).decode(errors="replace"))
                    too_long = reply.status in (400, 413) and _TOO_LONG.search(message)
                    raise Failure("too_long" if too_long else f"http_{reply.status}", message or str(reply.reason))
                async for data in reply.content.iter_any():
                    stream.feed(data, now())
        except aiohttp.ClientPayloadError as error:
            raise Failure("cut", "The connection ended in mid-stream.") from error
        except (aiohttp.ClientError, OSError) as error:
            raise Failure("connection", str(getattr(error, "message", error)) or type(error).__name__) from error
        text = stream.end()
        history.append({"role": "assistant", "content": text} if "messages" in prompt else text)

    def _prompt(self, row: WorkloadRow, prompts: Prompts, history: list[Any]) -> dict[str, Any]:
        """Messages can only go to chat, and token ids only to completions."""
        if row.messages:
            return {"messages": prompts.marked_messages(row.messages)}
        less = 0 if history else self._template_tokens
        prompt = prompts.marked(row) if row.prompt else prompts.synthetic_text(row, less)
        if not isinstance(prompt, str):
            return {"prompt": prompt}
        history.append({"role": "user", "content": prompt} if self._chat else prompt)
        return {"messages": history} if self._chat else {"prompt": "".join(history)}

    async def _probe_server(self) -> None:
        """Learn the model, its context and its template's length, and stop at once if no request can succeed."""
        listed = (await self._ask(self._at("/models"))).get("data")
        models = [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []
        model = next((model for model in models if self.model in ("", model.get("id"))), {})
        self.model = self.model or str(model.get("id", ""))
        self.max_seq_len = length if isinstance(length := model.get("max_model_len"), int) else None
        row = WorkloadRow(id="probe", prompt_tokens=8, output_tokens=1)
        outcome = Outcome(id=row.id, request_id=request_id(row.id, "bench-0"), arrival=0.0, asked_tokens=1)
        try:
            async with asyncio.timeout(self._timeout):
                await self.answer(row, Prompts(), [], outcome)
        except TimeoutError:
            raise InflightError(f"{self.address} gave no answer within {self._timeout:g} s (--timeout).") from None
        except Failure as failure:
            if advice := ADVICE.get(failure.kind):
                reason = printable(str(failure)).rstrip(".")
                raise InflightError(f"{self.address} failed a first request: {reason}. {advice}") from None
        self._template_tokens = max(0, outcome.prompt_tokens - row.prompt_tokens)

    async def _ask(self, url: URL) -> dict[str, Any]:
        """The route's JSON, or {} if the server lacks the route."""
        try:
            async with asyncio.timeout(METADATA_SECONDS), self._http.get(url, allow_redirects=False) as reply:
                return {**json.loads(await reply.read())} if reply.status == 200 else {}
        except (aiohttp.ClientError, OSError, ValueError, TypeError):
            return {}

    def _at(self, route: str) -> URL:
        return self._base.with_path(self._base.path.rstrip("/") + route, keep_query=True)


class _Stream:
    """Reads one answer's server-sent events. A chunk with no token in it, such as a role, sets no time."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._rest = b""
        self._text: list[str] = []
        self._reason: str | None = None
        self._done = False
        outcome.counted = False

    def feed(self, data: bytes, time: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()):
                try:
                    self._read(event, time)
                except (ValueError, TypeError, KeyError, AttributeError) as error:
                    raise Failure("malformed", f"Not a chunk of an answer: {event[:100]!r}") from error

    def end(self) -> str:
        """The answer's text, if it is whole."""
        self.feed(b"\n", now())
        outcome = self._outcome
        if not outcome.counted:
            outcome.output_tokens = max(len(outcome.token_times), outcome.asked_tokens * (self._reason == "length"))
        if not self._reason and not (self._done and outcome.output_tokens >= outcome.asked_tokens):
            raise Failure("cut", "The stream ended with no finish_reason.")
        if not outcome.finish or not (outcome.token_times or (outcome.counted and outcome.output_tokens)):
            raise Failure("empty", "The answer had no tokens.")
        return "".join(self._text)

    def _read(self, event: bytes, time: float) -> None:
        if event == b"[DONE]":
            self._done = True
            return
        chunk, outcome = json.loads(event.decode()), self._outcome
        if chunk.get("error") or chunk.get("object") == "error":
            raise Failure("stream_error", _message(event.decode()))
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if (text := choice.get("text") or delta.get("content")) or any(map(delta.get, TOKEN_FIELDS)):
                outcome.token_times.append(time)
                outcome.finish = time
                self._text.append(str(text or ""))
            if reason := choice.get("finish_reason"):
                self._reason, outcome.finish = reason, time
                if reason in ("abort", "error"):
                    raise Failure("stream_error", f"The finish_reason was {reason}.")
        if usage := chunk.get("usage"):
            self._count(usage)
        if "waited_for" in (chunk.get("timings") or ()):  # llama.cpp has other timings
            outcome.take_timings(chunk["timings"])

    def _count(self, usage: Mapping[str, Any]) -> None:
        outcome = self._outcome
        outcome.output_tokens, outcome.counted = int(usage["completion_tokens"]), True
        outcome.prompt_tokens = int(usage.get("prompt_tokens") or outcome.prompt_tokens)
        outcome.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _message(body: str) -> str:
    try:
        error = json.loads(body)
        return str(error.get("error", error)["message"])
    except (ValueError, TypeError, KeyError, AttributeError):
        return body
