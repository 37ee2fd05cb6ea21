"""The settings of a load, and of the client that sends it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inflight.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    workload: Path | None = setting(
        None, "JSON Lines of ours or trtllm-bench's, ShareGPT, a step log or a trace. Default: made-up requests."
    )
    concurrency: tuple[int, ...] = setting(
        (), "Clients that each keep one request open; a list sweeps. With a rate, the most left open.", minimum=1
    )
    request_rate: tuple[str, ...] = setting((), "Requests a second, or inf for all at once; a list sweeps.")
    burstiness: float = setting(1.0, "The gaps' deviation over their mean: 0 is even, 1 is Poisson.", minimum=0)
    speedup: float = setting(1.0, "Play a file's own times this many times as fast.", minimum=1e-6)
    requests: int | None = setting(None, "Requests in each run. Default: by the file, duration or load.", minimum=1)
    duration: float | None = setting(None, "Send for at most this many seconds in each run.", minimum=0.001)
    input_tokens: str | None = setting(None, "A made-up prompt's length, or a range like 32-256. Default: 128.")
    output_tokens: str | None = setting(None, "Its answer's length, or a range. Default: 128.")
    shared_prefix_tokens: int = setting(0, "Tokens of a shared prefix before each made-up prompt.", minimum=0)
    prefixes: int = setting(1, "How many different prefixes there are.", minimum=1)
    turns: int | None = setting(None, "Turns in a conversation. Default: 1, or all of ShareGPT's.", minimum=1)
    preset: Literal["chatqna"] | None = setting(None, "OPEA's load: 1,024 tokens in, 128 out, 640 queries at 128.")
    nodes: int = setting(1, "Multiplies the preset's queries and concurrency.", minimum=1)
    warmup: int = setting(2, "Requests sent first, and not counted.", minimum=0)
    timeout: float = setting(600.0, "Seconds after which a request has failed.", minimum=0.001)
    seed: int = setting(0, "Fixes the lengths and the arrival times.")


@dataclass(frozen=True, kw_only=True)
class ClientSettings(Settings):
    url: str | None = setting(None, "An OpenAI-compatible server, such as http://127.0.0.1:8000.")
    endpoint: Literal["chat", "completions"] | None = setting(None, "The route for text. Default: the URL's, or chat.")
    api_key: str | None = setting(None, "The server's key.", env="INFLIGHT_API_KEY")
    extra_body: str = setting("{}", "A JSON object to add to each request. A null drops a field, such as ignore_eos.")
