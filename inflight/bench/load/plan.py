"""What to send and when: from the flags and a workload file to the loads of a sweep."""

import itertools
import logging
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from inflight.bench.load.settings import LoadSettings, SweepSettings
from inflight.bench.workloads.files import read_workload
from inflight.bench.workloads.rows import MAX_LENGTH, WorkloadRow
from inflight.errors import InflightError
from inflight.settings import flag

DEFAULT_CLIENTS = 8
FEWEST_REQUESTS = 32  # of a run whose length is left to us
MAX_REQUESTS = 5_000_000
# How many requests a closed loop will send in --duration is unknown. This many are prepared a second, and in all.
MAX_RATE, MAX_TIMED_REQUESTS = 2_000, 200_000
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Load:
    label: str
    rows: Sequence[WorkloadRow]  # by arrival
    concurrency: int | None = None
    closed: bool = False  # a closed loop: latency counts from when a client is free to send the row
    rate: float | None = None  # of an open loop with made-up times


def plan_loads(settings: LoadSettings, from_file: Sequence[WorkloadRow] | None = None) -> list[Load]:
    """`from_file` stands for the workload's rows, if they have been read."""
    from_file, rates = from_file or read_rows(settings), _rates(settings)
    concurrencies = settings.concurrency
    if not (concurrencies or rates or from_file):
        concurrencies = (128 * settings.nodes if settings.preset else DEFAULT_CLIENTS,)
    return [plan_load(settings, from_file, *each) for each in itertools.product(concurrencies or [0], rates or [0.0])]


def plan_load(
    settings: LoadSettings,
    from_file: Sequence[WorkloadRow] | None,
    concurrency: int,
    rate: float,
    requests: int | None = None,
) -> Load:
    """A concurrency or a rate of 0 is none. `requests` is how many to make up, unless the settings say."""
    settings = _with_preset(settings)
    count = settings.requests or requests or _request_count(concurrency, rate, settings.duration)
    rows = from_file or _synthetic(settings, count)
    names = [f"concurrency {concurrency}"] if concurrency else []
    if rate:
        names.append("all at once" if rate == math.inf else f"{rate:g} a second")
    if rate or (concurrency and not settings.keep_times):
        rows = _at_rate(rows, rate or math.inf, settings)
    return Load(
        label=", ".join(names) or ("the file's times" if _is_timed(rows) else "all at once"),
        rows=rows,
        concurrency=concurrency or None,
        closed=bool(concurrency and not rate),
        rate=rate if 0 < rate < math.inf else None,
    )


def unused_settings(settings: LoadSettings, loads: Sequence[Load]) -> dict[str, str]:
    """The settings that these loads do not depend on, each with the reason."""
    rows, unused = loads[0].rows, {}
    own_times = _is_timed(rows) and not settings.request_rate and not _searches(settings)
    if not own_times:
        unused["speedup"] = "is for a file that plays at its own times, with no --concurrency or --request-rate"
    if not (own_times and settings.concurrency):
        unused["keep_times"] = "is for a file with times, and --concurrency with no --request-rate"
    if all(rate == math.inf for rate in _rates(settings)) and not _searches(settings):
        unused["burstiness"] = "needs a finite --request-rate"
    if not settings.preset or (settings.requests and (settings.concurrency or settings.request_rate)):
        unused["nodes"] = "multiplies the requests and the concurrency that --preset chooses, and it chooses neither"
    if not settings.shared_prefix_tokens:
        unused["prefixes"] = "needs --shared-prefix-tokens"
    if settings.workload and settings.turns != 1 and not any(row.follows for row in rows):
        unused["turns"] = f"is for conversations, and the requests of {settings.workload} have no later turns"
    return unused


def exact_lengths_notes(load: Load) -> list[str]:
    """For a real run, which can give an answer its recorded length only by asking for that."""
    note = "Each request asks for exactly its recorded length, so the policy knows it. `inflight simulate` hides it."
    return [note] if load.rows[0].max_tokens_assumed else []


def _is_timed(rows: Sequence[WorkloadRow]) -> bool:
    return rows[-1].arrival > rows[0].arrival


def _searches(settings: LoadSettings) -> bool:
    return isinstance(settings, SweepSettings) and settings.find_capacity


def _request_count(concurrency: int, rate: float, duration: float | None) -> int:
    """Enough to last for the duration, or else to make a fair sample."""
    if duration and not rate:
        return math.ceil(min(duration * MAX_RATE, MAX_TIMED_REQUESTS)) + concurrency
    if duration and rate < math.inf:
        return math.ceil(duration * rate)
    return max(FEWEST_REQUESTS, 4 * concurrency, int(10 * rate) if rate < math.inf else 0)


def _with_preset(settings: LoadSettings) -> LoadSettings:
    if not settings.preset:
        return settings
    return replace(
        settings,
        input_tokens=settings.input_tokens or "1024",
        output_tokens=settings.output_tokens or "128",
        requests=settings.requests or 640 * settings.nodes,
    )


