"""What one request may cost, and a fault of our own."""

import asyncio
import functools
import json

import httpx
import pytest

from inflight import AsyncEngine
from inflight.engine.frontend.tokenizer import Tokenizer
from inflight.server.app import build_app
from inflight.server.common.service import Service
from inflight.server.openai.completions import CompletionView
from inflight.server.settings import ServerSettings
from tests.server.support import CHAT, COMPLETIONS, HELLO, events_of

DEEP = functools.reduce(lambda inner, _: [inner], range(150), [0] * 50_000)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (COMPLETIONS, {"prompt": [5] * 8000, "n": 128, "echo": True, "logprobs": 20}, "--max-answer-bytes"),
        (COMPLETIONS, {"prompt": [[5] * 8000] * 16, "n": 128}, "--max-request-tokens"),
        (COMPLETIONS, {"prompt": "Go", "n": 128, "logit_bias": dict.fromkeys(range(9000), 1)}, "logit_bias"),
        (COMPLETIONS, {"prompt": "😀" * 600_000}, "maximum context length"),
        ("/tokenize", {"prompt": "😀" * 490_000}, "500000 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_request_is_refused_in_little_memory(paced, path, body, named):
    before = paced.peak_memory()
    assert named in paced.refusal(path, **body)["message"]
    assert paced.peak_memory() - before < 100 << 20


def test_tools_that_a_template_would_indent_into_gigabytes_are_refused(keyed):
    tools = [{"function": {"name": "f", "parameters": {"default": DEEP}}}]
    assert "depths" in keyed.refusal(CHAT, messages=HELLO, tools=tools)["message"]


def test_slices_of_a_long_text_come_to_the_tokens_of_the_whole(tiny_chat_model):
    from pydoc_data.topics import topics

    tokenizer, text = Tokenizer(tiny_chat_model), "日本語😀".join(topics.values())[:200_000]
    for length in (1 << 16, len(text)):
        sliced = [token for part in tokenizer.encode_in_slices(text[:length]) for token in part]
        assert sliced == tokenizer.encode(text[:length], special_tokens=False)


def test_an_answer_that_outgrows_its_limit_and_a_fault_of_ours_are_told_and_counted(tiny_chat_model, monkeypatch):
    async def run():
        settings = ServerSettings(
            model=tiny_chat_model, step_time=0.002, max_answer_bytes=50_000, api_key=("k",), public_metrics=True
        )
        async with AsyncEngine(settings) as engine:
            transport = httpx.ASGITransport(build_app(Service(engine, settings), on_loopback=True))
            http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
            post = functools.partial(http.post, COMPLETIONS, headers={"authorization": "Bearer k"})
            long = {"prompt": "Go", "max_tokens": 100, "logprobs": 20}
            assert "--max-answer-bytes" in (await post(json=long)).json()["error"]["message"]
            assert events_of((await post(json=long | {"stream": True})).text)[-1] == "[DONE]"
            monkeypatch.setattr(CompletionView, "choice", lambda *_: 1 / 0)
            assert (await post(json={"prompt": "Go"})).json()["error"]["type"] == "server_error"
            assert "error" in json.dumps(events_of((await post(json={"prompt": "Go", "stream": True})).text)[-1])
            assert 'responses_total{status="500"} 1' in (await http.get("/metrics")).text
            assert (await http.get("/v1/models")).status_code == 401

    asyncio.run(run())
