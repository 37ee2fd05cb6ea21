"""`inflight tune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inflight.bench.load.settings import LoadSettings
from inflight.cli.bench import INTERRUPTED, REPORT_OPTION, check_step_log, recorded
from inflight.cli.options import changed, refuse_unused, with_settings
from inflight.engine.settings import EngineSettings
from inflight.errors import InflightError
from inflight.records import check_writable

if TYPE_CHECKING:
    from inflight.bench.simulation.tuning import Tuner

NOT_FOR_SERVING = ("step_log", "step_time", "profile", "acceptance_rate", "draft_time")
CONFIG_NAME = "tuned.yaml"


@dataclass(frozen=True, kw_only=True)
class TuneSettings(EngineSettings, LoadSettings):
    pass


@with_settings(TuneSettings, argument="workload", runs_engine=False)
def tune(
    context: typer.Context,
    settings: TuneSettings,
    out: Annotated[
        Path, typer.Option(metavar="FILE|DIR", help="The file for --config, or a folder for it and a report.")
    ] = Path(CONFIG_NAME),
    report: REPORT_OPTION = None,
    confirm: Annotated[int, typer.Option(min=1, help="How many of the best to run beside the defaults.")] = 4,
    search_seconds: Annotated[float, typer.Option(min=0.1, help="Simulate for at most this long.")] = 20,
) -> None:
    """Find the policy and budgets with the most goodput under a load. With --profile, by simulation alone."""
    from inflight.bench.load.generator import run_until_interrupted
    from inflight.bench.load.plan import plan_loads, unused_settings
    from inflight.bench.reports.report import prepare
    from inflight.bench.simulation.tuning import Tuner

    if (profile := settings.cost_profile()) and settings.duration:
        raise InflightError("A simulation takes --requests in place of --duration.")
    load, *others = plan_loads(settings)
    if others or (settings.concurrency and settings.request_rate):
        raise InflightError("Tune for one load: give one --concurrency or one --request-rate.")
    refuse_unused(context, unused_settings(settings, [load]), settings)
    if profile:
        reason = "is for real runs, and with --profile or --step-time there are none"
        refuse_unused(context, dict.fromkeys(("step_log", "warmup", "timeout"), reason), settings, shared=True)
    check_step_log(settings.workload, settings.step_log)
    if out.is_dir() or not (out.suffix or out.exists()):  # a folder, as for the other commands
        prepare(out)
        out, report = out / CONFIG_NAME, report or out
    if settings.workload and out.resolve() == settings.workload.resolve():
        raise InflightError(f"--out would overwrite the workload {out}: name another file.")
    if report:
        prepare(report)
    check_writable(out)
    tuner = Tuner(settings, settings, load, search_seconds, confirm)
    title = f"{load.label.capitalize()}, " + (f"simulated on {profile.name}" if profile else f"on {settings.model}")
    try:
        interrupted = run_until_interrupted(tuner.in_simulation(profile) if profile else tuner.for_real())
    finally:
        if tuner.trials:
            _report(settings, title, tuner, out, report)
    if interrupted:
        raise typer.Exit(INTERRUPTED)


def _report(settings: TuneSettings, title: str, tuner: "Tuner", out: Path, report: Path | None) -> None:
    from inflight.bench.reports.report import write_config, write_report
    from inflight.bench.reports.terminal import comparison, print_table
    from inflight.bench.reports.verdict import Verdict, terms

    best, runs = tuner.best(), [trial.run for trial in tuner.trials]
    given = {name: it for name, it in changed(settings, EngineSettings).items() if name not in NOT_FOR_SERVING}
    try:
        write_config(out, given | best.candidate._asdict())
        print(title, *best.run.assumptions, "", sep="\n")
        print_table(comparison(runs))
        print(f"{tuner.verdict()} Wrote {out}: use it as `inflight serve --config {out}`.")
    finally:
        if report:
            about = recorded(settings, EngineSettings) | {"chosen": best.run.label}
            write_report(report, title, runs, Verdict([tuner.verdict(), *terms(best.run)]), about)
