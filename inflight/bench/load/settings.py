"""The settings of a load, and of the client that sends it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from inflight.bench.load.record import recorded_settings
from inflight.bench.workloads.rows import MAX_LENGTH
from inflight.errors import InflightError
from inflight.scheduler.settings import SchedulingSettings
from inflight.settings import Settings, setting

CAPACITY_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    workload: Path | None = setting(
        None, "JSON Lines, ShareGPT, a step log, a trace, or a record.yaml to replay. Default: made-up requests."
    )
    concurrency: tuple[int, ...] = setting(
        (), "Clients that each keep one request open; a list sweeps. With a rate, the most left open.", minimum=1
    )
    request_rate: tuple[str, ...] = setting((), "Requests a second, or inf for all at once; a list sweeps.")
    burstiness: float = setting(
        1.0, "The gaps' deviation over their mean: 0 is even, 1 is Poisson.", minimum=0, maximum=10
    )
    speedup: float = setting(1.0, "Play a file's own times this many times as fast.", minimum=1e-6)
    keep_times: bool = setting(False, "With --concurrency, send none of a file's requests before its own time.")
    requests: int | None = setting(None, "Requests in each run. Default: by the file, duration or load.", minimum=1)
    duration: float | None = setting(
        None, "Send for at most this many seconds in each run.", minimum=0.001, maximum=10**9
    )
    input_tokens: str | None = setting(
        None, "A made-up prompt's length, or a range like 32-256 or log:32-256. Default: 128."
    )
    output_tokens: str | None = setting(None, "Its answer's length, or a range. Default: 128.")
    shared_prefix_tokens: int = setting(
        0, "Tokens of a shared prefix before each made-up prompt.", minimum=0, maximum=MAX_LENGTH
    )
    prefixes: int = setting(1, "How many different prefixes there are.", minimum=1)
    turns: int | None = setting(None, "Turns in a conversation. Default: 1, or all of ShareGPT's.", minimum=1)
    tenants: tuple[int, ...] = setting((), "Made-up tenants, by their shares of the requests, such as 9,1.", minimum=1)
    preset: Literal["chatqna"] | None = setting(None, "OPEA's load: 1,024 tokens in, 128 out, 640 queries at 128.")
    nodes: int = setting(1, "Multiplies the preset's queries and concurrency.", minimum=1)
    warmup: int = setting(2, "Requests sent first, and not counted.", minimum=0)
    timeout: float = setting(600.0, "Seconds after which a request has failed.", minimum=0.001)
    seed: int = setting(0, "Fixes the lengths and the arrival times.")

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """A record.yaml, as the workload or the config, stands for the settings that it was made with."""
        for name in ("workload", "config"):
            if values.get(name) and (recorded := recorded_settings(Path(values[name]), values, fields(cls))):
                return cls(**cls._canonical(recorded) | cls._with_config({**values, name: None}))
        return super().of(values)


@dataclass(frozen=True, kw_only=True)
class SweepSettings(SchedulingSettings, LoadSettings):
    find_capacity: bool = setting(False, "Search for the highest rate at which --min-within-targets is met.")
    min_within_targets: float | None = setting(
        None, f"Exit with 1 if a smaller share meets the targets. With --find-capacity: {CAPACITY_SHARE}.", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.share or 0) > 1 or (self.find_capacity and not self.share):
            raise InflightError(f"--min-within-targets must be a share like 0.9, not {self.share:g}.")
        if self.find_capacity and self.concurrency:
            raise InflightError("--find-capacity searches the rates of an open loop: drop --concurrency.")

    @property
    def share(self) -> float | None:
        return CAPACITY_SHARE if self.find_capacity and self.min_within_targets is None else self.min_within_targets


@dataclass(frozen=True, kw_only=True)
class ClientSettings(Settings):
    url: str | None = setting(None, "An OpenAI-compatible server, such as http://127.0.0.1:8000.")
    endpoint: Literal["chat", "completions"] | None = setting(None, "The route for text. Default: the URL's, or chat.")
    api_key: str | None = setting(None, "The server's key.", env="INFLIGHT_API_KEY")
    extra_body: str = setting("{}", "A JSON object to add to each request. A null drops a field, such as ignore_eos.")
