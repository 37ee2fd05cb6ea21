"""`inflight simulate`."""

import json
import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inflight.cli.bench import REPORT_OPTION, check_step_log
from inflight.cli.options import refuse_unused, with_settings
from inflight.engine.cost.model import MEASURED, SOURCES, CostSettings, Profile
from inflight.errors import InflightError
from inflight.models.settings import ModelSettings
from inflight.scheduler.policies import load_policy, split_policies
from inflight.scheduler.settings import SchedulingSettings

if TYPE_CHECKING:
    from inflight.bench.reports.metrics import Run
    from inflight.bench.workloads.rows import WorkloadRow

NO_TEXT = (
    "only names the tokenizer, and this workload has no text. For a model's speed, make a --profile with "
    "`inflight profile --model MODEL --card h100`"
)
TOKENIZER = ("model", "revision")
WITHOUT_FLAGS = [each.name for each in fields(ModelSettings) if each.name not in TOKENIZER]


@dataclass(frozen=True, kw_only=True)
class SimulationSettings(SchedulingSettings, ModelSettings, CostSettings):
    """Only the model settings that name a tokenizer have flags. A --config shared with `serve` may hold the rest."""


@with_settings(SimulationSettings, without=WITHOUT_FLAGS, runs_engine=False)
def simulate(
    context: typer.Context,
    workload: Annotated[
        Path, typer.Argument(help="JSON Lines of requests, a step log, or an Azure or Mooncake trace.")
    ],
    settings: SimulationSettings,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Keep at most this many requests open.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="Use only this many, from the start.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="What rows with no max_tokens ask for. Default: a trace's longest answer, or else the row's length.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON, by policy.")] = False,
    out: REPORT_OPTION = None,
) -> None:
    """Run the real scheduler against a cost model. --policy a,b,c compares policies in one table."""
    from inflight.bench.reports.metrics import Run
    from inflight.bench.reports.report import prepare
    from inflight.bench.simulation import simulator as simulation
    from inflight.bench.workloads.files import read_workload

    profile = settings.cost_profile() or MEASURED
    policies = split_policies(str(settings.policy))
    logs = {name: _log_of(settings.step_log, name) if len(policies) > 1 else settings.step_log for name in policies}
    for name, log in logs.items():  # a mistake in one should not wait for the others to run
        if policies.count(name) > 1:
            raise InflightError(f"--policy names {name} twice: keep one.")
        load_policy(name)
        check_step_log(workload, log)
    rows = _capped(context, read_workload(workload, requests)[:requests], max_tokens)
    assumptions = simulation.cap_notes(rows)
    unused = dict.fromkeys(WITHOUT_FLAGS, "has no effect on a simulation, whose speed and cache come from --profile")
    if not simulation.has_text(rows):
        unused |= dict.fromkeys(TOKENIZER, NO_TEXT)
    elif settings.model != ModelSettings.model:
        assumptions.append(f"{settings.model} gives only the tokenizer. The step times are those of {profile.name}.")
    refuse_unused(context, unused, settings, shared=True)
    rows = simulation.tokenized(rows, settings)
    if out:
        prepare(out)
    runs = []
    try:
        for name, log in logs.items():
            run = simulation.simulate(rows, replace(settings, policy=name, step_log=log), profile, concurrency)
            runs.append(
                Run(
                    label=name,
                    outcomes=run.outcomes,
                    settings=asdict(settings.limits(profile.limits)) | {"policy": name},
                    target_ttft_ms=settings.target_ttft_ms,
                    target_tpot_ms=settings.target_tpot_ms,
                    clients=None if rows[-1].arrival else concurrency,
                    assumptions=assumptions,
                    facts={"steps": run.stats.steps, "pauses": run.stats.pauses},
                )
            )
    finally:  # an error or Ctrl-C keeps the policies that had finished
        if runs:
            _report(f"{len(rows):,} requests", workload, profile, runs, as_json, out)


def _capped(context: typer.Context, rows: "list[WorkloadRow]", max_tokens: int | None) -> "list[WorkloadRow]":
    def takes_cap(row: "WorkloadRow") -> bool:
        return row.max_tokens is None or row.max_tokens_assumed

    if not any(map(takes_cap, rows)):
        refuse_unused(context, {"max_tokens": "is for rows with no max_tokens, and each of these has its own"})
    return [replace(row, max_tokens=max_tokens) if max_tokens and takes_cap(row) else row for row in rows]


def _report(size: str, workload: Path, profile: Profile, runs: "list[Run]", as_json: bool, out: Path | None) -> None:
    from inflight.bench.reports.report import write_report
    from inflight.bench.reports.terminal import print_runs

    title = f"{size} on {profile.name}{SOURCES[profile.source]}"
    try:
        if as_json:
            about = {"version": 1, "profile": profile.name, "source": profile.source}
            summaries = {each.label: each.summary | each.facts for each in runs}
            print(json.dumps(about | {"assumptions": runs[0].assumptions, "policies": summaries}))
        else:
            print(title)
            print_runs(runs)
    finally:  # the files are written even if standard output is closed
        if out:
            write_report(out, title, runs, {"workload": workload, "profile": asdict(profile)})


def _log_of(path: Path | None, policy: str) -> Path | None:
    return path and path.with_stem(path.stem + "." + re.sub(r"[^\w-]+", "-", policy).strip("-"))
