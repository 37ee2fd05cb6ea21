"""Runs and timelines, as a terminal shows them. The HTML report has the same tables."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from inflight.bench.reports.diagnosis import PERCENTILES, diagnose
from inflight.bench.reports.metrics import CAPACITY, GROUPINGS, Outcome, Run, grouped
from inflight.bench.reports.timeline import Span, StepUse, Timeline
from inflight.bench.reports.verdict import featured

Cells = list[list[str]]  # the first row is the head
LATENCIES = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "gap": "gap_ms", "latency": "latency_ms"}
GROUP_LATENCIES = {
    f"{name} {rank} ms": (LATENCIES[name], rank) for name in ("TTFT", "TPOT", "latency") for rank in ("p50", "p99")
}
# How each activity is drawn. The dashboard has the same colors.
STYLES = {
    "context": ("#", "#ee8a2e"),
    "generation": ("=", "#3478d4"),
    "batch_size": ("b", "#8e6bc9"),
    "token_budget": ("t", "#d9b430"),
    "kv_cache": ("k", "#1f9d8b"),
    "batch_delay": ("d", "#9c7b62"),
    "shared_prefix": ("s", "#7fb95a"),
    "policy": ("o", "#e08cb8"),
    "grammar": ("g", "#6b7280"),
    "adapter": ("a", "#a8327f"),
    "transfer": ("m", "#5bc0de"),
    "paused": ("P", "#d64545"),
}
BARS = " ▁▂▃▄▅▆▇█"
MIXES_SHOWN = 12
GROUPS_SHOWN = 12
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Ids and servers' messages must not send control codes to the terminal."""
    return _CONTROL.sub("?", text)


def short_names(names: Sequence[str], most: int = 24) -> list[str]:
    """Long ones lose their middle, unless that would make two alike."""
    half = most // 2
    short = [name if len(name) <= most else f"{name[: half - 1]}…{name[-half:]}" for name in names]
    return list(map(printable, short if len(set(short)) == len(set(names)) else names))


def comparison(runs: Sequence[Run], latencies: bool = True) -> Cells:
    """A column for each run."""
    columns = [_figures(run, latencies) for run in runs]
    labels = dict.fromkeys(label for column in columns for label in column)
    return [["", *(run.label for run in runs)], *([it, *(each.get(it, "-") for each in columns)] for it in labels)]


def latency_table(run: Run) -> Cells:
    statistics = ("mean", *PERCENTILES, "max")
    rows = LATENCIES | {"latency per token": "latency_per_token_ms"}
    return [["ms", *statistics], *([name, *(_cell(run, key, it) for it in statistics)] for name, key in rows.items())]


def tables(runs: Sequence[Run]) -> list[Cells]:
    """The figures of all the runs. A search shows the runs that it ended on, and several engines a table a load."""
    if len(runs) == 1:
        return [comparison(runs, latencies=False), latency_table(runs[0])]
    by_series = grouped(runs, lambda run: run.series)
    if any(CAPACITY in run.facts for run in runs):
        tried = [
            sorted((run for run in each if run.rate), key=lambda run: run.rate or 0) for each in by_series.values()
        ]
        shares = ([f"{run.summary['within_targets']:.1%} at {run.rate:g}/s" for run in each] for each in tried)
        return [
            comparison(featured(runs)),
            [["tried", *by_series], *(["", *row] for row in zip_longest(*shares, fillvalue=""))],
        ]
    if 1 < len(by_series) < len(runs):
        return [
            [[load, *(run.series for run in rivals)], *comparison(rivals)[1:]]
            for load, rivals in grouped(runs, lambda run: run.load).items()
        ]
    return [comparison(runs)]


def group_tables(runs: Sequence[Run]) -> Iterator[Cells]:
    """By tenant and by priority: a row for each in each run. Of many, those with the most requests."""
    for kind in GROUPINGS:
        rows = []
        for run in featured(runs):
            groups = run.summary.get(f"by_{kind}", {})
            largest = sorted(groups, key=lambda name: -groups[name]["requests"])[:GROUPS_SHOWN]
            prefix = f"{run.label}: " * (len(runs) > 1)
            for name in filter(largest.__contains__, groups):
                group = groups[name]
                times = (f"{group[key][rank]:,.1f}" if group[key] else "-" for key, rank in GROUP_LATENCIES.values())
                counts = f"{group['completed']:,} of {group['requests']:,}", f"{group['within_targets']:.1%}"
                rows.append([prefix + (name or "(none)"), *counts, *times])
            if more := len(groups) - len(largest):
                rows.append([f"{prefix}{more:,} more in --json"])
        if rows:
            yield [[kind, "completed", "within targets", *GROUP_LATENCIES], *rows]


def print_runs(runs: Sequence[Run], timeline: Timeline | None = None) -> None:
    for table in (*tables(runs), *group_tables(runs)):
        print_table(table)
    told: set[str] = set()
    for run in featured(runs):
        findings = [each for each in diagnose(run, timeline) if each not in told]
        told.update(each for each in findings if "too few samples" in each or each in run.assumptions)
        print_findings(run.label if len(runs) > 1 else "Diagnosis", findings)


def print_findings(title: str, findings: Iterable[str]) -> None:
    # Only a terminal gets lines broken, so that a script finds a sentence whole.
    width = min(120, shutil.get_terminal_size().columns) if Console().is_terminal else 10_000
    print(printable(title))
    for finding in map(printable, findings):
        print(textwrap.fill(finding, width, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))
    print()


