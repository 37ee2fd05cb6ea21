"""`inflight bench`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inflight.bench.load.settings import ClientSettings, LoadSettings
from inflight.cli.options import changed, refuse_unused, with_settings
from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError
from inflight.settings import setting

if TYPE_CHECKING:
    from inflight.bench.load.plan import Load
    from inflight.bench.reports.metrics import Run

INTERRUPTED = 130
ALSO_FOR_CLIENTS = ("model", "target_ttft_ms", "target_tpot_ms")
REPORT_OPTION = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write summary.json, requests.csv, record.yaml and report.html here."),
]


@dataclass(frozen=True, kw_only=True)
class BenchSettings(EngineSettings, LoadSettings, ClientSettings):
    model: str = setting("", "With --url, the name to ask for (default: its first). Alone, a model to run in process.")


@with_settings(BenchSettings, argument="workload")
def bench(context: typer.Context, settings: BenchSettings, out: REPORT_OPTION = None) -> None:
    """Load an OpenAI-compatible server (--url) or an engine in process (--model), and say where the time went."""
    from inflight.bench.load.generator import run_until_interrupted
    from inflight.bench.load.plan import plan_loads, unused_settings
    from inflight.bench.reports.report import prepare

    if not settings.url and not settings.model:
        raise InflightError("Give --url for a server, or --model to run the engine in process.")
    check_step_log(settings.workload, settings.step_log)
    loads = plan_loads(settings)
    refuse_unused(context, unused_settings(settings, loads) | _unused_by_target(settings, loads[0]), settings)
    if out:
        prepare(out)
    runs: list[Run] = []
    target: dict[str, str] = {}
    interrupted = True  # unless the sweep returns
    try:
        interrupted = run_until_interrupted(_sweep(settings, loads, runs, target))
    finally:
        if runs := [run for run in runs if run.outcomes]:
            _report(settings, " ".join(target.values()), runs, interrupted, out)
    if interrupted or not any(run.done for run in runs):
        raise typer.Exit(INTERRUPTED if interrupted else 1)


def check_step_log(workload: Path | None, step_log: Path | None) -> None:
    if workload and step_log and step_log.resolve() == workload.resolve():
        raise InflightError(f"--step-log would overwrite the workload {workload}: name another file.")


def _unused_by_target(settings: BenchSettings, load: "Load") -> dict[str, str]:
    if not settings.url:
        unused = dict.fromkeys(("endpoint", "api_key", "extra_body"), "is for a server at --url")
        if not any(row.messages for row in load.rows):
            unused["chat_template"] = "is for a workload that has messages"
        return unused
    of_engine = [each.name for each in fields(EngineSettings) if each.name not in ALSO_FOR_CLIENTS]
    unused = dict.fromkeys(of_engine, "cannot change a server at --url: give it to `inflight serve`")
    if all(row.messages if settings.endpoint == "completions" else isinstance(row.prompt, list) for row in load.rows):
        unused["endpoint"] = "cannot be followed: messages go only to chat, and token ids only to completions"
    return unused


def _report(settings: BenchSettings, target: str, runs: "list[Run]", interrupted: bool, out: Path | None) -> None:
    from inflight.bench.reports.report import write_report
    from inflight.bench.reports.terminal import print_runs, printable

    title = target + " (interrupted)" * interrupted
    given = changed(settings, EngineSettings) | {"endpoint": settings.endpoint}
    workload = {each.name: getattr(settings, each.name) for each in fields(LoadSettings)}
    try:
        print(printable(title) + "\n")
        print_runs(runs)
    finally:  # the files are written even if standard output is closed
        if out:
            write_report(out, title, runs, {"interrupted": interrupted, "settings": given, "workload": workload})


async def _sweep(settings: BenchSettings, loads: "list[Load]", runs: "list[Run]", about: dict[str, str]) -> None:
    from inflight.bench.load.generator import Target, measure, warm_up
    from inflight.bench.reports.metrics import Run
    from inflight.host import allow_many_connections

    async def sweep(target: Target) -> None:
        await warm_up(target, loads[0], settings)
        for load in loads:
            runs.append(
                Run(label=load.label, target_ttft_ms=settings.target_ttft_ms, target_tpot_ms=settings.target_tpot_ms)
            )
            await measure(target, load, settings, runs[-1])

    if settings.url:
        from inflight.bench.load.http_target import HttpTarget

        allow_many_connections()
        async with HttpTarget(settings, settings.model, settings.timeout) as server:
            about |= {"model": server.model or "The server", "place": f"at {server.address}"}
            await sweep(server)
    else:
        from inflight.bench.load.engine_target import EngineTarget
        from inflight.engine.async_engine import AsyncEngine

        about |= {"model": settings.model, "place": "on a cost model" if settings.cost_profile() else "in process"}
        async with AsyncEngine(settings) as engine:
            await sweep(EngineTarget(engine))