def read_rows(settings: LoadSettings) -> list[WorkloadRow] | None:
    """As much of the workload file as the runs can send, if there is one."""
    if not (path := settings.workload):
        return None
    for name in ("preset", "input_tokens", "output_tokens", "shared_prefix_tokens", "tenants"):
        if getattr(settings, name):
            raise InflightError(f"{flag(name)} is for made-up requests: give it or a workload file, not both.")
    rows, turns = [], dict[str | None, int]()
    for row in read_workload(path, *_needed(settings)):
        turns[row.id] = turns.get(row.follows, 0) + 1
        if turns[row.id] <= (settings.turns or math.inf):
            rows.append(row)
    if settings.requests and len(rows) < settings.requests:
        logger.warning("%s has only %d of the %d requests asked for.", path, len(rows), settings.requests)
    return [replace(row, arrival=row.arrival / settings.speedup) for row in rows[: settings.requests]]


def _needed(settings: LoadSettings) -> tuple[int | None, float]:
    """How much of a trace the runs can send: in requests, and in seconds of its own time."""
    rates = [MAX_RATE] if _searches(settings) else _rates(settings)
    if not rates and (settings.keep_times or not settings.concurrency):
        return settings.requests, (settings.duration or math.inf) * settings.speedup
    most = (settings.duration or math.inf) * max(rates or [MAX_RATE]) + max(settings.concurrency or [0])
    return settings.requests or (math.ceil(most) if most < math.inf else None), math.inf


def _synthetic(settings: LoadSettings, requests: int) -> list[WorkloadRow]:
    if requests > MAX_REQUESTS:
        raise InflightError(f"A run has at most {MAX_REQUESTS:,} requests, not {requests:,}: lower --requests.")
    chance, turns = random.Random(settings.seed), settings.turns or 1
    inputs, outputs = _lengths(settings, "input_tokens", chance), _lengths(settings, "output_tokens", chance)
    rows: list[WorkloadRow] = []
    tenants = _tenants(settings)
    for index in range(requests):
        conversation, turn = divmod(index, turns)
        pieces = [(-1 - index, inputs())]
        if settings.shared_prefix_tokens and not turn:
            pieces.insert(0, (1 + conversation % settings.prefixes, settings.shared_prefix_tokens))
        row = WorkloadRow(
            id=f"{conversation + 1}.{turn + 1}" if turns > 1 else str(index + 1),
            prompt_tokens=sum(length for _, length in pieces),
            output_tokens=outputs(),
            pieces=pieces,
            tenant=rows[-1].tenant if turn else next(tenants),
            follows=rows[-1].id if turn else None,
        )
        rows.append(row)
    return rows


def _tenants(settings: LoadSettings) -> Iterator[str]:
    chance, names = random.Random(f"tenants {settings.seed}"), range(1, len(settings.tenants) + 1)
    while True:
        yield f"tenant-{chance.choices(names, settings.tenants)[0]}" if names else ""


def _at_rate(rows: Sequence[WorkloadRow], rate: float, settings: LoadSettings) -> list[WorkloadRow]:
    """Gaps follow a gamma law, scaled so that even a short run offers the rate. Later turns get no gap."""
    chance = random.Random(f"arrivals {settings.seed}")
    shape = max(settings.burstiness, 1e-6) ** -2
    gaps = [0.0 if row.follows or not index else chance.gammavariate(shape, 1) for index, row in enumerate(rows)]
    scale = (len(rows) - 1) / rate / (sum(gaps) or 1)
    return [replace(row, arrival=time * scale) for row, time in zip(rows, itertools.accumulate(gaps), strict=True)]


def _lengths(settings: LoadSettings, name: str, chance: random.Random) -> Callable[[], int]:
    text = getattr(settings, name) or "128"
    if found := re.fullmatch(r"\s*(log:)?(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text):
        least, most = int(found[2]), int(found[3] or found[2])
        if 1 <= least <= most <= MAX_LENGTH:
            if found[1]:
                return lambda: round(least * (most / least) ** chance.random())
            return lambda: chance.randint(least, most)
    raise InflightError(f"{flag(name)} must be a length like 128, or a range like 32-256 or log:32-256, not {text!r}.")


def _rates(settings: LoadSettings) -> list[float]:
    return [_rate(part) for given in settings.request_rate for part in given.split(",")]


def _rate(text: str) -> float:
    try:
        rate = float(text)
        if (1e-9 <= rate <= 1e9 or rate == math.inf) and not re.match(r"0\d\d", text):  # 1,024 is not 1 and 24
            return rate
    except ValueError:
        pass
    raise InflightError(f"--request-rate must be from 1e-9 to 1e9, with no thousands separator, or inf, not {text!r}.")
