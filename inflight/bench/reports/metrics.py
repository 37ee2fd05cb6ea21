"""A run's metrics. Real and simulated runs share these definitions."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, Self, TypeVar
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike

from inflight.bench.reports.fairness import fairness
from inflight.bench.workloads.rows import WorkloadRow
from inflight.errors import InflightError

SLACK = 1e-6  # ms; a figure that equals its target meets it, whatever the rounding
NOISE = 0.03  # two runs' figures that differ by less than this share count as equal
CAPACITY = "capacity_per_s"  # a fact of the run that a search ended on: its rate, 0 for no rate, or None for any
GROUPINGS = ("tenant", "priority")
T = TypeVar("T")


@dataclass(slots=True, kw_only=True)
class Outcome:
    """One request, as its client saw it. Times are seconds on one clock."""

    id: str
    request_id: str = ""  # what bench sent as its X-Request-Id: its id, "@", and a mark of the run
    arrival: float  # when it was due to be sent
    held: float = 0.0  # how long after that it was sent, in seconds
    finish: float = 0.0
    token_times: list[float] = field(default_factory=list)  # when each chunk of one or more tokens came
    prompt_tokens: int = 0
    output_tokens: int = 0
    asked_tokens: int = 0  # the output's planned length, if that is known
    counted: bool = True  # false if the server did not say how many tokens there were
    cached_tokens: int = 0
    target_ttft_ms: float | None = None  # this request's target, which overrides the run's
    tenant: str = ""
    priority: int = 0
    waited_for: Mapping[str, float] = field(default_factory=dict)  # ms by cause, if the server says
    context_ms: float | None = None  # this and the next are None unless the server reports timings
    generation_ms: float | None = None
    failure: str | None = None  # its kind
    error: str = ""  # and its message

    @classmethod
    def of(cls, row: WorkloadRow, due: float, sent: float, prompt_tokens: int) -> Self:
        own: dict[str, Any] = {name: getattr(row, name) for name in ("id", "target_ttft_ms", *GROUPINGS)}
        return cls(arrival=due, held=sent - due, prompt_tokens=prompt_tokens, **own)

    def take_timings(self, timings: Mapping[str, Any]) -> None:
        """Take the engine's timings, from an answer or a step log."""
        self.waited_for = {str(cause): float(ms) for cause, ms in timings["waited_for"].items()}
        self.context_ms, self.generation_ms = float(timings["context_ms"]), float(timings["generation_ms"])

    @property
    def name(self) -> str:
        return self.request_id or self.id

    @property
    def latency_ms(self) -> float:
        return 1000 * (self.finish - self.arrival)

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.token_times[0] - self.arrival) if self.token_times else self.latency_ms

    @property
    def tpot_ms(self) -> float | None:
        if self.output_tokens < 2 or not self.token_times:
            return None
        return (self.latency_ms - self.ttft_ms) / (self.output_tokens - 1)

    def split_ms(self) -> dict[str, float]:
        """The latency's parts. Without the engine's timings, queue time and context time are one part."""
        client = {"client": 1000 * self.held}
        if self.context_ms is None or self.generation_ms is None:
            waiting = self.ttft_ms - client["client"]
            return client | {"first_token": waiting, "generation": self.latency_ms - self.ttft_ms}
        parts = client | dict(self.waited_for) | {"context": self.context_ms, "generation": self.generation_ms}
        return parts | {"transit": max(0.0, self.latency_ms - sum(parts.values()))}

    def meets(self, ttft_ms: float | None, tpot_ms: float | None) -> bool:
        ttft_ms = ttft_ms if self.target_ttft_ms is None else self.target_ttft_ms
        return (
            not self.failure
            and (ttft_ms is None or self.ttft_ms <= ttft_ms + SLACK)
            and (tpot_ms is None or (self.tpot_ms or 0) <= tpot_ms + SLACK)
        )


