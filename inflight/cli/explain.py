"""`inflight explain`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from inflight.cli.bench import REPORT_OPTION
from inflight.cli.options import refuse_unused
from inflight.errors import InflightError

ALL_SHOWN = 24  # up to this many requests are all drawn


def explain(
    context: typer.Context,
    step_log: Annotated[Path, typer.Argument(help="Written by --step-log, of serve, simulate or bench.")],
    request: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="Its id in the log or in requests.csv, its answer's or its X-Request-Id; repeatable."
        ),
    ] = None,
    slowest: Annotated[int, typer.Option(min=1, max=200, help="How many of the slowest to diagnose.")] = 5,
    steps: Annotated[str | None, typer.Option(metavar="FIRST-LAST", help="Draw only these steps.")] = None,
    out: REPORT_OPTION = None,
) -> None:
    """Draw a run step by step, and say where the time went."""
    from inflight.bench.reports.diagnosis import diagnose_request
    from inflight.bench.reports.report import Excerpt, write_report
    from inflight.bench.reports.terminal import print_findings, print_runs, print_timeline
    from inflight.bench.reports.timeline import Timeline
    from inflight.bench.reports.verdict import judge

    if request:
        refuse_unused(context, {"slowest": "and --request both choose what to diagnose: give one"})
    timeline = Timeline(step_log)
    named = [each for name in request or () for each in timeline.named(name)]
    window = timeline.steps
    if steps:
        if not (bounds := re.fullmatch(r"(\d{1,18})-(\d{1,18})", steps)):
            raise InflightError(f"--steps must be like 1-40, not {steps!r}.")
        if not (window := [step for step in window if int(bounds[1]) <= step.number <= int(bounds[2])]):
            raise InflightError(f"The log has steps {timeline.steps[0].number} to {timeline.steps[-1].number}.")
    elif named:
        start, end = min(each.arrival for each in named), max(each.finish for each in named)
        window = [step for step in window if step.end > start and step.start < end] or window
    drawn, diagnosed = timeline.select(window, named, slowest, ALL_SHOWN)
    run = timeline.run(step_log.name)
    notes = {each.id: f"Waited {waits}" if (waits := timeline.waits(each)) else "Never waited" for each in named}
    verdict, excerpt = judge([run]), Excerpt(timeline, window, drawn, diagnosed, notes)
    verdict.sentences[:0] = (diagnose_request(each, timeline) for each in named)
    if out:
        write_report(out, step_log.name, [run], verdict, {"step_log": step_log}, excerpt)
    print_timeline(timeline, window, drawn, notes)
    if not named:
        print_findings("Verdict", verdict.sentences)
        print_runs([run], timeline)
    print_findings("Requests" if named else "The slowest", (diagnose_request(each, timeline) for each in diagnosed))
