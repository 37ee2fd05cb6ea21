"""Saved results side by side: each figure's ratio to the first result's, and whether that is more than noise."""

import csv
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from inflight.bench.reports.diagnosis import PERCENTILES
from inflight.bench.reports.metrics import CAPACITY, grouped
from inflight.bench.reports.report import VERSION
from inflight.errors import InflightError

# Neighbours in a queue share their luck, so a run's requests are resampled in blocks, and not one by one.
BLOCKS, RESAMPLES = 10, 200
DEVIATIONS = 3.25 * (BLOCKS / (BLOCKS - 1)) ** 0.5  # Student's t for 99%; resampling so few blocks understates a spread
Columns = Mapping[str, NDArray[np.float64]]


class Metric(NamedTuple):
    path: tuple[str, ...]  # in a summary
    more_is_better: bool
    of_requests: Callable[[Columns], float] | None
    fewest: int = BLOCKS  # requests that it takes to judge it


def _rate(column: str) -> Callable[[Columns], float]:
    return lambda requests: requests[column].sum() / requests["interval"].sum()


def _answered(requests: Columns) -> float:
    return float(np.isfinite(requests["latency_ms"]).sum() / np.float64(len(requests["latency_ms"])))


def _percentile(column: str, rank: str) -> Metric:
    def of_requests(requests: Columns) -> float:
        values = requests[column][~np.isnan(requests[column])]
        return float(np.percentile(values, int(rank[1:]))) if values.size else math.nan

    return Metric((column, rank), False, of_requests, PERCENTILES[rank])


METRICS = {
    "capacity/s": Metric((CAPACITY,), True, None),
    "answered": Metric(("answered",), True, _answered, fewest=1),
    "goodput/s": Metric(("goodput_per_s",), True, _rate("within_targets")),
    "within targets": Metric(("within_targets",), True, lambda requests: requests["within_targets"].mean()),
    "fairness": Metric(("fairness",), True, None),
    "output tokens/s": Metric(("output_tokens_per_s",), True, _rate("output_tokens")),
    **{
        f"{name} {rank} ms": _percentile(f"{name.lower()}_ms", rank)
        for name in ("TTFT", "TPOT", "latency")
        for rank in ("p50", "p90", "p99")
    },
}


@dataclass(frozen=True)
class SavedRun:
    name: str
    summary: Mapping[str, Any]
    requests: Columns  # in the order of sending
    terms: Mapping[str, Any]  # the load and the targets, as far as they were recorded

    def value(self, metric: Metric) -> float | None:
        value: Any = self.summary
        for key in metric.path:
            value = value and value.get(key)
        return None if value is None else float(value)