@dataclass(kw_only=True, eq=False)
class Run:
    """One load on one engine, real or simulated."""

    label: str
    series: str = ""  # the part of its label that names the engine, where a command runs several
    load: str = ""  # and the part that names the load
    rate: float | None = None  # requests a second, if an open loop offered that
    outcomes: list[Outcome] = field(default_factory=list)  # in the order of sending
    settings: dict[str, Any] = field(default_factory=dict)  # the engine's, if it tells them
    target_ttft_ms: float | None = None
    target_tpot_ms: float | None = None
    clients: int | None = None  # of a closed loop, in which each sends again as soon as it is answered
    lag_ms: float = 0.0  # how late the load generator sent, on average
    cpu_share: float = 0.0  # of one core, that the load generator took
    assumptions: list[str] = field(default_factory=list)  # sentences that its figures must be read with
    facts: dict[str, Any] = field(default_factory=dict)  # extra entries for its summary and its table column

    @cached_property
    def summary(self) -> dict[str, Any]:
        targets = self.target_ttft_ms, self.target_tpot_ms
        summary = summarize(self.outcomes, *targets)
        for kind in GROUPINGS:
            groups = grouped(self.outcomes, attrgetter(kind))
            if len(groups) > 1:
                summary[f"by_{kind}"] = {str(name): summarize(groups[name], *targets) for name in sorted(groups)}
        if "by_tenant" in summary and self.done:
            times = (
                (e.arrival, e.arrival + e.ttft_ms / 1000, e.finish, e.prompt_tokens, e.output_tokens) for e in self.done
            )
            summary["fairness"] = fairness([each.tenant for each in self.done], np.array(list(times)))
        return summary

    @property
    def goodput(self) -> float:
        return float(self.summary["goodput_per_s"])

    @cached_property
    def done(self) -> list[Outcome]:
        return [each for each in self.outcomes if not each.failure]


def request_id(id: str, mark: str = "") -> str:
    return f"{quote(id, errors='replace')[-200:]}@{mark}"


def check_policy(in_force: Mapping[str, Any]) -> None:
    """A server lets the default stand in for a policy that raises. Figures made so are not the policy's."""
    if error := in_force.get("policy_error"):
        raise InflightError(f"The policy {in_force.get('policy')} failed, so it cannot be measured: {error}.")


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def mean_parts(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    means: dict[str, float] = {}
    for each in parts:
        for name, ms in each.items():
            means[name] = means.get(name, 0) + ms / len(parts)
    return means


def distribution(values: ArrayLike) -> dict[str, float] | None:
    samples = np.asarray(values, dtype=float)
    if not samples.size:
        return None
    p50, p90, p99, most = np.percentile(samples, [50, 90, 99, 100]).tolist()
    return {"mean": float(samples.mean()), "p50": p50, "p90": p90, "p99": p99, "max": most}


def summarize(
    outcomes: Sequence[Outcome], target_ttft_ms: float | None = None, target_tpot_ms: float | None = None
) -> dict[str, Any]:
    """As JSON values. A failed request adds to no latency and no throughput, and misses its targets."""
    done = [each for each in outcomes if not each.failure]
    seconds = max((each.finish for each in outcomes), default=0) - min((each.arrival for each in outcomes), default=0)
    good = sum(each.meets(target_ttft_ms, target_tpot_ms) for each in done)
    prompt_tokens = sum(each.prompt_tokens for each in done)
    output_tokens = sum(each.output_tokens for each in done)

    def rate(total: int) -> float:
        return total / seconds if seconds > 0 else 0.0

    return {
        "requests": len(outcomes),
        "completed": len(done),
        "failures": dict(Counter(each.failure for each in outcomes if each.failure)),
        "seconds": seconds,
        "requests_per_s": rate(len(done)),
        "input_tokens_per_s": rate(prompt_tokens),
        "output_tokens_per_s": rate(output_tokens),
        "goodput_per_s": rate(good),
        "within_targets": good / max(1, len(outcomes)),
        "mean_input_tokens": prompt_tokens / max(1, len(done)),
        "mean_output_tokens": output_tokens / max(1, len(done)),
        "cached_share": sum(each.cached_tokens for each in done) / max(1, prompt_tokens),
        "ttft_ms": distribution([each.ttft_ms for each in done]),
        "tpot_ms": distribution([tpot for each in done if (tpot := each.tpot_ms) is not None]),
        "gap_ms": distribution(1000 * np.concatenate([[], *(np.diff(each.token_times) for each in done)])),
        "latency_ms": distribution([each.latency_ms for each in done]),
        "latency_per_token_ms": distribution([e.latency_ms / e.output_tokens for e in done if e.output_tokens]),
        "mean_wait_ms": mean_parts([each.waited_for for each in done]),
        "mean_split_ms": mean_parts([each.split_ms() for each in done]),
    }