def print_timeline(
    timeline: Timeline, steps: Sequence[StepUse], outcomes: Sequence[Outcome], notes: Mapping[str, str]
) -> None:
    """A column stands for one step, or for several if they do not fit. `notes` are by id, for the requests to mark."""
    names = short_names([each.name for each in outcomes])
    margin = max(map(len, ["waiting", *names])) + 1
    size = -(-len(steps) // max(20, shutil.get_terminal_size((120, 0)).columns - margin - 24))
    columns = [steps[first : first + size] for first in range(0, len(steps), size)]
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    seconds = steps[-1].end - steps[0].start
    peaks = "; a gauge draws their peak, and ends with the mean" * (size > 1)
    print(f"Steps {steps[0].number:,} to {steps[-1].number:,} ({seconds:,.2f} s), {size:,} to a column{peaks}")
    drawn: set[str | None] = set()
    for name, outcome in zip(names, outcomes, strict=True):
        spans = timeline.spans(outcome)
        cells = [_activity(spans, column[0].start, column[-1].end) for column in columns]
        console.print(Text.assemble(name.ljust(margin), *(STYLES.get(cell or "", " ") for cell in cells)))
        if outcome.id in notes:
            print(" " * margin + f"^ {printable(notes[outcome.id])}")
        drawn.update(cells)
    most_waiting = max(1, *(step.waiting for step in steps))
    gauges = {
        "tokens": ("of max_num_tokens", [(s.generating + s.context_tokens) / s.max_num_tokens for s in steps]),
        "seats": ("of max_batch_size", [step.running / step.max_batch_size for step in steps]),
        "cache": ("of the KV cache", [step.cache_share for step in steps]),
        "waiting": (f"of {most_waiting:,}", [step.waiting / most_waiting for step in steps]),
    }
    for name, (whole, shares) in gauges.items():
        highest = (max(shares[first : first + size]) for first in range(0, len(steps), size))
        bars = "".join(BARS[min(8, max(share > 0, round(8 * share)))] for share in highest)
        print(f"{name.ljust(margin)}{bars} {fmean(shares):4.0%} {whole}")
    console.print(Text("  ").join(Text.assemble(look, " " + name) for name, look in STYLES.items() if name in drawn))
    print(f"\nMix (g generating, c contexts): {_mixes(steps)}\n")


def _activity(spans: Sequence[Span], start: float, end: float) -> str | None:
    """The activity that took most of the interval. A context always wins, since it is often brief."""
    seconds: dict[str, float] = {}
    for since, until, activity in spans:
        if (overlap := min(until, end) - max(since, start)) > 1e-8:
            seconds[activity] = seconds.get(activity, 0) + overlap
    return "context" if "context" in seconds else max(seconds, key=seconds.__getitem__, default=None)


def _mixes(steps: Sequence[StepUse]) -> str:
    runs = [(mix, len(list(same))) for mix, same in groupby(step.mix for step in steps)]
    shown = [mix + (f" x{count}" if count > 1 else "") for mix, count in runs[:MIXES_SHOWN]]
    return " / ".join(shown + ["..."] * (len(runs) > MIXES_SHOWN))


def _figures(run: Run, latencies: bool) -> dict[str, str]:
    summary = run.summary
    figures = {
        "completed": f"{summary['completed']:,}",
        **{f"failed: {kind}": f"{count:,}" for kind, count in summary["failures"].items()},
        "seconds": f"{summary['seconds']:,.1f}",
        "mean tokens in, out": f"{summary['mean_input_tokens']:,.0f}, {summary['mean_output_tokens']:,.0f}",
        "requests/s": f"{summary['requests_per_s']:,.2f}",
        "input tokens/s": f"{summary['input_tokens_per_s']:,.1f}",
        "output tokens/s": f"{summary['output_tokens_per_s']:,.1f}",
    }
    for label, key in LATENCIES.items() if latencies else ():
        figures |= {f"{label} {statistic} ms": _cell(run, key, statistic) for statistic in ("p50", "p99")}
    if run.target_ttft_ms is not None or run.target_tpot_ms is not None or summary["within_targets"] < 1:
        figures["within targets"] = f"{summary['within_targets']:.1%}"
        figures["goodput/s"] = f"{summary['goodput_per_s']:,.2f}"
    if "fairness" in summary:
        figures["fairness"] = f"{summary['fairness']:.2f}"
    figures["cached"] = f"{summary['cached_share']:.1%}"
    for name, value in run.facts.items():
        figures[name.replace("_per_", "/").replace("_", " ")] = (
            f"{value:,}" if isinstance(value, int | float) else value or "-"
        )
    if waits := summary["mean_wait_ms"]:
        figures["waited most for"] = max(waits, key=waits.get)
    return figures


def _cell(run: Run, key: str, statistic: str) -> str:
    if not run.summary[key]:
        return "-"
    samples = sum(len(each.token_times[1:]) for each in run.done) if key == "gap_ms" else len(run.done)
    return "*" * (samples < PERCENTILES.get(statistic, 0)) + f"{run.summary[key][statistic]:,.1f}"


def print_table(cells: Cells) -> None:
    table = Table(cells[0][0], box=box.SIMPLE_HEAD, show_edge=False)
    for name in cells[0][1:]:
        table.add_column(printable(name), justify="right")
    for row in cells[1:]:
        table.add_row(*map(printable, row))
    # Wide enough for any table, since a narrow terminal would have figures cut short.
    Console(width=1000, markup=False, highlight=False, emoji=False).print(table, "")