def read_results(folder: Path) -> list[SavedRun]:
    """From the folder of --out, or a file in it."""
    folder = folder.parent if folder.is_file() else folder
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        if summary["version"] != VERSION:
            raise ValueError(f"they have version {summary['version']}, not {VERSION}")
        record = yaml.safe_load((folder / "record.yaml").read_bytes())
        terms = dict(record["workload"]) if isinstance(record.get("workload"), dict) else {}
        if "settings" in record:
            terms |= {name: record["settings"].get(name) for name in ("target_ttft_ms", "target_tpot_ms")}
        terms["interrupted"] = bool(record.get("interrupted"))
        with (folder / "requests.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file)
            summaries = [run | {"answered": run["completed"] / max(1, run["requests"])} for run in summary["runs"]]
            runs = [SavedRun(str(folder), run, _columns(rows, run), terms) for run in summaries]
        return [run for run in runs if CAPACITY in run.summary] or runs
    except OSError as error:
        raise InflightError(f"Cannot read {error.filename}: {error.strerror}. Give a folder of --out.") from error
    except (ValueError, TypeError, KeyError, AttributeError, csv.Error, yaml.YAMLError) as error:
        raise InflightError(f"Cannot read the results in {folder}: {type(error).__name__}: {error}.") from error


def _columns(lines: Iterator[Mapping[str, str]], summary: Mapping[str, Any]) -> Columns:
    rows = list(islice(lines, summary["requests"]))
    if len(rows) < summary["requests"] or not rows:
        raise ValueError("requests.csv has fewer requests than summary.json counts")
    names = "arrival_s", "output_tokens", "ttft_ms", "tpot_ms", "latency_ms", "within_targets"
    columns = {name: np.array([float(row.get(name) or "nan") for row in rows]) for name in names}
    if "within_targets" not in rows[0]:  # as from release 0.1.0. To judge the noise, take those that began soonest
        columns["within_targets"] = 1.0 * (
            columns["ttft_ms"].argsort().argsort() < summary["within_targets"] * len(rows)
        )
    columns["output_tokens"] *= ~np.isnan(columns["latency_ms"])
    finishes = np.sort(columns["arrival_s"] + np.nan_to_num(columns["latency_ms"]) / 1000)
    return columns | {"interval": np.diff(finishes, prepend=0)}


def matched(results: Sequence[Sequence[SavedRun]]) -> dict[str, list[SavedRun]]:
    """The runs to set side by side, under a heading. A run of the first folder that another lacks stands alone."""
    if len(results) == 1:
        return _within(results[0])
    if all(len(runs) == 1 for runs in results):
        return {"": [run for (run,) in results]}
    ways = []
    for key in ("label", "load", "series"):
        named = [_by(key, runs) for runs in results]
        if all(len(each) == len(runs) for each, runs in zip(named, results, strict=True)):
            shared = set(named[0]).intersection(*named)
            ways.append({name: [each[name] for each in (named if name in shared else named[:1])] for name in named[0]})
    best = max(ways, key=lambda way: sum(map(len, way.values())), default={})
    if any(runs[1:] for runs in best.values()):
        return best
    held = "; ".join(f"{runs[0].name} has {' / '.join(run.summary['label'] for run in runs)}" for runs in results)
    raise InflightError(f"These results have no run in common: {held}.")


def _by(key: str, runs: Sequence[SavedRun]) -> dict[str, SavedRun]:
    return {run.summary.get(key, run.summary["label"]): run for run in runs}


def _within(runs: Sequence[SavedRun]) -> dict[str, list[SavedRun]]:
    """One folder's runs are compared with each other: several engines load by load, unless each has its capacity."""
    if len(runs) == 1:
        raise InflightError(f"{runs[0].name} holds one run: give another folder to compare it with.")
    runs = [replace(run, name=run.summary["label"]) for run in runs]
    by_load = 1 < len(_by("series", runs)) < len(runs)
    return grouped(runs, lambda run: run.summary["load"] if by_load else "")


def compare_runs(base: SavedRun, other: SavedRun, noise: float) -> dict[str, dict[str, Any]]:
    """By metric: both values, their ratio, and whether the other's is better, worse or within noise."""
    draws = np.random.default_rng(0).integers(BLOCKS, size=(RESAMPLES, BLOCKS))
    # Runs at two capacities had different rates, so their other figures are no contest.
    searched = CAPACITY in base.summary and CAPACITY in other.summary
    compared = {}
    for name, metric in METRICS.items():
        before, after = base.value(metric), other.value(metric)
        if before is None or after is None:
            continue
        if searched and metric.path != (CAPACITY,):
            judged = "at its capacity"
        elif abs(after - before) <= noise * before:
            judged = "within noise"
        elif min(base.summary["requests"], other.summary["requests"]) < metric.fewest:
            judged = "too few requests"
        elif metric.of_requests and abs(after - before) <= DEVIATIONS * _spread(metric.of_requests, base, other, draws):
            judged = "within noise"
        else:
            judged = "better" if (after > before) == metric.more_is_better else "worse"
        compared[name] = {"base": before, "value": after, "ratio": after / before if before else None, "is": judged}
    return compared


def _spread(figure: Callable[[Columns], float], base: SavedRun, other: SavedRun, draws: NDArray[Any]) -> float:
    """The deviation of their difference. Both get the same draws, so that a ramp or a burst in both cancels."""

    def resampled(run: SavedRun) -> Iterator[float]:
        blocks = np.array_split(np.arange(run.summary["requests"]), BLOCKS)
        for draw in draws:
            chosen = np.concatenate([blocks[block] for block in draw])
            yield figure({name: column[chosen] for name, column in run.requests.items()})

    with np.errstate(all="ignore"):  # a draw may have only requests that failed, or that ended at one moment
        differences = np.subtract(list(resampled(other)), list(resampled(base)))
    return float(np.ma.masked_invalid(differences).std()) if np.isfinite(differences).any() else math.inf


def is_judged(compared: Mapping[str, Mapping[str, Any]]) -> bool:
    return any(it["is"] != "at its capacity" for it in compared.values())


def conclusion(base: SavedRun, other: SavedRun, compared: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    better, worse = ([name for name, it in compared.items() if it["is"] == word] for word in ("better", "worse"))
    if worse:
        overall = "Neither is better throughout" if better else f"{base.name} is better"
        gains = f"better in {', '.join(better)}, and " * bool(better)
        yield f"{overall}: {other.name} is {gains}worse in {', '.join(worse)}."
    elif better:
        yield f"{other.name} is better than {base.name} in {', '.join(better)}."
    elif not is_judged(compared):
        yield f"{other.name} cannot be compared with {base.name}, since a search found no capacity."
    elif any(it["is"] == "too few requests" for it in compared.values()):
        yield f"{other.name} differs from {base.name} within noise, or in figures that need more requests to judge."
    else:
        yield f"{other.name} differs from {base.name} only within noise."
    differing = [name for name in base.terms if other.terms.get(name, base.terms[name]) != base.terms[name]]
    if differing:
        listed = ", ".join(f"{name} ({_term(base.terms[name])} and {_term(other.terms[name])})" for name in differing)
        yield f"They were not measured alike: they differ in {listed}."


def _term(value: Any) -> str:
    return "none" if value in (None, []) else ",".join(map(str, value)) if isinstance(value, list) else str(value)
