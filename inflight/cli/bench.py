"""`inflight bench`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inflight.bench.load.record import FOR_CLIENTS
from inflight.bench.load.settings import ClientSettings, LoadSettings, SweepSettings
from inflight.cli.options import changed, refuse_unused, with_settings
from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError
from inflight.settings import Settings, setting

if TYPE_CHECKING:
    from inflight.bench.load.plan import Load
    from inflight.bench.load.sweep import Sweep
    from inflight.bench.reports.metrics import Run
    from inflight.bench.reports.verdict import Verdict

INTERRUPTED = 130
TRIAL_REQUESTS = 100
REPORT_OPTION = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write summary.json, requests.csv, record.yaml, report.html and its plots here."),
]
JSON_OPTION = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


@dataclass(frozen=True, kw_only=True)
class BenchSettings(EngineSettings, SweepSettings, ClientSettings):
    model: str = setting("", "With --url, the name to ask for (default: its first). Alone, a model to run in process.")


@with_settings(BenchSettings, argument="workload")
def bench(
    context: typer.Context, settings: BenchSettings, as_json: JSON_OPTION = False, out: REPORT_OPTION = None
) -> None:
    """Load an OpenAI-compatible server (--url) or an engine in process (--model), and say where the time went."""
    from inflight.bench.load.generator import run_until_interrupted
    from inflight.bench.load.plan import read_rows, unused_settings
    from inflight.bench.load.sweep import Sweep
    from inflight.bench.reports.report import prepare
    from inflight.bench.reports.verdict import judge

    if not settings.url and not settings.model:
        raise InflightError("Give --url for a server, or --model to run the engine in process.")
    check_step_log(settings.workload, settings.step_log)
    sweep = Sweep(settings, read_rows(settings), TRIAL_REQUESTS)
    unused = unused_settings(settings, sweep.loads) | _unused_by_target(settings, sweep.loads[0])
    refuse_unused(context, unused, settings)
    if out:
        prepare(out)
    target: dict[str, str] = {}
    interrupted = True  # unless the sweep returns
    try:
        interrupted = run_until_interrupted(_run(settings, sweep, target))
    finally:
        if runs := [run for run in sweep.runs if run.outcomes]:
            verdict = judge(runs, settings.share, may_fail=False)
            about = recorded(settings, EngineSettings, SweepSettings)
            about["settings"] |= {"model": settings.model, "endpoint": settings.endpoint}
            about["interrupted"] = interrupted
            about["extra_fields"] = list(json.loads(settings.extra_body))  # their values may be secrets
            show(" ".join(target.values()), runs, verdict, about, out, {} if as_json else None)
    if interrupted or not runs or not verdict.passed:
        raise typer.Exit(INTERRUPTED if interrupted else 1)


def recorded(settings: LoadSettings, *kinds: type[Settings]) -> dict[str, Any]:
    """What a replay needs: the whole load, and the settings of these `kinds` that were changed."""
    load = {each.name: getattr(settings, each.name) for each in fields(LoadSettings)}
    given = {name: value for kind in kinds for name, value in changed(settings, kind).items() if name not in load}
    return {"settings": given, "workload": load}


def show(
    title: str,
    runs: "list[Run]",
    verdict: "Verdict",
    about: Mapping[str, Any],
    out: Path | None,
    with_json: Mapping[str, Any] | None,
) -> bool:
    """Print the results and write the report. Returns whether they pass. `with_json` asks for JSON, with more keys."""
    from inflight.bench.reports.report import summary_json, write_report
    from inflight.bench.reports.terminal import print_findings, print_runs

    if about["interrupted"]:
        title, verdict = f"{title} (interrupted)", verdict._replace(passed=False)
    try:
        if with_json is None:
            print_findings(title, verdict.sentences)
            print_runs(runs)
        else:
            print(json.dumps({**summary_json(runs, verdict), **with_json}))
    finally:  # the files are written even if standard output is closed
        if out:
            write_report(out, title, runs, verdict, about)
    return verdict.passed


def check_step_log(workload: Path | None, step_log: Path | None) -> None:
    if workload and step_log and step_log.resolve() == workload.resolve():
        raise InflightError(f"--step-log would overwrite the workload {workload}: name another file.")


def _unused_by_target(settings: BenchSettings, load: "Load") -> dict[str, str]:
    if not settings.url:
        unused = dict.fromkeys(("endpoint", "api_key", "extra_body"), "is for a server at --url")
        if not any(row.messages for row in load.rows):
            unused["chat_template"] = "is for a workload that has messages"
        return unused
    of_engine = [each.name for each in fields(EngineSettings) if each.name not in FOR_CLIENTS]
    unused = dict.fromkeys(of_engine, "cannot change a server at --url: give it to `inflight serve`")
    if all(row.messages if settings.endpoint == "completions" else isinstance(row.prompt, list) for row in load.rows):
        unused["endpoint"] = "cannot be followed: messages go only to chat, and token ids only to completions"
    return unused


async def _run(settings: BenchSettings, sweep: "Sweep", about: dict[str, str]) -> None:
    from inflight.bench.load.generator import Target, measure, warm_up
    from inflight.host import allow_many_connections

    async def load_it(target: Target) -> None:
        await warm_up(target, sweep.loads[0], settings)
        for load, run in sweep.trials():
            await measure(target, load, settings, run)

    if settings.url:
        from inflight.bench.load.http_target import HttpTarget

        allow_many_connections()
        async with HttpTarget(settings, settings.model, settings.timeout) as server:
            about |= {"model": server.model or "The server", "place": f"at {server.address}"}
            await load_it(server)
    else:
        from inflight.bench.load.engine_target import EngineTarget
        from inflight.engine.async_engine import AsyncEngine

        about |= {"model": settings.model, "place": "on a cost model" if settings.cost_profile() else "in process"}
        async with AsyncEngine(settings) as engine:
            await load_it(EngineTarget(engine))
