"""The files of --out: a summary, the requests, a record of the whole run, and a page with plots."""

import csv
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import psutil
import yaml

from inflight.bench.reports.diagnosis import diagnose, diagnose_request
from inflight.bench.reports.metrics import Outcome, Run
from inflight.bench.reports.terminal import group_tables, latency_table, tables
from inflight.bench.reports.timeline import Span, StepUse, Timeline
from inflight.bench.reports.verdict import Verdict, featured, headline
from inflight.records import check_writable, holds_record, numbered, save, write_or_rescue, writing
from inflight.settings import CONFIG_VERSION

VERSION = 1
FILES = ("requests.csv", "summary.json", "record.yaml", "report.html")
FIGURES = "report-figures"
BARS_SHOWN = 40
COLUMNS = (
    *("id", "failure", "error", "prompt_tokens", "cached_tokens", "output_tokens"),
    *("ttft_ms", "tpot_ms", "latency_ms", "context_ms", "generation_ms"),
)
LATER_COLUMNS = ("within_targets", "tenant", "priority", "request_id")


class Excerpt(NamedTuple):
    """The part of a step log that was asked about."""

    timeline: Timeline
    steps: Sequence[StepUse]
    drawn: Sequence[Outcome]
    diagnosed: Sequence[Outcome]
    notes: Mapping[str, str]  # by id, for the requests to mark


def prepare(folder: Path) -> None:
    """For use before a run, so that it is not made in vain."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / "report.html")


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    save(path, _yaml({"version": CONFIG_VERSION, **settings}))


def summary_json(runs: Sequence[Run], verdict: Verdict, timeline: Timeline | None = None) -> dict[str, Any]:
    """The top level is the headline run's, and `runs` has all."""
    results = [
        {"label": run.label, "series": run.series, "load": run.load, "request_rate": run.rate}
        | run.summary
        | run.facts
        | {"diagnosis": diagnose(run, timeline)}
        for run in runs
    ]
    judged = {"version": VERSION, "passed": verdict.passed, "verdict": verdict.sentences}
    return judged | results[runs.index(headline(runs))] | {"runs": results}


def write_report(
    folder: Path,
    title: str,
    runs: Sequence[Run],
    verdict: Verdict,
    about: Mapping[str, Any],
    excerpt: Excerpt | None = None,
) -> None:
    """`about` goes into the record."""

    def write(place: Path) -> None:
        place.mkdir(parents=True, exist_ok=True)
        _set_aside_report(place)
        # The measurements go first, so that a failure in describing or drawing them does not lose them.
        _write_csv(place / "requests.csv", _requests(runs))
        summary = summary_json(runs, verdict, excerpt and excerpt.timeline)
        _write(place / "summary.json", json.dumps(summary, indent=2) + "\n")
        made = {"version": VERSION, "title": title, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        context = made | {"inflight": _release(), "hardware": _hardware()} | dict(about)
        detailed = [result | {"engine": run.settings} for result, run in zip(summary["runs"], runs, strict=True)]
        _write(place / "record.yaml", _yaml(context | {"results": detailed}))
        _write(place / "report.html", _page(place / FIGURES, title, runs, verdict, context, excerpt))

    write_or_rescue(folder, write)
    print(f"The report is {folder / 'report.html'}", file=sys.stderr)


def _set_aside_report(folder: Path) -> None:
    """An earlier run's files move together, to a folder of their own."""
    if earlier := [folder / name for name in FILES if holds_record(folder / name)]:
        (aside := numbered(folder / "earlier")).mkdir()
        for path in (*earlier, *folder.glob(FIGURES)):
            path.rename(aside / path.name)


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="replace")


def _release() -> str:
    try:
        return metadata.version("inflight")
    except metadata.PackageNotFoundError:
        return "a checkout that is not installed"


def _yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(json.loads(json.dumps(values, default=str)), sort_keys=False, width=120)


def _hardware() -> dict[str, Any]:
    """Of this machine, which a server at a URL may not be on."""
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        gpus = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):  # it is not installed, or hangs on a broken driver
        gpus = ""
    return {
        "cpu": next(iter(re.findall(r"model name\s*: (.*)", described)), platform.machine()),
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": gpus.splitlines(),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
    }


def _write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run one that begins like a formula
            return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
        return round(value, 4) if isinstance(value, float) else value

    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)


def _requests(runs: Sequence[Run]) -> Iterator[list[Any]]:
    yield ["run", *COLUMNS, "arrival_s", "client_wait_ms", "queue_ms", "waited_most_for", *LATER_COLUMNS]
    for run in runs:
        start = min((each.arrival for each in run.outcomes), default=0)
        for each in run.outcomes:
            own = [None if each.failure and name.endswith("_ms") else getattr(each, name) for name in COLUMNS]
            waits = each.waited_for
            queue = None if each.context_ms is None else sum(waits.values())
            times = each.arrival - start, 1000 * each.held, queue, max(waits, key=waits.__getitem__, default="")
            met = int(each.meets(run.target_ttft_ms, run.target_tpot_ms))
            yield [run.label, *own, *times, met, each.tenant, each.priority, each.request_id]


def _page(
    figures: Path, title: str, runs: Sequence[Run], verdict: Verdict, about: Mapping[str, Any], excerpt: Excerpt | None
) -> str:
    """Also writes each of its plots to the folder `figures`."""
    from inflight.bench.reports import plots  # takes half a second

    overview, sections = list(plots.overview(runs)), list[dict[str, Any]]()
    for number, run in enumerate(featured(runs), 1):
        findings = diagnose(run, excerpt and excerpt.timeline)
        if excerpt:
            findings += [diagnose_request(each, excerpt.timeline) for each in excerpt.diagnosed]
            bars = [(each, excerpt.timeline.spans(each)) for each in excerpt.drawn]
        else:
            start, stride = min(each.arrival for each in run.outcomes), -(-len(run.outcomes) // BARS_SHOWN)
            bars = [(replace(each, request_id=""), _client_spans(each, start)) for each in run.outcomes[::stride]]
        marks = (excerpt.steps, excerpt.notes) if excerpt else ((), {})
        plot = plots.timeline(f"timeline-{number}", len(run.outcomes), bars, *marks)
        section = {"label": run.label, "findings": findings, "table": latency_table(run), "plot": plot}
        sections.append(section | {"settings": run.settings and _yaml(run.settings)})
    figures.mkdir(exist_ok=True)
    for plot in (*overview, *(section["plot"] for section in sections)):
        _write(figures / f"{plot.name}.svg", plot.svg)
        _write_csv(figures / f"{plot.name}.csv", plot.data)
    template: jinja2.Template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True
    )
    return template.render(
        title=title,
        verdict=verdict,
        tables=[*tables(runs), *group_tables(runs)],
        overview=overview,
        sections=sections,
        several=len(runs) > 1,
        figures=figures.name,
        record=_yaml(about),
    )


def _client_spans(outcome: Outcome, start: float) -> list[Span]:
    due, end = outcome.arrival - start, outcome.finish - start
    sent, first = due + outcome.held, due + outcome.ttft_ms / 1000
    return [(due, sent, "client")] * (outcome.held > 0.002) + [(sent, first, "first_token"), (first, end, "generation")]
